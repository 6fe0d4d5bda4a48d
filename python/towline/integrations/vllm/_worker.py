"""The connector's half in a worker of the first pipeline stage."""

import functools
import logging
from collections.abc import MutableMapping
from typing import Any

import torch
from vllm.distributed import parallel_state

from towline._adapting import open_node
from towline.integrations._counts import Tally
from towline.integrations._settings import pool_set_by
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Plan, Report, log
from towline.integrations.vllm._origin import trace_if_vllm_does
from towline.integrations.vllm._ranks import gathered
from towline.integrations.vllm._receiver import Receiver
from towline.integrations.vllm._sender import Sender
from towline.integrations.vllm._weights import Weights, content_of


def is_first_stage(config: Config) -> bool:
    stages = config.vllm.parallel_config.pipeline_parallel_size
    return bool(stages == 1 or parallel_state.get_pp_group().is_first_rank)


class Worker:
    def __init__(self, config: Config, tally: Tally) -> None:
        trace_if_vllm_does(config.vllm)
        groups = _groups(config)
        rank = 0
        for group in reversed(groups):
            rank = rank * group.world_size + group.rank_in_group
        sends = config.produces and rank == 0
        leads = config.consumes and rank == 0 and config.ranks > 1
        host, port = config.listen(rank)
        options = config.node_options(has_pool=sends or config.consumes)
        with pool_set_by("ec_buffer_size"):
            self._node = open_node(
                listen=(host, port), host_from="ec_ip", store=sends, ranks_later=leads, **options
            )
        if config.consumes:
            addresses = gathered(self._node.address, groups)
            if leads:
                self._node.ranks = addresses
        self._receiver = Receiver(self._node, rank, config, tally)
        self._weights = Weights(functools.partial(gathered, groups=groups)) if config.produces else None
        self._sender = Sender(self._node, config, tally, self._weights) if sends and self._weights else None
        self._plan = Plan()
        level = logging.DEBUG if port else logging.INFO  # Only the log tells a port that was chosen freely.
        log.log(level, "TowlineECConnector's rank %d listens on %s", rank, self._node.address)

    def begin_step(self, plan: Plan, cache: MutableMapping[str, torch.Tensor]) -> None:
        if plan is self._plan:
            return  # An instance with both roles is told twice.
        self._plan = plan
        if self._weights and self._weights.update(plan, cache.keys() | self._receiver.contents):
            log.info("The weights have changed, so no earlier output is used")
            if self._sender:
                self._sender.drop_outputs()
            self._node.clear_cache()
        self._receiver.carry_out(plan, cache)
        if self._sender:
            self._sender.add(plan.sends)
            self._sender.abort(plan.aborted_requests)
            self._sender.flush(cache)

    def on_encoded(self, identifier: str, cache: MutableMapping[str, torch.Tensor]) -> None:
        if self._weights:
            self._weights.on_encoded(identifier)
        if self._sender:
            self._sender.flush(cache)
            if self._receiver.store:
                self._receiver.store.publish(content_of(identifier, self._version), cache[identifier])

    def on_finished(self, requests: set[str]) -> None:
        if self._sender and requests:
            self._sender.on_finished(requests)

    def end_step(self) -> Report | None:
        report = Report(self._plan.step, self._sender.take_report() if self._sender else None)
        self._receiver.poll(report, self._version)
        return None if report == Report(report.step) else report

    def reset(self) -> None:
        """For a sleep, a pause or new weights. What requests count on stays until it is known which."""
        if self._weights:
            self._weights.doubt()
        if not (self._sender and self._sender.holds_outputs):
            self._node.clear_cache()

    def close(self) -> None:
        self._receiver.close()
        if self._sender:
            self._sender.close()
        self._node.close()

    @property
    def _version(self) -> str:
        return self._weights.version if self._weights else ""


def _groups(config: Config) -> list[Any]:
    """Those of vLLM's process groups that span the first stage, from the innermost."""
    parallel = config.vllm.parallel_config
    groups = [
        (parallel.tensor_parallel_size, parallel_state.get_tp_group),
        (parallel.prefill_context_parallel_size, parallel_state.get_pcp_group),
    ]
    return [group() for size, group in groups if size > 1]
