"""Promises 1 to 5 of docs/reference/guarantees.md, on every path, with peers frozen, killed and restarted."""

import time

import pytest

import towline
from flight import SIZE, SMALL, Flight, Missed, until_caught
from processes import Buffer
from support import MIB, SANITIZED, pattern, same, wait_for_stats, wait_until

pytestmark = pytest.mark.usefixtures("path")
both_sources = pytest.mark.parametrize("copy", [True, False], ids=["pool", "caller"])
STRICT = {"peer_timeout": 1.5}


class TestAFinalStatusFreesTheBuffer:
    @both_sources
    @until_caught
    def test_after_a_cancel_that_the_source_never_hears(self, spawn, path, copy):
        flight = Flight(spawn, put={"copy": copy})
        flight.stall(path)
        flight.reader.tell("cancel", "big")
        flight.reader.thaw()
        flight.reader.answer()
        flight.ends_in(towline.Cancelled)
        flight.reuse_destination()

        flight.source.thaw()
        flight.exchange()
        assert flight.destination_is_untouched()

        flight.reader.start(flight.source.address, "big", flight.buffer)
        flight.reader.result("big")
        assert flight.is_exact(), "a cancelled read uses up no reader"

    @until_caught
    def test_after_a_timeout_on_a_frozen_source_that_resumes(self, spawn, path):
        flight = Flight(spawn, get={"timeout": 1})
        flight.stall(path)
        time.sleep(1)
        flight.reader.thaw()
        flight.ends_in(towline.Timeout, "the copy did not finish")
        flight.reuse_destination()

        flight.source.thaw()
        flight.exchange()
        assert flight.destination_is_untouched()

    @until_caught
    def test_after_the_source_is_killed(self, spawn):
        flight = Flight(spawn, put={"copy": True})
        flight.source.kill()
        flight.reader.thaw()
        flight.ends_in(towline.PeerLost, flight.source.address)
        flight.reuse_destination()

        flight.reader.close(timeout=5)
        assert flight.destination_is_untouched()

    @until_caught
    def test_after_the_reader_closes(self, spawn):
        flight = Flight(spawn)
        flight.source.freeze()
        flight.reader.tell("close", timeout=0)
        flight.reader.thaw()
        flight.reader.answer()
        flight.ends_in(towline.Cancelled, "closed")
        flight.reuse_destination()

        flight.source.thaw()
        wait_for_stats(flight.source, leases=0, offers=1)
        assert flight.destination_is_untouched()

    @until_caught
    def test_a_slot_is_reused_safely(self, spawn):
        source, other, reader = spawn(), spawn(), spawn(pool=SIZE)
        source.offer("first", SIZE, seed=1, copy=False)
        other.offer("second", SIZE, seed=2, copy=False)
        reader.start(source.address, "first")
        wait_until(lambda: reader.stats()["pool_bytes_used"], pause=0)
        source.freeze()
        if not reader.cancel("first"):
            raise Missed
        reader.start(other.address, "second")
        reader.result("second")

        source.thaw()
        source.offer("behind", SMALL, copy=False)
        reader.start(source.address, "behind", Buffer(SMALL))
        reader.result("behind")
        assert reader.holds("second", SIZE, seed=2)


class TestDoneMeansExact:
    @until_caught
    def test_a_source_that_is_withdrawn_and_overwritten(self, spawn):
        flight = Flight(spawn)
        assert flight.source.cancel("big")
        flight.source.overwrite("big")
        flight.reader.thaw()
        flight.ends_in(towline.Expired)

    @until_caught
    def test_a_source_that_is_replaced_and_whose_slot_is_reused(self, spawn):
        flight = Flight(spawn, put={"copy": True})
        flight.source.offer("big", SIZE, seed=1)
        wait_for_stats(flight.source, pool_bytes_used=SIZE)
        flight.source.offer("squatter", SIZE, seed=2)
        flight.reader.thaw()
        flight.ends_in(towline.Expired)

        flight.reader.start(flight.source.address, "big", flight.buffer)
        flight.reader.result("big")
        assert same(flight.buffer.array, pattern(SIZE, 1))

    @until_caught
    def test_a_lease_past_its_maximum(self, spawn):
        flight = Flight(spawn, source={"max_lease": 2}, put={"ttl": 1.9})
        with pytest.raises(towline.Expired):
            flight.source.result("big")
        flight.source.overwrite("big")
        flight.reader.thaw()
        flight.ends_in(towline.Expired)

    @until_caught
    def test_a_source_that_closes(self, spawn):
        flight = Flight(spawn)
        flight.source.close(timeout=0)
        flight.source.overwrite("big")
        flight.reader.thaw()
        flight.ends_in((towline.Expired, towline.PeerLost))

    @until_caught
    def test_a_source_that_closes_patiently_lets_the_read_finish(self, spawn):
        flight = Flight(spawn)
        flight.source.tell("close", timeout=60)
        flight.reader.thaw()
        flight.source.answer()
        flight.source.overwrite("big")
        flight.source.result("big")
        flight.reader.result("big")
        assert flight.is_exact()


class TestEveryOperationHasADeadline:
    def test_a_frozen_peer_at_first_contact(self, spawn, reader):
        source = spawn()
        source.freeze()
        with pytest.raises(towline.Timeout, match=f"{source.address}.*does not answer"):
            reader.get(source.address, "key", timeout=0.3)

    def test_a_peer_that_dies_while_the_key_is_awaited(self, spawn, reader):
        source = spawn()
        op = reader.get_async(source.address, "key", timeout=600)
        wait_for_stats(source, waiting_readers=1)
        source.kill()
        with pytest.raises(towline.PeerLost, match=source.address):
            op.result(30)

    def test_a_peer_that_falls_silent(self, spawn, make_node):
        source = spawn()
        op = make_node(**STRICT).get_async(source.address, "key", timeout=600)
        wait_for_stats(source, waiting_readers=1)
        source.freeze()
        with pytest.raises(towline.PeerLost, match=f"{source.address}.*silent for 1.5 s"):
            op.result(30)

    @until_caught
    def test_a_frozen_source_delays_no_other(self, spawn, path):
        flight = Flight(spawn, reader={"threads": 1, "streams": 1}, get={"timeout": 600})
        flight.source.freeze()
        flight.reader.thaw()
        healthy = spawn()
        healthy.offer("key", SMALL, copy=False)
        assert same(flight.reader.read(healthy.address, "key"), pattern(SMALL))
        if path.needs_the_source:
            assert not flight.reader.done("big")
            flight.source.thaw()
        flight.reader.result("big")
        assert flight.is_exact()

    @until_caught
    def test_a_frozen_reader_delays_no_other(self, spawn, make_node):
        flight = Flight(spawn, source={"threads": 1}, put={"readers": 2})
        assert same(make_node(pool=SIZE).get(flight.source.address, "big"), pattern(SIZE))
        wait_for_stats(flight.source, leases=1)


class TestADeadPeersMemoryReturns:
    @until_caught
    def test_when_the_reader_is_killed(self, spawn):
        flight = Flight(spawn, put={"copy": True, "ttl": 10 if SANITIZED else 2})
        flight.reader.kill()
        with pytest.raises(towline.Expired, match="ttl"):
            flight.source.result("big")
        wait_for_stats(flight.source, pool_bytes_used=0, leases=0, sessions=0)

    @until_caught
    def test_when_the_reader_is_frozen_which_then_starts_afresh(self, spawn):
        flight = Flight(spawn, source=STRICT, put={"copy": True})
        wait_for_stats(flight.source, leases=0, sessions=0)
        flight.reader.thaw()
        flight.ends_in(towline.Expired)

        flight.reader.wait_for_a_lost_peer()
        flight.reader.start(flight.source.address, "big", flight.buffer)
        flight.reader.result("big")
        assert flight.is_exact()
        wait_for_stats(flight.source, pool_bytes_used=0)

    @pytest.mark.parametrize("fault", ["kill", "freeze"])
    @until_caught
    def test_when_the_source_is_lost(self, spawn, path, fault):
        source, reader = spawn(pool=2 * SIZE), spawn(pool=SIZE, **STRICT)
        source.offer("big", SIZE)
        reader.start(source.address, "big", timeout=600)
        wait_until(lambda: reader.stats()["pool_bytes_used"], pause=0)
        getattr(source, fault)()
        wait_for_stats(reader, gets=0, sessions=0)
        if not reader.stats()["errors"] and path.needs_the_source:
            raise Missed
        reader.forget("big")
        wait_for_stats(reader, pool_bytes_used=0)
        wait_until(lambda: reader.pools_mapped() == 1)

    def test_but_a_slow_reader_keeps_its_lease(self, spawn, make_node):
        source, reader = spawn(**STRICT), make_node(**STRICT)
        hog = reader.empty(32 * MIB, "uint8")
        op = reader.get_async(source.address, "key")
        wait_for_stats(source, waiting_readers=1)
        source.offer("key", 8 * MIB, ttl=0.5)
        time.sleep(2 * STRICT["peer_timeout"])
        assert source.stats()["leases"] == 1
        del hog
        assert same(op.result(), pattern(8 * MIB))
        source.result("key")

    @until_caught
    def test_but_a_pause_of_the_whole_host_kills_nobody(self, spawn):
        flight = Flight(spawn, source={"peer_timeout": 3}, reader={"peer_timeout": 3})
        flight.source.freeze()
        time.sleep(3.5)
        flight.source.thaw()
        flight.source.stats()
        flight.reader.thaw()
        flight.reader.result("big")
        assert flight.is_exact()


class TestARestartedPeerIsANewPeer:
    @both_sources
    @until_caught
    def test_a_new_source_serves_nothing_of_the_old_read(self, spawn, copy):
        flight = Flight(spawn, put={"copy": copy})
        flight.source.kill()
        successor = spawn(listen=flight.source.address, pool=2 * SIZE)
        successor.offer("big", SIZE, seed=1, copy=copy)
        flight.reader.thaw()
        flight.ends_in(towline.PeerLost)
        assert ((flight.buffer.array == pattern(SIZE)) | (flight.buffer.array == 0)).all()
        assert successor.stats()["offers"] == 1

        flight.reader.wait_for_a_lost_peer()
        flight.reader.start(successor.address, "big", flight.buffer)
        flight.reader.result("big")
        assert same(flight.buffer.array, pattern(SIZE, 1))

    @until_caught
    def test_a_new_reader_gets_the_whole_offer(self, spawn):
        flight = Flight(spawn)
        flight.reader.kill()
        successor = spawn(listen=flight.reader.address)
        successor.start(flight.source.address, "big", flight.buffer)
        successor.result("big")
        assert flight.is_exact()
        flight.source.result("big")

    def test_reconnection_needs_no_call(self, spawn, reader):
        address, incarnations = "127.0.0.1:0", set()
        for seed in range(3):
            source = spawn(listen=address)
            address = source.address
            source.offer("key", 2 * MIB, seed=seed)
            assert same(reader.get(address, "key"), pattern(2 * MIB, seed))
            incarnations.add(reader.stats()["peers"][address]["incarnation"])
            source.kill()
            wait_for_stats(reader, sessions=0)
        assert len(incarnations) == 3
