"""One trial of the fuzzer: an op, a schedule and choices, put through the layers."""

import random
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shadegrad.core.dtypes import as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.core.limits import Limits, MatrixUnit
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import fresh_view
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.op import Op
from shadegrad.testing.arguments import Arguments, plan_case
from shadegrad.testing.compare import ROUNDING_TOLERANCE
from shadegrad.testing.fuzz.audited import audit
from shadegrad.testing.fuzz.choices import Choices, Chooser, shrink
from shadegrad.testing.fuzz.limits import draw_limits
from shadegrad.testing.fuzz.plans import check_plan
from shadegrad.testing.fuzz.values import check_values
from shadegrad.testing.guarded import Fault

_MOST_LAUNCHES = 512
"""Larger plans are refused, as larger ones still are in real use; checking them finds nothing new."""
_HUGE = (False,) * 99 + (True,)
_MATRIX_UNITS = tuple(
    map(MatrixUnit._make, [(16, 16, 16, 32), (16, 8, 16, 32), (16, 16, 16, 64), (8, 16, 16, 16)])
)


class Outcome(NamedTuple):
    status: Literal["passed", "refused", "failed"]
    choices: Choices
    case: str
    layer: str = ""
    problem: str = ""
    picture: str = ""


class Tally(NamedTuple):
    passed: int
    others: list[Outcome]
    """The cases that were refused or failed."""


@dataclass(frozen=True)
class Trial:
    op: Op
    schedule: str
    device: Device | None = None
    """None checks only the plan."""
    limits: Limits | None = None
    """None draws them."""
    seed: int = 0

    def run(self, chooser: Chooser) -> Outcome:
        chooser.huge = self.device is None and chooser.choice("huge", _HUGE)
        limits, made_up = (
            (self.limits, False) if self.limits else draw_limits(chooser, runs=bool(self.device))
        )
        limits = replace(
            self._held(limits, chooser),
            launches=_MOST_LAUNCHES if self.device or chooser.huge else _MOST_LAUNCHES // 8,
        )
        case = self.op.draw(chooser)
        layer = "plan"
        try:
            plan = plan_case(self.op, case, limits, self.schedule)
            storages = [
                fresh_view(each.placement()[0], as_dtype(each.dtype), limits) for each in case.inputs.values()
            ]
            check_plan(plan, storages, limits)
            if self.device:
                device = Inspector(self.device).held_to("fuzz", limits)
                arguments = Arguments(self.op, case, self.seed)
                layer = "audit"
                _require_spare_binding(self.device, plan)
                audit(device, plan, arguments)
                layer = "values"
                check_values(device, plan, arguments, ROUNDING_TOLERANCE.get(self.schedule, 0.0))
        except LimitError as error:
            # A real device must take every case of a usual size.
            excused = chooser.huge or made_up or layer == "audit"
            return Outcome("refused" if excused else "failed", chooser.made, str(case), layer, str(error))
        except Fault as fault:
            return Outcome("failed", chooser.made, str(case), layer, str(fault), fault.picture)
        except (ArgumentError, ArgumentTypeError, ShaderError) as error:
            return Outcome("failed", chooser.made, str(case), layer, str(error))
        return Outcome("passed", chooser.made, "")

    def _held(self, limits: Limits, chooser: Chooser) -> Limits:
        if self.schedule == "matrix" and not self.limits:
            unit = None if self.device else chooser.choice("matrix_unit", _MATRIX_UNITS)
            limits = replace(limits, features=limits.features | {"matrices"}, matrix_unit=unit)
        if self.device:
            limits = self.device.limits.within(limits)
            # Kernels must also be right when a subgroup is larger than they were told.
            halve = self.schedule == "subgroup" and limits.subgroup_size > 4 and chooser.flag("half_subgroup")
            return replace(limits, subgroup_size=limits.subgroup_size // 2) if halve else limits
        if self.schedule == "subgroup" and not (self.limits and limits.subgroup_size):
            return replace(limits, subgroup_size=chooser.choice("subgroup_size", (4, 8, 16, 32, 64, 128)))
        return limits

    def shrunk(self, failure: Outcome) -> Outcome:
        """The simplest failure in the same layer that shrinking finds."""

        def fails(choices: Choices) -> bool:
            outcome = self.run(Chooser(given=choices))
            return outcome.status == "failed" and outcome.layer == failure.layer

        simplest = self.run(Chooser(given=shrink(failure.choices, fails)))
        # A race need not show again.
        return simplest if simplest.status == "failed" else failure


def _require_spare_binding(device: Device, plan: OpPlan) -> None:
    most = Inspector(device).real_limits.storage_buffers
    if any(len(stage.shader.bindings) >= most for stage in plan.stages):
        raise LimitError(f"the audit needs one storage buffer more than the device's {most}")


def campaign(trial: Trial, count: int) -> Tally:
    """Runs up to `count` cases, and stops to shrink the first that fails."""
    rng = random.Random(f"{trial.seed} {trial.op.name} {trial.schedule} {bool(trial.device)}")
    passed = 0
    others: list[Outcome] = []
    for _ in range(count):
        outcome = trial.run(Chooser(rng))
        if outcome.status == "failed":
            return Tally(passed, [*others, trial.shrunk(outcome)])
        passed += outcome.status == "passed"
        others += [outcome] * (outcome.status == "refused")
    return Tally(passed, others)
