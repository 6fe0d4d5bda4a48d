"""Between rounds, with no load and no faults: all must have been given back."""

import collections
import contextlib
import time

from cluster import OPTIONS
from support import KIB, MIB

_SETTLING = 30
# For tables and free lists that have grown with a peak of load: in pages, in malloc's bytes, and in objects.
_SLACK, _HEAP_SLACK, _PYTHON_SLACK = 2 * MIB, 256 * KIB, 3000
# Its buffers, and its share of the workers'.
_BYTES_OF_A_CONNECTION = 256 * KIB
_SPARE_THREADS = 8
# docs/guides/push.md: a node remembers how its last 65,536 deliveries ended, and as many cancels.
_MOST_REMEMBERED, _BYTES_TO_REMEMBER = 65536, 512


class Auditor:
    def __init__(self, cluster, players, ledger):
        self._cluster = cluster
        self._players = players
        self._ledger = ledger
        self._at_start = {member: member.life.remote.footprint() for member in cluster.survivors}
        self._warm = {}

    def audit(self):
        """Leaves the mortals dead. Returns a line on each survivor."""
        for member in self._cluster.members:
            member.life.remote.let_go()
        for member in self._cluster.members:
            self._settles(f"accounts stay open on {member.name}", member.life.remote.open_accounts)
            for player in self._players:
                player.inspect(member.life)
        reports = [member.life.remote.stats() for member in self._cluster.survivors]
        for name in "bytes_relayed", "hops_bypassed":
            self._ledger.record(name, amount=sum(stats[name] for stats in reports))
        routes = [stats["bytes_by_route"] for stats in reports]
        for route, size in sum(map(collections.Counter, routes), collections.Counter()).items():
            self._ledger.record("bytes", route, amount=size)
        connected = {member: member.life.remote.footprint() for member in self._cluster.survivors}

        # Sessions and data connections open on demand, so only a node without peers has one right footprint.
        for member in self._cluster.mortals:
            member.life.kill()
        with contextlib.ExitStack() as cuts:
            for member in self._cluster.survivors:
                cuts.enter_context(self._cluster.filtered(member.host, "drop"))
            for member in self._cluster.survivors:
                self._settles(f"{member.name} has more than at its start", lambda m=member: self._surplus(m))
        return [self._weigh(member, connected[member]) for member in self._cluster.survivors]

    def resume(self):
        for member in self._cluster.mortals:
            member.start()
        for member in self._cluster.survivors:
            member.life.remote.expose()

    def _settles(self, complaint, leftovers):
        deadline = time.monotonic() + _SETTLING
        while left := leftovers():
            if time.monotonic() > deadline:
                return self._ledger.violate(f"{complaint}: {left}")
            time.sleep(0.2)
        return None

    def _surplus(self, member):
        first, now = self._at_start[member], member.life.remote.footprint()
        threads = {**first.threads, "towline-copy": OPTIONS["threads"] + _SPARE_THREADS}
        surplus = {name: count - threads.get(name, 0) for name, count in now.threads.items()}
        surplus |= {
            "descriptors": now.descriptors - first.descriptors,
            "mappings": now.mappings - first.mappings,
        }
        return {name: count for name, count in surplus.items() if count > 0}

    def _weigh(self, member, connected):
        alone = member.life.remote.footprint()
        remembered = min(self._ledger["remembered", member.name], 2 * _MOST_REMEMBERED)
        warm, warm_remembered = self._warm.setdefault(member, (alone, remembered))
        explained = (remembered - warm_remembered) * _BYTES_TO_REMEMBER
        if (
            alone.heap_bytes - warm.heap_bytes > _HEAP_SLACK + explained
            or alone.private_bytes - warm.private_bytes > _SLACK + explained
            or alone.python_blocks - warm.python_blocks > _PYTHON_SLACK
        ):
            self._ledger.violate(f"{member.name} has grown from {warm!r} to {alone!r}")
        # What leaks within a session would be given back with it.
        sessions = 2 * (len(self._cluster.members) - 1)
        connections = 2 * OPTIONS["streams"] * sessions
        if (
            connected.descriptors - alone.descriptors > sessions + connections + 2 * OPTIONS["threads"]
            or sum(connected.threads.values()) - sum(alone.threads.values())
            > 2 * OPTIONS["threads"] + _SPARE_THREADS
            or connected.private_bytes - alone.private_bytes > _SLACK + connections * _BYTES_OF_A_CONNECTION
        ):
            self._ledger.violate(f"{member.name} has {connected}, which its sessions do not explain")
        return f"{member.name}: {connected} with peers; {alone} without"
