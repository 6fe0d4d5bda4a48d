"""The checks of another node."""

import contextlib
import functools
import secrets

import towline
from towline import _arguments, _core
from towline._text import counted, duration
from towline.cli import children
from towline.cli.doctor.finding import Finding, sentence
from towline.cli.inspection import Obstacle, Stats, at_once, inspect


def check(address: str, timeout: float) -> list[Finding]:
    try:
        stats = inspect(address, timeout).stats
    except Obstacle as obstacle:
        return [_failure("connection", obstacle)]
    findings = [
        Finding(
            "connection",
            "ok",
            f"it runs Towline {stats.version}, and has been up for {duration(stats.uptime)}",
        ),
        _advertised(address, stats, timeout),
        *_ranks(stats, timeout),
        _path(address, timeout, stats.open_to_anyone),
        *(Finding("slow path", "warning", one.detail) for one in stats.slow_paths.values()),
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
        if inspect(stats.address, timeout).stats.incarnation != stats.incarnation:
            problem = f"{stats.address}, which leads to another node from here"
        elif stats.address_setting and _is_loopback(stats.address):
            cure = f"If other hosts must call it, set {stats.address_setting} to an address that they reach."
            return Finding(name, "ok", f"{stats.address} leads to it, but only from its own host", cure)
        else:
            return Finding(name, "ok", f"{stats.address} leads to it")
    except Obstacle as obstacle:
        problem = obstacle.detail
    except towline.InvalidArgument as error:
        problem = error.detail
    host, port, _ = _core.parse_listen(address)
    # No setting of a framework has a place for the outer port of a port mapping.
    if stats.address_setting and stats.address.endswith(f":{port}"):
        setting, example = stats.address_setting, host
    else:
        setting, example = "its advertise (TOWLINE_ADVERTISE)", address
    such = "" if _is_loopback(address) else f", such as {example}"
    cure = f"Set {setting} to an address that its peers reach{such}."
    return Finding(name, "failed", f"it tells its peers to call {problem}", cure, "advertised")


def _is_loopback(address: str) -> bool:
    return _arguments.is_loopback(_core.parse_listen(address)[0])


def _ranks(stats: Stats, timeout: float) -> list[Finding]:
    if not stats.ranks:
        return []
    check_rank = functools.partial(_rank, timeout=timeout, setting=stats.address_setting)
    failures = list(filter(None, at_once(check_rank, stats.ranks)))
    return failures or [
        Finding("ranks", "ok", f"it has {counted(len(stats.ranks), 'rank')}, and each answers")
    ]


def _rank(address: str, timeout: float, setting: str) -> Finding | None:
    try:
        inspect(address, timeout)
    except Obstacle as obstacle:
        finding = _failure("ranks", obstacle)
        if setting and obstacle.cause in ("name", "unreachable", "refused"):
            finding.cure = (
                "Check that the rank runs, and that no firewall closes its port. "
                f"If its address is wrong, correct {setting} on its host."
            )
        return finding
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
            return Finding("path", "failed", "the node ended the session at once", cause="path")
    except towline.Error as error:
        if error.reason != "no_transport":
            return Finding("path", "failed", error.detail, sentence(error.hint), "path")
        cure = (
            "Set transport to auto at both ends, or to a transport that both have. "
            "It comes from a connector's settings, or else from TOWLINE_TRANSPORT."
        )
        return Finding("path", "failed", str(error), cure, "path")
