"""Finds the nodes of this host by their Unix sockets. Each admits the command like any other caller."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import towline
from towline import _core
from towline.cli.inspection import CURES, Obstacle, Reading, at_once, decode

_CURES = CURES | {"silent": "The process may be frozen. If it is only busy, try a longer --timeout."}


class Neighbour(NamedTuple):
    pid: int | None
    """None for a process of another PID namespace."""
    process: str
    found: Reading | Obstacle

    def to_json(self) -> dict[str, Any]:
        process = {"pid": self.pid, "process": self.process}
        if isinstance(self.found, Obstacle):
            return process | self.found.to_json()
        return process | {"ok": True, "address": self.found.stats.address, "stats": self.found.everything}


def find(timeout: float) -> list[Neighbour]:
    """In the order of their processes."""
    nodes = at_once(functools.partial(_visit, timeout=timeout), sorted(_core.find_neighbours()))
    return sorted(filter(None, nodes), key=lambda node: node.pid or 0)


def _visit(incarnation: int, timeout: float) -> Neighbour | None:
    pid, report = _core.inspect_neighbour(incarnation, {"peer_timeout": str(timeout)})
    name = _process_name(pid)
    try:
        if isinstance(report, towline.Error):
            raise report
        return Neighbour(pid or None, name, decode(report))
    except towline.Error as error:
        if error.reason == "unreachable":  # The node has ended.
            return None
        owner = f"process {pid} ({name or 'unknown'})" if pid else "a process whose id is hidden"
        return Neighbour(pid or None, name, Obstacle.of(f"a node of {owner}", error, _CURES))


def _process_name(pid: int) -> str:
    """The program, or Python's script or module. Other arguments may hold secrets."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return ""
    # A title that a process has set, as vLLM's do, is one word.
    program, *arguments = map(os.path.basename, (words[0].partition(" ")[0], *words[1:3]))
    if program.startswith("python"):
        match arguments:
            case ["-m", module]:
                return module
            case [script, *_] if script and not script.startswith("-"):
                return script
    return program
