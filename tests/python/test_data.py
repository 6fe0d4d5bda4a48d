"""Every kind of data, on every path."""

import array
import collections
import ctypes
import enum
import pathlib
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towline
from strategies import examples
from support import KIB, MIB, pattern, same, wait_until
from towline import _nesting

pytestmark = pytest.mark.usefixtures("path")

TORCH_DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu float4_e2m1fn_x2"""
NUMPY_DTYPES = [*"?bBhHiIlLqQefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("size", [1, 64 * KIB, 64 * KIB + 1, MIB, 9 * MIB + 13])
@pytest.mark.parametrize("copy", [True, False])
def test_bytes_take_the_promised_route(spawn, reader, path, size, copy):
    source = spawn()
    source.offer("key", size, copy=copy, readers=2)
    assert same(reader.get(source.address, "key"), pattern(size))
    guarded = np.zeros(size + 2, np.uint8)
    out = guarded[1:-1]
    assert reader.get(source.address, "key", out=out) is out
    assert same(out, pattern(size))
    assert guarded[0] == guarded[-1] == 0

    route = "inline" if size <= 64 * KIB else path.pool_route if copy else path.caller_route
    stats = reader.stats()
    assert stats["bytes_by_route"] == {route: 2 * size}
    assert stats["bytes_received"][path.transport] == sum(stats["bytes_received"].values()) == 2 * size


def test_torch_dtypes(move, torch):
    bits = torch.from_numpy(pattern(96 * KIB)).reshape(6, -1)
    for name in TORCH_DTYPES.split():
        sent = (bits & 1 if name == "bool" else bits).view(getattr(torch, name))
        received = move(sent)
        assert (received.dtype, received.shape, received.nbytes, received.device) == (
            name,
            sent.shape,
            sent.nbytes,
            "cpu",
        )
        for landed in (torch.from_dlpack(received), move(sent, copy=False, out=torch.empty_like(sent))):
            assert landed.dtype == sent.dtype
            assert torch.equal(landed.view(torch.uint8), sent.view(torch.uint8))


def test_numpy_dtypes(move):
    for dtype in NUMPY_DTYPES:
        sent = (np.arange(24) % 5).astype(dtype).reshape(4, 6).T
        assert same(move(sent), sent)
        assert same(move(sent, copy=False, out=np.zeros((6, 4), dtype)), sent)


def test_numpy_and_torch_meet(move, torch):
    sent = torch.linspace(-2, 2, 100, dtype=torch.bfloat16)
    assert np.array_equal(move(sent, out=np.zeros(100, ml_dtypes.bfloat16)).astype("f"), sent.float().numpy())


def test_buffers(move):
    assert bytes(move(b"raw bytes")) == b"raw bytes"
    assert bytes(move(b"")) == b""
    assert move(memoryview(b"a-b-c")[::2], out=bytearray(3)) == b"abc"
    assert memoryview(move(array.array("f", [1.5, 2.5]))).tolist() == [1.5, 2.5]


def test_any_dlpack_producer(move):
    class Old:
        def __dlpack__(self):
            return np.arange(6.0).__dlpack__()

    class New:
        def __dlpack__(self, max_version=None):
            return np.arange(6.0)[::-1].__dlpack__(max_version=max_version)

    assert same(move(Old()), np.arange(6.0))
    assert same(move(New()), np.arange(6.0)[::-1])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 20])
def test_shapes_with_few_elements(move, shape, torch):
    sent = np.full(shape, 7, np.int32)
    assert same(move(sent), sent)
    assert same(move(sent, out=np.zeros(shape, np.int32)), sent)
    assert torch.equal(move(torch.from_numpy(sent)).torch(), torch.from_numpy(sent))


def test_more_short_slices_than_a_lane_has_under_way(source, reader):
    rows = pattern(40_000 * 300).reshape(-1, 300)
    source.put("key", rows[:, 3:260], copy=False)
    assert same(reader.get(source.address, "key"), rows[:, 3:260])


def test_views_that_are_more_than_strides(move, torch):
    complex_values = torch.tensor([1 + 2j, 3 - 4j])
    for sent in (
        torch.ones(3, requires_grad=True) * 2,
        complex_values.conj(),
        complex_values.conj().imag,
        torch.arange(3).expand(9000, 3),
    ):
        assert torch.equal(move(sent).torch(), sent)
    assert move(np.arange(5, dtype=">i4")).numpy().tolist() == [0, 1, 2, 3, 4]


@st.composite
def views(draw, shape):
    """A view of `shape` with its axes in any order, stepped and reversed; and its storage."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    storage = np.zeros(
        [shape[axis] * abs(steps[axis]) + draw(st.integers(0, 1)) for axis in order], np.uint16
    )
    stepped = storage.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return stepped[tuple(slice(extent) for extent in shape)], storage


@examples
@given(st.data(), st.sampled_from([(7, 5), (300, 700), (3, 1200, 300), (2100, 2, 260)]), st.booleans())
def test_any_strides_at_both_ends(move, data, shape, copy):
    (sent, _), (out, storage) = data.draw(views(shape)), data.draw(views(shape))
    sent[...] = pattern(sent.nbytes).view(np.uint16).reshape(shape)
    move(sent, copy=copy, out=out)
    assert same(out, sent)
    assert np.count_nonzero(storage) == out.size


plain = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
)
keys = st.text("a/[0]%2F", max_size=3) | st.integers(0, 2) | st.none()


@examples
@given(
    st.recursive(plain, lambda part: st.lists(part) | st.lists(part).map(tuple) | st.dictionaries(keys, part))
)
def test_any_nesting(move, data):
    assert repr(move({"data": data})) == repr({"data": data})


def test_a_kv_cache_travels_as_one_item(move, reader, torch):
    layers = [(torch.randn(2, 64, 129).bfloat16(), torch.randn(2, 64, 129).bfloat16()) for _ in range(40)]
    received = move({"layers": layers, "length": 64, "empty": torch.zeros(0)}, copy=False)
    assert (received["length"], received["empty"].shape) == (64, (0,))
    for pair, sent in zip(received["layers"], layers, strict=True):
        assert isinstance(pair, tuple)
        assert all(
            torch.equal(got.torch(), want) and got.torch().data_ptr() % 256 == 0
            for got, want in zip(pair, sent, strict=True)
        )


def test_subclasses_arrive_as_their_bases(move):
    point, mode = collections.namedtuple("Point", "x y"), enum.IntEnum("Mode", "FAST")
    received = move(collections.OrderedDict(point=point(1, 2), mode=mode.FAST, scale=np.float64(0.5)))
    assert (received["point"], received["mode"], received["scale"].numpy()[()]) == ((1, 2), 1, 0.5)


def test_a_nested_out_is_matched_by_path_and_gains_the_plain_values(move):
    first, second = np.zeros(3, int), np.zeros(3, int)
    pair = (second,)
    out = {"b": [pair], "own": 1, "a": first}
    assert move({"a": np.arange(3), "step": 9, "b": [(np.arange(3) * 2,), "x"]}, out=out) is out
    assert (first.tolist(), second.tolist()) == ([0, 1, 2], [0, 2, 4])
    assert (out["a"] is first, out["b"][0] is pair, out["b"][1], out["step"], out["own"]) == (
        True,
        True,
        "x",
        9,
        1,
    )


def test_pool_to_pool_needs_no_further_room(move, source, reader, path):
    sent, out = source.empty((30, MIB), "uint8"), reader.empty((30, MIB), np.uint8)
    sent.numpy().reshape(-1)[:] = pattern(30 * MIB)
    assert move(sent, copy=False, out=out) is out
    assert same(out, sent.numpy())
    assert reader.stats()["bytes_by_route"] == {path.pool_route: 30 * MIB}


def test_caller_memory_needs_no_pool_and_is_let_go(make_node):
    source, reader = make_node(pool=0), make_node(pool=0)
    sent, out = pattern(3 * MIB), np.zeros(3 * MIB, np.uint8)
    before = sys.getrefcount(sent), sys.getrefcount(out)
    op = source.put("key", sent, copy=False)
    reader.get(source.address, "key", out=out)
    op.result()
    assert same(out, sent)
    wait_until(lambda: (sys.getrefcount(sent), sys.getrefcount(out)) == before)


def test_a_copied_source_may_change_at_once(source, reader):
    for sent in (np.zeros(4 * MIB, np.uint8), source.empty(4 * MIB, "uint8")):
        np.asarray(sent)[:] = pattern(4 * MIB)
        source.put("key", sent)
        np.asarray(sent)[:] = 0
        assert same(reader.get(source.address, "key"), pattern(4 * MIB))


@pytest.mark.slow
@pytest.mark.parametrize("copy", [True, False])
def test_an_item_over_4_gib(make_node, copy):
    rows = 4100
    # Rows that overlap in memory make a huge source whose rows all differ. A copy makes it one long run.
    sent = np.lib.stride_tricks.sliding_window_view(pattern(MIB + 8 * rows), MIB + 8)[::8][:rows]
    assert sent.nbytes > 2**32
    source, reader = make_node(pool="5GiB" if copy else 0), make_node(pool=sent.nbytes)
    source.put("key", sent, copy=copy)
    received = reader.get(source.address, "key", timeout=200).numpy()
    assert all(np.array_equal(received[row], sent[row]) for row in range(rows))


def test_tensors_are_views_for_every_consumer(reader, torch):
    tensor = reader.empty((2, 3), torch.float32)
    np.from_dlpack(tensor)[:] = 1
    torch.from_dlpack(tensor)[0] = 2
    memoryview(tensor)[1, 2] = 3.0
    np.from_dlpack(tensor, copy=True)[:] = 4
    assert tensor.numpy().tolist() == [[2, 2, 2], [1, 1, 3]]
    assert isinstance(tensor, towline.Tensor)
    assert repr(tensor) == "<towline.Tensor float32[2, 3]>"


def test_nested_data_of_version_1_means_what_it_did():
    """Nodes of that version are out there, so the file never changes."""
    stored = (pathlib.Path(__file__).parents[1] / "fixtures/nested-v1.bin").read_bytes()
    tensor = np.arange(3)
    data = {"a/b": [tensor, b"raw"], 7: (None, True, -1, 2.5, "é")}
    flat = _nesting.Flat(data, borrowed=False)
    assert flat.metadata() == stored
    assert [leaf[0] for leaf in flat.leaves] == ["a%2Fb/[0]", "a%2Fb/[1]"]
    assert _nesting.join(stored, {"a%2Fb/[0]": "tensor", "a%2Fb/[1]": b"raw"}, None) == {
        **data,
        "a/b": ["tensor", b"raw"],
    }


def test_a_consumer_that_needs_columns_is_refused(source):
    columns = 0x58  # PyBUF_F_CONTIGUOUS
    with pytest.raises(BufferError, match="row-major"):
        ctypes.pythonapi.PyObject_GetBuffer(
            ctypes.py_object(source.empty((2, 3), "uint8")), ctypes.create_string_buffer(256), columns
        )
