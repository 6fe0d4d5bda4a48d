"""Writes tables into the manual, between `<!-- benchmark: NAME -->` and `<!-- end -->`."""

import argparse
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.harness import machine
from benchmarks.harness.case import Table, announce

ROOT = Path(__file__).resolve().parents[2]


def _checkout(text: str) -> Path:
    if not Path(text, "docs").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no folder docs")
    return Path(text)


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--docs",
        nargs="?",
        type=_checkout,
        const=ROOT,
        metavar="CHECKOUT",
        help="also write the figures into the manual (default: that of this checkout)",
    )


def edit(root: Path, name: str, change: Callable[[str], str]) -> None:
    """Passes the text of each block that has the `name` through `change`."""
    block = re.compile(rf"^(<!-- benchmark: {name} -->\n)(.*?)(?=^<!-- end -->$)", re.MULTILINE | re.DOTALL)
    is_found = False
    for page in sorted(root.glob("docs/**/*.md")):
        text, count = block.subn(lambda match: match[1] + change(match[2]), page.read_text())
        if count:
            page.write_text(text)
            announce(f"Wrote `{name}` in {page.relative_to(root)}.")
            is_found = True
    if not is_found:
        announce(f"No page has a place for `{name}`.")


def write(root: Path, name: str, table: Table, arguments: str, facts: Mapping[str, str]) -> None:
    """The table's caption follows it, with the command and the machine that gave the figures."""
    origin = f"Measured by `scripts/benchmark {arguments}` on {facts['cores']} cores of {facts['CPU']}."
    note = f"{table.caption} {origin}".strip()
    edit(root, name, lambda _: f"\n{table.markdown()}\n\n*{note}*\n\n")


def report(name: str, table: Table, root: Path | None) -> None:
    """Prints the one table of `scripts/benchmark NAME`, and writes it into the manual at `root`."""
    print(f"{table.markdown()}\n\n{table.caption}")
    if root:
        write(root, name, table, name, machine.describe())
