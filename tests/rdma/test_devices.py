"""Which devices and paths carry the bytes, and what happens when they fail."""

import time

import numpy as np
import pytest

import towline
from fabric import destination, exchange, far, near, reason
from flight import SIZE, SMALL, until_caught
from support import KIB, MIB, PATIENCE, pattern, same, wait_for_stats, wait_until

AUTO = {"transport": "auto"}


def used(node):
    return {name for name, size in node.stats()["bytes_by_nic"].items() if size}


def test_both_devices_carry_bytes(spawn, make_node):
    source, reader = spawn(), make_node()
    exchange(source, reader, SIZE)
    stats = reader.stats()
    assert stats["rdma"].startswith("available: rxe0")
    assert stats["peers"][source.address]["transport"] == "rdma"
    assert stats["bytes_by_route"] == {"rdma": SIZE}
    assert used(reader) == {"rxe0", "rxe1"}
    assert sum(stats["bytes_by_nic"].values()) >= stats["bytes_received"]["rdma"] == SIZE


def test_each_device_finds_the_one_that_it_reaches(spawn, make_node, cables):
    source = spawn(device_name=f"rxe0,{cables[1].far},{cables[0].far}")
    reader = make_node(device_name=f"{cables[0].near},{cables[1].near},rxe1")
    exchange(source, reader, SIZE)
    assert used(reader) == {cable.near for cable in cables}
    for cable in cables:
        assert cable.carried() >= reader.stats()["bytes_by_nic"][cable.near]


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [
        ({"device_name": "rxe1"}, None, "rxe1"),
        ({"device_name": " RXE0:1 , absent,"}, None, "rxe0"),
        ({}, "rxe1", "rxe1"),
        ({"device_name": "rxe0"}, "rxe1", "rxe0"),
    ],
)
def test_the_filter_chooses_the_device(make_node, monkeypatch, options, variable, expected):
    source = make_node()
    if variable:
        monkeypatch.setenv("RDMA_DEVICE_NAME", variable)
    reader = make_node(**options)
    source.put("key", pattern(SMALL))
    assert same(reader.get(source.address, "key"), pattern(SMALL))
    assert used(reader) == {expected}


@pytest.mark.parametrize(
    "options", [{"gid_index": 1, "traffic_class": 104, "service_level": 3}, {"streams": 1, "threads": 1}]
)
def test_settings_of_the_connection(spawn, make_node, cable, options):
    exchange(spawn(**far(cable), **options), make_node(**near(cable), **options), MIB)
    assert cable.carried() >= MIB


class TestRoutes:
    @pytest.mark.parametrize(("isolate", "route"), [(False, "rdma"), (True, "rdma_staged")])
    def test_with_a_token_the_questions_travel_in_tls(self, spawn, make_node, isolate, route):
        token = "a long random secret"
        reader = make_node(token=token)
        exchange(spawn(token=token, isolate=isolate), reader)
        assert reader.stats()["bytes_by_route"] == {route: SMALL}

    def test_registering_makes_a_source_direct_and_unregistering_undoes_it(self, make_node):
        source, reader, sent = make_node(pool=0), make_node(pool=0), pattern(MIB)

        def routes():
            source.put("key", sent, copy=False)
            assert same(reader.get(source.address, "key", out=np.zeros_like(sent)), sent)
            return reader.stats()["bytes_by_route"]

        assert routes() == {"rdma_staged": MIB}
        source.register(sent)
        assert routes() == {"rdma_staged": MIB, "rdma": MIB}
        source.unregister(sent)
        assert routes() == {"rdma_staged": 2 * MIB, "rdma": MIB}

    @pytest.mark.parametrize(("page", "route"), [(64, "rdma_staged"), (512, "rdma"), (16 * KIB, "rdma")])
    @pytest.mark.parametrize("registered", [True, False])
    def test_scattered_pages(self, make_node, page, route, registered):
        source, reader, count = make_node(pool=0), make_node(pool=0), MIB // page
        cache = pattern(2 * MIB).reshape(-1, page)
        source.register(cache)
        out = destination(reader, 2 * MIB, registered).reshape(-1, page)
        origins, targets = (np.random.default_rng(seed).permutation(count) * 2 for seed in range(2))
        source.put("key", towline.pages(cache, origins), copy=False)
        reader.get(source.address, "key", out=towline.pages(out, targets))
        assert same(out[targets], cache[origins])
        assert not out[1::2].any()
        assert reader.stats()["bytes_by_route"] == {route: MIB}

    @pytest.mark.parametrize("isolated", ["source", "reader"])
    def test_either_end_can_isolate(self, spawn, make_node, isolated):
        reader = make_node(isolate=isolated == "reader")
        exchange(spawn(isolate=isolated == "source"), reader, MIB)
        assert reader.stats()["bytes_by_route"] == {"rdma_staged": MIB}

    def test_a_push_is_read_from_a_sender_that_nobody_can_dial(self, spawn, make_node, cable):
        sender, receiver = spawn(advertise="127.0.0.1:1", **far(cable)), make_node(**near(cable))
        sender.push(receiver.address, "key", SMALL, copy=False)
        assert same(receiver.take("key"), pattern(SMALL))
        assert receiver.stats()["bytes_by_route"] == {"rdma": SMALL}
        assert cable.carried() >= SMALL

    def test_a_frozen_source_does_not_stall_a_direct_read(self, spawn, make_node):
        source, reader = spawn(), make_node()
        exchange(source, reader)
        hog = reader.empty(32 * MIB, "uint8")
        source.offer("key", SIZE, copy=False)
        op = reader.get_async(source.address, "key")
        wait_for_stats(reader, pool_waiters=1)
        source.freeze()
        del hog
        assert same(op.result(), pattern(SIZE))

    def test_one_node_serves_shm_rdma_and_tcp_peers_together(self, spawn, make_node, pod):
        source = spawn(**pod, **AUTO)
        readers = {"rdma": spawn(**AUTO), "tcp": spawn(transport="tcp"), "shm": spawn(**pod, **AUTO)}
        for reader in readers.values():
            reader.start(source.address, "key")
        wait_for_stats(source, waiting_readers=3)
        source.offer("key", SMALL, readers=3)
        source.result("key")
        for transport, reader in readers.items():
            reader.result("key")
            assert reader.holds("key", SMALL, 0)
            assert reader.stats()["bytes_received"][transport] == SMALL


class TestLosingADevice:
    @pytest.mark.parametrize("fault", ["down", "silence", "address"])
    @until_caught
    def test_the_other_finishes_and_it_is_used_again(self, spawn, make_node, cables, caplog, fault):
        source, reader, lost = spawn(**far(*cables)), make_node(**near(*cables)), cables[0]
        exchange(source, reader)
        source.offer("key", SIZE, copy=False)
        op = start_and_catch(reader, source, lost)
        with lost.broken(fault):
            assert same(op.result(), pattern(SIZE))
            assert lost.near in reason(reader)
            assert lost.near in caplog.text
            exchange(source, reader)
        assert reader.stats()["bytes_by_route"].keys() == {"rdma"}

        before = reader.stats()["bytes_by_nic"].get(lost.near, 0)
        wait_until(
            lambda: exchange(source, reader) or reader.stats()["bytes_by_nic"].get(lost.near, 0) > before
        )

    @until_caught
    def test_auto_finishes_over_tcp_when_none_is_left(self, spawn, make_node, pod, cables):
        source = spawn(**pod, **far(*cables), **AUTO, registers=True)
        reader = make_node(**near(*cables), **AUTO)
        exchange(source, reader)
        assert reader.stats()["bytes_by_route"] == {"rdma": SMALL}
        source.offer("key", SIZE, copy=False)
        with cables[1].broken("down"):
            op = start_and_catch(reader, source, cables[0])
            with cables[0].broken("down"):
                assert same(op.result(), pattern(SIZE))
                stats = reader.stats()
                assert stats["fallbacks"]["tcp_instead_of_rdma"]["bytes"] == stats["bytes_by_route"]["stream"]
                assert reason(reader).startswith("TCP")
                assert cables[0].near in reason(reader)

        before = reader.stats()["bytes_by_route"]["rdma"]
        wait_until(lambda: exchange(source, reader) or reader.stats()["bytes_by_route"]["rdma"] > before)

    @until_caught
    def test_a_named_transport_fails_when_none_is_left(self, spawn, make_node, cable):
        source, reader = spawn(**far(cable)), make_node(**near(cable))
        exchange(source, reader)
        source.offer("key", SIZE, copy=False)
        op = start_and_catch(reader, source, cable)
        with cable.broken(), pytest.raises(towline.Unavailable, match=f"{source.address}.*{cable.near}"):
            op.result()
        assert reader.stats()["bytes_by_route"] == {"rdma": SMALL}

        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                assert same(reader.get(source.address, "key"), pattern(SIZE))
                break
            except towline.Unavailable:
                assert time.monotonic() < deadline, "the device was never used again"
                time.sleep(0.1)


def test_a_port_that_was_down_at_the_start_is_taken_into_use(spawn, make_node, pod, cable, caplog):
    source = spawn(**pod, **far(cable), **AUTO, registers=True)
    with cable.broken("down"):
        reader = make_node(**near(cable), **AUTO)
        exchange(source, reader)
        assert reader.stats()["bytes_by_route"] == {"stream": SMALL}
    wait_until(lambda: f"has taken {cable.near} into use" in caplog.text)
    exchange(spawn(**pod, **far(cable), **AUTO, registers=True), reader)
    assert "rdma" in next(route for route in reader.stats()["bytes_by_route"] if route != "stream")


def start_and_catch(reader, source, cable):
    """Starts a read of "key", and leaves the cable holding answers to it."""
    cable.hold()
    op = reader.get_async(source.address, "key", timeout=PATIENCE)
    try:
        cable.catch(op.done)
    except BaseException:
        cable.release()
        raise
    return op
