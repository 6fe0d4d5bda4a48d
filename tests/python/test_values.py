"""Whatever NumPy, torch, JAX or Python does with a received value gives the sent value, or an error."""

import array
import ctypes
import hashlib
import importlib
import io
import math
import threading
import types
import warnings
import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import towline
from strategies import examples
from support import MIB, PATIENCE, pattern, same

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def jnp():
    import jax.numpy

    return jax.numpy


def in_torch(values):
    bits = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8).copy())
    dtype = getattr(torch, values.dtype.name)
    return bits.view(dtype).reshape(values.shape) if values.size else torch.empty(values.shape, dtype=dtype)


def in_numpy(tensor):
    bits = tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return np.frombuffer(bits.tobytes(), str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


@st.composite
def sent_values(draw):
    """A value of NumPy or torch, and its twin in the other library."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.just(()) | arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    numbers = st.sampled_from([0, 1, 48, 55, 120]) | st.floats(0, 100, width=16)
    values = draw(arrays.arrays("f4", shape, elements=numbers)).astype(dtype)
    kind = draw(st.sampled_from(["array", "transposed", "scalar", "torch"]))
    values = values.T if kind == "transposed" else values
    if kind == "torch":
        return in_torch(values), values
    return values[()] if kind == "scalar" else values, in_torch(values)


def conversions(jnp):
    found = {
        "== 0": lambda value: value == 0,
        "!= 1": lambda value: value != 1,
        "55 ==": lambda value: 55 == value,  # noqa: SIM300
        "< 1": lambda value: value < 1,
        "+ 1": lambda value: value + 1,
        "in a list": lambda value: value in [0, 1, 55],
        "in a set": lambda value: value in {0, 1, 55},
        "as an index": lambda value: list(range(200))[value],
        "iteration": lambda value: [float(part) for part in value],
        "memoryview": lambda value: memoryview(value).tolist(),
        "array.array": lambda value: array.array("d", value).tolist(),
        "np.asarray as float32": lambda value: np.asarray(value, np.float32),
        "np.array of two": lambda value: np.array([value, value]),
        "np.stack": lambda value: np.stack([value, value]),
        "ndarray +": lambda value: np.ones((), "f4") + value,
        "torch.asarray as float32": lambda value: torch.asarray(value, dtype=torch.float32),
        "torch.tensor of two": lambda value: torch.tensor([value, value], dtype=torch.float32),
        "torch ==": lambda value: torch.ones(()) == value,
    }
    functions = [bool, int, float, complex, len, math.isnan, np.asarray, np.array, np.from_dlpack, np.sum]
    functions += [torch.asarray, torch.as_tensor, torch.tensor, torch.from_dlpack]
    functions += [jnp.asarray, jnp.array, jnp.from_dlpack]
    return found | {f"{function.__module__}.{function.__name__}": function for function in functions}


def outcome(conversion, value):
    """In a form that compares exactly, or None for an error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = conversion(value)
    except Exception:
        return None
    result = in_numpy(result) if isinstance(result, torch.Tensor) else np.asarray(result)
    return result.dtype.name, result.shape, result.tobytes()


@settings(examples, max_examples=250)
@given(sent_values(), st.sampled_from([None, "content"]))
def test_each_conversion_gives_the_sent_value_or_an_error(move, reader, jnp, twins, content):
    sent, twin = twins
    reader.clear_cache()
    received = move({"value": sent}, content=content)["value"]
    as_array = twin if isinstance(sent, torch.Tensor) else np.asarray(sent)
    for name, conversion in conversions(jnp).items():
        if (seen := outcome(conversion, received)) is not None:
            # A tensor is of neither library, so it may act as the same values do in either.
            rights = {outcome(conversion, original) for original in (sent, twin, as_array)} - {None}
            if not rights and conversion is bool and content:  # As `if node.lookup(...)` needs.
                rights = {outcome(bool, True)}
            assert seen in (rights or {outcome(np.asarray, as_array)}), name

    expected = outcome(np.asarray, as_array)
    assert outcome(lambda tensor: tensor.numpy(), received) == expected
    assert outcome(lambda tensor: tensor.torch(), received) == expected
    assert bytes(received) == memoryview(received).tobytes() == expected[2]
    assert np.all(received == as_array)
    assert not np.any(received != as_array)


def test_scalars_act_as_numbers(move):
    got = move(
        [np.False_, np.int64(3), np.uint8(55), np.float32(1.5), torch.tensor(2.5).bfloat16(), np.cdouble(1j)]
    )
    assert (bool(got[0]), got[1] == 3, int(got[2]), float(got[3]), float(got[4]), complex(got[5])) == (
        (False, True, 55, 1.5, 2.5, 1j)
    )


def test_a_tensor_of_bytes_is_those_bytes(move):
    received = move(b"0")
    assert received == b"0"
    assert received != b"1"
    assert received not in (None, "0")
    for conversion in bool, int, hash:
        with pytest.raises(TypeError):
            conversion(received)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, ml_dtypes.bfloat16])
def test_consumers_of_raw_bytes_get_them(move, dtype):
    raw = pattern(64)
    received, file = move(raw.view(dtype)), io.BytesIO()
    file.write(received)
    assert (
        file.getvalue() == bytearray(received) == np.frombuffer(received, np.uint8).tobytes() == raw.tobytes()
    )
    assert hashlib.sha256(received).digest() == hashlib.sha256(raw).digest()
    assert zlib.crc32(memoryview(received)) == zlib.crc32(raw)
    io.BytesIO(bytes(64)).readinto(memoryview(received).cast("B"))
    assert bytes(received) == bytes(64)


def test_numpy_names_the_cure_for_a_dtype_that_buffers_lack(move):
    with pytest.raises(ValueError, match=r"use-Tensor\.numpy\(\)"):
        np.asarray(move(np.ones(2, ml_dtypes.bfloat16)))


class Metres(np.ndarray):
    def __array_finalize__(self, other):
        self.unit = "m"


class Either(ctypes.Union):
    _fields_ = (("whole", ctypes.c_int32), ("real", ctypes.c_float))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (lambda: np.ma.array([1, -999], mask=[0, 1]), r"MaskedArray would lose its mask.*\.filled\(\)"),
        (lambda: np.ma.masked, "would lose its mask"),
        (lambda: np.matrix([[1, 2]]), r"matrix means more.*numpy\.asarray"),
        (lambda: np.ones(2).view(Metres), "Metres means more"),
        (lambda: importlib.import_module("scipy.sparse").dok_array(np.ones(2)), "lose its shape.*toarray"),
        (lambda: np.timedelta64(3, "ns"), "timedelta64 cannot be moved"),
        (lambda: np.ones(2, ml_dtypes.int4), "ndarray cannot be moved"),
        (lambda: torch.empty(2, dtype=torch.uint4), "Tensor cannot be moved.*uint4"),
        (lambda: (Either * 2)(), "Either_Array_2 has elements of 4 bytes"),
        (lambda: (ctypes.c_int32.__ctype_be__ * 2)(1, 2), "no little-endian number"),
        (lambda: ctypes.pointer(ctypes.c_int(1)), "no little-endian number"),
    ],
)
def test_what_means_more_than_its_buffer_is_refused(source, make, refusal):
    with pytest.raises(towline.InvalidArgument, match=f'at "x": an object of type .*{refusal}'):
        source.put("key", {"x": make()})


def test_other_views_keep_their_values(move, tmp_path):
    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=3)
    mapped[:] = 1, 2, 3
    swapped = np.arange(12, dtype=">i4")
    windows = np.lib.stride_tricks.sliding_window_view(swapped[::-1], 5)
    for sent in (
        mapped[1:],
        windows,
        np.broadcast_to(swapped[::3], (9, 4)),
        swapped.astype(">c16"),
        swapped[2, ...],
    ):
        assert move([sent, b"other"])[0].numpy().tolist() == sent.tolist()
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj().expand(5, 2)
    assert torch.equal(move(conjugate).torch(), conjugate)
    assert move((ctypes.c_double * 2)(1.5, 2)).numpy().tolist() == [1.5, 2]


class TestContent:
    def test_each_take_has_the_values_of_its_own_push(self, source, reader):
        embedding = pattern(MIB)
        requests = [
            {"id": b"r" * size, "offset": np.int64(size), "flags": [np.bool_(size % 2), np.float32(size / 2)]}
            for size in (9, 10, 2 * MIB)
        ]
        results = [
            source.push(reader.address, str(key), {"embedding": embedding, **own}, content="image").result()
            for key, own in enumerate(requests)
        ]
        assert [result[reader.address] for result in results] == ["copied", "shared", "shared"]
        taken = reader.take("0")
        assert same(taken.pop("embedding"), embedding)
        assert taken == requests[0]
        out = {"embedding": np.zeros_like(embedding)}
        for key in 1, 2:
            reader.take(str(key), out=out)
            assert {name: out[name] for name in requests[key]} == requests[key]

    def test_bytes_past_the_limit_are_refused_with_the_cure(self, source, reader):
        large = bytes(17 * MIB)
        with pytest.raises(towline.InvalidArgument, match=r'at "id": an object of type bytes.*memoryview'):
            source.push(reader.address, "key", {"id": large}, content="image")
        source.push(reader.address, "key", {"id": memoryview(large)}, content="image", copy=False).result()
        assert reader.take("key")["id"] == large


class TestOut:
    def test_a_dict_keeps_its_other_entries(self, move):
        own = {"note": "mine", "optimizer": object(), "raw": b"x", "count": np.int64(1), "seen": {1}}
        out = {"w": np.zeros(2), "zero": (0.0,), "inner": {"mine": 1}, **own}
        assert move({"w": np.ones(2), "zero": (-0.0,), "inner": {"step": 2}}, out=out) is out
        assert all(out[name] is value for name, value in own.items())
        assert (out["w"].tolist(), repr(out["zero"]), out["inner"]) == (
            [1, 1],
            "(-0.0,)",
            {"mine": 1, "step": 2},
        )

    def test_so_does_a_mapping_that_cannot_change(self, move):
        assert move({"step": 2}, out=types.MappingProxyType({"mine": 1})) == {"mine": 1, "step": 2}

    @staticmethod
    def forward(weight):
        return (weight * torch.ones_like(weight, requires_grad=True)).sum()

    @staticmethod
    def assert_stale(loss):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_autograd_sees_a_get_and_a_take(self, source, reader, move):
        weight = torch.nn.Parameter(torch.ones(3, 2))
        loss = self.forward(weight)
        move({"w": torch.zeros(1, 2)}, out={"w": towline.pages(weight, [1])})
        self.assert_stale(loss)
        loss = self.forward(weight)
        source.push(reader.address, "key", torch.zeros(3, 2))
        reader.take("key", out=weight.detach())
        self.assert_stale(loss)

    def test_autograd_sees_a_call_that_may_have_written(self, source, reader):
        weight = torch.nn.Parameter(torch.ones(3))
        loss = self.forward(weight)
        with pytest.raises(towline.NotFound):
            reader.get(source.address, "absent", out=weight, timeout=0)
        loss.backward(retain_graph=True)
        with pytest.raises(towline.Timeout):
            reader.get(source.address, "absent", out=weight, timeout=0.01)
        self.assert_stale(loss)

    @pytest.mark.parametrize("ending", ["result", "cancel", "on_done"])
    def test_autograd_sees_both_ends_of_an_async_call(self, source, reader, ending):

        weight = torch.nn.Parameter(torch.ones(3))
        before = self.forward(weight)
        op = reader.get_async(source.address, "key", out=weight)
        self.assert_stale(before)
        during, ended = self.forward(weight), threading.Event()
        if ending == "cancel":
            op.cancel()
        else:
            source.put("key", torch.zeros(3))
        if ending == "on_done":
            op.on_done(ended.set)
            assert ended.wait(PATIENCE)
        if ending == "result":
            op.result()
        self.assert_stale(during)
        after = self.forward(weight)
        assert op.done()
        after.backward()

    def test_an_inference_tensor_is_filled(self, move):
        with torch.inference_mode():
            out = torch.zeros(3)
        assert move(torch.ones(3), out=out).tolist() == [1, 1, 1]


class TestDLPack:
    def test_a_jax_array_is_sent_and_never_written(self, move, jnp):
        immutable = jnp.arange(4, dtype=jnp.bfloat16)
        assert move(immutable).numpy().tolist() == [0, 1, 2, 3]
        with pytest.raises(towline.InvalidArgument, match="read-only"):
            move(np.ones(4, ml_dtypes.bfloat16), out=immutable)
        assert immutable.tolist() == [0, 1, 2, 3]

    def test_out_is_never_a_copy(self, move):
        values = np.zeros(3)

        class CopiesUnlessForbidden:
            def __dlpack__(self, max_version=None, copy=None):
                return values.__dlpack__(max_version=max_version, copy=copy is not False)

        class AlwaysCopies:
            def __dlpack__(self, max_version=None):
                return values.__dlpack__(max_version=max_version, copy=True)

        move(np.ones(3), out=CopiesUnlessForbidden())
        assert values.tolist() == [1, 1, 1]
        with pytest.raises(towline.InvalidArgument, match="AlwaysCopies shares only a copy"):
            move(np.ones(3), out=AlwaysCopies())

    def test_exports_carry_their_flags(self, reader):
        def flags(tensor, **options):
            capsule = tensor.__dlpack__(max_version=(1, 0), **options)
            pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            start = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
            return ctypes.c_uint64.from_address(start + 24).value

        read_only, is_copied = 1, 2
        own, cached = reader.empty(4, "uint8"), reader.keep("content", pattern(4))
        assert (flags(own), flags(own, copy=True)) == (0, is_copied)
        assert (flags(cached, copy=False), flags(cached, copy=True)) == (read_only, is_copied)


@pytest.mark.parametrize("scalar", [np.int64(3), np.False_, np.float32(0.1), np.uint8(55)])
def test_a_scalar_reads_as_its_number_in_text(source, reader, scalar):
    source.put("key", {"id": scalar})
    got = reader.get(source.address, "key")["id"]
    assert (str(got), f"request-{got}", f"{got:.2f}") == (str(scalar), f"request-{scalar}", f"{scalar:.2f}")


def test_out_keeps_any_key_and_parts_a_list_that_it_has_twice(source, reader):
    source.put("key", {"x": np.ones(1), "a": [1, 2], "b": [3, 4]})
    out = {"x": np.zeros(1), (0, 1): "mine"} | dict.fromkeys("ab", [0])  # noqa: RUF024
    reader.get(source.address, "key", out=out)
    assert (out["a"], out["b"], out[0, 1], out["x"][0]) == ([1, 2], [3, 4], "mine", 1)
