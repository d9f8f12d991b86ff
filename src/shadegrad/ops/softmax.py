"""Softmax with scale, mask, ALiBi and sinks, and its backward."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index
from shadegrad.core.cases import Case, Draw, Input, normal, uniform
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import floor_pow2
from shadegrad.core.kernel import Kernel, Tiling, write
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.scores import (
    alibi_slopes,
    apply_mask,
    as_mask,
    check_extras,
    draw_extras,
    mask_input,
    normalise,
)
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def softmax(
    x: Any,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Any = None,
    sinks: Any = None,
    alibi_max_bias: float = 0.0,
) -> Tensor:
    """softmax(scale * x + slope * mask) along `axis`. A fully masked row gives zeros.

    `mask` is additive, or boolean with true for visible. The heads are on axis -3: each has its own ALiBi
    slope if `alibi_max_bias` is set, and one more logit in the denominator if `sinks` are given.
    """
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


def _per_row(planner: Planner, like: View, axis: int) -> View:
    return planner.new((*like.shape[:axis], 1, *like.shape[axis + 1 :]))


def _draw_shape(draw: Draw) -> tuple[int, ...]:
    if draw.flag("long"):
        return draw.length("rows", 3, huge=1 << 8), draw.length("cols", 40000, huge=1 << 30)
    return (*draw.batch(), draw.length("rows", 40, huge=1 << 20), draw.length("cols", 300, huge=1 << 18))


class Softmax(Op):
    name = "softmax"
    aliases = ("SOFT_MAX", "SOFT_MAX_EXT")
    schedules = SCHEDULES
    saves = {"x": ("result",), "mask": ("result",), "sinks": ("result", "sink_weights")}

    def plan(
        self,
        planner: Planner,
        x: View,
        mask: View | None = None,
        sinks: View | None = None,
        axis: int = -1,
        scale: float = 1.0,
        alibi_max_bias: float = 0.0,
        weigh_sinks: bool = False,
    ) -> list[View]:
        checks.typed("x", x)
        axis = axis_index(axis, x.ndim, "axis")
        max_bias = check_extras(x.shape, mask, sinks, alibi_max_bias)
        per_head = {"sinks": sinks, "slopes": _slopes(planner, x.shape[-3], max_bias) if max_bias else None}
        if (sinks or max_bias) and axis == x.ndim - 3:
            raise ArgumentError("axis is -3, which holds the heads that sinks and alibi_max_bias go by")
        y = planner.new(x.shape, x.dtype)
        per_row = {"sink_weights": _per_row(planner, x, axis)} if sinks and weigh_sinks else {}

        def last(view: View) -> View:
            return view.pad(x.ndim).transpose(axis, -1)

        Rows(
            "softmax.wgsl.j2",
            last(x).shape,
            {name: last(view) for name, view in {"x": x, "mask": mask}.items() if view},
            {"y": last(y)},
            row_inputs={name: last(view.insert(1).insert(1)) for name, view in per_head.items() if view},
            row_outputs={name: last(view) for name, view in per_row.items()},
            params={"scale": checks.number("scale", scale)},
            flops=5,
        ).add_to(planner)
        return [y, *per_row.values()]

    def reference(
        self,
        x: Array,
        mask: Array | None = None,
        sinks: Array | None = None,
        axis: int = -1,
        scale: float = 1.0,
        alibi_max_bias: float = 0.0,
        weigh_sinks: bool = False,
    ) -> tuple[Array, ...]:
        return normalise(apply_mask(scale * x, mask, alibi_max_bias), sinks, axis)[: 1 + weigh_sinks]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, dict[str, Tensor]]:
        if "sinks" not in wanted:
            return self.run(inputs, **options), {}
        # Computing a sink's weight as 1 minus the row's sum would lose it when it is small.
        y, sink_weights = self.run(inputs, **options | {"weigh_sinks": True})
        return y, {"sink_weights": sink_weights}

    def gradient(
        self,
        grad: Tensor,
        wanted: frozenset[str],
        result: Tensor,
        sink_weights: Tensor | None = None,
        axis: int = -1,
        scale: float = 1.0,
        alibi_max_bias: float = 0.0,
        **inputs: View,
    ) -> dict[str, Tensor]:
        found = {}
        if sink_weights is not None:
            tensors = {"grad": grad, "y": result, "sink_weights": sink_weights}
            found["x"], by_row = BACKWARD.run(tensors, axis=axis, scale=scale)
            found["sinks"] = by_row.transpose(-3, -1)
        elif "x" in wanted:
            found["x"] = softmax_backward(grad, result, axis, scale=scale)
        if "mask" in wanted:
            found["mask"] = found["x"] if found and scale == 1 else softmax_backward(grad, result, axis)
            if alibi_max_bias:
                found["mask"] = found["mask"] * alibi_slopes(result.shape[-3], alibi_max_bias)[:, None, None]
        return found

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
        yield Case(x=Input((3, 5, 2)), sinks=Input((3,), fill=normal(1, -12), note="faint"), axis=-2)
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
        extras = draw_extras(draw, shape)
        weigh_sinks = "sinks" in extras and draw.flag("weigh_sinks")
        return Case(x=x, scale=scale, axis=axis, weigh_sinks=weigh_sinks or None, **extras)


class SoftmaxBackward(Op):
    name = "softmax_backward"
    backward_of = ("softmax",)
    aliases = ("SOFT_MAX_BACK", "SOFT_MAX_EXT_BACK")
    schedules = SCHEDULES

    def plan(
        self,
        planner: Planner,
        grad: View,
        y: View,
        sink_weights: View | None = None,
        axis: int = -1,
        scale: float = 1.0,
    ) -> list[View]:
        checks.typed("grad", grad)
        checks.typed("y", y)
        checks.shaped("grad", grad, y.shape, "the shape of y")
        axis = axis_index(axis, y.ndim, "axis")
        dx = planner.new(y.shape, y.dtype)
        per_row = {"d_sinks": _per_row(planner, y, axis)} if sink_weights else {}
        Rows(
            "softmax_backward.wgsl.j2",
            y.transpose(axis, -1).shape,
            {"grad": grad.transpose(axis, -1), "y": y.transpose(axis, -1)},
            {"dx": dx.transpose(axis, -1)},
            {"sink_weights": sink_weights.transpose(axis, -1)} if sink_weights else {},
            {name: view.transpose(axis, -1) for name, view in per_row.items()},
            params={"scale": checks.number("scale", scale)},
            flops=5,
        ).add_to(planner)
        return [dx, *per_row.values()]

    def reference(
        self, grad: Array, y: Array, sink_weights: Array | None = None, axis: int = -1, scale: float = 1.0
    ) -> list[Array]:
        mean = (y * grad).sum(axis, keepdims=True)
        return [scale * y * (grad - mean), *([] if sink_weights is None else [-sink_weights * mean])]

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
        rows = (*shape[:axis], 1, *shape[axis:][1:])
        return Case(
            grad=draw.tensor("grad", shape),
            y=y,
            sink_weights=Input(rows, fill=uniform(0, 1)) if draw.flag("sinks") else None,
            axis=axis,
            scale=draw.choice("scale", (1.0, 0.125)),
        )


SOFTMAX = register(Softmax())
BACKWARD = register(SoftmaxBackward())
