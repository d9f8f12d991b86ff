"""The four modes of `test-ops`. Each turns one case on one device into a `Result`."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from shadegrad.core.cases import Case
from shadegrad.core.dispatching import check_backend
from shadegrad.core.errors import DispatchLimitError, Error, LimitError
from shadegrad.core.planner import OpPlan
from shadegrad.runtime import settings
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.op import Op
from shadegrad.runtime.registry import OPS
from shadegrad.runtime.tensor_base import value_of
from shadegrad.testing.arguments import Arguments, plan_case, precision_for
from shadegrad.testing.compare import ROUNDING_TOLERANCE, Deviation, complaint
from shadegrad.testing.directions import DirectionalCheck
from shadegrad.testing.dispatches.runs import dispatches
from shadegrad.testing.dispatches.verdict import judge
from shadegrad.testing.gradients import elements, elementwise_deviations, gradient_cases
from shadegrad.testing.guarded import Fault, deviations

_MOST_DIFFERENCES = 1 << 14
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Job:
    op: Op
    case: Case
    schedule: str | None

    @property
    def params(self) -> str:
        return f"{self.case},schedule={self.schedule}" if self.schedule else str(self.case)

    @property
    def rounding(self) -> float:
        return ROUNDING_TOLERANCE.get(self.schedule or "", 0.0)


@dataclass(frozen=True)
class Result:
    backend: str
    op: str
    schedule: str
    params: str
    status: Literal["ok", "fail", "unsupported"] = "ok"
    reason: str = ""
    nmse: float | None = None
    microseconds: float | None = None
    gflops: float | None = None
    gbps: float | None = None
    clock: str = ""


def jobs(
    mode: str, ops: Sequence[Op], pattern: re.Pattern[str] | None = None, schedule: str | None = None
) -> Iterator[Job]:
    """Every case on `schedule`. With none, every case as the device would run it, and the first on each."""
    if mode == "grad":
        forwards = [[OPS.get(name, op) for name in op.backward_of] or [op] for op in ops]
        ops = list(dict.fromkeys(op for each in forwards for op in each))
    for op in ops:
        if schedule not in (None, *op.schedules):
            continue
        own = gradient_cases(op) if mode == "grad" else op.perf_cases() if mode == "perf" else op.cases()
        for index, case in enumerate(own):
            on_each = len(op.schedules) > 1 and not schedule and (index == 0 or mode == "support")
            for each in op.schedules if on_each else [schedule]:
                job = Job(op, case, each)
                if not pattern or pattern.search(f"{op.name}({job.params})"):
                    yield job


def run(mode: str, job: Job, device: Device) -> Result:
    result = Result(device.spec, job.op.name, job.schedule or "auto", job.params)
    try:
        plan = plan_case(job.op, job.case, device.limits, job.schedule)
        for stage in plan.stages:
            if stage.shader.module:
                check_backend(stage.shader.module, device.spec)
        forced = settings.schedule(job.schedule) if job.schedule else nullcontext()
        with forced, settings.precision(precision_for(job.schedule)):
            return MODES[mode](job, device, plan, result)
    except LimitError as error:
        passed = isinstance(error, DispatchLimitError) and mode != "support"
        return replace(result, status="fail" if passed else "unsupported", reason=str(error))
    except (Error, Fault) as error:
        return replace(result, status="fail", reason=str(error))
    except MemoryError:
        reason = "the case and its float64 reference do not fit the host's memory; give smaller shapes"
        return replace(result, status="unsupported", reason=reason)


def _graded(result: Result, errors: Sequence[Deviation]) -> Result:
    result = replace(result, nmse=max(each.nmse for each in errors))
    problem = complaint(errors)
    return replace(result, status="fail", reason=problem) if problem else result


def _test(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    arguments = Arguments(job.op, job.case)
    errors: list[Deviation] = []

    def check_values(variant: OpPlan) -> None:
        found = deviations(device, variant, arguments, job.rounding)
        errors.extend(found if variant is plan else ())
        if problem := complaint(found):
            raise Fault(problem)

    try:
        judge(device, plan, arguments, check_values)
    except Fault as fault:
        return replace(_graded(result, errors) if errors else result, status="fail", reason=str(fault))
    return _graded(result, errors)


def _grad(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    """The gradients that the tape gives, against central differences of its float64 reference."""
    arguments, listed = Arguments(job.op, job.case), str(job.case) in map(str, job.op.grad_cases())
    # A case that was not written for differences may be large, or lie on a kink.
    if listed and elements(job.case) <= _MOST_DIFFERENCES:
        errors = elementwise_deviations(device, plan, arguments, job.rounding)
    else:
        errors = DirectionalCheck(plan, arguments, job.rounding).deviations(device)
    if not errors:
        reason = "the case has no float input that the op gives a gradient for"
        return replace(result, status="fail" if listed else "unsupported", reason=reason)
    return _graded(result, errors)


def _perf(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    """The median time of a call whose result has been checked."""
    result = _test(job, device, plan, result)
    if result.status != "ok":
        return result
    if not any(stage.launches for stage in plan.stages):
        return replace(result, microseconds=0.0)
    tensors = Arguments(job.op, job.case).tensors(device)
    inspector = Inspector(device)

    def seconds_each(calls: int) -> float:
        def burst() -> None:
            for _ in range(calls):
                job.op.run(tensors, **job.case.options)

        return inspector.seconds(burst) / calls

    first = max(seconds_each(1), 1e-7)
    calls = min(max(1, round(_TIMING_SECONDS / 5 / first)), 256)
    seconds = max(statistics.median(seconds_each(calls) for _ in range(5)), 1e-9)
    views = [value_of(each).view for each in tensors.values()] + [view for view in plan.outputs if view]
    return replace(
        result,
        microseconds=seconds * 1e6,
        gflops=None if dispatches(plan) else sum(x.kernel.flops for x in plan.stages) / seconds / 1e9,
        gbps=sum(view.dtype.nbytes(view.size) for view in views) / seconds / 1e9,
        clock=inspector.clock,
    )


def _support(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    return result


MODES: dict[str, Callable[[Job, Device, OpPlan, Result], Result]] = {
    "test": _test,
    "grad": _grad,
    "perf": _perf,
    "support": _support,
}
