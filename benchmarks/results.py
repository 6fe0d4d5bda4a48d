"""All that one run found, as the plain data that `--json` prints and the tables are made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from benchmarks import backlog, footprint, frozen, growth, scatter, speed
from benchmarks.errors import BenchmarkError
from benchmarks.lineup import COMPARISONS, Contender

Record = dict[str, Any]


def speed_records(contenders: Sequence[Contender], outcomes: Mapping[str, speed.Outcome]) -> Record:
    records: Record = {}
    for contender in contenders:
        outcome = outcomes[contender.key]
        record: Record = {"label": contender.label}
        if isinstance(outcome, BenchmarkError):
            record["error"] = str(outcome)
        else:
            record["workloads"] = {key: _figure_record(figure) for key, figure in outcome.items()}
        records[contender.key] = record
    return records


def _figure_record(figure: speed.Figure) -> Record:
    return {
        "setup": figure.counted_setup,
        "gb_per_second": figure.counted.gb_per_second,
        "microseconds_per_call": figure.counted.microseconds_per_call,
        "cpu_seconds_per_gb": figure.counted.cpu_seconds_per_gb,
        "spread": figure.spread,
        "rounds": {setup: [asdict(sample) for sample in samples] for setup, samples in figure.rounds.items()},
    }


def comparison_records(outcomes: Mapping[str, speed.Outcome], plan: speed.Plan) -> list[Record]:
    """Towline's speed over each peer's. `met` is None where there is no target, or nothing to judge it by."""
    records = []
    for comparison in COMPARISONS:
        ours, theirs = outcomes.get(comparison.ours), outcomes.get(comparison.theirs)
        if ours is None or theirs is None:
            continue
        ratios = {}
        if isinstance(ours, dict) and isinstance(theirs, dict):
            ratios = {
                key: ours[key].counted.gb_per_second / theirs[key].counted.gb_per_second for key in ours
            }
        judged = [ratios[each.key] for each in plan.workloads if each.key in ratios and not each.is_small]
        met = min(judged) >= 1 if comparison.is_target and judged else None
        records.append({**comparison._asdict(), "ratios": ratios, "met": met})
    return records


def footprint_record(pairing: footprint.Pairing, plan: speed.Plan, idle_seconds: float) -> Record:
    try:
        found = footprint.measure(pairing, [workload.size for workload in plan.workloads], idle_seconds)
    except BenchmarkError as error:
        return {"label": pairing.label, "error": str(error)}
    return {"label": pairing.label, **asdict(found), "met": found.meets_targets}


def backlog_record(pairing: footprint.Pairing, deliveries: int, rounds: int) -> Record:
    """A run that is smaller than the target's is not judged."""
    try:
        few, many = backlog.measure(pairing, deliveries, rounds)
    except BenchmarkError as error:
        return {"label": pairing.label, "error": f"pushes: {error}"}
    ratio = many.push_microseconds / few.push_microseconds
    met = ratio <= backlog.MAX_RATIO if deliveries >= backlog.MANY else None
    return {"label": pairing.label, "few": asdict(few), "many": asdict(many), "ratio": ratio, "met": met}


def scatter_record(pairing: footprint.Pairing, pages: int, layers: int, rounds: int) -> Record:
    """Only a run of the target's size is judged."""
    record = {"label": pairing.label, "layers": layers, "pages_per_layer": pages // layers}
    try:
        found = scatter.measure(pairing, pages, layers, rounds)
    except BenchmarkError as error:
        return {**record, "error": f"pages: {error}"}
    met = found.extra_bytes < scatter.MAX_EXTRA_BYTES if pages == scatter.PAGES else None
    return {**record, **asdict(found), "extra_bytes": found.extra_bytes, "met": met}


def frozen_record(pairing: footprint.Pairing, calls: int) -> Record:
    """A run with fewer calls than the default is not judged."""
    try:
        found = frozen.measure(pairing, calls)
    except BenchmarkError as error:
        return {"label": pairing.label, "error": f"frozen peer: {error}"}
    met = max(found.ratios.values()) < frozen.MAX_RATIO if calls >= frozen.TIMED else None
    return {"label": pairing.label, **asdict(found), "ratios": found.ratios, "met": met}


def growth_record(pairing: footprint.Pairing, load: str, share: float, rounds: int) -> Record:
    """A run of a smaller `share` of the usual counts is not judged."""
    record = {"label": pairing.label, "load": load}
    try:
        costs = growth.measure(pairing, load, math.ceil(share * growth.LOADS[load].usual), rounds)
    except BenchmarkError as error:
        return {**record, "error": f"growth of {load}: {error}"}
    few, many = map(asdict, costs)
    # A tiny run may not grow by a single page.
    ratios = {name: many[name] / (few[name] or 1) for name in ("seconds", "cpu_seconds", "extra_bytes")}
    met = max(ratios.values()) <= growth.MAX_RATIO if share >= 1 else None
    return {**record, "few": few, "many": many, "ratios": ratios, "met": met}


def failures(results: Record) -> list[str]:
    parts = "speed", "footprint", "backlog", "scatter", "frozen", "growth"
    records = [record for part in parts for record in results[part].values()]
    return [f"{record['label']}: {record['error']}" for record in records if "error" in record]
