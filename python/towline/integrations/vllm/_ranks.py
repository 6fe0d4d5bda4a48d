"""How the workers of one instance learn of each other."""

from typing import Any

import torch


def gathered(value: Any, groups: list[Any]) -> list[Any]:
    """The values of all ranks of these groups of vLLM's, from the innermost. They may be on several hosts."""
    values = [value]
    for group in groups:
        lists: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
        values = [one for known in lists for one in known]
    return values


def has_several_schedulers(parallel: Any) -> bool:
    """With external_launcher each rank has its own, so that none hears from all ranks."""
    return bool(parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1)
