"""The Python package's parsers, each with its properties and with inputs that get far.

fuzz_python.py and tests/python/test_fuzz.py both run them. None opens a connection or looks up a name.
"""

import collections
import contextlib
import dataclasses
import importlib
import io
import json
import math
import os
import pathlib
import sys
import types
import warnings
from unittest import mock

import numpy as np
import torch
from msgspec import MsgspecError, Raw, msgpack

import _towline_replace
import towline
from towline import InvalidArgument, Refused, Unavailable, _adapting, _addresses, _arguments, _nesting, _pages
from towline.cli import files
from towline.compat import _listening
from towline.compat import _mooncake_settings as engine_settings
from towline.integrations import _settings
from towline.integrations.stores import _backend, _mooncake_settings, _redis, _redis_value, _url

# By name: a check of some bytes, and its seeds.
PARSERS = {}


def parser(*seeds):
    def add(check):
        PARSERS[check.__name__] = check, [seed.encode() if isinstance(seed, str) else seed for seed in seeds]
        return check

    return add


def without_its_framework(package, module):
    """Imports a connector's module past its package, which would ask for vLLM or vllm-omni."""
    folder = types.ModuleType(f"towline.integrations.{package}")
    folder.__path__ = [str(pathlib.Path(_settings.__file__).parent / package)]
    with mock.patch.dict(sys.modules, {folder.__name__: folder}):
        return importlib.import_module(f"{folder.__name__}.{module}")


omni_config = without_its_framework("omni", "_config")
vllm_params = without_its_framework("vllm", "_params")

REFUSED = object()


def attempt(work, *arguments, error=InvalidArgument):
    """Any other exception is a fault."""
    try:
        return work(*arguments)
    except error:
        return REFUSED


def text_of(data):
    """As a variable arrives. One byte stands for more digits than `int` takes."""
    return data.replace(b"\0", b"").replace(b"\1", b"9" * 4400, 1).decode(errors="surrogateescape")


SPECIALS = [
    lambda data: np.frombuffer(bytearray(data), np.uint8),
    lambda data: (*data[:1], bytes(data[1:])),
    lambda data: text_of(bytes(data[:1])),
    lambda data: 10 ** (100 * len(data)),
    lambda data: slice(*(byte - 128 or None for byte in data[:3])) if data else ...,
    lambda data: np.float32(len(data)),
]
ARRAY, TUPLE, TEXT, HUGE, SLICE, SCALAR = (msgpack.Ext(code, b"\1" * 50) for code in range(len(SPECIALS)))


def value_of(data):
    """Any value that a caller or a configuration file may give, from MessagePack."""
    try:
        msgpack.decode(data, type=Raw)  # Allocates nothing for lengths that are only claimed.
        value = msgpack.decode(data, ext_hook=lambda code, body: SPECIALS[code % len(SPECIALS)](body[:50]))
    except (MsgspecError, ValueError, TypeError, OverflowError, RecursionError):
        return text_of(data)
    return value


@contextlib.contextmanager
def file_of(data):
    with open(os.memfd_create("fuzz"), "wb") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


@contextlib.contextmanager
def variables(values):
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        _adapting.warn_once.cache_clear()


def outline(value):
    """Equal for equal data, with NaN and arrays too."""
    if isinstance(value, dict):
        return {
            repr(key.item() if isinstance(key, np.generic) else key): outline(part)
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value), [outline(part) for part in value]
    return id(value) if isinstance(value, np.ndarray) else repr(value)


def leaves_of(value, depth=0):
    if not isinstance(value, dict | list | tuple):
        return [value]
    assert depth < 64
    parts = value.values() if isinstance(value, dict) else value
    return [leaf for part in parts for leaf in leaves_of(part, depth + 1)]


def sample_item():
    return {"a": np.zeros(2), "b": [bytearray(2), (1, "x", np.zeros(1))], "c": {7: None, "d/": 1.5}}


def tree_of(data):
    return _nesting.Flat(data, borrowed=False).metadata().removeprefix(b"\xc1tree1")


@towline.register_type
@dataclasses.dataclass
class Record:
    a: object
    b: object


Pair = towline.register_type(collections.namedtuple("Pair", "a b"))


@towline.register_type
class Ordered(collections.OrderedDict):
    pass


def typed_item():
    ordered = Ordered(size=torch.Size([2]), device=torch.device("cpu"))
    return Record(np.zeros(2), Pair(np.zeros(1), [ordered, Record(torch.int8, None)]))


@parser(tree_of(typed_item()), tree_of({"a": np.zeros(2), "b": Pair(np.zeros(1), 1)}))
def typed_metadata(data):
    """A description that names types. A peer's data may not fit them, which leaves the item."""
    described, errors = b"\xc1tree1" + data, (Refused, Unavailable)
    tensors = _nesting.Flat(typed_item(), borrowed=False).tensors
    built = attempt(_nesting.join, described, tensors, None, error=errors)
    outlined = attempt(_nesting.outline, described, tensors, error=Refused)
    assert built is REFUSED or outlined is not REFUSED
    attempt(_nesting.join_part, described, {"a": tensors["a"]}, None, error=errors)
    out = _nesting.Flat(typed_item(), borrowed=True, is_out=True)
    attempt(_nesting.join, described, {}, out, error=errors)


@parser(tree_of(sample_item()), tree_of({"a": b"", "b": [b""]}), tree_of([[[[[()]]]], 2**40, "text" * 9]))
def metadata(data):
    """A peer's description of an item."""
    tensors = _nesting.Flat(sample_item(), borrowed=False).tensors
    built = attempt(_nesting.join, b"\xc1tree1" + data, tensors, None, error=(Refused, Unavailable))
    sizes = [len(leaf) for leaf in leaves_of(built) if isinstance(leaf, bytes)]
    assert sum(sizes) <= len(data) + sum(memoryview(tensor).nbytes for tensor in tensors.values())
    out = _nesting.Flat(sample_item(), borrowed=True)
    filled = attempt(_nesting.join, b"\xc1tree1" + data, {}, out, error=(Refused, Unavailable))
    assert (filled is REFUSED) == (built is REFUSED)
    own = len(leaves_of(sample_item()))  # Its dicts keep their other entries.
    assert 0 <= len(leaves_of(filled)) - len(leaves_of(built)) <= own


@parser(
    msgpack.encode({"a/b": ARRAY, "a": {"b": [ARRAY, TUPLE, b"xy"]}, 3: [None, True, -1.5, "é"], "%[": []}),
    msgpack.encode([TEXT, SCALAR, {None: 1, 2.5: {}}]),
    b"\x81" + msgpack.encode(HUGE) * 2,
    b"\x91" * 64 + b"\0",
)
def nested_data(data):
    value = value_of(data)
    flat = attempt(lambda: _nesting.Flat(value, borrowed=False))
    described = REFUSED if flat is REFUSED else attempt(flat.metadata)
    # The core refuses two tensors of one name.
    if described is not REFUSED and len(flat.tensors) == len(flat.leaves):
        again = _nesting.join(described, flat.tensors, None)
        assert outline(again) == outline(value)


@parser(
    *map(msgpack.encode, ([3, 1, 2], ["::1", 80], "a:1, b:2", [["h", 1], "g:2"], 2.5, HUGE, ARRAY, TEXT)),
    msgpack.encode([SLICE, [0, -1], msgpack.Ext(4, b""), 3, SCALAR]),
)
def arguments(data):
    value = value_of(data)
    for convert in (_arguments.text, _arguments.seconds, _arguments.integer):
        attempt(convert, value, "it")
    for convert in (_arguments.address, _arguments.addresses):
        attempt(convert, value)
    attempt(towline.pages, b"", value)
    shape = attempt(_arguments.shape, value)
    selection = attempt(_pages.selection, tuple(value) if isinstance(value, list) else value)
    numbers = [] if shape is REFUSED else shape
    for _, *bounds, listed in [] if selection is REFUSED else selection:
        numbers += [*bounds, *listed]
    assert all(type(number) is int and -(2**63) <= number < 2**63 for number in numbers)


def read_file(data):
    """Its tensors, each with its bytes."""
    with file_of(data) as path:
        contents = attempt(files.describe, path)
        tensors = [] if contents is REFUSED else contents.tensors
        assert all(tensor.offset > 0 and tensor.offset + tensor.nbytes <= len(data) for tensor in tensors)
        return [(tensor, b"".join(files.chunks(path, tensor))) for tensor in tensors]


def npy_file(header):
    return b"\x93NUMPY\1\0" + len(header[:65535]).to_bytes(2, "little") + header + bytes(range(256))


NPY_HEADERS = (
    b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }  \n",
    b"{'descr': '>c8', 'fortran_order': True, 'shape': (3L, 4L)}",
    b"{'descr': [('a', '|O')], 'fortran_order': False, 'shape': ()}",
)


@parser(*NPY_HEADERS)
def npy_header(data):
    """Where NumPy reads the file too, the two agree."""
    whole = npy_file(data)
    for tensor, content in read_file(whole):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            array = attempt(np.load, io.BytesIO(whole), error=Exception)
        if array is not REFUSED:
            array = array.T if b"True" in data and array.shape[::-1] == tensor.shape else array
            assert (array.dtype.name, array.shape) == (tensor.dtype, tensor.shape)
            assert (array if array.dtype.isnative else array.byteswap()).tobytes("A") == content


SAFETENSORS_HEADER = (
    b'{"__metadata__":{"a":"b"},"w":{"dtype":"BF16","shape":[2,3],"data_offsets":[4,16]},'
    b'"q":{"dtype":"F4","shape":[8],"data_offsets":[0,4]},"e":{"dtype":"I8","shape":[0],"data_offsets":[4,4]}}'
)


def safetensors_file(header):
    return len(header).to_bytes(8, "little") + header + bytes(range(16))


@parser(SAFETENSORS_HEADER, b'{"x":{"dtype":"F64","shape":[2],"data_offsets":[0,16]}}')
def safetensors_header(data):
    contents = [content for _, content in read_file(safetensors_file(data))]
    assert not contents or b"".join(contents) == bytes(range(16))


@parser(
    npy_file(NPY_HEADERS[0])[:100], safetensors_file(SAFETENSORS_HEADER), b"PK\3\4", b"\x93NUMPY\2\0\0\0\0\0"
)
def any_file(data):
    assert all(len(content) == tensor.nbytes for tensor, content in read_file(data))


@parser("redis://u:p%40@[::1]:6379/0?ttl=90m&password=x", "TCP://host:1", "unix:///a/b?db=1", "host:70")
def store_url(data):
    text = text_of(data)
    url = attempt(_url.parse, text)
    if url is not REFUSED:
        assert all(isinstance(secret, str) for secret in url.secrets)
        assert url.scheme in _url._SCHEMES
        attempt(url.allow_only, ["ttl", "db"])
        attempt(url.allow_only_an_address)
        expiry = attempt(_redis._expiry, url.query.get("ttl"))
        assert expiry in (None, REFUSED) or expiry > 0
    try:
        shown = _url.parse(f"redis://user:SECRET{text}SECRET@host:1/0").name
    except InvalidArgument as error:
        shown = str(error)
    assert "SECRET" not in shown


ROWS = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)


@parser(_redis_value.encode("key", ROWS), _redis_value.encode("key", ROWS.reshape(3, 2)))
def redis_value(data):
    tensor = attempt(_redis_value.decode, "key", data, (2, 3), ROWS.dtype, error=_backend.Rejected)
    assert tensor is REFUSED or _redis_value.encode("key", tensor) == data


@parser(
    'mooncake://m:5?protocol=rdma&global_segment_size=1.5gb\n{"tenant_id": "t", "device_name": null}',
    'mooncake://\n{"master_server_address": "etcd://a:1;b:2", "global_segment_size": 4096}',
    "mooncake://m\n\1",
)
def mooncake_store(data):
    """A URL, and on the next line the file of MOONCAKE_CONFIG_PATH."""
    text, _, content = data.partition(b"\n")
    url = attempt(_url.parse, text_of(text))
    with file_of(content.replace(b"\1", b"[" * 4400, 1)) as path, variables({"MOONCAKE_CONFIG_PATH": path}):
        settings = REFUSED if url is REFUSED else attempt(_mooncake_settings.Settings, url)
    assert settings is REFUSED or settings.segment_bytes >= 0


@parser("256MiB", "1_000 kB", ".5g", "2.5s", "12", "mooncake, all")
def quantities(data):
    text = text_of(data)
    size = attempt(_settings.size, text, "it")
    assert size is REFUSED or 0 <= size < 2**62
    seconds = attempt(_settings.seconds, text, "it")
    assert seconds is REFUSED or 0 < seconds < math.inf
    engines = attempt(_towline_replace.parse, text, error=ValueError)
    assert engines is REFUSED or set(engines) <= set(_towline_replace.ENGINES)


@parser("10.0.0.5:7000:npu_0", "tcp://[::1]:80", "fe80::1", "::1:65535", " host ", "h:\1")
def engine_names(data):
    """Mooncake's and MemFabric's names of hosts."""
    parts = attempt(_addresses.split_host, text_of(data))
    if parts is not REFUSED:
        assert 0 <= parts[1] <= 65535
        if _addresses.ip_address(parts[0]) and "%" not in parts[0]:
            assert _addresses.split_host(_arguments.address(parts)) == parts
    with variables({"TOWLINE_LISTEN": text_of(data)}):
        assert _listening.listen_address("localhost", 5)


MOONCAKE_VARIABLES = """MC_TRANSFER_TIMEOUT MC_MIN_RPC_PORT MC_MAX_RPC_PORT MC_GID_INDEX MC_IB_TC MC_IB_SL
    MC_TE_FILTERS MC_FORCE_TCP""".split()  # noqa: SIM905


@parser("60s;12000;13000;3;-1;15;mlx5_0, mlx5_1;1", ";64000;;\1", "nan;;9")
def mooncake_variables(data):
    """Mooncake runs on with values that it cannot read, so here nothing is refused."""
    with variables(dict(zip(MOONCAKE_VARIABLES, text_of(data).split(";"), strict=False))):
        assert 5 <= engine_settings.timeout() < math.inf
        low, high = map(int, engine_settings.ports().split("-"))
        assert 1 <= low <= high <= 65535
        options = engine_settings.node_options("mlx5_0")
    assert options["device_name"] == ["mlx5_0"]
    assert all(0 <= options.get(name, 0) <= 255 for name in ("gid_index", "traffic_class", "service_level"))


@parser(
    msgpack.encode({"role": "Receiver", "zmq_port": "50", "stage_id": 1, "host": "*", "protocol": "rdma"}),
    msgpack.encode({"memory_pool_device": "npu:1", "device_name": ["a", "b"], "put_timeout": "2s"}),
    msgpack.encode({"model_settings": ["my_*"], "my_own": 1, "codec_x": 2, "token": "t", "readers": TEXT}),
)
def omni_settings(data):
    given = value_of(data)
    # A configuration file holds no integer that Python cannot print, and "cuda" would start the driver.
    if (
        not isinstance(given, dict)
        or attempt(repr, given, error=ValueError) is REFUSED
        or b"cuda" in data.lower()
    ):
        return
    with variables({}):
        config = attempt(omni_config.Config, given)
    if config is not REFUSED:
        assert config.role in ("sender", "receiver")
        assert 0 <= config.base_port <= 65535
        assert 1 <= config.readers < 2**63


@parser(json.dumps({"id": {"towline": {"address": "a:1", "key": "k", "width": 8}}, "consumer_zmq": "b:2"}))
def vllm_request(data):
    """Any client of the server writes these, so nothing may raise."""
    params = attempt(json.loads, data, error=(ValueError, RecursionError))
    request = types.SimpleNamespace(ec_transfer_params=params)
    handle = vllm_params.handle_of(request, "id")
    assert isinstance(vllm_params.consumer_of(request), str | None)
    if handle is not None:
        assert "id" in vllm_params.announced(request)
        handle.add_to(params["id"])
        assert vllm_params.handle_of(request, "id") == handle
