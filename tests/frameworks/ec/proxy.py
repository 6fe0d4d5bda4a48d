"""Sends remote instances the requests that vLLM's stock proxy would."""

import uuid

from harness import wait_for


def ask(instance, images, params):
    name = uuid.uuid4().hex
    instance.submit(name, images, params)
    return wait_for(lambda: instance.outcome(name), "the request to end")


def relay(encoder, consumer, images, push_to=None):
    """The outcomes of one request at both. `push_to` is the proxy's `--ec-consumer-zmq-addrs`."""
    ids = {identifier: uuid.uuid4().hex for identifier in images}
    push = {"consumer_zmq": push_to, "ec_items": [{"transfer_id": id_} for id_ in ids.values()]}
    sent = ask(encoder, images, push if push_to else None)
    items = [{"mm_hash": identifier, "transfer_id": id_} for identifier, id_ in ids.items()]
    return sent, ask(consumer, images, {**(sent.params or {}), "ec_items": items})
