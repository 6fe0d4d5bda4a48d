"""Runs Towline beside Mooncake, NIXL and the machine's limits, and judges its targets.

Exits with 0 if all was measured, 1 if an engine is missing or failed, and 2 if the run could not start.
"""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import manual, results
from benchmarks.cases import backlog, frozen, readers, scatter
from benchmarks.engines import limits
from benchmarks.engines.lineup import CONTENDERS
from benchmarks.harness import machine, namespace, pages
from benchmarks.harness.case import FULL_MEMORY, Plan, Record, announce
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import MIB, WORKLOADS
from loopback import require_loopback_only

# What a process of an engine may take beside the memory that it walks through.
_PROCESS_BYTES = 100 * MIB
_SPEED_PARTS = (
    "speed",
    "strided",
    "fanout",
    "relay",
    "streams",
    "link",
    "beside",
    "first",
    "reread",
    "handles",
)
_PARTS = (*_SPEED_PARTS, "footprint", "scale", "frozen", "growth", "readers", "instructions")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return kind(text)

    return number


def _parse() -> tuple[argparse.Namespace, Plan]:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    for flag, keys in (
        ("--engines", [*(contender.key for contender in CONTENDERS), limits.KEY]),
        ("--workloads", [workload.key for workload in WORKLOADS]),
    ):
        parser.add_argument(flag, nargs="+", choices=keys, default=keys, metavar="KEY", help=", ".join(keys))
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        default=_SPEED_PARTS,
        metavar="PART",
        help=f"{', '.join(_PARTS)} (default: up to {_SPEED_PARTS[-1]})",
    )
    parts.add_argument("--all", action="store_const", const=_PARTS, dest="only", help="run every part")
    parts.add_argument(
        "--from", nargs="+", type=Path, dest="saved", metavar="FILE", help="report the median of saved runs"
    )
    for flag, kind, default, meaning in (
        ("--memory", int, FULL_MEMORY // MIB, "MiB that tensors walk through in each process"),
        ("--rounds", int, 3, "rounds of the engines, and repeats in the other parts"),
        ("--passes", int, 2, "timed walks through the memory in each round"),
        ("--idle", float, 5, "seconds to watch an idle node"),
        ("--deliveries", int, backlog.MANY, "deliveries outstanding while pushes are timed"),
        ("--pages", int, scatter.PAGES, "scattered pages in one transfer"),
        (
            "--calls",
            int,
            frozen.TIMED,
            "calls of each kind that are timed beside a frozen peer, or beside bulk",
        ),
        ("--readers", int, readers.MANY, "peers that read from one node at once"),
        ("--usual", float, 1, "share of the usual items, pages and peers from which growth is measured"),
    ):
        parser.add_argument(
            flag, type=_positive(kind), default=default, help=f"{meaning} (default {default})"
        )
    parser.add_argument(
        "--together",
        type=_positive(int),
        help="pairs of processes that take turns pass by pass (default: as many as the free memory holds)",
    )
    parser.add_argument(
        "--profiles",
        type=Path,
        default=Path("build/profiles"),
        metavar="FOLDER",
        help="where `instructions` keeps its profiles (default %(default)s)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    output.add_argument("--json", action="store_true", help="print every round as JSON")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the JSON there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the speeds, as .svg or .png")
    pages.add_option(parser)
    options = parser.parse_args()

    if options.pages % math.lcm(*scatter.LAYERS):
        parser.error(f"--pages must be a multiple of {math.lcm(*scatter.LAYERS)}")
    workloads = [workload for workload in WORKLOADS if workload.key in options.workloads]
    for workload in workloads if {"speed", "footprint"} & set(options.only) else ():
        if workload.size > options.memory * MIB:
            parser.error(f"{workload.key} does not fit in --memory {options.memory}")
    # Now, and not after minutes of measuring.
    for path in filter(None, [options.save, options.chart]):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"cannot write {path}")
    if options.chart and (options.chart.suffix not in (".svg", ".png") or "speed" not in options.only):
        parser.error("--chart takes a file that ends in .svg or .png, and the part `speed`")
    if (options.chart or options.docs) and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart and --docs take matplotlib")
    memory = options.memory * MIB
    together = options.together or max(machine.spare_memory() * 4 // 5 // (2 * (memory + _PROCESS_BYTES)), 1)
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Plan)}
    given.update(workloads=workloads, memory=memory, together=together)
    return options, Plan(**given)


def _run(options: argparse.Namespace, plan: Plan) -> Record:
    namespace.isolate()
    require_loopback_only()
    return results.measure(
        [*options.only, *(("backlog", "scatter") if "scale" in options.only else ())], plan
    )


def _report(found: Record, options: argparse.Namespace) -> None:
    text = json.dumps(found, indent=2)
    if options.save:
        options.save.write_text(f"{text}\n")
    if options.json:
        print(text)
    else:
        results.show(found, markdown=options.markdown)
    if options.chart:
        from benchmarks import chart  # noqa: PLC0415 - nothing else needs matplotlib.

        chart.draw(found, options.chart)
    if options.docs:
        manual.write(found, options.docs)


def main() -> int:
    options, plan = _parse()
    try:
        found = results.load(options.saved) if options.saved else _run(options, plan)
        _report(found, options)
    except BenchmarkError as error:
        announce(f"benchmark: {error}")
        return 2
    except KeyboardInterrupt:
        return 130

    failures = list(results.failures(found))
    for failure in failures:
        announce(f"FAILED {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
