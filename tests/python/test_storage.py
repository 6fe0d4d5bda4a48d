"""No argument kills the process, whatever its storage."""

import contextlib
import ctypes
import mmap
import os
import re
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import towline
from support import MIB, memfd, pattern, same

COUNT = 1 << 18


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise NotImplementedError


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.zeros(COUNT, dtype=torch.int64)[8:]


def resized(size):
    tensor = torch.zeros(COUNT, dtype=torch.int64)[8:]
    tensor.untyped_storage().resize_(size)
    return tensor


def over_lost_pages(view_of):
    # A later mapping could fill the gap that closing leaves, so the pages only lose their rights.
    mapping = mmap.mmap(-1, 8 * COUNT)
    view = view_of(mapping)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(8 * COUNT), 0) == 0
    return view


def closed_under_numpy():
    with mmap.mmap(-1, 8 * COUNT) as mapping:
        return np.ndarray(COUNT, np.int64, mapping)[8:]


def closed():
    with mmap.mmap(-1, 4096) as mapping:
        return mapping


def truncated():
    with open(memfd("truncated"), "wb") as file:
        file.truncate(8 * COUNT)
        array = np.ndarray(COUNT, np.int64, mmap.mmap(file.fileno(), 0))
        os.ftruncate(file.fileno(), 4096)
        return array


UNUSABLE = {
    "wrapper": (
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (8,), strides=(1,), storage_offset=64),
        "plain tensors",
    ),
    "fake": (fake, "plain tensors"),
    "meta": (lambda: torch.empty(8, device="meta")[4:], "to_empty"),
    "functional": (
        lambda: torch._to_functional_tensor(torch.zeros(16, dtype=torch.int64)[8:]),
        "storage|plain",
    ),
    "zeros": (lambda: torch._efficientzerotensor(8, dtype=torch.int64), "storage|plain"),
    "sparse": (lambda: torch.ones(8).to_sparse(), "to_dense"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
    "mkldnn": (lambda: torch.ones(8).to_mkldnn(), "to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(8), 0.1, 0, torch.qint8), "dequantize"),
    "lazy": (torch.nn.UninitializedParameter, "dense"),
    "freed storage": (lambda: resized(0), "has 0 bytes; restore the storage"),
    "short storage": (lambda: resized(8 * COUNT - 1), "restore the storage"),
    "null": (lambda: (ctypes.c_int64 * 8).from_address(0), "no memory"),
    "wild": (lambda: np.ctypeslib.as_array((ctypes.c_int64 * 8).from_address(4096)), "closed|format"),
    "closed mmap": (closed, "pass one that is open"),
    "closed under NumPy": (closed_under_numpy, "keep that open"),
    "gone under torch": (lambda: over_lost_pages(lambda m: torch.frombuffer(m, dtype=torch.int64)), "closed"),
    "truncated file": (truncated, "cut short"),
}


def uses(node, value):
    yield lambda: node.put("key", {"x": value})
    yield lambda: node.put("key", {"x": towline.pages(value, [0])}, copy=False)
    yield lambda: node.push(node.address, "key", {"x": value})
    yield lambda: node.keep("id", {"x": value})
    yield lambda: node.get(node.address, "key", out={"x": value})
    yield lambda: node.take_async("key", out={"x": value})
    yield lambda: node.register({"x": value})


def made(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return UNUSABLE[name][0]()


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_refusal_names_the_path_the_type_and_the_cure(source, name):
    value, messages = made(name), []
    kind, cure = type(value).__name__, UNUSABLE[name][1]
    for use in uses(source, value):
        # Not with pytest.raises, whose report of a failure would print the value.
        try:
            use()
        except (towline.InvalidArgument, towline.Unavailable) as error:
            messages.append(str(error))
    del value
    assert len(messages) == 7
    for message in messages:
        assert re.match(rf'at "x": an object of type \S*{kind} .*({cure})', message), message
    assert source.stats()["pool_bytes_used"] == 0


@pytest.mark.parametrize("name", [name for name in UNUSABLE if name not in ("null", "closed mmap")])
def test_indices_and_numbers_are_refused_too(source, name):
    value = made(name)
    for use in (
        lambda: towline.pages(np.zeros(4), value),
        lambda: towline.pages(np.zeros(4), [value]),
        lambda: source.get(source.address, "key", select=value),
        lambda: source.empty(value, "uint8"),
        lambda: source.put("key", b"", ttl=[value]),
    ):
        with pytest.raises((towline.InvalidArgument, towline.Unavailable)):
            use()


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform_is_refused(source, transform):
    def send(tensor):
        with pytest.raises(towline.InvalidArgument, match="an object of type"):
            source.put("key", tensor[1:])
        return tensor.sum()

    transform(send)(torch.ones(3, 3))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_read_only_pages_are_no_destination(source):
    out = torch.frombuffer(mmap.mmap(-1, MIB, prot=mmap.PROT_READ), dtype=torch.uint8)
    source.put("key", out)
    with pytest.raises(towline.InvalidArgument, match="read-only"):
        source.get(source.address, "key", out=out)


def test_an_operation_holds_the_storage_that_it_was_given(source, reader):
    sent = torch.tensor(pattern(8 * MIB))
    source.put("key", sent, copy=False)
    sent.data = torch.zeros(1, dtype=torch.uint8)
    assert same(reader.get(source.address, "key"), pattern(8 * MIB))


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("later", [{1}, np.array(["text"]), 2**64, towline.pages(np.zeros(2), [2])], ids=type)
def test_nothing_is_converted_before_a_refusal(source, later):
    swapped = np.zeros(4 * MIB, ">u2")
    with little_memory(), pytest.raises(towline.InvalidArgument):
        source.put("key", [swapped, later])


def test_a_broadcast_that_needs_converting_is_not_unfolded(source):
    shape = 2**20, 2**20
    for huge in np.broadcast_to(np.zeros((), ">f4"), shape), torch.tensor(1j).conj().expand(shape):
        with little_memory(), pytest.raises(towline.PoolFull):
            source.put("key", huge)
