"""Reading only some tensors of an item, items that grow, and offers that end with a failed read."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import towline
from support import MIB, PATIENCE, pattern, received, same, wait_for_stats, wait_until

pytestmark = pytest.mark.usefixtures("path")


def nested():
    blocks = [{"fc": pattern(MIB, 1), "proj": pattern(50, 2)}, (pattern(9, 3), 4)]
    return {"blocks": blocks, "block": pattern(5, 4), "head": {"weight": pattern(7, 5)}, "step": 12}


@pytest.mark.parametrize("is_async", [False, True])
def test_only_gives_the_tensors_under_its_paths_and_all_plain_values(source, reader, is_async):
    source.put("key", nested(), readers=9)

    def get(only):
        found = (reader.get_async if is_async else reader.get)(source.address, "key", only=only)
        return found.result() if is_async else found

    part = get(["blocks/[0]/fc", "head"])
    assert (list(part), list(part["blocks"][0]), part["blocks"][1]) == (
        ["blocks", "head", "step"],
        ["fc"],
        (None, 4),
    )
    assert same(part["blocks"][0]["fc"], pattern(MIB, 1))
    assert same(part["head"]["weight"], pattern(7, 5))
    assert sum(reader.stats()["bytes_received"].values()) == MIB + 7
    part = get("block")
    assert part["blocks"] == [None, (None, 4)]
    assert same(part["block"], pattern(5, 4))


def test_only_goes_with_select_and_out(source, reader):
    tied = pattern(MIB)
    source.put("key", {"a": pattern(3), "b": tied, "c": tied}, copy=False)
    out = dict.fromkeys("bc", np.zeros(MIB // 2, np.uint8))
    reader.get(source.address, "key", only=iter("cb"), select=np.s_[::2], out=out)
    assert same(out["b"], tied[::2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only": ["head", "bloc"]}, 'no tensor at or under "bloc"; the nearest is "block"'),
        ({"select": {"Head/wieght": np.s_[:1]}}, 'the nearest is "head/weight"'),
        ({"only": "step"}, "Plain values always come"),
        ({"select": {"head": np.s_[9]}}, "out of range"),
        ({"select": {}}, "select is empty"),
        ({"only": []}, "only is empty"),
        ({"only": 3.5}, "each path in only"),
        ({"only": [b"head"]}, "each path in only"),
        ({"only": "head", "content": "id"}, "content names a whole item"),
    ],
)
def test_a_wrong_only_leaves_the_offer(source, reader, options, words):
    source.put("key", nested())
    with pytest.raises(towline.InvalidArgument, match=words):
        reader.get(source.address, "key", **options)
    assert reader.get(source.address, "key")["step"] == 12


@pytest.mark.parametrize(
    "options", [{}, {"select": np.s_[1:]}, {"only": ["[0]", "[2]"]}], ids=["all", "select", "only"]
)
def test_each_tensor_of_a_growing_item_lands_once_it_is_ready(source, reader, options):
    layers = [np.ones(MIB, np.uint8) for _ in range(3)]
    put = source.put("key", layers, copy=False, ready=0)
    out = [np.zeros(MIB - ("select" in options), np.uint8) for _ in layers]
    if "only" in options:
        out[1] = None
    get = reader.get_async(source.address, "key", out=out, **options)
    for number, layer in enumerate(layers):
        assert not get.done()
        assert not any(later.any() for later in out[number:] if later is not None)
        layer.fill(7 + number)
        put.set_ready((number + 1) * MIB)
        if out[number] is not None:
            wait_until(lambda: (out[number] == 7 + number).all())  # noqa: B023
    get.result(PATIENCE)
    put.result(PATIENCE)


def test_an_item_that_would_be_copied_cannot_grow(source):
    with pytest.raises(towline.InvalidArgument, match="cannot be copied"):
        source.put("key", pattern(9), ready=0)
    with pytest.raises(towline.InvalidArgument, match="0 or more"):
        source.put("key", pattern(9), copy=False, ready=-1)


@pytest.mark.parametrize("retries", [False, True])
def test_without_retries_a_read_that_is_given_up_ends_the_offer(source, reader, retries):
    put = source.put("key", pattern(9), copy=False, ready=0, retries=retries)
    get = reader.get_async(source.address, "key")
    wait_for_stats(source, leases=1)
    get.cancel_async()
    wait_for_stats(source, leases=0)
    put.set_ready(9)
    if retries:
        assert same(reader.get(source.address, "key"), pattern(9))
    else:
        with pytest.raises(towline.Expired, match="a reader gave up"):
            put.result(PATIENCE)


@pytest.mark.parametrize(("readers", "errors"), [(1, 1), (1000, 0)])
def test_an_offer_for_anybody_is_cancelled_without_counting_as_a_failure(source, reader, readers, errors):
    put = source.put("key", pattern(9), readers=readers)
    assert reader.cancel_async("key", at=source.address).result(PATIENCE) is None
    with pytest.raises(towline.Cancelled):
        put.result(PATIENCE)
    assert sum(source.stats()["errors"].values()) == errors


@pytest.mark.parametrize("copy", [True, False])
def test_one_offer_feeds_each_worker_its_own_shard_in_place(source, make_node, copy):
    tied = pattern(MIB, 3).reshape(-1, 64)
    weights = {
        "fc": pattern(MIB, 1).reshape(-1, 8),
        "proj": pattern(MIB, 2).reshape(8, -1),
        "in": tied,
        "out": tied,
    }
    put = source.put("weights", {**weights, "step": 5}, readers=None, ttl=None, copy=copy)
    workers = [make_node(pool=0) for _ in range(2)]
    for rank, worker in enumerate(workers):
        half = slice(4 * rank, 4 * rank + 4)
        select = {"fc": np.s_[:, half], "proj": np.s_[half], "in": np.s_[...], "out": np.s_[...]}
        out = {name: np.zeros_like(weights[name][index]) for name, index in select.items()}
        out["out"] = out["in"]
        for _ in range(2):
            assert worker.get(source.address, "weights", select=select, out=out)["step"] == 5
        assert all(same(out[name], weights[name][index]) for name, index in select.items())
        assert received(worker) == 2 * 3 * MIB
        wait_until(lambda: worker.address in put.readers())  # noqa: B023
    assert put.cancel()
    assert put.readers() == [worker.address for worker in workers]


def test_tensors_that_are_tied_but_sliced_differently_cannot_share_a_destination(source, reader):
    tied = pattern(8)
    source.put("key", {"a": tied, "b": tied})
    with pytest.raises(towline.InvalidArgument, match="not tied"):
        reader.get(
            source.address,
            "key",
            select={"a": np.s_[:4], "b": np.s_[4:]},
            out=dict.fromkeys("ab", np.zeros(4, np.uint8)),
        )


def test_a_path_is_a_key_as_its_owner_wrote_it_and_the_longest_counts(source, reader):
    layer = {"k": pattern(8, 1), "v": pattern(8, 2)}
    source.put("key", {"dense/kernel": pattern(8), 3: pattern(8, 3), "layer": layer, "rest": pattern(1)})
    part = reader.get(
        source.address, "key", only=["dense/kernel", 3], select={"layer": np.s_[:2], "layer/v": np.s_[:5]}
    )
    shapes = [part[name].shape for name in ("dense/kernel", 3)] + [part["layer"][name].shape for name in "kv"]
    assert (shapes, "rest" in part) == ([(8,), (8,), (2,), (5,)], False)


def test_a_name_that_is_both_a_path_and_a_key_is_the_path(source, reader):
    source.put("key", {"a/b": pattern(1), "a": {"b": pattern(2)}}, readers=2)
    assert [list(reader.get(source.address, "key", only=name)) for name in ("a/b", "a%2Fb")] == [
        ["a"],
        ["a/b"],
    ]


def test_describe_tells_of_each_tensor_and_uses_up_no_reader(source, reader):
    with pytest.raises(towline.NotFound):
        reader.describe(source.address, "key", timeout=0)
    with pytest.raises(towline.Timeout, match="did not offer"):
        reader.describe(source.address, "key", timeout=0.2)
    with ThreadPoolExecutor() as threads:
        wait_for_stats(source, waiting_readers=0)
        early = threads.submit(reader.describe, source.address, "key")
        wait_for_stats(source, waiting_readers=1)
        put = source.put("key", {**nested(), "raw": b"abc", "grid": np.zeros((2, 3), np.float16)})
        found = early.result()
    assert found == reader.describe(source.address, "key")
    assert found["grid"] == towline.TensorSpec((2, 3), "float16", 12)
    assert (found["blocks"][0]["fc"].nbytes, found["blocks"][1][1], found["raw"].shape) == (MIB, 4, (3,))
    assert (received(reader), put.readers(), put.done()) == (0, [], False)
    reader.get(source.address, "key")
    put.result(PATIENCE)
    assert put.readers() == [reader.address]


def test_an_offer_without_an_end_lasts_until_it_is_replaced(source, reader):
    put = source.put("key", pattern(5), readers=None, ttl=None)
    for _ in range(3):
        assert same(reader.get(source.address, "key"), pattern(5))
    later = source.put("key", pattern(6), readers=None, ttl=0.01)
    for op, words in (put, "replaced"), (later, "passed$"):
        with pytest.raises(towline.Expired, match=words):
            op.result(PATIENCE)
