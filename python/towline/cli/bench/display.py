"""Shows each measurement to a person as it ends."""

from rich.text import Text

from towline._core import format_size
from towline._text import duration, printable
from towline.cli import terminal
from towline.cli.bench.client import Meter
from towline.cli.bench.orders import Order

_ROW = "{:>9}  {:>12}  {:>8}  {:>8}  {:>8}  {:<12} "


def follow(meter: Meter, orders: list[Order], *, is_local: bool) -> None:
    console = terminal.console()
    server = "a second process" if is_local else meter.address
    console.print(
        f"{'Pushing to' if orders[0].pushes else 'Getting from'} {server}, {orders[0].parallel} at a time"
        f"{', from GPU to GPU' if orders[0].on_gpu else ''}"
    )
    console.print(Text.assemble("path: ", (meter.transport, "bold"), f" ({printable(meter.reason)})\n"))
    console.print(_ROW.format("Size", "Speed", "Gbit/s", "Median", "p99", "Route") + "Check", style="bold")
    for order in orders:
        result = meter.measure(order)
        row = _ROW.format(
            format_size(result.size),
            terminal.speed(result.bytes_per_second),
            f"{result.bytes_per_second * 8 / 1e9:.2f}",
            duration(result.median_seconds),
            duration(result.p99_seconds),
            printable(result.route),
        )
        console.print(Text.assemble(row, terminal.verdict(result.intact)))
