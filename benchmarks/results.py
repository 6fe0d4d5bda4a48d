"""All that a run found, as plain data: measured, read from files, merged over runs, and printed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import rich.box
import rich.console
import rich.table

from benchmarks.cases import (
    backlog,
    beside,
    fanout,
    first,
    footprint,
    frozen,
    growth,
    handles,
    instructions,
    link,
    readers,
    relay,
    reread,
    scatter,
    speed,
    streams,
    strided,
)
from benchmarks.harness import machine
from benchmarks.harness.case import Plan, Record, Table
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import MIB

# By their keys in the results. Each can `run` a plan, and make `tables` of what that returned.
_ALONE = (
    strided,
    fanout,
    relay,
    streams,
    link,
    beside,
    first,
    reread,
    handles,
    footprint,
    backlog,
    scatter,
    frozen,
    growth,
    readers,
    instructions,
)
PARTS: Mapping[str, Any] = {
    "speed": speed,
    **{each.__name__.rpartition(".")[2]: each.CASE for each in _ALONE},
}


def measure(parts: Sequence[str], plan: Plan) -> Record:
    return {
        "machine": machine.describe(),
        "plan": {"memory in MiB": plan.memory // MIB, "rounds": plan.rounds, "passes": plan.passes},
        **{key: part.run(plan) for key, part in PARTS.items() if key in parts},
    }


def load(paths: Sequence[Path]) -> Record:
    """The median of the runs that were saved at `paths`."""
    runs = [_read(path) for path in paths]
    if any(run["plan"] != runs[0]["plan"] for run in runs):
        raise BenchmarkError("the runs differ in --memory, --rounds or --passes")
    merged: Record = _merge(runs)
    if len(runs) > 1:
        merged["plan"]["runs, of which each figure is the median"] = len(runs)
    return merged


def _read(path: Path) -> Record:
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from error
    if not isinstance(run, dict) or not {"machine", "plan"} <= run.keys():
        raise BenchmarkError(f"{path} is not a saved run")
    return run


def _merge(values: Sequence[Any]) -> Any:
    """An error in any run stays in the result."""
    sample = values[0]
    if isinstance(sample, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _merge([value[key] for value in values if key in value]) for key in keys}
    if isinstance(sample, list):
        return [item for value in values for item in value]
    if isinstance(sample, str):
        return " / ".join(dict.fromkeys(values))
    if isinstance(sample, bool):
        return all(values)
    return sample if len(set(values)) == 1 else median(values)


def show(found: Record, *, markdown: bool) -> None:
    print(machine.in_one_line(found["machine"] | found["plan"]))
    for table in (table for key, part in PARTS.items() if key in found for table in part.tables(found[key])):
        if table.rows:
            print(f"\n{table.caption}\n")
            print(table.markdown()) if markdown else _print_aligned(table)


def _print_aligned(table: Table) -> None:
    aligned = rich.table.Table(*table.header, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for cells in table.rows:
        aligned.add_row(*cells)
    # Wider than any table, so that no figure is folded or cut short.
    rich.console.Console(width=400).print(aligned)


def failures(record: Record, path: Sequence[str] = ()) -> Iterator[str]:
    if "error" in record:
        yield f"{' '.join(path)}: {record['error']}"
    for key, value in record.items():
        if isinstance(value, dict):
            yield from failures(value, [*path, key])
