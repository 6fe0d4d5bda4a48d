"""Mooncake's own faults. test_namespace.py runs these."""

import contextlib
import json
import os
import pathlib
import signal

import pytest
import torch

from remote import freeze
from store.entries import NAMESPACE, SHAPE, embedding, holds, log, put, wait_until_it_works
from store.servers import CAPACITY, HOST
from support import run_script, wait_until


def child(store, role):
    return store._backend._processes[role]._child


def test_a_read_that_outlives_its_deadline_touches_no_hit(server, store, open_store):
    assert put(store, "a", embedding(1))
    assert put(store, "b", embedding(2))
    other = open_store(server.url().replace(str(CAPACITY), "0"), timeout=0.5)
    hits = {}
    wait_until(lambda: hits.update(other.load({"a": SHAPE})) or hits)

    freeze(child(store, "keeper").pid)
    late = other.load({"b": SHAPE})
    child(store, "keeper").send_signal(signal.SIGCONT)
    wait_until(lambda: holds(other, "b", embedding(2)))
    assert late == {}
    assert torch.equal(hits["a"], embedding(1))


def test_a_client_whose_transfer_failed_is_killed_and_its_segment_stays(server, store, open_store, caplog):
    assert put(store, "here", embedding())
    other = open_store(server.url().replace(str(CAPACITY), str(4 * CAPACITY)))
    only_fits_there = torch.zeros(CAPACITY // 1024, 520, dtype=torch.bfloat16)
    assert put(other, "there", only_fits_there)
    reader = child(store, "reader")
    child(other, "keeper").kill()
    child(other, "keeper").wait()

    assert not holds(store, "there", only_fits_there)
    assert "Mooncake's get gave" in log(caplog)[0]
    assert reader.poll() == -signal.SIGKILL
    wait_until(lambda: holds(store, "here", embedding()))


def test_clients_that_crash_are_replaced_and_none_outlives_the_store(store):
    assert put(store, "a", embedding())
    for role in ("reader", "writer"):
        child(store, role).kill()
    wait_until_it_works(store, "b")
    children = [child(store, role) for role in ("reader", "writer", "keeper")]
    store.close(timeout=0)
    assert not any(pathlib.Path(f"/proc/{one.pid}").exists() for one in children)


def test_vllms_file_names_the_master_and_the_value_is_vllms(server, open_store, tmp_path, monkeypatch):
    settings = {"master_server_address": f"{HOST}:{server.port}", "global_segment_size": "0.03125 GB"}
    (tmp_path / "file").write_text(json.dumps({**settings, "protocol": "tcp", "local_buffer_size": 1}))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", os.fspath(tmp_path / "file"))
    store = open_store("mooncake://")
    server.plant(
        NAMESPACE.key("a"), bytes.fromhex("4e4f4f4d 0c000000 0100000000000000 0200000000000000 803f00c0")
    )
    assert holds(store, "a", torch.tensor([[1, -2]], dtype=torch.bfloat16))


def test_no_client_outlives_a_process_that_is_killed(server):
    """One waits in `setup`, where Mooncake holds the GIL, and the others cannot reach their master."""
    code = """
        import os, signal, socket, sys, torch
        from towline.integrations.stores import Namespace, SharedStore
        silent = socket.create_server(("127.0.0.1", 0))
        urls = sys.argv[1], "mooncake://%s:%d" % silent.getsockname()
        idle, stuck = (SharedStore(url, Namespace("", "", torch.half), timeout=3600) for url in urls)
        idle.load({"a": (1, 1)})
        connection = silent.accept()
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        print(*(one._child.pid for store in (idle, stuck) for one in store._backend._processes.values()))
        sys.stdout.flush()
        os._exit("mooncake" in sys.modules)
    """

    def has_ended(pid):
        with contextlib.suppress(OSError):
            return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        return True

    children = run_script(code, server.url(), str(server.process.pid)).split()
    assert len(children) == 3
    wait_until(lambda: all(map(has_ended, children)))


def test_a_forked_child_that_exits_leaves_its_parents_clients_alone(server):
    code = """
        import os, sys, time, torch
        from towline.integrations.stores import Namespace, SharedStore
        store = SharedStore(sys.argv[1], Namespace("", "", torch.half), timeout=3600)
        store.publish("a", torch.ones(1, 1).half())
        while store.stats()["pending"]:
            time.sleep(0.01)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(list(store.load({"a": (1, 1)})), store.stats()["errors"])
    """
    assert run_script(code, server.url()) == "['a'] 0"


@pytest.mark.parametrize("query", ["protocol=TCP", "metadata_server=p2phandshake"])
def test_mooncakes_keywords_may_be_in_any_letter_case(server, open_store, query):
    store = open_store(f"mooncake://{HOST}:{server.port}?global_segment_size=32MiB&{query}")
    assert put(store, "a", embedding())
    assert holds(store, "a", embedding())
