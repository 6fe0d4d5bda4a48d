"""Players, each of which has one transfer after another made between workers that it draws."""

import itertools
import time
from dataclasses import dataclass
from random import Random

import numpy as np

from cargo import BAY, Cargo, Place, strays
from remote import ProcessEnded, RemoteError
from support import KIB
from worker import Ending, Plan

# With this, all processes together use about half a core.
_MEAN_PAUSE = 0.15
# A writer that is killed gives no status, and what it has sent may land for this long.
_PERMIT = 1.1


@dataclass(frozen=True, eq=False)
class Flight:
    """A transfer into memory that the conductor sees."""

    source: object
    destination: object
    place: Place
    bay: np.ndarray
    # None for a raw transfer.
    key: str | None

    @property
    def is_on_one_host(self):
        return self.source.member.host is self.destination.member.host

    def is_under_way(self):
        return self.place.is_partly_filled(self.bay)


class Player:
    def __init__(self, number, cluster, ledger, seed):
        self.flights = []
        self._number = number
        self._cluster = cluster
        self._ledger = ledger
        self._random = Random(f"{seed}/player {number}")
        self._keys = (f"{number}-{count}" for count in itertools.count())
        self._story = ""

    def play(self, stop):
        while not stop.wait(self._random.expovariate(1 / _MEAN_PAUSE)):
            scenarios = [self._get, self._push, self._stream, self._write, self._read]
            (scenario,) = self._random.choices(scenarios, [4, 3, 2, 2, 1])
            scenario(next(self._keys))
            self.flights = []

    def inspect(self, life):
        """Nothing may have landed in this player's bay since its last final status."""
        if late := strays(life.bays[self._number]):
            self._ledger.violate(
                f"{late} bytes landed on {life.member.name} after a final status, or out of bounds. "
                f"Its last use was {life.last_uses[self._number]}"
            )

    def _get(self, key):
        source, reader = self._cast(key, self._pair())
        cargo = Cargo.draw(self._random)
        select = self._selection(cargo)
        out = self._place(cargo.array[select or ...].shape, in_pool=0.3)
        self._watch(source, reader, out, key)
        plan = self._plan()
        got, put = self._together(
            (reader, "get", source.member.address, key, select, cargo, out, plan),
            (source, "put", key, cargo, *self._source(cargo), self._plan(min(plan.timeout, 1))),
        )
        if got and put and put.status == "done" and got.status != "done":
            self._ledger.violate(f"a read that failed was counted ({self._story}): {got.message}")

    def _push(self, key):
        sender, *named = self._members(self._random.choice([2, 3, 4]))
        named = [member for member in named if sender not in self._cluster.ranks_of(member)]
        ranks = list(dict.fromkeys(rank for member in named for rank in self._cluster.ranks_of(member)))
        if not ranks:
            return
        sender, *ranks = self._cast(key, [sender, *ranks])
        # Content comes from a few items that change with time, so that players share it and caches turn over.
        has_content = self._random.random() < 0.4
        drawn = Random(int(time.monotonic()) + self._random.randrange(3)) if has_content else self._random
        cargo = Cargo.draw(drawn)
        content = repr(cargo) if has_content else None
        plan, takes = self._plan(), []
        for rank in ranks:
            out = self._place(cargo.array.shape, in_pool=0.4)
            self._watch(sender, rank, None if content else out, key)
            takes.append((rank, "take", key, content, cargo, out, self._plan(min(plan.timeout, 1))))
        addresses = [member.address for member in named]
        self._together(*takes, (sender, "push", addresses, key, content, cargo, *self._source(cargo), plan))

    def _stream(self, key):
        writer, *readers = self._cast(key, self._pair() if self._random.random() < 0.7 else self._members(3))
        cargo, plan, follows = Cargo.draw(self._random), self._plan(), []
        for reader in readers:
            out = Place.draw(self._random, cargo.array.shape)
            self._watch(writer, reader, out)
            follows.append(
                (reader, "follow", writer.member.address, key, cargo, out, self._plan(min(plan.timeout, 1)))
            )
        source = Place.draw(self._random, cargo.array.shape), self._random.random() < 0.5
        self._together(*follows, (writer, "stream", key, len(readers), cargo, *source, plan))

    def _write(self, key):
        writer, target = self._cast(key, self._pair())
        cargo, here, there = self._raw_places()
        bay = target.bays[self._number]
        self._watch(writer, target, there)
        job = writer, "write", *self._aim(target, there), cargo, here, self._plan()
        if self._random.random() < 0.15:
            written, is_whole = self._with_reclaim(job, target, cargo, there)
        else:
            (written,) = self._together(job)
            if written is None:
                time.sleep(_PERMIT)
                self._fence(target)
            is_whole = written and written.status == "done" and np.array_equal(there.read(bay), cargo.array)
            self._ledger.count("torn", amount=bool(written) and there.is_partly_filled(bay))
            there.spoil(bay)
        if written and written.status == "done" and is_whole is False:
            self._ledger.violate(f"wrong bytes: a write ({self._story}) ended in done")

    def _read(self, key):
        reader, target = self._cast(key, self._pair())
        cargo, here, there = self._raw_places()
        there.write(target.bays[self._number], cargo.array)
        self._watch(target, reader, here)
        job = reader, "read", *self._aim(target, there), cargo, here, self._plan()
        if self._random.random() < 0.25:
            self._with_reclaim(job, target, cargo, there)
        else:
            self._together(job)
        there.spoil(target.bays[self._number])

    def _with_reclaim(self, job, target, cargo, there):
        is_whole, ending = self._together((target, "reclaim", self._moment(), cargo, there), job)
        if ending is None:
            time.sleep(_PERMIT)
        self._together((target, "expose"))
        if is_whole is None:
            there.spoil(target.bays[self._number])
        return ending, is_whole

    def _fence(self, target):
        self._together((target, "withdraw"))
        self._together((target, "expose"))

    def _together(self, *jobs):
        """Runs the jobs at once, and returns their answers: None from a worker that was killed."""
        for life, name, *arguments in jobs:
            life.hands[self._number].tell(name, *arguments)
        return [self._answer(life, name) for life, name, *_ in jobs]

    def _answer(self, life, name):
        what = f"{name} on {life.member.name} ({self._story})"
        try:
            answer = life.hands[self._number].answer()
        except ProcessEnded:
            assert life.is_killed, f"the process has died during {what}"
            self._ledger.count(name, "killed")
            return None
        except RemoteError as error:
            raise AssertionError(f"{what}: {error}") from None
        if isinstance(answer, Ending):
            self._ledger.judge(life, answer, self._story)
            life.last_uses[self._number] = f"{what}, which ended in {answer.status} {answer.message}"
        return answer

    def _cast(self, key, members):
        lives = [member.life for member in members]
        self._story = f"{key} between {', '.join(member.name for member in members)}"
        for life in lives:
            if not life.is_killed:
                self.inspect(life)
            life.last_uses[self._number] = self._story
        return lives

    def _members(self, count):
        """Mostly those that are up, or all players would soon be waiting for the same one."""
        members = self._cluster.members
        if self._random.random() < 0.9:
            members = [member for member in members if member.life.is_up]
        return self._random.sample(members, count)

    def _pair(self):
        first, second = self._members(2)
        (neighbour,) = (one for one in self._cluster.members if one.host is first.host and one is not first)
        return [first, neighbour if neighbour.life.is_up and self._random.random() < 0.4 else second]

    def _plan(self, timeout=None):
        if timeout is None:
            timeout = self._moment() if self._random.random() < 0.1 else self._random.uniform(0.5, 3)
        cancel = self._random.choice(["op", "key", "at"]) if self._random.random() < 0.15 else ""
        return Plan(timeout, cancel, self._moment())

    def _moment(self):
        """From the time of a copy on one host to that of one between hosts."""
        return 10 ** self._random.uniform(-3.3, -0.7)

    def _place(self, shape, in_pool):
        return None if self._random.random() < in_pool else Place.draw(self._random, shape)

    def _source(self, cargo):
        return self._place(cargo.array.shape, in_pool=0.3), self._random.random() < 0.3

    def _selection(self, cargo):
        half = cargo.width // 2
        rows = self._random.sample(range(cargo.rows), (cargo.rows + 1) // 2)
        return self._random.choice([None, None, None, np.s_[:, half:], np.s_[::2, :], np.s_[rows, :half]])

    def _raw_places(self):
        cargo = Cargo.draw(self._random)
        return cargo, *(Place.draw(self._random, cargo.array.shape) for _ in range(2))

    def _aim(self, target, there):
        return target.member.address, there.addresses(target.base + self._number * BAY)

    def _watch(self, source, destination, place, key=None):
        if place and place.nbytes > 64 * KIB:
            self.flights = [
                *self.flights,
                Flight(source, destination, place, destination.bays[self._number], key),
            ]
