"""Tells new weights from old. vLLM resets its encoder cache alike for both, as when it sleeps or pauses."""

import functools
import hashlib
import inspect
import uuid
from collections.abc import Callable, Collection
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from towline.integrations.vllm._messages import Plan, log

_CHUNK_WORDS = 1 << 20


def content_of(identifier: str, weights: str) -> str:
    """The name of an output in every cache and store."""
    return f"{identifier}@weights:{weights}" if weights else identifier


class Weights:
    """Those of an encoder's rank. `gather` gives a value of each rank, and all ranks must call it."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        # Empty for the weights that the encoder started with, and else the same wherever the weights are.
        self.version = ""
        self._gather = gather
        self._worker = _calling_worker()
        self._first = self._checksum()
        self._is_in_doubt = False
        self._has_left_warm_up = False
        # By identifier, the versions of what stayed in vLLM's cache, or on its way there, through a change.
        self._survivors: dict[str, str] = {}
        # vLLM's own transfer of weights resets nothing.
        if finish := getattr(self._worker, "finish_weight_update", None):
            self._worker.finish_weight_update = self._doubting(finish)

    def version_of(self, identifier: str) -> str:
        """For an output in vLLM's cache."""
        return self._survivors.get(identifier, self.version)

    def on_encoded(self, identifier: str) -> None:
        self._survivors.pop(identifier, None)

    def doubt(self) -> None:
        self._is_in_doubt = True

    def update(self, plan: Plan, cached: Collection[str]) -> bool:
        """True if the version is new. Weights change after the reset, and cannot be read during sleep."""
        self._has_left_warm_up |= plan.was_reset
        self._survivors = {name: version for name, version in self._survivors.items() if name in cached}
        if not plan.is_awake:
            return False
        before = self.version
        if self._is_in_doubt:
            checksum = self._checksum() or (uuid.uuid4().hex if self._has_left_warm_up else None)
            checksums, changes = zip(*self._gather((checksum, checksum != self._first)), strict=True)
            self.version = _digest(checksums) if any(changes) else ""
        self._is_in_doubt, self._has_left_warm_up = False, True
        if self.version != before:
            self._survivors = {name: self._survivors.get(name, before) for name in cached}
        return self.version != before

    def _doubting(self, finish: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(finish)
        def finish_and_doubt(*arguments: object, **keywords: object) -> object:
            self._is_in_doubt = self._has_left_warm_up = True
            return finish(*arguments, **keywords)

        return finish_and_doubt

    def _checksum(self) -> str | None:
        """None if the weights cannot be read, so that each reset must count as a change."""
        if self._worker is None:
            return None
        try:
            return _checksum(self._worker.get_model())
        except (RuntimeError, TypeError) as error:  # Some quantised tensors do not show their bytes.
            log.warning("The weights cannot be read, so each sleep or pause counts as new ones: %s", error)
            return None


def _calling_worker() -> Any:
    """vLLM gives a connector no reference to the model, but its worker is what starts the connector."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(worker := frame.f_locals.get("self"), WorkerBase):
            return worker
    return None


def _checksum(model: torch.nn.Module) -> str:
    """Runs on the weights' own device. Each word has an odd factor of its own, so that order counts too."""
    factors: dict[torch.device, torch.Tensor] = {}
    sums = []
    for parameter in model.parameters():
        if parameter.is_meta or parameter.numel() == 0:
            continue
        if parameter.device not in factors:
            generator = torch.Generator().manual_seed(0)
            drawn = torch.randint(1 << 62, (_CHUNK_WORDS,), generator=generator, device="cpu")
            factors[parameter.device] = (2 * drawn + 1).to(parameter.device)
        words = parameter.detach().contiguous().view(-1)
        words = words.view({1: torch.int8, 2: torch.int16}.get(words.element_size(), torch.int32))
        chunks = torch.split(words, _CHUNK_WORDS)
        sums.append(torch.stack([(one * factors[one.device][: len(one)]).sum() for one in chunks]).tolist())
    return _digest(sums)


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
