"""Mooncake's transfer engine, and Towline's drop-in for it."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.engines.base import Call, Engine
from benchmarks.harness import memory, namespace
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Move
from loopback import require_loopback_only


class Mooncake(Engine):
    module = "mooncake.engine"

    def open(self, size: int) -> None:
        if not self.setup.route:
            require_loopback_only()
        self.take_memory(size)
        self._engine = importlib.import_module(self.module).TransferEngine()
        protocol = self.setup.options.get("protocol", "tcp")
        if status := self._engine.initialize(namespace.HOST, "P2PHANDSHAKE", protocol, ""):
            raise BenchmarkError(f"initialize returned {status}")
        if status := self._engine.register_memory(self.base, size):
            raise BenchmarkError(f"register_memory returned {status}")

    def introduction(self) -> tuple[str, int]:
        return f"{namespace.HOST}:{self._engine.get_rpc_port()}", self.base

    def connect(self, introduction: tuple[str, int]) -> None:
        self._peer, self._peer_base = introduction

    def calls(self, moves: Sequence[Move]) -> list[Call]:
        transfer = self._engine.transfer_sync_write if self.setup.writes else self._engine.transfer_sync_read
        return [
            self._call(transfer, self.base + here, self._peer_base + there, move.size)
            for move, (here, there) in zip(moves, map(self.ends, moves), strict=True)
        ]

    def call_for_pages(self, pages: memory.Pages) -> Call:
        engine = self._engine
        transfer = engine.batch_transfer_sync_write if self.setup.writes else engine.batch_transfer_sync_read
        here, there = self.page_ends(pages)
        local, remote = (self.base + here).tolist(), (self._peer_base + there).tolist()
        return self._call(transfer, local, remote, [pages.size] * here.size)

    def _call(self, transfer: Callable[..., int], local: object, remote: object, size: object) -> Call:
        peer = self._peer

        def call() -> None:
            if status := transfer(peer, local, remote, size):
                raise BenchmarkError(f"a transfer returned {status}")

        return call


class DropIn(Mooncake):
    module = "towline.compat.mooncake"

    def stats(self) -> Mapping[str, Any]:
        return dict(self._engine.stats())
