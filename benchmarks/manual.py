"""The small tables of the manual, which pick from all that a run found."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.cases import comparison, fanout, relay, strided
from benchmarks.engines import limits
from benchmarks.engines.lineup import CONTENDERS
from benchmarks.harness import machine, pages
from benchmarks.harness.case import FULL_MEMORY, MET, MISSED, NOT_JUDGED, Record, Table, announce
from benchmarks.harness.workloads import BACK_TO_BACK, EMBEDDING, MIB, SPACED, Workload

_NIXL_ON_ONE_HOST = ("nixl-host", "nixl-tuned")
# Each row of a table counts at the best of its engines.
_ENGINES = {
    "TCP: Towline": ("towline-tcp",),
    "TCP: Towline with TLS": ("towline-tls",),
    "TCP: NIXL": ("nixl-tcp",),
    "TCP: Mooncake": ("mooncake",),
    "TCP: the machine's limit": (limits.TCP,),
    "One host: Towline": ("towline-host",),
    "One host: NIXL": _NIXL_ON_ONE_HOST,
    "One host: the machine's limit": (limits.HOST,),
    "Pool to pool: Towline": ("towline-pool",),
    "Pool to pool: the machine's limit": (limits.POOL,),
}
_WITHOUT_LIMITS = {label: keys for label, keys in _ENGINES.items() if keys[0] not in limits.LABELS}


def _measured(record: Record) -> Record:
    """Raises KeyError, as a record that is absent does, for one that failed or is of a reduced run."""
    if "error" in record or not record.get("is_judged", True):
        raise KeyError
    return record


def _cells(found: Record, keys: Iterable[str], workload: Workload) -> list[Record]:
    speed = _measured(found["speed"])
    cells = [comparison.figure(speed["engines"] | speed["limits"], key, workload.key) for key in keys]
    if not all(cells):
        raise KeyError
    return cells


def _fastest(found: Record, keys: Iterable[str], workload: Workload) -> str:
    return workload.format(max(cell["gb_per_second"] for cell in _cells(found, keys, workload)))


def _ratio(found: Record, key: str, workload: Workload) -> str:
    record = _measured(found["speed"])["comparisons"][key][workload.key]
    if not record["has_all_peers"]:
        raise KeyError
    return f"{record['ratio']:.2f}"


def _by_workload(
    title: str,
    rows: Iterable[str],
    cell: Callable[[str, Workload], str],
    workloads: Iterable[Workload] = BACK_TO_BACK,
) -> Table:
    header = [title, *(each.label for each in workloads)]
    return Table("", header, [[row, *(cell(row, each) for each in workloads)] for row in rows])


def _speed(found: Record) -> Table:
    table = _by_workload("Path and engine", _ENGINES, lambda row, each: _fastest(found, _ENGINES[row], each))
    facts = found["machine"]
    return table._replace(
        caption=f"NIXL {facts[machine.NIXL]} and Mooncake {facts[machine.MOONCAKE]}, "
        f"with `--rounds {found['plan']['rounds']}`."
    )


def _cpu(found: Record) -> Table:
    def cost(row: str, workload: Workload) -> str:
        return f"{min(cell['cpu_seconds_per_gb'] for cell in _cells(found, _ENGINES[row], workload)):.2f}"

    bulk = [each for each in BACK_TO_BACK if not each.is_small]
    return _by_workload("CPU seconds per GB", _WITHOUT_LIMITS, cost, bulk)


def _spaced(found: Record) -> Table:
    reads, rows = SPACED[0], []
    for label in "TCP: Towline", "TCP: NIXL", "TCP: Mooncake", "One host: Towline", "One host: NIXL":
        cost = min(cell["cpu_seconds_per_gb"] for cell in _cells(found, _ENGINES[label], reads))
        rows.append([label, _fastest(found, _ENGINES[label], reads), f"{cost * reads.size / 1e3:,.0f} µs"])
    return Table("", [reads.label, "Time for a call", "CPU time for a call and its pause"], rows)


def _drop_in(prefix: str, found: Record) -> Table:
    rows = {"TCP": f"{prefix}-tcp", "TCP with TLS": f"{prefix}-tls", "One host": f"{prefix}-host"}
    return _by_workload(
        "Path",
        rows,
        lambda row, each: f"{_fastest(found, [rows[row]], each)} ({_ratio(found, rows[row], each)})",
    )


def _handles(found: Record) -> Table:
    records = (_measured(found["handles"][f"{engine}-strided"]) for engine in ("drop-in", "nixl"))
    rows = [[each["label"], f"{each['making']:.2f} ms", f"{each['posting']:.2f} ms"] for each in records]
    return Table("", ["Engine", "`make_prepped_xfer`", "`transfer`"], rows)


def _link(found: Record) -> Table:
    rows = []
    for record in map(_measured, found["link"].values()):
        shares = record["workloads"][EMBEDDING.key]
        rows.append([record["label"], f"{shares['share']:.1%}", f"{shares['plain_share']:.1%}"])
    return Table("", ["Link", "Towline", "A plain socket"], rows)


def _by_path(
    found: Record, columns: Mapping[str, str], rows: Iterable[tuple[str, str, str, Callable[[Record], str]]]
) -> Table:
    """A row has a label, a part, what follows the column's key in that of the record, and a format."""
    cells = [
        [label, *(text(_measured(found[part][key + kind])) for key in columns)]
        for label, part, kind, text in rows
    ]
    return Table("", ["Measurement", *columns.values()], cells)


_PATHS, _TRAFFIC = {"tcp": "TCP", "host": "One host"}, {"tcp": "TCP", "tls": "TCP with TLS"}


def _relay(found: Record) -> Table:
    rows = {
        "Time to 1 host": "{one_seconds:.2f} s",
        f"Time to {relay.HOSTS} hosts": "{many_seconds:.2f} s",
        f"Copies that the sender sends for {relay.HOSTS} hosts": "{copies_sent:.2f}",
        f"Copies that enter a host with {relay.RANKS} ranks": "{copies_entered:.2f}",
    }
    return _by_path(found, _TRAFFIC, ((label, "relay", "", text.format_map) for label, text in rows.items()))


def _streams(found: Record) -> Table:
    rows = {
        "Chunks of 4 KiB, in one stream": "{small_chunks_per_second:,.0f} a second",
        "Chunks of 4 KiB, with a key for each": "{small_keys_per_second:,.0f} a second",
        f"Chunks of {EMBEDDING.label}, in one stream": "{large_stream_gb_per_second:.1f} GB/s",
        f"Chunks of {EMBEDDING.label}, with a key for each": "{large_keys_gb_per_second:.1f} GB/s",
    }
    return _by_path(
        found, _TRAFFIC, ((label, "streams", "", text.format_map) for label, text in rows.items())
    )


def _sharding(found: Record) -> Table:
    slices = f"Slices of {strided.SLICE_BYTES} bytes"
    rows = (
        ("Contiguous bytes", "strided", "{contiguous_gb_per_second:.1f} GB/s"),
        (f"{slices}, strided at the source", "strided", "{gather[gb_per_second]:.1f} GB/s"),
        (f"{slices}, strided at the destination", "strided", "{scatter[gb_per_second]:.1f} GB/s"),
        ("A push to 1 rank", "fanout", "{one_gb_per_second:.1f} GB/s"),
        (f"A push to {fanout.RANKS} ranks, summed over the ranks", "fanout", "{many_gb_per_second:.1f} GB/s"),
    )
    return _by_path(found, _PATHS, ((label, part, "", text.format_map) for label, part, text in rows))


def _latency(found: Record) -> Table:
    def first(record: Record) -> str:
        return f"{record['cases']['4KiB-own']['first_milliseconds'] * 1e3:,.0f} µs"

    def p99(condition: str, record: Record) -> str:
        return f"{record[condition]['p99_microseconds']['get, 4 KiB']:,.0f} µs"

    rows = (
        ("The first get from a new peer", "first", "-large", first),
        ("p99 beside gets of 256 MiB", "beside", "", "{p99_microseconds:,.0f} µs".format_map),
        ("p99 while all other peers are healthy", "frozen", "", partial(p99, "healthy")),
        ("p99 while another peer is frozen", "frozen", "", partial(p99, "frozen")),
    )
    return _by_path(found, _PATHS, rows)


def _footprint(found: Record) -> Table:
    def mib(size: float) -> str:
        return f"{size / MIB:.0f} MiB"

    rows: list[tuple[str, str, str, Callable[[Record], str]]] = [
        ("Share of a core while idle", "footprint", "", "{idle_share:.2%}".format_map),
        ("Memory beyond the pools", "footprint", "", lambda record: mib(record["added_bytes"])),
        ("Threads while 8 peers read", "readers", "", "{few[threads]:.0f}".format_map),
        ("Threads while 1,024 peers read", "readers", "", "{many[threads]:.0f}".format_map),
        ("Extra memory for 1,024 peers", "readers", "", lambda record: mib(record["many"]["extra_bytes"])),
    ]
    return _by_path(found, _PATHS, rows)


# By the name of its block: the parts that a table needs, and what makes it.
TABLES: Mapping[str, tuple[str, Callable[[Record], Table]]] = {
    "speed": ("speed", _speed),
    "cpu": ("speed", _cpu),
    "spaced": ("speed", _spaced),
    "drop-in-mooncake": ("speed", partial(_drop_in, "drop-in")),
    "drop-in-nixl": ("speed", partial(_drop_in, "for-nixl")),
    "handles": ("handles", _handles),
    "link": ("link", _link),
    "relay": ("relay", _relay),
    "streams": ("streams", _streams),
    "sharding": ("strided fanout", _sharding),
    "latency": ("first beside frozen", _latency),
    "footprint": ("footprint readers", _footprint),
}


def _with_verdict(found: Record, row: re.Match[str]) -> str:
    """The page words each target, and a row starts with its part. Only the last cell is rewritten."""
    record = found.get(part := row["part"])
    if not record or (part == "speed" and len(record["engines"]) < len(CONTENDERS)):
        return row[0]
    tables = results.PARTS[part].tables(record)
    text = " ".join(cell for table in tables for cells in table.rows for cell in cells)
    met, missed = (len(re.findall(rf"\b{word}\b", text)) for word in (MET, MISSED))
    if NOT_JUDGED in text or "failed" in text:
        return row[0]
    outcome = f"Missed in {missed} of {met + missed} cases" if met else "Missed"
    return f"{row['start']} {outcome if missed else 'Met'} |"


def write(found: Record, root: Path) -> None:
    """A table stays as it is unless all of its figures were measured, and at the full size."""
    if found["plan"]["memory in MiB"] * MIB < FULL_MEMORY:
        announce(f"Left the manual as it is: its figures take --memory {FULL_MEMORY // MIB} or more.")
        return
    for name, (parts, make) in TABLES.items():
        try:
            table = make(found)
        except KeyError:
            announce(f"Left `{name}` as it is: it takes a whole run of --only {parts}.")
            continue
        pages.write(root, name, table, f"--only {parts}", found["machine"])
        if name == "speed":
            from benchmarks import chart  # noqa: PLC0415 - nothing else needs matplotlib.

            chart.draw(found, root / "docs/speed.svg")
    row = re.compile(r"^(?P<start>\| `(?P<part>\w+)` \|.*\|)[^|\n]*\|$", re.MULTILINE)
    pages.edit(root, "targets", partial(row.sub, partial(_with_verdict, found)))
