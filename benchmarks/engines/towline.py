"""Towline: the source puts without a copy, and the destination gets into its own memory."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import towline
from benchmarks import memory, routes
from benchmarks.engines.base import Call, Engine
from benchmarks.workloads import Move


class Towline(Engine):
    def open(self, size: int) -> None:
        self.allocate(size)
        self._offers: list[towline.Op] = []
        self._expected: dict[str, int] = {}

    def allocate(self, size: int) -> None:
        self._node = towline.Node(**self.setup.options)
        self.memory = memory.ordinary(size)

    def introduction(self) -> str:
        return self._node.address

    def connect(self, introduction: str) -> None:
        self._peer = introduction

    def offer(self, moves: Sequence[Move]) -> None:
        self._offers = [
            self._node.put(str(move.source), self.memory[move.source : move.source + move.size], copy=False)
            for move in moves
        ]

    def calls(self, moves: Sequence[Move]) -> list[Call]:
        calls: list[Call] = []
        for source, destination, size in moves:
            routes.expect(self._expected, self.setup.route, size)
            out = self.memory[destination : destination + size]
            calls.append(partial(self._node.get, self._peer, str(source), out=out))
        return calls

    def settle(self) -> None:
        while self._offers:
            self._offers.pop().result()
        routes.confirm(self._node.stats(), self._expected)


class TowlineInPool(Towline):
    def allocate(self, size: int) -> None:
        # Part of a pool is kept for receiving, and `empty` cannot have it.
        self._node = towline.Node(pool=size + size // 4, **self.setup.options)
        self.memory = np.asarray(self._node.empty(size, "uint8"))
