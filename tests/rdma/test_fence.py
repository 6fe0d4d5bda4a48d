"""Operations that end while the answers to their READs are still on the wire, and arrive afterwards."""

import time

import pytest

import towline
from fabric import destination, exchange, far, is_untouched, near
from flight import CANARY, SMALL, until_caught
from support import PATIENCE, pattern, same, wait_for_stats, wait_until


@pytest.fixture
def connect(spawn, make_node, cable):
    def connect(**options):
        source, reader = spawn(**far(cable), **options), make_node(**near(cable))
        exchange(source, reader)
        return source, reader

    return connect


def assert_fenced(node):
    stats = node.stats()
    assert stats["rdma_reads_abandoned"] > 0
    assert stats["rdma_pairs_fenced"] > 0


@until_caught
def test_held_answers_do_land_if_nothing_stops_them(connect, cable):
    """Otherwise the tests below would prove nothing."""
    source, reader = connect()
    out = destination(reader, SMALL)
    source.offer("key", SMALL, copy=False)
    with cable.unless_held_too_long():
        with cable.holding():
            op = reader.get_async(source.address, "key", out=out)
            cable.catch(op.done)
            assert not out.any()
        assert same(op.result(), pattern(SMALL))
        assert reader.stats()["rdma_pairs_fenced"] == 0


@pytest.mark.parametrize(
    ("ending", "memory"),
    [("cancel", "registered"), ("timeout", "registered"), ("cancel", "bounced"), ("cancel", "staged")],
)
@until_caught
def test_no_byte_lands_after_a_get_has_ended(connect, cable, ending, memory):
    source, reader = connect(isolate=memory == "staged")
    out = destination(reader, SMALL, registered=memory != "bounced")
    source.offer("key", SMALL, copy=False)
    with cable.holding():
        op = reader.get_async(
            source.address, "key", out=out, timeout=0.8 if ending == "timeout" else PATIENCE
        )
        cable.catch(op.done)
        if ending == "cancel":
            op.cancel()
        with pytest.raises(towline.Cancelled if ending == "cancel" else towline.Timeout):
            op.result()
        assert_fenced(reader)
        out[:] = CANARY
    exchange(source, reader)
    assert is_untouched(out)
    assert same(reader.get(source.address, "key", out=out), pattern(SMALL))
    assert reader.stats()["bytes_by_route"].keys() == {"rdma_staged" if memory == "staged" else "rdma"}


@until_caught
def test_no_byte_lands_in_a_slot_that_is_reused(connect, cable):
    source, reader = connect()
    source.offer("key", SMALL)
    with cable.holding():
        op = reader.get_async(source.address, "key")
        cable.catch(op.done)
        assert op.cancel()
        assert_fenced(reader)
        whole_pool = reader.empty(reader.stats()["pool_bytes"], "uint8").numpy()
        whole_pool[:] = CANARY
    assert is_untouched(whole_pool)


@pytest.mark.parametrize("ending", ["close", "kill"])
@until_caught
def test_no_byte_lands_after_a_node_is_gone(connect, cable, ending):
    source, reader = connect()
    out = destination(reader, SMALL)
    source.offer("key", SMALL, copy=False)
    with cable.holding():
        op = reader.get_async(source.address, "key", out=out)
        cable.catch(op.done)
        if ending == "close":
            reader.close(timeout=0)
        else:
            source.kill()
        with pytest.raises(towline.Cancelled if ending == "close" else towline.PeerLost):
            op.result()
        out[:] = CANARY
    assert is_untouched(out)


@until_caught
def test_a_fence_fails_no_other_read_from_the_same_peer(connect, cable):
    source, reader = connect()
    outs = {key: destination(reader, SMALL) for key in ("doomed", "spared")}
    for key in outs:
        source.offer(key, SMALL, copy=False)
    with cable.unless_held_too_long():
        with cable.holding():
            doomed, spared = (reader.get_async(source.address, key, out=out) for key, out in outs.items())
            cable.catch(doomed.done)
            assert doomed.cancel()
            assert_fenced(reader)
            outs["doomed"][:] = CANARY
        assert same(spared.result(), pattern(SMALL))
    assert is_untouched(outs["doomed"])


@until_caught
def test_a_source_withdrawn_under_its_reads_gives_an_error(connect, cable):
    source, reader = connect()
    source.offer("key", SMALL, copy=False)
    with cable.unless_held_too_long():
        with cable.holding():
            op = reader.get_async(source.address, "key", out=destination(reader, SMALL))
            cable.catch(op.done)
            assert source.cancel("key")
            source.overwrite("key")
        with pytest.raises(towline.Expired):
            op.result()


@pytest.mark.parametrize("who", ["sender", "receiver"])
@until_caught
def test_no_byte_of_a_cancelled_push_lands(spawn, make_node, cable, who):
    sender, receiver = spawn(**far(cable)), make_node(**near(cable))
    out = destination(receiver, SMALL)
    sender.push(receiver.address, "first", SMALL, copy=False)
    assert same(receiver.take("first"), pattern(SMALL))
    op = receiver.take_async("key", out=out)
    with cable.holding():
        sender.push(receiver.address, "key", SMALL, copy=False)
        cable.catch(op.done)
        (sender if who == "sender" else receiver).cancel("key")
        with pytest.raises((towline.Cancelled, towline.Expired)):
            op.result(PATIENCE)
        assert_fenced(receiver)
        out[:] = CANARY
    sender.push(receiver.address, "behind", SMALL, copy=False)
    assert same(receiver.take("behind"), pattern(SMALL))
    assert is_untouched(out)


class TestTheDropIn:
    @pytest.fixture
    def connect(self, spawn_engine, make_engine, cable):
        """The target, which posts the READs, is in this process."""

        def connect():
            writer, target = spawn_engine(**far(cable)), make_engine(**near(cable))
            out = destination(target, SMALL, registered=False)
            call = target.address, writer.hold_pattern(SMALL), target.hold(out), SMALL
            assert writer.transfer_sync_write(*call) == 0
            assert same(out, pattern(SMALL))
            assert target.stats()["bytes_by_route"] == {"rdma": SMALL}
            return writer, target, out, call

        return connect

    @pytest.mark.parametrize("ending", ["failure", "unregister"])
    @until_caught
    def test_a_write_lands_nothing_after_its_end(self, connect, cable, ending):
        writer, target, out, call = connect()
        with cable.holding():
            batch_id = writer.transfer_submit_write(*call)
            cable.catch(lambda: writer.transfer_check_status(batch_id))
            if ending == "failure":
                assert writer.get_batch_transfer_status([batch_id, 0]) == -1
            else:
                assert target.unregister_memory(out.ctypes.data) == 0
            assert_fenced(target)
            out[:] = CANARY
        wait_for_stats(target, gets=0)
        assert is_untouched(out)
        target.hold(out)
        assert writer.transfer_sync_write(*call) == 0
        assert same(out, pattern(SMALL))

    @until_caught
    def test_the_permit_of_a_frozen_writer_lapses_under_its_reads(self, connect, cable):
        writer, target, out, call = connect()
        with cable.holding():
            batch_id = writer.transfer_submit_write(*call)
            cable.catch(lambda: writer.transfer_check_status(batch_id))
            writer.freeze()
            wait_until(lambda: target.stats()["rdma_pairs_fenced"] or not target.stats()["gets"])
            assert_fenced(target)
            time.sleep(0.3)
            out[:] = CANARY
        assert is_untouched(out)
