"""Towline: the source puts without a copy, and the destination gets into its own memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import towline
from benchmarks.engines.base import Call, Engine
from benchmarks.harness import memory
from benchmarks.harness.workloads import Move


class Towline(Engine):
    def open(self, size: int) -> None:
        self.allocate(size)
        self._offers: list[towline.Op] = []

    def allocate(self, size: int) -> None:
        self._node = towline.Node(**self.setup.options)
        self.take_memory(size)

    def introduction(self) -> str:
        return self._node.address

    def connect(self, introduction: str) -> None:
        self._peer = introduction

    def offer(self, moves: Sequence[Move]) -> None:
        self._offers = [
            self._node.put(str(move.source), self.memory[move.source : move.source + move.size], copy=False)
            for move in moves
        ]

    def offer_pages(self, pages: memory.Pages) -> None:
        data = towline.pages(self.memory.reshape(-1, pages.size), pages.sources)
        self._offers = [self._node.put("pages", data, copy=False)]

    def calls(self, moves: Sequence[Move]) -> list[Call]:
        return [self._call(str(source), self.memory[at : at + size]) for source, at, size in moves]

    def call_for_pages(self, pages: memory.Pages) -> Call:
        return self._call("pages", towline.pages(self.memory.reshape(-1, pages.size), pages.destinations))

    def _call(self, key: str, out: object) -> Call:
        get, peer = self._node.get, self._peer

        def call() -> None:
            get(peer, key, out=out)

        return call

    def settle(self) -> None:
        while self._offers:
            self._offers.pop().result()

    def stats(self) -> Mapping[str, Any]:
        return self._node.stats()


class RegisteringTowline(Towline):
    def allocate(self, size: int) -> None:
        super().allocate(size)
        self._node.register(self.memory)


class TowlineInPool(Towline):
    def allocate(self, size: int) -> None:
        # Part of a pool is kept for receiving, and `empty` cannot have it.
        self._node = towline.Node(pool=size + size // 4, prefault=True, **self.setup.options)
        self.memory = np.asarray(self._node.empty(size, "uint8"))
