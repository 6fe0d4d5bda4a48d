"""Runs Towline beside Mooncake and NIXL, and measures a node's footprint, and its costs at scale and beside a
frozen peer.

Exits with 0 if all was measured, 1 if an engine is missing or failed, and 2 if the run could not start.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable

from benchmarks import backlog, footprint, frozen, growth, machine, namespace, results, scatter, speed, tables
from benchmarks.errors import BenchmarkError
from benchmarks.lineup import CONTENDERS
from benchmarks.workloads import MIB, WORKLOADS

_INSIDE = "--inside-namespace"
_PARTS = ("speed", "footprint", "scale", "frozen", "growth")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return kind(text)

    return number


def _parse() -> tuple[argparse.Namespace, speed.Plan]:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    for flag, keys in (
        ("--engines", [contender.key for contender in CONTENDERS]),
        ("--workloads", [workload.key for workload in WORKLOADS]),
    ):
        parser.add_argument(flag, nargs="+", choices=keys, default=keys, metavar="KEY", help=", ".join(keys))
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="the parts to run")
    for flag, kind, default, meaning in (
        ("--memory", int, 1024, "MiB that tensors walk through in each process"),
        ("--rounds", int, 3, "turns of each engine, and repeats at scale"),
        ("--passes", int, 2, "timed walks through the memory in each turn"),
        ("--idle", float, 5, "seconds to watch an idle node"),
        ("--deliveries", int, backlog.MANY, "deliveries outstanding while pushes are timed"),
        ("--pages", int, scatter.PAGES, "scattered pages in one transfer"),
        ("--calls", int, frozen.TIMED, "calls of each kind that are timed beside a frozen peer"),
        ("--usual", float, 1, "share of the usual items, pages and peers from which growth is measured"),
    ):
        parser.add_argument(
            flag, type=_positive(kind), default=default, help=f"{meaning} (default {default})"
        )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    output.add_argument("--json", action="store_true", help="print every round as JSON")
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.pages % math.lcm(*scatter.LAYERS):
        parser.error(f"--pages must be a multiple of {math.lcm(*scatter.LAYERS)}")
    workloads = [workload for workload in WORKLOADS if workload.key in options.workloads]
    for workload in workloads:
        if workload.size > options.memory * MIB:
            parser.error(f"{workload.key} does not fit in --memory {options.memory}")
    return options, speed.Plan(workloads, options.memory * MIB, options.rounds, options.passes)


def _announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _run(options: argparse.Namespace, plan: speed.Plan) -> results.Record:
    facts = machine.describe()
    parts = options.only
    contenders = [each for each in CONTENDERS if each.key in options.engines and "speed" in parts]
    outcomes = speed.measure(contenders, plan, _announce)
    footprints = {}
    for pairing in footprint.PAIRINGS if "footprint" in parts else ():
        _announce(f"Footprint: {pairing.label}")
        footprints[pairing.key] = results.footprint_record(pairing, plan, options.idle)
    backlogs, scatters = {}, {}
    for pairing in (footprint.TCP, footprint.HOST) if "scale" in parts else ():
        _announce(f"Scale: {pairing.label}")
        backlogs[pairing.key] = results.backlog_record(pairing, options.deliveries, plan.rounds)
        for layers in scatter.LAYERS:
            scatters[f"{pairing.key}-{layers}"] = results.scatter_record(
                pairing, options.pages, layers, plan.rounds
            )
    frozens, growths = {}, {}
    for pairing in footprint.PAIRINGS if "frozen" in parts else ():
        _announce(f"Frozen peer: {pairing.label}")
        frozens[pairing.key] = results.frozen_record(pairing, options.calls)
    for pairing in (footprint.TCP, footprint.HOST) if "growth" in parts else ():
        for load in growth.LOADS:
            _announce(f"Growth of {load}: {pairing.label}")
            growths[f"{pairing.key}-{load}"] = results.growth_record(
                pairing, load, options.usual, plan.rounds
            )
    return {
        "machine": facts,
        "plan": {"memory in MiB": options.memory, "rounds": plan.rounds, "passes": plan.passes},
        "speed": results.speed_records(contenders, outcomes),
        "comparisons": results.comparison_records(outcomes, plan),
        "footprint": footprints,
        "backlog": backlogs,
        "scatter": scatters,
        "frozen": frozens,
        "growth": growths,
    }


def main() -> int:
    options, plan = _parse()
    try:
        if not options.inside_namespace:
            namespace.reexecute(["-m", "benchmarks", *sys.argv[1:], _INSIDE])
        namespace.require_loopback_only()
        found = _run(options, plan)
    except BenchmarkError as error:
        _announce(f"benchmark: {error}")
        return 2
    except KeyboardInterrupt:
        return 130

    if options.json:
        print(json.dumps(found, indent=2))
    else:
        tables.show(found, plan.workloads, markdown=options.markdown)
    failures = results.failures(found)
    for failure in failures:
        _announce(f"FAILED {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
