"""What all peers of a node share has bounds, and no peer can take it from the others."""

import contextlib
import mmap
import os
import pathlib
import socket
import struct

import numpy as np
import pytest

import wire
from page_faults import page_faults_held
from stage import SIZE, start
from support import KIB, MIB, PATIENCE, pattern, same, wait_for_stats, wait_until
from wire import HELD, LEASE_ENDED, LENT, Wire

DATA = pattern(16 * MIB)


def leased(connect, key=b"key"):
    """A session that is played by hand and holds a lease as request 1, and a data connection of it."""
    session = connect().handshake(b"")
    session.get(1, key)
    session.expect(wire.GRANT)
    return session, connect().handshake(b"", ticket=session.ticket)


def neighbour_of(node):
    return lambda: Wire.to_neighbour(node.stats()["incarnation"])


def stall(connection, **options):
    """Asks for more than the socket holds, and reads nothing."""
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    for chunk in range(4):
        connection.ask(1, chunk * 4 * MIB, 4 * MIB, **options)
    connection.socket.recv(1, socket.MSG_PEEK)


def pipes_of(pid):
    count = 0
    for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            count += os.readlink(link).startswith("pipe:")
    return count


def test_readers_that_stall_keep_no_pipe_from_the_others(spawn):
    source = spawn()
    source.offer("key", DATA.size, copy=False, readers=100)
    pipes = pipes_of(source.pid)
    peers = [leased(lambda: Wire.to(source.address)) for _ in range(41)]
    for _, connection in peers[1:]:
        stall(connection, takes_lent=True)
    wait_until(lambda: pipes_of(source.pid) == pipes)
    assert peers[0][1].fetch(1, 0, MIB, takes_lent=True) == (DATA[:MIB].tobytes(), LENT)
    for chunk in DATA.reshape(4, -1):
        assert peers[1][1].answer(4 * MIB) == (chunk.tobytes(), LENT)


def test_a_chunk_whose_lease_ends_midway_is_padded_with_nobodys_bytes(make_node):
    source = make_node(threads=1)
    secret = np.full((8192, 512), 0xAA, np.uint8)[:, :256]
    source.put("secret", secret, copy=False)
    op = source.put("key", np.ones(16 * MIB, np.uint8), copy=False)
    _session, connection = leased(lambda: Wire.to(source.address))
    stall(connection)
    assert same(make_node(transport="tcp", isolate=True).get(source.address, "secret"), secret)
    assert op.cancel()
    answers = [connection.answer(4 * MIB) for _ in range(4)]
    assert answers[-1] == (b"", LEASE_ENDED)
    assert set(b"".join(data for data, _ in answers)) == {0, 1}


def test_frozen_neighbours_cannot_use_up_the_staging_memory(make_node):
    source = make_node(isolate=True)
    source.put("key", DATA, copy=False, readers=1000)
    peers = [leased(neighbour_of(source)) for _ in range(200)]
    for _, connection in peers:
        connection.ask(1, 0, 16, slot=0)
    answers = [connection.answer(16) for _, connection in peers]
    assert source.stats()["staging_bytes"] <= 192 * MIB
    assert set(answers) == {(b"", HELD), (DATA[:16].tobytes(), HELD)}, "the last get no ring"
    assert same(make_node().get(source.address, "key"), DATA)
    wait_until(lambda: source.stats()["staging_bytes"] <= 128 * MIB)


def test_a_ring_shows_its_reader_only_its_own_bytes(make_node):
    source, earlier = make_node(isolate=True), make_node()
    source.put("secret", DATA, copy=False)
    source.put("key", np.ones(MIB, np.uint8), copy=False)
    earlier.get(source.address, "secret")
    earlier.close()
    wait_for_stats(source, staging_bytes=0)
    _session, connection = leased(neighbour_of(source))
    assert connection.fetch(1, 0, 16, slot=0) == (b"", HELD)
    assert connection.files[0].read().rstrip(b"\0") == bytes([1] * 16)


def test_without_a_descriptor_for_the_ring_the_socket_carries_the_bytes(site):
    host = site.host()
    caller, peer = start(host, isolate=True, streams=1), start(host)
    for key, size in ("small", 8), ("large", SIZE):
        peer.offer(key, size)
    caller.read(peer.address, "small")
    caller.leave_descriptors(1)
    assert same(caller.read(peer.address, "large"), pattern(SIZE))


def test_a_pusher_whose_memory_cannot_be_read_stalls_nobody(spawn, make_node):
    """As one that is swapped out, or in the middle of a large fork."""
    node = spawn(threads=1)
    node.offer("key", 4 * MIB, copy=False)
    pusher = neighbour_of(node)().handshake(b"")
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    with page_faults_held(page, in_kernel=True) as is_read:
        introduction = wire.frame(wire.INTRODUCE, struct.pack("<QQ", 7, page.ctypes.data))
        socket.send_fds(pusher.socket, [introduction], [pusher.files[0].fileno()])
        assert is_read()
        assert same(make_node().get(node.address, "key"), pattern(4 * MIB))
        make_node().push(node.address, "pushed", DATA, timeout=PATIENCE).result()


def test_a_pusher_on_another_host_is_named_by_where_it_called_from(site):
    pusher, receiver = (
        start(site.host(lan="10.0.0.1/24")),
        start(site.host(lan="10.0.0.2/24"), listen=":7000"),
    )
    assert pusher.address.startswith("127.0.0.1:")
    receiver.watch()
    pusher.push(receiver.address, "key", 8)
    pusher.result("key")
    pusher.kill()
    assert receiver.wait_for_a_lost_peer() == pusher.address.replace("127.0.0.1", "10.0.0.1")


@pytest.mark.parametrize("is_local", [False, True])
def test_frames_keep_their_order_behind_one_that_is_decoded_on_the_pool(source, is_local):
    source.put("key", b"bytes", readers=100)
    peer = (neighbour_of(source)() if is_local else Wire.to(source.address)).handshake(b"")
    for request in range(1, 9):
        # A node ignores what follows the fields that it knows.
        peer.get(request, b"key", later=bytes(MIB * (request % 2)))
    assert [struct.unpack_from("<Q", peer.expect(wire.GRANT))[0] for _ in range(8)] == list(range(1, 9))
    peer.send(wire.GRANT, b"\xff" * MIB)
    with pytest.raises((EOFError, wire.Goodbye)):
        peer.expect(wire.GRANT)


def test_workers_end_with_their_last_peer(spawn, make_node):
    source, reader = spawn(threads=2), make_node(transport="tcp", streams=4)

    def workers():
        names = pathlib.Path(f"/proc/{source.pid}/task").glob("*/comm")
        with contextlib.suppress(OSError):
            return [name.read_text() for name in names].count("towline-worker\n")

    source.offer("key", DATA.size)
    assert workers() == 0
    reader.get(source.address, "key")
    wait_until(lambda: workers() == 2)
    reader.close()
    wait_until(lambda: workers() == 0)
