"""A stream between two hosts, beside a put and a get with a key for each chunk."""

import time
from collections.abc import Sequence

from benchmarks.harness.case import Case, Plan, Record, rates, verdict
from benchmarks.harness.host import Host, join
from benchmarks.harness.routes import ENCRYPTIONS, Encryption
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, MIB, Move

SMALL = 4096
MIN_SMALL_RATIO = 5
MIN_LARGE_RATIO = 0.9

_SMALL_BYTES = 64 * MIB


class End(Host):
    """Small chunks are copied by the sender and land where Towline puts them. Large ones move in place."""

    def send(self, moves: Sequence[Move], is_stream: bool) -> None:
        """Waits for the reader to start, and then sends as fast as it can."""
        chunks, copy = [self.memory[at : at + size] for at, _, size in moves], moves[0].size == SMALL
        self.node.put("start", None).result()
        if not is_stream:
            self.offers += [self.node.put(str(key), chunk, copy=copy) for key, chunk in enumerate(chunks)]
        else:
            with self.node.open_stream("chunks") as writer:
                for chunk in chunks:
                    writer.write(chunk, copy=copy)
            self.offers.append(writer.op)
        self.settle()

    def receive(self, peer: str, moves: Sequence[Move], is_stream: bool) -> float:
        places = [self.memory[at : at + size] for _, at, size in moves]
        outs = [None] * len(moves) if moves[0].size == SMALL else places
        self.node.get(peer, "start")
        started = time.perf_counter()
        if is_stream:
            with self.node.read_stream(peer, "chunks") as reader:
                chunks = [reader.read(out=out) for out in outs]
                assert not list(reader)
        else:
            chunks = [self.node.get(peer, str(key), out=out) for key, out in enumerate(outs)]
        seconds = time.perf_counter() - started
        for place, out, chunk in zip(places, outs, chunks, strict=True):
            if out is None:
                place[:] = chunk.numpy()
        return seconds


def _measure(crew: Crew, plan: Plan, encryption: Encryption) -> Record:
    writer, reader = crew.start(End), crew.start(End)
    address = join(writer, reader, {**encryption.options, "pool": 2 * _SMALL_BYTES}, plan.memory)
    small = tuple(Move(at, at, SMALL) for at in range(0, min(plan.memory, _SMALL_BYTES), SMALL))
    large = (
        tuple(EMBEDDING.moves(plan.memory)) if EMBEDDING.size <= plan.memory else (Move(0, 0, plan.memory),)
    )

    def run_pass(kind: tuple[bool, bool]) -> tuple[int, float]:
        moves = large if kind[0] else small
        reader.clear()
        writer.tell("send", moves, kind[1])
        seconds = reader.receive(address, moves, kind[1])
        writer.answer()
        return reader.check(moves, "stream"), seconds

    run_pass((True, False))
    kinds = [(is_large, is_stream) for is_large in (False, True) for is_stream in (False, True)]
    small_keys, small_stream, large_keys, large_stream = rates(kinds, run_pass, plan.rounds, plan.passes)
    return {
        "small_keys_per_second": small_keys * 1e9 / SMALL,
        "small_chunks_per_second": small_stream * 1e9 / SMALL,
        "small_ratio": small_stream / small_keys,
        "large_keys_gb_per_second": large_keys,
        "large_stream_gb_per_second": large_stream,
        "large_ratio": large_stream / large_keys,
        "is_judged": plan.is_full,
    }


def _rows(record: Record) -> list[list[str]]:
    small = (f"{record[name]:,.0f} a second" for name in ("small_keys_per_second", "small_chunks_per_second"))
    large = (
        f"{record[name]:.2f} GB/s" for name in ("large_keys_gb_per_second", "large_stream_gb_per_second")
    )
    return [
        [label, *figures, f"{record[name]:.2f}", verdict(record[name] >= least, record["is_judged"])]
        for label, figures, name, least in (
            ("4 KiB", small, "small_ratio", MIN_SMALL_RATIO),
            (EMBEDDING.label, large, "large_ratio", MIN_LARGE_RATIO),
        )
    ]


CASE = Case(
    "Streams",
    _measure,
    f"Chunks from one host to another. The targets are ratios of {MIN_SMALL_RATIO} and {MIN_LARGE_RATIO}:",
    ["Traffic", "Chunk", "A key for each", "One stream", "Ratio", "Target"],
    _rows,
    ENCRYPTIONS,
)
