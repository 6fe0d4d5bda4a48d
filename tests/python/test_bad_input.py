"""Each mistake gives a typed error that names its cause, and loses nothing."""

import math

import numpy as np
import pytest
import torch

import towline
from support import MIB, pattern, same

SENT = pattern(MIB).view(np.int16).reshape(512, 1024)


def circular():
    data = []
    data.append(data)
    return data


@pytest.mark.usefixtures("path")
def test_a_wrong_out_is_untouched_and_the_item_stays(source, reader):
    op = source.put("key", SENT)
    storage = np.zeros(2 * MIB, np.uint8)
    right = storage[:MIB].view(np.int16).reshape(512, 1024)
    mistakes = [
        (right.reshape(1024, 512), r"the item has int16\[512, 1024\] but out has int16\[1024, 512\]"),
        (right.view(np.uint16), "out has uint16"),
        (right[:100], r"out has int16\[100, 1024\]"),
        (storage, r"out has uint8\[2097152\]"),
        ({"name": right}, "out has no tensor"),
        (np.broadcast_to(right, right.shape), "read-only"),
        (torch.from_numpy(right[0]).expand(512, 1024), "share memory"),
        (right.view(">i2"), "big-endian"),
        (bytes(MIB), "read-only"),
        (object(), "type object"),
        (np.int16(0), "scalar is read-only"),
        ([right, right[1:]], "share memory"),
    ]
    for out, cause in mistakes:
        with pytest.raises(towline.InvalidArgument, match=cause):
            reader.get(source.address, "key", out=out)
    assert not storage.any()
    assert not op.done()
    assert same(reader.get(source.address, "key", out=right), SENT)


def test_an_out_with_a_tensor_too_many(source, reader):
    source.put("key", {"a": SENT})
    with pytest.raises(towline.InvalidArgument, match='at "b" out has a tensor but the item has none'):
        reader.get(source.address, "key", out={"a": SENT.copy(), "b": SENT.copy()})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"key": ""}, "key is empty"),
        ({"key": 7}, "key must be a str"),
        ({"key": "k" * 5000}, "limit is 4096"),
        ({"key": "\ud800"}, "not valid Unicode"),
        ({"readers": 0}, "readers must be 1 or more"),
        ({"readers": 1.5}, "readers must be an integer"),
        ({"readers": 2**70}, "too large"),
        ({"ttl": -1}, "ttl must be zero or more"),
        ({"ttl": math.nan}, "ttl must be zero or more"),
        ({"timeout": None}, "timeout must be a number"),
        ({"group": 3}, "group must be a str"),
        ({"data": {"a": [{1, 2}]}}, r'at "a/\[0\]": an object of type set'),
        ({"data": {(1, 2): 3}}, "key of type tuple"),
        ({"data": [2**64]}, "cannot be sent"),
        ({"data": ["x" * 17 * MIB]}, "send large values as tensors"),
        ({"data": [b""] * 65537}, "limit is 65536"),
        ({"data": circular()}, "contains itself"),
        ({"data": np.array(["text"])}, "str128"),
        ({"data": np.array([None])}, "object"),
        ({"data": np.zeros(2, "i4,f4")}, "void64"),
        ({"data": np.zeros(2, "datetime64[s]")}, "datetime64"),
        ({"data": torch.eye(2).to_sparse()}, "does not share its memory"),
    ],
)
def test_a_wrong_put_leaves_the_earlier_offer(source, reader, arguments, cause):
    source.put("key", SENT)
    with pytest.raises(towline.InvalidArgument, match=cause):
        source.put(**{"key": "key", "data": SENT, **arguments})
    assert source.stats()["pool_bytes_used"] == MIB
    assert same(reader.get(source.address, "key"), SENT)


def test_a_tensor_on_another_device_is_never_read_as_host_memory(source):
    with pytest.raises(towline.Unavailable, match="on meta"):
        source.put("key", torch.empty(3, device="meta"))


@pytest.mark.parametrize(
    "address", ["", "localhost", "localhost:port", "localhost:70000", "a b:1", None, 7000]
)
def test_a_wrong_address(reader, address):
    with pytest.raises(towline.InvalidArgument, match="address"):
        reader.get(address, "key")


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((2, -1), "uint8", "negative"),
        ((2**40, 2**40), "uint8", "too large"),
        ((1,) * 65, "uint8", "limit is 64"),
        ((1.5,), "uint8", "must be an integer"),
        (4, "float17", '"float17" is not'),
        (4, None, '"None" is not'),
    ],
)
def test_a_wrong_empty(source, shape, dtype, cause):
    with pytest.raises(towline.InvalidArgument, match=cause):
        source.empty(shape, dtype)


def test_dtype_names_in_their_usual_forms(source):
    for dtype in (" BF16 ", "torch.bfloat16", torch.bfloat16):
        assert source.empty([2], dtype).dtype == "bfloat16"
    assert source.empty(np.int64(2), np.dtype("f2")).dtype == "float16"


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"pool": "lots"}, towline.InvalidArgument, 'pool: "lots" is not a size'),
        ({"pool": -1}, towline.InvalidArgument, "not a size"),
        ({"pool": "500TiB"}, towline.Unavailable, "may use only"),
        ({"transport": "udp"}, towline.InvalidArgument, "auto, shm, tcp or rdma"),
        ({"transport": "rdma", "device_name": "absent"}, towline.Unavailable, "transport is rdma, but"),
        ({"gid_index": 256}, towline.InvalidArgument, "gid_index must be from"),
        ({"device": "cuda:999"}, towline.Unavailable, "device: "),
        ({"device": "abacus"}, towline.InvalidArgument, "device"),
        ({"peer_timeout": 0}, towline.InvalidArgument, "peer_timeout must be from"),
        ({"receive_share": 2}, towline.InvalidArgument, "receive_share must be from"),
        ({"streams": 99}, towline.InvalidArgument, "streams must be from"),
        ({"attach_limit": "lots"}, towline.InvalidArgument, 'attach_limit: "lots" is not a size'),
        ({"attach_limit": -1}, towline.InvalidArgument, "not a size"),
        ({"isolate": "maybe"}, towline.InvalidArgument, "true or false"),
        ({"token": b"bytes"}, towline.InvalidArgument, "token must be a str"),
        ({"listen": "127.0.0.1:http"}, towline.InvalidArgument, "listen: .* is not an address"),
        ({"advertise": "a b"}, towline.InvalidArgument, "advertise: .* is not an address"),
        ({"socket_dir": "/no/such/folder"}, towline.Unavailable, "socket_dir.*No such file"),
    ],
)
def test_a_wrong_setting(make_node, options, error, cause):
    with pytest.raises(error, match=cause):
        make_node(**options)


def test_a_port_in_use(source, make_node):
    with pytest.raises(
        towline.Unavailable, match=f"cannot listen on {source.address}: Address already in use"
    ):
        make_node(listen=source.address)


def test_variables_set_what_arguments_do_not(monkeypatch):
    monkeypatch.setenv("TOWLINE_POOL", " 2 mib ")
    monkeypatch.setenv("TOWLINE_TRANSPORT", "pigeon")
    with pytest.raises(towline.InvalidArgument, match='TOWLINE_TRANSPORT: "pigeon"'):
        towline.Node()
    with towline.Node(transport="TCP") as node:
        assert node.stats()["pool_bytes"] == 2 * MIB


@pytest.mark.parametrize(
    ("text", "value"), [("0x6a", "106"), (" 7", "7"), ("-1", "0"), ("256", "0"), ("x", "0")]
)
def test_nccls_variables_count_where_they_are_in_range(monkeypatch, text, value):
    monkeypatch.setenv("NCCL_IB_TC", text)
    assert {name: found for name, _, found, _ in towline._core.settings(True)}["traffic_class"] == value


def test_gpu_nics_may_be_a_dict():
    towline.Node(pool=0, gpu_nics={0: "mlx5_0", "3B:00.0": ["mlx5_1", "mlx5_2:1"]}).close()
    with pytest.raises(towline.InvalidArgument, match="gpu_nics"):
        towline.Node(pool=0, gpu_nics={0: None})


def test_cancel_needs_to_be_told_what(source):
    with pytest.raises(towline.InvalidArgument, match="a key, a group"):
        source.cancel()


def test_keys_are_any_text_and_stay_text_in_errors(source, reader):
    key = "ключ \0\n\x1b[2J" + "é" * 100
    source.put(key, b"found")
    assert bytes(reader.get(source.address, key)) == b"found"
    with pytest.raises(towline.NotFound) as caught:
        reader.get(source.address, key, timeout=0)
    assert "ключ" in str(caught.value)
    assert str(caught.value).isprintable()
