"""Towline moves tensors between processes, and a final status always frees the buffer."""

from towline._core import Tensor
from towline._errors import (
    Cancelled,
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

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "Error",
    "Expired",
    "InvalidArgument",
    "Node",
    "NotFound",
    "Op",
    "PeerLost",
    "Pending",
    "PoolFull",
    "Refused",
    "Tensor",
    "Timeout",
    "Unavailable",
    "Unfenced",
]

# So that tracebacks and help() show the names that users write.
for _name in __all__:
    globals()[_name].__module__ = __name__
