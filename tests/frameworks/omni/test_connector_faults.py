"""TowlineConnector beside senders that are absent, frozen, stalled or dead."""

import contextlib

import pytest

from harness import HOST, wait_for
from omni.relay import StallingRelay

EMBEDDING = (2691, 3584)


@contextlib.contextmanager
def frozen(link):
    link.freeze()
    try:
        yield
    finally:
        link.thaw()


def test_a_get_that_timed_out_does_not_land_in_the_next_ones_slot(stage, edge, routed):
    slow, healthy, receiver = stage(0), stage(0, zmq_port=edge["zmq_port"] + 50), stage(1, peer_timeout=2)
    _, at_slow = slow.put("warm", EMBEDDING)
    slot = receiver.hold("warm", at_slow)
    receiver.drop("warm")
    first, at_slow = slow.put("first", EMBEDDING)
    second, at_healthy = healthy.put("second", EMBEDDING)

    with frozen(slow):
        assert receiver.get("first", at_slow) is None
        assert receiver.hold("second", at_healthy) == slot
    _, after_thaw = slow.put("third", EMBEDDING)
    wait_for(lambda: receiver.get("third", after_thaw), "the sender to catch up")

    assert receiver.held("second").sha256 == second.sha256
    assert wait_for(lambda: receiver.get("first", at_slow), "the retry") == first


def test_nor_does_one_that_timed_out_in_mid_copy(stage, edge):
    edge["transport"] = "tcp"  # On one host, a copy does not depend on the sender.
    slow, healthy, receiver = stage(0), stage(0, zmq_port=0), stage(1)
    slow.put("warm", EMBEDDING)
    slot = receiver.hold("warm")
    receiver.drop("warm")
    first, _ = slow.put("first", EMBEDDING)
    second, at_healthy = healthy.put("second", EMBEDDING)

    with StallingRelay(edge["zmq_port"], stall_after=1 << 20) as relay:
        relayed = {"source_host": HOST, "source_port": relay.port}
        while not (relay.has_stalled and receiver.health()["timeouts"]):
            assert receiver.get_within("first", 0.5, relayed) is None
        assert receiver.hold("second", at_healthy) == slot
        relay.resume()
        assert wait_for(lambda: receiver.get("first", relayed), "the retry") == first

    assert receiver.held("second") == second


def test_a_frozen_sender_holds_up_only_one_poll(stage, routed):
    sender, receiver = stage(0), stage(1, peer_timeout=2)
    assert receiver.get("key") is None
    sent, _ = sender.put("key", (4, 4))

    with frozen(sender):
        assert receiver.get("key") is None
        assert receiver.get("key") is None
        (problem,) = receiver.health()["problems"].values()
        assert problem.endswith("since it fell silent"), "the second poll waited for a timeout of its own"
    assert wait_for(lambda: receiver.get("key"), "the payload") == sent
    assert receiver.health()["status"] == "healthy"


def test_the_reasons_for_none_are_told_apart(stage, routed):
    sender, receiver = stage(0), stage(1, memory_pool_size="24MiB")

    def poll(key):
        assert [receiver.get(key) for _ in range(3)] == [None] * 3
        health = receiver.health()
        return health["status"], [text.partition(":")[0] for text in health["problems"].values()]

    assert poll("absent") == ("healthy", [])
    assert (receiver.health()["not_ready"], receiver.warnings()) == (3, [])

    sender.put("kept", (2048, 2048))
    receiver.hold("kept")
    large, _ = sender.put("large", EMBEDDING)
    assert poll("large") == ("degraded", ["pool_full"])
    assert ["(pool_full)" in line for line in receiver.warnings()] == [True]
    receiver.drop("kept")
    assert wait_for(lambda: receiver.get("large"), "the payload that had no room") == large

    sender.kill()
    assert poll("absent") == ("degraded", ["unreachable"])
    assert "(unreachable)" in receiver.warnings()[-1]

    again, _ = stage(0).put("again", (4, 4))
    assert wait_for(lambda: receiver.get("again"), "the restarted sender") == again
    assert poll("absent") == ("healthy", [])


def test_only_holders_of_the_token_are_served(stage):
    sender, stranger = stage(0, token="secret"), stage(1)
    sent, _ = sender.put("key", (4, 4))

    assert stranger.get("key") is None
    assert stranger.health()["refused"] == 1
    assert stage(1, environment={"TOWLINE_TOKEN": "secret"}).get("key") == sent


def test_a_sender_that_has_never_answered_is_a_problem_only_after_a_grace(stage):
    patient, impatient = stage(1), stage(1)
    impatient.set_grace(0.1)

    assert [patient.get("key"), impatient.get("key")] == [None, None]
    for receiver in patient, impatient:
        assert receiver.health().items() >= {"status": "healthy", "unreachable": 1}.items()
    wait_for(lambda: impatient.get("key") or impatient.warnings(), "the warning")
    assert impatient.health()["status"] == "degraded"
    assert (patient.get("key"), patient.warnings()) == (None, [])


@pytest.mark.parametrize("key", ["the copy did not finish", "did not offer the key"])
def test_a_key_cannot_change_the_reason(stage, key):
    receiver = stage(1)
    assert [receiver.get(key), receiver.get_within(key, 0.05)] == [None, None]
    assert receiver.health().items() >= {"unreachable": 2, "timeouts": 0, "not_ready": 0}.items()


def test_keys_and_hosts_cannot_forge_lines_of_the_log(stage):
    receiver = stage(1)
    receiver.call("put", "0", "1", "key\nforged\x1b[2J", b"")
    receiver.get("key", {"source_host": "no host\nforged", "source_port": 1})

    lines = [*receiver.warnings(), *map("".join, receiver.health()["problems"].items())]
    assert [(line.isprintable(), "\\nforged" in line) for line in lines] == [(True, True)] * 4


@pytest.mark.parametrize("closing", ["sender", "receiver"])
def test_close_returns_while_a_read_is_stalled(stage, edge, closing):
    edge.update(transport="tcp", peer_timeout=3600, max_lease=3600)
    links = {"sender": stage(0), "receiver": stage(1)}
    links["sender"].put("key", EMBEDDING)

    with StallingRelay(edge["zmq_port"], stall_after=1 << 20) as relay:
        links["receiver"].begin_get("key", {"source_host": HOST, "source_port": relay.port})
        wait_for(lambda: relay.has_stalled, "the stall")
        links[closing].call("close")
        assert links[closing].health()["status"] == "unhealthy"
        assert links["receiver"].end_get() is None
