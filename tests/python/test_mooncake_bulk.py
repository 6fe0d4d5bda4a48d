"""The calls of Mooncake's drop-in that take arrays, pages and ranges, and their tickets."""

import array
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import towline
from processes import Buffer
from support import KIB, MIB, pattern, run_script, same, wait_for_stats, wait_until
from towline.compat._mooncake_tickets import OpTicket
from towline.compat.mooncake import ScatterTransferCompletionStatus, ScatterTransferTicket

COMPLETED, FAILED, UNKNOWN = ScatterTransferCompletionStatus
FOREVER = 2**64 - 1
SCATTER = ["submit_scatter_{}", "scatter_transfer_sync_{}_with_ticket"]

both_ways = pytest.mark.parametrize("way", ["write", "read"])
examples = settings(
    max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


class Pair:
    def __init__(self, engine, peer):
        self.engine, self.name = engine, peer.address
        self.mine, self.theirs = pattern(MIB, 1).copy(), pattern(MIB, 2).copy()
        self.a, self.b = engine.hold(self.mine), peer.hold(self.theirs)

    def reset(self):
        self.mine[:], self.theirs[:] = pattern(MIB, 1), pattern(MIB, 2)

    def has_moved(self, way, pieces):
        """Whether these pieces, each with an offset here, one there and a length, are all that has moved."""
        mine, theirs = pattern(MIB, 1).copy(), pattern(MIB, 2).copy()
        for here, there, length in pieces:
            if way == "write":
                theirs[there : there + length] = mine[here : here + length]
            else:
                mine[here : here + length] = theirs[there : there + length]
        return same(self.mine, mine) and same(self.theirs, theirs)


@pytest.fixture
def pair(make_engine):
    return Pair(make_engine(), make_engine())


class TestArrays:
    @both_ways
    @pytest.mark.parametrize("mode", ["sync", "async"])
    def test_any_buffer_of_eight_byte_integers_names_the_pieces(self, pair, way, mode):
        here, there = np.int64([5, 0, 900, 0])[::2] + pair.a, array.array("Q", [pair.b + 70, pair.b + 300])
        call = getattr(pair.engine, f"batch_transfer_{mode}_{way}_arrays")
        result = call(pair.name, here, there, np.uint64([9, 100 * KIB]), nic_hint="absent_0")
        assert (pair.engine.get_batch_transfer_status([result]) if mode == "async" else result) == 0
        assert pair.has_moved(way, [(5, 70, 9), (900, 300, 100 * KIB)])

    @pytest.mark.parametrize(
        ("lengths", "kind", "cause"),
        [
            ([1], TypeError, "lengths is a list"),
            (np.int32([1]), TypeError, "lengths is an array of int32"),
            (np.float64([1]), TypeError, "lengths is an array of float64"),
            (np.array([1], ">u8"), TypeError, "lengths is an array of >u8"),
            (np.uint64([[1]]), TypeError, "lengths has 2 dimensions"),
            (np.int64([-1]), ValueError, "lengths holds the negative number -1"),
            (np.uint64([1, 1]), ValueError, "unequal lengths.*'lengths': 2"),
        ],
    )
    def test_a_bad_array_is_named(self, pair, lengths, kind, cause):
        with pytest.raises(kind, match=cause):
            pair.engine.batch_transfer_async_write_arrays(
                pair.name, *np.uint64([[pair.a], [pair.b]]), lengths
            )


class TestPages:
    @both_ways
    @examples
    @given(st.integers(0, 2**32), st.integers(0, 64), st.integers(0, 4), st.sampled_from([0, 7, 2**40]))
    def test_every_page_of_every_field_moves(self, pair, way, seed, count, field_count, most):
        pair.reset()
        dice = np.random.default_rng(seed)
        own, theirs = dice.permutation(64)[:count], dice.permutation(64)[:count]
        rows = [
            (row * 256 * KIB + 3, 1000 + row, row * 200 * KIB, 2000, dice.integers(1, 1001))
            for row in range(field_count)
        ]
        fields = np.int64(rows).reshape(-1, 5) + np.int64([pair.a, 0, pair.b, 0, 0])
        call = getattr(pair.engine, f"batch_transfer_sync_{way}_pages")
        assert call(pair.name, own, theirs, fields, most) == 0
        pages = list(zip(own, theirs, strict=True))
        assert pair.has_moved(way, [(a + i * s, b + j * t, n) for a, s, b, t, n in rows for i, j in pages])

    @pytest.mark.parametrize(("most", "moved"), [(0, []), (1, [(0, 0, 8)])])
    def test_no_batch_follows_one_that_has_failed(self, pair, most, moved):
        pages, fields = np.int64([0, MIB, 2]), np.int64([[pair.a, 0, pair.b, 8, 8]])
        assert pair.engine.batch_transfer_sync_write_pages(pair.name, pages, pages, fields, most) == -1
        assert pair.has_moved("write", moved)

    @pytest.mark.parametrize(
        ("changed", "kind", "cause"),
        [
            ({"fields": np.int64([8, 8, 8, 8, 8])}, TypeError, "needs rows of five"),
            (
                {"fields": np.int64([[8] * 5, [8, 8, 8, 8, 0]])},
                ValueError,
                "row 1 of fields has the length 0",
            ),
            ({"fields": np.int64([[8, -8, 8, 8, 8]])}, ValueError, "fields holds the negative"),
            ({"src_pages": np.int64([-1])}, ValueError, "src_pages holds the negative"),
            ({"dst_pages": np.int64([1, 2])}, ValueError, "unequal lengths"),
            ({"dst_pages": np.int64([2**61])}, ValueError, "of dst_pages lies outside any memory"),
            ({"max_batch_size": -1}, TypeError, "max_batch_size is -1"),
        ],
    )
    def test_a_bad_argument_is_named(self, pair, changed, kind, cause):
        good = dict.fromkeys(("src_pages", "dst_pages"), np.int64([1]))
        good["fields"] = np.int64([[pair.a, 8, pair.b, 8, 8]])
        with pytest.raises(kind, match=cause):
            pair.engine.batch_transfer_sync_write_pages(pair.name, **good | changed)
        assert pair.has_moved("write", [])


class TestRanges:
    @both_ways
    @pytest.mark.parametrize("form", SCATTER)
    def test_fragments_land_within_their_allocations(self, path, pair, way, form):
        ticket = getattr(pair.engine, form.format(way))(
            pair.name,
            [pair.a + 512 * KIB, pair.a, pair.a + 10],
            [200 * KIB, 0, 90],
            [pair.b, pair.b, pair.b + 300 * KIB],
            [200 * KIB + 1, 0, 50],
            [[0], [], [80, 90, 0]],
            [[1], [], [0, 50, 45]],
            [[200 * KIB], [], [10, 0, 5]],
        )
        assert isinstance(ticket, ScatterTransferTicket)
        assert "submit" in form or ticket.drained
        assert (ticket.drain(FOREVER), ticket.status, ticket.drained) == (COMPLETED, COMPLETED, True)
        assert pair.has_moved(way, [(512 * KIB, 1, 200 * KIB), (90, 300 * KIB, 10), (10, 300 * KIB + 45, 5)])

    @pytest.mark.parametrize("form", SCATTER)
    @pytest.mark.parametrize(
        ("second", "cause"),
        [
            (lambda a, b: ([a], [8], [b], [], [[0]], [[0]], [[1]]), "one entry for each range"),
            (lambda a, b: ([a], [8], [b], [8], [[0]], [[0, 1]], [[1]]), "range 1 has unequal numbers"),
            (lambda a, b: ([a], [8], [b], [8], [[7]], [[0]], [[2]]), "the local allocation of range 1"),
            (lambda a, b: ([a], [8], [b], [8], [[0]], [[9]], [[0]]), "the remote allocation of range 1"),
            (lambda a, b: ([a], [8], [b], [8], [[1]], [[1]], [[FOREVER]]), "the local allocation"),
            (lambda a, b: ([a], [8], [b + 1], [FOREVER], [[0]], [[FOREVER - 1]], [[1]]), "remote allocation"),
            (lambda a, b: ([a], [8], [8], [8], [[0]], [[0]], [[1]]), "not all in registered memory"),
        ],
    )
    def test_a_bad_range_fails_the_ticket_and_moves_nothing(self, pair, caplog, form, second, cause):
        first = [pair.a], [8], [pair.b], [8], [[0]], [[0]], [[8]]
        lists = (good + bad for good, bad in zip(first, second(pair.a, pair.b), strict=True))
        ticket = getattr(pair.engine, form.format("write"))(pair.name, *lists)
        assert (ticket.drain(FOREVER), ticket.status, ticket.drained) == (FAILED, FAILED, True)
        assert [cause in message for message in caplog.messages] == [True]
        assert pair.has_moved("write", [])

    @pytest.mark.parametrize("offset", [-1, 2**64, 1.0, "1", None])
    def test_an_offset_that_is_no_size_raises(self, pair, offset):
        with pytest.raises(TypeError, match="integers from 0"):
            pair.engine.submit_scatter_read(pair.name, [pair.a], [8], [pair.b], [8], [[offset]], [[0]], [[1]])


class TestTickets:
    @pytest.fixture
    def stuck(self, make_engine, spawn_engine, way):
        """The arguments for one range with a peer that is frozen."""
        engine, peer, destination = make_engine(), spawn_engine(), Buffer(MIB)
        if way == "write":
            here, there = engine.hold_pattern(MIB), peer.hold_buffer(destination)
        else:
            here, there = engine.hold_buffer(destination), peer.hold_pattern(MIB)
        assert engine.send_probe(peer.address) == 0
        peer.freeze()
        lists = peer.address, [here], [MIB], [there], [MIB], [[0]], [[0]], [[MIB]]
        return types.SimpleNamespace(engine=engine, peer=peer, destination=destination.array, lists=lists)

    @both_ways
    def test_a_wait_that_runs_out_leaves_the_transfer_running(self, stuck, way):
        ticket = getattr(stuck.engine, f"submit_scatter_{way}")(*stuck.lists)
        assert (ticket.drain(1), ticket.status, ticket.drained) == (UNKNOWN, UNKNOWN, False)
        with pytest.raises(TypeError, match="-1 ms"):
            ticket.drain(-1)
        stuck.peer.thaw()
        wait_until(lambda: ticket.drained)
        assert ticket.status is COMPLETED
        assert same(stuck.destination, pattern(MIB))

    @both_ways
    def test_one_that_is_dropped_stops_its_transfer(self, path, stuck, way):
        getattr(stuck.engine, f"submit_scatter_{way}")(*stuck.lists)
        stuck.peer.thaw()
        wait_until(lambda: stuck.engine.send_probe(stuck.peer.address) == 0)
        wait_for_stats(stuck.peer, gets=0, leases=0)
        wait_for_stats(stuck.engine, gets=0, pushes=0)
        assert not stuck.destination.any()

    @both_ways
    def test_one_whose_memory_is_unregistered_fails(self, stuck, way):
        ticket = getattr(stuck.engine, f"submit_scatter_{way}")(*stuck.lists)
        assert stuck.engine.unregister_memory(stuck.lists[1][0]) == 0
        assert ticket.drain(FOREVER) is FAILED

    @staticmethod
    def op_that_raises(error, calls):
        def result(*_):
            raise error

        return types.SimpleNamespace(result=result, cancel=lambda: calls.append("cancel"))

    def test_a_copy_that_could_not_be_stopped_is_never_drained(self):
        error, logged = towline.Unfenced("stuck"), []
        ticket = OpTicket(self.op_that_raises(error, []), None, logged.append)
        assert (ticket.drain(FOREVER), ticket.drained, logged) == (UNKNOWN, False, [error])

    def test_an_interrupted_call_stops_its_transfer(self):
        calls = []
        ticket = OpTicket(self.op_that_raises(KeyboardInterrupt(), calls), None, calls.append)
        with pytest.raises(KeyboardInterrupt):
            ticket.finish()
        assert calls == ["cancel"]

    def test_one_outlives_its_engines_name_a_fork_and_the_interpreter(self):
        code = """
            import os, sys
            from towline.compat.mooncake import TransferEngine
            engine, peer = TransferEngine(), TransferEngine()
            for one in (engine, peer):
                one.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
            size = 1 << 24
            a, b = engine.allocate_managed_buffer(size), peer.allocate_managed_buffer(size)
            assert "numpy" not in sys.modules
            lists = f"127.0.0.1:{peer.get_rpc_port()}", [a], [size], [b], [size], [[0]], [[0]], [[size]]
            tickets = [engine.submit_scatter_write(*lists) for _ in range(2)]
            del engine
            if (child := os.fork()) == 0:
                del tickets
                os._exit(0)
            print(os.waitpid(child, 0)[1], tickets[0].drain(10**9).name)
        """
        assert run_script(code) == "0 COMPLETED"
