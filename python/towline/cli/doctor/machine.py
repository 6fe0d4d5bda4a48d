"""The checks of this machine's paths."""

import contextlib
import resource
from collections.abc import Callable
from pathlib import Path

from towline import Error, _core
from towline.cli.doctor import trials
from towline.cli.doctor.finding import Finding, sentence
from towline.cli.doctor.trials import Result, Trial

_CAP_IPC_LOCK = 14
_TRIALS = {
    "tcp": Trial({"transport": "tcp"}),
    "shm": Trial({"transport": "shm"}),
    "attach": Trial({"transport": "shm", "attach_limit": "1GiB"}, from_pool=False),
    "rdma": Trial({"transport": "rdma"}),
}


def check_paths() -> list[Finding]:
    settings = {name: value for name, _, value, _ in _core.settings(True)}
    device = settings["device"].strip().lower()
    needs_gpu = device.startswith("cuda")
    on_gpu = {
        name: Trial({"transport": transport, "device": device if needs_gpu else "cuda"})
        for name, transport in (("cuda", "shm"), ("gpudirect", "rdma"))
    }
    results = trials.run(_TRIALS | on_gpu)
    rdma = results["rdma"]
    return [
        _tcp(results["tcp"]),
        _shared_memory(results["shm"], settings["transport"] == "shm"),
        _attach(results["attach"]),
        _rdma(rdma, settings["transport"] == "rdma"),
        *(Finding("nic", "ok", _describe_nic(**nic)) for nic in rdma.source.get("nics", [])),
        _locked_memory(_core.parse_size(settings["pool"]) if not needs_gpu else 0, rdma.could_start),
        _cuda(results["cuda"], needs_gpu),
        *(
            [_gpudirect(results["gpudirect"], rdma)]
            if rdma.could_start and results["cuda"].could_start
            else []
        ),
    ]


def _tcp(result: Result) -> Finding:
    if result.error:
        return Finding("tcp", "failed", result.error)
    return Finding("tcp", "ok", "a second process reads over loopback")


def _shared_memory(result: Result, is_required: bool) -> Finding:
    if result.error:
        return Finding("shared memory", "failed" if is_required else "warning", result.error)
    if result.route != "mapped":
        return Finding("shared memory", "warning", result.reason)
    return Finding("shared memory", "ok", "a second process maps the pool")


def _attach(result: Result) -> Finding:
    name = "cross-memory attach"
    if result.route == "attach":
        return Finding(name, "ok", "a second process reads the caller's own memory")
    detail = result.error or result.reason
    with contextlib.suppress(OSError):
        if (scope := Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()) != "0":
            detail += f" (kernel.yama.ptrace_scope is {scope})"
    return Finding(
        name,
        "absent",
        detail,
        "Towline works without it: such memory goes through a shared ring, with one more copy.",
    )


def _rdma(result: Result, is_required: bool) -> Finding:
    if not result.could_start:
        return _lacking("rdma", result, _core.check_rdma, is_required)
    if result.error:
        return Finding("rdma", "failed" if is_required else "warning", result.error)
    if problems := result.source["rdma_problem"]:
        return Finding("rdma", "warning", f"a READ works, but: {problems}")
    return Finding("rdma", "ok", f"a READ between two processes works: {result.reason}")


def _describe_nic(name: str, kind: str, gigabits: int, gid_index: int, gid: str) -> str:
    return f"{name}: {kind}, {f'{gigabits} Gb/s, ' if gigabits else ''}GID {gid_index} is {gid}"


def _locked_memory(pool: int, has_rdma: bool) -> Finding:
    name = "locked memory"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _may_lock_any():
        return Finding(name, "ok", "unlimited")
    size = _core.format_size(limit)
    if not has_rdma:
        return Finding(name, "ok", f"{size}, which matters only for RDMA")
    need = (
        f"less than the pool of {_core.format_size(pool)}"
        if limit < pool
        else "for the pool and registered memory"
    )
    cure = (
        "Run 'ulimit -l unlimited', or set LimitMEMLOCK=infinity for the container runtime. "
        "Memory past the limit is staged."
    )
    return Finding(name, "warning", f"{size}, {need}", cure)


def _may_lock_any() -> bool:
    """The capability counts only in the first user namespace."""
    with contextlib.suppress(OSError):
        status = Path("/proc/self/status").read_text(errors="replace")
        capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
        is_first = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
        return is_first and bool(capabilities >> _CAP_IPC_LOCK & 1)
    return False


def _cuda(result: Result, is_required: bool) -> Finding:
    if not result.could_start:
        return _lacking("cuda", result, _core.check_cuda, is_required)
    if result.error:
        return Finding("cuda", "failed" if is_required else "warning", result.error)
    device = result.source["pool_device"]
    if result.route != "cuda_ipc":
        why = result.source["cuda_problem"] or result.reason
        return Finding("cuda", "warning", f"a pool on {device} works, but not CUDA IPC: {why}")
    return Finding("cuda", "ok", f"a second process reads a pool on {device} through CUDA IPC")


def _gpudirect(result: Result, on_host: Result) -> Finding:
    name = "GPUDirect"
    if result.error:
        return Finding(name, "warning", result.error)
    known, device = on_host.source.get("rdma_problem", ""), result.source["pool_device"]
    problems = (
        each.removeprefix(known).lstrip(". ") for each in (result.source["rdma_problem"], result.rdma_problem)
    )
    problem = next(filter(None, problems), "")
    if result.route != "rdma" or problem:
        return Finding(
            name, "warning", f"a pool on {device} can be read over RDMA, but: {problem or result.reason}"
        )
    return Finding(name, "ok", f"a NIC reads a pool on {device}, and writes to another, without the host")


def _lacking(name: str, result: Result, check_device: Callable[[], None], is_required: bool) -> Finding:
    """The trial's own error speaks of its settings, which the user has not chosen."""
    detail, cure = result.error, ""
    try:
        check_device()
    except Error as error:
        detail, cure = error.detail, sentence(error.hint)
    return Finding(name, "failed" if is_required else "absent", detail, cure)
