"""A pytest plug-in for vllm-omni's own tests, whose pools are pinned. That takes a GPU's driver."""

import torch

torch.Tensor.pin_memory = lambda tensor: tensor
