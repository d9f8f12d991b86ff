"""Puts one case through the fuzzer's layers."""

from functools import cached_property

from shadegrad.core.cases import Case
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.errors import LimitError
from shadegrad.core.launch import Launch
from shadegrad.core.limits import Limits
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import fresh_view
from shadegrad.runtime import settings
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.op import Op
from shadegrad.runtime.tape.nodes import rule_of
from shadegrad.testing.arguments import Arguments, plan_case, precision_for
from shadegrad.testing.compare import ROUNDING_TOLERANCE, complaint
from shadegrad.testing.directions import DirectionalCheck
from shadegrad.testing.dispatches.runs import dispatches
from shadegrad.testing.dispatches.verdict import judge
from shadegrad.testing.fuzz.audited import audit
from shadegrad.testing.fuzz.plans import check_plan
from shadegrad.testing.fuzz.values import check_values
from shadegrad.testing.guarded import Fault


class Checks:
    """With no device, only the plan is checked. After an exception, `layer` says which one raised it."""

    def __init__(self, op: Op, case: Case, schedule: str, device: Device | None, seed: int) -> None:
        self._op, self._case, self._schedule, self._device, self._seed = op, case, schedule, device, seed
        self._rounding = ROUNDING_TOLERANCE.get(schedule, 0.0)
        self._gradients: DirectionalCheck | None = None
        self._launches: list[tuple[Launch, ...]] = []
        self.layer = "plan"

    @cached_property
    def _arguments(self) -> Arguments:
        return Arguments(self._op, self._case, self._seed)

    def run(self, limits: Limits, gradients: bool) -> None:
        self.layer = "plan"
        plan = plan_case(self._op, self._case, limits, self._schedule)
        inputs = self._case.inputs.values()
        check_plan(plan, [fresh_view(x.placement()[0], as_dtype(x.dtype), limits) for x in inputs], limits)
        # A plan that no cut has changed has been run already.
        launches, self._launches = self._launches, [stage.launches for stage in plan.stages]
        if self._device is None or (
            limits.cuts_every_axis and launches == self._launches and not rule_of(self._op)
        ):
            return
        device = Inspector(self._device).held_to("fuzz", limits)
        self.layer = "audit"
        _require_spare_binding(device, plan)
        if len(dispatches(plan)) < len(plan.stages):
            audit(device, plan, self._arguments)
        self.layer = "values"
        judge(
            device, plan, self._arguments, lambda x: check_values(device, x, self._arguments, self._rounding)
        )
        in_place = any(slot < len(inputs) for stage in plan.stages for slot in stage.written_slots)
        if gradients and rule_of(self._op) and not in_place:
            self.layer = "gradient"
            self._check_gradients(device, plan)

    def _check_gradients(self, device: Device, plan: OpPlan) -> None:
        self._gradients = self._gradients or DirectionalCheck(plan, self._arguments, self._rounding)
        with settings.schedule(self._schedule), settings.precision(precision_for(self._schedule)):
            if problem := complaint(self._gradients.deviations(device)):
                raise Fault(problem)


def _require_spare_binding(device: Device, plan: OpPlan) -> None:
    most = Inspector(device).real_limits.storage_buffers
    if any(len(stage.shader.bindings) >= most for stage in plan.stages):
        raise LimitError(f"the audit needs one storage buffer more than the device's {most}")
