"""Takes an op's gradients from the tape, for comparison with differences of its reference."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Case
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.errors import Error
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import View
from shadegrad.runtime.creation import tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.runtime.tape.nodes import rule_of
from shadegrad.runtime.tensor import Tensor
from shadegrad.testing.arguments import Arguments, as_stored, plan_case, widen
from shadegrad.testing.compare import Deviation, nmse
from shadegrad.testing.guarded import Fault

GRADIENT_TOLERANCE = 1e-8
_STEP = 1e-5
_SMALL_CASE = 1 << 16
"""Elements in all inputs."""

Upstream = Mapping[int, Array]
"""The gradient that each result is given."""


def gradient_cases(op: Op) -> list[Case]:
    """Its `grad_cases`. An op that has a rule and lists none is checked on its small cases."""
    listed = list(op.grad_cases())
    if listed or not rule_of(op):
        return listed
    cases = list(op.cases())
    most = max(_SMALL_CASE, min(map(elements, cases), default=0))
    return [case for case in cases if elements(case) <= most]


def elements(case: Case) -> int:
    return sum(int(np.prod(each.shape)) for each in case.inputs.values())


def results_with_gradients(op: Op, plan: OpPlan) -> dict[int, View]:
    views = plan.outputs if op.gradients else plan.outputs[:1]
    return {index: view for index, view in enumerate(views) if view and view.dtype in FLOATS}


def random_upstream(op: Op, plan: OpPlan) -> Upstream:
    rng, results = np.random.default_rng(1), results_with_gradients(op, plan)
    return {index: as_stored(rng.normal(size=view.shape), view.dtype) for index, view in results.items()}


def _covered(
    op: Op,
    options: Mapping[str, Any],
    plan: OpPlan,
    tensors: Mapping[str, Tensor],
    grads: Mapping[int, Tensor],
) -> Container[str]:
    """The inputs that have a gradient. A rule without `saves` shows them only by being called."""
    if (rule := rule_of(op)) is None:
        raise Fault("the op has grad_cases but no gradient")
    if op.saves is not None:
        return op.saves
    given = tuple(map(grads.get, range(len(plan.outputs)))) if op.gradients else grads[0]
    return {name for name, found in rule(given, **tensors, **options).items() if found is not None}


def _refuse_omissions(device: Device, arguments: Arguments, given: Container[str]) -> None:
    """An input may have no gradient, but not at some shapes only."""
    op = arguments.op
    omitted = [name for name, each in arguments.inputs.items() if each.dtype in FLOATS and name not in given]
    for case in gradient_cases(op) if omitted and op.saves is None else ():
        if case.options == arguments.options:
            plan = plan_case(op, case, device.limits, None)
            grads = {
                i: tensor(np.ones(v.shape), v.dtype, device)
                for i, v in results_with_gradients(op, plan).items()
            }
            covered = (
                _covered(op, case.options, plan, Arguments(op, case).tensors(device), grads) if grads else ()
            )
            if name := next((name for name in omitted if name in covered), None):
                raise Fault(f"the gradient of {name} is missing, though the rule gives it for {case}")


def run_both_ways(
    op: Op,
    options: Mapping[str, Any],
    plan: OpPlan,
    tensors: Mapping[str, Tensor],
    grads: Mapping[int, Tensor],
    together: bool = False,
) -> dict[str, Tensor]:
    """Calls the op, and goes back from each result in `grads`. Gives the inputs that then have a `.grad`."""
    covered = _covered(op, options, plan, tensors, grads)
    leaves = {
        n: each.requires_grad_() for n, each in tensors.items() if n in covered and each.dtype in FLOATS
    }
    if leaves:
        outputs = op.run(tensors, **options)
        pairs = [(outputs[i] if isinstance(outputs, tuple) else outputs, grad) for i, grad in grads.items()]
        if together:
            first, *others = [(output * grad).sum() for output, grad in pairs]
            sum(others, first).backward()
        else:
            for output, grad in pairs:
                output.backward(grad, retain_graph=True)
    return leaves


def tape_gradients(
    device: Device, plan: OpPlan, arguments: Arguments, upstream: Upstream
) -> Iterator[dict[str, Array]]:
    """By input. A rule for several results is given their gradients one by one, and then all at once."""
    results = results_with_gradients(arguments.op, plan)
    grads = {index: tensor(upstream[index], view.dtype, device) for index, view in results.items()}
    for together in (False, True)[: len(grads)]:
        tensors = arguments.tensors(device)
        try:
            leaves = run_both_ways(arguments.op, arguments.options, plan, tensors, grads, together)
            _refuse_omissions(device, arguments, leaves)
        except (Error, Fault):
            raise
        except Exception as error:
            raise Fault(f"the gradient rule raises {type(error).__name__}: {error}") from error
        yield {name: widen(np.asarray(leaf.grad)) for name, leaf in leaves.items()}


def gradient_tolerance(arguments: Arguments, plan: OpPlan, name: str) -> float:
    """A gradient is no finer than its own type and those of the results."""
    results = results_with_gradients(arguments.op, plan).values()
    dtypes = [arguments.inputs[name].dtype, *(view.dtype for view in results)]
    return max(GRADIENT_TOLERANCE, *map(arguments.op.tolerance, dtypes))


def slopes(
    arguments: Arguments, point: Mapping[str, Array], name: str, direction: Array, step: float
) -> list[Array]:
    """How fast each result of the reference changes as one input moves from `point` in a direction."""
    above, below = (arguments.expected({**point, name: point[name] + s * direction}) for s in (step, -step))
    with np.errstate(all="ignore"):
        # An infinity that stays, such as the log-sum-exp of a hidden row, has not changed.
        return [
            np.zeros(()) if a is None else np.where(a == b, 0, np.subtract(a, b, dtype=float)) / (2 * step)
            for a, b in zip(above, below, strict=True)
        ]


def elementwise_deviations(
    device: Device, plan: OpPlan, arguments: Arguments, rounding: float
) -> list[Deviation]:
    """Against a central difference for each element, which only a small case can afford."""
    upstream = random_upstream(arguments.op, plan)
    found = list(tape_gradients(device, plan, arguments, upstream))
    errors = []
    for name in found[0] if found else ():
        shape = arguments.arrays[name].shape
        differences = np.empty(shape)
        for place in np.ndindex(shape):
            direction = np.zeros(shape)
            direction[place] = 1
            moved = slopes(arguments, arguments.arrays, name, direction, _STEP)
            differences[place] = sum((moved[index] * grad).sum() for index, grad in upstream.items())
        error = max(nmse(each[name], differences) for each in found)
        most = gradient_tolerance(arguments, plan, name) + rounding
        errors.append(Deviation(f"the gradient of {name}", error, most))
    return errors
