"""What has happened, what was wrong with it, and whether it was enough to mean something."""

import collections
import threading

from support import MIB

# docs/reference/guarantees.md: the longest that a fence may take. It covers the permit of a raw write too.
_FENCE = 5
_ERRORS = {"Timeout", "Cancelled", "Expired", "PeerLost", "PoolFull"}
# These do not wait for a peer to listen, and may name a region that has gone.
_RAW_ERRORS = _ERRORS | {"Unavailable", "InvalidArgument"}

VERBS = ["put", "get", "push", "take", "stream", "follow", "read", "write"]
FAULTS = ["kill", "freeze", "withdraw", "partition", "reset", "loss", "delay"]
ROUTES = ["inline", "mapped", "attach", "ring", "stream"]


class Ledger:
    def __init__(self):
        self.violations = []
        self.failed = threading.Event()
        self._lock = threading.Lock()
        self._counts = collections.Counter()
        self._latest = 0.0

    def count(self, *what, amount=1):
        with self._lock:
            self._counts[what] += amount

    def record(self, *what, amount):
        self._counts[what] = amount

    def __getitem__(self, what):
        return self._counts[what if isinstance(what, tuple) else (what,)]

    def violate(self, text):
        self.violations.append(text)
        self.failed.set()

    def judge(self, life, ending, story):
        """Holds one final status against the promise."""
        self.count(ending.verb, ending.status)
        self.count("torn", amount=ending.is_torn)
        is_abort = ending.verb == "stream" and ending.status != "done"
        is_remembered = is_abort or ending.verb == "take" or ending.status == "Cancelled"
        self.count("remembered", life.member.name, amount=is_remembered)
        what = f"{ending.verb} on {life.member.name} ({story}) ended in {ending.status} {ending.message}"
        if ending.is_wrong:
            self.violate(f"wrong bytes: {what}")
        if ending.status not in {"done", *(_RAW_ERRORS if ending.verb in ("read", "write") else _ERRORS)}:
            self.violate(f"an error that nothing explains: {what}")
        late = ending.ended - ending.deadline - life.frozen_between(ending.began, ending.ended)
        self._latest = max(self._latest, late)
        if late > _FENCE:
            self.violate(f"{late:.1f} s past its deadline: {what}")

    def lacks(self, minutes):
        """What the run has not had enough of. Each floor is a small share of what an idle machine reaches."""
        floors = {(verb, "done"): 20 for verb in VERBS}
        floors |= {("fault", fault): 0.5 for fault in FAULTS}
        floors |= {("bytes", route): 100_000 for route in ROUTES}
        floors |= {("torn",): 5, ("get", "Cancelled"): 1, ("bytes_relayed",): 1_000_000}
        short = [" ".join(what) for what, floor in floors.items() if self[what] < floor * minutes]
        short += [f"hits by {fault}" for fault in FAULTS if self["hit", fault] < minutes // 2]
        if sum(self["hit", fault] for fault in FAULTS) < 10 * minutes:
            short.append("hits in all")
        if sum(self[verb, "PeerLost"] for verb in VERBS) < minutes:
            short.append("lost peers")
        return short

    def report(self):
        statuses = ["done", *sorted(_RAW_ERRORS), "killed"]
        print(_row("ended in", *statuses))
        for verb in VERBS:
            print(_row(verb, *(self[verb, status] for status in statuses)))
        print("\n" + _row("faults", *FAULTS))
        print(_row("in all", *(self["fault", fault] for fault in FAULTS)))
        print(_row("in flight", *(self["hit", fault] for fault in FAULTS)))
        print("\n" + _row("survivors", *ROUTES))
        print(_row("MiB read", *(self["bytes", route] // MIB for route in ROUTES)))
        relayed, bypassed = self["bytes_relayed"] // MIB, self["hops_bypassed"]
        print(f"They read {relayed} MiB from other ranks, and bypassed {bypassed} hops.")
        print(f"\n{self['torn']} operations ended with their destination partly filled.")
        print(f"The latest status came {self._latest:.2f} s after its deadline, not counting time frozen.")


def _row(title, *cells):
    return f"{title:<10}" + "".join(f"{cell:>{16 if len(cells) > len(FAULTS) else 11}}" for cell in cells)
