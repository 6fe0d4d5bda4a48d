"""Sends remote instances the requests that routers would."""

import random
import uuid

from harness import HOST, wait_for

FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}


def prompt_of(length):
    return random.choices(range(10, 30000), k=length)


def submit(instance, prompt, params, tokens_out=1):
    name = uuid.uuid4().hex
    instance.submit(name, prompt, params, tokens_out)
    return name


def await_outcome(instance, name):
    return wait_for(lambda: instance.outcome(name), "the request to end", 0.005)


def ask(instance, prompt, params, tokens_out=1):
    return await_outcome(instance, submit(instance, prompt, params, tokens_out))


def prefill(prefiller, prompt):
    """The params of the answer."""
    return ask(prefiller, prompt, FOR_PREFILL).params


def relay(prefiller, decoder, prompt, tokens_out=3):
    return ask(decoder, prompt, prefill(prefiller, prompt), tokens_out)


def at_once(prefiller):
    """The params for both ends, of a router that does not wait for the prefiller's answer."""
    both = {"transfer_id": uuid.uuid4().hex}
    address = {"remote_host": HOST, "remote_port": prefiller.port}
    return {**both, "do_remote_decode": True}, {**both, **address, "do_remote_prefill": True}


def assert_loaded(outcome, computed=1):
    assert (outcome.finish, outcome.is_right, outcome.computed) == ("length", True, computed), outcome


def await_idle(*instances):
    for instance in instances:
        wait_for(instance.is_idle, "all blocks to return")
