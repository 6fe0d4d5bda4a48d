"""A vLLM instance without a model: the real scheduler and worker-side calls, around a random encoder."""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import ECTransferConfig
from vllm.distributed import ec_transfer
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.cpu.ec_connector import ActiveECConnector

from harness import Digest

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Only its configuration is read.
WIDTH = 3584
BLOCK_SIZE, BLOCKS = 16, 1024


class Instance:
    """`transfer` is what `--ec-transfer-config` takes, and `options` are further `EngineArgs`."""

    def __init__(self, transfer, **options):
        config = _configure(ECTransferConfig(**transfer), options)
        self._cache = {}
        self._requests = {}
        self._outcomes = {}
        ec_transfer.ensure_ec_transfer_initialized(config)
        ec_transfer.get_ec_transfer().start_worker_services()
        self._worker = ActiveECConnector(config, self._cache)
        self._scheduler = Scheduler(
            config, _kv_cache(config), StructuredOutputManager(config), block_size=BLOCK_SIZE
        )

    def submit(self, name, images, params):
        """Queues a request. `images` gives the number of tokens for each identifier."""
        features, offset = [], 1
        for identifier, tokens in images.items():
            data, place = MultiModalKwargsItem.dummy(), PlaceholderRange(offset=offset, length=tokens)
            features.append(
                MultiModalFeatureSpec(data=data, modality="image", identifier=identifier, mm_position=place)
            )
            offset += tokens + 1
        sampling = SamplingParams(max_tokens=1, extra_args={"ec_transfer_params": params})
        self._requests[name] = Request(name, [0] * offset, sampling, None, mm_features=features)
        self._outcomes[name] = SimpleNamespace(finish=None, encoded=[], seen={}, params=None)
        self._scheduler.add_request(self._requests[name])

    def outcome(self, name):
        """None until the request ends. Then why, what was `encoded` here, what the model has `seen`, and the
        `params` of the answer."""
        return self._outcomes[name] if self._outcomes[name].finish else None

    def work(self):
        """Like the engine, takes no step while idle."""
        if not self._scheduler.has_requests():
            return False
        plan = self._scheduler.schedule()
        for batch in self._scheduler.update_from_output(plan, self._execute(plan)).values():
            for output in batch.outputs:
                if output.finished:
                    outcome = self._outcomes[output.request_id]
                    outcome.finish, outcome.params = str(output.finish_reason), output.ec_transfer_params
        return True

    def close(self):
        self._scheduler.shutdown()
        ec_transfer.ensure_ec_transfer_shutdown()

    def _execute(self, plan):
        for identifier in plan.free_encoder_mm_hashes:
            self._cache.pop(identifier, None)
        names = list(plan.num_scheduled_tokens)
        with self._worker.maybe_get_output(plan) as ec_output:
            for name in names:
                self._run_model(name, plan.scheduled_encoder_inputs.get(name, ()))
        sampled = [[] if self._scheduler.is_mm_encoder_only else [7] for _ in names]
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, ec_connector_output=ec_output)

    def _run_model(self, name, to_encode):
        outcome = self._outcomes[name]
        for index, feature in enumerate(self._requests[name].mm_features):
            identifier = feature.identifier
            if index in to_encode:
                outcome.encoded.append(identifier)
                self._cache[identifier] = _random_encoding(feature.mm_position.length)
            if identifier in self._cache:
                outcome.seen[identifier] = Digest.of(self._cache[identifier])


def _random_encoding(tokens):
    generator = torch.Generator()
    generator.seed()  # Forked processes would otherwise all draw the same.
    return torch.randn(tokens, WIDTH, generator=generator).bfloat16()


def _configure(transfer, options):
    arguments = EngineArgs(
        model=MODEL,
        dtype="bfloat16",
        max_model_len=4096,
        max_num_batched_tokens=4096,
        block_size=BLOCK_SIZE,
        enforce_eager=True,
        enable_prefix_caching=False,
        ec_transfer_config=transfer,
        **options,
    )
    # On x86 vLLM demands triton-cpu, though no kernel runs here.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = arguments.create_engine_config()
    # The engine would measure these two.
    config.ec_transfer_config.mm_encoder_output_widths = {"image": WIDTH}
    config.cache_config.num_gpu_blocks = BLOCKS
    return config


def _kv_cache(config):
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layer = FullAttentionManager.layer_config(spec)
    group = KVCacheGroup({"layer": layer.spec}, layer.manager_config, BLOCK_SIZE, layer.spec.dcp_sharded)
    groups = [] if config.ec_transfer_config.is_encode_only else [group]
    return KVCacheConfig(num_blocks=BLOCKS, kv_cache_tensors=[], kv_cache_groups=groups)
