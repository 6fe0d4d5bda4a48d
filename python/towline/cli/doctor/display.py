"""Shows the findings to a person."""

from rich.table import Table
from rich.text import Text

import towline
from towline._text import counted, printable
from towline.cli import terminal
from towline.cli.doctor.finding import Finding

_STATES = {
    "ok": Text("ok", "green"),
    "absent": Text("absent", "dim"),
    "warning": Text("warning", "yellow"),
    "failed": Text("FAILED", "bold red"),
}


def show(here: list[Finding], address: str | None, there: list[Finding]) -> None:
    console = terminal.console()
    width = max(len(finding.name) for finding in here + there)
    for title, findings in (
        (f"This host, with Towline {towline.__version__}", here),
        (f"The node at {address}", there),
    ):
        if findings:
            console.print(Text(title, "bold"), _table(findings, width), "")
    states = [finding.state for finding in here + there]
    if failures := states.count("failed"):
        console.print(f"{counted(failures, 'check')} failed.", style="bold red")
    elif warnings := states.count("warning"):
        console.print(f"Towline works, with {counted(warnings, 'warning')}.", style="bold yellow")
    else:
        console.print("Towline works.", style="bold green")


def _table(findings: list[Finding], width: int) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=width + 2, no_wrap=True)
    table.add_column(min_width=len("warning"), no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text(printable(finding.detail))
        if finding.cure:
            text.append(
                "\n" + printable(finding.cure), "dim" if finding.state in ("ok", "absent") else "bold"
            )
        table.add_row(f"  {finding.name}", _STATES[finding.state], text)
    return table
