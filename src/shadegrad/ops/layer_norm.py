"""Layer normalisation and its backward."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import F32, FLOATS, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.norm import add_parameter_gradients, draw_rows, inverse_rms, norm_parameters, uneven_rows
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_PARAMETERS = ("weight", "bias")


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last axis."""
    result: Tensor = LAYER_NORM.run({"x": x, "weight": weight, "bias": bias}, eps=eps)[0]
    return result


def layer_norm_backward(
    grad: Any, x: Any, weight: Any = None, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradient of `x`, and in f32 those of `weight`, if there is one, and of a bias."""
    result: tuple[Tensor, Tensor | None, Tensor] = BACKWARD.run(
        {"grad": grad, "x": x, "weight": weight}, eps=eps
    )
    return result


def _given(**views: View | None) -> dict[str, View]:
    return {name: view for name, view in views.items() if view}


def _first_columns(shape: Shape) -> tuple[Any, slice]:
    """Those from which a row's pivot is taken."""
    return ..., slice(4 if shape[-1] >= 4 else 1)


def _add_forward(
    planner: Planner, inputs: Mapping[str, View], outputs: Mapping[str, View], params: Mapping[str, float]
) -> View:
    """Gives the rows' statistics."""
    x = inputs["x"]
    statistics = planner.new((*x.shape[:-1], 4))
    if not x.shape[-1]:
        add_fill(planner, statistics, 0)
        return statistics
    Rows(
        "layer_norm.wgsl.j2",
        x.shape,
        inputs,
        outputs,
        row_inputs={"first": x.index(_first_columns(x.shape))},
        row_outputs={"statistics": statistics},
        params=params,
        flops=10,
    ).add_to(planner)
    return statistics


def _mean(x: Array) -> Array:
    mean: Array = x.sum(-1, keepdims=True) / max(1, x.shape[-1])
    return mean


def _normalised(x: Array, eps: float) -> tuple[Array, Array]:
    """With 1 / deviation."""
    shifted = x - x[..., :1]
    centred = shifted - _mean(shifted)
    inverse = inverse_rms(centred, eps)
    return centred * inverse, inverse


def _first_is_an_outlier(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.normal(1e4 * (np.arange(shape[-1]) == 0), 1, shape)


class _Pass(Op):
    schedules = SCHEDULES
    tensors: tuple[str, ...]
    parameters: tuple[str, ...]

    def _case(self, x: Input, affine: str | None = "f32", **options: Any) -> Case:
        inputs = {name: x if name == "x" else x._replace(fill=normal(), note="") for name in self.tensors}
        inputs |= {name: Input(x.shape[-1:], affine) for name in self.parameters if affine}
        return Case(**inputs, **options)

    def cases(self) -> Iterator[Case]:
        yield self._case(Input((3, 23, 128)))
        yield self._case(Input((10, 128), fill=normal(1, 1e4), note="far_from_0"))
        yield self._case(Input((10, 4096), fill=_first_is_an_outlier, note="outlier"))
        yield self._case(Input((10, 128), fill=uneven_rows, note="uneven"), eps=1e-6)
        yield self._case(Input((2, 3, 67), "f16", normal(1000), "offset", "large"), "f16")
        yield self._case(Input((1, 100_000), fill=normal(1, 1e4), note="far_from_0"), None)

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((1, 4096), (512, 4096), (8192, 768)):
            yield self._case(Input(shape))

    def draw(self, draw: Draw) -> Case:
        shape, mean = draw_rows(draw), draw.choice("mean", (0, 100))
        inputs = {n: draw.tensor(n, shape, FLOATS, normal(3, mean * (n == "x"))) for n in self.tensors}
        inputs |= {
            name: draw.tensor(name, shape[-1:]) for name in self.parameters if draw.flag(f"has_{name}")
        }
        return Case(**inputs, eps=draw.choice("eps", (1e-5, 0.5)))


class LayerNorm(_Pass):
    """The second result has each row's statistics for the backward pass, as layer_norm.wgsl.j2 lists them."""

    name = "layer_norm"
    aliases = ("NORM",)
    tensors, parameters = ("x",), _PARAMETERS
    saves = dict.fromkeys(("x", *_PARAMETERS), ("x", "weight", "result1"))

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View | None = None,
        bias: View | None = None,
        eps: float = 1e-5,
    ) -> tuple[View, View]:
        params, y = norm_parameters(x, weight, eps, bias), planner.new(x.shape, x.dtype)
        return y, _add_forward(planner, _given(x=x, weight=weight, bias=bias), {"y": y}, params)

    def reference(
        self, x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
    ) -> tuple[Array, Array]:
        y, inverse = _normalised(x, eps)
        statistics = np.zeros((*x.shape[:-1], 4))
        if x.shape[-1]:
            first = x[_first_columns(x.shape)]
            pivot = np.clip(0, first.min(-1, keepdims=True), first.max(-1, keepdims=True))
            statistics[..., :3] = np.concatenate([pivot, inverse, _mean(x - pivot) * inverse], -1)
        return y * (1 if weight is None else weight) + (0 if bias is None else bias), statistics

    def gradient(
        self,
        grad: Tensor,
        wanted: frozenset[str],
        x: Tensor,
        result1: Tensor,
        weight: Tensor | None = None,
        bias: View | None = None,
        eps: float = 1e-5,
    ) -> dict[str, Tensor]:
        inputs = {"grad": grad, "x": x, "weight": weight, "statistics": result1}
        found = BACKWARD.run(inputs, eps=eps, trained=tuple([name for name in _PARAMETERS if name in wanted]))
        return dict(zip(("x", *_PARAMETERS), found, strict=True))

    def grad_cases(self) -> Iterator[Case]:
        yield self._case(Input((2, 2, 36)), eps=0.1)


class LayerNormBackward(_Pass):
    name = "layer_norm_backward"
    backward_of = ("layer_norm",)
    tensors, parameters = ("grad", "x"), ("weight",)

    def plan(
        self,
        planner: Planner,
        grad: View,
        x: View,
        weight: View | None = None,
        statistics: View | None = None,
        eps: float = 1e-5,
        trained: tuple[str, ...] = _PARAMETERS,
    ) -> tuple[View, View | None, View | None]:
        """`trained` names the parameters whose gradients to give. Missing `statistics` are computed again."""
        params = norm_parameters(x, weight, eps)
        checks.typed("grad", grad)
        checks.shaped("grad", grad, x.shape, "the shape of x")
        statistics = statistics or _add_forward(planner, {"x": x}, {}, params)
        checks.typed("statistics", statistics, [F32])
        checks.shaped("statistics", statistics, (*x.shape[:-1], 4), "as layer_norm gives them")
        dx, cols = planner.new(x.shape, x.dtype), x.shape[-1]
        Rows(
            "layer_norm_backward.wgsl.j2",
            x.shape,
            _given(grad=grad, x=x, weight=weight),
            {"dx": dx},
            {"statistics": statistics},
            constants={"narrow": cols <= 2},
            params={"per_column": params["per_column"], "residue": params["eps"] * (cols == 2)},
            flops=14,
        ).add_to(planner)
        names = [name for name in trained if weight or name != "weight"]
        sums = add_parameter_gradients(planner, names, grad, x, statistics)
        return dx, sums.get("weight"), sums.get("bias")

    def reference(
        self, grad: Array, x: Array, weight: Array | None = None, eps: float = 1e-5
    ) -> tuple[Array, Array | None, Array]:
        (y, inverse), dy = _normalised(x, eps), grad if weight is None else grad * weight
        rows = math.prod(x.shape[:-1]), x.shape[-1]
        dweight = None if weight is None else (grad * y).reshape(rows).sum(0)
        return (dy - _mean(dy) - y * _mean(dy * y)) * inverse, dweight, grad.reshape(rows).sum(0)


LAYER_NORM = register(LayerNorm())
BACKWARD = register(LayerNormBackward())
