"""A vLLM instance without a real model: the real scheduler, and a process for each further worker."""

import collections
import gc
import random
import time
from types import SimpleNamespace
from unittest import mock

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.prometheus import get_prometheus_registry
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from harness import PATIENCE
from kv.planning import configure, plan_cache
from kv.rank import Rank, Work
from logs import Recorder
from remote import Remote
from spans import Traced
from vllm import SamplingParams


class Instance(Traced):
    """`transfer` is what `--kv-transfer-config` takes, and `options` are further `EngineArgs`.

    The workers meet on `port`. With `async_scheduling`, a step is planned before the last has its result.
    """

    def __init__(
        self, transfer, port, attention="dense", layout="LBNHC", kernel_block_size=None, replica=0, **options
    ):
        config = configure(transfer, {"async_scheduling": False, **options})  # This resets the handlers.
        config.parallel_config.data_parallel_index = replica
        self._log = Recorder("vllm", "towline")
        cache, caches, (block_size, hash_size) = plan_cache(config, attention, layout)
        others = [
            Remote(
                Rank, [config, caches[rank], rank, port, kernel_block_size], start="fork", patience=PATIENCE
            )
            for rank in range(1, len(caches))
        ]
        self._ranks = [Rank(config, caches[0], 0, port, kernel_block_size), *others]
        self._scheduler = config.scheduler_config.get_scheduler_cls()(
            config, cache, StructuredOutputManager(config), block_size, hash_size, collect_stats=True
        )
        self._size = config.parallel_config.tensor_parallel_size
        self._shake_hands()
        self._aggregator = KVOutputAggregator.from_connector(self._scheduler.connector, len(caches))
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(hash_size, sha256)
        self._prometheus = PrometheusStatLogger(config)
        self._lag = config.scheduler_config.async_scheduling
        self._requests, self._outcomes = {}, {}
        self._under_way = collections.deque()

    def submit(self, name, prompt, params, tokens_out=1):
        sampling = SamplingParams(max_tokens=tokens_out, extra_args={"kv_transfer_params": params})
        self._requests[name] = Request(
            name, prompt, sampling, None, block_hasher=self._hasher, trace_headers=self.trace_headers
        )
        self._outcomes[name] = SimpleNamespace(
            finish=None, params=None, computed=0, is_right=True, waited=-time.monotonic()
        )
        self._scheduler.add_request(self._requests[name])

    def outcome(self, name):
        """None until the request ends. Then why, the answer's `params`, how many of the prompt's tokens were
        `computed` here, whether the model's context `is_right`, and the seconds that it `waited` to run."""
        return self._outcomes[name] if self._outcomes[name].finish else None

    def status(self, name):
        return self._requests[name].status.name

    def abort(self, name):
        self._scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def reject(self, params):
        """What the API server does for a request that it refuses."""
        self.submit("rejected", [0], params)
        self.abort("rejected")

    def step_and(self, action, name, *request, **options):
        """The workers carry out the request's first step. `abort` or `preempt` comes before its result."""
        self.submit(name, *request, **options)
        plan = self._scheduler.schedule()
        self._under_way.append((plan, self._execute(plan)))
        getattr(self, action)(name)

    def submit_after_a_failed_load(self, name, prompt, params):
        """As beside another connector, whose load of two blocks fails in the request's first step."""
        self.submit(name, prompt, params)
        with mock.patch.object(
            self._scheduler.connector, "get_num_new_matched_tokens", return_value=(32, False)
        ):
            plan = self._scheduler.schedule()
        output, (blocks,) = self._execute(plan), self._scheduler.kv_cache_manager.get_block_ids(name)
        time.sleep(0.5)  # A decoder that was offered these blocks would read them now.
        output.kv_connector_output.invalid_block_ids = set(blocks[:2])
        self._update(plan, output)

    def preempt(self, name):
        self._scheduler.running.remove(self._requests[name])
        self._scheduler._preempt_request(
            self._requests[name], time.monotonic(), drop_stale_output=self._scheduler.requires_kv_delivery
        )

    def keep_claims_of_samples(self, seconds):
        """Also those that are kept already."""
        mock.patch("towline.integrations.vllm.kv._claims._SECONDS_FOR_SAMPLES", seconds).start()
        kept = self._scheduler.connector._claims._lingering
        kept.extend((time.monotonic() + seconds, *kept.popleft()[1:]) for _ in range(len(kept)))

    def overlook_lost_claims(self):
        """As when a claim is lost just after its load has been planned."""
        mock.patch("towline.integrations.vllm.kv._claims._Claim.is_lost", False).start()

    def pause(self, is_paused=True):
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL if is_paused else PauseState.UNPAUSED)

    def sleep_and_wake(self):
        while self.work():
            pass
        assert self._scheduler.reset_prefix_cache()
        for is_asleep in True, True, False, False:
            self.on_each_rank("set_asleep", is_asleep)
        self._shake_hands()

    def on_each_rank(self, method, *arguments):
        return [getattr(rank, method)(*arguments) for rank in self._ranks]

    def layers_loaded(self, name):
        """On the first rank, those that have the prompt but for its last token."""
        blocks = self._scheduler.kv_cache_manager.get_block_ids(name)
        return self._ranks[0].layers_with(self._requests[name].prompt_token_ids[:-1], blocks)

    def scatter_free_blocks(self):
        """As in a cache that has served for a while."""
        pool = self._scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(random.sample(blocks, len(blocks)))

    def used_blocks(self):
        pool = self._scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def is_idle(self):
        return not (self._scheduler.has_requests() or self._under_way or self.used_blocks())

    def metrics(self):
        """vLLM's /metrics. The engine takes no step for it."""
        return prometheus_client.generate_latest(get_prometheus_registry()).decode()

    def log(self):
        return "\n".join(self._log.messages)

    def work(self):
        """Like the engine, takes no step while idle."""
        if busy := self._scheduler.has_requests() or bool(self._under_way):
            self._step()
        return busy

    def close(self):
        self._scheduler.shutdown()
        self._ranks[0].close()
        for rank in self._ranks[1:]:
            rank.shut_down()

    def _shake_hands(self):
        handshakes = {
            divmod(rank, self._size): one for rank, one in enumerate(self.on_each_rank("handshake"))
        }
        self._scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)

    def _step(self):
        plan = self._scheduler.schedule()
        self._under_way.append((plan, self._execute(plan)))
        while len(self._under_way) > (self._lag and plan.total_num_scheduled_tokens > 0):
            self._update(*self._under_way.popleft())

    def _update(self, plan, output):
        for batch in self._scheduler.update_from_output(plan, output).values():
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                # They travel to the API server as MessagePack.
                stats = MsgpackDecoder(SchedulerStats).decode(MsgpackEncoder().encode(batch.scheduler_stats))
                self._prometheus.record(stats, None)
            for one in batch.outputs:
                if one.finished:
                    outcome = self._outcomes[one.request_id]
                    outcome.finish, outcome.params = str(one.finish_reason), one.kv_transfer_params

    def _execute(self, plan):
        works, sampled = {}, []
        for name, count in plan.num_scheduled_tokens.items():
            request, outcome = self._requests[name], self._outcomes[name]
            end, prompt = request.num_computed_tokens, request.prompt_token_ids
            blocks = self._scheduler.kv_cache_manager.get_block_ids(name)
            works[name] = Work(prompt + [7] * (end - len(prompt)), blocks, end - count, end)
            outcome.computed += max(min(end, len(prompt)) - (end - count), 0)
            outcome.waited += time.monotonic() * (outcome.waited < 0)
            sampled.append([7] if end >= request.num_tokens else [])
        first, *others = self._ranks
        for rank in others:
            rank.tell("execute", plan, works)
        results = [first.execute(plan, works), *(rank.answer() for rank in others)]
        for name in set().union(*(wrong for _, wrong in results)):
            self._outcomes[name].is_right = False
        return self._aggregator.aggregate(
            [
                ModelRunnerOutput(req_ids=list(works), sampled_token_ids=sampled, kv_connector_output=output)
                for output, _ in results
            ]
        )


def _warm_up():
    """In the fork server, so that no instance has to import and load what vLLM leaves until its first use."""
    config = configure({"kv_connector": "TowlineKVConnector", "kv_role": "kv_producer"}, {})
    cache, _, sizes = plan_cache(config, "dense", "LBNHC")
    config.scheduler_config.get_scheduler_cls()(
        config, cache, StructuredOutputManager(config), *sizes
    ).shutdown()
    gc.freeze()


_warm_up()
