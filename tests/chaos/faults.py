"""Does harm, one fault at a time, and mostly at a moment when it meets a transfer in flight."""

import contextlib
import time
from random import Random

PROCESS_FAULTS = ["kill", "freeze", "withdraw"]
NETWORK_FAULTS = ["partition", "reset", "loss", "delay"]

_LONGEST_AIM = 1.5


def _moments(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(0.0005)


class Saboteur:
    def __init__(self, kinds, cluster, players, ledger, seed):
        self._kinds = kinds
        self._cluster = cluster
        self._players = players
        self._ledger = ledger
        self._random = Random(f"{seed}/{kinds}")
        self._deck = []

    def play(self, stop):
        while not stop.wait(self._random.uniform(0.3, 1.5)):
            # From a deck, so that a short run has every kind.
            self._deck = self._deck or self._random.sample(self._kinds, len(self._kinds))
            kind = self._deck.pop()
            if kind == "withdraw":
                self._withdraw_offers()
                continue
            victim = self._aim(kind)
            with getattr(self, f"_{kind}")(victim):
                # On both sides of peer_timeout, and of a raw write's permit.
                ends = time.monotonic() + self._random.uniform(
                    0.05, 0.5 if kind in ("kill", "reset") else 2.5
                )
                has_hit = self._hits(kind, victim)
                while time.monotonic() < ends and not stop.wait(0.02):
                    has_hit = has_hit or self._hits(kind, victim)
            self._ledger.count("fault", kind)
            self._ledger.count("hit", kind, amount=has_hit)

    def _hits(self, kind, victim):
        """A fault of the network harms both workers of its host."""
        exposed = self._exposed(kind)
        if kind in NETWORK_FAULTS:
            return any(life.member.host is victim.member.host for life in exposed)
        return victim in exposed

    def _aim(self, kind):
        """The rest of the faults fall where they may, as on a handshake."""
        on_one_host = kind in PROCESS_FAULTS and self._random.random() < 0.4
        for _ in _moments(_LONGEST_AIM if self._random.random() < 0.85 else 0):
            if exposed := self._exposed(kind, on_one_host):
                return self._random.choice(exposed)
        return self._random.choice(self._cluster.mortals if kind == "kill" else self._cluster.members).life

    def _exposed(self, kind, on_one_host=False):
        """The processes at either end of a transfer in flight that this kind of fault would hit."""
        return [
            life
            for flight in self._flights()
            if (kind not in NETWORK_FAULTS if flight.is_on_one_host else not on_one_host)
            and flight.is_under_way()
            for life in (flight.source, flight.destination)
            if life is life.member.life and (life.member.is_mortal or kind != "kill")
        ]

    def _flights(self):
        return [flight for player in self._players for flight in player.flights]

    def _withdraw_offers(self):
        """Holds readers still while their sources take their pages back, which chance seldom brings about."""
        for _ in _moments(_LONGEST_AIM):
            for flight in self._flights():
                ends = flight.source, flight.destination
                if (
                    flight.key
                    and flight.is_on_one_host
                    and flight.is_under_way()
                    and all(end.is_up for end in ends)
                ):
                    with flight.destination.frozen():
                        self._ledger.count("fault", "withdraw")
                        self._ledger.count("hit", "withdraw", amount=flight.is_under_way())
                        flight.source.remote.cancel(flight.key)
                        time.sleep(0.05)  # For the source to overwrite them.

    @contextlib.contextmanager
    def _kill(self, life):
        life.kill()
        yield
        life.member.start()

    def _freeze(self, life):
        return life.frozen()

    def _partition(self, life):
        other = self._random.choice(
            [member for member in self._cluster.survivors if member.ip != life.member.ip]
        )
        incoming, outgoing = self._random.choice(
            [
                ("drop", "drop"),
                ("drop", ""),
                ("", "drop"),
                (f"ip saddr {other.ip} drop", f"ip daddr {other.ip} drop"),
            ]
        )
        return self._cluster.filtered(life.member.host, incoming, outgoing)

    def _reset(self, life):
        """Breaks some connections and leaves others, as a NAT that forgets does."""
        rule = "meta l4proto tcp numgen random mod 20 == 0 reject with tcp reset"
        return self._cluster.filtered(life.member.host, rule)

    def _loss(self, life):
        rule = f"numgen random mod 100 < {self._random.choice([2, 10, 30])} drop"
        return self._cluster.filtered(life.member.host, rule)

    def _delay(self, life):
        return self._cluster.delayed(life.member.host)
