"""What Mooncake's variables and the arguments of its `initialize` ask for."""

import math
import os
import pathlib

import towline
from towline.compat._vendors import warn_once

_DEFAULT_TIMEOUT, _SHORTEST_TIMEOUT = 30.0, 5.0
_DEFAULT_PORTS = 15000, 17000

# By protocol: the hardware, and the build of Mooncake that drives it.
_ASCEND = "Ascend devices", "mooncake-transfer-engine-npu"
FOREIGN_HARDWARE = {
    "ascend": _ASCEND,
    "ascend_direct": _ASCEND,
    "efa": ("EFA", "a build of mooncake-transfer-engine with EFA"),
    "cxi": ("Slingshot", "a build of mooncake-transfer-engine with CXI"),
    "hip": ("AMD GPUs", "a build of mooncake-transfer-engine with ROCm"),
    "xgmi": ("AMD GPUs", "a build of mooncake-transfer-engine with ROCm"),
    "musa": ("Moore Threads GPUs", "mooncake-transfer-engine-musa"),
    "nvlink": ("NVLink", "mooncake-transfer-engine"),
    "nvlink_intra": ("NVLink", "mooncake-transfer-engine"),
}


def timeout() -> float:
    return max(_number("MC_TRANSFER_TIMEOUT", _DEFAULT_TIMEOUT), _SHORTEST_TIMEOUT)


def forces_tcp() -> bool:
    """Any value counts, even 0."""
    return "MC_FORCE_TCP" in os.environ


def ports() -> str:
    """A bound that is left out gives way to the other."""
    lowest, highest = _DEFAULT_PORTS
    low, high = int(_number("MC_MIN_RPC_PORT", 0)), int(_number("MC_MAX_RPC_PORT", 0))
    high = high or (highest if low <= highest else min(low + highest - lowest, 65535))
    low = low or (lowest if lowest <= high else max(high - highest + lowest, 1))
    if not 1 <= low <= high <= 65535:
        warn_once(
            f"MC_MIN_RPC_PORT={low} and MC_MAX_RPC_PORT={high} are no range; using {lowest} to {highest}"
        )
        low, high = _DEFAULT_PORTS
    return f"{low}-{high}"


def check_metadata_server(server: str) -> None:
    if server.strip().upper() != "P2PHANDSHAKE":
        raise towline.InvalidArgument(
            f"Towline uses no metadata server, so it cannot use {server!r}; pass 'P2PHANDSHAKE', "
            "and name each peer as 'host:port' with the port from its get_rpc_port()"
        )


def warn_of_rdma() -> None:
    has_nic = any(pathlib.Path("/sys/class/infiniband").glob("*"))
    why = "Towline has no RDMA transport" if has_nic else "this machine has no RDMA NIC"
    warn_once(f"the protocol is rdma, but {why}; using shared memory on this host, and TCP to others")


def _number(name: str, default: float) -> float:
    """Mooncake runs on with a value that it cannot read, so that is no error here either."""
    text = os.environ.get(name, "").strip()
    try:
        number = float(text.lower().removesuffix("s") or default)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    warn_once(f"{name}={text!r} is not a number, and is ignored")
    return default
