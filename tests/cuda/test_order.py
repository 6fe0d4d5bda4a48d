"""Towline keeps its place among the work on its callers' streams, and holds up nothing else for it."""

import concurrent.futures
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpu
import towline
from agents import OnGpu
from gpu import MOMENT
from gpu_driver import on
from gpu_memory import tensor_in
from support import KIB, MIB, PATIENCE, pattern, wait_for_stats, wait_until

SIZE = MIB + 1


def stays_pending(op):
    with pytest.raises(towline.Pending):
        op.result(MOMENT)


def produce(stream, address, contents):
    stream.copy(address, gpu.upload(contents).address, contents.nbytes)


def used(node):
    return node.stats()["pool_bytes_used"]


def let_the_node_catch_up(node):
    stays_pending(node.take_async("never", timeout=PATIENCE))


class TestProducers:
    def test_a_span_shows_the_wait_for_the_gpu(self, node, peer, stream):
        sdk = pytest.importorskip("opentelemetry.sdk.trace")
        from towline import tracing

        names, provider, processor = [], sdk.TracerProvider(shutdown_on_exit=False), sdk.SpanProcessor()
        processor.on_end = lambda span: names.append(span.name)
        provider.add_span_processor(processor)
        out = gpu.canaries(SIZE, stream=stream)
        peer.put("key", OnGpu(pattern(SIZE)))
        with gpu.held(stream):
            tracing.enable(provider)
            get = node.get_async(peer.address, "key", out=out)
            tracing.disable()
            wait_for_stats(peer, leases=1)
            stays_pending(get)
        get.result(PATIENCE)
        wait_until(lambda: "towline.get" in names)
        assert names == [f"towline.{name}" for name in ("wait_for_peer", "wait_for_gpu", "copy", "get")]

    @pytest.mark.parametrize("size", [KIB, SIZE])
    def test_a_lent_source_is_read_after_its_producer(self, path, node, peer, place, stream, size):
        source = place(gpu.host_canaries(size), stream=stream)
        with gpu.held(stream):
            produce(stream, source.address, pattern(size))
            offer = node.put("key", source, copy=False)
            push = node.push(peer.address, "pushed", source, copy=False)
            peer.start(node.address, "key")
            peer.start_take_into("pushed", None)
            stays_pending(offer)
            assert not any([push.done(), peer.done("key"), peer.done("pushed")])
        assert gpu.holds(peer.contents("key"), pattern(size))
        assert gpu.holds(peer.contents("pushed"), pattern(size))
        offer.result(PATIENCE)
        push.result(PATIENCE)

    @pytest.mark.parametrize("pool", ["cuda:0", "cpu"])
    @pytest.mark.parametrize("method", ["put", "push", "keep"])
    def test_a_copy_is_made_after_its_producer(self, make_node, stream, in_thread, method, pool):
        node, source = make_node(device=pool), gpu.canaries(SIZE, stream=stream)
        give, fetch = {
            "put": (node.put, functools.partial(node.get, node.address)),
            "push": (functools.partial(node.push, node.address), node.take),
            "keep": (node.keep, node.lookup),
        }[method]
        with gpu.held(stream):
            produce(stream, source.address, pattern(SIZE))
            call = in_thread(give, "key", source)
            assert not concurrent.futures.wait([call], MOMENT).done
        call.result(PATIENCE)
        source.allocation.write(gpu.host_canaries(SIZE))
        assert gpu.holds(fetch("key"), pattern(SIZE))

    def test_each_tensor_of_an_item_has_its_own_producer(self, node, stream):
        item = [gpu.upload(pattern(SIZE, 1), stream=gpu.legacy_stream()), gpu.canaries(SIZE, stream=stream)]
        with gpu.held(stream):
            produce(stream, item[1].address, pattern(SIZE, 2))
            node.put("key", item, copy=False)
            read = node.get_async(node.address, "key")
            stays_pending(read)
        assert all(map(gpu.holds, read.result(PATIENCE), [pattern(SIZE, 1), pattern(SIZE, 2)]))

    def test_a_late_producer_delays_no_other_item(self, path, node, peer, place, stream):
        late, prompt = place(gpu.host_canaries(SIZE), stream=stream), place(pattern(SIZE, 1))
        peer.put("theirs", OnGpu(pattern(SIZE, 2)))
        with gpu.held(stream):
            produce(stream, late.address, pattern(SIZE))
            node.put("late", late, copy=False)
            peer.start(node.address, "late")
            for copy in False, True:
                node.put("prompt", prompt, copy=copy)
                peer.start(node.address, "prompt")
                assert gpu.holds(peer.contents("prompt"), pattern(SIZE, 1))
            assert gpu.holds(node.get(peer.address, "theirs"), pattern(SIZE, 2))
        assert gpu.holds(peer.contents("late"), pattern(SIZE))

    def test_work_on_the_default_stream_delays_nothing(self, path, node, peer, place):
        source = place(pattern(SIZE))
        with gpu.held(gpu.legacy_stream()):
            node.put("key", source)
            peer.start(node.address, "key")
            assert gpu.holds(peer.contents("key"), pattern(SIZE))

    def test_a_late_producer_times_out_cleanly(self, path, node, peer, place, stream):
        source = place(pattern(SIZE), stream=stream)
        with gpu.held(stream):
            with pytest.raises(towline.Timeout):
                node.put("copied", source, timeout=MOMENT)
            wait_for_stats(node, pool_bytes_used=0)
            with pytest.raises(towline.Timeout):
                node.push(peer.address, "pushed", source, copy=False, timeout=MOMENT).result(PATIENCE)
            offer = node.put("lent", source, copy=False)
            peer.start(node.address, "lent", timeout=MOMENT)
            with pytest.raises(towline.Timeout):
                peer.result("lent")
        peer.start(node.address, "lent")
        assert gpu.holds(peer.contents("lent"), pattern(SIZE))
        offer.result(PATIENCE)
        with pytest.raises(towline.NotFound):
            node.get(node.address, "copied", timeout=0)

    def test_a_cancel_and_a_close_do_not_wait_for_the_producer(self, make_node, stream):
        node, source = make_node(pool=0, device="cpu"), gpu.canaries(SIZE, stream=stream)
        with gpu.held(stream):
            cancelled, closed = (node.put(key, source, copy=False) for key in ("cancelled", "closed"))
            assert cancelled.cancel()
            node.close(timeout=0)
            assert closed.done()
        with pytest.raises(towline.Cancelled):
            cancelled.result()

    def test_the_later_version_of_a_key_wins_though_it_is_ready_first(self, node, stream):
        first = gpu.upload(pattern(SIZE, 1), stream=stream)
        with gpu.held(stream):
            node.put("key", first, copy=False, readers=2)
            node.put("key", pattern(SIZE, 2), copy=False, readers=2)
        let_the_node_catch_up(node)
        assert gpu.holds(node.get(node.address, "key"), pattern(SIZE, 2))


class TestDestinations:
    @pytest.mark.parametrize("source", [pattern(KIB), OnGpu(pattern(SIZE))], ids=["inline", "bulk"])
    @pytest.mark.parametrize("method", ["get", "take"])
    def test_out_is_filled_after_the_work_that_uses_it(self, path, node, peer, place, stream, source, method):
        expected = getattr(source, "expected", source)
        out, seen = place(gpu.host_canaries(expected.size), stream=stream), gpu.upload(expected)
        with gpu.held(stream):
            stream.copy(seen.address, out.address, out.nbytes)
            produce(stream, out.address, pattern(out.nbytes, 9))
            if method == "get":
                peer.put("key", source)
                op = node.get_async(peer.address, "key", out=out)
            else:
                op = node.take_async("key", out=out)
                peer.deliver(node.address, "key", source)
            stays_pending(op)
        assert gpu.holds(op.result(PATIENCE), expected)
        assert gpu.is_untouched(seen)

    def test_a_read_that_ends_while_out_is_busy_never_lands(self, path, node, peer, place, stream):
        out = place(gpu.host_canaries(SIZE), stream=stream)
        peer.put("key", OnGpu(pattern(SIZE)))
        with gpu.held(stream):
            with pytest.raises(towline.Timeout):
                node.get(peer.address, "key", out=out, timeout=MOMENT)
            assert node.get_async(peer.address, "key", out=out).cancel()
        assert gpu.holds(node.get(peer.address, "key"), pattern(SIZE))
        assert gpu.is_untouched(out)

    def test_a_take_whose_out_stays_busy_keeps_its_deadline(self, node, peer, place, stream):
        out = place(gpu.host_canaries(SIZE), stream=stream)
        peer.deliver(node.address, "key", OnGpu(pattern(SIZE)))
        peer.result("key")
        with gpu.held(stream), pytest.raises(towline.Timeout, match="stream"):
            node.take("key", out=out, timeout=MOMENT)
        assert gpu.is_untouched(out)


class TestPoolTensors:
    @pytest.mark.parametrize("pool", ["cuda:0", "cpu"])
    @pytest.mark.parametrize("as_handle", [False, True], ids=["object", "handle"])
    def test_a_slot_waits_for_a_recorded_stream(self, make_node, stream, pool, as_handle):
        node, seen = make_node(device=pool, pool="2MiB"), gpu.canaries(SIZE)
        node.put("key", pattern(SIZE), copy=False)
        tensor = node.get(node.address, "key")
        with gpu.held(stream):
            tensor.record_stream(stream.cuda_stream if as_handle else stream)
            address = tensor.numpy().ctypes.data if pool == "cpu" else gpu.address_of(tensor)
            stream.copy(seen.address, address, SIZE)
            del tensor
            with pytest.raises(towline.PoolFull):
                node.empty(SIZE, "uint8", timeout=MOMENT)
        node.put("next", pattern(SIZE, 1))
        assert gpu.holds(seen, pattern(SIZE))

    def test_a_slot_waits_for_a_stream_that_torch_is_told_of(self, node, stream, monkeypatch):
        class TorchTensor:
            """torch cannot use the test driver. test_torch.py has the same with the real one."""

            def __init__(self, tensor):
                self.capsule = tensor.__dlpack__(stream=-1)

            def untyped_storage(self):
                return SimpleNamespace(data_ptr=lambda: tensor_in(self.capsule).data)

            def record_stream(self, s):
                recorded.append(s)

        recorded = []
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=TorchTensor))
        view, other = (TorchTensor(node.empty(SIZE, "uint8")) for _ in range(2))
        with gpu.held(stream):
            view.record_stream(s=stream)
            del view, other
            wait_until(lambda: used(node) < 2 * SIZE)
            let_the_node_catch_up(node)
            assert used(node) >= SIZE
        assert recorded == [stream]
        wait_until(lambda: used(node) == 0)

    @pytest.mark.parametrize("name", ["own", None, 1, 2])
    def test_a_slot_waits_for_the_stream_that_dlpack_names(self, node, stream, name):
        user, tensor = stream if name == "own" else gpu.legacy_stream(), node.empty(SIZE, "uint8")
        gpu.address_of(tensor, stream.cuda_stream if name == "own" else name)
        # The work comes after the export, as a framework's does.
        with gpu.held(user):
            del tensor
            let_the_node_catch_up(node)
            assert used(node) >= SIZE
        wait_for_stats(node, pool_bytes_used=0)

    def test_a_slot_waits_for_no_other_stream(self, node, stream):
        tensor, other = node.empty(SIZE, "uint8"), node.empty(SIZE, "uint8")
        gpu.address_of(tensor, stream=-1)
        other.record_stream(stream)
        with gpu.held(gpu.legacy_stream()):
            del tensor, other
            wait_for_stats(node, pool_bytes_used=0)

    def test_a_slot_waits_for_its_last_view(self, node, stream):
        capsule = node.empty(SIZE, "uint8").__dlpack__(stream=stream.cuda_stream)
        let_the_node_catch_up(node)
        assert used(node) >= SIZE
        del capsule
        wait_for_stats(node, pool_bytes_used=0)

    def test_a_host_tensor_takes_the_default_stream_of_the_current_gpu(self, make_node):
        node = make_node(device="cpu")
        tensor = node.empty(SIZE, "uint8")
        with on(0):
            tensor.record_stream(0)
        with gpu.held(gpu.legacy_stream()):
            del tensor
            let_the_node_catch_up(node)
            assert used(node) >= SIZE
        wait_for_stats(node, pool_bytes_used=0)

    def test_cached_content_is_not_evicted_under_a_kernel(self, make_node, stream):
        node, seen = make_node(pool="2MiB"), gpu.canaries(SIZE)
        slot = gpu.address_of(node.empty(SIZE, "uint8"))  # The content lands there next.
        node.keep("content", pattern(SIZE))
        with gpu.held(stream):
            stream.copy(seen.address, slot, SIZE)
            node.lookup("content").record_stream(stream.cuda_stream)
            with pytest.raises(towline.PoolFull):
                node.keep("other", pattern(SIZE, 1), timeout=MOMENT)
        node.keep("other", pattern(SIZE, 1))
        assert gpu.holds(seen, pattern(SIZE))

    def test_calls_wait_for_the_streams_of_a_pool_tensor(self, path, node, peer, stream):
        source, out = node.empty(SIZE, "uint8"), node.empty(SIZE, "uint8")
        peer.put("theirs", OnGpu(pattern(SIZE, 1)))
        with gpu.held(stream):
            for tensor in source, out:
                produce(stream, gpu.address_of(tensor, stream.cuda_stream), pattern(SIZE))
            node.put("ours", source, copy=False)
            peer.start(node.address, "ours")
            read = node.get_async(peer.address, "theirs", out=out)
            stays_pending(read)
        assert gpu.holds(peer.contents("ours"), pattern(SIZE))
        assert gpu.holds(read.result(PATIENCE), pattern(SIZE, 1))

    def test_bytes_waits_for_them_too(self, node, stream, in_thread):
        tensor = node.empty(SIZE, "uint8")
        with gpu.held(stream):
            produce(stream, gpu.address_of(tensor, stream.cuda_stream), pattern(SIZE))
            call = in_thread(bytes, tensor)
            assert not concurrent.futures.wait([call], MOMENT).done
        assert call.result(PATIENCE) == pattern(SIZE).tobytes()

    @gpu.needs_knobs
    def test_no_event_is_left(self, node, stream):
        before = gpu.count("events")
        for _ in range(20):
            node.put("key", gpu.canaries(KIB, stream=stream), copy=False)
            node.get(node.address, "key").record_stream(stream)
        wait_until(lambda: gpu.count("events") <= before)


class TestCapture:
    """`gpu.capturing` fails if Towline has disturbed the capture."""

    def test_a_tensor_of_a_capturing_stream_is_refused(self, node, stream):
        source, pooled = gpu.canaries(SIZE, stream=stream), node.empty(SIZE, "uint8")
        idle = gpu.upload(pattern(SIZE))
        pooled.record_stream(stream)
        with gpu.capturing(stream):
            for tensor in source, pooled:
                for copy in False, True:
                    with pytest.raises(towline.InvalidArgument, match="captur"):
                        node.put("key", tensor, copy=copy)
                with pytest.raises(towline.InvalidArgument, match="captur"):
                    node.get(node.address, "key", out=tensor)
            # The refusals have drawn Towline's spare streams into the capture.
            for _ in range(40):
                node.put("idle", idle, copy=False)
        node.put("key", source)
        assert gpu.holds(node.get(node.address, "idle"), pattern(SIZE))

    def test_transfers_go_on_during_a_capture(self, path, node, make_node, peer, place, stream):
        rows = pattern(2 * MIB).reshape(-1, KIB)
        source, out = place(rows), place(gpu.host_canaries(rows.shape))
        peer.put("theirs", OnGpu(rows), readers=2)
        with gpu.capturing(stream):
            node.put("ours", source[::2])
            peer.start(node.address, "ours")
            node.get(peer.address, "theirs", out=out[::-1])
            pooled = make_node().get(peer.address, "theirs")
            assert gpu.holds(peer.contents("ours"), rows[::2])
        assert gpu.holds(out, rows[::-1])
        assert gpu.holds(pooled, rows)

    def test_a_slot_that_is_dropped_during_a_capture_returns_after_it(self, node, stream):
        tensor = node.empty(SIZE, np.uint8)
        tensor.record_stream(stream)
        with gpu.capturing(stream):
            del tensor
            let_the_node_catch_up(node)
        wait_for_stats(node, pool_bytes_used=0)
