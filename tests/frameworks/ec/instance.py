"""A vLLM instance without a model: the real scheduler, and a process for each further worker."""

import collections
import gc
import math
import time
from types import SimpleNamespace
from unittest import mock

import prometheus_client
import torch
from vllm.distributed.ec_transfer.ec_connector.utils import ECOutputAggregator, PlaceholderMetadataResolver
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.prometheus import get_prometheus_registry
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from ec.rank import BLOCK_SIZE, BLOCKS, Rank, configure
from harness import PATIENCE
from logs import Recorder
from remote import Remote
from spans import Traced
from vllm import SamplingParams


class Instance(Traced):
    """`transfer` is what `--ec-transfer-config` takes, and `options` are further `EngineArgs`.

    `parallel` has fields of vLLM's ParallelConfig. Several workers meet on `port`. With `lag`, each
    step is planned before the result of the last is known, as with asynchronous scheduling.
    """

    def __init__(self, transfer, *, parallel=(), port=None, lag=False, shows_weights=True, **options):
        config = configure(transfer, parallel, options)  # This resets the handlers.
        self._log = Recorder("vllm", "towline")
        others = [
            Remote(Rank, [config, rank, port, shows_weights], start="fork", patience=PATIENCE)
            for rank in range(1, config.parallel_config.world_size)
        ]
        self._ranks = [Rank(config, 0, port, shows_weights), *others]
        self._requests = {}
        self._outcomes = {}
        self._ended = {}
        self._counts = collections.Counter()
        self._prometheus = PrometheusStatLogger(config)
        self._lag = lag
        self._stalled = {}
        self._under_way = collections.deque()
        self._scheduler = Scheduler(
            config,
            _kv_cache(config),
            StructuredOutputManager(config),
            block_size=BLOCK_SIZE,
            collect_stats=True,
        )

    def submit(self, name, images, params, with_media=True, tokens_out=1):
        """Queues a request. `images` gives the number of tokens for each identifier."""
        features, offset = [], 1
        for identifier, tokens in images.items():
            data = MultiModalKwargsItem.dummy() if with_media else None
            place = PlaceholderRange(offset=offset, length=tokens)
            features.append(
                MultiModalFeatureSpec(data=data, modality="image", identifier=identifier, mm_position=place)
            )
            offset += tokens + 1
        sampling = SamplingParams(max_tokens=tokens_out, extra_args={"ec_transfer_params": params})
        self._requests[name] = Request(
            name, [0] * offset, sampling, None, mm_features=features, trace_headers=self.trace_headers
        )
        self._outcomes[name] = SimpleNamespace(finish=None, encoded=[], seen={}, by_rank=[], params=None)
        self._scheduler.add_request(self._requests[name])

    def outcome(self, name):
        """None until the request ends. Then why, what was `encoded` here, what the model has `seen`, that
        `by_rank`, and the `params` of the answer."""
        return self._outcomes[name] if self._outcomes[name].finish else None

    def take_outcomes(self):
        """By name, those of the requests that have ended since the last call."""
        ended, self._ended = self._ended, {}
        return ended

    def submit_endless(self, name, images, params):
        """The request runs until it is let go, and takes one of `max_num_seqs`."""
        self._stalled[name] = math.inf
        self.submit(name, images, params, with_media=False, tokens_out=3)

    def is_decoding(self, name):
        return self._requests[name].num_output_tokens > 0

    def let_go(self, name, after=0):
        self._stalled[name] = time.monotonic() + after

    def preempt_all(self):
        """Running requests start again from their prompts, with nothing in vLLM's encoder cache."""
        self._scheduler.reset_prefix_cache(reset_running_requests=True)
        self.reset()

    def sleep(self):
        """What the engine does for /sleep with `mode=keep`."""
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while self.work():
            pass
        self.preempt_all()
        for rank in self._ranks:
            rank.set_asleep(True)

    def wake_up(self):
        for rank in self._ranks:
            rank.set_asleep(False)
        self._scheduler.set_pause_state(PauseState.UNPAUSED)

    def load_weights(self, version, rank=0):
        self._ranks[rank].load_weights(version)

    def finish_weight_update(self):
        for rank in self._ranks:
            rank.finish_weight_update()

    def has_work(self):
        return self._scheduler.has_requests()

    def held_bytes(self):
        return self._ranks[0].held_bytes()

    def peak_bytes(self):
        return max(rank.peak_bytes() for rank in self._ranks)

    def report_metadata(self):
        """As for a model that has placeholder metadata. This field is the one that needs no real media."""
        mock.patch.object(
            PlaceholderMetadataResolver, "fields_for", return_value={"audio_num_tokens"}
        ).start()

    def fail_to_keep(self):
        self._ranks[0].fail_to_keep()

    def submit_and_abort(self, name, images, params):
        self.submit(name, images, params)
        self._scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def submit_together(self, requests, **options):
        for name, (images, params) in requests.items():
            self.submit(name, images, params, **options)

    def step_and_pause(self, name, images, params):
        """The request has its first step, and no other until `wake_up`."""
        self.submit(name, images, params)
        while not self._requests[name].num_computed_tokens:
            self._step()
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL)

    def step_and_abort(self, name, images, params):
        """The workers carry out the request's step, and the abort comes before its result."""
        self.submit(name, images, params)
        plan = self._scheduler.schedule()
        self._under_way.append((plan, self._execute(plan)))
        self._scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def reset(self):
        self._scheduler.reset_encoder_cache()
        for rank in self._ranks:
            rank.reset()

    def act_as_on_a_gpu(self):
        for rank in self._ranks:
            rank.act_as_on_a_gpu()

    def set_encoding(self, runs):
        """Without, requests end with no output, as when vLLM's prefix cache has their tokens."""
        self._ranks[0].set_encoding(runs)

    def metrics(self):
        """vLLM's /metrics. The engine takes no step for it."""
        return prometheus_client.generate_latest(get_prometheus_registry()).decode()

    def log(self):
        return "\n".join(self._log.messages)

    def counts(self):
        """The sum of the connector's statistics, after one more step."""
        self._step()
        return self._counts

    def node_stats(self):
        return [rank.node_stats() for rank in self._ranks]

    def work(self):
        """Like the engine, takes no step while idle."""
        busy = self._scheduler.has_requests() or bool(self._under_way)
        if busy:
            self._step()
        return busy

    def close(self):
        self._scheduler.shutdown()
        self._ranks[0].close()
        for rank in self._ranks[1:]:
            rank.shut_down()

    def _step(self):
        for name, until in self._stalled.items():  # vLLM passes over a request that is not due.
            if time.monotonic() < until and self.is_decoding(name):
                self._requests[name].next_decode_eligible_step = self._scheduler.current_step + 2
        plan = self._scheduler.schedule()
        self._under_way.append((plan, self._execute(plan)))
        while len(self._under_way) > (self._lag and self._scheduler.has_requests()):
            self._update(*self._under_way.popleft())

    def _update(self, plan, output):
        for batch in self._scheduler.update_from_output(plan, output).values():
            if batch.scheduler_stats and batch.scheduler_stats.ec_connector_stats:
                self._record(batch.scheduler_stats)
            for output in batch.outputs:
                if output.finished:
                    outcome = self._outcomes[output.request_id]
                    outcome.finish, outcome.params = str(output.finish_reason), output.ec_transfer_params
                    self._ended[output.request_id] = outcome

    def _record(self, stats):
        """As the API server does, to which they travel as MessagePack."""
        stats = MsgpackDecoder(SchedulerStats).decode(MsgpackEncoder().encode(stats))
        self._prometheus.record(stats, None)
        connector = self._scheduler.ec_connector
        self._counts.update(connector.build_ec_connector_stats(stats.ec_connector_stats).reduce())

    def _execute(self, plan):
        names = list(plan.num_scheduled_tokens)
        features = {name: self._requests[name].mm_features for name in names}
        ends = {name: self._requests[name].num_computed_tokens for name in names}
        to_encode = {}
        for name, indices in plan.scheduled_encoder_inputs.items():
            for feature in map(features[name].__getitem__, indices):
                self._outcomes[name].encoded.append(feature.identifier)
                to_encode[feature.identifier] = feature.mm_position.length
        to_read = {
            name: [
                feature.identifier
                for feature in features[name]
                if -feature.mm_position.length < feature.mm_position.offset - ends[name] + tokens < tokens
            ]
            for name, tokens in plan.num_scheduled_tokens.items()
        }
        step = plan, to_encode, set().union(*to_read.values())
        first, *others = self._ranks
        for rank in others:  # They may wait for each other.
            rank.tell("execute", *step)
        results = [first.execute(*step), *(rank.answer() for rank in others)]
        for name, identifiers in to_read.items():
            outcome = self._outcomes[name]
            outcome.by_rank = outcome.by_rank or [outcome.seen, *({} for _ in results[1:])]
            for known, (_, seen) in zip(outcome.by_rank, results, strict=True):
                known.update({one: seen.get(one) for one in identifiers if one in seen or one in known})
        sampled = [self._sample(self._requests[name]) for name in names]
        return ECOutputAggregator().aggregate(
            [
                ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, ec_connector_output=output)
                for output, _ in results
            ]
        )

    def _sample(self, request):
        if self._scheduler.is_mm_encoder_only or request.num_computed_tokens < request.num_tokens:
            return []
        return [7]


def _kv_cache(config):
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layer = FullAttentionManager.layer_config(spec)
    group = KVCacheGroup({"layer": layer.spec}, layer.manager_config, BLOCK_SIZE, layer.spec.dcp_sharded)
    groups = [] if config.ec_transfer_config.is_encode_only else [group]
    return KVCacheConfig(num_blocks=BLOCKS, kv_cache_tensors=[], kv_cache_groups=groups)


def _warm_up():
    """In the fork server, so that no instance has to import and load what vLLM leaves until its first use."""
    config = configure({"ec_connector": "TowlineECConnector", "ec_role": "ec_producer"}, (), {})
    Scheduler(config, _kv_cache(config), StructuredOutputManager(config), block_size=BLOCK_SIZE).shutdown()
    gc.freeze()


_warm_up()
