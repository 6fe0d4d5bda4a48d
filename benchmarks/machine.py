"""What a run's figures depend on, besides the code."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

_PACKAGES = ("towline", "mooncake-transfer-engine-non-cuda", "nixl-cu12")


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
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
