"""The checks of another node."""

import concurrent.futures
import contextlib
import functools
import secrets

import towline
from towline import _arguments, _core
from towline._text import counted, duration
from towline.cli import children
from towline.cli.doctor.finding import Finding
from towline.cli.inspection import Obstacle, Stats, inspect

_RANKS_AT_ONCE = 32


def check(address: str, timeout: float) -> list[Finding]:
    try:
        stats, _ = inspect(address, timeout)
    except Obstacle as obstacle:
        return [_failure("connection", obstacle)]
    findings = [
        Finding("connection", "ok", f"Towline {stats.version}, up for {duration(stats.uptime)}"),
        _advertised(address, stats, timeout),
        *_ranks(stats, timeout),
        _path(address, timeout, stats.open_to_anyone),
    ]
    if stats.open_to_anyone:
        detail = (
            "it allows anonymous peers, so whoever reaches it can read and write what it shares; "
            "other hosts and users that call it need TOWLINE_ALLOW_ANONYMOUS too"
        )
        findings.append(Finding("token", "warning", detail, "Set the same TOWLINE_TOKEN on all nodes."))
    return findings


def _failure(name: str, obstacle: Obstacle) -> Finding:
    return Finding(name, "failed", obstacle.detail, obstacle.cure, obstacle.cause)


def _advertised(address: str, stats: Stats, timeout: float) -> Finding:
    name = "advertised address"
    try:
        if inspect(stats.address, timeout)[0].incarnation == stats.incarnation:
            return Finding(name, "ok", f"{stats.address} leads to it")
        problem = f"{stats.address}, which leads to another node from here"
    except Obstacle as obstacle:
        problem = obstacle.detail
    example = "" if _arguments.is_loopback(_core.parse_listen(address)[0]) else f", such as {address}"
    cure = f"Set its advertise (TOWLINE_ADVERTISE) to an address that its peers reach{example}."
    return Finding(name, "failed", f"it tells its peers to call {problem}", cure, "advertised")


def _ranks(stats: Stats, timeout: float) -> list[Finding]:
    if not stats.ranks:
        return []
    pool = concurrent.futures.ThreadPoolExecutor(_RANKS_AT_ONCE)
    try:
        failures = list(filter(None, pool.map(functools.partial(_rank, timeout=timeout), stats.ranks)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return failures or [Finding("ranks", "ok", f"{counted(len(stats.ranks), 'rank')}, and each answers")]


def _rank(address: str, timeout: float) -> Finding | None:
    try:
        inspect(address, timeout)
    except Obstacle as obstacle:
        return _failure("ranks", obstacle)
    return None


def _path(address: str, timeout: float, is_open: bool) -> Finding:
    try:
        patience = max(timeout, children.DIAL_SECONDS)
        # It holds nothing that a stranger could read.
        with towline.Node(
            **children.on_loopback(), pool=0, peer_timeout=patience, allow_anonymous=is_open
        ) as node:
            # Asking for a key that nobody has opens a session, and changes nothing there.
            with contextlib.suppress(towline.NotFound):
                node.get(address, f"towline-doctor-{secrets.token_hex(8)}", timeout=0)
            for peer in node.stats()["peers"].values():
                transport = peer["transport"] + (", with TLS on TCP" if peer["encrypted"] else "")
                return Finding("path", "ok", f"{transport}: {peer['reason']}")
            problem = "the node ended the session at once"
    except towline.Error as error:
        problem = str(error)
    return Finding(
        "path",
        "failed",
        problem,
        "Set transport (TOWLINE_TRANSPORT) to auto at both ends, or to one that both have.",
        "path",
    )
