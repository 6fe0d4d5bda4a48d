"""Towline's own transport, in a cluster that was started without Towline."""

import concurrent.futures
import os
import signal

import numpy as np
import pytest
import ray
import torch
from ray._private import ray_constants
from ray.experimental import set_target_for_ref

import towline
from harness import PATIENCE, snippets, wait_for
from on_ray.actors import ask
from on_ray.native import CANARY, SIZE, Actor, assortment, digests, filled, received, stats, total, transport
from remote import freeze


@pytest.fixture(scope="module", autouse=True)
def _cluster(start_cluster):
    with start_cluster():
        yield


@pytest.fixture(scope="module")
def source(_cluster):
    return Actor.remote()


@pytest.fixture(scope="module")
def reader(_cluster):
    return Actor.remote()


def actor_with(**variables):
    return Actor.options(runtime_env={"env_vars": variables}).remote()


def get(reference):
    return ray.get(reference, timeout=PATIENCE)


def gets(actor):
    """Asks on a thread that is not waiting for a task's arguments."""
    call = actor.__ray_call__.options(concurrency_group="_ray_system_error")
    return get(call.remote(lambda self: stats()["gets"]))


def test_the_example_of_the_guide(capsys):
    (code,) = snippets("integrations/ray.md", r"```python\n(.*?)```")
    exec(code, {"__name__": "__main__"})
    assert "[(7, 1048576.0), (7, 1048576.0)]" in capsys.readouterr().out


def test_any_tensors_reach_several_readers_several_times(source, reader):
    reference, expected = source.make.remote(assortment), digests(assortment())
    before = ask(reader.call, received)
    assert (
        get([actor.call.remote(digests, reference) for actor in (reader, reader, source)]) == [expected] * 3
    )
    assert digests(get(reference)) == digests(get(reference)) == expected
    assert ask(reader.call, received) - before > SIZE


def test_a_result_without_tensors(source, reader):
    reference = source.make.remote(dict, [("step", 1)])
    assert get(reference) == ask(reader.call, dict, reference) == {"step": 1}


def test_the_driver_is_a_source(reader):
    before = ask(reader.call, received)
    assert ask(reader.call, total, ray.put(filled(2), _tensor_transport="towline")) == 2 * SIZE
    assert ask(reader.call, received) - before == SIZE
    wait_for(lambda: stats()["offers"] == 0, "the driver's offer to end")


def test_given_buffers_are_filled(source):
    references = [source.make.remote(filled, value) for value in (1, 2)]
    buffers = [filled(CANARY), filled(CANARY)]
    for reference, buffer in zip(references, buffers, strict=True):
        set_target_for_ref(reference, [buffer])
    assert list(map(id, get(references))) == list(map(id, buffers))
    assert list(map(total, buffers)) == [SIZE, 2 * SIZE]


def test_an_object_lasts_until_its_last_reference_is_gone(source, reader):
    kept, dropped = source.make.remote(filled, 2), source.make_watched.remote()
    ray.wait([kept])
    assert ask(reader.call, total, dropped) == SIZE
    assert ask(source.holds_watched)
    offers = ask(source.call, stats)["offers"]
    del dropped
    wait_for(lambda: not ask(source.holds_watched), "the tensor to be freed")
    assert ask(source.call, stats)["offers"] < offers
    assert ask(reader.call, total, kept) == 2 * SIZE


def test_a_refused_tensor_fails_only_its_task(source):
    with pytest.raises(towline.InvalidArgument, match="to_dense"):
        get(source.make.remote(lambda: torch.eye(2).to_sparse()))
    assert total(get(source.make.remote(filled, 1))) == SIZE


def test_a_received_item_leaves_an_actor_by_rays_own_means(source):
    def receive():
        with towline.Node(pool="4MiB") as node:
            node.put("key", {"x": np.arange(1 << 17), "step": 1})
            return node.get(node.address, "key")

    item = ask(source.call, receive)
    assert type(item["x"]) is towline.Tensor
    assert torch.equal(towline.to_torch(item)["x"], torch.arange(1 << 17))


def test_a_wrong_token_is_refused_with_the_cure(source):
    other = actor_with(TOWLINE_TOKEN="another")
    with pytest.raises(towline.Refused, match=r"same TOWLINE_TOKEN.*ray start"):
        ask(other.call, total, source.make.remote(filled, 1))


class TestInMidTransfer:
    @pytest.fixture
    def in_thread(self):
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            yield threads.submit

    @staticmethod
    def assert_no_byte_lands_late(source, buffer):
        buffer.fill_(CANARY)
        assert stats()["gets"] == 0
        ask(source.finish)
        assert total(get(source.make.remote(filled, 2))) == 2 * SIZE
        assert total(buffer) == CANARY * SIZE

    @pytest.mark.parametrize("route", ["shm", "tcp"])
    def test_a_frozen_source_fails_the_read_and_serves_again(self, reader, in_thread, route):
        source = actor_with(TOWLINE_TRANSPORT=route)
        pids = [ask(actor.call, os.getpid) for actor in (source, reader)]
        reference, buffer = source.make_half.remote(), filled(CANARY)
        set_target_for_ref(reference, [buffer])
        task, read = reader.call.remote(total, reference), in_thread(get, reference)
        wait_for(lambda: buffer[0] == 1 and gets(reader), "both reads to be under way")
        freeze(pids[0])
        try:
            with pytest.raises(towline.PeerLost):
                read.result()
            with pytest.raises(towline.PeerLost):
                get(task)
        finally:
            os.kill(pids[0], signal.SIGCONT)
        self.assert_no_byte_lands_late(source, buffer)
        assert ask(reader.call, total, reference) == SIZE
        assert [ask(actor.call, os.getpid) for actor in (source, reader)] == pids

    def test_a_killed_source_fails_this_read_and_later_ones(self, source, reader):
        doomed = Actor.remote()
        pids = [ask(actor.call, os.getpid) for actor in (doomed, reader)]
        reference = doomed.make_half.remote()
        task = reader.call.remote(total, reference)
        wait_for(lambda: gets(reader), "the read to be under way")
        os.kill(pids[0], signal.SIGKILL)
        for attempt in task, reader.call.remote(total, reference), reference:
            with pytest.raises(towline.PeerLost):
                get(attempt)
        assert ask(reader.call, total, source.make.remote(filled, 1)) == SIZE
        assert ask(reader.call, os.getpid) == pids[1]

    def test_ray_aborts_a_late_transfer_and_kills_no_actor(self, source, reader, monkeypatch):
        pids = [ask(actor.call, os.getpid) for actor in (source, reader)]
        reference = source.make_half.remote()
        ray.wait([reference])
        with monkeypatch.context() as patch:
            # Only the driver, which watches the transfers, is so impatient.
            patch.setattr(ray_constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 1)
            tasks = [reader.call.remote(total, reference) for _ in range(2)]
        # The second transfer waits behind the first, so its abort may come before it starts.
        for task in tasks:
            with pytest.raises(towline.Cancelled):
                get(task)
        assert gets(reader) == 0
        ask(source.finish)
        assert ask(reader.call, total, reference) == SIZE
        assert [ask(actor.call, os.getpid) for actor in (source, reader)] == pids

    def test_an_abort_that_overtakes_its_transfer_stops_only_that(self, source):
        reference = source.make.remote(filled, 1)
        get(reference)
        offer = ray._private.worker.global_worker.rdt_manager.get_rdt_metadata(reference.hex())
        aborted, other = (transport().get_communicator_metadata(None, None) for _ in range(2))
        transport().abort_transport(reference.hex(), aborted)
        with pytest.raises(towline.Cancelled):
            transport().recv_multiple_tensors(reference.hex(), offer.tensor_transport_meta, aborted)
        (tensor,) = transport().recv_multiple_tensors(reference.hex(), offer.tensor_transport_meta, other)
        assert total(tensor) == SIZE

    @pytest.mark.parametrize("is_waited_for", [True, False])
    def test_a_get_that_times_out_frees_all_its_buffers(self, source, reader, is_waited_for):
        reference, other, buffer = source.make_half.remote(), reader.make_half.remote(), filled(CANARY)
        others_buffer = filled(CANARY)
        ray.wait([reference, other], num_returns=2)
        set_target_for_ref(reference, [buffer])
        set_target_for_ref(other, [others_buffer])
        # Ray waits for the last first. The traceback keeps its other requests alive.
        with pytest.raises(ray.exceptions.GetTimeoutError) as caught:
            ray.get([other, reference] if is_waited_for else [reference, other], timeout=1)
        self.assert_no_byte_lands_late(source, buffer)
        del caught
        assert total(get(reference)) == SIZE
