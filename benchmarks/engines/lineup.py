"""The engines, their settings, and which is compared with which."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.engines.limits import HOST, POOL, TCP
from benchmarks.harness.routes import ONE_HOST


@dataclass(frozen=True)
class Setup:
    """One way to run an engine."""

    name: str
    # A subclass of Engine, as "module:class".
    adapter: str
    writes: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # For Towline, the routes that bulk data may take.
    route: str = ""
    # If the memory lies on a GPU: its kind, of those in gpu_memory.ALLOCATORS.
    gpu_memory: str = ""

    @property
    def has_token(self) -> bool:
        return "token" in self.options or "TOWLINE_TOKEN" in self.variables


@dataclass(frozen=True)
class Contender:
    """A row of the results. A peer counts at the best of its setups, and Towline at the worst."""

    key: str
    label: str
    # The limit that it stands beside.
    path: str
    setups: tuple[Setup, ...]
    # Which of each workload's `Targets` it must reach.
    target: str = ""
    # For a native row, the drop-in by whose reads its small gets are judged instead.
    drop_in: str = ""

    @property
    def is_ours(self) -> bool:
        return bool(self.setups[0].route)

    @property
    def arena(self) -> str:
        """Those that are compared with each other have the same."""
        return TCP if self.path == TCP else HOST

    @property
    def rivals(self) -> list[str]:
        return [each.key for each in CONTENDERS if each.arena == self.arena and not each.is_ours]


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

_DROP_IN, _FORCE_TCP = "mooncake:DropIn", {"MC_FORCE_TCP": "1"}
# A token turns TLS on. Nothing else can reach the benchmark's namespace.
_TOKEN = "benchmark"


def _for_nixl(key: str, label: str, path: str, target: str, **variables: str) -> Contender:
    setups = _both_ways("nixl:DropIn", variables, "stream" if path == TCP else ONE_HOST)
    return Contender(f"for-nixl-{key}", f"Drop-in for NIXL, {label}", path, setups, target)


# Those with the closest targets come first in each arena, as only so many may fit in memory together.
CONTENDERS = (
    Contender("towline-tcp", "Towline, TCP", TCP, _towline("stream", transport="tcp"), "tcp", "drop-in-tcp"),
    Contender("drop-in-tcp", "Drop-in, TCP", TCP, _both_ways(_DROP_IN, _FORCE_TCP, "stream"), "tcp"),
    _for_nixl("tcp", "TCP", TCP, "nixl", TOWLINE_TRANSPORT="tcp"),
    Contender("nixl-tcp", "NIXL, TCP", TCP, _both_ways("nixl:Nixl", {"UCX_TLS": "tcp"})),
    Contender("towline-tls", "Towline, TLS", TCP, _towline("stream", transport="tcp", token=_TOKEN), "tls"),
    Contender(
        "drop-in-tls",
        "Drop-in, TLS",
        TCP,
        _both_ways(_DROP_IN, {**_FORCE_TCP, "TOWLINE_TOKEN": _TOKEN}, "stream"),
        "tls",
    ),
    _for_nixl("tls", "TLS", TCP, "", TOWLINE_TRANSPORT="tcp", TOWLINE_TOKEN=_TOKEN),
    Contender("mooncake", "Mooncake, TCP, tuned", TCP, _both_ways("mooncake:Mooncake", _MOONCAKE_TUNED)),
    Contender("towline-host", "Towline, one host", HOST, _towline(ONE_HOST), "host", "drop-in-host"),
    Contender("drop-in-host", "Drop-in, one host", HOST, _both_ways(_DROP_IN, {}, ONE_HOST), "host"),
    _for_nixl("host", "one host", HOST, "nixl"),
    Contender("nixl-host", "NIXL, one host", HOST, _both_ways("nixl:Nixl", {})),
    # Freed from reporting a peer's failure, UCX can choose faster paths within a host.
    Contender(
        "nixl-tuned",
        "NIXL, one host, tuned",
        HOST,
        _both_ways("nixl:Nixl", {}, ucx_error_handling_mode="none"),
    ),
    Contender("towline-ring", "Towline, shared ring", HOST, _towline("ring", isolate=True)),
    Contender("towline-pool", "Towline, pool to pool", POOL, _towline("mapped", "TowlineInPool")),
)


def _on_gpu(setups: tuple[Setup, ...], memory: str = "allocated") -> tuple[Setup, ...]:
    return tuple(replace(setup, gpu_memory=memory) for setup in setups)


GPU_TOWLINE, GPU_NIXL = "Towline, registered memory", "NIXL"
# A row for each, which counts at the best of its setups.
GPU_ROWS = {
    GPU_TOWLINE: _on_gpu(_towline("cuda_ipc", "RegisteringTowline", pool=0)),
    GPU_NIXL: _on_gpu(_both_ways("nixl:Nixl", {})),
    "Towline, driver-mapped memory": _on_gpu(_towline("cuda_ipc", pool=0), "mapped"),
    "NIXL, driver-mapped memory": _on_gpu(_both_ways("nixl:Nixl", {}), "mapped"),
    "Drop-in": _on_gpu(_both_ways(_DROP_IN, {}, "cuda_ipc")),
    "Drop-in for NIXL": _on_gpu(_both_ways("nixl:DropIn", {}, "cuda_ipc")),
    "Mooncake, CUDA IPC": _on_gpu(
        _both_ways("mooncake:Mooncake", {"MC_INTRANODE_NVLINK": "1"}, protocol="nvlink_intra")
    ),
    "Towline, staged on the GPU": _on_gpu(_towline("cuda_staged", pool=0)),
    "Towline, TCP": _on_gpu(_towline("stream", pool=0, transport="tcp")),
    "NIXL, TCP": _on_gpu(_both_ways("nixl:Nixl", {"UCX_TLS": "tcp,cuda_copy"})),
}
