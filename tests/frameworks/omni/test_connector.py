"""TowlineConnector as vllm-omni's factory makes it."""

import functools
from concurrent.futures import ThreadPoolExecutor

from harness import HOST, PATIENCE, fresh_port, scrape, wait_for
from series import NODE, await_equal, calls, of_node, received, with_pool

EMBEDDING = (2691, 3584)
SMALL = (256, 512)


def test_every_kind_of_payload_arrives_typed(stage, routed):
    sender, receiver = stage(0), stage(1)
    expected = sender.put_samples()

    assert {name: receiver.described(name) for name in expected} == expected
    assert routed.carried(expected["large"].size)
    assert receiver.health()["bytes_got"] == sender.health()["bytes_put"]
    assert receiver.health()["node"]["pool_bytes_used"] == 0
    assert (sender.shut_down(), receiver.shut_down()) == (0, 0)


def test_each_way_to_name_a_sender(stage, edge):
    default, other, receiver = stage(0), stage(0, zmq_port=0), stage(1)
    keys = "record", "address", "set", "rank"
    sent = {key: other.put(key, SMALL) for key in keys}
    defaults = {key: default.put(key, SMALL)[0] for key in keys}
    port = other.call("get_connection_info")["zmq_port"]

    assert receiver.get("record", sent["record"][1]) == sent["record"][0]
    assert receiver.get("address", {"source_host": HOST, "source_port": port}) == sent["address"][0]
    assert receiver.get("record") == defaults["record"]
    receiver.call("update_sender_info", HOST, port)
    receiver.call("update_sender_info", HOST, edge["zmq_port"], sender_rank=1)
    assert receiver.get("set") == sent["set"][0]
    assert receiver.get("rank", {"source_rank": 1}) == defaults["rank"]
    assert stage(1, sender_host=HOST, sender_zmq_port=port).get("rank") == sent["rank"][0]


def test_a_key_belongs_to_its_stages_and_is_replaced(stage):
    sender, receiver = stage(0), stage(1)
    sender.put("key", SMALL)
    sender.call("put", "0", "2", "key", "for another stage")
    newer, _ = sender.put("key", (3, 5))

    assert receiver.get("key") == newer
    assert receiver.get("key") is None
    assert receiver.call("get", "0", "2", "key")[0] == "for another stage"


def test_several_readers(stage, routed):
    sender, first, second = stage(0, readers=2), stage(1), stage(1)
    sent, _ = sender.put("key", EMBEDDING)

    assert [first.get("key"), second.get("key")] == [sent, sent]
    assert sender.call("wait_until_free", "0", "1", "key", PATIENCE)
    assert first.get("key") is None
    assert routed.carried(2 * sent.size)


def test_a_deadline_waits_for_the_sender_and_the_key(stage, routed):
    receiver = stage(1)
    assert receiver.get_within("key", 0.1) is None
    assert receiver.health()["unreachable"] == 1
    sender = stage(0)
    wait_for(lambda: receiver.get_within("key", 0.1) or receiver.health()["not_ready"], "a session")

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(receiver.get_within, "key", PATIENCE)
        wait_for(lambda: sender.health()["node"]["waiting_readers"], "the read")
        sent, _ = sender.put("key", SMALL)
        assert waiting.result() == sent


def test_only_a_tensor_of_the_pool_is_lent(stage, routed):
    sender, receiver = stage(0), stage(1)
    lent, copied = sender.put_in_place("lent"), sender.put_and_change("copied")

    assert not sender.call("wait_until_free", "0", "1", "lent")
    assert [receiver.get("lent"), receiver.get("copied")] == [lent, copied]
    assert sender.call("wait_until_free", "0", "1", "lent", PATIENCE)


def test_kept_tensors_stay_intact_and_never_fill_the_pool(stage, routed):
    sender, receiver = stage(0), stage(1, memory_pool_size="4MiB")
    sent = {}
    for key in map(str, range(16)):
        sent[key], _ = sender.put(key, (512, 1024))
        receiver.hold(key)

    assert receiver.health()["node"]["pool_bytes_used"] == 2 << 20
    receiver.call("close")
    assert {key: receiver.held(key) for key in sent} == sent


def test_an_unread_payload_expires(stage):
    sender = stage(0, buffer_ttl_seconds=0.05)
    sender.put("forgotten", SMALL)

    wait_for(lambda: sender.health()["expired_unread"], "the expiry")
    wait_for(lambda: sender.health()["node"]["pool_bytes_used"] == 0, "the memory")
    assert ["forgotten" in line for line in sender.warnings()] == [True]


def test_cleanup_drops_a_key_for_one_edge_or_all(stage):
    sender, receiver = stage(0), stage(1)
    for key, to_stage in ("one", "1"), ("one", "2"), ("all", "1"), ("all", "2"):
        sender.call("put", "0", to_stage, key, "old")
    sender.call("cleanup", "one", "0", "1")
    sender.call("cleanup", "all")

    assert sender.health()["node"]["offers"] == 1
    assert receiver.call("get", "0", "2", "one")[0] == "old"
    again, _ = sender.put("all", SMALL)
    assert receiver.get("all") == again


def test_puts_that_fail_say_why(stage):
    sender, receiver = stage(0, memory_pool_size="1MiB"), stage(1)

    assert sender.call("put", "0", "1", "large", bytes(2 << 20)) == (False, 0, None)
    assert sender.health()["problems"]["put"].startswith("pool_full")
    assert sender.call("put", "0", "1", "object", {"pattern": range(3)}) == (False, 0, None)
    assert "not serializable" in sender.warnings()[-1]
    assert receiver.call("put", "0", "1", "key", b"data") == (False, 0, None)
    assert "a receiver cannot put" in receiver.warnings()[-1]


def test_a_closed_connector_does_nothing(stage):
    sender = stage(0)
    for _ in range(2):
        sender.call("close")

    assert sender.health()["status"] == "unhealthy"
    assert sender.call("put", "0", "1", "key", b"data") == (False, 0, None)
    assert sender.call("get", "0", "1", "key") is None
    assert stage(0).health()["status"] == "healthy", "the port is free again"


def test_what_each_role_tells_of_its_port(stage, edge):
    sender, receiver = stage(0), stage(1)
    port, free = edge["zmq_port"], int(receiver.health()["address"].rpartition(":")[2])

    assert sender.call("get_connection_info") == {
        "host": HOST,
        "zmq_port": port,
        "rpc_port": port,
        "can_put": True,
    }
    assert receiver.call("get_connection_info") == {
        "host": HOST,
        "zmq_port": free,
        "rpc_port": free,
        "can_put": False,
    }


def test_health_counts_each_call(stage):
    sender, receiver = stage(0), stage(1)
    size = sum(sender.put(key, SMALL)[0].size for key in "ab")
    assert [bool(receiver.get(key)) for key in "aba"] == [True, True, False]

    def counters(link):
        return {name: value for name, value in link.health().items() if name not in ("address", "node")}

    names = (
        "puts gets bytes_put bytes_got not_ready withdrawn timeouts unreachable peer_lost refused pool_full"
    )
    idle = {
        "status": "healthy",
        "problems": {},
        "errors": 0,
        "expired_unread": 0,
        **dict.fromkeys(names.split(), 0),
    }
    assert counters(sender) == idle | {"puts": 2, "bytes_put": size}
    assert counters(receiver) == idle | {"gets": 2, "bytes_got": size, "not_ready": 1}


def test_each_stage_serves_its_metrics(stage):
    port = fresh_port()
    variables = {"TOWLINE_METRICS_LISTEN": f"{HOST}:{port}-{port + 1}"}
    sender, receiver = stage(0, environment=variables), stage(1, environment=variables)
    sent, _ = sender.put("key", SMALL)
    assert receiver.get("key") == sent
    assert receiver.get("absent") is None

    idle = NODE | with_pool(64 << 20) | {"peers shm": 1}
    loads = [
        calls(put=1) | {"sent_bytes_total shm": sent.size},
        calls(get=1) | received(sent.size, "shm", "mapped") | {"errors_total NotFound": 1},
    ]
    for offset, (one, load) in enumerate(zip((sender, receiver), loads, strict=True)):
        page, address = functools.partial(scrape, port + offset), one.health()["address"]
        await_equal(lambda page=page, address=address: of_node(page(), address), idle | load)
