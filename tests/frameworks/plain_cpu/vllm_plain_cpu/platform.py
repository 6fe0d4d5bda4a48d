"""Selects vLLM's model runner without Triton, which x86 does not get by default."""

import os
import pathlib
import sys
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpu(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
        # As on a GPU. Otherwise each of three processes would import vLLM anew.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        config.parallel_config.worker_cls = "vllm_plain_cpu.worker.Worker"
        if config.is_mm_encoder_only:  # The runner refuses this mode, which our worker adds.
            type(config)._get_standalone_cpu_model_runner_unsupported_features = lambda _: []

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(pathlib.Path(sys.prefix, "lib", "vllm_cpu_kernels.so"))
