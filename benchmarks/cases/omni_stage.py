"""One of the two vllm-omni stages whose connectors are compared."""

import gc
import time
from collections.abc import Mapping
from typing import Any

import torch
from vllm_omni.distributed.omni_connectors import ConnectorSpec, OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.utils.initialization import resolve_connector_spec
from vllm_omni.plugins import load_omni_general_plugins

from benchmarks.harness import memory, routes
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Move
from loopback import require_loopback_only

Record = dict[str, Any]


class Stage:
    """Stage 0 puts, and stage 1 gets. Each has one connector for each contender."""

    def __init__(self, stage_id: int, contenders: Mapping[str, tuple[str, Record]], size: int) -> None:
        require_loopback_only()
        load_omni_general_plugins()
        role = "receiver" if stage_id else "sender"
        self._connectors = {
            label: OmniConnectorFactory.create_connector(
                resolve_connector_spec(ConnectorSpec(*spec), stage_id=stage_id, role=role)
            )
            for label, spec in contenders.items()
        }
        if role == "sender":
            self._memory = memory.ordinary(size)
            memory.fill(self._memory)
        # With vLLM loaded, one collection takes longer than many transfers.
        gc.disable()

    def put(self, label: str, key: str, move: Move) -> tuple[float, Record]:
        tensor = torch.from_numpy(self._memory[move.source :][: move.size]).view(torch.bfloat16)
        started = time.perf_counter()
        accepted, _, record = self._connectors[label].put("0", "1", key, tensor)
        seconds = time.perf_counter() - started
        if not accepted:
            raise BenchmarkError(f"{label}: a put failed")
        return seconds, record

    def get(self, label: str, key: str, move: Move, record: Record) -> float:
        started = time.perf_counter()
        found = self._connectors[label].get("0", "1", key, record)
        seconds = time.perf_counter() - started
        if found is None:
            raise BenchmarkError(f"{label}: a get failed")
        # Mooncake's connector wraps the tensor, and frees it with the wrapper.
        tensor = getattr(found[0], "tensor", found[0]).view(torch.uint8)
        if tensor.numel() != move.size:
            raise BenchmarkError(f"{label}: {tensor.numel()} bytes arrived, not {move.size}")
        memory.check(tensor.numpy(), [move._replace(destination=0)])
        return seconds

    def confirm_route(self, label: str, route: str) -> None:
        routes.confirm(self._connectors[label].health()["node"], route)
