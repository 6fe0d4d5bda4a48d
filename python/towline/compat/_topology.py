"""The NICs of this machine, as the engines name and list them."""

import contextlib
import pathlib
from typing import Any

import towline
from towline._adapting import open_client
from towline._addresses import ip_address

SYS = pathlib.Path("/sys")


def usable_nics(options: dict[str, Any]) -> list[str]:
    """Those that a node with these options would use."""
    try:
        with open_client(**options) as node:
            return list(node.stats()["bytes_by_nic"])
    except towline.Unavailable:
        return []


def nics_at(host: str) -> list[str]:
    """The RoCE devices that have this IP address, which their GIDs tell."""
    wanted = ip_address(host if ":" in host else f"::ffff:{host}")
    found = set()
    for gid in SYS.glob("class/infiniband/*/ports/*/gids/*") if wanted else ():
        with contextlib.suppress(OSError):  # Some drivers refuse to read an empty entry.
            if ip_address(gid.read_text().strip()) == wanted:
                found.add(gid.parents[3].name)
    return sorted(found)


def by_numa_node(nics: list[str]) -> dict[str, list[list[str]]]:
    """For each node's memory, the NICs on that node and the others."""
    nodes = sorted(int(path.name[4:]) for path in SYS.glob("devices/system/node/node[0-9]*")) or [0]
    homes = {nic: _numa_node(nic) for nic in nics}
    return {
        f"cpu:{node}": [[nic for nic in nics if (homes[nic] == node) == near] for near in (True, False)]
        for node in nodes
    }


def _numa_node(nic: str) -> int:
    try:
        return int((SYS / "class/infiniband" / nic.partition(":")[0] / "device/numa_node").read_text())
    except (OSError, ValueError):
        return -1
