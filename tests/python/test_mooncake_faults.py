"""What goes wrong on Mooncake's engine, and must not on the drop-in."""

import socket
import struct
import time

import numpy as np
import pytest

import wire
from engines import give_up, settle
from flight import CANARY, SIZE, SMALL, Missed, until_caught
from processes import Buffer
from support import KIB, MIB, pattern, run_script, same, wait_for_stats, wait_until

# Far from where the kernel places mappings by itself.
SAME_ADDRESS = 0x5670_0000_0000  # Free under the sanitizers too.
BRISK = {"peer_timeout": 1}


def catch(process, buffer):
    """Freezes the process while most of the buffer is still to be filled."""
    wait_until(lambda: buffer.array[0], pause=0)
    process.freeze()
    if buffer.array[buffer.array.size // 2]:
        process.kill()
        raise Missed


class TestNothingLandsAfterAFailure:
    @pytest.mark.parametrize("is_late", [False, True])
    def test_of_a_write_that_the_network_delivers_late_and_without_its_revoke(self, make_engine, is_late):
        write, written = 24, 27
        target, destination = make_engine(), np.zeros(4, np.uint8)
        piece = struct.pack("<IQQ", 1, target.hold(destination), 4) + bytes(16)
        permit = time.monotonic_ns() + (0 if is_late else 60 * 10**9)
        writer = wire.Wire.to(target.address).handshake(b"")
        with writer.socket:
            writer.send(wire.INTRODUCE, struct.pack("<QQ", 7, 0))
            writer.send(
                write, struct.pack("<QQ", 1, permit) + piece + struct.pack("<I", 0) + wire.text(b"data")
            )
            assert writer.expect(written).startswith(struct.pack("<Q?", 1, is_late))
        assert destination.tobytes() == (bytes(4) if is_late else b"data")

    @pytest.mark.parametrize("size", [4 * KIB, 2 * SMALL])
    @pytest.mark.parametrize("call", ["transfer_sync_write", "transfer_sync_read"])
    def test_on_a_frozen_peer_that_resumes(self, path, make_engine, spawn_engine, call, size):
        engine, peer, destination = make_engine(**BRISK), spawn_engine(), Buffer(size)
        if call == "transfer_sync_write":
            ends = engine.hold_pattern(size), peer.hold_buffer(destination)
        else:
            ends = engine.hold_buffer(destination), peer.hold_pattern(size)
        wait_until(lambda: getattr(engine, call)(peer.address, *ends, size) == 0)
        peer.freeze()
        if path.caller_route == "attach" and (call, size) == ("transfer_sync_read", 4 * KIB):
            # It needs nothing of the peer, and so fails only once that counts as lost.
            wait_until(lambda: getattr(engine, call)(peer.address, *ends, size) == -1)
        assert getattr(engine, call)(peer.address, *ends, size) == -1
        destination.array[:] = CANARY
        peer.thaw()
        settle(engine, peer)
        assert destination.array.min() == destination.array.max() == CANARY

    def test_on_one_that_resumes_the_moment_that_the_call_returns(self, path, make_engine, spawn_engine):
        engine, peer, destination = make_engine(), spawn_engine(), Buffer(KIB)
        ends = engine.hold_pattern(KIB), peer.hold_buffer(destination)
        assert engine.send_probe(peer.address) == 0
        peer.freeze()
        give_up(engine, engine.transfer_submit_write(peer.address, *ends, KIB))
        peer.thaw()
        settle(engine, peer)
        assert not destination.array.any()

    def test_at_the_deadline_while_the_session_lasts(self, make_engine, spawn_engine, caplog):
        engine, peer, destination = make_engine(MC_TRANSFER_TIMEOUT=1), spawn_engine(), Buffer(KIB)
        ends = engine.hold_pattern(KIB), peer.hold_buffer(destination)
        assert engine.send_probe(peer.address) == 0
        peer.freeze()
        batch_id = engine.transfer_submit_write(peer.address, *ends, KIB)
        wait_until(lambda: engine.transfer_check_status(batch_id))
        assert engine.transfer_check_status(batch_id) == -2
        assert "timed out after 5 s" in caplog.text
        peer.thaw()
        settle(engine, peer)
        assert not destination.array.any()

    @until_caught
    def test_when_one_batch_of_several_fails(self, path, make_engine, spawn_engine):
        engine, peer, destination = make_engine(), spawn_engine(), Buffer(SIZE)
        ends = engine.hold_buffer(destination), peer.hold_pattern(SIZE)
        bad = engine.batch_transfer_async_read(peer.address, [ends[0]], [8], [1])
        good = engine.batch_transfer_async_read(peer.address, [ends[0]], [ends[1]], [SIZE])
        assert engine.get_batch_transfer_status([bad, good]) == -1
        if destination.array[-1]:
            raise Missed
        settle(engine, peer)
        assert not destination.array[-1]


@until_caught
def test_a_stall_that_outlasts_the_permit_only_delays_a_write(path, make_engine, spawn_engine):
    engine, peer, destination = make_engine(), spawn_engine(), Buffer(SIZE)
    ends = engine.hold_pattern(SIZE), peer.hold_buffer(destination)
    batch_id = engine.transfer_submit_write(peer.address, *ends, SIZE)
    catch(peer, destination)
    time.sleep(1.2)
    peer.thaw()
    assert engine.get_batch_transfer_status([batch_id]) == 0
    assert same(destination.array, pattern(SIZE))


class TestUnregisteringFencesTheRegion:
    @until_caught
    def test_against_a_write(self, path, make_engine, spawn_engine, caplog):
        engine, peer, destination = make_engine(), spawn_engine(), Buffer(SIZE)
        ends = engine.hold_pattern(SIZE), peer.hold_buffer(destination)
        peer.tell("unregister_once_begun", ends[1])
        status = engine.transfer_sync_write(peer.address, *ends, SIZE)
        if not peer.answer():
            raise Missed
        settle(engine, peer)
        assert destination.array.min() == destination.array.max() == CANARY
        assert status == -1
        assert "unregistered in mid-transfer" in caplog.text

    @until_caught
    def test_against_a_read_into_it(self, path, make_engine, spawn_engine):
        engine, peer, destination = make_engine(), spawn_engine(), Buffer(SIZE)
        ends = engine.hold_buffer(destination), peer.hold_pattern(SIZE)
        batch_id = engine.batch_transfer_async_read(peer.address, [ends[0]], [ends[1]], [SIZE])
        if not engine.unregister_once_begun(ends[0]):
            raise Missed
        assert engine.get_batch_transfer_status([batch_id]) == -1
        settle(engine, peer)
        assert destination.array.min() == destination.array.max() == CANARY

    @until_caught
    def test_against_a_read_from_it(self, path, make_engine, spawn_engine):
        engine, reader, destination, source = make_engine(), spawn_engine(), Buffer(SIZE), pattern(SIZE)
        ends = reader.hold_buffer(destination), engine.hold(source)
        batch_id = reader.batch_transfer_async_read(engine.address, [ends[0]], [ends[1]], [SIZE])
        catch(reader, destination)
        assert engine.unregister_memory(ends[1]) == 0
        source[:] = CANARY
        reader.thaw()
        assert reader.get_batch_transfer_status([batch_id]) == -1


@pytest.mark.parametrize("size", [4 * KIB, 2 * SMALL])
def test_a_pending_write_never_reaches_a_restarted_peer(path, spawn_engine, size):
    writer, old, fresh = spawn_engine(), spawn_engine(), Buffer(size)
    ends = writer.hold_pattern(size), old.hold_buffer(Buffer(size), SAME_ADDRESS)
    assert writer.send_probe(old.address) == 0
    old.freeze()
    batch_id = writer.transfer_submit_write(old.address, *ends, size)
    writer.freeze()
    old.kill()
    new = spawn_engine(host=old.address)
    assert (new.address, new.hold_buffer(fresh, SAME_ADDRESS)) == (old.address, SAME_ADDRESS)
    writer.thaw()
    assert writer.get_batch_transfer_status([batch_id]) == -1
    settle(writer, new)
    assert not fresh.array.any()
    assert writer.transfer_sync_write(old.address, *ends, size) == 0
    assert same(fresh.array, pattern(size))


def test_a_frozen_peer_and_a_silent_connection_hold_up_nobody(path, spawn_engine):
    patient = {"peer_timeout": 3600, "MC_TRANSFER_TIMEOUT": 3600}
    engine, frozen, healthy = spawn_engine(**patient), spawn_engine(), spawn_engine(**patient)
    destination = Buffer(MIB)
    ends = engine.hold_pattern(MIB), healthy.hold_buffer(destination)
    frozen.freeze()
    engine.call_in_threads(1, "transfer_sync_write", frozen.address, *ends, MIB)
    wait_for_stats(engine, pushes=1)
    with socket.create_connection(("127.0.0.1", healthy.get_rpc_port())):
        assert engine.transfer_sync_write(healthy.address, *ends, MIB) == 0
    assert same(destination.array, pattern(MIB))
    assert engine.stats()["pushes"] == 1


def test_calls_that_wait_sleep(path, spawn_engine):
    engine, peer = spawn_engine(MC_TRANSFER_TIMEOUT=3600, peer_timeout=3600), spawn_engine()
    ends = engine.hold_pattern(MIB), peer.hold_pattern(MIB)
    assert engine.send_probe(peer.address) == 0
    peer.freeze()
    for call in ("transfer_sync_write", "transfer_sync_read"):
        engine.call_in_threads(2, call, peer.address, *ends, MIB)
    wait_for_stats(engine, pushes=2, gets=2)
    wait_until(engine.is_asleep)


def test_overlapping_views_are_counted(path, make_engine):
    engine, peer, storage = make_engine(), make_engine(), np.zeros(3 * MIB, np.uint8)
    source, start = engine.hold_pattern(3 * MIB), storage.ctypes.data
    assert peer.batch_register_memory([start, start, start + MIB], [2 * MIB] * 3) == 0
    assert engine.transfer_sync_write(peer.address, source, start, 3 * MIB) == 0
    assert same(storage, pattern(3 * MIB))
    for still_open in (0, -1):
        assert peer.unregister_memory(start) == 0
        assert engine.transfer_sync_write(peer.address, source, start, MIB) == still_open
    assert engine.transfer_sync_write(peer.address, source, start + MIB, 2 * MIB) == 0


@pytest.mark.parametrize("call", ["transfer_sync_write", "transfer_sync_read"])
def test_exit_with_a_daemon_thread_in_a_blocking_call(path, spawn_engine, call):
    peer = spawn_engine()
    code = """
        import os, signal, sys, threading, time
        from towline.compat.mooncake import TransferEngine
        call, peer, pid, there = sys.argv[1:]
        engine = TransferEngine()
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        here = engine.allocate_managed_buffer(1 << 20)
        assert engine.send_probe(peer) == 0
        os.kill(int(pid), signal.SIGSTOP)
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        sys.modules["slow_exit"] = SlowExit()
        def loop():
            while True:
                getattr(engine, call)(peer, here, int(there), 1 << 20)
        threading.Thread(target=loop, daemon=True).start()
        while not engine.stats()["pushes"] + engine.stats()["gets"]:
            time.sleep(0.001)
        print("leaving")
    """
    assert run_script(code, call, peer.address, str(peer.pid), str(peer.hold_pattern(MIB))) == "leaving"


@until_caught
def test_a_status_covers_the_whole_batch(path, make_engine, spawn_engine):
    engine, peer, destination, count = make_engine(), spawn_engine(), Buffer(SIZE), 256
    offsets = np.arange(count, dtype=np.uint64) * (SIZE // count)
    here, there = engine.hold_pattern(SIZE) + offsets[::-1], peer.hold_buffer(destination) + offsets
    batch_id = engine.batch_transfer_async_write(peer.address, here, there, [SIZE // count] * count)
    catch(peer, destination)
    assert engine.transfer_check_status(batch_id) == 0
    peer.thaw()
    wait_until(lambda: engine.transfer_check_status(batch_id) == 1, pause=0)
    assert same(destination.array.reshape(count, -1)[::-1], pattern(SIZE).reshape(count, -1))
