"""What holds for every kind of store."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from store.entries import NAMESPACE, SHAPE, embedding, holds, log, put, settle, wait_until_it_works
from store.servers import CAPACITY, Link
from support import wait_until
from towline.integrations.stores import _store

SHORT = 0.5


@pytest.fixture
def link(server, monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORT", "tcp")
    link = Link(server.port)
    yield link
    link.close()


def test_one_encoder_finds_what_another_published(server, store, open_store, caplog):
    tensors = {
        "small": embedding(1, (1, 3)),
        "large": embedding(2, (1024, 2048)),
        "strided": embedding(3).T[::2],
        "tracked": embedding(4).requires_grad_(),
        "图 %s\n@id:": embedding(5),
    }
    with torch.inference_mode():
        tensors["inferred"] = embedding(6)
    assert all(store.publish(*entry) for entry in tensors.items())
    assert settle(store)["published"] == len(tensors)

    other = open_store(server.url())
    hits = other.load({"absent": SHAPE} | {name: tuple(one.shape) for name, one in tensors.items()})
    assert holds(other, "small", tensors["small"])
    assert other.stats().items() >= {"hits": 7, "misses": 1, "errors": 0}.items()
    other.close(timeout=0)
    server.kill()
    assert hits.keys() == tensors.keys()
    assert all(torch.equal(hits[name], one) for name, one in tensors.items())
    assert log(caplog) == []


def test_a_hit_is_the_callers_own(store):
    assert put(store, "a", embedding())
    store.load({"a": SHAPE})["a"].zero_()
    assert put(store, "a", embedding())
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: holds(store, "a", embedding()), range(16)))


def test_namespaces_share_nothing(server, store, open_store):
    assert put(store, "a", embedding())
    other = open_store(server.url(), dataclasses.replace(NAMESPACE, dtype=torch.float16))
    assert other.load({"a": SHAPE}) == {}
    assert put(other, "a", embedding(1, dtype=torch.float16))
    assert holds(other, "a", embedding(1, dtype=torch.float16))
    assert holds(store, "a", embedding())


def test_a_store_is_used_once_it_is_up_and_again_after_a_restart(idle_server, open_store, caplog):
    store = open_store(idle_server.url(), timeout=SHORT, wait=False)
    assert store.load({"a": SHAPE}) == {}
    assert not store.publish("a", embedding())
    wait_until(lambda: "counts as a miss" in "".join(log(caplog)))
    idle_server.start()
    wait_until_it_works(store, "a")

    idle_server.kill()
    assert store.load({"a": SHAPE}) == {}
    idle_server.start()
    wait_until_it_works(store, "b")
    assert store.load({"a": SHAPE}) == {}


def test_a_frozen_store_costs_one_timeout(server, open_store, caplog):
    store = open_store(server.url(), timeout=SHORT)
    wait_until_it_works(store, "a")
    errors = store.stats()["errors"]
    server.freeze()
    assert [store.load({"a": SHAPE}) for _ in range(10)] == [{}] * 10
    assert store.stats()["errors"] <= errors + 1
    assert not store.publish("b", embedding())
    assert any("too slow" in line for line in log(caplog))
    server.thaw()
    wait_until(lambda: holds(store, "a", embedding()))


def test_a_slow_store_is_a_miss(server, link, open_store):
    store = open_store(server.url(link.port), timeout=SHORT)
    wait_until_it_works(store, "a")
    link.is_slow = True
    assert store.load({"a": SHAPE}) == {}
    link.is_slow = False
    wait_until(lambda: holds(store, "a", embedding()))


def test_a_connection_that_stays_silent_is_replaced(server, link, open_store, monkeypatch):
    monkeypatch.setattr(_store, "_GRACE_SECONDS", SHORT)
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "1")
    store = open_store(server.url(link.port), timeout=SHORT)
    wait_until_it_works(store, "a")
    link.silence()
    wait_until(lambda: holds(store, "a", embedding()))


def test_a_full_store_stays_in_use(store, caplog):
    assert not put(store, "huge", torch.zeros(CAPACITY // 1024, 520, dtype=torch.bfloat16))
    assert store.stats().items() >= {"errors": 1, "dropped": 1, "available": 1}.items()
    (line,) = log(caplog)
    assert "did not take" in line
    wait_until_it_works(store, "a")  # Redis is full until it has let go of the request.


def test_a_damaged_entry_is_a_miss_and_spoils_no_other(server, store, caplog):
    size = embedding().nbytes
    damaged = {f"\x1b[2J\n{length}": b"x" * length for length in (5, size + 24, size + 48, 2 * size)}
    for identifier, value in damaged.items():
        server.plant(NAMESPACE.key(identifier), value)
    assert put(store, "turned", embedding().T)
    assert put(store, "good", embedding())

    assert list(store.load(dict.fromkeys([*damaged, "turned", "good"], SHAPE))) == ["good"]
    assert store.stats().items() >= {"errors": 5, "misses": 5, "available": 1}.items()
    (line,) = log(caplog)
    assert line.isprintable()
    assert r"@id:\x1b[2J\n5" in line


def test_a_payload_that_changes_in_the_store_is_a_miss(server, store, caplog):
    tensor = embedding(shape=(16, 1024))
    assert put(store, "a", tensor)
    assert put(store, "b", embedding(1))
    server.spoil(store, NAMESPACE.key("a"), tensor[8].view(torch.uint8).numpy().tobytes())
    assert not holds(store, "a", tensor)
    assert "checksum" in log(caplog)[0]
    assert holds(store, "b", embedding(1))
    assert put(store, "a", tensor)
    assert holds(store, "a", tensor)


def test_a_buffer_may_be_reused_once_it_is_published(server, store):
    server.freeze()
    buffer = embedding()
    assert all(store.publish(str(seed), buffer.copy_(embedding(seed))) for seed in range(4))
    buffer.zero_()
    server.thaw()
    assert settle(store)["published"] == 4
    assert all(holds(store, str(seed), embedding(seed)) for seed in range(4))


def test_what_is_pending_is_bounded(server, open_store):
    size = embedding().nbytes
    store = open_store(server.url(), max_pending_items=3, max_pending_bytes=f"{4 * size // 1024} KiB")
    server.freeze()
    batch = embedding(shape=(8, *SHAPE))
    assert store.publish("view", batch[0])
    assert not store.publish("view", batch[0])
    assert not store.publish("too large", batch[:4].flatten(0, 1))
    assert store.publish("second", batch[1])
    assert store.publish("third", embedding())
    assert not store.publish("fourth", batch[2])
    assert store.stats().items() >= {"pending": 3, "pending_bytes": 3 * size, "dropped": 3}.items()
    server.thaw()
    assert settle(store).items() >= {"published": 3, "pending_bytes": 0}.items()
    assert holds(store, "second", batch[1])


def test_closing_waits_for_what_is_pending_but_not_for_a_frozen_store(server, open_store):
    before = set(threading.enumerate())
    hurried, patient = open_store(server.url()), open_store(server.url())
    assert all(patient.publish(str(seed), embedding(seed)) for seed in range(8))
    patient.close(timeout=60)
    assert patient.stats()["published"] == 8

    server.freeze()
    assert hurried.publish("a", embedding())
    hurried.close(timeout=0.1)
    assert hurried.stats().items() >= {"pending": 0, "dropped": 1}.items()
    assert (hurried.load({"0": SHAPE}), hurried.publish("b", embedding())) == ({}, False)
    wait_until(lambda: not any("towline-store" in one.name for one in set(threading.enumerate()) - before))
