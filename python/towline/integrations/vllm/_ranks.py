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
