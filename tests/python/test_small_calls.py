"""The short cuts that small calls take when they repeat: queues, held releases, and remembered types."""

import array
import collections
import pathlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import towline
from support import KIB, MIB, PATIENCE, SANITIZED, pattern, run_script, same, wait_for_stats, wait_until
from towline import _flat

SMALL = pattern(100)
# More than it takes for a session to move.
CALLS = 20


def queues(remote):
    return pathlib.Path(f"/proc/{remote.pid}/maps").read_text().count("memfd:towline-queue")


def chat(reader, source):
    source.offer("small", SMALL.size, readers=CALLS)
    for _ in range(CALLS):
        assert same(reader.get(source.address, "small"), SMALL)
    source.result("small")


class TestQueues:
    @pytest.fixture
    def peer(self, spawn, reader):
        """A source whose session with `reader` has moved."""
        peer = spawn()
        chat(reader, peer)
        assert queues(peer) == 2
        return peer

    def test_only_a_busy_session_on_one_host_has_them(self, spawn, make_node):
        peer, near, far = spawn(), make_node(), make_node(transport="tcp")
        chat(far, peer)
        peer.offer("once", SMALL.size)
        near.get(peer.address, "once")
        peer.result("once")
        assert queues(peer) == 0
        chat(near, peer)
        assert queues(peer) == 2
        near.close()
        wait_until(lambda: queues(peer) == 0)

    def test_more_may_be_under_way_than_they_hold(self, peer, reader):
        peer.offer("inline", 64 * KIB, readers=12)
        for op in [reader.get_async(peer.address, "inline") for _ in range(12)]:
            assert same(op.result(), pattern(64 * KIB))

    def test_a_first_push_still_passes_its_pool(self, peer, reader):
        reader.push(peer.address, "pushed", pattern(MIB), copy=True).result(PATIENCE)
        assert peer.stats()["bytes_by_route"] == {"mapped": MIB}

    def test_a_killed_peer_is_noticed(self, peer, reader):
        op = reader.get_async(peer.address, "absent", timeout=PATIENCE)
        wait_for_stats(peer, waiting_readers=1)
        peer.kill()
        with pytest.raises(towline.PeerLost):
            op.result()

    def test_a_frozen_peer_is_noticed(self, spawn, make_node):
        peer, reader = spawn(), make_node(peer_timeout=1)
        wait_until(lambda: not chat(reader, peer) and queues(peer) == 2)
        peer.freeze()
        with pytest.raises(towline.PeerLost):
            reader.get(peer.address, "absent", timeout=PATIENCE)

    @pytest.mark.skipif(SANITIZED, reason="ThreadSanitizer cannot start a thread in such a child")
    def test_a_forked_child_leaves_them_to_its_parent(self, spawn):
        peer = spawn()
        peer.offer("small", SMALL.size, readers=3 * CALLS)
        script = f"""
            import os, sys, towline

            def chat(node):
                print(len({{bytes(node.get("{peer.address}", "small")) for _ in range({CALLS})}}), flush=True)

            node = towline.Node(pool="1MiB", peer_timeout=60)
            chat(node)
            if os.fork() == 0:
                own = towline.Node(pool="1MiB", peer_timeout=60)
                node.close()
                del node
                chat(own)
                sys.exit(0)
            assert os.wait()[1] == 0
            chat(node)
            print(node.stats()["errors"])
        """
        assert run_script(script).split() == ["1", "1", "1", "{}"]
        peer.result("small")


@pytest.mark.parametrize("then", ["sys.stdin.read()", "os._exit(0)"], ids=["idles", "exits"])
def test_the_last_release_of_a_quick_reader_arrives(make_node, then):
    if SANITIZED and "_exit" in then:
        pytest.skip("the threads that it leaves would be reported")
    source = make_node(transport="tcp")
    op = source.put("small", SMALL, readers=500)
    script = f"""
import os, sys, towline
node, out = towline.Node(pool=0, peer_timeout=600), bytearray({SMALL.size})
for _ in range(500):
    node.get("{source.address}", "small", out=out)
{then}
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        op.result(PATIENCE)
    assert process.returncode == 0


class Subclass(np.ndarray):
    pass


def read_only(tensor):
    tensor.flags.writeable = False
    return tensor


VALUES = {
    "array": lambda: np.arange(6, dtype="f").reshape(2, 3).T,
    "subclass": lambda: np.arange(6).view(Subclass),
    "read-only": lambda: read_only(np.arange(6)),
    "big-endian": lambda: np.arange(6, dtype=">i4"),
    "bfloat16": lambda: np.arange(6).astype(ml_dtypes.bfloat16),
    "objects": lambda: np.array([None]),
    "text array": lambda: np.array(["a"]),
    "scalar": lambda: np.float64(1.5),
    "float": lambda: 1.5,
    "bytes": lambda: b"abc",
    "bytearray": lambda: bytearray(b"abc"),
    "array.array": lambda: array.array("h", [1, 2]),
    "pages": lambda: towline.pages(np.arange(6), [4, 1]),
    "nested": lambda: collections.OrderedDict(a=[b"abc", np.arange(3)], b=(1, "c")),
    "set": lambda: {1},
}


def described(value):
    if isinstance(value, towline.Tensor):
        return value.dtype, value.shape, bytes(value)
    if isinstance(value, dict):
        return {key: described(part) for key, part in value.items()}
    return [*map(described, value)] if isinstance(value, list | tuple) else value


def test_a_type_that_is_remembered_gives_the_same_results_and_errors(source, reader, monkeypatch):
    def outcome(sent, out, **options):
        try:
            op = source.put("key", sent, **options)
        except towline.InvalidArgument as error:
            return f"put: {error}"
        try:
            received = reader.get(source.address, "key", out=out)
            return described(received) if out is None else received is out
        except towline.InvalidArgument as error:
            return f"get: {error}"
        finally:
            op.cancel()

    def outcomes(make, remembered):
        monkeypatch.setattr(_flat, "TENSOR_TYPES", remembered)
        return [outcome(make(), out, copy=copy) for out in (None, make()) for copy in (True, False)]

    monkeypatch.setattr(_flat, "TENSOR_TYPES", remembered := set())
    for make in VALUES.values():
        outcome(make(), None)
    assert {np.ndarray, bytes} <= remembered
    monkeypatch.setattr(_flat, "_MOST_TENSOR_TYPES", 0)
    for name, make in VALUES.items():
        assert outcomes(make, remembered) == outcomes(make, set()), name
