"""A worker's KV cache, as views that put whole blocks and heads in the order of its memory."""

import dataclasses
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_layout import KVCacheLayout

from towline._frameworks import span
from towline.integrations.vllm.kv._config import Config
from towline.integrations.vllm.kv._geometry import Format, Part


class View(NamedTuple):
    layer: str
    part: Part
    # Bytes. The first two dimensions are the scheduler's blocks, and the kernel's within each.
    tensor: torch.Tensor


class Cache:
    def __init__(self, config: Config, tensors: dict[str, torch.Tensor]) -> None:
        layout = KVCacheLayout[config.cache.kv_cache_layout]
        # A layer's dimensions are block, head, token and content.
        self.head_dim = 2 if layout.layer_view_order.index(1) < layout.layer_view_order.index(2) else 3
        self.views: dict[str, View] = {}
        self.groups: list[dict[str, torch.Tensor]] = [{} for _ in config.cache.transfer_groups]
        modules = config.vllm.compilation_config.static_forward_context
        for index, group in enumerate(config.cache.transfer_groups):
            attention = (
                f"{group.manager_cls.__name__}{dataclasses.astuple(group.manager_config.params) or ''}"
            )
            for layer, spec in group.kv_cache_specs.items():
                whole = tensors[layer].view(torch.uint8)
                dtype = str(spec.dtype if hasattr(spec, "dtype") else tensors[layer].dtype)
                if getattr(spec, "kv_quant_mode", None) or getattr(spec, "cache_dtype_str", None):
                    dtype += f" as {config.vllm.cache_config.cache_dtype}"
                backend = modules[layer].get_attn_backend().__name__ if layer in modules else ""
                for component, part in spec.slice_for_tp_transfer(whole).items():
                    tensor = self._arranged(part, spec.num_states // whole.shape[2])
                    _, *page = tensor.shape
                    heads = page.pop(self.head_dim - 1)
                    form = Format(dtype, spec.block_size, layout.name, attention, backend, tuple(page))
                    name = ".".join(filter(None, [layer, *component.split("/")]))
                    self.views[name] = View(layer, Part(index, heads, form), tensor)
                    self.groups[index][name] = tensor

    def memory(self) -> list[torch.Tensor]:
        """What the views lie in, each byte once, although layers may interleave or overlay each other."""
        spans: list[list[Any]] = []
        for tensor in sorted((view.tensor for view in self.views.values()), key=torch.Tensor.data_ptr):
            start = tensor.data_ptr()
            end = start + span(tensor.shape, tensor.stride()) + 1
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([tensor, end])
        return [first.as_strided([end - first.data_ptr()], [1]) for first, end in spans]

    def _arranged(self, part: torch.Tensor, kernel_blocks: int) -> torch.Tensor:
        # The stride of the heads does not say where they belong, as a rank may have only one.
        inner = sorted(range(2, part.dim()), key=part.stride, reverse=True)
        inner.insert(self.head_dim - 2, 1)
        return torch.unflatten(part.permute(0, *inner), 0, (-1, kernel_blocks))
