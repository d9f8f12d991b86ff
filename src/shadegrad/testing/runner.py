"""The four modes of `test-ops`. Each turns one case on one device into a `Result`."""

import re
import statistics
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from shadegrad.core.cases import Case
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.errors import Error, LimitError
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import View
from shadegrad.runtime import settings
from shadegrad.runtime.creation import tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.inspection import Inspector
from shadegrad.runtime.op import TOLERANCE, Op
from shadegrad.runtime.registry import OPS
from shadegrad.runtime.tape.nodes import rule_of
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of
from shadegrad.testing.arguments import Arguments, as_stored, plan_case, precision_for
from shadegrad.testing.compare import ROUNDING_TOLERANCE, Deviation, complaint, nmse
from shadegrad.testing.guarded import Fault, deviations

GRADIENT_TOLERANCE = 1e-8
_STEP = 1e-5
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
        for index, case in enumerate({"grad": op.grad_cases, "perf": op.perf_cases}.get(mode, op.cases)()):
            on_each = len(op.schedules) > 1 and not schedule and (index == 0 or mode == "support")
            for each in op.schedules if on_each else [schedule]:
                job = Job(op, case, each)
                if not pattern or pattern.search(f"{op.name}({job.params})"):
                    yield job


def run(mode: str, job: Job, device: Device) -> Result:
    result = Result(device.spec, job.op.name, job.schedule or "auto", job.params)
    try:
        plan = plan_case(job.op, job.case, device.limits, job.schedule)
        forced = settings.schedule(job.schedule) if job.schedule else nullcontext()
        with forced, settings.precision(precision_for(job.schedule)):
            return MODES[mode](job, device, plan, result)
    except LimitError as error:
        return replace(result, status="unsupported", reason=str(error))
    except (Error, Fault) as error:
        return replace(result, status="fail", reason=str(error))


def _judge(result: Result, errors: Sequence[Deviation]) -> Result:
    result = replace(result, nmse=max(each.nmse for each in errors))
    problem = complaint(errors)
    return replace(result, status="fail", reason=problem) if problem else result


def _test(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    return _judge(result, deviations(device, plan, Arguments(job.op, job.case), job.rounding))


def results_with_gradients(op: Op, plan: OpPlan) -> dict[int, View]:
    views = plan.outputs if op.gradients else plan.outputs[:1]
    return {index: view for index, view in enumerate(views) if view and view.dtype in FLOATS}


def run_both_ways(
    job: Job, plan: OpPlan, tensors: Mapping[str, Tensor], grads: Mapping[int, Tensor]
) -> dict[str, Tensor]:
    """Calls the op, and goes back from each result in `grads`. Gives the inputs that then have a `.grad`."""
    op, options = job.op, job.case.options
    if (rule := rule_of(op)) is None:
        raise Fault("the op has grad_cases but no gradient")
    covered: Container[str] | None = op.saves
    if covered is None:
        # A rule without `saves` shows which inputs it covers only by being called.
        given = tuple(map(grads.get, range(len(plan.outputs)))) if op.gradients else grads[0]
        covered = rule(given, **tensors, **options)
    leaves = {
        n: each.requires_grad_() for n, each in tensors.items() if n in covered and each.dtype in FLOATS
    }
    if not leaves:
        raise Fault("the case has no float input that the op gives a gradient for")
    outputs = op.run(tensors, **options)
    for index, grad in grads.items():
        (outputs[index] if isinstance(outputs, tuple) else outputs).backward(grad, retain_graph=True)
    return leaves


def _grad(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    """The gradients that the tape gives, against central differences of its float64 reference."""
    arguments, rng = Arguments(job.op, job.case), np.random.default_rng(1)
    results = results_with_gradients(job.op, plan)
    upstream = {i: as_stored(rng.normal(size=view.shape), view.dtype) for i, view in results.items()}
    grads = {i: tensor(upstream[i], view.dtype, device) for i, view in results.items()}
    leaves = run_both_ways(job, plan, arguments.tensors(device), grads)
    errors = []
    for name, leaf in leaves.items():
        values = arguments.arrays[name]
        differences = np.empty(values.shape)
        for place in np.ndindex(values.shape):
            step = np.zeros(values.shape)
            step[place] = _STEP
            above, below = (arguments.expected({name: values + sign * step}) for sign in (1, -1))
            change = sum((_change(above[i], below[i]) * upstream[i]).sum() for i in results)
            differences[place] = change / (2 * _STEP)
        dtypes = [leaf.dtype, *(view.dtype for view in results.values())]
        most = max(GRADIENT_TOLERANCE, *(TOLERANCE[dtype] for dtype in dtypes)) + job.rounding
        errors.append(Deviation(f"the gradient of {name}", nmse(np.asarray(leaf.grad), differences), most))
    return _judge(result, errors)


def _change(above: Array, below: Array) -> Array:
    """An infinity that stays, such as the log-sum-exp of a hidden row, has not changed."""
    change: Array = np.subtract(above, below, out=np.zeros(np.shape(above)), where=above != below)
    return change


def _perf(job: Job, device: Device, plan: OpPlan, result: Result) -> Result:
    """The median time of a call whose result has been checked."""
    result = _test(job, device, plan, result)
    if result.status != "ok":
        return result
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
        gflops=sum(stage.kernel.flops for stage in plan.stages) / seconds / 1e9,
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
