"""Draws a sample."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from towline._core import format_size
from towline._text import counted, duration, printable, shortened
from towline.cli import terminal
from towline.cli.inspection import Obstacle, Stats
from towline.cli.top.sample import Pace, Sample

_BAR_WIDTH = 20
_HOLDERS_ON_SCREEN = 5


@contextlib.contextmanager
def screen() -> Iterator[Callable[[Sample | Obstacle], None]]:
    with Live(console=terminal.console(), screen=True, auto_refresh=False) as live:
        yield lambda found: live.update(_view(found, _HOLDERS_ON_SCREEN), refresh=True)


def print_once(found: Sample | Obstacle) -> None:
    terminal.console().print(_view(found, None), "")


def _view(found: Sample | Obstacle, most_holders: int | None) -> RenderableType:
    if isinstance(found, Obstacle):
        return Text(printable(str(found)), "red")
    stats, _, rates = found
    title = Text.assemble(
        (printable(stats.address), "bold"),
        printable(f"  Towline {stats.version}, up for {duration(stats.uptime)}"),
    )
    summary = terminal.table(("", ""), _summary(found))
    summary.show_header = False
    parts: list[RenderableType] = [title, summary]
    if rates.operations:
        rows = (
            (
                name,
                f"{stats.durations[name].buckets.get('+Inf', 0):,}",
                f"{pace.per_second:,.1f}",
                *_times(pace),
            )
            for name, pace in rates.operations.items()
        )
        parts += "", terminal.table(("Operation", ">Done", ">Per second", ">Median", ">p99"), rows)
    if holders := stats.pool_holders[:most_holders]:
        held = (
            (shortened(one.key) or "-", one.use, format_size(one.bytes), duration(one.seconds))
            for one in holders
        )
        parts += "", terminal.table(("Largest in the pool", "Use", ">Size", ">Age"), held)
    # Last, so that a screen that is too short loses only the quietest peers.
    parts += "", *_peers(found)
    return Group(*parts)


def _summary(found: Sample) -> Iterator[tuple[str, str | Text]]:
    stats, _, rates = found
    yield "Rates", f"in {terminal.speed(rates.total.received)}, out {terminal.speed(rates.total.sent)}"
    yield "Pool", _pool(stats)
    if asked := stats.cache_hits + stats.cache_misses or stats.cache_items:
        cache = f"{counted(stats.cache_items, 'item')} ({format_size(stats.cache_bytes)})"
        yield "Cache", cache + (f", {stats.cache_hits / asked:.0%} hits" if stats.cache_hits else "")
    counts = {
        name: getattr(stats, name)
        for name in ("offers", "waiting_readers", "gets", "pushes", "deliveries", "takes")
    }
    yield (
        "Open",
        ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items() if count)
        or "nothing",
    )
    errors = (
        Text(printable(f"{name} {count:,} (+{rates.errors[name]:,.1f}/s)"), "red")
        if rates.errors[name]
        else Text(printable(f"{name} {count:,}"))
        for name, count in stats.errors.items()
    )
    yield "Errors", Text(", ").join(errors) or "none"


def _pool(stats: Stats) -> Text:
    if not stats.pool_bytes:
        return Text("none")
    share = min(stats.pool_bytes_used / stats.pool_bytes, 1)
    bar = "#" * round(share * _BAR_WIDTH)
    text = Text.assemble("[", (bar, "red" if share > 0.85 else "green"), " " * (_BAR_WIDTH - len(bar)), "] ")
    text.append(f"{format_size(stats.pool_bytes_used)} of {format_size(stats.pool_bytes)}")
    text.append(f" on {printable(stats.pool_device)}, largest gap {format_size(stats.pool_largest_gap)}")
    if stats.pool_waiters:
        text.append(f", {counted(stats.pool_waiters, 'call')} waiting", "bold red")
    return text


def _times(pace: Pace) -> Iterator[str]:
    for seconds in (pace.median_seconds, pace.p99_seconds):
        yield f"< {duration(seconds)}" if seconds else "longer" if pace.per_second else "-"


def _peers(found: Sample) -> Iterator[RenderableType]:
    peers, flows = found.stats.peers, found.rates.peers
    if not peers:
        yield "No peers"
        return
    rows = []
    for address in sorted(
        peers, key=lambda name: (-flows[name].received - flows[name].sent, -peers[name].bytes_leased, name)
    ):
        peer, flow = peers[address], flows[address]
        path = f"{peer.transport}, TLS" if peer.encrypted else peer.transport
        reading = f"{peer.leases:,} ({format_size(peer.bytes_leased)})" if peer.leases else "-"
        rows.append((address, path, terminal.speed(flow.received), terminal.speed(flow.sent), reading))
    yield terminal.table(("Peer", "Path", ">In", ">Out", ">Reading"), rows)
    for transport, reason in sorted({(peer.transport, peer.reason) for peer in peers.values()}):
        yield Text(printable(f"{transport}: {reason}"), "dim")
