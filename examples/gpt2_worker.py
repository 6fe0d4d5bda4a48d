"""One of two processes that each hold a shard of GPT-2, and exchange activations over streams."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import towline

LAYERS, WIDTH, HEAD_WIDTH = 12, 768, 64


class Worker:
    def __init__(self, rank: int, sharding: str) -> None:
        self.node = towline.Node(pool="64MiB")
        self.rank = rank
        self.is_pipeline = sharding == "pipeline"
        self.layers = (
            range(rank * LAYERS // 2, (rank + 1) * LAYERS // 2) if self.is_pipeline else range(LAYERS)
        )
        self.weights: dict[str, torch.Tensor] = {}

    def index_of(self, name: str, shape: tuple[int, ...]) -> Any:
        """This worker's part of a tensor, or None."""
        if self.is_pipeline:
            is_own = not name.startswith("h.") or int(name.split(".")[1]) in self.layers
            return np.s_[...] if is_own else None
        if ".c_attn." in name or ".c_fc." in name:
            return np.s_[..., self.half_of(shape[-1])]
        return np.s_[self.half_of(shape[0])] if name.endswith("c_proj.weight") else np.s_[...]

    def half_of(self, extent: int) -> slice:
        return slice(self.rank * extent // 2, (self.rank + 1) * extent // 2)

    def update(self, trainer: str, key: str) -> int:
        specs = self.node.describe(trainer, key)
        select = {name: index for name, spec in specs.items() if (index := self.index_of(name, spec.shape))}
        if not self.weights:
            whole = {name: torch.empty(specs[name].shape, device="meta") for name in select}
            self.weights = {name: torch.empty(whole[name][index].shape) for name, index in select.items()}
        before = sum(self.node.stats()["bytes_received"].values())
        self.node.get(trainer, key, select=select, out=self.weights, timeout=300)
        return int(sum(self.node.stats()["bytes_received"].values()) - before)

    def generate(self, partner: str, tokens: list[int], count: int) -> list[int]:
        with (
            self.node.open_stream("activations") as writer,
            self.node.read_stream(partner, "activations", timeout=300) as reader,
        ):

            def swap(own: object) -> Any:
                writer.write(own)
                return towline.to_torch(reader.read())

            for _ in range(count):
                tokens = [*tokens, self.next_token(tokens, swap)]
            writer.close()
            assert not list(reader)
        writer.op.result()
        return tokens[-count:]

    def next_token(self, tokens: list[int], swap: Callable[[object], Any]) -> int:
        hidden = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: len(tokens)]
        if self.is_pipeline and self.rank == 1:
            hidden = swap(None)
        for layer in self.layers:
            for part, norm, work in ("attn", "ln_1", self.attend), ("mlp", "ln_2", self.expand):
                inner = work(f"h.{layer}.{part}", self.normalize(f"h.{layer}.{norm}", hidden))
                own = inner @ self.weights[f"h.{layer}.{part}.c_proj.weight"]
                total = own if self.is_pipeline else own + swap(own)
                hidden = hidden + total + self.weights[f"h.{layer}.{part}.c_proj.bias"]
        if self.is_pipeline and self.rank == 0:
            swap(hidden)
            return int(swap(None))
        token = int((self.weights["wte.weight"] @ self.normalize("ln_f", hidden[-1])).argmax())
        if self.is_pipeline:
            swap(token)
        return token

    def normalize(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(
            hidden, [WIDTH], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        )

    def attend(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        mixed = (
            hidden @ self.weights[f"{name}.c_attn.weight"].flatten(1)
            + self.weights[f"{name}.c_attn.bias"].flatten()
        )
        query, key, value = mixed.view(len(hidden), 3, -1, HEAD_WIDTH).permute(1, 2, 0, 3)
        return (
            functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            .transpose(0, 1)
            .flatten(1)
        )

    def expand(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        inner = hidden @ self.weights[f"{name}.c_fc.weight"] + self.weights[f"{name}.c_fc.bias"]
        return functional.gelu(inner, approximate="tanh")


# The trainer's process calls these three in a worker's process.
_workers: list[Worker] = []


def start(rank: int, sharding: str) -> str:
    torch.set_num_threads(1)
    _workers.append(Worker(rank, sharding))
    return _workers[0].node.address


def update(trainer: str, key: str) -> int:
    return _workers[0].update(trainer, key)


def generate(partner: str, tokens: list[int], count: int) -> list[int]:
    return _workers[0].generate(partner, tokens, count)
