"""What the drop-ins and the connectors share."""

import functools
import logging
from typing import Any

from towline._errors import Error, about
from towline._node import Node
from towline._op import Op
from towline._text import printable
from towline._variables import variable

_log = logging.getLogger("towline")


@functools.cache
def warn_once(message: str, log: logging.Logger = _log) -> None:
    log.warning("%s", message)


def error_of(op: Op, timeout: float = 0) -> Error | None:
    """None if the operation has succeeded, and `Pending` if it has not ended within `timeout`."""
    try:
        op.result(timeout)
    except Error as error:
        return error.with_traceback(None)  # That would keep the caller's frame, and so its tensors, alive.
    return None


def open_client(**options: Any) -> Node:
    """A node that only calls others. The settings of an address and a pool are meant for the main node."""
    own: dict[str, Any] = {"listen": "127.0.0.1:0", "advertise": "", "pool": 0, "device": "cpu"}
    return Node(**options | own)


def open_node(*, expects_rdma: bool = False, **options: Any) -> Node:
    """Like the engines that it stands for, it only warns of RDMA that it cannot have."""
    node = Node(**options)
    stats = node.stats()
    if expects_rdma and stats["rdma_problem"] and not stats["nics"] and not _chooses_nics(options):
        warn_once(
            f"the protocol is rdma, but RDMA is {stats['rdma']}. Using shared memory on this host, else TCP"
        )
    try:
        serve_metrics()
    except Error as error:  # Serving the model matters more.
        warn_once(str(error))
    return node


def serve_metrics() -> None:
    """Does nothing unless TOWLINE_METRICS_LISTEN is set."""
    if listen := variable("TOWLINE_METRICS_LISTEN"):
        from towline import metrics  # noqa: PLC0415 - slow to import.

        try:
            metrics.serve(printable(listen))
        except Error as error:
            raise about("TOWLINE_METRICS_LISTEN", error) from None


def _chooses_nics(options: dict[str, Any]) -> bool:
    """Then the node has said itself why RDMA is off."""
    nics = options.get("device_name") or variable("TOWLINE_DEVICE_NAME") or variable("RDMA_DEVICE_NAME")
    gid = variable("TOWLINE_GID_INDEX") if options.get("gid_index") is None else options["gid_index"]
    return bool(nics) or str(gid).strip().isdecimal()
