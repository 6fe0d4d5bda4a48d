"""What the drop-ins and the connectors share."""

import functools
import ipaddress
import logging
import os
from typing import Any

from towline._arguments import whole_number
from towline._errors import InvalidArgument
from towline._node import Node

_log = logging.getLogger("towline")


@functools.cache
def warn_once(message: str, log: logging.Logger = _log) -> None:
    log.warning("%s", message)


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def split_host(name: str) -> tuple[str, int]:
    """Reads "host", "host:port" or "host:port:npu_0", where the host may be IPv6. No port gives 0."""
    name = name.strip().removeprefix("tcp://")
    if name.startswith("["):
        host, _, rest = name[1:].partition("]")
        rest = rest.removeprefix(":")
    elif ip_address(name):
        host, rest = name, ""
    elif ip_address(name.rpartition(":")[0]):
        host, _, rest = name.rpartition(":")
    else:
        host, _, rest = name.partition(":")
    port = whole_number(rest.partition(":")[0].strip() or "0")
    if port is None or port > 65535:
        raise InvalidArgument(f"the port in {name!r} is not a number up to 65535")
    return host.strip(), port


def open_node(*, expects_rdma: bool = False, **options: Any) -> Node:
    """Like the engines that it stands for, it only warns of an open port, and of RDMA that it cannot have."""
    node = _open_to_anyone(options)
    status = node.stats()["rdma"]
    is_lacking = status.startswith("unavailable") and not status.startswith("unavailable: transport is")
    if expects_rdma and is_lacking and not _chooses_nics(options):
        warn_once(f"the protocol is rdma, but RDMA is {status}. Using shared memory on this host, else TCP")
    return node


def _open_to_anyone(options: dict[str, Any]) -> Node:
    try:
        return Node(**options)
    except InvalidArgument as error:
        is_chosen = options.get("allow_anonymous") is not None or is_set("TOWLINE_ALLOW_ANONYMOUS")
        if is_chosen or "allow_anonymous" not in str(error):
            raise
    node = Node(**{**options, "allow_anonymous": True})
    _log.warning(
        "any host that reaches %s can read and write what this process shares there; set the same "
        "TOWLINE_TOKEN on all peers, or TOWLINE_ALLOW_ANONYMOUS=1 on a trusted network",
        node.address,
    )
    return node


def _chooses_nics(options: dict[str, Any]) -> bool:
    """Then the node has said itself why RDMA is off."""
    variables = "TOWLINE_DEVICE_NAME", "RDMA_DEVICE_NAME", "TOWLINE_GID_INDEX"
    is_given = options.get("device_name") or options.get("gid_index") is not None
    return bool(is_given) or any(map(is_set, variables))
