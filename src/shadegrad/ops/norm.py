"""RMS normalisation and its backward, with what layer normalisation shares."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, update
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.frames.rows import LONGEST_RUN, Rows
from shadegrad.ops.frames.sums import sum_parts
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_SHRINK = 2.0**-80
"""Brings the squares of the largest floats back into range, and leaves room to add them."""


def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last axis."""
    result: Tensor = RMS_NORM.run({"x": x, "weight": weight}, eps=eps)
    return result


def rms_norm_backward(
    grad: Any, x: Any, weight: Any = None, *, eps: float = 1e-6
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x`, and in f32 that of `weight` if there is one."""
    result: tuple[Tensor, Tensor | None] = BACKWARD.run({"grad": grad, "x": x, "weight": weight}, eps=eps)
    return result


def norm_parameters(x: View, weight: View | None, eps: Any, bias: View | None = None) -> dict[str, float]:
    """Checks the arguments, and gives the parameters of rms_norm.wgsl.j2 and layer_norm.wgsl.j2."""
    checks.typed("x", x)
    checks.with_axes("x", x, 1, "[..., columns]")
    for name, view in {"weight": weight, "bias": bias}.items():
        if view:
            checks.typed(name, view)
            checks.shaped(name, view, x.shape[-1:], "one per column of x")
    return {"eps": checks.number("eps", eps, 0), "per_column": 1 / max(1, x.shape[-1]), "shrink": _SHRINK}


def add_parameter_gradients(
    planner: Planner, names: Sequence[str], grad: View, x: View, statistics: View
) -> dict[str, View]:
    """Sums those of "weight" and "bias" that are named over the rows, in one pass and a fixed order.

    `statistics` has each row's 1 / rms, or the four numbers of layer_norm.wgsl.j2.
    """
    if not names:
        return {}
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    lanes = 32 if planner.limits.software else 64
    parts = planner.parts(ceil_div(cols, lanes * 4), rows, shortest=16, state_bytes=16)
    operands = {"grad": read(reshaped(planner, grad, (rows, cols)), "rows cols", vector=True)}
    if "weight" in names:
        operands["x"] = read(reshaped(planner, x, (rows, cols)), "rows cols", vector=True)
        if statistics.shape[-1] == 1:
            operands["inverses"] = read(reshaped(planner, statistics, (rows,)), "rows")
        else:
            operands["statistics"] = read(reshaped(planner, statistics, (rows, 4)), "rows state", vector=True)
    sums = {name: planner.new((parts, cols)) for name in names}
    kernel = Kernel(
        "norm_sums.wgsl.j2",
        Tiling(lanes, {"parts": 1, "cols": lanes * 4}),
        operands | {name: update(view, "parts cols", vector=True) for name, view in sums.items()},
        Reduction("rows", lambda n: ceil_div(n, parts) + 1, longest=LONGEST_RUN * parts),
        params={"all_parts": parts},
        positions=("parts",),
        flops=3 * x.size,
    )
    planner.add(kernel)
    if parts == 1:
        return {name: view.index(0) for name, view in sums.items()}
    totals = {name: planner.new((cols,)) for name in names}
    planner.add(*[sum_parts(sums[name].insert(0), totals[name].insert(0)) for name in names])
    return totals


def inverse_rms(x: Array, eps: float) -> Array:
    rms = np.sqrt(np.square(x).sum(-1, keepdims=True) / max(1, x.shape[-1]) + eps)
    inverse: Array = np.divide(1, rms, out=np.zeros_like(rms), where=rms != 0)
    return inverse


def uneven_rows(rng: np.random.Generator, shape: Shape) -> Array:
    """Rows of zeros, rows that eps outweighs, plain ones, and ones whose squares overflow f32."""
    return rng.normal(0, np.resize([0, 1e-4, 1, 1e19, 1e30], (shape[0], 1)), shape)


def draw_rows(draw: Draw) -> Shape:
    shape = draw.shape()
    if draw.flag("long"):
        shape = draw.length("few_rows", 3, huge=1 << 8), draw.length("many_cols", 40000, huge=1 << 30)
    return shape


class _Norm(Op):
    schedules = SCHEDULES
    tensors: tuple[str, ...]

    def _case(self, x: Input, weight: str | None = "f32", **options: Any) -> Case:
        inputs = {name: x if name == "x" else x._replace(fill=normal(), note="") for name in self.tensors}
        return Case(**inputs, weight=Input(x.shape[-1:], weight) if weight else None, **options)

    def cases(self) -> Iterator[Case]:
        yield self._case(Input((3, 23, 128)), eps=1e-5)
        yield self._case(Input((10, 128), fill=uneven_rows, note="uneven"))
        yield self._case(Input((2, 3, 67), "f16", normal(1000), "offset", "large"), "f16")
        yield self._case(Input((1, 100_000)), None)

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((1, 4096), (512, 4096), (16384, 128)):
            yield self._case(Input(shape))

    def draw(self, draw: Draw) -> Case:
        shape = draw_rows(draw)
        return Case(
            **{name: draw.tensor(name, shape, FLOATS, normal(3)) for name in self.tensors},
            weight=draw.tensor("weight", shape[-1:]) if draw.flag("weighted") else None,
            eps=draw.choice("eps", (1e-6, 0.5)),
        )


class RmsNorm(_Norm):
    name = "rms_norm"
    tensors = ("x",)
    saves = {"x": ("x", "weight"), "weight": ("x", "weight")}

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View | None = None,
        eps: float = 1e-6,
        residual: View | None = None,
    ) -> View:
        """Only `rms_norm_add` gives a residual."""
        params, y = norm_parameters(x, weight, eps), planner.new(x.shape, x.dtype)
        inputs = {
            name: view for name, view in {"x": x, "weight": weight, "residual": residual}.items() if view
        }
        Rows("rms_norm.wgsl.j2", x.shape, inputs, {"y": y}, params=params, flops=4).add_to(planner)
        return y

    def reference(self, x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
        y: Array = x * inverse_rms(x, eps) * (1 if weight is None else weight)
        return y

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: Tensor, weight: Tensor | None = None, eps: float = 1e-6
    ) -> dict[str, Tensor]:
        inputs = {"grad": grad, "x": x, "weight": weight}
        dx, dweight = BACKWARD.run(inputs, eps=eps, frozen="weight" not in wanted)
        return {"x": dx} if dweight is None else {"x": dx, "weight": dweight}

    def grad_cases(self) -> Iterator[Case]:
        yield self._case(Input((2, 2, 36)), eps=0.1)


class RmsNormBackward(_Norm):
    name = "rms_norm_backward"
    backward_of = ("rms_norm",)
    aliases = ("RMS_NORM_BACK",)
    tensors = ("grad", "x")

    def plan(
        self,
        planner: Planner,
        grad: View,
        x: View,
        weight: View | None = None,
        eps: float = 1e-6,
        frozen: bool = False,
        residual: View | None = None,
    ) -> tuple[View, View | None]:
        """`frozen` leaves out the weight's gradient. Only `rms_norm_backward_add` gives a residual."""
        params = norm_parameters(x, weight, eps)
        checks.typed("grad", grad)
        checks.shaped("grad", grad, x.shape, "the shape of x")
        dx = planner.new(x.shape, x.dtype)
        inverses = planner.new((*x.shape[:-1], 1)) if weight and not frozen else None
        inputs = {"grad": grad, "x": x, "weight": weight, "residual": residual}
        Rows(
            "rms_norm.wgsl.j2",
            x.shape,
            {name: view for name, view in inputs.items() if view},
            {"dx": dx},
            row_outputs={"inverses": inverses} if inverses else {},
            constants={"single": x.shape[-1] == 1},
            params=params,
            flops=9,
        ).add_to(planner)
        if not inverses:
            return dx, None
        return dx, add_parameter_gradients(planner, ["weight"], grad, x, inverses)["weight"]

    def reference(
        self, grad: Array, x: Array, weight: Array | None = None, eps: float = 1e-6, frozen: bool = False
    ) -> tuple[Array, Array | None]:
        inverse, cols = inverse_rms(x, eps), x.shape[-1]
        y, dy = x * inverse, grad if weight is None else grad * weight
        dx = (dy - y * (y * dy).sum(-1, keepdims=True) / max(1, cols)) * inverse
        if weight is None or frozen:
            return dx, None
        return dx, (grad * y).reshape(math.prod(x.shape[:-1]), cols).sum(0)


RMS_NORM = register(RmsNorm())
BACKWARD = register(RmsNormBackward())
