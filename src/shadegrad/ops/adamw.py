"""The kernels of an AdamW step, with all the state that varies between steps kept on the device."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal, uniform
from shadegrad.core.dtypes import F32, F32_MAX, FLOATS, I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.frames.rows import LONGEST_RUN
from shadegrad.ops.frames.sums import add_sum
from shadegrad.runtime.op import Op, register

Betas = tuple[float, float]

SETTINGS = {"lr": slice(0, 1), "weight_decay": slice(1, 2), "eps": slice(2, 3), "betas": slice(4, 10)}
"""Where each lies in a group's tensor of settings, which a captured step reads anew on each replay."""
SETTINGS_SHAPE = (12,)

_BETAS = ((0.9, 0.999), (0.0, 0.5), (0.99, 0.99999))


def checked_betas(name: str, betas: Any) -> Betas:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentTypeError(f"{name} is {betas!r}; give two numbers")
    first, second = (checks.number(f"{name}[{i}]", beta, 0, 1) for i, beta in enumerate(betas))
    if 1 in (first, second):
        raise ArgumentError(f"{name} is {betas!r}; each must be below 1")
    return first, second


def packed_settings(**settings: Any) -> Array:
    """The values for a tensor of settings. Those that are not named are 0."""
    packed = np.zeros(SETTINGS_SHAPE)
    for name, value in settings.items():
        if name == "betas":
            # f32 would keep few digits of 1 - beta and of its logarithm, so the host computes them.
            betas = np.array(value)
            packed[SETTINGS[name]] = [*betas, *(1 - betas), *np.log(np.maximum(betas, 1e-30))]
        else:
            packed[SETTINGS[name]] = value
    return packed


def _check_settings(settings: View) -> None:
    checks.typed("settings", settings, [F32])
    checks.shaped("settings", settings, SETTINGS_SHAPE, "as packed_settings gives them")


def _settings(betas: Betas) -> Input:
    packed = packed_settings(lr=0.5, weight_decay=0.1, eps=1e-3, betas=betas)
    return Input(SETTINGS_SHAPE, fill=lambda *_: packed, note=f"betas{betas[0]}_{betas[1]}")


class AdamwStep(Op):
    """Updates a weight and its moments `m` and `v` in place.

    `coefficients` holds the learning rate, `1 / (1 - beta ** step)` for each beta, and a factor for the
    gradient. A negative factor skips the step.
    """

    name = "adamw_step"
    aliases = ("OPT_STEP_ADAMW",)

    def plan(
        self,
        planner: Planner,
        weight: View,
        grad: View,
        m: View,
        v: View,
        coefficients: View,
        settings: View,
    ) -> tuple[View, View, View]:
        state = {"weight": weight, "m": m, "v": v}
        for name, view in {**state, "grad": grad}.items():
            checks.typed(name, view, [F32] if name in ("m", "v") else FLOATS)
            checks.shaped(name, view, weight.shape, "the shape of weight")
        checks.typed("coefficients", coefficients, [F32])
        checks.shaped("coefficients", coefficients, (4,), "a row of adamw_advance's result")
        _check_settings(settings)
        kernel = elementwise(
            "adamw_step.wgsl.j2", planner.limits, {"grad": grad}, state, flops=16, in_place=True
        )
        operands = {**kernel.operands, "coefficients": read(coefficients, "four", vector=True)}
        operands["settings"] = read(settings, "fields", vector=True)
        planner.add(replace(kernel, operands=operands))
        return weight, m, v

    def reference(
        self, weight: Array, grad: Array, m: Array, v: Array, coefficients: Array, settings: Array
    ) -> tuple[Array, Array, Array]:
        lr, c1, c2, scale = coefficients
        if scale < 0:
            return weight, m, v
        _, weight_decay, eps, _, beta1, beta2, rest1, rest2 = settings[:8]
        m = beta1 * m + rest1 * scale * grad
        v = beta2 * v + rest2 * (scale * grad) ** 2
        return weight * (1 - lr * weight_decay) - lr * c1 * m / (np.sqrt(c2 * v) + eps), m, v

    def _case(self, weight: Input, scale: float = 1.0, betas: Betas = _BETAS[0], **others: Input) -> Case:
        plain = Input(weight.shape)
        inputs = {
            "grad": plain._replace(dtype=weight.dtype),
            "m": plain,
            "v": plain._replace(fill=uniform(0, 1)),
        }
        # The rate is high so that an error in the update is not lost beside the weight.
        coefficients = Input((4,), fill=lambda *_: np.array([0.5, 2.0, 30.0, scale]), note=f"scale{scale}")
        return Case(weight=weight, **inputs | others, coefficients=coefficients, settings=_settings(betas))

    def cases(self) -> Iterator[Case]:
        yield self._case(Input((33, 100)))
        yield self._case(Input((33, 100)), scale=-1.0)
        yield self._case(Input((9, 67), "bf16", layout="transposed"), scale=0.3, betas=_BETAS[1])

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((16, 4096), (1024, 4096)):
            yield self._case(Input(shape))

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        return self._case(
            draw.tensor("weight", shape),
            draw.choice("scale", (1.0, 0.3, -1.0)),
            draw.choice("betas", _BETAS),
            grad=draw.tensor("grad", shape),
            m=draw.tensor("m", shape, [F32]),
            v=draw.tensor("v", shape, [F32], uniform(0, 1)),
        )


class AdamwAdvance(Op):
    """Adds 1 to each parameter's count in `steps`, and gives each its `coefficients` for `adamw_step`.

    With the gradients' `norm`, these also clip to `max_norm`. A norm that is not finite skips the step.
    """

    name = "adamw_advance"

    def plan(
        self,
        planner: Planner,
        steps: View,
        settings: View,
        norm: View | None = None,
        max_norm: float | None = None,
    ) -> tuple[View, View]:
        checks.typed("steps", steps, [I32])
        checks.with_axes("steps", steps, 1, "[parameters]", most=1)
        _check_settings(settings)
        coefficients = planner.new((steps.size, 4))
        operands = {
            "settings": read(settings, "fields"),
            "taken": update(steps, "parameters"),
            "coefficients": write(coefficients, "parameters four", vector=True),
        }
        params = {}
        if norm:
            checks.typed("norm", norm, [F32])
            checks.shaped("norm", norm, (), "one number")
            operands["norm"] = read(norm, "")
            params["max_norm"] = min(checks.number("max_norm", max_norm, 0, math.inf), F32_MAX)
        planner.add(Kernel("adamw_advance.wgsl.j2", Tiling(64, {"parameters": 64}), operands, params=params))
        return coefficients, steps

    def reference(
        self, steps: Array, settings: Array, norm: Array | None = None, max_norm: float = math.inf
    ) -> tuple[Array, Array]:
        size = 0.0 if norm is None else float(norm)
        scale = min(1, max_norm / (size + 1e-6)) if math.isfinite(size) else -1
        corrections = [-1 / np.expm1(log * (steps + 1.0)) for log in settings[8:10]]
        return np.stack(np.broadcast_arrays(settings[0], *corrections, scale), -1), steps + math.isfinite(
            size
        )

    def cases(self) -> Iterator[Case]:
        early, late = Input((70,), I32, integers(0, 9)), Input((70,), I32, integers(300, 9000))
        yield Case(steps=early, settings=_settings(_BETAS[0]))
        yield Case(
            steps=late, settings=_settings(_BETAS[0]), norm=Input((), fill=uniform(2, 9)), max_norm=1.0
        )
        overflowed = Input((), fill=normal(0, math.inf), note="infinite")
        yield Case(steps=early, settings=_settings(_BETAS[1]), norm=overflowed, max_norm=1.0)

    def draw(self, draw: Draw) -> Case:
        last = draw.choice("last", (3, 1000, 1 << 30))
        steps = draw.tensor(
            "steps", (draw.length("parameters", 600, huge=1 << 20),), [I32], integers(0, last)
        )
        clipping = {"norm": Input((), fill=uniform(0, 2)), "max_norm": 1.0} if draw.flag("clipped") else {}
        return Case(steps=steps, settings=_settings(draw.choice("betas", _BETAS)), **clipping)


class SumOfSquares(Op):
    """The sum of the squares of all elements of any number of tensors, with one dispatch for each."""

    name = "sum_of_squares"

    def plan(self, planner: Planner, **tensors: View) -> View:
        lanes = 32 if planner.limits.software else 128
        shares = {name: planner.parts(1, x.size, lanes * 16, state_bytes=4) for name, x in tensors.items()}
        sums, result = planner.new((max(shares.values(), default=1),)), planner.new(())
        add_fill(planner, sums, 0)
        for name, x in tensors.items():
            checks.typed(name, x)
            # Reading in memory order spares a transposed tensor a copy.
            ordered = x.permute(np.argsort(np.abs(x.strides))[::-1].tolist())
            flat = reshaped(planner, ordered, (x.size,))
            planner.add(self._kernel(flat, sums.index(slice(shares[name])), lanes))
        add_sum(planner, sums, [0], result)
        return result

    def _kernel(self, x: View, sums: View, lanes: int) -> Kernel:
        stride = sums.size * lanes * 4
        return Kernel(
            "sum_of_squares.wgsl.j2",
            Tiling(lanes, {"parts": 1}, {"exchange": ("f32", lanes)}),
            {"x": read(x, "items", vector=True), "sums": update(sums, "parts")},
            Reduction("items", lambda n: ceil_div(n, stride) + 10, longest=LONGEST_RUN * stride),
            params={"all_parts": sums.size},
            positions=("parts",),
            flops=2 * x.size,
        )

    def reference(self, **tensors: Array) -> Array:
        return np.asarray(sum(np.square(x).sum() for x in tensors.values()))

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((300, 400), layout="transposed"), b=Input((8,), fill=normal(99)), c=Input((0, 4)))
        yield Case(a=Input((9, 67), "bf16", layout="padded"))

    def draw(self, draw: Draw) -> Case:
        return Case(a=draw.tensor("a", draw.shape()), b=draw.tensor("b", draw.batch("second")))


STEP = register(AdamwStep())
ADVANCE = register(AdamwAdvance())
SUM_OF_SQUARES = register(SumOfSquares())
