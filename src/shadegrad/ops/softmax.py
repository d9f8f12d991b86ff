"""Softmax with scale, mask, ALiBi and sinks, and its backward."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Array, Case, Draw, Input, normal, uniform
from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import ArgumentError
from shadegrad.core.kernel import Kernel, Tiling, floor_pow2, write
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.scores import apply_mask, as_mask, draw_extras, mask_input, normalise
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, axis_index


def softmax(
    x: Any,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Any = None,
    sinks: Any = None,
    alibi_max_bias: float = 0.0,
) -> Tensor:
    """softmax(scale * x + slope * mask). A sink per head joins the denominator; a hidden row gives zeros."""
    inputs = {"x": x, "mask": as_mask(mask), "sinks": sinks}
    result: Tensor = SOFTMAX.run(inputs, axis=axis, scale=scale, alibi_max_bias=alibi_max_bias)
    return result


def softmax_backward(grad: Any, y: Any, axis: int = -1, *, scale: float = 1.0) -> Tensor:
    """The gradient of softmax's input, from its output `y`."""
    result: Tensor = BACKWARD.run({"grad": grad, "y": y}, axis=axis, scale=scale)
    return result


def _slopes(planner: Planner, heads: int, max_bias: float) -> View:
    slopes = planner.new((heads,))
    params = {"power": float(floor_pow2(heads)), "max_bias": max_bias}
    tiling = Tiling(64, {"heads": 64})
    planner.add(
        Kernel(
            "alibi.wgsl.j2", tiling, {"slopes": write(slopes, "heads")}, params=params, positions=("heads",)
        )
    )
    return slopes


def _draw_shape(draw: Draw) -> tuple[int, ...]:
    if draw.flag("long"):
        return draw.length("rows", 3, huge=1 << 8), draw.length("cols", 40000, huge=1 << 30)
    return (*draw.batch(), draw.length("rows", 40, huge=1 << 20), draw.length("cols", 300, huge=1 << 18))


class Softmax(Op):
    name = "softmax"
    aliases = ("SOFT_MAX", "SOFT_MAX_EXT")
    schedules = SCHEDULES

    def plan(
        self,
        planner: Planner,
        x: View,
        mask: View | None = None,
        sinks: View | None = None,
        axis: int = -1,
        scale: float = 1.0,
        alibi_max_bias: float = 0.0,
    ) -> View:
        checks.typed("x", x)
        axis = axis_index(axis, x.ndim, "axis")
        max_bias = checks.scores_extras(x.shape, mask, sinks, alibi_max_bias)
        per_head = {"sinks": sinks, "slopes": _slopes(planner, x.shape[-3], max_bias) if max_bias else None}
        if (sinks or max_bias) and axis == x.ndim - 3:
            raise ArgumentError("axis is -3, which holds the heads that sinks and alibi_max_bias go by")
        y = planner.new(x.shape, x.dtype)

        def last(view: View) -> View:
            return view.pad(x.ndim).transpose(axis, -1)

        Rows(
            "softmax.wgsl.j2",
            last(x).shape,
            {name: last(view) for name, view in {"x": x, "mask": mask}.items() if view},
            {"y": last(y)},
            row_inputs={name: last(view.insert(1).insert(1)) for name, view in per_head.items() if view},
            params={"scale": checks.number("scale", scale)},
            flops=5,
        ).add_to(planner)
        return y

    def reference(
        self,
        x: Array,
        mask: Array | None = None,
        sinks: Array | None = None,
        axis: int = -1,
        scale: float = 1.0,
        alibi_max_bias: float = 0.0,
    ) -> Array:
        return normalise(apply_mask(scale * x, mask, alibi_max_bias), sinks, axis)[0]

    def gradient(
        self, grad: Tensor, x: Tensor, axis: int = -1, scale: float = 1.0, **extras: Any
    ) -> dict[str, Tensor]:
        return {"x": softmax_backward(grad, softmax(x, axis, scale=scale, **extras), axis, scale=scale)}

    def cases(self) -> Iterator[Case]:
        for shape in ((5, 1), (33, 31), (70, 128), (3, 1025), (4, 32000), (1, 2_000_003), (0, 8)):
            yield Case(x=Input(shape, fill=normal(3)))
        yield Case(x=Input((9, 64), fill=normal(1e4), note="large"), scale=0.3)
        yield Case(x=Input((8, 262144), fill=lambda *_: 17 * np.eye(8, 262144), note="confident"))
        yield Case(x=Input((17, 6, 5), layout="strided"), axis=0)
        for dtype in ("f16", "bf16"):
            yield Case(x=Input((11, 67), dtype, normal(3)))
        x, sinks = Input((2, 6, 9, 76), fill=normal(3)), Input((6,))
        yield Case(x=x, mask=mask_input((2, 1, 9, 76), "bool", "empty_row"), scale=0.125)
        yield Case(x=x, mask=mask_input((9, 76), "f32", "lowest_row"))
        yield Case(x=x, mask=mask_input((9, 76), "f16", "empty_row"), sinks=sinks, alibi_max_bias=8.0)
        yield Case(x=Input((3, 1, 50000)), sinks=Input((3,), fill=normal(1, 10)))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((4, 12)), scale=0.7)
        yield Case(x=Input((5, 3, 2)), axis=0)
        yield Case(
            x=Input((3, 2, 8)),
            mask=mask_input((2, 8), "f32", "empty_row"),
            sinks=Input((3,)),
            alibi_max_bias=4.0,
        )

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((512, 4096), (65536, 32), (4, 262144)):
            yield Case(x=Input(shape))
        yield Case(x=Input((8, 512, 512)), mask=mask_input((512, 512), "f16"), sinks=Input((8,)))

    def draw(self, draw: Draw) -> Case:
        shape = _draw_shape(draw)
        x = draw.tensor("x", shape, FLOATS, normal(3))
        scale, axis = draw.choice("scale", (1.0, 0.125, -2.0)), draw.choice("axis", (-1, -1, -2))
        return Case(x=x, scale=scale, axis=axis, **draw_extras(draw, shape))


class SoftmaxBackward(Op):
    name = "softmax_backward"
    backward_of = "softmax"
    aliases = ("SOFT_MAX_BACK", "SOFT_MAX_EXT_BACK")
    schedules = SCHEDULES

    def plan(self, planner: Planner, grad: View, y: View, axis: int = -1, scale: float = 1.0) -> View:
        checks.typed("grad", grad)
        checks.typed("y", y)
        checks.shaped("grad", grad, y.shape, "the shape of y")
        axis = axis_index(axis, y.ndim, "axis")
        dx = planner.new(y.shape, y.dtype)
        Rows(
            "softmax_backward.wgsl.j2",
            y.transpose(axis, -1).shape,
            {"grad": grad.transpose(axis, -1), "y": y.transpose(axis, -1)},
            {"dx": dx.transpose(axis, -1)},
            params={"scale": checks.number("scale", scale)},
            flops=5,
        ).add_to(planner)
        return dx

    def reference(self, grad: Array, y: Array, axis: int = -1, scale: float = 1.0) -> Array:
        dx: Array = scale * y * (grad - (y * grad).sum(axis, keepdims=True))
        return dx

    def _case(self, shape: tuple[int, ...], dtype: str = "f32", **options: Any) -> Case:
        y = Input(shape, dtype, uniform(0, 2 / shape[options.get("axis", -1)]))
        return Case(grad=Input(shape, dtype), y=y, **options)

    def cases(self) -> Iterator[Case]:
        for shape in ((5, 1), (33, 31), (2, 35, 128), (1, 1_000_004)):
            yield self._case(shape, scale=0.5)
        yield self._case((17, 6, 5), axis=0)
        yield self._case((11, 68), "f16")

    def perf_cases(self) -> Iterator[Case]:
        yield self._case((512, 4096))

    def draw(self, draw: Draw) -> Case:
        shape, axis = _draw_shape(draw), draw.choice("axis", (-1, -1, -2))
        y = draw.tensor("y", shape, FLOATS, uniform(0, 2 / max(1, shape[axis])))
        return Case(grad=draw.tensor("grad", shape), y=y, axis=axis, scale=draw.choice("scale", (1.0, 0.125)))


SOFTMAX = register(Softmax())
BACKWARD = register(SoftmaxBackward())
