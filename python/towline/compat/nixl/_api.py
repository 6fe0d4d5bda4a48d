"""The names of `nixl._api`."""

import enum
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

import towline
from towline import _core
from towline._variables import variable
from towline.compat._log import log, warn_of_ignored
from towline.compat.nixl import _bindings as nixlBind
from towline.compat.nixl import _descs, _errors, _vendor
from towline.compat.nixl._bindings import DEFAULT_COMM_PORT, nixlRegDList, nixlXferDList
from towline.compat.nixl._descs import MEMORY_TYPES, Rows, as_bytes
from towline.compat.nixl._directory import Directory
from towline.compat.nixl._errors import (
    logged,
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotSupportedError,
)
from towline.compat.nixl._handles import (
    indices_of,
    nixl_prepped_dlist_handle,
    nixl_xfer_handle,
)

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle: TypeAlias = int
Name: TypeAlias = str | bytes
Backends: TypeAlias = Sequence[str]

_UCX = "UCX"
_UCX_MEMORY = "DRAM_SEG", "VRAM_SEG"


class nixl_thread_sync_t(enum.Enum):
    """It changes nothing, as any thread may use any agent."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


class nixl_agent_config:
    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Backends = (_UCX,),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not a {type(sync_mode).__name__}")
        self.enable_pthread, self.enable_listen, self.port = (
            enable_prog_thread,
            enable_listen_thread,
            listen_port,
        )
        self.capture_telemetry, self.num_threads = capture_telemetry, num_threads
        self.backends, self.sync_mode = list(backends), sync_mode


class nixl_agent:
    """NIXL's agent with its UCX back end. Each failure logs its cause to "towline.compat"."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        if not agent_name:
            raise ValueError("an agent needs a name")
        self.name = _text(agent_name)
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.nixl_mems = dict(MEMORY_TYPES)
        self.nixl_ops = {"WRITE": nixlBind.NIXL_WRITE, "READ": nixlBind.NIXL_READ}
        self._config = config = nixl_conf or nixl_agent_config()
        self._has_telemetry = _has_telemetry(config)
        # vLLM sets the first by itself.
        warn_of_ignored(("NIXL_", "UCX_"), ("UCX_RCACHE_MAX_UNRELEASED", "NIXL_TELEMETRY_ENABLE"))
        self._directory = Directory(self.name, config.port if config.enable_listen else None)
        self._close = weakref.finalize(self, self._directory.close)
        self._close.atexit = False
        if _vendor.is_needed_for_gpus():
            self._close()
            _vendor.hand_over(self, config, "AMD's GPUs")
        for backend in self.get_plugin_list() if instantiate_all and not nixl_conf else config.backends:
            if backend == _UCX or backend in _vendor.plugins():
                self.create_backend(backend, _vendor.parameters(backend, config.num_threads))
            else:
                log.warning(
                    "the agent %r goes without %r, which needs NIXL itself with that plug-in",
                    self.name,
                    backend,
                )

    @functools.cached_property
    def plugin_list(self) -> list[str]:
        return self.get_plugin_list()

    def stats(self) -> dict[str, Any]:
        """Towline's addition: the node's statistics, with the path to each peer."""
        return self._directory.node.stats()

    # Back ends.

    def get_plugin_list(self) -> list[str]:
        return sorted({_UCX, *_vendor.plugins()})

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        if backend != _UCX and backend in _vendor.plugins():
            return list(_vendor.ask("get_plugin_mem_types", backend))
        return list(_UCX_MEMORY) if backend == _UCX else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        is_theirs = backend != _UCX and backend in _vendor.plugins()
        return dict(_vendor.ask("get_plugin_params", backend)) if is_theirs else {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        if backend in self.backends:
            raise logged(nixlInvalidParamError, f"the agent has the back end {backend!r} already")
        if backend != _UCX:
            return self._hand_over(backend, dict(initParams or {}))
        self.backends[backend] = id(self)
        self.backend_mems[backend], self.backend_options[backend] = list(_UCX_MEMORY), dict(initParams or {})
        return None

    def _hand_over(self, backend: str, parameters: dict[str, str]) -> None:
        _vendor.check_has(backend)
        if self._directory.is_in_use:
            cause = f"{backend!r} needs NIXL to take over the agent, so create it before memory or peers"
            raise logged(nixlNotSupportedError, cause)
        wanted = {**self.backend_options, backend: parameters}
        self._close()
        _vendor.hand_over(self, self._config, backend)
        for name, options in wanted.items():
            self.create_backend(name, options)

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return _UCX

    def _check(self, backends: Backends) -> None:
        for backend in backends:
            if backend not in self.backends:
                raise KeyError(backend)

    # Descriptors.

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        return _descs.described(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        return _descs.described(nixlRegDList, descs, mem_type)

    def get_serialized_descs(self, descs: _descs.DescList) -> bytes:
        return _descs.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> _descs.DescList:
        return _descs.deserialize(serialized_descs)

    # Memory.

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Backends = ()
    ) -> nixlRegDList:
        """The driver says where an address lies, so DRAM and VRAM are the same here."""
        descs = self.get_reg_descs(reg_list, mem_type)
        self._check(backends)
        rows = _rows(descs, nixlRegDList)
        assert descs is not None
        if not self.backends:
            raise logged(nixlNotFoundError, "the agent has no back end to register memory with")
        self._directory.register(rows)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Backends = ()) -> None:
        """Transfers that use the memory fail, and have stopped when this returns."""
        self._check(backends)
        self._directory.deregister(_rows(dereg_list, nixlRegDList))

    # Peers.

    def get_agent_metadata(self) -> bytes:
        return self._directory.metadata()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Backends = ()
    ) -> bytes:
        self._check(backends)
        return self._directory.metadata(_rows(descs, nixlRegDList))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self._directory.add(as_bytes(metadata)).name.encode()

    def remove_remote_agent(self, agent: Name) -> None:
        self._directory.remove(_text(agent))

    def check_remote_metadata(self, agent: Name, descs: nixlXferDList | None = None) -> bool:
        peer = self._directory.find(_text(agent))
        if peer is None or descs is None:
            return peer is not None
        return self._directory.first_unregistered(peer, descs.rows[:, 0], descs.rows[:, 1]) is None

    def make_connection(self, remote_agent: Name, backends: Backends = ()) -> None:
        self._check(backends)
        self._directory.notify(self._directory.peer(_text(remote_agent)), None)

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._directory.send_metadata(_listener(ip_addr), port, self._directory.metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        metadata = self.get_partial_agent_metadata(descs, inc_conn_info, backends)
        self._directory.send_metadata(_listener(ip_addr), port, metadata)

    def fetch_remote_metadata(
        self, remote_agent: Name, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self._directory.fetch_metadata(_listener(ip_addr), port)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._directory.send_metadata(_listener(ip_addr), port, None)

    # Transfers.

    def prep_xfer_dlist(
        self, agent_name: Name, xfer_list: Any, mem_type: str | None = None, backends: Backends = ()
    ) -> nixl_prepped_dlist_handle:
        self._check(backends)
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            if mem_type is None:
                raise ValueError("strided descriptors need a mem_type")
            _check_memory(MEMORY_TYPES[mem_type])
            rows = _descs.rows_of(xfer_list, 5)
        else:
            rows = _rows(self.get_xfer_descs(xfer_list, mem_type), nixlXferDList)
        name = _text(agent_name)
        is_local = name in ("", "NIXL_INIT_AGENT")
        peer = self._directory.peer(self.name if is_local else name)
        return nixl_prepped_dlist_handle(self._directory, peer, is_local, rows)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: ArrayLike,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: ArrayLike,
        notif_msg: Name = b"",
        backends: Backends = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        writes, directory = bool(self.nixl_ops[operation]), self._directory
        self._check(backends)
        here, there = local_xfer_side._usable(directory, True), remote_xfer_side._usable(directory, False)
        directory.check_current(remote_xfer_side._peer)
        own, theirs = indices_of(local_indices), indices_of(remote_indices)
        try:
            transfer = _core.PreparedTransfer.of_chosen(writes, here, own, there, theirs)
        except towline.Error as error:
            raise _errors.translated(error) from None
        return nixl_xfer_handle(directory, remote_xfer_side._peer, transfer, len(own), as_bytes(notif_msg))

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Name,
        notif_msg: Name = b"",
        backends: Backends = (),
    ) -> nixl_xfer_handle:
        writes, directory = bool(self.nixl_ops[operation]), self._directory
        self._check(backends)
        own, theirs = (
            np.ascontiguousarray(_rows(descs, nixlXferDList).T) for descs in (local_descs, remote_descs)
        )
        peer = directory.peer(_text(remote_agent))
        if not own.size or not np.array_equal(own[1], theirs[1]):
            raise logged(
                nixlInvalidParamError, "the two lists are empty, or differ in their number or their lengths"
            )
        directory.check_registered(directory.own, own[0], own[1])
        directory.check_registered(peer, theirs[0], theirs[1])
        try:
            transfer = _core.PreparedTransfer.of_pieces(writes, own[0], theirs[0], own[1])
        except towline.Error as error:
            raise _errors.translated(error) from None
        return nixl_xfer_handle(directory, peer, transfer, own.shape[1], as_bytes(notif_msg))

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Name = b"") -> str:
        return handle._post(as_bytes(notif_msg) if notif_msg else b"")

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return handle._poll()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        if not self._has_telemetry:
            raise logged(_errors.nixlNoTelemetryError, "set capture_telemetry, or NIXL_TELEMETRY_ENABLE=y")
        return handle._telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """A transfer that is under way has stopped when this returns."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications.

    def send_notif(self, remote_agent_name: Name, notif_msg: Name, backend: str | None = None) -> None:
        self._check([backend] if backend else [])
        self._directory.notify(self._directory.peer(_text(remote_agent_name)), as_bytes(notif_msg))

    def get_new_notifs(self, backends: Backends = ()) -> dict[str, list[bytes]]:
        self._check(backends)
        return self._directory.take_notifications()

    def update_notifs(self, backends: Backends = ()) -> dict[str, list[bytes]]:
        for sender, messages in self.get_new_notifs(backends).items():
            self.notifs.setdefault(sender, []).extend(messages)
        return self.notifs

    def check_remote_xfer_done(
        self, remote_agent_name: Name, lookup_tag: bytes, backends: Backends = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes the first such notification out of `notifs`."""
        messages, tag = self.update_notifs(backends).get(_text(remote_agent_name), []), as_bytes(lookup_tag)
        for message in messages:
            if message.startswith(tag) if tag_is_prefix else tag in message:
                messages.remove(message)
                return True
        return False


def _text(name: Name) -> str:
    return name if isinstance(name, str) else as_bytes(name).decode()


def _has_telemetry(config: nixl_agent_config) -> bool:
    word = variable("NIXL_TELEMETRY_ENABLE").lower()
    return word in ("y", "yes", "on", "1", "true", "enable") if word else config.capture_telemetry


def _check_memory(kind: nixlBind.nixl_mem_t) -> None:
    if kind.name not in _UCX_MEMORY:
        raise logged(
            nixlNotFoundError, f"{kind.name} needs a storage back end, which the agent has not been given"
        )


def _rows(descs: _descs.DescList | None, kind: type[_descs.DescList]) -> Rows:
    if not isinstance(descs, kind):
        raise TypeError(f"a {kind.__name__} is needed, not a {type(descs).__name__}")
    _check_memory(descs.getType())
    return descs.rows


def _listener(host: str) -> str:
    if not host:
        raise logged(
            nixlNotSupportedError, "Towline does not use etcd, so name the address of the peer's listener"
        )
    return host
