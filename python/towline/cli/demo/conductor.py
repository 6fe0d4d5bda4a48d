"""Leads the sender and the receivers through the work."""

import os
from collections.abc import Callable

import towline
from towline import _core
from towline._errors import about
from towline._text import printable
from towline._variables import variable
from towline.cli import children
from towline.cli.demo import messages, worker
from towline.cli.demo.report import Outcome, Process, Report
from towline.cli.demo.workload import Workload

_ROLES = ("sender", "receiver 1", "receiver 2")
_SLOT_ALIGNMENT = 4096


def run(work: Workload, transport: str | None, rounds: int, on_progress: Callable[[float], None]) -> Report:
    """`on_progress` is given the share of the work that is done, never while a get is being timed."""
    pool = _pool_bytes(work)
    start = messages.Start({**children.private(), "pool": pool, "transport": transport})
    # Resolved here, as a name such as /dev/stdin means another file in the sender.
    path = None if work.path is None else os.fsencode(os.path.realpath(work.path))

    with children.Crew() as crew:
        sender, *receivers = members = [crew.start(role, worker.answer) for role in _ROLES]
        source, *destinations = [
            Process(member.role, member.process.pid, crew.ask(member, start, messages.Started).address)
            for member in members
        ]
        report = Report(work, rounds, pool, source, destinations)
        # Each item counts one byte more than it has, so that empty ones move the bar too.
        done, total = 0, (work.nbytes + len(work.items)) * rounds * len(receivers)
        for number, item in enumerate(work.items):
            outcome = Outcome(item, crew.ask(sender, messages.Load(item, path), messages.Loaded).fingerprints)
            for turn in range(rounds):
                key = f"item-{number}-round-{turn}"
                crew.ask(sender, messages.Put(key, len(receivers)), messages.Done)
                # One after the other, so that neither's checking takes a core from the other's get.
                for receiver, destination in zip(receivers, destinations, strict=True):
                    got = crew.ask(receiver, messages.Get(source.address, key), messages.Got)
                    outcome.record(receiver.role, got.seconds, got.fingerprints)
                    destination.transport, destination.reason = got.transport, got.reason
                    done += item.nbytes + 1
                    on_progress(done / total)
                crew.ask(sender, messages.Settle(), messages.Done)
            report.outcomes.append(outcome)
    return report


def _pool_bytes(work: Workload) -> int:
    """Room for the largest item. TOWLINE_POOL is only a ceiling, as one meant for a server may be huge."""
    needed = max(
        sum((tensor.nbytes // _SLOT_ALIGNMENT + 1) * _SLOT_ALIGNMENT for tensor in item.tensors.values())
        for item in work.items
    )
    if setting := variable("TOWLINE_POOL"):
        try:
            ceiling = _core.parse_size(printable(setting))
        except towline.InvalidArgument as error:
            raise about("TOWLINE_POOL", error) from None
        if ceiling < needed:
            raise towline.InvalidArgument(
                f"TOWLINE_POOL: {setting} is less than the {_core.format_size(needed)} "
                "that the largest item needs",
                reason="bad_setting",
                hint="raise it or unset it",
            )
    return needed
