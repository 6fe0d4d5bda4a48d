"""What one agent knows of another: where it listens, which run of it that is, and what it has registered."""

import msgspec
import numpy as np

from towline.compat.nixl._descs import Rows
from towline.compat.nixl._errors import logged, nixlMismatchError

_NIXLS_OWN = b"nixlSerDes|"


class Regions:
    """The union of some rows' bytes. It never changes."""

    def __init__(self, rows: Rows) -> None:
        ordered = rows[np.argsort(rows[:, 0])]
        starts, ends = ordered[:, 0], np.maximum.accumulate(ordered[:, 0] + ordered[:, 1])
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        self._starts = np.concatenate([starts[:1], starts[gaps + 1]])
        # Before the first start, nothing is registered.
        self._ends = np.concatenate([np.zeros(1, np.uint64), ends[gaps], ends[-1:]])

    def __or__(self, other: "Regions") -> "Regions":
        return Regions(np.concatenate([self.rows, other.rows]))

    @property
    def rows(self) -> Rows:
        return np.stack([self._starts, self._ends[1:] - self._starts], axis=1)

    def first_outside(self, addresses: Rows, lengths: Rows) -> int | None:
        """The index of the first of these ranges that it does not have whole."""
        ends = self._ends[self._starts.searchsorted(addresses, "right")]
        is_outside = (lengths > 0) & ((addresses >= ends) | (lengths > ends - addresses))
        return int(is_outside.argmax()) if is_outside.any() else None


class Peer:
    def __init__(self, name: str, address: str, incarnation: int, regions: Regions | None) -> None:
        self.name, self.address, self.incarnation, self.regions = name, address, incarnation, regions

    def learn(self, more: "Peer") -> None:
        """Starts again if another thread has done the same meanwhile."""
        while (known := self.regions) is not None and more.regions is not None:
            merged = known | more.regions
            if self.regions is known:
                self.regions = merged
                return


class _Metadata(msgspec.Struct, tag="towline-nixl/1"):
    name: str
    address: str
    incarnation: int
    regions: bytes


def encode(peer: Peer, regions: Regions) -> bytes:
    return msgspec.msgpack.encode(
        _Metadata(peer.name, peer.address, peer.incarnation, regions.rows.tobytes())
    )


def decode(metadata: bytes) -> Peer:
    if _NIXLS_OWN in metadata[:32]:
        cause = "the peer runs NIXL itself, and this process runs Towline in its place. Both ends must switch"
        raise logged(nixlMismatchError, cause)
    try:
        found = msgspec.msgpack.decode(metadata, type=_Metadata)
        if not 0 < found.incarnation < 2**64:
            raise ValueError("it names no incarnation")
        regions = Regions(np.frombuffer(found.regions, np.uint64).reshape(-1, 2))
    except (msgspec.DecodeError, ValueError) as error:
        raise logged(nixlMismatchError, f"this is no agent's metadata: {error}") from None
    return Peer(found.name, found.address, found.incarnation, regions)
