"""Rewrites the manual's tables of settings and of metrics from the code. With --check it only compares.

scripts/build docs runs this.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from towline import _core
from towline.integrations._counts import ENCODER, HELD_BLOCKS, KV, Table
from towline.metrics import _COUNTERS, _DURATIONS, _GAUGES

DOCS = Path(__file__).resolve().parents[2] / "docs"


def settings() -> Iterator[tuple[str, ...]]:
    for name, _, default, meaning in _core.settings(False):
        yield f"`{name}`", f"`{default}`" if default else "none", meaning


def metrics() -> Iterator[tuple[str, ...]]:
    for ending, rows in (("_total", _COUNTERS), ("", (*_GAUGES, _DURATIONS))):
        for name, _, label, meaning in rows:
            yield f"`towline_{name}{ending}`", f"`{label}`" if label else "", meaning


def counts(table: Table, *gauges: tuple[str, str]) -> Iterator[tuple[str, ...]]:
    for name, meaning in table.counts.items():
        yield f"`{table.prefix}{name}_total`", meaning
    for name, meaning in gauges:
        yield f"`{name}`", meaning


def main() -> None:
    for page, header, rows in (
        ("reference/settings.md", "| Option | Default | Meaning |", settings()),
        ("operations/monitoring.md", "| Metric | Further label | Meaning |", metrics()),
        ("operations/monitoring.md", "| KV connector's metric | Meaning |", counts(KV, HELD_BLOCKS)),
        ("operations/monitoring.md", "| Encoder connector's metric | Meaning |", counts(ENCODER)),
    ):
        old = (DOCS / page).read_text()
        start = old.index(header)
        end = old.index("\n\n", start) + 1
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        rule = "|---" * header.count(" |") + "|"
        new = f"{old[:start]}{header}\n{rule}\n{table}{old[end:]}"
        if new != old and "--check" in sys.argv:
            sys.exit(f"docs/{page} is out of date; run scripts/build docs")
        if new != old:
            (DOCS / page).write_text(new)


if __name__ == "__main__":
    main()
