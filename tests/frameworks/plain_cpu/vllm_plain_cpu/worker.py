"""Adds the encoder-only mode, and prints ENCODED wherever the encoder runs."""

from vllm.v1.worker.cpu_worker import CPUWorker  # First, as it replaces torch's calls to the GPU.

# isort: split
import torch
from vllm.v1 import outputs
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

torch.accelerator.current_device_index = lambda: 0  # The KV MooncakeConnector asks.


class EncoderRunner(StandaloneCPUModelRunner):
    def get_kv_cache_layer_configs(self):
        return {}

    @torch.inference_mode()
    def execute_model(self, plan, *_, **__):
        for update in (self.finish_requests, self.free_states, self.add_requests, self.update_requests):
            update(plan)
        with self.ec_connector.maybe_get_output(plan) as ec_output:
            self.model_state.execute_mm_encoder(plan.scheduled_encoder_inputs)
        empty = outputs.make_empty_encoder_model_runner_output(plan)
        return outputs.ModelRunnerOutput.with_ec_conn_output(empty, ec_output)


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        if self.vllm_config.is_mm_encoder_only:
            self.model_runner.__class__ = EncoderRunner

    def load_model(self, *arguments, **keywords):
        super().load_model(*arguments, **keywords)
        if runner := getattr(self.model_runner.model_state, "encoder_runner", None):
            runner.execute_mm_encoder = _announced(runner.execute_mm_encoder)


def _announced(encode):
    def announce(items):
        print("ENCODED", len(items), flush=True)
        return encode(items)

    return announce
