"""The connector's half in the scheduler. It only keeps accounts, so it never waits."""

from typing import Any

from vllm.v1.request import RequestStatus

from towline.integrations._counts import Tally
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._inputs import Inputs
from towline.integrations.vllm._leases import Claims
from towline.integrations.vllm._messages import Plan, Report
from towline.integrations.vllm._outputs import Outputs

_ABORTED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class Scheduler:
    """It asks for no steps. vLLM takes them for requests that wait or have ended, unless it is paused."""

    def __init__(self, config: Config, tally: Tally, claims: Claims | None) -> None:
        self._plan = Plan(step=1)
        self.inputs = Inputs(config, lambda: self._plan, tally, claims)
        self._outputs = Outputs(config, lambda: self._plan) if config.produces else None

    def is_ready(self, request: Any, computed_tokens: int) -> bool:
        self._plan.is_awake = True
        # In this order, so that only requests that have room take outputs from the store.
        has_room = self._outputs is None or self._outputs.admit(request)
        return has_room and self.inputs.is_ready(request, computed_tokens)

    def take_plan(self, scheduler_output: Any) -> Plan:
        self.inputs.complete_plan(scheduler_output)
        plan, self._plan = self._plan, Plan(self._plan.step + 1)
        return plan

    def on_report(self, report: Report) -> None:
        if self._outputs and report.sends:
            self._outputs.on_report(report.sends)
        self.inputs.on_report(report)

    def take_failed_requests(self) -> set[str]:
        return self._outputs.take_failed_requests() if self._outputs else set()

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        aborted = request.status in _ABORTED
        self.inputs.on_finished(request, aborted)
        return self._outputs.on_finished(request, aborted) if self._outputs else None

    def reset(self) -> None:
        self._plan.was_reset = True
        self.inputs.reset()
