"""Mooncake's engine and NIXL's agent with device pointers."""

import concurrent.futures

import numpy as np
import pytest

import gpu
from gpu import MOMENT
from paths import PATHS, routes
from support import KIB, MIB, PATIENCE, pattern, wait_until

SIZE = 5 * MIB + 1


@pytest.fixture(params=[name for name in PATHS if name != "unregistered"])
def path(request):
    """An engine moves only memory that is registered."""
    return PATHS[request.param]


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def target(spawn_engine):
    return spawn_engine()


def hold(engine, where, array):
    return engine.hold_on_gpu(array) if where == "gpu" else engine.hold_on_host(array)


@pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")])
def test_writes_and_reads(path, engine, target, here, there):
    for size in 100, SIZE:
        ours, back = hold(engine, here, pattern(size)), hold(engine, here, gpu.host_canaries(size))
        theirs = hold(target, there, gpu.host_canaries(size + 2))
        assert engine.transfer_sync_write(target.address, ours, theirs + 1, size) == 0
        written = target.contents(theirs)
        assert gpu.holds(written[1:-1], pattern(size))
        assert gpu.is_untouched(written[[0, -1]])
        assert engine.transfer_sync_read(target.address, back, theirs + 1, size) == 0
        assert gpu.holds(engine.contents(back), pattern(size))
    if here == there:
        assert routes(engine) == routes(target) == {path.gpu_route: 100 + SIZE}


def test_a_batch_of_pages_in_several_regions(path, engine, target):
    pages = pattern(300 * 4 * KIB).reshape(2, 150, 4 * KIB)
    order = np.random.default_rng(1).permutation(150)
    ours = [engine.hold_on_gpu(layer, "cuda:0") for layer in pages]
    theirs = [target.hold_on_gpu(gpu.host_canaries(layer.shape)) for layer in pages]
    sources = [base + int(page) * 4 * KIB for base in ours for page in order]
    destinations = [base + page * 4 * KIB for base in theirs for page in range(150)]
    assert engine.batch_transfer_sync_write(target.address, sources, destinations, [4 * KIB] * 300) == 0
    for base, layer in zip(theirs, pages, strict=True):
        assert gpu.holds(target.contents(base), layer[order])
    if not gpu.IS_REAL:
        assert target.count("launches") + target.count("copies") <= 32


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("last_layer", ["gpu", "host"])
def test_nixls_strided_lists_move_blocks(path, make_agent, spawn_agent, operation, last_layer):
    agent, peer = make_agent(), spawn_agent(name="peer")
    cache, rng = pattern(300 * 4 * KIB).reshape(3, 100, 4 * KIB), np.random.default_rng(1)
    source, destination = (peer, agent) if operation == "READ" else (agent, peer)
    bases, blocks = {}, {side: rng.permutation(100)[:60] for side in (agent, peer)}
    for side, layers in (source, cache), (destination, gpu.host_canaries(cache.shape)):
        holds = [side.hold_on_gpu] * 2 + [side.hold_on_gpu if last_layer == "gpu" else side.hold]
        bases[side] = [hold_there(layer.copy()) for hold_there, layer in zip(holds, layers, strict=True)]
    agent.meet(peer)
    ends = []
    for side, name in (agent, ""), (peer, "peer"):
        rows = np.array([(base, 4 * KIB, 0, 4 * KIB, 100) for base in bases[side]], np.uint64)
        ends += agent.prep_xfer_dlist(name, rows, "VRAM"), np.add.outer([0, 100, 200], blocks[side]).ravel()
    agent.run(agent.make_prepped_xfer(operation, *ends))

    for base, layer in zip(bases[destination], cache, strict=True):
        found = destination.contents(base)
        assert gpu.holds(found[blocks[destination]], layer[blocks[source]])
        assert gpu.is_untouched(np.delete(found, blocks[destination], axis=0))
    if last_layer == "gpu":
        assert routes(destination) == {path.gpu_route: 180 * 4 * KIB}


def test_a_batch_may_mix_host_and_gpu(path, engine, target):
    ours = [hold(engine, where, pattern(MIB, seed)) for seed, where in enumerate(["gpu", "host"] * 2)]
    theirs = [hold(target, where, gpu.host_canaries(MIB)) for where in ["gpu", "gpu", "host", "host"]]
    assert engine.batch_transfer_sync_write(target.address, ours, theirs, [MIB] * 4) == 0
    assert all(gpu.holds(target.contents(address), pattern(MIB, seed)) for seed, address in enumerate(theirs))


def test_memory_is_registered_only_within_its_allocation(engine):
    array = gpu.canaries(2 * MIB)
    assert engine.register_memory(array.address, 1 << 40) != 0
    assert engine.register_memory(array.address + 1, 2 * MIB - 1) == 0


@gpu.needs_knobs
def test_unregister_waits_for_the_copies_into_its_region(path, make_engine, spawn_engine, in_thread):
    owner, writer = make_engine(), spawn_engine()
    region, source = owner.hold_on_gpu(gpu.host_canaries(SIZE)), writer.hold_on_gpu(pattern(SIZE))
    with gpu.turned("hang"):
        writer.tell("transfer_sync_write", owner.address, source, region, SIZE)
        wait_until(lambda: gpu.count("hung") > 0)
        call = in_thread(owner.unregister_memory, region)
        assert not concurrent.futures.wait([call], MOMENT).done
        other = pattern(MIB)  # The wait holds no lock.
        assert (
            owner.register_memory(other.ctypes.data, MIB) == owner.unregister_memory(other.ctypes.data) == 0
        )
    assert call.result(PATIENCE) == 0
    assert gpu.count("unfinished") == 0
    owner.arrays[region].allocation.write(gpu.host_canaries(SIZE))
    writer.answer()
    assert gpu.is_untouched(owner.contents(region))


class TestOnCuda:
    @staticmethod
    def call(engine, name, target, ours, theirs, *stream):
        if name.startswith("batch"):
            halves = [ours, ours + MIB], [theirs, theirs + MIB], [MIB, SIZE - MIB]
            return getattr(engine, name)(target.address, *halves, *stream)
        return getattr(engine, name)(target.address, ours, theirs, SIZE, *stream)

    @pytest.mark.parametrize("name", ["transfer_write_on_cuda", "batch_transfer_write_on_cuda"])
    def test_a_write_follows_the_stream(self, path, engine, target, stream, in_thread, name):
        ours, theirs = (side.hold_on_gpu(gpu.host_canaries(SIZE)) for side in (engine, target))
        with gpu.held(stream):
            stream.copy(ours, gpu.upload(pattern(SIZE)).address, SIZE)
            call = in_thread(self.call, engine, name, target, ours, theirs, stream.cuda_stream)
            assert not concurrent.futures.wait([call], MOMENT).done
        assert call.result(PATIENCE) is None
        assert gpu.holds(target.contents(theirs), pattern(SIZE))

    @pytest.mark.parametrize("name", ["transfer_read_on_cuda", "batch_transfer_read_on_cuda"])
    def test_a_read_follows_the_default_stream(self, engine, target, in_thread, name):
        ours, theirs = engine.hold_on_gpu(gpu.host_canaries(SIZE)), target.hold_on_gpu(pattern(SIZE))
        legacy = gpu.legacy_stream()
        with gpu.held(legacy):
            legacy.copy(ours, gpu.upload(pattern(SIZE, 9)).address, SIZE)
            call = in_thread(self.call, engine, name, target, ours, theirs)
            assert not concurrent.futures.wait([call], MOMENT).done
        assert call.result(PATIENCE) is None
        assert gpu.holds(engine.contents(ours), pattern(SIZE))

    def test_a_failure_raises(self, engine, target, stream):
        ours, theirs = engine.hold_on_gpu(pattern(SIZE)), target.hold_on_gpu(gpu.host_canaries(SIZE - 1))
        for kind in "transfer_write", "transfer_read", "batch_transfer_write", "batch_transfer_read":
            with pytest.raises(RuntimeError):
                self.call(engine, f"{kind}_on_cuda", target, ours, theirs, stream.cuda_stream)
        assert gpu.is_untouched(target.contents(theirs))

    def test_a_capturing_stream_is_refused(self, engine, target, stream):
        ours, theirs = (side.hold_on_gpu(pattern(SIZE)) for side in (engine, target))
        with gpu.capturing(stream), pytest.raises(RuntimeError, match="captur"):
            engine.transfer_write_on_cuda(target.address, ours, theirs, SIZE, stream.cuda_stream)
