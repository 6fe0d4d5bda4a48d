"""Three hosts with two workers each, and what can be done to them."""

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass, field

from cargo import BAY, CANARY
from processes import Buffer
from remote import Proxy
from support import ALWAYS_ATTACH, PATIENCE, wait_until
from worker import Worker

PLAYERS = 10
OPTIONS = {
    "pool": "24MiB",
    "token": "chaos",
    "peer_timeout": 1,
    "max_lease": 4,
    "delivery_ttl": 2,
    "threads": 2,
    "streams": 2,
}
# Slow enough that a transfer between hosts is there to be hit, at little cost in CPU.
_RATE = "tbf rate 500mbit burst 512k latency 40ms"
_DELAY_MS = "20+10"
# A raw address that outlives its process must mean nothing in the next, so each maps its bays elsewhere.
_ADDRESSES = itertools.count(0x2000_0000_0000, 2 * PLAYERS * BAY)


class Life:
    """One process of a member. The conductor sees its bays too."""

    def __init__(self, member):
        self.member = member
        self.is_killed = False
        self.base = next(_ADDRESSES)
        self._arena = Buffer(PLAYERS * BAY)
        self._arena.array[:] = CANARY
        self.bays = self._arena.array.reshape(PLAYERS, BAY)
        self.last_uses = ["nothing"] * PLAYERS
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(PLAYERS)), strict=True)
        self.hands = [Proxy(connection, PATIENCE) for connection in ours]
        options = {**OPTIONS, **member.options, "listen": member.address}
        self.remote = member.host.spawn(
            Worker, connections=theirs, arena=self._arena, at=self.base, **options
        )
        for connection in theirs:
            connection.close()
        self.remote.expose()
        self._freezes = []

    def kill(self):
        if not self.is_killed:
            self.is_killed = True
            os.kill(self.remote.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def frozen(self):
        span = [time.monotonic(), math.inf]
        self._freezes.append(span)
        self.remote.freeze()
        try:
            yield
        finally:
            self.remote.thaw()
            span[1] = time.monotonic()

    def frozen_between(self, began, ended):
        return sum(max(min(ended, end) - max(began, start), 0) for start, end in self._freezes)

    @property
    def is_up(self):
        return not self.is_killed and not (self._freezes and self._freezes[-1][1] == math.inf)


@dataclass(eq=False)
class Member:
    name: str
    host: object
    ip: str
    port: int
    is_mortal: bool
    options: dict = field(default_factory=dict)
    life: Life = None

    @property
    def address(self):
        return f"{self.ip}:{self.port}"

    def start(self):
        if self.life:
            self.host.reap(self.life.remote)
        self.life = Life(self)


class Cluster:
    """On each host, one worker lives through the whole run, and its neighbour may be killed."""

    def __init__(self, site, folder, is_plain):
        self._site = site
        self.members = []
        for number, name in enumerate("abc", 1):
            ip = f"10.77.0.{number}"
            host = site.host(lan=f"{ip}/24")
            host.run(f"tc qdisc add dev lan root {_RATE}")
            self.members += [
                Member(f"{name}1", host, ip, 7001, False),
                Member(f"{name}2", host, ip, 7002, True),
            ]
        _, _, _, b2, c1, c2 = self.members
        b2.options = {"isolate": True}
        c2.options = {"checksum": True, **ALWAYS_ATTACH}
        c1.options = {"ranks": [c1.address, c2.address], **ALWAYS_ATTACH}
        self._lay_slow_line(folder)
        for member in self.members:
            if is_plain:
                member.options["encrypt"] = False
            member.start()

    @property
    def survivors(self):
        return [member for member in self.members if not member.is_mortal]

    @property
    def mortals(self):
        return [member for member in self.members if member.is_mortal]

    def ranks_of(self, member):
        ranks = member.options.get("ranks", [member.address])
        return [rank for rank in self.members if rank.address in ranks]

    @contextlib.contextmanager
    def filtered(self, host, incoming="", outgoing=""):
        """Applies a rule of nftables to each direction of the host's link."""
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} lan {rule}; }}; "
            for hook, side, rule in [("input", "iifname", incoming), ("postrouting", "oifname", outgoing)]
            if rule
        ]
        host.run(f"nft 'table ip fault {{ {''.join(chains)} }}'")
        try:
            yield
        finally:
            host.run("nft delete table ip fault")

    @contextlib.contextmanager
    def delayed(self, host):
        move = f"ip link set dev {self._site.port(host, 'lan')} master"
        self._site.switch.run(f"{move} far")
        try:
            yield
        finally:
            self._site.switch.run(f"{move} lan")

    def _lay_slow_line(self, folder):
        """Joins a second network to the first through wirefilter, as not every kernel has netem."""
        switch, hub = self._site.switch, folder / "hub"
        self._site.add_network("far")
        for network in ("far", "lan"):
            switch.run(
                f"ip tuntap add to-{network} mode tap; ip link set dev to-{network} master {network} up"
            )
        switch.start("vde_switch", "--hub", "--tap", "to-far", "--sock", hub)
        wait_until((hub / "ctl").exists)
        switch.start("wirefilter", "-v", f"{hub}:tap://to-lan", "-d", _DELAY_MS)
        wait_until(lambda: all("LOWER_UP" in switch.run(f"ip link show to-{end}") for end in ("far", "lan")))
