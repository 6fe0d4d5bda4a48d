"""The names of `mooncake.engine`. Failures are result codes, and each logs its cause to "towline.compat"."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import towline
from towline.compat import _mooncake_hardware, _topology, _vendors
from towline.compat import _mooncake_settings as settings
from towline.compat._engine_node import EngineNode
from towline.compat._listening import are_all_taken
from towline.compat._log import log
from towline.compat._mooncake_batches import Batches
from towline.compat._mooncake_buffers import Buffers
from towline.compat._mooncake_bulk import BulkTransfers
from towline.compat._mooncake_tickets import ScatterTransferCompletionStatus, ScatterTransferTicket
from towline.compat._opcode import Read, TransferOpcode, Write

__all__ = [
    "SUPPORT_CUDA",
    "SUPPORT_EFA",
    "SUPPORT_HIP",
    "SUPPORT_INTRA_NVLINK",
    "SUPPORT_MNNVL",
    "SUPPORT_MULTI_PROTOCOL",
    "SUPPORT_MUSA",
    "Read",
    "ScatterTransferCompletionStatus",
    "ScatterTransferTicket",
    "TransferEngine",
    "TransferNotify",
    "TransferOpcode",
    "Write",
]

# As with Mooncake, these describe the package and not the machine.
SUPPORT_CUDA = SUPPORT_INTRA_NVLINK = True
SUPPORT_EFA = SUPPORT_HIP = SUPPORT_MNNVL = SUPPORT_MULTI_PROTOCOL = SUPPORT_MUSA = False

_FAILED = -1
_NOT_REGISTERED = -3

_NO_INNER_ENGINE = (
    "Towline has no Mooncake C++ engine to share. Let mooncake.store make its own: in SGLang set "
    "SGLANG_HICACHE_MOONCAKE_REUSE_TE=0, and in vLLM turn reuse_pd_transfer_engine off. For "
    "mooncake.pg, run this process without towline run and TOWLINE_REPLACE"
)
# These need Towline's node, and not every build of Mooncake has them.
_NOT_IN_EVERY_BUILD = [
    form.format(way)
    for form in (
        "submit_scatter_{}",
        "scatter_transfer_sync_{}_with_ticket",
        "transfer_{}_on_cuda",
        "batch_transfer_{}_on_cuda",
    )
    for way in ("read", "write")
]

_Opcode = TransferOpcode


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


class TransferEngine(BulkTransfers):
    """Mooncake's engine for host and CUDA memory. The local addresses come first, for reads too.

    Towline chooses the path and the NICs itself, so `transport_hint` and `nic_hint` have no effect.
    """

    TransferOpcode = _Opcode

    def __init__(self) -> None:
        self._timeout = settings.timeout()
        self._engine_node = EngineNode("mooncake.engine")
        self._batches = Batches(self._engine_node)
        self._buffers = Buffers(self._engine_node)

    def initialize(self, local_hostname: str, metadata_server: str, protocol: str, device_name: str) -> int:
        return self._initialize("initialize", local_hostname, metadata_server, protocol, device_name)

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, metadata_type: str
    ) -> int:
        return self._initialize(
            "initialize_ext", local_hostname, metadata_server, protocol, device_name, metadata_type
        )

    def _initialize(
        self, method: str, name: str, metadata_server: str, protocol: str, device_name: str, *rest: str
    ) -> int:
        wanted = protocol.strip().lower()
        try:
            if hardware := _mooncake_hardware.foreign(wanted):
                _vendors.hand_over(self, "mooncake.engine", *hardware, optional=_NOT_IN_EVERY_BUILD)
                self._engine_node.close()
                return int(getattr(self, method)(name, metadata_server, wanted, device_name, *rest))
            settings.check_metadata_server(metadata_server)
            settings.check_variables()
            options = settings.node_options(device_name or "")
            self._engine_node.start(name, settings.ports(), expects_rdma=wanted == "rdma", **options)
        except towline.Error as error:
            lacks_port = isinstance(error, towline.Unavailable) and are_all_taken(name, settings.ports())
            cure = f". {' and '.join(settings.port_variables())} set the range" if lacks_port else ""
            self._engine_node.complain(type(error)(f"{error}{cure}"))
            return _FAILED
        return 0

    def get_rpc_port(self) -> int:
        return self._engine_node.port

    def stats(self) -> dict[str, Any]:
        """Towline's addition: the node's statistics, with the path to each peer."""
        return self._engine_node.stats()

    # Memory.

    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        if not remote_accessible:
            self._engine_node.complain(
                "register: remote_accessible is False, but every peer that Towline admits can reach "
                "registered memory. Pass True, and let TOWLINE_TOKEN decide who is a peer"
            )
            return _FAILED
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        if location.strip().lower().partition(":")[0] not in ("", "*", "cpu", "cuda"):
            self._engine_node.complain(
                f"register: the location is {location!r}, and Towline moves only host and CUDA memory"
            )
            return _FAILED
        return _code(self._engine_node.register(buffer_addresses, capacities))

    def unregister_memory(self, buffer_addr: int) -> int:
        """Transfers that use the region fail, and have stopped when this returns."""
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        errors = self._engine_node.unregister(buffer_addresses)
        return _NOT_REGISTERED if errors and isinstance(errors[0], towline.NotFound) else _code(not errors)

    def allocate_managed_buffer(self, length: int) -> int:
        return self._buffers.allocate(length)

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        return _code(self._buffers.free(buffer_addr))

    def write_bytes_to_buffer(self, buffer_addr: int, data: bytes | bytearray | str, length: int) -> int:
        return _code(self._buffers.write(buffer_addr, data, length))

    def read_bytes_from_buffer(self, buffer_addr: int, length: int) -> bytes:
        return self._buffers.read(buffer_addr, length)

    # Transfers that wait.

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._transfer(True, target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._transfer(False, target_hostname, [buffer], [peer_buffer_address], [length])

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        code = self._transfer(_writes(opcode), target_hostname, buffers, peer_buffer_addresses, lengths)
        if code == 0 and notify is not None:
            self._notify(target_hostname, notify)
        return code

    def _transfer(
        self, writes: bool, peer: str, here: Sequence[int], there: Sequence[int], lengths: Sequence[int]
    ) -> int:
        return 0 if self._engine_node.transfer(writes, peer, here, there, lengths, self._timeout) else _FAILED

    # Transfers in a CUDA stream's order. They keep it by blocking the caller: a host function that held the
    # stream could deadlock with Towline's own copies.

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(True, target_hostname, [buffer], [peer_buffer_address], [length], stream_ptr)

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(False, target_hostname, [buffer], [peer_buffer_address], [length], stream_ptr)

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(True, target_hostname, buffers, peer_buffer_addresses, lengths, stream_ptr)

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        self._on_cuda(False, target_hostname, buffers, peer_buffer_addresses, lengths, stream_ptr)

    def _on_cuda(
        self,
        writes: bool,
        peer: str,
        here: Sequence[int],
        there: Sequence[int],
        lengths: Sequence[int],
        stream: int,
    ) -> None:
        try:
            self._engine_node.raw.transfer(
                writes, peer, here, there, lengths, self._timeout, stream=stream or 0
            )
        except (towline.Error, TypeError) as error:
            self._engine_node.complain(error)
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    # Transfers that return a batch id, or 0.

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, [buffer], [peer_buffer_address], [length], Write)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._batches.submit(
            _writes(opcode), target_hostname, buffers, peer_buffer_addresses, lengths, self._timeout
        )

    def transfer_check_status(self, batch_id: int) -> int:
        """For the whole batch: 1 done, 0 running, -1 failed, -2 timed out. 1 and -1 spend the id."""
        return self._batches.status(batch_id)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits for all the batches. If one fails, the others are cancelled."""
        return _code(self._batches.wait(batch_ids))

    # Peers.

    def send_probe(self, peer_server_name: str) -> int:
        return _code(self._probe(peer_server_name) is not None)

    def get_first_buffer_address(self, segment_name: str) -> int:
        return self._probe(segment_name) or 0

    def get_notifies(self) -> list[TransferNotify]:
        notes = self._engine_node.raw.take_notes() if self._engine_node.port else []
        return [TransferNotify(*(part.decode(errors="backslashreplace") for part in note)) for note in notes]

    def get_local_topology(self, device_name: str | None = None) -> str:
        """For the memory of each NUMA node, the usable NICs that are near it and the others."""
        nics = _topology.usable_nics(settings.node_options(device_name or ""))
        return json.dumps(_topology.by_numa_node(nics))

    def warmup_efa_segment(self, segment_name: str) -> int:
        return 0

    def get_engine(self) -> NoReturn:
        raise towline.Unavailable(_NO_INNER_ENGINE)

    # Absent rather than failing: mooncake.reshard calls it if it is there, and otherwise does without.
    get_engine_ptr = _vendors.Absent(_NO_INNER_ENGINE)

    def _probe(self, peer: str) -> int | None:
        try:
            return self._engine_node.raw.probe(peer, self._timeout)
        except towline.Error as error:
            self._engine_node.complain(error)
            return None

    def _notify(self, peer: str, notify: TransferNotify) -> None:
        try:
            self._engine_node.raw.send_note(peer, notify.name, notify.msg, self._timeout).result(None, False)
        except towline.Error as error:
            log.warning("the transfer has succeeded, but its notification has failed: %s", error)


def _code(succeeded: bool) -> int:
    return 0 if succeeded else _FAILED


def _writes(opcode: TransferOpcode) -> bool:
    if opcode not in (Read, Write):
        raise TypeError(f"the opcode must be TransferOpcode.Read or TransferOpcode.Write, not {opcode!r}")
    return opcode == Write
