"""The engines, their settings, and which is compared with which."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Setup:
    """One way to run an engine."""

    name: str
    # A subclass of Engine, as "module:class".
    adapter: str
    writes: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # For Towline, the route that bulk data must take.
    route: str = ""


@dataclass(frozen=True)
class Contender:
    """A row of the results. For each workload, it is judged by the best of its setups, or the slowest."""

    key: str
    label: str
    setups: tuple[Setup, ...]
    by_slowest: bool = False


class Comparison(NamedTuple):
    """The keys of two contenders, and whether Towline must be at least as fast on large tensors."""

    ours: str
    theirs: str
    is_target: bool


def _towline(route: str, adapter: str = "Towline", **options: object) -> tuple[Setup, ...]:
    return (Setup("get", f"benchmarks.engines.towline:{adapter}", options=options, route=route),)


def _both_ways(
    adapter: str, variables: Mapping[str, str], route: str = "", **options: str
) -> tuple[Setup, ...]:
    return tuple(
        Setup(name, f"benchmarks.engines.{adapter}", name == "write", variables, options, route)
        for name in ("read", "write")
    )


_MOONCAKE_TUNED = {
    # Without this, Mooncake takes RDMA wherever it finds a device.
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": "8",
    "MC_TCP_SLICE_SIZE": "524288",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}

CONTENDERS = (
    Contender("towline-tcp", "Towline, TCP", _towline("stream", transport="tcp")),
    Contender("mooncake", "Mooncake, TCP, tuned", _both_ways("mooncake:Mooncake", _MOONCAKE_TUNED)),
    Contender("nixl-tcp", "NIXL, TCP", _both_ways("nixl:Nixl", {"UCX_TLS": "tcp"})),
    Contender("towline-host", "Towline, one host", _towline("attach")),
    Contender("nixl-host", "NIXL, one host", _both_ways("nixl:Nixl", {})),
    # Freed from reporting a peer's failure, UCX can choose faster paths within a host.
    Contender(
        "nixl-tuned", "NIXL, one host, tuned", _both_ways("nixl:Nixl", {}, ucx_error_handling_mode="none")
    ),
    Contender("towline-pool", "Towline, pool to pool", _towline("mapped", "TowlineInPool")),
    Contender("towline-ring", "Towline, shared ring", _towline("ring", isolate=True)),
    Contender(
        "drop-in-tcp",
        "Drop-in, TCP",
        _both_ways("mooncake:DropIn", {"MC_FORCE_TCP": "1"}, "stream"),
        by_slowest=True,
    ),
    Contender(
        "drop-in-host", "Drop-in, one host", _both_ways("mooncake:DropIn", {}, "attach"), by_slowest=True
    ),
)

COMPARISONS = (
    Comparison("towline-tcp", "mooncake", is_target=True),
    Comparison("towline-tcp", "nixl-tcp", is_target=False),
    Comparison("towline-host", "nixl-host", is_target=True),
    Comparison("towline-host", "nixl-tuned", is_target=True),
    Comparison("towline-pool", "nixl-tuned", is_target=False),
    Comparison("towline-ring", "nixl-tuned", is_target=False),
    Comparison("drop-in-tcp", "mooncake", is_target=True),
    Comparison("drop-in-host", "nixl-tuned", is_target=True),
)
