"""Mooncake's transfer engine, and Towline's drop-in for it."""

import importlib
from collections.abc import Sequence

from benchmarks import memory, namespace, routes
from benchmarks.engines.base import Call, Engine
from benchmarks.errors import BenchmarkError
from benchmarks.workloads import Move


class Mooncake(Engine):
    module = "mooncake.engine"

    def open(self, size: int) -> None:
        namespace.require_loopback_only()
        self.memory = memory.ordinary(size)
        self._engine = importlib.import_module(self.module).TransferEngine()
        if status := self._engine.initialize(namespace.HOST, "P2PHANDSHAKE", "tcp", ""):
            raise BenchmarkError(f"initialize returned {status}")
        if status := self._engine.register_memory(self.memory.ctypes.data, size):
            raise BenchmarkError(f"register_memory returned {status}")

    def introduction(self) -> tuple[str, int]:
        return f"{namespace.HOST}:{self._engine.get_rpc_port()}", self.memory.ctypes.data

    def connect(self, introduction: tuple[str, int]) -> None:
        self._peer, self._peer_base = introduction

    def calls(self, moves: Sequence[Move]) -> list[Call]:
        return [self._call(move) for move in moves]

    def _call(self, move: Move) -> Call:
        transfer = self._engine.transfer_sync_write if self.setup.writes else self._engine.transfer_sync_read
        here, there = self.ends(move)
        arguments = self._peer, self.memory.ctypes.data + here, self._peer_base + there, move.size

        def call() -> None:
            if status := transfer(*arguments):
                raise BenchmarkError(f"a transfer returned {status}")

        return call


class DropIn(Mooncake):
    module = "towline.compat.mooncake"

    def settle(self) -> None:
        routes.confirm_route(self._engine.stats(), self.setup.route)
