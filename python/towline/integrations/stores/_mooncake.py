"""Mooncake Store, with the values that vLLM writes."""

import contextlib
import importlib.machinery
import importlib.util
import struct
import threading
from collections.abc import Iterator, Mapping

import torch

from towline import InvalidArgument, Unavailable, _arguments
from towline._addresses import split_host
from towline.integrations.stores._backend import Found, Rejected, Shape, bytes_of, empty
from towline.integrations.stores._mooncake_process import Process
from towline.integrations.stores._mooncake_settings import Settings
from towline.integrations.stores._url import Url

_HEADER = struct.Struct("<IIQQ")  # Magic, dtype, tokens, width.
_MAGIC = 0x4D4F4F4E
_DTYPES = {torch.float32: 0, torch.float16: 11, torch.bfloat16: 12}

# After these codes no transfer is under way. After any other, one may be.
_ABSENT = (-703, -704)
_PRESENT = -705
_CORRUPT = -801
_UNREADABLE = {-600: "it is too large", -702: "it has no valid replica", -707: "its lease ran out"}
_UNWRITABLE = {-200: "no segment has room for it", -1700: "the tenant's quota is used up"}

_SETUP_SECONDS = 120  # Registering a segment for RDMA is slow.
_UNMOUNT_SECONDS = 3


class MooncakeBackend:
    """Three clients: a reader and a writer, replaced after a failure, and a keeper, whose segment stays."""

    def __init__(self, url: Url, dtype: torch.dtype, timeout: float) -> None:
        self._settings = Settings(url)
        if dtype not in _DTYPES:
            raise InvalidArgument(
                f"vLLM's format for Mooncake has float32, float16 and bfloat16, not {dtype}"
            )
        _require_package()
        self._dtype = dtype
        self._timeout = timeout
        self._lock = threading.Lock()
        self._processes: dict[str, Process] = {}
        self._closed = False

    def connect(self) -> None:
        with self._client("reader") as reader:
            self._exist(reader, ["probe"])
        self._keep_segment()

    def read(self, wanted: Mapping[str, Shape]) -> Found:
        with self._client("reader") as reader:
            for (key, shape), present in zip(wanted.items(), self._exist(reader, list(wanted)), strict=True):
                try:
                    if present and (tensor := self._fetch(reader, key, shape)) is not None:
                        yield key, tensor
                except Rejected as error:
                    yield key, error

    def write(self, key: str, tensor: torch.Tensor) -> None:
        keeper = self._processes.get("keeper")
        if keeper is not None and not keeper.is_alive:
            raise Unavailable("the process that held this client's segment has ended")
        with self._client("writer") as writer:
            buffer = writer.buffer(_HEADER.size + tensor.nbytes)
            buffer[: _HEADER.size] = self._header((tensor.shape[0], tensor.shape[1]))
            buffer[_HEADER.size :] = bytes_of(tensor)
            code = writer.call(self._timeout, "put", key, len(buffer))
            if code < 0 and code != _PRESENT and code not in _UNWRITABLE:
                raise Unavailable(f"Mooncake's put gave {code}")
        if code in _UNWRITABLE:
            raise Rejected(_UNWRITABLE[code])

    def close(self, timeout: float) -> None:
        with self._lock:
            self._closed = True
            processes = dict(self._processes)
        for role, process in processes.items():
            process.end(min(timeout, _UNMOUNT_SECONDS) if role == "keeper" else 0)

    def _exist(self, reader: Process, keys: list[str]) -> list[int]:
        codes: list[int] = reader.call(self._timeout, "exist", keys)
        if min(codes) < 0:
            raise Unavailable(f"Mooncake's lookup gave {min(codes)}")
        return codes

    def _fetch(self, reader: Process, key: str, shape: Shape) -> torch.Tensor | None:
        tensor = empty(shape, self._dtype)
        buffer = reader.buffer(_HEADER.size + tensor.nbytes)
        code = reader.call(self._timeout, "get", key, len(buffer))
        if code in _ABSENT:
            return None
        if code == _CORRUPT:
            reader.call(self._timeout, "remove", key)  # A put does not replace an entry.
            raise Rejected("its checksum is wrong")
        if code in _UNREADABLE:
            raise Rejected(_UNREADABLE[code])
        if code < 0:
            raise Unavailable(f"Mooncake's get gave {code}")
        if code != len(buffer):
            raise Rejected(f"it has {code} bytes, not {len(buffer)}")
        if buffer[: _HEADER.size] != self._header(shape):
            raise Rejected(f"its header is not that of {self._dtype} of shape {shape}")
        bytes_of(tensor)[:] = buffer[_HEADER.size :]
        return tensor

    def _header(self, shape: Shape) -> bytes:
        return _HEADER.pack(_MAGIC, _DTYPES[self._dtype], *shape)

    def _keep_segment(self) -> None:
        if self._settings.segment_bytes:
            with self._client("keeper", self._settings.segment_bytes):
                pass

    @contextlib.contextmanager
    def _client(self, role: str, segment_bytes: int = 0) -> Iterator[Process]:
        with self._lock:
            if self._closed:
                raise Unavailable("the store is closed", reason="node_closed")
            process = self._processes.get(role)
            is_new = process is None or not process.is_alive
            if process is not None and is_new:
                process.end()
            if process is None or is_new:
                process = self._processes[role] = Process()
        try:
            if is_new:
                arguments = self._settings.setup_arguments(segment_bytes)
                # Only a segment has callers, and they dial the address that it is announced with.
                is_private = not segment_bytes or _arguments.is_loopback(
                    split_host(str(arguments["local_hostname"]))[0]
                )
                if code := process.call(_SETUP_SECONDS, "setup", arguments, is_private):
                    raise Unavailable(f"Mooncake's setup gave {code}")
            yield process
        except Exception:
            with self._lock:
                del self._processes[role]
            process.end()
            raise


def _require_package() -> None:
    """Without importing it, which would load its libraries into this process."""
    package = importlib.util.find_spec("mooncake")
    folders = list(package.submodule_search_locations or ()) if package else []
    if importlib.machinery.PathFinder.find_spec("mooncake.store", folders) is None:
        raise Unavailable(
            "a mooncake:// store needs its client: pip install mooncake-transfer-engine, "
            "or mooncake-transfer-engine-non-cuda"
        )
