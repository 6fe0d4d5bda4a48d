"""The engine of `memfabric_hybrid`."""

import enum
import socket
from collections.abc import Sequence
from typing import Any

import towline
from towline._adapting import warn_once
from towline._addresses import split_host
from towline._variables import variable
from towline.compat import _topology, _vendors
from towline.compat._engine_node import EngineNode
from towline.compat._log import log
from towline.compat._opcode import TransferOpcode

ROLES = ("Prefill", "Decode")

_TIMEOUT = 30
_FAILED = -1
_TRANSFER_FAILED = -2000


class TransDataOpType(enum.IntEnum):
    SDMA = 1
    HOST_RDMA = 2
    DEVICE_RDMA = 8
    DEVICE_URMA = 64
    DEVICE_UBOE = 128


_OpType = TransDataOpType
_Opcode = TransferOpcode


class TransferEngine:
    """MemFabric's engine. On a machine with an Ascend device it is the vendor's own."""

    TransDataOpType = _OpType
    TransferOpcode = _Opcode

    def __init__(self) -> None:
        self._engine_node = EngineNode("memfabric_hybrid")
        self._reserved: socket.socket | None = None
        self._no_vendor: towline.Error | None = None
        # Now, as callers may ask for the port before they name a protocol.
        if _vendors.has_ascend():
            try:
                _vendors.hand_over(self, "memfabric_hybrid", "Ascend devices", "memfabric-hybrid")
            except towline.Unavailable as error:
                self._no_vendor = error

    def get_rpc_port(self) -> int:
        """Before `initialize`, this reserves the port that the engine will have."""
        if self._engine_node.port:
            return self._engine_node.port
        if self._reserved is None:
            # Bound but not listening, which keeps the port from being given out and lets the node take it.
            self._reserved = socket.socket()
            self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._reserved.bind(("", 0))
        return int(self._reserved.getsockname()[1])

    def initialize(
        self,
        store_url: str,
        session_id: str,
        role: str,
        device_id: int,
        data_op_type: _OpType = _OpType.SDMA,
        store_server_role: str = "Decode",
        nic: str = "",
    ) -> int:
        """`session_id` is "host" or "host:port". No store is needed, so its two arguments have no effect."""
        try:
            check_role(role, device_id)
            is_host_rdma = data_op_type == _OpType.HOST_RDMA
            if self._no_vendor and not is_host_rdma:
                raise self._no_vendor
            nics = _topology.nics_at(split_host(nic)[0]) if is_host_rdma else None
            port = str(self.get_rpc_port())
            self._engine_node.start(session_id, port, expects_rdma=is_host_rdma, device_name=nics or None)
        except towline.Error as error:
            self._engine_node.complain(error)
            return _FAILED
        self._release_port()
        if not is_host_rdma:
            asked = str(getattr(data_op_type, "name", data_op_type)).lower()
            warn_once(f"{asked} needs an Ascend device; in its place Towline uses {self._paths()}", log)
        return 0

    def register_memory(self, buffer_addr: int, capacity: int) -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def batch_register_memory(self, buffer_addrs: Sequence[int], capacities: Sequence[int]) -> int:
        return 0 if self._engine_node.register(buffer_addrs, capacities) else _FAILED

    def unregister_memory(self, buffer_addr: int) -> int:
        """Transfers that use the region fail, and have stopped when this returns."""
        errors = self._engine_node.unregister([buffer_addr])
        return _FAILED if errors else 0

    def transfer_sync_write(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, flags: int = 0
    ) -> int:
        return self._transfer(True, dest_session, [buffer], [peer_buffer], [length])

    def transfer_sync_read(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, flags: int = 0
    ) -> int:
        return self._transfer(False, dest_session, [buffer], [peer_buffer], [length])

    def batch_transfer_sync_write(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        flags: int = 0,
    ) -> int:
        return self._transfer(True, dest_session, buffers, peer_buffers, lengths)

    def batch_transfer_sync_read(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        flags: int = 0,
    ) -> int:
        return self._transfer(False, dest_session, buffers, peer_buffers, lengths)

    # There is no Ascend device, and so no stream to queue on. These four finish before they return.

    def transfer_async_write_submit(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, stream: int, flags: int = 0
    ) -> int:
        return self.transfer_sync_write(dest_session, buffer, peer_buffer, length)

    def transfer_async_read_submit(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, stream: int, flags: int = 0
    ) -> int:
        return self.transfer_sync_read(dest_session, buffer, peer_buffer, length)

    def batch_transfer_async_write_submit(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        stream: int,
        flags: int = 0,
    ) -> int:
        return self.batch_transfer_sync_write(dest_session, buffers, peer_buffers, lengths)

    def batch_transfer_async_read_submit(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        stream: int,
        flags: int = 0,
    ) -> int:
        return self.batch_transfer_sync_read(dest_session, buffers, peer_buffers, lengths)

    def batch_transfer_write_with_quant(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        scale_buffers: Sequence[int],
        offset_buffers: Sequence[int],
        unit_num: int,
        input_type: int = 0,
        stream: int = 0,
        flags: int = 0,
    ) -> int:
        self._engine_node.complain("quantising needs an Ascend device; quantise first, then write the bytes")
        return _FAILED

    def destroy(self) -> None:
        """Frees the port. No byte lands after it has returned."""
        self._engine_node.close()
        self._release_port()

    unInitialize = destroy

    def stats(self) -> dict[str, Any]:
        """Towline's addition: the node's statistics, with the path to each peer."""
        return self._engine_node.stats()

    def _transfer(
        self, writes: bool, peer: str, here: Sequence[int], there: Sequence[int], lengths: Sequence[int]
    ) -> int:
        return (
            0
            if self._engine_node.transfer(writes, peer, here, there, lengths, _TIMEOUT)
            else _TRANSFER_FAILED
        )

    def _paths(self) -> str:
        if (forced := variable("TOWLINE_TRANSPORT").lower()) not in ("", "auto"):
            return f"only {forced}, as TOWLINE_TRANSPORT says"
        between = "RDMA where a probe of it works, else TCP" if self.stats()["nics"] else "TCP"
        return f"shared memory or CUDA IPC on this host, and between hosts {between}"

    def _release_port(self) -> None:
        if self._reserved is not None:
            self._reserved.close()
            self._reserved = None


def check_role(role: str, device_id: int) -> None:
    if role.strip().capitalize() not in ROLES:
        raise towline.InvalidArgument(f"the role is {role!r}, not 'Prefill' or 'Decode'")
    if device_id < 0:
        raise towline.InvalidArgument(f"the device id is {device_id}, not 0 or more")
