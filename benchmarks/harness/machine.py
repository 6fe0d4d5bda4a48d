"""What a run's figures depend on, besides the code, and what it takes of the machine."""

import contextlib
import ctypes
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError

MOONCAKE, NIXL = "mooncake-transfer-engine-non-cuda", "nixl-cu12"

_SOURCES = Path(__file__).resolve().parents[2] / "src"


def describe() -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    facts = {
        "CPU": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "load at the start": f"{os.getloadavg()[0]:.2f}",
        "Linux": platform.release(),
        "the peers' congestion control": _read("/proc/sys/net/ipv4/tcp_congestion_control") or "unknown",
        "Python": platform.python_version(),
    }
    for package in "towline", MOONCAKE, NIXL:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def in_one_line(facts: Mapping[str, object]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts.items()) + "."


def spare_memory() -> int:
    """The bytes that are available, within the limit of a container."""
    (kib,) = re.findall(r"^MemAvailable:\s+(\d+)", _read("/proc/meminfo"), re.MULTILINE)
    limit = _read("/sys/fs/cgroup/memory.max")
    return min(int(kib) * 1024, int(limit)) if limit.isdigit() else int(kib) * 1024


def load_library(source: str) -> ctypes.CDLL:
    """Compiles C++, which may include files of `src/`, and loads it into this process."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O3", "-shared", "-fPIC", "-pthread"]
        command = [*compiler, f"-I{_SOURCES}", "-xc++", "-", "-o", library]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BenchmarkError(f"cannot compile a probe: {done.stderr[:300]}")
        return ctypes.CDLL(library)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
