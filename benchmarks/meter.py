"""What a worker's process has used: CPU time, and the growth of its resident memory."""

import ctypes
import re
import time
from pathlib import Path

_RESET_PEAK = "5"


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kib) * 1024


class Metered:
    _level = 0

    def mark_level(self) -> None:
        # Growth could otherwise hide in heap that is free but still resident.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
        self._level = _status_bytes("VmRSS")

    def peak_growth(self) -> int:
        return _status_bytes("VmHWM") - self._level

    def cpu_seconds(self) -> float:
        return time.process_time()
