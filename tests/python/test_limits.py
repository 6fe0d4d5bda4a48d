"""Each limit of docs/reference/limits.md holds, and past it comes a quick refusal that names it."""

import contextlib
import itertools
import os
import pathlib
import re
import resource
import socket
import struct
import time

import numpy as np
import pytest

import towline
import wire
from support import KIB, MIB, PATIENCE, SANITIZED, run_script, wait_for_stats, with_helpers
from towline import _nesting

PAGES = 1 << 22
REQUESTS = 1 << 18


def capped(mebibytes, cpu_seconds=20):
    """Runs a test with two nodes in a process that may take only so much more memory, and little time."""

    def decorate(body):
        def test():
            run_script(with_helpers(f"import test_limits; test_limits.{body.__name__}.run()"))

        def cap():
            taken = int(re.search(r"VmData:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
            resource.setrlimit(resource.RLIMIT_DATA, (taken * KIB + mebibytes * MIB,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + cpu_seconds,) * 2)

        def run():
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            options = {"pool": "128MiB", "prefault": False, "peer_timeout": 60, "threads": 2, "streams": 1}
            with towline.Node(**options) as source, towline.Node(**options) as reader:
                if not SANITIZED:  # A sanitizer takes many times the memory and the time.
                    cap()
                body(source, reader)

        test.run = run
        return test

    return decorate


def refused(limit, error=towline.InvalidArgument):
    return pytest.raises(error, match=rf"(the limit is|at most) {limit}\b")


def moved(source, reader, data, **options):
    source.put("key", data, copy=False)
    return reader.get(source.address, "key", timeout=PATIENCE, **options)


def nested(levels, value, copies=1):
    for _ in range(levels):
        value = [value] * copies
    return value


def endless(*shape):
    return np.broadcast_to(np.int64(0), shape)


@contextlib.contextmanager
def asked_by(reader):
    """A source that is played by hand, the reader's get of it, and that get's request."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        op = reader.get_async(server.getsockname(), "key", timeout=PATIENCE)
        with server.accept()[0] as connection:
            peer = wire.Wire(connection)
            peer.welcome(b"")
            yield peer, op, struct.unpack_from("<Q", peer.expect(wire.GET))[0]


@capped(128)
def test_names(source, reader):
    longest = "é" * 2048
    source.push(reader.address, longest, [b"x"], group=longest, content=longest).result()
    assert reader.take(longest, content=longest) == [b"x"]
    for name in ("key", "group", "content"):
        with refused(4096):
            source.push(reader.address, **{"key": "k", name: longest + "e"}, data=b"x")


@capped(128)
def test_ranks(source, reader):
    most = [f"127.0.0.1:{port}" for port in range(1, 1025)]
    source.ranks = most
    assert moved(source, reader, 7) == 7  # The handshake carries them.
    assert source.ranks == most
    for ranks in ([*most, "127.0.0.1:1025"], [f"{'h' * 250}:1"] * 131, itertools.repeat("127.0.0.1:1")):
        with refused(1024):
            source.ranks = ranks


@capped(128)
def test_dimensions(source, reader):
    assert moved(source, reader, source.empty((1,) * 64, "uint8"), select=(slice(1),) * 64).shape == (1,) * 64
    for shape in ((1,) * 65, range(10**12), itertools.repeat(1)):
        with refused(64):
            source.empty(shape, "uint8")
    for select in ((0,) * 66, (range(PAGES // 8),) * 1000):
        with pytest.raises(towline.InvalidArgument, match="one list, one ellipsis and 64 indices at most"):
            reader.get(source.address, "key", select=select)


@capped(128)
def test_nesting(source, reader):
    assert moved(source, reader, nested(64, b"x")) == nested(64, b"x")
    cycle = {}
    cycle.update(left=cycle, right=[cycle])
    for data in (nested(65, b"x"), nested(100_000, 1), cycle):
        with pytest.raises(towline.InvalidArgument, match="more than 64 deep"):
            source.put("key", data)


@capped(384)
def test_tensors(source, reader):
    tensor = np.ones(1, np.uint8)
    assert len(moved(source, reader, [tensor] * 65536)) == 65536
    for data in ([tensor] * 65537, nested(40, tensor, copies=2)):
        with refused("(65536|16 MiB)"):
            source.put("key", data)


@capped(384)
def test_plain_values(source, reader):
    longest = "x" * (16 * MIB - 11)  # The rest is the format's own.
    assert moved(source, reader, longest) == longest
    with refused("16 MiB"):
        source.put("key", longest + "x")


@capped(128)
def test_small_data_that_would_unfold_into_terabytes(source, reader):
    assert moved(source, reader, nested(10, "x", copies=2)) == nested(10, "x", copies=2)
    text = "x" * MIB
    for data in (nested(60, 1, copies=2), [text] * MIB, [{text: 1}] * MIB, {text: [b""] * 60_000}):
        with refused("16 MiB"):
            source.put("key", data)
        with refused("16 MiB"):
            reader.get(source.address, "key", out=data)


@capped(512)
def test_pages(source, reader):
    tensor = np.arange(1, 8, dtype=np.uint8)
    pages = np.arange(PAGES + 1) % 7
    assert np.array_equal(moved(source, reader, towline.pages(tensor, pages[1:])), tensor[pages[1:]])
    assert np.array_equal(moved(source, reader, tensor, select=pages[1:]), tensor[pages[1:]])
    for many in (pages, range(10**12), itertools.repeat(0), endless(10**12)):
        with refused(PAGES):
            source.put("key", towline.pages(tensor, many))
    with refused(PAGES):
        reader.get(source.address, "key", select=range(10**12))
    with pytest.raises(towline.InvalidArgument, match="one dimension"):
        towline.pages(tensor, endless(2, 10**12))


@capped(384)
def test_a_selection_cannot_make_the_source_build_a_list_for_each_tensor(source, reader):
    tensors = [np.ones(length, np.uint8) for length in range(1, 4097)]
    select = [-1] * (PAGES // 4)
    assert len(moved(source, reader, tensors[:16], select=select)) == 16
    with refused(4 * PAGES):
        moved(source, reader, tensors, select=select)
    assert moved(source, reader, tensors[:1] * 32, select=select)[31].shape == (PAGES // 4,)


@capped(384)
def test_a_destination_that_repeats_its_pages_is_refused_without_listing_them(source, reader):
    count = 1 << 17
    memory = np.zeros(count + 4096, np.uint8)
    source.put("key", None)
    for tensors in ([memory] * 4096, [memory[start:][:count] for start in range(4096)]):
        with pytest.raises(towline.InvalidArgument, match=r"the item has none|share memory"):
            reader.get(source.address, "key", out=towline.pages(tensors, range(count)))


@capped(128)
def test_a_broadcast_view_is_never_unfolded(source, reader):
    with pytest.raises(towline.PoolFull, match="128 MiB"):
        source.put("key", endless(1 << 40), timeout=PATIENCE)
    with pytest.raises(towline.PoolFull, match="128 MiB"):
        moved(source, reader, endless(1 << 40))
    with pytest.raises(towline.InvalidArgument, match="too large for any memory"):
        source.put("key", endless(1 << 54), copy=False)
    assert moved(source, reader, endless(1 << 40), select=slice(3)).shape == (3,)


@capped(768)
def test_an_item_at_all_limits_at_once_keeps_its_session(source, reader):
    memory = source.empty(64, "uint8").numpy()
    intricate = np.lib.stride_tricks.as_strided(memory, (2,) * 29, (1,) * 29)
    data = [towline.pages(memory, endless(PAGES)), *[intricate] * 65535]
    with pytest.raises(towline.PoolFull):
        moved(source, reader, data)


@capped(768)
def test_pieces(source, reader):
    most = 1 << 21
    there, here = np.arange(2 * most + 2).astype(np.uint8), np.zeros(most + 1, np.uint8)
    for node, memory in ((source, there), (reader, here)):
        node._core.raw().expose([memory.ctypes.data], [memory.nbytes])

    def read(count):
        places = range(here.ctypes.data, 2**63), range(there.ctypes.data, 2**63, 2)
        pieces = *(list(addresses[:count]) for addresses in places), [1] * count
        reader._core.raw().transfer(False, source.address, *pieces, PATIENCE)

    read(most)
    assert np.array_equal(here[:most], there[: 2 * most : 2])
    with refused(most):
        read(most + 1)


@capped(384)
def test_frames(source, reader):
    with asked_by(reader) as (peer, op, request):
        grant = wire.grant(request, [1], wire.INLINE, b"x")[4:] + bytes(8)  # An empty reach.
        peer.socket.sendall(wire.text(grant.ljust(64 * MIB - 4, b"\0")))
        assert bytes(op.result()) == b"x"
    with asked_by(reader) as (peer, op, _), refused("64 MiB", towline.Refused):
        peer.socket.sendall(struct.pack("<I", 64 * MIB - 3))
        op.result()
    stranger = wire.Wire.to(source.address)
    stranger.socket.sendall(struct.pack("<I", 1021) + b"\1TOWL")
    with refused("1 KiB", wire.Goodbye):
        stranger.expect(wire.CHALLENGE)


@capped(384)
def test_a_frame_of_many_empty_lists_is_not_decoded(source, reader):
    """Each axis brings a list of its own."""
    segments, axes = 43_000, 64
    axis = np.zeros((segments, axes, 6), "<u4")
    axis[..., 4] = np.arange(1, segments * axes + 1).reshape(segments, axes)
    heads = np.tile(np.array([0, 0, 1, 0, axes], "<u4"), (segments, 1))
    listed = struct.pack("<I", segments) + np.hstack([heads, axis.reshape(segments, -1)]).tobytes()
    del axis
    with asked_by(reader) as (peer, op, request):
        head = struct.pack("<Q", request) + wire.manifest([1]) + bytes([wire.INLINE]) + wire.text(b"x")
        peer.send(wire.GRANT, head + listed + bytes(12))
        with refused(1 << 17, towline.Refused):
            op.result()


@capped(128)
def test_a_description_cannot_claim_memory_that_it_does_not_bring(source, reader):
    item = {"x": memoryview(bytes(MIB))}
    as_bytes = b"\xd4\x02x"
    assert _nesting.join(b"\xc1tree1\x91" + as_bytes, item, None) == [bytes(MIB)]
    for tree in (
        b"\xdd\x7f\xff\xff\xff",
        b"\xdc\xff\xff" + as_bytes * 65535,
        b"\x91" * 65 + b"\0",
        b"\x91" * MIB,
    ):
        with pytest.raises(towline.Refused, match="malformed"):
            _nesting.join(b"\xc1tree1" + tree, item, None)


def first_refusal(peer):
    """Reads past all other answers."""
    seen = b""
    while not (found := re.search(rb"at most \d+ \w+ at once", seen)):
        more = peer.socket.recv(MIB)
        assert more
        seen = seen[-100:] + more
    return found[0].decode()


@capped(384)
def test_reads_of_one_peer(source, reader):
    peer = wire.Wire.to(source.address).handshake(b"")
    rest = wire.text(b"absent") + struct.pack("<????IQ", True, False, False, False, 0, 0)
    peer.socket.sendall(
        b"".join(wire.frame(wire.GET, struct.pack("<Q", one) + rest) for one in range(REQUESTS + 1))
    )
    assert first_refusal(peer) == f"at most {REQUESTS} reads at once"
    assert source.stats()["waiting_readers"] == REQUESTS
    assert moved(source, reader, 7) == 7


@capped(768)
def test_pushes_of_one_peer(source, reader):
    peer = wire.Wire.to(reader.address).handshake(b"")
    peer.send(wire.INTRODUCE, bytes(16))
    rest = (
        wire.text(b"") + wire.text(b"one content") + wire.manifest([1]) + struct.pack("<I?", 600_000, False)
    )
    bodies = (struct.pack("<QQ", one, 1) + wire.text(b"%d" % one) + rest for one in range(REQUESTS + 1))
    peer.socket.sendall(b"".join(wire.frame(wire.ANNOUNCE, body) for body in bodies))
    assert first_refusal(peer) == f"at most {REQUESTS} pushes at once"
    assert reader.stats()["deliveries"] == REQUESTS
    source.push(reader.address, "key", 7).result()
    assert reader.take("key") == 7


@pytest.mark.slow
@capped(2048, cpu_seconds=120)
def test_operations_of_one_node(source, reader):
    source.put("key", 7)
    first = reader.take_async("0", timeout=600)
    for number in range(1, 1 << 20):
        reader.take_async(str(number), timeout=600)
    for call in (lambda: reader.get(source.address, "key"), lambda: reader.put("key", b"data")):
        with refused(1 << 20, towline.Unavailable):
            call()
    first.cancel()
    assert reader.get(source.address, "key") == 7
    os._exit(0)  # Ending them all would take longer than the test.


@capped(512)
def test_equal_lists_of_pages_count_once(source, reader):
    layers = np.zeros((5, PAGES), np.uint8)
    out = [towline.pages(layer, np.arange(PAGES)[::-1]) for layer in layers]
    moved(source, reader, list(np.ones_like(layers)), out=out)
    assert layers.all()


@capped(128)
def test_connections_that_have_not_proved_the_token(source, reader):
    def stranger():
        peer = wire.Wire.to(source.address)
        return peer, peer.hello(b"")

    strangers = [stranger() for _ in range(256)]
    assert source.stats()["connections_rejected"] == 0
    strangers.append(stranger())
    wait_for_stats(source, connections_rejected=1)
    with pytest.raises(wire.Goodbye, match="more than 256 handshakes"):
        strangers[0][0].expect(wire.WELCOME)
    second, proof = strangers[1]
    second.send(wire.PROOF, wire.text(proof))
    second.expect(wire.PROOF)
    assert moved(source, reader, 7) == 7


@capped(128)
def test_connections_that_say_nothing(source, reader):
    silent = [wire.Wire.to(source.address) for _ in range(257)]
    with pytest.raises(EOFError):
        silent[0].read(1)
    silent[1].handshake(b"")
    assert source.stats()["connections_rejected"] == 1
