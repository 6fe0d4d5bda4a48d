"""Promise 6, a stranger reaches nothing; and the wire format as it is documented."""

import contextlib
import mmap
import os
import pathlib
import random
import socket
import struct

import numpy as np
import pytest

import towline
import wire
from flight import Flight, until_caught
from support import KIB, MIB, PATIENCE, pattern, same, wait_for_stats, wait_until
from wire import HELD, LEASE_ENDED, LENT, Wire

TOKEN = b"a shared secret"
DATA = pattern(256 * KIB)
# Large enough for its pages to be lent to a socket.
LARGE = pattern(2 * MIB)
USE_QUEUE = 36


@pytest.fixture
def guarded(make_node):
    node = make_node(token=TOKEN.decode(), encrypt=False)
    node.put("key", DATA)
    return node


@pytest.fixture
def connect(guarded, path):
    """Opens a bare connection to the socket that the path uses."""
    if path.transport == "tcp":
        return lambda: Wire.to(guarded.address)
    incarnation = Wire.to(guarded.address).handshake(TOKEN).incarnation
    return lambda: Wire.to_neighbour(incarnation)


@pytest.fixture
def impostor():
    """A port where the test plays the source: its address, and a function that accepts."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        yield f"127.0.0.1:{server.getsockname()[1]}", lambda: Wire(server.accept()[0])


def still_serves(guarded, make_node):
    return same(make_node(token=TOKEN.decode()).get(guarded.address, "key"), DATA)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(("token", "cause"), [("a guess", "the token is wrong"), (None, "needs a token")])
def test_a_reader_without_the_token_is_refused(guarded, make_node, token, cause):
    with pytest.raises(towline.Refused, match=f"{guarded.address}.*{cause}"):
        make_node(token=token).get(guarded.address, "key")
    assert still_serves(guarded, make_node)


def test_a_reader_with_a_token_refuses_a_source_without_one(source, make_node):
    with pytest.raises(towline.Refused, match="the listening node has none"):
        make_node(token="secret").get(source.address, "key")


def test_a_source_must_prove_the_token_too_and_never_sees_it(make_node, impostor):
    address, accept = impostor
    op = make_node(token=TOKEN.decode()).get_async(address, "key")
    assert TOKEN not in accept().welcome(b"a guess")
    with pytest.raises(towline.Refused, match="could not prove"):
        op.result()


def test_nothing_is_served_before_the_proof(connect):
    for greets in (False, True):
        stranger = connect()
        if greets:
            stranger.hello(b"a guess")
        stranger.get(1, b"key")
        with pytest.raises(wire.Goodbye, match="out of turn"):
            stranger.expect(wire.GRANT)
        assert not stranger.files


def test_a_proof_cannot_be_replayed(connect):
    overheard = connect().hello(TOKEN)
    stranger = connect()
    stranger.hello(b"a guess")
    stranger.send(wire.PROOF, wire.text(overheard))
    with pytest.raises(wire.Goodbye, match="token is wrong"):
        stranger.expect(wire.WELCOME)


@pytest.mark.parametrize("boot_id", [b"of another kernel", b""])
def test_a_proof_that_is_relayed_from_another_host_opens_no_unix_socket(guarded, boot_id):
    relayed = Wire.to_neighbour(Wire.to(guarded.address).handshake(TOKEN).incarnation)
    relayed.boot_id = boot_id
    with pytest.raises(wire.Goodbye, match="token is wrong"):
        relayed.handshake(TOKEN)


def test_garbage_is_dropped(guarded, connect, make_node):
    dice = random.Random(0)
    samples = [b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x02\x00\x01", b"\xff" * 64, bytes(64), b"\x05"]
    samples += [wire.frame(dice.randrange(13), dice.randbytes(dice.randrange(90))) for _ in range(100)]
    for sample in samples:
        with connect().socket as connection:
            connection.sendall(sample)
    wait_for_stats(guarded, connections_rejected=len(samples))
    assert still_serves(guarded, make_node)


def test_silent_connections_keep_nobody_out(guarded, connect, make_node):
    silent = [connect() for _ in range(300)]
    assert still_serves(guarded, make_node)
    with pytest.raises(EOFError):
        silent[0].read(1)


def test_a_silent_connection_is_dropped_at_peer_timeout(make_node):
    with pytest.raises(EOFError):
        Wire.to(make_node(peer_timeout=0.2).address).read(1)


@pytest.mark.usefixtures("path")
@until_caught
def test_strangers_do_not_disturb_a_transfer(spawn):
    secret = {"token": TOKEN.decode()}
    flight = Flight(spawn, source=secret, reader=secret)
    with pytest.raises(towline.Refused):
        spawn(token="a guess").read(flight.source.address, "big")
    doomed = spawn(token="a guess")
    doomed.start(flight.source.address, "big")
    doomed.kill()
    Wire.to(flight.source.address).socket.sendall(b"\xff" * 100)
    flight.reader.thaw()
    flight.reader.result("big")
    assert flight.is_exact()


def test_a_data_connection_reaches_only_what_its_own_session_leases(guarded):
    owner, other = (Wire.to(guarded.address).handshake(TOKEN) for _ in range(2))
    owner.get(1, b"key")
    assert owner.expect(wire.GRANT).startswith(wire.grant(1, DATA.shape, wire.FETCHED)[5:])
    stream, others_stream = (
        Wire.to(guarded.address).handshake(TOKEN, ticket=one.ticket) for one in (owner, other)
    )

    assert stream.fetch(1, 100, 5000) == (DATA[100:5100].tobytes(), HELD)
    nothing = (b"", LEASE_ENDED)
    assert stream.fetch(1, DATA.size - 15, 16) == nothing
    assert stream.fetch(1, 2**64 - 8, 16) == nothing
    assert stream.fetch(2, 0, 16) == nothing
    assert others_stream.fetch(1, 0, 16) == nothing

    owner.send(wire.RELEASE, struct.pack("<Q??", 1, True, False))
    wait_for_stats(guarded, offers=0)
    assert stream.fetch(1, 0, 16) == nothing


@pytest.mark.parametrize("isolate", [False, True])
def test_a_source_lends_pages_only_if_it_is_asked_and_not_isolated(make_node, isolate):
    source = make_node(isolate=isolate)
    op = source.put("key", LARGE, copy=False)
    session = Wire.to(source.address).handshake(b"")
    session.get(1, b"key")
    session.expect(wire.GRANT)
    stream = Wire.to(source.address).handshake(b"", ticket=session.ticket)

    def answer(length, takes_lent):
        data, word = stream.fetch(1, 0, length, takes_lent=takes_lent)
        assert data == LARGE[:length].tobytes()
        return word

    assert answer(5000, takes_lent=False) == HELD
    assert answer(5000, takes_lent=True) == (HELD if isolate else LENT)
    assert answer(0, takes_lent=False) == HELD
    assert op.cancel()
    assert answer(0, takes_lent=False) == LEASE_ENDED


def test_packed_slices_stay_as_they_were_sent_until_their_slot_is_named_again(source):
    rows = pattern(4 * MIB).reshape(-1, 512)
    packed = rows[:, :256].tobytes()
    op = source.put("key", rows[:, :256], copy=False)
    session = Wire.to(source.address).handshake(b"")
    session.get(1, b"key")
    session.expect(wire.GRANT)
    stream = Wire.to(source.address).handshake(b"", ticket=session.ticket)

    def stages():
        return pathlib.Path("/proc/self/maps").read_text().count("memfd:towline-stage")

    # The last slot is not in the stage, so its bytes are copied.
    slots = 0, 1, 2, 3, 255
    for number, slot in enumerate(slots):
        stream.ask(1, 1000 * number, 1000, takes_lent=True, slot=slot)
    wait_until(lambda: len(stream.socket.recv(6000, socket.MSG_PEEK)) == 1002 * len(slots))
    assert op.cancel()
    rows[:] = 0
    for number in range(len(slots)):
        assert stream.answer(1000) == (packed[1000 * number :][:1000], HELD)
    wait_until(lambda: stages() == 0)


@pytest.mark.parametrize("isolate", [False, True])
def test_an_isolated_reader_asks_for_copies(make_node, impostor, isolate):
    address, accept = impostor
    make_node(isolate=isolate, streams=1).get_async(address, "key", out=np.empty_like(LARGE))
    session = accept()
    session.welcome(b"")
    (request,) = struct.unpack_from("<Q", session.expect(wire.GET))
    session.socket.sendall(wire.grant(request, LARGE.shape, wire.FETCHED))
    stream = accept()
    stream.welcome(b"")
    *_, takes_lent = struct.unpack_from("<QQQ?", stream.expect(wire.FETCH))
    assert takes_lent != isolate


def test_a_slot_outside_the_ring_gets_its_bytes_on_the_socket(guarded):
    incarnation = Wire.to(guarded.address).handshake(TOKEN).incarnation
    session = Wire.to_neighbour(incarnation).handshake(TOKEN)
    session.get(1, b"key")
    session.expect(wire.GRANT)
    stream = Wire.to_neighbour(incarnation).handshake(TOKEN, ticket=session.ticket)
    assert stream.fetch(1, 0, 16, slot=2) == (b"", HELD)
    assert stream.fetch(1, 0, 16, slot=3) == (DATA[:16].tobytes(), HELD)


def test_a_queue_out_of_turn_costs_only_that_session(guarded, connect, path, make_node):
    """Over TCP even an offer is out of turn."""
    stranger = connect().handshake(TOKEN)
    stranger.send(USE_QUEUE, struct.pack("?", path.transport != "tcp"))
    with pytest.raises((EOFError, wire.Goodbye)):
        stranger.expect(wire.GRANT)
    assert still_serves(guarded, make_node)


def test_a_ticket_of_the_old_process_opens_nothing_in_the_new(spawn):
    old = spawn()
    ticket = Wire.to(old.address).handshake(b"").ticket
    old.kill()
    new = spawn(listen=old.address)
    session = Wire.to(new.address).handshake(b"")
    with pytest.raises(wire.Goodbye, match="restarted"):
        Wire.to(new.address).handshake(b"", ticket=ticket)
    Wire.to(new.address).handshake(b"", ticket=session.ticket)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_neighbour_cannot_write_or_resize_what_it_is_given(make_node, isolate):
    source = make_node(isolate=isolate)
    source.put("key", DATA)
    incarnation = Wire.to(source.address).handshake(b"").incarnation
    session = Wire.to_neighbour(incarnation).handshake(b"")
    session.get(1, b"key")
    session.expect(wire.GRANT)
    stream = Wire.to_neighbour(incarnation).handshake(b"", ticket=session.ticket)
    stream.fetch(1, 0, 16, slot=0)
    assert (len(session.files), len(stream.files)) == (0 if isolate else 2, 1)
    for file in session.files + stream.files:
        with pytest.raises(PermissionError):
            mmap.mmap(file.fileno(), 4096)
        with pytest.raises(PermissionError):
            os.pwrite(file.fileno(), b"x", 0)
        with pytest.raises(PermissionError):
            os.ftruncate(file.fileno(), 0)


def test_a_stale_or_repeated_word_from_a_sender_changes_nothing(guarded, connect):
    sender = connect().handshake(TOKEN)
    sender.send(wire.INTRODUCE, struct.pack("<QQ", 7, 0))
    for request in (1, 2):
        sender.announce(request, b"pushed", 4)
        assert sender.progress() == (request, wire.RESERVED)
        sender.settle(1, wire.GIVEN_UP)
    for request in (1, 2, 2):
        sender.send(wire.COMMIT, struct.pack("<Q", request))
    (read,) = struct.unpack_from("<Q", sender.expect(wire.GET))
    sender.socket.sendall(
        wire.grant(read, [4], wire.INLINE, b"good") + wire.grant(read, [4], wire.INLINE, b"late")
    )
    assert sender.expect(wire.RELEASE) == struct.pack("<Q??", read, True, False)
    assert sender.progress() == (2, wire.COPIED)

    for verdict in (wire.DELIVERED, wire.DELIVERED, wire.GIVEN_UP):
        sender.settle(2, verdict)
    sender.announce(3, b"behind", 4)
    assert sender.progress() == (3, wire.RESERVED)
    assert bytes(guarded.take("pushed", timeout=0)) == b"good"


def test_versions_are_negotiated(source):
    assert Wire.to(source.address).handshake(b"", versions=(1, 999)).version == 2
    with pytest.raises(wire.Goodbye, match="upgrade the older one"):
        Wire.to(source.address).handshake(b"", versions=(998, 999))


def test_a_dialer_of_version_1_is_told_both_versions(source):
    old = Wire.to(source.address)
    old.send(wire.HELLO, b"TOWL" + struct.pack("<HH", 1, 1) + wire.text(bytes(32)) + bytes(19))
    with pytest.raises(wire.Goodbye, match="wire version 2 and this node version 1; upgrade the older one"):
        old.expect(wire.CHALLENGE)


def test_an_acceptor_of_version_1_can_read_the_hello_and_refuse_it(reader, impostor):
    address, accept = impostor
    op = reader.get_async(address, "key")
    old = accept()
    assert old.expect(wire.HELLO).startswith(b"TOWL" + struct.pack("<HHI", 2, 2, 32))
    old.send(wire.GOODBYE, bytes([wire.REFUSED]) + wire.text(b"the peer speaks wire versions 1 to 1"))
    with pytest.raises(towline.Refused, match="versions 1 to 1") as raised:
        op.result()
    assert raised.value.reason == "version"


def test_unknown_capabilities_and_later_fields_of_a_hello_are_ignored(source):
    assert Wire.to(source.address).handshake(b"", capabilities=2**64 - 1, later=b"a later field").ticket


def test_a_broken_peer_loses_only_its_own_session(guarded, make_node):
    broken = Wire.to(guarded.address).handshake(TOKEN)
    broken.get(1, b"key")
    broken.expect(wire.GRANT)
    broken.send(wire.RELEASE, b"short")
    with pytest.raises((EOFError, wire.Goodbye)):
        broken.expect(wire.DENY)
    assert still_serves(guarded, make_node)


@pytest.mark.parametrize(
    ("shape", "route", "payload", "error"),
    [
        ([8], wire.INLINE, b"12345678", None),
        ([8], wire.INLINE, b"123456789", towline.Refused),
        ([8], wire.INLINE, b"1234567", towline.Refused),
        ([8], wire.MAPPED, b"", towline.Refused),
        ([8], wire.ATTACH, b"", towline.Refused),
        ([16], wire.INLINE, bytes(range(16)), towline.InvalidArgument),
        ([-8], wire.INLINE, b"", towline.InvalidArgument),
        ([2**62, 2**62], wire.FETCHED, b"", towline.InvalidArgument),
    ],
)
def test_a_grant_cannot_write_outside_the_destination(reader, impostor, shape, route, payload, error):
    address, accept = impostor
    memory = np.zeros(MIB, np.uint8)
    op = reader.get_async(address, "key", out=memory[8:16])
    peer = accept()
    peer.welcome(b"")
    (request,) = struct.unpack_from("<Q", peer.expect(wire.GET))
    peer.socket.sendall(wire.grant(request, shape, route, payload))
    with pytest.raises(error) if error else contextlib.nullcontext():
        op.result()
    assert memory.tobytes().strip(b"\0") == (b"" if error else payload)
    assert peer.expect(wire.RELEASE) == struct.pack("<Q??", request, not error, False)


@pytest.mark.parametrize("answer", [bytes([HELD]), bytes([LENT]), bytes([wire.RING]), b"\x7f"])
def test_a_chunk_without_its_bytes_does_not_count(make_node, impostor, answer):
    address, accept = impostor
    op = make_node(streams=1).get_async(address, "key", out=np.empty_like(DATA))
    session = accept()
    session.welcome(b"")
    (request,) = struct.unpack_from("<Q", session.expect(wire.GET))
    session.socket.sendall(wire.grant(request, DATA.shape, wire.FETCHED))
    stream = accept()
    stream.welcome(b"")
    stream.expect(wire.FETCH)
    stream.socket.sendall(answer)
    with pytest.raises(towline.PeerLost, match="out of turn"):
        op.result()


def test_another_kind_of_server_is_named_as_such(reader, impostor):
    address, accept = impostor
    op = reader.get_async(address, "key")
    server = accept()
    server.socket.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    wait_until(op.done)
    with pytest.raises(towline.Refused, match="does not speak Towline"):
        op.result()


def test_a_push_must_bring_what_it_announced(guarded):
    used = guarded.stats()["pool_bytes_used"]
    sender = Wire.to(guarded.address).handshake(TOKEN)
    sender.send(wire.INTRODUCE, bytes(16))
    sender.announce(1, b"pushed", 4)
    assert sender.progress() == (1, wire.RESERVED)
    sender.send(wire.COMMIT, struct.pack("<Q", 1))
    (request,) = struct.unpack_from("<Q", sender.expect(wire.GET))
    sender.socket.sendall(wire.grant(request, (2, 2), wire.INLINE, b"four"))
    sender.expect(wire.RELEASE)
    assert sender.progress() == (1, wire.FAILED)
    wait_for_stats(guarded, pool_bytes_used=used, deliveries=0)


def test_readers_that_stall_leave_the_source_to_the_others(make_node):
    source = make_node(threads=1, streams=1)
    source.put("key", pattern(16 * MIB), readers=7)
    stalled = []
    for _ in range(6):
        session = Wire.to(source.address).handshake(b"")
        session.get(1, b"key")
        session.expect(wire.GRANT)
        stream = Wire.to(source.address).handshake(b"", ticket=session.ticket)
        for chunk in range(16):
            stream.ask(1, chunk % 4 * 4 * MIB, 4 * MIB)
        stalled += session, stream
    assert same(make_node(transport="tcp").get(source.address, "key"), pattern(16 * MIB))
    wait_for_stats(source, leases=6)


def test_keep_does_not_depend_on_a_push_that_is_under_way(source):
    pusher = Wire.to(source.address).handshake(b"")
    pusher.send(wire.INTRODUCE, bytes(16))
    pusher.announce(1, b"key", 4, content=b"content")
    assert pusher.progress() == (1, wire.RESERVED)
    source.keep("content", b"mine")
    pusher.socket.close()
    wait_for_stats(source, deliveries=0)
    assert bytes(source.lookup("content")) == b"mine"
