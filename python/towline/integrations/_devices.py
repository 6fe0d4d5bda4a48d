"""Which of torch's devices Towline reaches."""

import torch


def is_cuda(device_type: str) -> bool:
    """Torch calls AMD's GPUs "cuda" too."""
    return device_type == "cuda" and not torch.version.hip


def within_reach(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of another accelerator goes through the host."""
    return tensor if tensor.is_cpu or is_cuda(tensor.device.type) else tensor.detach().cpu()


def current_gpu() -> str:
    """By its number, as a node may start on another thread. Without a GPU, the node will say why."""
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cuda"
