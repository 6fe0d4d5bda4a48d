"""Scattered pages and selections, on every path, held against NumPy's indexing."""

import concurrent.futures

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towline
from strategies import examples
from support import MIB, pattern, same, wait_for_stats

pytestmark = pytest.mark.usefixtures("path")
SHAPES = [(9,), (6, 4, 5), (40, 3, 700), (2, 300, 4, 260)]


def filled(shape, seed=0):
    return pattern(2 * int(np.prod(shape)), seed).view(np.uint16).reshape(shape)


@pytest.fixture
def source(make_node):
    return make_node(pool="64MiB")


@st.composite
def selections(draw, shape):
    """Slices, integers, at most one list and perhaps an ellipsis."""
    listed = draw(st.integers(-1, len(shape) - 1))
    entries = []
    for axis, extent in enumerate(shape):
        position = st.integers(-extent, extent - 1)
        bound = st.none() | st.integers(-extent - 2, extent + 2)
        sliced = st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, -1, -3]))
        entries.append(
            draw(
                st.lists(position, max_size=50)
                if axis == listed
                else st.just(slice(None)) | sliced | position
            )
        )
    start = draw(st.integers(0, len(shape)))
    stop = draw(st.integers(start, len(shape)))
    return tuple(draw(st.sampled_from([entries, entries[:stop], [*entries[:start], ..., *entries[stop:]]])))


@examples
@given(st.data(), st.sampled_from(SHAPES), st.booleans(), st.booleans())
def test_select_is_numpys_indexing(source, reader, data, shape, copy, paged):
    whole = sent = filled(shape)
    if paged:
        dim = data.draw(st.integers(-len(shape), len(shape) - 1))
        indices = data.draw(st.lists(st.integers(0, shape[dim] - 1), min_size=1, max_size=60))
        whole, sent = whole.take(indices, dim), towline.pages(whole, indices, dim)
    select = data.draw(selections(whole.shape))
    source.put("key", sent, copy=copy)
    assert same(reader.get(source.address, "key", select=select), np.asarray(whole[select]))


@examples
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from(["get", "select", "push", "late take"]))
def test_pages_go_into_pages_and_nowhere_else(source, reader, data, shape, way):
    dim = data.draw(st.integers(0, len(shape) - 1))
    targets = data.draw(st.permutations(range(shape[dim])))[: data.draw(st.integers(0, shape[dim]))]
    origins = np.random.default_rng(data.draw(st.integers(0, 99))).integers(shape[dim], size=len(targets))
    layers = [filled(shape, seed) for seed in range(3)]
    landed = [np.zeros(shape, np.uint16) for _ in layers]
    sent, out = towline.pages(layers, origins, dim), towline.pages(landed, targets, dim)
    before = (slice(None),) * dim

    if way in ("get", "select"):
        source.put("key", sent if way == "get" else layers, copy=False)
        received = reader.get(
            source.address, "key", out=out, select=None if way == "get" else (*before, origins)
        )
    elif way == "push":
        op = reader.take_async("key", out=out)
        source.push(reader.address, "key", sent, copy=False).result()
        received = op.result()
    else:
        source.push(reader.address, "key", sent).result()
        received = reader.take("key", out=out)

    assert received is out
    for layer, got in zip(layers, landed, strict=True):
        expected = np.zeros_like(got)
        expected[(*before, targets)] = layer.take(origins, dim)
        assert same(got, expected)


@pytest.mark.parametrize(("senders", "readers"), [(4, 2), (2, 4)])
def test_unequal_tensor_parallelism(make_node, path, senders, readers, torch):
    """Layers of [K and V, blocks, tokens, heads, width], with no pool at either end."""
    heads, blocks, places = 8, [11, 3, 30, 4, 5, 19], [0, 9, 2, 7, 1, 4]
    model = [torch.randn(2, 32, 16, heads, 128).bfloat16() for _ in range(4)]
    sent, kept = heads // senders, heads // readers
    width = min(sent, kept)
    sources = [make_node(pool=0) for _ in range(senders)]
    puts = [
        node.put(
            "kv",
            [layer.narrow(3, rank * sent, sent).contiguous() for layer in model],
            copy=False,
            readers=sent // width,
        )
        for rank, node in enumerate(sources)
    ]
    for rank in range(readers):
        node = make_node(pool=0)
        cache = [torch.zeros(2, 10, 16, kept, 128, dtype=torch.bfloat16) for _ in model]
        node.register(cache)
        gets = [
            node.get_async(
                sources[head // sent].address,
                "kv",
                select=np.s_[:, blocks, :, head % sent : head % sent + width],
                out=towline.pages([layer.narrow(3, head % kept, width) for layer in cache], places, dim=1),
            )
            for head in range(rank * kept, (rank + 1) * kept, width)
        ]
        for op in gets:
            op.result()
        for layer, got in zip(model, cache, strict=True):
            assert torch.equal(got[:, places], layer[:, blocks].narrow(3, rank * kept, kept))
        assert node.stats()["bytes_by_route"].keys() == {path.unregistered_route}
    for op in puts:
        op.result()


def test_overlapping_views_of_one_storage_go_at_once(source, reader, torch):
    storage = filled((2000, 1024))
    source.register(storage)

    def send(first):
        view, indices = storage[first:], np.arange(1500)[::-1]
        source.put(str(first), towline.pages(view, torch.from_numpy(indices.copy())), copy=False)
        return same(reader.get(source.address, str(first)), view[indices])

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(send, range(0, 400, 25)))
    wait_for_stats(source, offers=0, registered_bytes=storage.nbytes)


def test_pages_nest_beside_plain_values(source, reader):
    keys, out = filled((8, 4)), np.zeros((8, 4), np.uint16)
    source.put("key", {"cache": towline.pages({"keys": keys}, range(2, 5)), "length": 3})
    destination = {"cache": towline.pages({"keys": out}, (7, 0, 1))}
    assert reader.get(source.address, "key", out=destination)["length"] == 3
    assert same(out[[7, 0, 1]], keys[2:5])


def test_a_wrong_read_moves_nothing_and_leaves_the_offer(source, reader):
    sent, out = filled((100, MIB // 100)), np.zeros((100, MIB // 100), np.uint16)
    source.put("key", sent)
    mistakes = [
        (np.s_[[0, 100]], towline.pages(out, [0, 1]), "index 100 is out of range for a dimension of 100"),
        (np.s_[[0, -101]], None, "index -101 is out of range"),
        (np.s_[[0, 1]], towline.pages(out, [0, 100]), "index 100 is out of range"),
        (np.s_[[0, 1]], towline.pages(out, [0, -1]), "index -1 is out of range"),
        (np.s_[[0, 1, 2]], towline.pages(out, [5, 6, 5]), "page 5 twice"),
        (np.s_[[0, 1]], [towline.pages(out, [5, 6]), towline.pages(out, [7, 6])], "share memory"),
        (np.s_[[0, 1]], [towline.pages(out, [0, 5]), towline.pages(out[4:], [0, 1])], "share memory"),
        (np.s_[[0, 1]], [towline.pages(out, [0, 5]), out[4:6]], "share memory"),
        (np.s_[[0, 1, 2]], towline.pages(out, [5, 6]), r"the item has uint16\[3, .* out has uint16\[2, "),
        (np.s_[[0, 1]], towline.pages(out.view(np.int16), [5, 6]), "out has int16"),
        (np.s_[[0, 1]], towline.pages(out, [5, 6], dim=2), "has 2 dimensions"),
        (np.s_[:, :, :], None, "3 indices"),
        (np.s_[[0], [1]], None, "one list"),
        (np.s_[::0], None, "step 0"),
        (np.s_[None, :], None, "not None"),
        (np.s_[[True, False]], None, "mask"),
        (np.s_[[0.5]], None, "integer"),
        (np.s_[np.eye(2, dtype=int)], None, "integer"),
        ("rows", None, "integer"),
    ]
    for select, destination, cause in mistakes:
        with pytest.raises(towline.InvalidArgument, match=cause):
            reader.get(source.address, "key", select=select, out=destination)
    assert not out.any()
    assert same(reader.get(source.address, "key"), sent)


def test_wrong_pages_are_not_sent(source, reader):
    beyond = {"layer": towline.pages(filled((4, 4)), [4])}
    for send in (source.put, lambda key, data: source.push(reader.address, key, data)):
        with pytest.raises(towline.InvalidArgument, match='at "layer": index 4 is out of range'):
            send("key", beyond)
    assert source.stats()["pool_bytes_used"] == 0
