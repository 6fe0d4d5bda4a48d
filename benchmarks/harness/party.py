"""A worker with a node, which knows what its process has used. This does without NumPy."""

import ctypes
import gc
import re
import resource
import time
from pathlib import Path

import towline
from benchmarks.harness import routes

_RESET_PEAK = "5"


def _status(field: str) -> int:
    (number,) = re.findall(rf"^{field}:\s+(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(number)


class Party:
    def __init__(self, options: routes.Options) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.options = options
        # A pool that took its memory from its first use would do so while it is measured.
        self.node = towline.Node(**{"prefault": True, **options})
        self.address = self.node.address
        self.offers: list[towline.Op] = []
        # A collection would fall inside a timed call.
        gc.disable()

    def settle(self) -> None:
        while self.offers:
            self.offers.pop().result()

    def confirm(self, route: str) -> None:
        routes.confirm(self.node.stats(), route)

    def mark_level(self) -> None:
        # Growth could otherwise hide in heap that is free but still resident.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
        self._level = _status("VmRSS")

    def peak_growth(self) -> int:
        return (_status("VmHWM") - self._level) * 1024

    def threads(self) -> int:
        return _status("Threads")

    def cpu_seconds(self) -> float:
        return time.process_time()
