"""Prints results as tables, for a terminal or as Markdown."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rich.box
import rich.console
import rich.table

from benchmarks import backlog, frozen, growth, scatter
from benchmarks.footprint import MAX_ADDED_BYTES, MAX_IDLE_SHARE
from benchmarks.results import Record
from benchmarks.workloads import MIB, Workload

_VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


def show(results: Record, workloads: Sequence[Workload], *, markdown: bool) -> None:
    settings = "; ".join(f"{name}: {value}" for name, value in (results["machine"] | results["plan"]).items())
    print(f"{settings}.")
    for table in _tables(results, workloads):
        if table.rows:
            print(f"\n{table.caption}\n")
            (_print_markdown if markdown else _print_aligned)(table)


def _tables(results: Record, workloads: Sequence[Workload]) -> Iterator[Table]:
    labels = [workload.label for workload in workloads]
    engines = results["speed"]
    yield Table(
        "Time for a call, or GB/s (CPU seconds per GB); the setup that counts; the spread of its rounds:",
        ["Engine", *labels],
        [[record["label"], *(_speed(record, each) for each in workloads)] for record in engines.values()],
    )
    yield Table(
        "Towline's speed over the peer's. The target is at least 1 for large tensors:",
        ["Engine", "Against", *labels, "Target"],
        [
            [
                engines[record["ours"]]["label"],
                engines[record["theirs"]]["label"],
                *(f"{record['ratios'][each.key]:.2f}" if record["ratios"] else "-" for each in workloads),
                _VERDICTS[record["met"]] if record["is_target"] else "none",
            ]
            for record in results["comparisons"]
        ],
    )
    yield Table(
        f"A node after bulk transfers. The targets are under {MAX_IDLE_SHARE:.0%} of a core "
        f"and under {MAX_ADDED_BYTES // MIB} MiB:",
        ["Path", "Idle CPU", "Memory beyond the pools", "Target"],
        [[record["label"], *_footprint(record)] for record in results["footprint"].values()],
    )
    yield Table(
        f"The median push of {backlog.ITEM_BYTES // 1024} KiB, by the deliveries outstanding. The target is "
        f"a ratio of at most {backlog.MAX_RATIO} between {backlog.MANY:,} and {backlog.FEW}:",
        ["Path", "With few", "With many", "Ratio", "Target"],
        [[record["label"], *_backlog(record)] for record in results["backlog"].values()],
    )
    yield Table(
        f"Pages of {scatter.PAGE_BYTES // 1024} KiB, scattered on both sides. The target is under "
        f"{scatter.MAX_EXTRA_BYTES // MIB} MiB of extra memory for {scatter.PAGES:,} pages:",
        ["Path", "Layers x pages", "Extra memory", "GB/s", "Target"],
        [
            [record["label"], f"{record['layers']} x {record['pages_per_layer']:,}", *_scatter(record)]
            for record in results["scatter"].values()
        ],
    )
    yield Table(
        "The other peers' calls, without and with a frozen peer. The target is a ratio under "
        f"{frozen.MAX_RATIO} at p99:",
        ["Path", "Call", "Median, us", "p99, us", "Ratio", "Server's CPU, s", "Target"],
        [
            [record["label"], call, *_frozen(record, call)]
            for record in results["frozen"].values()
            for call in frozen.CALLS
        ],
    )
    yield Table(
        f"The usual work and {growth.FACTOR} times as much, with the ratio. The target is {growth.FACTOR}, "
        f"and up to {growth.MAX_RATIO:g} passes for noise:",
        ["Path", "Work", "Time, s", "CPU, s", "Memory, MiB", "Target"],
        [[record["label"], *_growth(record)] for record in results["growth"].values()],
    )


def _speed(record: Record, workload: Workload) -> str:
    if "error" in record:
        return "failed"
    figure = record["workloads"][workload.key]
    if workload.is_small:
        value = f"{figure['microseconds_per_call']:.0f} us"
    else:
        value = f"{figure['gb_per_second']:.2f} ({figure['cpu_seconds_per_gb']:.2f})"
    return f"{value}, {figure['setup']}, {figure['spread']:.0%}"


def _footprint(record: Record) -> list[str]:
    if "error" in record:
        return ["failed", "failed", _VERDICTS[None]]
    return [f"{record['idle_share']:.3%}", f"{record['added_bytes'] / MIB:.1f} MiB", _VERDICTS[record["met"]]]


def _backlog(record: Record) -> list[str]:
    if "error" in record:
        return ["failed", "failed", "-", _VERDICTS[None]]
    times = [
        f"{each['push_microseconds']:.0f} us with {each['deliveries']:,}"
        for each in (record["few"], record["many"])
    ]
    return [*times, f"{record['ratio']:.2f}", _VERDICTS[record["met"]]]


def _scatter(record: Record) -> list[str]:
    if "error" in record:
        return ["failed", "failed", _VERDICTS[None]]
    return [
        f"{record['extra_bytes'] / MIB:.1f} MiB",
        f"{record['gb_per_second']:.2f}",
        _VERDICTS[record["met"]],
    ]


def _frozen(record: Record, call: str) -> list[str]:
    if "error" in record:
        return ["failed", "failed", "-", "failed", _VERDICTS[None]]
    both, ratio = (record["healthy"], record["frozen"]), record["ratios"][call]
    return [
        *(
            " / ".join(f"{each[f'{kind}_microseconds'][call]:.0f}" for each in both)
            for kind in ("median", "p99")
        ),
        f"{ratio:.2f}",
        " / ".join(f"{each['server_cpu_seconds']:.2f}" for each in both),
        _VERDICTS[None if record["met"] is None else ratio < frozen.MAX_RATIO],
    ]


def _growth(record: Record) -> list[str]:
    if "error" in record:
        return [record["load"], "failed", "failed", "failed", _VERDICTS[None]]
    few, many = record["few"], record["many"]
    figures = [
        f"{few[name] / unit:.{digits}f} / {many[name] / unit:.{digits}f} ({record['ratios'][name]:.1f})"
        for name, unit, digits in (("seconds", 1, 3), ("cpu_seconds", 1, 3), ("extra_bytes", MIB, 1))
    ]
    return [f"{few['count']:,} / {many['count']:,} {record['load']}", *figures, _VERDICTS[record["met"]]]


def _print_markdown(table: Table) -> None:
    for cells in table.header, ["---"] * len(table.header), *table.rows:
        print(f"| {' | '.join(cells)} |")


def _print_aligned(table: Table) -> None:
    aligned = rich.table.Table(*table.header, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for cells in table.rows:
        aligned.add_row(*cells)
    # Wider than any table, so that no figure is folded or cut short.
    rich.console.Console(width=200).print(aligned)
