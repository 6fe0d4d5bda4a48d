"""The calls of Mooncake's engine that name their pieces by arrays, pages or ranges.

They import NumPy, which the rest of the engine does without.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import towline
from towline.compat._engine_node import EngineNode
from towline.compat._mooncake_tickets import COMPLETED, FAILED, OpTicket, ScatterTransferTicket
from towline.compat._opcode import Read, TransferOpcode, Write

_MOST_PIECES = 2**21


class BulkTransfers:
    _engine_node: EngineNode
    _timeout: float
    # Arrays and pages go through these, and so also work once an older Mooncake has taken over.
    batch_transfer_sync: Callable[..., int]
    batch_transfer_async: Callable[..., int]

    # Arrays of int64 or uint64.

    def batch_transfer_sync_write_arrays(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        pieces = _of_arrays(buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_sync(target_hostname, *pieces, Write)

    def batch_transfer_sync_read_arrays(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        pieces = _of_arrays(buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_sync(target_hostname, *pieces, Read)

    def batch_transfer_async_write_arrays(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        pieces = _of_arrays(buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_async(target_hostname, *pieces, Write)

    def batch_transfer_async_read_arrays(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        pieces = _of_arrays(buffers, peer_buffer_addresses, lengths)
        return self.batch_transfer_async(target_hostname, *pieces, Read)

    # Pages. A row of `fields` has the local base and stride, the peer's base and stride, and the length.

    def batch_transfer_sync_write_pages(
        self,
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._pages(Write, target_hostname, (src_pages, dst_pages, fields), max_batch_size)

    def batch_transfer_sync_read_pages(
        self,
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._pages(Read, target_hostname, (src_pages, dst_pages, fields), max_batch_size)

    def _pages(self, opcode: TransferOpcode, peer: str, pages: tuple[Any, Any, Any], most: int) -> int:
        from towline.compat._mooncake_pieces import of_pages  # noqa: PLC0415

        if operator.index(most) < 0:
            raise TypeError(f"max_batch_size is {most}, not 0 or more")
        pieces, step = of_pages(*pages), min(most or _MOST_PIECES, _MOST_PIECES)
        for start in range(0, len(pieces[0]), step):
            if code := self.batch_transfer_sync(peer, *(one[start : start + step] for one in pieces), opcode):
                return code
        return 0

    # Ranges.

    def submit_scatter_write(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ranges = local_base_addresses, local_capacities, remote_base_addresses, remote_capacities
        return self._scatter(Write, endpoint, (*ranges, local_offsets, remote_offsets, lengths), waits=False)

    def submit_scatter_read(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ranges = local_base_addresses, local_capacities, remote_base_addresses, remote_capacities
        return self._scatter(Read, endpoint, (*ranges, local_offsets, remote_offsets, lengths), waits=False)

    def scatter_transfer_sync_write_with_ticket(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ranges = local_base_addresses, local_capacities, remote_base_addresses, remote_capacities
        return self._scatter(Write, endpoint, (*ranges, local_offsets, remote_offsets, lengths), waits=True)

    def scatter_transfer_sync_read_with_ticket(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ranges = local_base_addresses, local_capacities, remote_base_addresses, remote_capacities
        return self._scatter(Read, endpoint, (*ranges, local_offsets, remote_offsets, lengths), waits=True)

    def _scatter(
        self, opcode: TransferOpcode, peer: str, lists: tuple[Any, ...], *, waits: bool
    ) -> ScatterTransferTicket:
        from towline.compat._mooncake_pieces import of_ranges  # noqa: PLC0415

        try:
            pieces: tuple[Any, Any, Any] = of_ranges(*lists)
            if not pieces[2].any():
                return ScatterTransferTicket(COMPLETED)
            op = self._engine_node.raw.transfer_async(opcode == Write, peer, *pieces, self._timeout)
        except towline.Error as error:
            self._engine_node.complain(error)
            return ScatterTransferTicket(FAILED)
        ticket = OpTicket(op, self, self._engine_node.complain)
        if waits:
            ticket.finish()
        return ticket


def _of_arrays(*arrays: Any) -> tuple[Any, Any, Any]:
    from towline.compat._mooncake_pieces import of_arrays  # noqa: PLC0415

    return of_arrays(*arrays)
