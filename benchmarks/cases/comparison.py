"""Sets each of Towline's rows against the best peer and the machine's limit, and makes the tables."""

from collections.abc import Callable, Iterator

from benchmarks.engines import limits
from benchmarks.engines.lineup import CONTENDERS, Contender
from benchmarks.harness.case import Record, Table, verdict
from benchmarks.harness.workloads import WORKLOADS, Workload

MAX_OVER_DROP_IN = 1.5

_OURS = [each for each in CONTENDERS if each.is_ours]


def figure(rows: Record, row: str, workload: str) -> Record:
    """A cell of `engines` or `limits`, or nothing if it was not measured."""
    found: Record = rows.get(row, {}).get("workloads", {}).get(workload, {})
    return found if "gb_per_second" in found else {}


def records(speed: Record) -> Record:
    return {
        ours.key: {workload: _compare(speed, ours, workload) for workload in speed["workloads"]}
        for ours in _OURS
        if ours.key in speed["engines"]
    }


def _compare(speed: Record, contender: Contender, workload: str) -> Record:
    engines = speed["engines"]
    if not (ours := figure(engines, contender.key, workload)):
        return {}
    record: Record = {}
    if peers := {key: found for key in contender.rivals if (found := figure(engines, key, workload))}:
        fastest = max(peers, key=lambda key: peers[key]["gb_per_second"])
        lowest = min(each["cpu_seconds_per_gb"] for each in peers.values())
        record = {
            "fastest_peer": fastest,
            "ratio": ours["gb_per_second"] / peers[fastest]["gb_per_second"],
            "lowest_cpu_seconds_per_gb": lowest,
            "cpu_ratio": ours["cpu_seconds_per_gb"] / lowest,
            # A peer that fails a workload is beaten there, but not one that never ran.
            "has_all_peers": all("workloads" in engines.get(key, {}) for key in contender.rivals),
        }
    if read := figure(engines, contender.drop_in, workload).get("microseconds_by_setup", {}).get("read"):
        record["over_drop_in"] = ours["microseconds_per_call"] / read
    if limit := figure(speed["limits"], contender.path, workload):
        record["share_of_limit"] = ours["gb_per_second"] / limit["gb_per_second"]
    return record


def tables(speed: Record) -> Iterator[Table]:
    workloads = [each for each in WORKLOADS if each.key in speed["workloads"]]
    header = ["Engine", *(each.label for each in workloads)]

    def compared(field: str, cell: Callable[[Contender, Workload, Record], str]) -> list[list[str]]:
        rows = []
        for ours in _OURS:
            found = [speed["comparisons"].get(ours.key, {}).get(each.key, {}) for each in workloads]
            cells = [
                cell(ours, each, record) if field in record else "-"
                for each, record in zip(workloads, found, strict=True)
            ]
            if set(cells) != {"-"}:
                rows.append([ours.label, *cells])
        return rows

    def judge(ours: Contender, workload: Workload, is_met: bool, has_all_peers: bool = True) -> str:
        # Of several runs, one may have failed.
        is_sound = "error" not in figure(speed["engines"], ours.key, workload.key)
        return verdict(is_met, speed["is_judged"] and has_all_peers and is_sound)

    def ratio(ours: Contender, workload: Workload, record: Record) -> str:
        text = f"{record['ratio']:.2f} x {record['fastest_peer']}"
        target = workload.targets._asdict().get(ours.target)
        if not target or (workload.is_small and ours.drop_in):
            return text
        outcome = judge(ours, workload, record["ratio"] >= target, record["has_all_peers"])
        return f"{text} ({target:g}: {outcome})"

    def cpu(ours: Contender, workload: Workload, record: Record) -> str:
        cost = figure(speed["engines"], ours.key, workload.key)["cpu_seconds_per_gb"]
        outcome = judge(ours, workload, record["cpu_ratio"] < 1, record["has_all_peers"])
        suffix = "" if workload.pause or ours.setups[0].has_token else f": {outcome}"
        return f"{cost:.2f} / {record['lowest_cpu_seconds_per_gb']:.2f} ({record['cpu_ratio']:.2f}{suffix})"

    def native(ours: Contender, workload: Workload, record: Record) -> str:
        times = record["over_drop_in"]
        return (
            f"{times:.2f}, {judge(ours, workload, times <= MAX_OVER_DROP_IN)}" if workload.is_small else "-"
        )

    yield Table(
        "Time for a call, or GB/s (CPU seconds per GB); the setup that counts; the spread of its rounds:",
        header,
        [[row["label"], *(_speed(row, each) for each in workloads)] for row in _in_order(speed)],
    )
    yield Table(
        "Towline's speed over the best peer's (the target: the verdict):", header, compared("ratio", ratio)
    )
    yield Table(
        f"A native get's time over that of the drop-in's read. The target is at most {MAX_OVER_DROP_IN}:",
        header,
        compared("over_drop_in", native),
    )
    yield Table(
        "CPU seconds per GB, Towline's / the lowest peer's (the ratio, which must be under 1: the verdict):",
        header,
        compared("cpu_ratio", cpu),
    )
    yield Table(
        "Towline's speed as a share of the machine's limit for its path:",
        header,
        compared("share_of_limit", lambda _, __, record: f"{record['share_of_limit']:.0%}"),
    )


def _in_order(speed: Record) -> Iterator[Record]:
    """The engines of each path, and then its limit."""
    for path in limits.LABELS:
        keys = [each.key for each in CONTENDERS if each.path == path]
        yield from (speed["engines"][key] for key in keys if key in speed["engines"])
        if path in speed["limits"]:
            yield speed["limits"][path]


def _speed(row: Record, workload: Workload) -> str:
    found = row.get("workloads", {}).get(workload.key, {})
    if "gb_per_second" not in found:
        return "failed" if "error" in row or "error" in found else "-"
    if workload.is_small:
        cpu = (
            f" ({found['cpu_seconds_per_gb'] * workload.size / 1e3:.0f} us of CPU)" if workload.pause else ""
        )
        value = f"{found['microseconds_per_call']:.1f} us{cpu}"
    else:
        value = f"{found['gb_per_second']:.2f} ({found['cpu_seconds_per_gb']:.2f})"
    setup = f"{found['setup']} by {found['routes']}" if found["routes"] else found["setup"]
    return f"{value}, {setup}, {found['spread']:.0%}{', failed in part' if 'error' in found else ''}"
