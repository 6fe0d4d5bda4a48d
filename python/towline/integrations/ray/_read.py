"""One read of a Ray object's tensors."""

import contextlib
from dataclasses import dataclass

import torch
from ray.experimental.rdt.tensor_transport_manager import FetchRequest, TensorTransportMetadata

from towline import Error, Expired, Node, NotFound, Op, PeerLost, Pending, Refused, Timeout, Unavailable

_TOKEN_HINT = (
    "give the driver and every worker the same TOWLINE_TOKEN: export it before `ray start` on each host, "
    "and for the driver"
)


@dataclass
class Offer(TensorTransportMetadata):  # type: ignore[misc]
    """What Ray carries from the source to each reader. `devices` has each tensor's type of device."""

    address: str = ""
    devices: tuple[str, ...] = ()


class Read(FetchRequest):  # type: ignore[misc]
    """Has ended whenever `finish` returns or raises."""

    _op: Op | None = None

    def __init__(self, node: Node, obj_id: str, offer: Offer, buffers: list[torch.Tensor] | None) -> None:
        if buffers is None:
            specs = zip(offer.tensor_meta, offer.devices, strict=True)
            buffers = [torch.empty(shape, dtype=dtype, device=device) for (shape, dtype), device in specs]
        super().__init__(obj_id, list(buffers))
        self._node, self._address = node, offer.address

    def start(self) -> None:
        if self._op is None and self.tensors:
            # The offer is older than its description, so a source or a key that is absent will not come.
            self._op = self._node.get_async(self._address, self.obj_id, out=self.tensors, timeout=0)

    def cancel(self) -> None:
        if self._op is not None:
            self._op.cancel()

    def finish(self, timeout: float | None) -> list[torch.Tensor]:
        self.start()
        try:
            if self._op is not None:
                self._op.result(timeout)
        except Pending:
            self.cancel()
            raise Timeout(
                f"Ray's object {self.obj_id} has not arrived from {self._address} in time",
                reason="copy_unfinished",
                peer=self._address,
            ) from None
        except Error as error:
            raise _in_rays_terms(error) from None
        return list(self.tensors)

    def __del__(self) -> None:
        """Ray drops the other reads of a `ray.get` when one fails."""
        if self._op is not None:
            with contextlib.suppress(Unavailable):  # In a forked child.
                self._op.cancel_async()


def _in_rays_terms(error: Error) -> Error:
    kind: type[Error]
    if isinstance(error, Refused) and error.reason in ("stranger", "token"):
        kind, hint = Refused, _TOKEN_HINT
    elif isinstance(error, NotFound):
        kind, hint = Expired, "Ray has freed the object, or its actor has restarted"
    elif isinstance(error, Timeout):  # Ray would report any TimeoutError as the end of its own wait.
        kind, hint = PeerLost, "the process that made the object has ended, hangs or cannot be reached"
    else:
        return error
    return kind(error.detail, reason=error.reason, peer=error.peer, hint=hint)
