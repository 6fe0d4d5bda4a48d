"""The one MemFabric engine of a process, bound to a role."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import towline
from towline import _arguments
from towline._addresses import split_host
from towline.compat import _vendors
from towline.compat._log import log
from towline.compat._memfabric_engine import ROLES, TransDataOpType, TransferEngine, check_role

_PROTOCOLS = ("sdma", "device_rdma", "device_urma")


class _Binding(NamedTuple):
    role: str
    device_id: int
    transfer_protocol: str
    store_server_role: str

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


class MemfabricBackend:
    """An engine whose results are 0 or -1, whoever's it is."""

    def __init__(self, engine: TransferEngine) -> None:
        self.engine = engine

    def get_rpc_port(self) -> int:
        return self.engine.get_rpc_port()

    def register_memory(self, ptr: int, size: int) -> int:
        return -1 if self.engine.register_memory(ptr, size) else 0

    def batch_transfer_sync_read(
        self,
        session_id: str,
        local_buffers: Sequence[int],
        peer_buffers: Sequence[int],
        length_list: Sequence[int],
    ) -> int:
        code = self.engine.batch_transfer_sync_read(session_id, local_buffers, peer_buffers, length_list)
        return _result(code, f"read from {session_id!r}")

    def batch_transfer_sync_write(
        self,
        session_id: str,
        local_buffers: Sequence[int],
        peer_buffers: Sequence[int],
        length_list: Sequence[int],
    ) -> int:
        code = self.engine.batch_transfer_sync_write(session_id, local_buffers, peer_buffers, length_list)
        return _result(code, f"write to {session_id!r}")


class GlobalMemfabricTE:
    """Any thread may call any method. Misuse raises RuntimeError, and a bad value ValueError."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._binding: _Binding | None = None
        self._backend: MemfabricBackend | None = None
        self._hostname = ""
        self._buffers: set[tuple[int, int]] = set()

    def configure(
        self,
        role: str,
        device_id: int,
        transfer_protocol: str | None = None,
        store_server_role: str = "Prefill",
    ) -> None:
        """May be repeated, but not changed."""
        check_role(role, device_id)
        protocol = (transfer_protocol or "").strip().lower() or _PROTOCOLS[0]
        if protocol not in _PROTOCOLS:
            raise towline.InvalidArgument(
                f"transfer_protocol is {transfer_protocol!r}, not one of {_PROTOCOLS}"
            )
        store_role = store_server_role.strip().capitalize()
        if store_role not in ROLES:
            raise towline.InvalidArgument(f"store_server_role is {store_server_role!r}, not one of {ROLES}")
        wanted = _Binding(role.strip().capitalize(), device_id, protocol, store_role)
        with self._lock:
            if self._binding not in (None, wanted):
                raise RuntimeError(f"the engine is already configured with {self._binding}, not {wanted}")
            self._binding = wanted

    def get_transfer_engine(self, hostname: str) -> MemfabricBackend:
        """Builds the engine on first use."""
        with self._lock:
            if self._backend is None:
                self._backend, self._hostname = self._build(hostname), hostname
            elif hostname.strip().lower() != self._hostname.strip().lower():
                raise RuntimeError(f"the engine was initialized for {self._hostname!r}, not {hostname!r}")
            return self._backend

    @property
    def unique_id(self) -> str:
        """The "host:port" that peers need."""
        with self._lock:
            return _arguments.address((split_host(self._hostname)[0], self._engine().get_rpc_port()))

    def register_buffer(self, ptrs: Sequence[int], sizes: Sequence[int]) -> None:
        """Registers those that are new: all of them, or none."""
        if len(ptrs) != len(sizes):
            raise towline.InvalidArgument(f"the counts differ: {len(ptrs)} pointers and {len(sizes)} sizes")
        with self._lock:
            engine = self._engine()
            new = [
                buffer
                for buffer in dict.fromkeys(zip(ptrs, sizes, strict=True))
                if buffer not in self._buffers
            ]
            if new and (code := engine.batch_register_memory(*map(list, zip(*new, strict=True)))):
                raise RuntimeError(f"the registration has failed: {_cause(engine, code)}")
            self._buffers.update(new)

    def close(self) -> None:
        """Ends the engine and forgets its role, so that another can be configured."""
        with self._lock:
            if self._backend is not None:
                self._backend.engine.destroy()
            self._binding = self._backend = None
            self._buffers.clear()

    def _engine(self) -> TransferEngine:
        if self._backend is None:
            raise RuntimeError("the engine has not been initialized; call get_transfer_engine first")
        return self._backend.engine

    def _build(self, hostname: str) -> MemfabricBackend:
        if self._binding is None:
            raise RuntimeError("the engine must be configured first; call configure")
        role, device_id, protocol, store_role = self._binding
        if vendor := _vendors.memfabric():
            vendor.set_conf_store_tls(False, "")  # Its default is on, which needs certificates.
        engine = TransferEngine()
        kind = TransDataOpType[protocol.upper()]
        if code := engine.initialize(f"tcp://{hostname}", hostname, role, device_id, kind, store_role):
            raise RuntimeError(f"the engine cannot start on {hostname!r}: {_cause(engine, code)}")
        return MemfabricBackend(engine)


def _result(code: int, transfer: str) -> int:
    if code and _vendors.memfabric():  # Towline's own engine has logged the cause.
        log.error("MemFabric's %s has failed with the code %d", transfer, code)
    return -1 if code else 0


def _cause(engine: TransferEngine, code: int) -> str:
    return engine._engine_node.last_error or f"MemFabric gave the code {code}"
