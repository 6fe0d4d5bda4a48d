"""Draws a sample, or the list of nodes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from towline._core import format_size
from towline._text import counted, duration, printable, shortened
from towline.cli import terminal
from towline.cli.inspection import Obstacle, Stats
from towline.cli.top.neighbours import Neighbour
from towline.cli.top.sample import Pace, Sample

_BAR_WIDTH = 20
_HOLDERS_ON_SCREEN = 5


@contextlib.contextmanager
def screen() -> Iterator[Callable[[Sample | Obstacle], None]]:
    with Live(console=terminal.console(), screen=True, auto_refresh=False) as live:
        yield lambda found: live.update(_view(found, _HOLDERS_ON_SCREEN), refresh=True)


def print_once(found: Sample | Obstacle) -> None:
    terminal.console().print(_view(found, None), "")


def print_list(nodes: list[Neighbour]) -> None:
    console = terminal.console()
    if rows := [_row(node, node.found.stats) for node in nodes if not isinstance(node.found, Obstacle)]:
        headers = "Address", ">PID", "Process", ">Up", ">Pool", ">Peers", ">Moved", ">Errors"
        # A narrow terminal then breaks whole lines, and not the addresses, which are there to be copied.
        table = terminal.table(headers, rows)
        table.width = console.measure(table, options=console.options.update_width(1000)).maximum
        console.print(table, "", crop=False)
    for node in nodes:
        if not isinstance(node.found, Obstacle) and (causes := node.found.stats.slow_paths):
            console.print(
                printable(
                    f"{node.found.stats.address} has fallen back to a slower route ({', '.join(causes)})."
                )
                + "\n",
                style="yellow",
            )
    obstacles = [node.found for node in nodes if isinstance(node.found, Obstacle)]
    for cure in dict.fromkeys(obstacle.cure for obstacle in obstacles):
        for detail, count in Counter(one.detail for one in obstacles if one.cure == cure).items():
            more = f" The same holds for {counted(count - 1, 'other node')}." if count > 1 else ""
            console.print(printable(f"Cannot read {detail}.{more}"), style="yellow", soft_wrap=True)
        console.print(f"{cure}\n" if cure else "")
    first = "Run 'towline top ADDRESS' to watch a node." if nodes else "No node was found."
    console.print(
        f"{first} This list cannot see nodes in other network namespaces, such as other containers and "
        "pods: run it there, or give such a node's address.",
        style="dim" if nodes else "",
    )


def _row(node: Neighbour, stats: Stats) -> tuple[str, ...]:
    return (
        stats.address,
        str(node.pid or "-"),
        shortened(node.process, 30) or "-",
        duration(stats.uptime),
        f"{stats.pool_bytes_used / stats.pool_bytes:.0%}" if stats.pool_bytes else "-",
        f"{len(stats.peers):,}",
        format_size(sum(stats.bytes_received.values()) + sum(stats.bytes_sent.values())),
        f"{sum(stats.errors.values()) - stats.errors.get('Cancelled', 0):,}",
    )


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
    parts += *_fallbacks(stats), *_holders(stats, most_holders)
    # Last, so that a screen that is too short loses only the quietest peers.
    parts += "", *_peers(found)
    return Group(*parts)


def _fallbacks(stats: Stats) -> Iterator[RenderableType]:
    if rows := [(cause, format_size(one.bytes), one.detail) for cause, one in stats.slow_paths.items()]:
        yield from ("", terminal.table(("Fallback", ">Moved", "Cause and cure"), rows))


def _holders(stats: Stats, most: int | None) -> Iterator[RenderableType]:
    """A node that is isolated or open to anyone gives no names."""
    if requests := [
        (shortened(one.group) or "-", f"{one.items:,}", format_size(one.bytes), duration(one.seconds))
        for one in stats.groups[:most]
    ]:
        yield from ("", terminal.table(("Request", ">Items", ">Holds", ">Age"), requests))
    if items := [
        (
            shortened(one.key) or "-",
            one.use,
            format_size(one.bytes),
            duration(one.seconds),
            shortened(one.group) or "-",
        )
        for one in stats.pool_holders[:most]
    ]:
        yield from ("", terminal.table(("Largest in the pool", "Use", ">Size", ">Age", "Request"), items))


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
    yield terminal.table(("Peer", "Transport", ">In", ">Out", ">Reading"), rows)
    for transport, reason in sorted({(peer.transport, peer.reason) for peer in peers.values()}):
        yield Text(printable(f"{transport}: {reason}"), "dim")
