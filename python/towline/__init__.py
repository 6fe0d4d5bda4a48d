"""Towline moves tensors between processes, and a final status always frees the buffer."""

from towline import _core, _log, _views  # noqa: F401 - the extension calls it, perhaps with no descriptor left.
from towline._converting import to_numpy, to_torch
from towline._core import Tensor
from towline._errors import (
    Cancelled,
    Corrupt,
    EndOfStream,
    Error,
    Expired,
    InvalidArgument,
    NotFound,
    PeerLost,
    Pending,
    PoolFull,
    Refused,
    Timeout,
    Unavailable,
    Unfenced,
)
from towline._node import Node
from towline._op import Op
from towline._pages import Pages, TensorSpec, pages
from towline._streams import StreamReader, StreamWriter
from towline._types import register_type
from towline._watch import Event, Watch

__version__ = _core.VERSION

_log.install_fallback()

__all__ = [
    "Cancelled",
    "Corrupt",
    "EndOfStream",
    "Error",
    "Event",
    "Expired",
    "InvalidArgument",
    "Node",
    "NotFound",
    "Op",
    "Pages",
    "PeerLost",
    "Pending",
    "PoolFull",
    "Refused",
    "StreamReader",
    "StreamWriter",
    "Tensor",
    "TensorSpec",
    "Timeout",
    "Unavailable",
    "Unfenced",
    "Watch",
    "pages",
    "register_type",
    "to_numpy",
    "to_torch",
]

# So that tracebacks and help() show the names that users write.
for _name in __all__:
    globals()[_name].__module__ = __name__
