"""Whatever fits the pool's free bytes gets room, evicts about its own size, and holds up nobody in vain."""

import collections
import concurrent.futures
import contextlib
import heapq
import mmap
import pathlib
import random
import re

import numpy as np
import pytest

import towline
from support import (
    KIB,
    MIB,
    pattern,
    pool_mappings,
    run_script,
    same,
    wait_for_stats,
    wait_until,
    with_helpers,
)

PIECE = 256 * KIB
LARGE = pattern(3 * MIB + 1000).reshape(-1, 8)


def crumble(node):
    """Leaves every other piece of the pool free, for as long as the result is held."""
    return [node.empty(PIECE, "uint8") for _ in range(node.stats()["pool_bytes"] // PIECE)][::2]


@pytest.fixture
def crumbled(source, reader):
    held = [*crumble(source), *crumble(reader)]
    for tensor in held:
        tensor.numpy()[:] = 7
    yield
    assert all(same(tensor, np.full(PIECE, 7, np.uint8)) for tensor in held)


def test_a_pool_that_is_never_full_refuses_nothing(make_node):
    node, chance = make_node(pool=16 * MIB), random.Random(0)
    held, used = [], 0
    for step in range(3000):
        size = (
            round(chance.choices([7, 20, 74, 450, 640], [58, 20, 16, 3, 3])[0] * chance.uniform(0.8, 1.2))
            * 4096
        )
        while held and (held[0][0] <= step or used + size > 16 * MIB):
            used -= heapq.heappop(held)[2].nbytes
        heapq.heappush(held, (step + chance.expovariate(1 / 200), step, node.empty(size, "uint8", timeout=0)))
        used += size
    assert node.stats()["pool_largest_gap"] == 16 * MIB - used


def test_a_large_item_evicts_its_own_size_of_the_oldest(make_node):
    node, small = make_node(pool=16 * MIB), pattern(64 * KIB)
    names = [str(index) for index in range(256)]
    for name in names:
        node.keep(name, small)
    random.Random(0).shuffle(names)
    for name in names:
        node.lookup(name)
    assert same(node.keep("large", pattern(2 * MIB)), pattern(2 * MIB))
    assert [name for name in names if node.lookup(name) is None] == names[:32]
    assert all(same(node.lookup(name), small) for name in names[32:])


@pytest.mark.usefixtures("path", "crumbled")
class TestAScatteredItem:
    def test_moves_from_pool_to_pool(self, source, reader):
        item = {"head": pattern(100), "nothing": pattern(0), "body": LARGE, "tail": pattern(PIECE, 2)}
        source.put("key", item)
        source.push(reader.address, "key", item).result()
        for got in reader.get(source.address, "key"), reader.take("key"):
            assert all(same(got[name], item[name]) for name in item)
        source.push(reader.address, "late", LARGE).result()
        assert same(reader.take("late", out=np.empty_like(LARGE)), LARGE)

    @pytest.mark.parametrize("part", [np.s_[:], np.s_[5000:], np.s_[:9, 2:], np.s_[::-3, 1:5]], ids=str)
    def test_is_lent_filled_and_selected_in_part(self, source, reader, part):
        sent, out = (node.empty(LARGE.shape, "uint8").numpy() for node in (source, reader))
        sent[:], out[:] = LARGE, 0
        source.put("view", sent[part], copy=False)
        reader.get(source.address, "view", out=out[part])
        expected = np.zeros_like(LARGE)
        expected[part] = LARGE[part]
        assert same(out, expected)
        source.put("copy", LARGE)
        assert same(reader.get(source.address, "copy", select=part), LARGE[part])


@pytest.mark.usefixtures("crumbled")
def test_a_neighbour_maps_a_scattered_item(source, reader):
    tensor = source.empty(LARGE.shape, "uint8").numpy()
    tensor[:] = LARGE
    source.put("lent", tensor[1:], copy=False)
    source.put("copied", LARGE[1:])
    assert source.stats()["registered_bytes"] == 0
    for key in "lent", "copied":
        assert same(reader.get(source.address, key), LARGE[1:])
    assert reader.stats()["bytes_by_route"] == {"mapped": 2 * LARGE[1:].nbytes}


@pytest.mark.usefixtures("crumbled")
def test_a_scattered_tensor_is_guarded_like_any_other(source, reader):
    tensor = source.empty(LARGE.shape, "uint8").numpy()
    source.put("key", tensor[::2], copy=False)
    with pytest.raises(towline.InvalidArgument, match="shares memory"):
        source.take_async("key", out=tensor[-2:])


@pytest.mark.usefixtures("crumbled")
def test_registering_a_scattered_tensor_does_not_hold_its_slot(source):
    free = source.stats()["pool_largest_gap"]
    source.register(source.empty(LARGE.shape, "uint8"))
    wait_for_stats(source, pool_largest_gap=free, registered_bytes=0)


def test_a_scattered_tensor_on_offer_counts_against_the_share(make_node):
    node = make_node(receive_share=0.75)
    held = crumble(node)
    node.put("lent", node.empty(7 * MIB, "uint8").numpy()[::2], copy=False)
    with pytest.raises(towline.PoolFull, match="receive_share"):
        node.put("more", pattern(2 * MIB), timeout=0)
    del held


@pytest.mark.usefixtures("crumbled")
def test_scattered_content_is_served_and_viewed_privately(source, reader):
    source.keep("id", [pattern(100), LARGE])[1].torch().zero_()
    assert same(source.lookup("id")[1].torch(), LARGE)
    source.put("key", source.lookup("id")[1], copy=False)
    assert same(reader.get(source.address, "key"), LARGE)


@pytest.mark.parametrize("size", [MIB, 12 * MIB])
def test_the_mappings_of_a_scattered_item_go_with_it(reader, size):
    held, before = crumble(reader), len(pool_mappings())
    tensor = reader.empty(size, "uint8")
    assert len(pool_mappings()) > before
    del tensor
    wait_until(lambda: len(pool_mappings()) <= before)
    del held


def test_a_forked_child_has_its_own_copy_of_a_scattered_tensor():
    script = """
        import os, towline
        node = towline.Node(pool="16MiB")
        held = [node.empty(1 << 20, "uint8") for _ in range(16)][::2]
        array, (wait, go) = node.empty(4 << 20, "uint8").numpy(), os.pipe()
        array[:] = 1
        if os.fork() == 0:
            os.read(wait, 1)
            print(array.min(), array.max(), open("/proc/self/maps").read().count("towline-pool"), flush=True)
            array[:] = 3
            del array
            os._exit(0)
        array[:] = 2
        os.write(go, b".")
        print(os.wait()[1], array.min(), array.max())
    """
    assert run_script(script).split() == ["1", "1", "0", "0", "2", "2"]


def test_a_prefaulted_pool_and_its_readers_have_huge_pages(make_node):
    probe = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    probe.write(bytes(4 * MIB))
    try:
        probe.madvise(25)  # MADV_COLLAPSE
    except OSError:
        pytest.skip("this kernel gives no huge pages on request")
    if "[deny]" in pathlib.Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").read_text():
        pytest.skip("this host denies shared memory huge pages")
    source, reader = make_node(prefault=True), make_node()
    source.put("key", pattern(16 * MIB))
    assert same(reader.get(source.address, "key"), pattern(16 * MIB))
    maps = pathlib.Path("/proc/self/smaps").read_text()
    for rights in "rw-s", "r--s":
        huge = re.findall(rf"{rights} [^\n]*towline-pool.*?ShmemPmdMapped: *(\d+)", maps, re.DOTALL)
        assert max(map(int, huge)) > 0


def test_small_items_pass_a_push_that_cannot_fit(source, reader, make_node):
    lasting, other = reader.empty(12 * MIB, "uint8"), make_node()
    large = source.push(reader.address, "large", pattern(24 * MIB), copy=False, timeout=3600)
    wait_for_stats(reader, pool_waiters=1)
    other.put("small", pattern(100))
    assert same(reader.get(other.address, "small", timeout=0), pattern(100))
    other.push(reader.address, "small", pattern(100), timeout=0).result()
    del lasting
    large.result()


def test_a_stream_of_small_items_does_not_starve_a_large_one(source, reader):
    held = collections.deque(reader.empty(2 * MIB, "uint8") for _ in range(8))
    large = source.push(reader.address, "large", pattern(30 * MIB), copy=False)
    wait_for_stats(reader, pool_waiters=1)
    for _ in range(40):
        tensor = None
        with contextlib.suppress(towline.PoolFull):
            tensor = reader.empty(2 * MIB, "uint8", timeout=0)
        held.append(tensor)
        held.popleft()
    assert reader.status("large") != "waiting"
    large.result()


def test_a_put_takes_the_room_of_the_version_that_it_replaces(source, reader):
    ops = [source.put("key", pattern(20 * MIB, seed), timeout=0) for seed in range(3)]
    with pytest.raises(towline.Expired, match="replaced"):
        ops[0].result()
    assert same(reader.get(source.address, "key"), pattern(20 * MIB, 2))


def test_a_put_that_waits_ahead_does_not_get_the_room_of_a_replaced_version(source, reader):
    source.put("key", pattern(20 * MIB))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        rival = threads.submit(source.put, "rival", pattern(20 * MIB))
        wait_for_stats(source, pool_waiters=1)
        source.put("key", pattern(20 * MIB, 1), timeout=2)
        assert same(reader.get(source.address, "key"), pattern(20 * MIB, 1))
        rival.result()


def test_a_replacement_that_finds_no_room_leaves_the_old_offer(source, reader):
    source.put("key", pattern(10 * MIB))
    tensor = source.empty(10 * MIB, "uint8")
    with pytest.raises(towline.PoolFull):
        source.put("key", pattern(25 * MIB), timeout=0.05)
    assert same(reader.get(source.address, "key"), pattern(10 * MIB))
    del tensor


def test_a_pool_takes_its_memory_from_its_first_use():
    script = """
        import re, numpy, towline
        from support import pattern, same, wait_until

        def resident():
            maps = open("/proc/self/smaps").read()
            pools = re.findall(r"(?s)rw-s [^\\n]*towline-pool.*?Rss: *(\\d+)", maps)
            return [int(kib) >> 10 for kib in pools]

        source, reader = towline.Node(pool="128MiB"), towline.Node(pool="64MiB")
        source.put("own memory", pattern(4 << 20), copy=False)
        reader.get(source.address, "own memory", out=numpy.empty(4 << 20, "uint8"))
        print(resident())
        # These write while the pages are being taken.
        tensors = [source.keep(f"content {seed}", pattern(4 << 20, seed)) for seed in range(24)]
        wait_until(lambda: sorted(resident()) == [0, 128])
        print(all(same(tensor, pattern(4 << 20, seed)) for seed, tensor in enumerate(tensors)))
    """
    assert run_script(with_helpers(script)).splitlines() == ["[0, 0]", "True"]


def test_groups_show_who_holds_memory(source, reader):
    def groups(node):
        return [(one["group"], one["items"], one["bytes"] // MIB) for one in node.stats()["groups"]]

    source.put("copied", pattern(MIB), group="a")
    source.put("lent", pattern(4 * MIB), copy=False, group="a", readers=2)
    source.put("nobody's", pattern(8 * MIB))
    kept = source.keep("content", pattern(2 * MIB), group="b")
    source.push(reader.address, "pushed", kept, copy=False, group="b").result()
    assert groups(source) == [("a", 2, 5), ("b", 1, 2)]
    assert [one["group"] for one in source.stats()["pool_holders"]] == ["", "b", "a"]

    held = [reader.get(source.address, "lent", group="c")]
    assert groups(reader) == [("c", 1, 4), ("b", 1, 2)]
    held.append(reader.take("pushed"))
    assert groups(reader) == [("c", 1, 4), ("b", 1, 2)]
    del held, kept
    wait_until(lambda: not groups(reader) and groups(source) == [("a", 2, 5)])
    held = source.lookup("content", group="d")
    assert groups(source) == [("a", 2, 5), ("d", 1, 2)], held
