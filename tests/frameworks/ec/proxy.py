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


def serve(encoders, consumer, requests, push_to=None, order=list):
    """Serves all requests at once, without their media. Gives what was encoded and the consumer's outcome.

    Each image is a part of its own, and the encoders take turns. `order` rearranges each one's queue.
    """
    push = {"consumer_zmq": push_to} if push_to else None
    parts = [
        (f"chatcmpl-{name}:{index}:{uuid.uuid4().hex[:6]}-{uuid.uuid4().hex[:8]}", name, {identifier: tokens})
        for name, images in requests.items()
        for index, (identifier, tokens) in enumerate(images.items())
    ]
    for turn, encoder in enumerate(encoders):
        encoder.submit_together(
            {part: (image, push) for part, _, image in order(parts[turn :: len(encoders)])}
        )
    wholes = {part: name for part, name, _ in parts}
    seen, params, outcomes = {name: {} for name in requests}, {name: {} for name in requests}, {}

    def forward():
        for encoder in encoders:
            for part, outcome in encoder.take_outcomes().items():
                name = wholes[part]
                seen[name].update(outcome.seen)
                params[name].update(outcome.params)
                if len(params[name]) == len(requests[name]):
                    consumer.submit(name, requests[name], params[name], with_media=False)
        outcomes.update(consumer.take_outcomes())
        return requests.keys() <= outcomes.keys()

    wait_for(forward, "all requests to end", pause=0.005)
    return {name: (seen[name], outcomes[name]) for name in requests}
