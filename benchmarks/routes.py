"""Proof that Towline's bytes took the route that a row is named for, and not a fallback."""

from collections.abc import Mapping
from typing import Any

from benchmarks.errors import BenchmarkError

_MAX_INLINE = 64 << 10


def expect(tally: dict[str, int], bulk_route: str, size: int) -> None:
    route = "inline" if size <= _MAX_INLINE else bulk_route
    tally[route] = tally.get(route, 0) + size


def confirm(stats: Mapping[str, Any], tally: Mapping[str, int]) -> None:
    if stats["bytes_by_route"] != tally:
        reasons = "; ".join(peer["reason"] for peer in stats["peers"].values())
        raise BenchmarkError(f"bytes moved by {stats['bytes_by_route']}, and not by {tally}: {reasons}")


def confirm_route(stats: Mapping[str, Any], bulk_route: str) -> None:
    """For a side that is not told what it receives."""
    moved = stats["bytes_by_route"]
    confirm(stats, {route: moved[route] for route in ("inline", bulk_route) if route in moved})
