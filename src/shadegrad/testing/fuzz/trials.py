"""One trial of the fuzzer: an op, a schedule and choices, put through the layers."""

import random
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shadegrad.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DispatchLimitError,
    GradientError,
    LimitError,
    ShaderError,
)
from shadegrad.core.limits import Limits, MatrixUnit
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.testing.dispatches.backends import is_built_in, shader_backends
from shadegrad.testing.fuzz.checks import Checks
from shadegrad.testing.fuzz.choices import Choices, Chooser, shrink
from shadegrad.testing.fuzz.limits import draw_limits
from shadegrad.testing.guarded import Fault

_MOST_LAUNCHES = 512
"""Larger plans are refused, as larger ones still are in real use; checking them finds nothing new."""
_HUGE = (False,) * 99 + (True,)
_MOSTLY = (False, True, True)
_ROOMY_LENGTH = 67
"""The least length in a trial's first case, so that each axis is cut with elements on both sides."""
_AT_SEAMS = (
    "It fails only when the planner cuts its axes, as it does for large tensors. Declare how far a read\n"
    "reaches with reach=. On a reduced axis indices count from the start of each launch, so do not guard\n"
    "such a load: outside the tensor it gives 0."
)
_MATRIX_UNITS = tuple(
    map(MatrixUnit._make, [(16, 16, 16, 32), (16, 8, 16, 32), (16, 16, 16, 64), (8, 16, 16, 16)])
)


Status = Literal["passed", "refused", "failed"]


class Outcome(NamedTuple):
    status: Status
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
        # The planner cuts a kernel to fit, but a whole shader's grid is as large as its host makes it.
        backends = shader_backends(self.op)
        whole = bool(backends)
        chooser.huge = self.device is None and chooser.choice("huge", (False, True) if whole else _HUGE)
        limits, made_up = (
            (self.limits, False) if self.limits else draw_limits(chooser, bool(self.device), backends)
        )
        name = next((name for name, each in PROFILES.items() if each == limits), "")
        limits = self._held(limits, chooser)
        case = self.op.draw(chooser)
        checks = Checks(self.op, case, self.schedule, self.device, self.seed)
        # Backward kernels are slow to compile, and the built-in ones are ops with trials of their own.
        gradients = bool(chooser.least) or not (
            is_built_in(self.op) and chooser.choice("no_gradient", _MOSTLY)
        )
        # The cut plan has the same shaders, so running it as well costs little.
        cuts = (False, True) if self.device else (chooser.flag("cut"),)
        launches = _MOST_LAUNCHES if self.device or chooser.huge else _MOST_LAUNCHES // 8

        def attempt(limits: Limits, made_up: bool, holder: str) -> Outcome:
            def stopped(status: Status, layer: str, problem: str, picture: str = "") -> Outcome:
                return Outcome(status, chooser.made, str(case), layer, problem, picture)

            for cut in cuts:
                try:
                    checks.run(replace(limits, launches=launches, cuts_every_axis=cut), gradients)
                except LimitError as error:
                    if isinstance(error, DispatchLimitError) and not made_up:
                        return stopped("failed", "limits", f"{error}, {holder}")
                    # A real device must take every case of a usual size.
                    excused = chooser.huge or made_up or whole or checks.layer == "audit"
                    return stopped("refused" if excused else "failed", checks.layer, str(error))
                except (Fault, ArgumentError, ArgumentTypeError, GradientError, ShaderError) as error:
                    problem = f"{error}\n{_AT_SEAMS}" if cut and self.device else str(error)
                    return stopped("failed", checks.layer, problem, getattr(error, "picture", ""))
            return Outcome("passed", chooser.made, "")

        outcome = attempt(limits, made_up, f"under the profile {name}")
        # The trials without a device report a profile's limit, and here it would hide what else is wrong.
        held_back = outcome.status == "refused" or outcome.layer == "limits"
        if whole and self.device and not self.limits and held_back:
            return attempt(self.device.limits, False, f"on {self.device.spec}")
        return outcome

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
        """The simplest failure that shrinking finds, in the same layer or in the plan.

        A grid past a limit may shrink to any failure, as its cause is often a surplus at every size.
        """

        def fails(choices: Choices) -> bool:
            outcome = self.run(Chooser(given=choices))
            alike = failure.layer == "limits" or outcome.layer in (failure.layer, "plan")
            return outcome.status == "failed" and alike

        simplest = self.run(Chooser(given=shrink(failure.choices, fails)))
        # A race need not show again.
        return simplest if simplest.status == "failed" else failure


def campaign(trial: Trial, count: int) -> Tally:
    """Runs up to `count` cases, and stops to shrink the first that fails."""
    rng = random.Random(f"{trial.seed} {trial.op.name} {trial.schedule} {bool(trial.device)}")
    passed = 0
    others: list[Outcome] = []
    # Built-in ops get a case each by default, and between them those must have short axes too.
    opens_roomy = bool(trial.device) and (count > 1 or not is_built_in(trial.op))
    for index in range(count):
        outcome = trial.run(Chooser(rng, least=_ROOMY_LENGTH * (opens_roomy and index == 0)))
        if outcome.status == "failed":
            return Tally(passed, [*others, trial.shrunk(outcome)])
        passed += outcome.status == "passed"
        others += [outcome] * (outcome.status == "refused")
    return Tally(passed, others)
