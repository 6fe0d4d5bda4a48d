"""vLLM's CPU worker, around each of vllm-omni's model runners."""

from vllm.v1.worker.cpu_worker import CPUWorker  # First, as it replaces torch's calls to the GPU.

# isort: split
import torch
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_generation_model_runner import GPUGenerationModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin

from omni_plain_cpu import kernels

kernels.install()


class AutoregressiveRunner(GPUARModelRunner, CPUModelRunner):
    def execute_model(self, *arguments, **keywords):
        # Qwen3-Omni's code predictor ignores a request's seed, so an answer would depend on those before it.
        torch.manual_seed(0)
        return super().execute_model(*arguments, **keywords)


class GenerationRunner(GPUGenerationModelRunner, CPUModelRunner):
    pass


class _Worker(OmniWorkerMixin, CPUWorker):
    def init_device(self):
        super().init_device()
        self.compilation_config.max_cudagraph_capture_size = 0  # On the CPU, vLLM leaves it None.
        self.model_runner = self.model_runner_cls(self.vllm_config, self.device)


class AutoregressiveWorker(_Worker):
    model_runner_cls = AutoregressiveRunner


class GenerationWorker(_Worker):
    model_runner_cls = GenerationRunner
