"""Sends remote instances the requests that vLLM's stock proxy would."""

import uuid

from harness import wait_for


def submit(instance, images, params, **options):
    name = uuid.uuid4().hex
    instance.submit(name, images, params, **options)
    return name


def await_outcome(instance, name):
    return wait_for(lambda: instance.outcome(name), "the request to end")


def ask(instance, images, params, **options):
    return await_outcome(instance, submit(instance, images, params, **options))


def encode(encoder, images, push_to=None):
    """The encoder's outcome, and the params for a consumer. `push_to` is `--ec-consumer-zmq-addrs`."""
    ids = {identifier: uuid.uuid4().hex for identifier in images}
    push = {"consumer_zmq": push_to, "ec_items": [{"transfer_id": id_} for id_ in ids.values()]}
    sent = ask(encoder, images, push if push_to else None)
    items = [{"mm_hash": identifier, "transfer_id": id_} for identifier, id_ in ids.items()]
    return sent, {**(sent.params or {}), "ec_items": items}


def relay(encoder, consumer, images, push_to=None):
    """The outcomes of one request at both."""
    sent, params = encode(encoder, images, push_to)
    return sent, ask(consumer, images, params)
