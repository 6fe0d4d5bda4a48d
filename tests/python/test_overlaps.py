"""A destination shares no byte with itself, another or a source, except for weights tied at both ends."""

import numpy as np
import pytest

import towline
from support import MIB, pattern, same

WEIGHT = pattern(MIB).reshape(512, -1)


def refused(words):
    return pytest.raises(towline.InvalidArgument, match=words)


def matrix():
    return np.zeros((64, 12), np.uint8)


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[:33], m[32:]),
        lambda m: (m[:, :7], m[:, 6:]),
        lambda m: (m[:, :4], m[63, 2:]),
        lambda m: (m[::2], m[1::3]),
        lambda m: (m[:, 5], m[40]),
        lambda m: (m[:12], m[:12].T),
        lambda m: (m, m[::-1]),
        lambda m: (m, m.view(np.int8)),
        lambda m: (towline.pages(m, [9, 3]), towline.pages(m, [3, 9])),
        lambda m: (towline.pages(m, [9, 3]), towline.pages(m, [11, 2], dim=1)),
    ],
)
def test_tensors_of_one_out_that_share_a_byte_are_refused(source, reader, views):
    first, second = views(matrix())
    out = {"empty": np.zeros(0), "a": first, "apart": matrix(), "b": [second]}
    with refused(r'at "a" and "b/\[0\]" share memory'):
        reader.get_async(source.address, "key", out=out)
    with refused(r'at "a" and "b/\[0\]" share memory'):
        reader.take_async("key", out=out)


def test_views_that_interleave_are_filled_at_once(source, reader):
    out, sent = matrix(), pattern(64 * 12).reshape(64, 12)
    parts = [np.s_[::2, :4], np.s_[1::2, :4], np.s_[:, 4:8], np.s_[:, 8::2], np.s_[::-1, 9::2]]
    ops = [reader.get_async(source.address, "key", out=out[part], select=part) for part in parts]
    source.put("key", sent, readers=len(parts))
    for op in ops:
        op.result()
    assert same(out, sent)
    out[:] = 0
    source.put("all", [sent[part] for part in parts])
    reader.get(source.address, "all", out=[out[part] for part in parts])
    assert same(out, sent)


@pytest.mark.parametrize("same_node", [True, False])
def test_an_out_that_is_on_offer_is_refused(source, reader, same_node):
    memory, node = pattern(MIB), source if same_node else reader
    offer = source.put("key", {"sent": memory[: MIB // 2]}, copy=False)
    for call in (node.get_async, lambda _, key, out: node.take_async(key, out=out)):
        with refused('out at "got" shares memory with the source at "sent" of put "key"'):
            call(source.address, "key", out={"got": memory[1:][: MIB // 2]})
    assert same(memory, pattern(MIB))
    node.get(source.address, "key", out={"sent": memory[MIB // 2 :]})
    offer.result()
    source.put("key", memory[: MIB // 2])
    node.get(source.address, "key", out=memory[1:][: MIB // 2])
    assert same(memory[1:][: MIB // 2], pattern(MIB // 2))


@pytest.mark.parametrize("in_pool", [True, False])
def test_memory_that_a_call_will_write_is_neither_written_nor_lent_by_another(source, reader, in_pool):
    out = reader.empty(100, "uint8").numpy() if in_pool else np.zeros(100, np.uint8)
    first = reader.take_async("first", out=out)
    calls = [
        lambda: source.get_async(reader.address, "second", out=out[99:]),
        lambda: reader.take_async("second", out=out),
        lambda: source.put("second", out, copy=False),
        lambda: source.push(reader.address, "second", out[::7], copy=False),
    ]
    for call in calls:
        with refused('shares memory with out at the top level of take "first", which has not ended'):
            call()
    first.cancel()
    for call in calls:
        call().cancel()


def test_requests_share_a_cache_by_its_pages(source, reader):
    storage = np.zeros((3000, 4, 16), np.uint8)
    layers = [storage[:, layer] for layer in range(4)]

    def get(pages, tensors=layers):
        return reader.get_async(source.address, "key", out=towline.pages(tensors, pages))

    gets = [get([page, page + 1000]) for page in range(1000)]
    offers = [reader.put(str(page), towline.pages(layers, [2000, page]), copy=False) for page in (2001, 2002)]
    for pages, tensors in [
        ([1500], layers),
        ([2500, 999], layers[2:]),
        ([2000], layers),
        ([1], storage[1499:]),
    ]:
        with refused("shares memory with"):
            get(pages, tensors)
    gets[500].cancel()
    offers[0].cancel()
    assert get([1500, 500, 2001, 2999]).cancel()


def tied(weight):
    return {"embed": weight, "norm": np.ones(4, np.uint8), "head": weight[:]}


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("how", ["get", "select", "early take", "late take"])
def test_weights_may_be_tied_at_both_ends(source, reader, copy, how):
    expected = WEIGHT[:4] if how == "select" else WEIGHT
    out = dict(reversed(tied(np.zeros_like(expected)).items()))
    early = reader.take_async("key", out=out) if how == "early take" else None
    if "take" in how:
        source.push(reader.address, "key", tied(WEIGHT), copy=copy).result()
        (early or reader.take_async("key", out=out)).result()
    else:
        source.put("key", tied(WEIGHT), copy=copy)
        reader.get(source.address, "key", out=out, select=np.s_[:4] if how == "select" else None)
    assert same(out["head"], expected)


def test_a_state_dict_loads_with_its_tied_weights(source, reader, torch):
    def model():
        made = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
        made[1].weight = made[0].weight
        return made

    trained, served = model(), model()
    source.put("weights", trained.state_dict(), copy=False)
    reader.get(source.address, "weights", out=served.state_dict())
    assert torch.equal(served(torch.arange(50)), trained(torch.arange(50)))


def test_layers_may_share_their_pages_at_both_ends(source, reader):
    out = np.zeros_like(WEIGHT)
    source.put("key", [towline.pages(WEIGHT, [7, 2]) for _ in range(2)], copy=False)
    reader.get(source.address, "key", out=towline.pages([out, out], [0, 1]))
    assert same(out[:2], WEIGHT[[7, 2]])


def test_a_store_remembers_what_was_tied(reader, make_node):
    store, out = make_node(store=True), tied(np.zeros_like(WEIGHT))
    store.keep("weights", tied(WEIGHT))
    assert same(reader.get(store.address, "weights", out=out)["head"], WEIGHT)


@pytest.mark.parametrize("how", ["get", "early take", "late take"])
def test_an_out_that_is_tied_where_the_source_is_not_is_refused(source, reader, how):
    sent, out = tied(WEIGHT) | {"head": WEIGHT[::-1], "other": WEIGHT}, tied(np.zeros_like(WEIGHT))
    out["other"] = np.zeros_like(WEIGHT)
    early = reader.take_async("key", out=out) if how == "early take" else None
    source.put("key", sent) if how == "get" else source.push(reader.address, "key", sent).result()
    start = (lambda **out: reader.get_async(source.address, "key", **out)) if how == "get" else None
    start = start or (lambda **out: reader.take_async("key", **out))
    with refused('at "embed" and "head" share memory, but the item\'s are not tied'):
        (early or start(out=out)).result()
    assert not out["head"].any()
    assert same(start().result()["head"], WEIGHT[::-1])


@pytest.mark.parametrize("copy", [True, False])
def test_a_tied_source_fills_both_tensors_of_another_destination(source, reader, copy):
    source.put("key", tied(WEIGHT), copy=copy, readers=2)
    for out in (None, tied(np.zeros_like(WEIGHT)) | {"head": np.zeros_like(WEIGHT)}):
        item = reader.get(source.address, "key", out=out)
        assert same(item["embed"], WEIGHT)
        assert same(item["head"], WEIGHT)
