"""Every kind of tensor arrives exactly, by the route that is promised, and nothing lands beside it."""

import numpy as np
import pytest

import gpu
import towline
from agents import OnGpu
from paths import routes
from support import KIB, MIB, PATIENCE, pattern, wait_for_stats

# Several chunks of every path, and a remainder.
SIZE = 9 * MIB + 13
CUBE = pattern(48 * 40 * 64 * 4).view(np.uint32).reshape(48, 40, 64)


class TestPlaces:
    def test_a_checksum_reads_gpu_memory_at_both_ends(self, path, make_node, peer, place):
        node = make_node(checksum=True)
        peer.put("key", OnGpu(pattern(SIZE)), readers=2)
        peer.put("small", pattern(KIB))
        assert gpu.holds(node.get(peer.address, "key", out=place(gpu.host_canaries(SIZE))), pattern(SIZE))
        assert gpu.holds(node.get(peer.address, "key"), pattern(SIZE))
        assert gpu.holds(node.get(peer.address, "small"), pattern(KIB))
        assert node.stats()["bytes_verified"] == 2 * SIZE + KIB

    def test_gpu_to_gpu(self, path, node, peer, place):
        peer.put("key", OnGpu(pattern(SIZE)), readers=2)
        out = place(gpu.host_canaries(SIZE))
        assert node.get(peer.address, "key", out=out) is out
        tensor = node.get(peer.address, "key")
        assert tensor.device == "cuda:0"
        assert gpu.holds(out, pattern(SIZE))
        assert gpu.holds(tensor, pattern(SIZE))
        assert routes(node) == {path.gpu_route: 2 * SIZE}
        peer.result("key")

    def test_gpu_to_host(self, path, make_node, peer):
        node = make_node(device="cpu")
        peer.put("key", OnGpu(pattern(SIZE)), readers=2)
        assert gpu.holds(node.get(peer.address, "key", out=gpu.host_canaries(SIZE)), pattern(SIZE))
        tensor = node.get(peer.address, "key")
        assert tensor.device == "cpu"
        assert gpu.holds(tensor, pattern(SIZE))
        assert routes(node) == {path.staged_route: 2 * SIZE}

    @pytest.mark.parametrize("copy", [False, True], ids=["caller", "pool"])
    def test_host_to_gpu(self, path, node, spawn, place, copy):
        peer = spawn(device="cpu")
        peer.put("key", pattern(SIZE), copy=copy, readers=2)
        assert gpu.holds(node.get(peer.address, "key", out=place(gpu.host_canaries(SIZE))), pattern(SIZE))
        assert gpu.holds(node.get(peer.address, "key"), pattern(SIZE))
        assert routes(node) == {path.pool_route if copy else path.caller_route: 2 * SIZE}

    @pytest.mark.parametrize("pool", ["cuda:0", "cpu"])
    def test_a_copy_in_the_pool_frees_the_source_at_once(self, path, node, spawn, pool):
        peer = spawn(device=pool)
        peer.put("gpu", OnGpu(pattern(SIZE, 1)), copy=True)
        peer.scribble("gpu")
        peer.put("host", pattern(SIZE, 2), copy=True)
        assert gpu.holds(node.get(peer.address, "gpu"), pattern(SIZE, 1))
        assert gpu.holds(node.get(peer.address, "host"), pattern(SIZE, 2))
        assert routes(node) == {path.pool_route if pool == "cpu" else path.exported_route: 2 * SIZE}
        wait_for_stats(peer, pool_bytes_used=0)

    @pytest.mark.parametrize("copy", [False, True])
    def test_an_item_may_mix_host_and_gpu(self, path, node, peer, place, copy):
        parts = [pattern(size, seed) for seed, size in enumerate([MIB + 1, 3 * MIB, 5, 200 * KIB])]
        item = {"tensors": [OnGpu(parts[0]), parts[1], OnGpu(parts[2]), parts[3]], "step": 7}
        peer.put("key", item, copy=copy, readers=2)
        pooled = node.get(peer.address, "key")
        assert pooled["step"] == 7
        assert {tensor.device for tensor in pooled["tensors"]} == {"cuda:0"}
        out = [gpu.host_canaries(part.size) for part in parts]
        out[1:3] = map(place, out[1:3])
        node.get(peer.address, "key", out={"tensors": out, "step": 0})
        assert all(map(gpu.holds, [*pooled["tensors"], *out], parts * 2))

    def test_both_nodes_in_one_process(self, path, node, make_node, place):
        node.put("caller", place(pattern(SIZE, 1)), copy=False)
        node.put("pool", pattern(SIZE, 2))
        node.put("own", place(pattern(SIZE, 3)), copy=False)
        reader = make_node()
        assert gpu.holds(reader.get(node.address, "caller"), pattern(SIZE, 1))
        assert gpu.holds(reader.get(node.address, "pool"), pattern(SIZE, 2))
        assert gpu.holds(node.get(node.address, "own"), pattern(SIZE, 3))

    def test_two_gpus(self, path, make_node, peer):
        gpu.need_two_gpus()
        node = make_node(device="cuda:1")
        item = [OnGpu(CUBE, np.s_[:, ::2], device=device) for device in (0, 1)]
        expected = [item[0].expected] * 2
        for copy in False, True:
            peer.put("key", item, copy=copy, readers=2)
            pooled = node.get(peer.address, "key")
            assert {tensor.device for tensor in pooled} == {"cuda:1"}
            out = [gpu.canaries(CUBE.shape, CUBE.dtype, device=device)[:, 1::2] for device in (1, 0)]
            node.get(peer.address, "key", out=out)
            assert all(map(gpu.holds, [*pooled, *out], expected * 2))


class TestShapes:
    def test_a_small_gpu_source_is_never_inline(self, path, node, peer):
        sizes = [1, 4 * KIB, 64 * KIB]
        for size in sizes:
            peer.put("key", OnGpu(pattern(size, size)))
            assert gpu.holds(node.get(peer.address, "key"), pattern(size, size))
        assert routes(node) == {path.gpu_route: sum(sizes)}

    def test_inline_bytes_land_on_a_gpu(self, path, node, spawn, place):
        peer = spawn(device="cpu")
        peer.put("key", pattern(4 * KIB), readers=2)
        out = place(gpu.host_canaries((4 * KIB, 2)))
        node.get(peer.address, "key", out=out[:, 0])
        assert gpu.holds(out[:, 0], pattern(4 * KIB))
        assert gpu.is_untouched(out[:, 1])
        assert gpu.holds(node.get(peer.address, "key"), pattern(4 * KIB))
        assert routes(node) == {"inline": 8 * KIB}

    def test_empty_and_zero_dimensional(self, path, node, peer):
        for copy in False, True:
            for array in np.zeros((0, 3), np.float32), np.array(2.5, np.float16):
                peer.put("key", [OnGpu(array), OnGpu(array)], copy=copy, readers=2)
                assert all(gpu.holds(tensor, array) for tensor in node.get(peer.address, "key"))
                out = [gpu.canaries(array.shape, array.dtype) for _ in range(2)]
                assert all(gpu.holds(tensor, array) for tensor in node.get(peer.address, "key", out=out))

    def test_strides(self, path, node, peer, place):
        views = [
            OnGpu(CUBE, np.s_[::2]),
            OnGpu(CUBE, np.s_[:, 3:9, 1:-2]),
            OnGpu(CUBE, np.s_[:, :, ::3]),
            OnGpu(CUBE, np.s_[::-1]),
            OnGpu(CUBE, np.s_[::-2, ::3, ::-1]),
            OnGpu(CUBE, np.s_[:8], transposed=True),
        ]
        for view in views:
            peer.put("lent", view, readers=2)
            peer.put("copied", view, copy=True)
            assert gpu.holds(node.get(peer.address, "lent"), view.expected), view.index
            expected = gpu.host_canaries(CUBE.shape, CUBE.dtype)
            view.view_of(expected)[...] = view.expected
            for key in "lent", "copied":
                whole = place(gpu.host_canaries(CUBE.shape, CUBE.dtype))
                node.get(peer.address, key, out=view.view_of(whole))
                assert gpu.holds(whole, expected), (key, view.index)

    def test_strides_between_host_and_gpu(self, path, node, peer, place):
        index = np.s_[::-1, ::2, 1:]
        expected = gpu.host_canaries(CUBE.shape, CUBE.dtype)
        expected[index] = CUBE[index]
        peer.put("gpu", OnGpu(CUBE, index))
        on_host = gpu.host_canaries(CUBE.shape, CUBE.dtype)
        on_gpu = place(on_host)
        node.get(peer.address, "gpu", out=on_host[index])
        peer.put("host", CUBE)
        node.get(peer.address, "host", out=on_gpu[index], select=index)
        assert gpu.holds(on_host, expected)
        assert gpu.holds(on_gpu, expected)

    def test_every_width_of_word(self, path, node, peer, place):
        """Rows, so that the kernel moves them; at each alignment of the start, the length and the stride."""
        for start, length, stride, shift in [
            (0, 64, 128, 16),
            (4, 64, 128, 0),
            (0, 64, 128, 2),
            (16, 63, 128, 0),
            (0, 64, 132, 0),
            (0, 64, 129, 0),
            (3, 5001, 5009, 5),
        ]:
            rows = pattern(50 * stride, start).reshape(50, stride)
            peer.put("key", OnGpu(rows, np.s_[:, start : start + length]))
            expected = gpu.host_canaries((50, 5120))
            whole, part = place(expected), np.s_[:, shift : shift + length]
            node.get(peer.address, "key", out=whole[part])
            expected[part] = rows[:, start : start + length]
            assert gpu.holds(whole, expected), (start, length, stride, shift)


class TestPages:
    CACHE = pattern(600 * 2 * KIB).view(np.uint16).reshape(600, 8, 128)
    HERE, THERE = (np.random.default_rng(seed).permutation(600)[:500] for seed in (1, 2))

    @pytest.mark.parametrize("copy", [False, True])
    def test_layers_of_scattered_pages(self, path, node, peer, place, copy):
        layers = [self.CACHE + layer for layer in range(3)]
        peer.put("key", [OnGpu(layer) for layer in layers], (self.THERE, 0), copy=copy, readers=2)
        assert all(map(gpu.holds, node.get(peer.address, "key"), (layer[self.THERE] for layer in layers)))
        blank = gpu.host_canaries(self.CACHE.shape, np.uint16)
        out = [place(blank) for _ in layers]
        node.get(peer.address, "key", out=towline.pages(out, self.HERE))
        for filled, layer in zip(out, layers, strict=True):
            blank[self.HERE] = layer[self.THERE]
            assert gpu.holds(filled, blank)

    def test_pages_of_an_inner_dimension(self, path, node, peer):
        peer.put("key", OnGpu(self.CACHE), ([5, 0, 6], 1))
        assert gpu.holds(node.get(peer.address, "key"), self.CACHE[:, [5, 0, 6]])

    def test_select(self, path, node, peer):
        selections = [np.s_[self.THERE, :, 2:4], np.s_[7], np.s_[::-3, 1:5], np.s_[..., 127], np.s_[:0]]
        peer.put("key", OnGpu(self.CACHE), readers=len(selections))
        for select in selections:
            assert gpu.holds(node.get(peer.address, "key", select=select), self.CACHE[select])

    def test_more_pages_than_one_launch_takes(self, path, node, peer):
        cache = pattern(20_000 * 16).reshape(-1, 16)
        order = np.random.default_rng(3).permutation(len(cache))
        peer.put("key", OnGpu(cache), (order, 0))
        assert gpu.holds(node.get(peer.address, "key"), cache[order])

    @gpu.needs_knobs
    def test_pages_take_a_few_launches_and_not_a_copy_each(self, path, node, peer, place):
        def issued():
            return np.array([[side.count("launches"), side.count("copies")] for side in (gpu, peer)])

        peer.put("key", OnGpu(self.CACHE), (self.THERE, 0))
        out = towline.pages(place(self.CACHE), self.HERE)
        before = issued()
        node.get(peer.address, "key", out=out)
        work = issued() - before
        if path.gpu_route == "cuda_ipc":
            assert work[:, 0].tolist() == [1, 0]
        assert work[0, 0] > 0
        assert work.max() <= 16


class TestPush:
    @pytest.mark.parametrize("copy", [False, True])
    def test_take_gives_a_tensor_of_the_pool(self, path, node, peer, copy):
        for size in 100, SIZE:
            peer.deliver(node.address, f"key{size}", OnGpu(pattern(size)), copy=copy)
            tensor = node.take(f"key{size}")
            assert tensor.device == "cuda:0"
            assert gpu.holds(tensor, pattern(size))
            peer.result(f"key{size}")
        assert routes(node) == {path.exported_route if copy else path.gpu_route: 100 + SIZE}

    @pytest.mark.parametrize("pool", ["cuda:0", "cpu"])
    def test_take_fills_out_before_and_after_the_delivery(self, path, make_node, peer, pool):
        node = make_node(device=pool)
        early, *late = gpu.canaries(SIZE), gpu.canaries(SIZE), gpu.host_canaries(SIZE)
        op = node.take_async("early", out=early)
        peer.deliver(node.address, "early", OnGpu(pattern(SIZE)))
        assert gpu.holds(op.result(PATIENCE), pattern(SIZE))
        for number, out in enumerate(late):
            peer.deliver(node.address, f"late{number}", OnGpu(pattern(SIZE, number)))
            peer.result(f"late{number}")
            assert gpu.holds(node.take(f"late{number}", out=out), pattern(SIZE, number))

    def test_ranks_with_pools_of_both_kinds_share_content(self, path, make_node, peer):
        ranks = [make_node(), make_node(device="cpu")]
        addresses = [rank.address for rank in ranks]
        for key, outcome in ("first", "copied"), ("second", "shared"):
            peer.deliver(addresses, key, OnGpu(pattern(MIB)), content="image")
            assert peer.ranks(key) == dict.fromkeys(addresses, outcome)
        for rank, device in zip(ranks, ["cuda:0", "cpu"], strict=True):
            assert rank.lookup("image").device == device
            assert gpu.holds(rank.lookup("image"), pattern(MIB))
            assert gpu.holds(rank.take("second"), pattern(MIB))


@pytest.mark.parametrize("pool", ["cuda:0", "cpu"])
def test_keep_copies_into_the_pool(make_node, pool):
    node = make_node(device=pool)
    kept = node.keep("content", {"gpu": gpu.upload(CUBE)[:, ::2], "host": CUBE[::-1]})
    for item in kept, node.lookup("content"):
        assert {tensor.device for tensor in item.values()} == {pool}
        assert gpu.holds(item["gpu"], CUBE[:, ::2])
        assert gpu.holds(item["host"], CUBE[::-1])
