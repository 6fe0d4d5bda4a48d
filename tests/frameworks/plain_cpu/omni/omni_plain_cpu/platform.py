"""The platform that vllm-omni lacks for the CPU."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum


class PlainCpu(OmniPlatform, CpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT

    @classmethod
    def get_omni_ar_worker_cls(cls):
        return "omni_plain_cpu.workers.AutoregressiveWorker"

    @classmethod
    def get_omni_generation_worker_cls(cls):
        return "omni_plain_cpu.workers.GenerationWorker"

    @classmethod
    def get_torch_device(cls, local_rank=None):
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls):
        return 0

    @classmethod
    def supports_torch_inductor(cls):
        return False

    @classmethod
    def synchronize(cls):
        pass
