"""What Mooncake's variables and the arguments of its `initialize` ask for."""

import math
import os
from typing import Any

import towline
from towline._adapting import warn_once
from towline._arguments import whole_number
from towline._variables import is_set, variable
from towline.compat._log import log, warn_of_ignored

_DEFAULT_TIMEOUT, _SHORTEST_TIMEOUT = 30.0, 5.0
_DEFAULT_PORTS = 15000, 17000

# By setting: its highest value, and Mooncake's variables in the order in which it reads them.
_FABRIC = {
    "gid_index": (255, ["MC_GID_INDEX", "NCCL_IB_GID_INDEX"]),
    "traffic_class": (255, ["MC_IB_TC"]),
    "service_level": (15, ["MC_IB_SL"]),
    "pkey_index": (255, ["MC_PKEY_INDEX"]),
}

# These have an effect here, ask for what Towline does anyway, or belong to Mooncake's store.
_KNOWN = (
    *(name for _, names in _FABRIC.values() for name in names),
    *(f"MC_{end}_{spelling}_PORT" for end in ("MIN", "MAX") for spelling in ("RPC", "PRC")),
    *("MC_FORCE_MNNVL", "MC_FORCE_TCP", "MC_INTRANODE_NVLINK", "MC_TE_FILTERS", "MC_TRANSFER_TIMEOUT"),
    *("MC_LEGACY_RPC_PORT_BINDING", "MC_USE_IPV6"),
    *("MC_MS_", "MC_STORE_"),
)


def check_variables() -> None:
    warn_of_ignored(("MC_",), _KNOWN)


def timeout() -> float:
    return max(_number("MC_TRANSFER_TIMEOUT", _DEFAULT_TIMEOUT), _SHORTEST_TIMEOUT)


def node_options(device_name: str) -> dict[str, Any]:
    """What Mooncake's variables ask of a node, but for the settings whose TOWLINE_ variable is set."""
    options: dict[str, Any] = {"device_name": _nics(device_name) or None}
    if "MC_FORCE_TCP" in os.environ and not is_set("TOWLINE_TRANSPORT"):  # Any value counts, even 0.
        options["transport"] = "tcp"
    for setting, (highest, names) in _FABRIC.items():
        name = next(filter(is_set, names), None)
        if name is None or is_set(f"TOWLINE_{setting.upper()}"):
            continue
        text = variable(name)
        number = whole_number(text)
        if number is not None and number <= highest:
            options[setting] = number
        elif text != "-1":
            warn_once(f"{name}={text!r} is not a number from 0 to {highest}, and is ignored", log)
    return options


def port_variables() -> list[str]:
    """Those of the lowest and the highest port. Mooncake falls back on an older spelling of each."""
    spellings = ((f"MC_{end}_RPC_PORT", f"MC_{end}_PRC_PORT") for end in ("MIN", "MAX"))
    return [next(filter(is_set, names), names[0]) for names in spellings]


def ports() -> str:
    """A bound that is left out gives way to the other."""
    lowest, highest = _DEFAULT_PORTS
    low_name, high_name = port_variables()
    low, high = int(_number(low_name, 0)), int(_number(high_name, 0))
    high = high or (highest if low <= highest else min(low + highest - lowest, 65535))
    low = low or (lowest if lowest <= high else max(high - highest + lowest, 1))
    if not 1 <= low <= high <= 65535:
        warn_once(f"{low_name}={low} and {high_name}={high} are no range; using {lowest} to {highest}", log)
        low, high = _DEFAULT_PORTS
    return f"{low}-{high}"


def check_metadata_server(server: str) -> None:
    if server.strip().upper() != "P2PHANDSHAKE":
        raise towline.InvalidArgument(
            f"Towline uses no metadata server, so it cannot use {server!r}",
            reason="bad_setting",
            hint="pass 'P2PHANDSHAKE', and name each peer as 'host:port' "
            "with the port from its get_rpc_port()",
        )


def _nics(device_name: str) -> list[str]:
    """Mooncake uses the NICs that pass both its argument and MC_TE_FILTERS."""
    filters = "" if is_set("TOWLINE_DEVICE_NAME") else variable("MC_TE_FILTERS")
    named, allowed = (text.replace(",", " ").split() for text in (device_name, filters))
    both = [nic for nic in named if nic in allowed]
    if named and allowed and not both:
        warn_once(f"MC_TE_FILTERS={filters!r} allows none of {device_name!r}, and is ignored", log)
    return both or named or allowed


def _number(name: str, default: float) -> float:
    """Mooncake runs on with a value that it cannot read, so that is no error here either."""
    text = variable(name)
    try:
        number = float(text.lower().removesuffix("s") or default)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    warn_once(f"{name}={text!r} is not a number, and is ignored", log)
    return default
