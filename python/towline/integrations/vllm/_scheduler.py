"""The connector's half in the scheduler. It only keeps accounts, so it never waits."""

from typing import Any

from vllm.v1.request import RequestStatus

from towline.integrations.vllm._config import Config
from towline.integrations.vllm._inputs import Inputs
from towline.integrations.vllm._messages import Plan, Report
from towline.integrations.vllm._outputs import Outputs
from towline.integrations.vllm._stats import Tally

_ABORTED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class Scheduler:
    def __init__(self, config: Config, tally: Tally) -> None:
        self.plan = Plan(step=1)
        self.inputs = Inputs(config, lambda: self.plan, tally)
        self._outputs = Outputs(config, lambda: self.plan) if config.produces else None

    def on_new_request(self, request: Any) -> None:
        if self._outputs:
            self._outputs.on_new_request(request)
        # Now, as vLLM does not ask about a request far back in its queue, and the encoder may evict.
        self.inputs.is_ready(request, 0)

    def is_ready(self, request: Any, computed_tokens: int) -> bool:
        can_answer = self._outputs is None or self._outputs.address is not None
        return self.inputs.is_ready(request, computed_tokens) and can_answer

    def take_plan(self) -> Plan:
        self.inputs.complete_plan()
        plan, self.plan = self.plan, Plan(self.plan.step + 1)
        return plan

    def on_report(self, report: Report) -> None:
        if self._outputs and report.address:
            self._outputs.address = report.address
        self.inputs.on_report(report)

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        aborted = request.status in _ABORTED
        self.inputs.on_finished(request, aborted)
        return self._outputs.on_finished(request, aborted) if self._outputs else None
