"""What a client and its server agree on. All of it travels as items, on connections that the client opens.

The server always offers `GREETING`. A client pushes an order to `ORDERS`, and gets the order's "ready". It
then gets the order's "data", or pushes under numbers from 0. It ends that with a cancel, and after pushes
gets the "verdict".
"""

import contextlib
import random
import secrets
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import msgspec

import towline
from towline._core import format_size
from towline.cli import children

GREETING = "towline-bench/1"
ORDERS = "towline-bench/orders"
# For one transfer, or one answer.
PATIENCE_SECONDS = 60
_MOST_PARALLEL = 64
_MOST_BYTES = 4 << 30
# No power of two, so that a chunk in the wrong place differs.
_PATTERN_BYTES = 1_000_003
_SLOT_SLACK = 64 << 10

Buffer: TypeAlias = bytearray | towline.Tensor


class Order(msgspec.Struct):
    size: int
    seconds: float
    parallel: int
    pushes: bool
    on_gpu: bool = False
    name: str = msgspec.field(default_factory=lambda: f"towline-bench/{secrets.token_hex(8)}")

    def check(self) -> None:
        if not 1 <= self.parallel <= _MOST_PARALLEL:
            raise towline.InvalidArgument(f"--parallel must be from 1 to {_MOST_PARALLEL}")
        if not 1 <= self.size <= _MOST_BYTES // self.parallel:
            raise towline.InvalidArgument(
                f"--size must be above 0, and times --parallel at most {format_size(_MOST_BYTES)}"
            )

    def key(self, part: object) -> str:
        return f"{self.name}/{part}"

    def source(self, gpu: str) -> Buffer:
        data = bytearray(self._pattern()) * -(-self.size // _PATTERN_BYTES)
        del data[self.size :]
        if not self.on_gpu:
            return data
        with self._pool_on(gpu, 1) as node:
            node.put("data", data, copy=False)
            tensor: towline.Tensor = node.get(node.address, "data", timeout=PATIENCE_SECONDS)
            return tensor

    def destinations(self, gpu: str) -> list[Buffer]:
        if not self.on_gpu:
            return [bytearray(self.size) for _ in range(self.parallel)]
        with self._pool_on(gpu, self.parallel) as node:
            return [node.empty(self.size, "uint8") for _ in range(self.parallel)]

    def is_in(self, destinations: list[Buffer]) -> bool:
        pattern = self._pattern()
        starts = range(0, self.size, _PATTERN_BYTES)
        copies = (one if isinstance(one, bytearray) else bytes(one) for one in destinations)
        return all(one.startswith(pattern[: self.size - at], at) for one in copies for at in starts)

    def _pool_on(self, gpu: str, buffers: int) -> towline.Node:
        """Its tensors outlive it, so the command needs no other library for GPU memory."""
        room = buffers * (self.size + _SLOT_SLACK)
        return towline.Node(**children.private(), transport="tcp", device=gpu, pool=room, receive_share=0)

    def _pattern(self) -> bytes:
        return random.Random(self.name).randbytes(min(self.size, _PATTERN_BYTES)).replace(b"\0", b"\1")


class Answer(msgspec.Struct):
    problem: str = ""
    intact: bool = True
    route: str = ""


def routes(node: towline.Node) -> Counter[str]:
    return Counter(node.stats()["bytes_by_route"])


def main_route(node: towline.Node, before: Counter[str]) -> str:
    """That of most bytes since `before`."""
    return next((route for route, _ in (routes(node) - before).most_common(1)), "")


@contextlib.contextmanager
def registered(node: towline.Node, memory: object) -> Iterator[None]:
    """So that NICs reach it, as they would a KV cache."""
    node.register(memory)
    try:
        yield
    finally:
        node.unregister(memory)
