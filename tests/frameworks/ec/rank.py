"""One worker of an instance without a model: vLLM's worker-side calls, around a random encoder."""

from unittest import mock

import torch
from vllm.config import ECTransferConfig, set_current_vllm_config
from vllm.distributed import ec_transfer, parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.cpu.ec_connector import ActiveECConnector
from vllm.v1.worker.worker_base import WorkerBase

import towline
from harness import HOST, Digest
from towline.integrations.vllm import TowlineECConnector

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Only its configuration is read.
WIDTH = 3584
BLOCK_SIZE, BLOCKS = 16, 1024


class _ModelWorker(WorkerBase):
    """As vLLM's own workers do, it starts the connector once it has the model."""

    def __init__(self):
        self.model = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.load_weights(0)
        self.is_asleep = False

    def load_weights(self, version):
        """Versions differ only in the order of their values."""
        self.model.weight.copy_(torch.arange(16).roll(version).view(4, 4))

    def finish_weight_update(self):
        """Like vLLM's, it resets no cache."""

    def get_model(self):
        assert not self.is_asleep, "a GPU has unmapped the weights"
        return self.model

    def start_connector(self):
        ec_transfer.get_ec_transfer().start_worker_services()


class Rank:
    def __init__(self, config, rank, port, shows_weights):
        parallel = config.parallel_config
        if parallel.world_size > 1:
            with set_current_vllm_config(config):
                parallel_state.init_distributed_environment(
                    parallel.world_size, rank, f"tcp://{HOST}:{port}", rank, backend="gloo"
                )
                parallel_state.initialize_model_parallel(
                    parallel.tensor_parallel_size, parallel.pipeline_parallel_size, backend="gloo"
                )
        self._runs_encoder = rank < parallel.tensor_parallel_size
        self._cache = {}
        ec_transfer.ensure_ec_transfer_initialized(config)
        self._model_worker = _ModelWorker()
        if shows_weights:
            self._model_worker.start_connector()
        else:
            ec_transfer.get_ec_transfer().start_worker_services()
        self._peak = 0
        self._worker = ActiveECConnector(config, self._cache)
        self._worker.reset()  # As the engine does after it has warmed up.

    @torch.inference_mode()
    def execute(self, plan, to_encode, to_read):
        """The connector's output, and what the model finds for each identifier."""
        for identifier in plan.free_encoder_mm_hashes:
            self._cache.pop(identifier, None)
        with self._worker.maybe_get_output(plan) as ec_output:
            if self._runs_encoder:
                self._cache.update({name: _random_encoding(tokens) for name, tokens in to_encode.items()})
        if self._node_worker():
            self._peak = max(self._peak, self.held_bytes())
        return ec_output, {name: Digest.of(self._cache[name]) for name in to_read if name in self._cache}

    def reset(self):
        self._cache.clear()
        self._worker.reset()

    def node_stats(self):
        """Those of Towline's connector, or None if this rank has no node."""
        worker = self._node_worker()
        return worker and worker._node.stats()

    def held_bytes(self):
        """What the connector keeps from being freed, in its pool and outside it."""
        worker = self._node_worker()
        outputs = list(worker._sender._outputs.values()) if worker._sender else []
        tensors = [output.source for output in outputs] + list(worker._receiver._held.values())
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def peak_bytes(self):
        """The most of `held_bytes` after any step."""
        return self._peak

    def load_weights(self, version):
        self._model_worker.load_weights(version)

    def finish_weight_update(self):
        self._model_worker.finish_weight_update()

    def set_asleep(self, is_asleep):
        self._model_worker.is_asleep = is_asleep

    def fail_to_keep(self):
        node = self._node_worker()._node
        mock.patch.object(node, "keep", side_effect=towline.Unavailable("the device has failed")).start()

    def act_as_on_a_gpu(self):
        """Takes the connector's branches for CUDA, with host tensors and the default stream."""
        for module in ("_sender", "_receiver"):
            mock.patch(f"towline.integrations.vllm.{module}.is_cuda", return_value=True).start()
        mock.patch("torch.cuda.current_stream", return_value=0).start()

    def set_encoding(self, runs):
        self._runs_encoder = runs

    def close(self):
        ec_transfer.ensure_ec_transfer_shutdown()

    def _node_worker(self):
        connector = ec_transfer.get_ec_transfer()
        return connector._worker if isinstance(connector, TowlineECConnector) else None


def _random_encoding(tokens):
    generator = torch.Generator()
    generator.seed()  # Forked processes would otherwise all draw the same.
    return torch.randn(tokens, WIDTH, generator=generator).bfloat16()


def configure(transfer, parallel, options):
    arguments = EngineArgs(
        model=MODEL,
        dtype="bfloat16",
        max_model_len=4096,
        block_size=BLOCK_SIZE,
        enforce_eager=True,
        mm_processor_kwargs={"do_image_splitting": False},  # vLLM processes the largest image as it starts.
        enable_prefix_caching=False,
        ec_transfer_config=ECTransferConfig(**transfer),
        **{"max_num_batched_tokens": 4096, **options},
    )
    # On x86 vLLM demands triton-cpu, though no kernel runs here.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = arguments.create_engine_config()
    # The engine would measure these two.
    if config.ec_transfer_config.is_ec_producer:
        config.ec_transfer_config.mm_encoder_output_widths = {"image": WIDTH}
    config.cache_config.num_gpu_blocks = BLOCKS
    # Afterwards, as the model's heads cannot be split in two.
    sizes = config.parallel_config
    vars(sizes).update(parallel)
    sizes.world_size = sizes.tensor_parallel_size * sizes.pipeline_parallel_size
    return config
