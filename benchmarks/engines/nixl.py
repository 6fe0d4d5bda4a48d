"""NIXL with its UCX back end, and Towline's drop-in for it."""

import importlib.util
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.engines.base import Call, Engine
from benchmarks.harness import memory
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Move
from loopback import require_loopback_only


def import_api(is_ours: bool) -> ModuleType:
    require_loopback_only()
    theirs = f"nixl_cu{13 if importlib.util.find_spec('nixl_cu13') else 12}"
    return importlib.import_module(f"{'towline.compat.nixl' if is_ours else theirs}._api")


class Nixl(Engine):
    def open(self, size: int) -> None:
        api = import_api(bool(self.setup.route))
        self.take_memory(size)
        self._kind = "VRAM" if self.setup.gpu_memory else "DRAM"
        # The driver makes progress by polling, so a progress thread would only compete with it.
        config = api.nixl_agent_config(enable_prog_thread=not self.drives, backends=[])
        self._agent = api.nixl_agent("driver" if self.drives else "target", config)
        self._agent.create_backend("UCX", dict(self.setup.options))
        self._agent.register_memory([(self.base, size, self.gpu, "")], self._kind)

    def introduction(self) -> tuple[bytes, int, int]:
        return self._agent.get_agent_metadata(), self.base, self.gpu

    def connect(self, introduction: tuple[bytes, int, int]) -> None:
        metadata, self._peer_base, self._peer_gpu = introduction
        if self.drives:
            self._peer = self._agent.add_remote_agent(metadata)

    def calls(self, moves: Sequence[Move]) -> list[Call]:
        return [self._call(*self.ends(move), move.size) for move in moves]

    def call_for_pages(self, pages: memory.Pages) -> Call:
        return self._call(*self.page_ends(pages), pages.size)

    def _descriptors(self, base: int, gpu: int, offsets: ArrayLike, size: int) -> object:
        """Rows of address, length and device, which NIXL takes without converting them."""
        rows = np.zeros((np.size(offsets), 3), dtype=np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = base + np.asarray(offsets), size, gpu
        return self._agent.get_xfer_descs(rows, self._kind)

    def _call(self, here: ArrayLike, there: ArrayLike, size: int) -> Call:
        local = self._descriptors(self.base, self.gpu, here, size)
        remote = self._descriptors(self._peer_base, self._peer_gpu, there, size)
        request = self._agent.initialize_xfer(
            "WRITE" if self.setup.writes else "READ", local, remote, self._peer
        )
        post, poll = self._agent.transfer, self._agent.check_xfer_state

        def call() -> None:
            state = post(request)
            while state == "PROC":
                state = poll(request)
            if state != "DONE":
                raise BenchmarkError(f"a transfer ended in the state {state}")

        return call


class DropIn(Nixl):
    def stats(self) -> Mapping[str, Any]:
        return dict(self._agent.stats())
