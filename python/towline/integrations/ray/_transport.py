"""Ray's `TensorTransportManager`: an object is an offer that lasts until Ray frees it, and readers pull."""

import collections
import threading
import uuid
from dataclasses import dataclass, field

import ray
import torch
from ray.experimental.rdt import CommunicatorMetadata, TensorTransportManager, register_tensor_transport
from ray.experimental.rdt.util import transport_manager_info

from towline import Cancelled, Node, Op, Unavailable
from towline._adapting import open_node
from towline._variables import variable
from towline.integrations.ray._read import Offer, Read

_NAME = "TOWLINE"
_ABORTS_REMEMBERED = 4096


def register() -> None:
    """Makes `tensor_transport="towline"` known. Call it before the actor classes that use it are defined.

    It may be called more than once, and opens nothing.
    """
    try:
        register_tensor_transport(_NAME, ["cpu", "cuda"], TowlineTransport, torch.Tensor)
    except ValueError:
        if _NAME not in transport_manager_info:
            raise


@dataclass
class Transfer(CommunicatorMetadata):  # type: ignore[misc]
    """An actor may receive one object several times, and an abort means only one of those."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class TowlineTransport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may free a reference, and so an object, at any time.
        self._node: Node | None = None
        self._offers: dict[str, Op] = {}
        self._reads: dict[str, Read] = {}
        # An abort has a thread of its own, so it may overtake its transfer.
        self._aborted: collections.deque[str] = collections.deque(maxlen=_ABORTS_REMEMBERED)

    @property
    def node(self) -> Node:
        with self._lock:
            if self._node is None:
                given = variable("TOWLINE_LISTEN")
                listen = given or (ray.util.get_node_ip_address(), 0)
                host_from = "TOWLINE_LISTEN" if given else "--node-ip-address of 'ray start'"
                self._node = open_node(listen=listen, host_from=host_from, pool=0, device="cpu")
            return self._node

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> Transfer:
        return Transfer()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[torch.Tensor]) -> Offer:
        if not rdt_object:
            return Offer([])
        node = self.node
        # A task that Ray retries keeps its first tensors, and a second put would end the reads of those.
        if obj_id not in self._offers:
            self._offers[obj_id] = node.put(obj_id, rdt_object, copy=False, readers=None, ttl=None)
        devices = tuple(tensor.device.type for tensor in rdt_object)
        specs = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        return Offer(specs, devices[0], node.address, devices)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Offer, tensors: list[torch.Tensor]) -> None:
        if offer := self._offers.pop(obj_id, None):
            offer.cancel()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Offer,
        communicator_metadata: Transfer,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        read = Read(self.node, obj_id, tensor_transport_metadata, target_buffers)
        with self._lock:
            if communicator_metadata.id in self._aborted:
                raise Cancelled(f"Ray has aborted the transfer of its object {obj_id}", reason="by_caller")
            read.start()
            self._reads[communicator_metadata.id] = read
        try:
            return read.finish(None)
        finally:
            del self._reads[communicator_metadata.id]

    def abort_transport(self, obj_id: str, communicator_metadata: Transfer) -> None:
        with self._lock:
            self._aborted.append(communicator_metadata.id)
            read = self._reads.get(communicator_metadata.id)
        if read is not None:
            read.cancel()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Offer,
        communicator_metadata: Transfer,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> Read:
        read = Read(self.node, obj_id, tensor_transport_metadata, target_buffers)
        # `ray.get` may raise without waiting for a read, which must not go on in the caller's buffers.
        if target_buffers is None:
            read.start()
        return read

    def wait_fetch_complete(self, fetch_request: Read, timeout: float = -1) -> list[torch.Tensor]:
        return fetch_request.finish(None if timeout < 0 else timeout)

    def send_multiple_tensors(
        self, tensors: list[torch.Tensor], tensor_transport_metadata: Offer, communicator_metadata: Transfer
    ) -> None:
        raise Unavailable("Towline's transport is one-sided, so a source sends nothing itself")
