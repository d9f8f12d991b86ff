"""The output head and its loss in one, a few rows of logits at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal, uniform
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, WEIGHTS, Array
from shadegrad.core.errors import ArgumentError, LimitError
from shadegrad.core.integers import ceil_div, ceil_pow2, floor_pow2
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops import cross_entropy as plain
from shadegrad.ops.compare import COMPARE
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.grouping import sort_by_key, tile_groups
from shadegrad.ops.frames.lookup import add_gather, add_scatter
from shadegrad.ops.frames.matmul import TiledMatmul
from shadegrad.ops.frames.matmul_schedules import full_tile_rows
from shadegrad.ops.loss import REDUCTIONS, Loss
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_CHUNK_BYTES = 80 << 20
"""Scratch for one chunk of rows."""
_MATRIX_CHUNK_ROWS, _MATRIX_CHUNK_BYTES = 512, 400 << 20
"""Each chunk reads the head again, and tensor cores would wait for that with fewer rows."""
_KEPT_BYTES = {"f32": 96 << 20, "f16": 32 << 20, "bf16": 32 << 20}
"""By the type of x, the largest f32 gradient that the forward pass keeps, within 128 MiB of extra memory."""
_MOST_CHUNKS = 4096
_BOTH = ("x", "weight")


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    softcap: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight), target)` without the logits in memory. Ignored rows cost nothing.

    With `softcap`, a logit z becomes softcap * tanh(z / softcap).
    """
    loss: Tensor = FORWARD.run(
        {"x": x, "weight": weight, "target": target},
        softcap=softcap,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss


class _Results(NamedTuple):
    """Each is None unless it is wanted."""

    loss: View | None
    d_x: View | None
    d_weight: View | None


class _Head:
    """Puts the rows that count first, and takes them through the logits in chunks of whole tiles."""

    def __init__(
        self,
        planner: Planner,
        x: View,
        weight: View,
        target: View,
        softcap: float | None = None,
        **options: Any,
    ) -> None:
        checks.typed("x", x)
        checks.weights("weight", weight)
        checks.with_axes("weight", weight, 2, "[classes, K]", 2)
        if x.shape[-1:] != weight.shape[1:] or not weight.shape[0]:
            raise ArgumentError(
                f"x has shape {x.shape} and weight has shape {weight.shape}; "
                "they must be [..., K] and [classes, K], with one class or more"
            )
        self.planner, self.x, self.weight, self.softcap = planner, x, weight, checks.softcap(softcap)
        self.loss = Loss(planner, "linear_cross_entropy", (*x.shape[:-1], weight.shape[0]), target, **options)
        self.count = math.prod(x.shape[:-1])

    def plan(self, wanted: tuple[str, ...], grad: Any = 1.0, d_x_type: str = F32) -> _Results:
        planner, loss = self.planner, self.loss
        shapes = {"loss": self.x.shape[:-1], "x": self.x.shape, "weight": self.weight.shape}
        losses, d_x, d_weight = (
            planner.new(shape, d_x_type if name == "x" else F32) if name in wanted else None
            for name, shape in shapes.items()
        )
        for result in (losses, d_x, None if self.count else d_weight):
            if result:
                add_fill(planner, result, 0)
        if self.count:
            self._add_chunks(_Results(losses, d_x, d_weight), grad)
        return _Results(losses and loss.reduce(losses), d_x, d_weight)

    def _flat(self, view: View) -> View:
        """One row for each row of x."""
        return reshaped(self.planner, view, (self.count, view.size // self.count))

    def _in_tiles(self, view: View, members: View) -> View:
        rows = self.planner.new((*members.shape, view.shape[1]), I32 if view.dtype == I32 else F32)
        add_gather(self.planner, view, members, rows)
        return rows

    def _ignored(self) -> View:
        planner, loss = self.planner, self.loss
        if loss.indexed:
            flags = COMPARE.plan(planner, loss.target, loss.ignore_index, "eq")
            return reshaped(planner, flags, (self.count,))
        add_fill(planner, flags := planner.new((self.count,), BOOL), 0)
        return flags

    def _chunk_rows(self, budget: int) -> int:
        limits, (classes, width) = self.planner.limits, self.weight.shape
        row_bytes = 4 * (classes * (1 if self.loss.indexed else 2) + 2 * width)
        if self.planner.precision == "fast" and "matrices" in limits.features:
            # Tensor cores read a copy in f16.
            row_bytes += 2 * max(classes, width)
            if not limits.software:
                head_bytes = self.weight.dtype.nbytes(self.weight.size)
                budget = max(budget, min(_MATRIX_CHUNK_ROWS * row_bytes, _MATRIX_CHUNK_BYTES, head_bytes))
        return max(1, budget // row_bytes)

    def _add_chunks(self, results: _Results, grad: Any) -> None:
        planner, loss, (classes, width) = self.planner, self.loss, self.weight.shape
        copied = 0 if self.x.reshape((self.count, width)) else self.x.dtype.nbytes(self.x.size)
        room = self._chunk_rows(max(_CHUNK_BYTES - copied, _CHUNK_BYTES // 4))
        height = min(full_tile_rows(planner.limits), floor_pow2(room), max(64, ceil_pow2(self.count)))
        if ceil_div(self.count, room // height * height) > _MOST_CHUNKS:
            raise LimitError(
                f"has {self.count} rows of {classes} classes, which is too many; call it on slices"
            )
        groups = sort_by_key(planner, self._ignored(), 1)
        tiles = tile_groups(planner, groups, height)
        x, target = self._flat(self.x), self._flat(loss.target)
        upstream = loss.upstream(grad) if results.d_x or results.d_weight else None
        per_row = (
            upstream and upstream.per_row and self._flat(upstream.per_row.broadcast((*self.x.shape[:-1], 1)))
        )

        for first in range(0, tiles.choices.size, room // height):
            chunk = slice(first, first + room // height)
            choices, members = tiles.choices.index(chunk), tiles.members.index(chunk)
            rows, logits = self._in_tiles(x, members), planner.new((*members.shape, classes))
            TiledMatmul(rows, self.weight.transpose(0, 1).insert(0), logits, choices=choices).add_to(planner)

            if upstream and per_row:
                upstream = upstream._replace(per_row=self._in_tiles(per_row, members))
            losses = planner.new((*members.shape, 1))
            kernel = loss.kernel(logits, self._in_tiles(target, members), losses, upstream, self.softcap)
            replace(kernel, present=members.insert(-1), in_place="logits" if upstream else "").add_to(planner)

            if results.loss:
                add_scatter(planner, losses, members, self._flat(results.loss))
            if results.d_x and width:
                d_rows = planner.new(rows.shape)
                TiledMatmul(logits, self.weight.insert(0), d_rows, choices=choices).add_to(planner)
                add_scatter(planner, d_rows, members, self._flat(results.d_x))
            if results.d_weight and width:
                left, right = (reshaped(planner, v, (members.size, v.shape[2])) for v in (logits, rows))
                TiledMatmul(
                    left.transpose(0, 1),
                    right,
                    results.d_weight.insert(0),
                    bounds=groups.bounds,
                    skipped=first * height,
                    accumulate=first > 0,
                ).add_to(planner)


def _logits(x: Array, weight: Array, softcap: float | None) -> tuple[Array, Any]:
    """The logits, and the slope of their cap."""
    z = x @ weight.T
    return (softcap * np.tanh(z / softcap), np.cosh(z / softcap) ** -2.0) if softcap else (z, 1.0)


def _d_logits(
    grad: Any, x: Array, weight: Array, target: Array, softcap: float | None, **options: Any
) -> Array:
    logits, slope = _logits(x, weight, softcap)
    return np.asarray(plain.BACKWARD.reference(grad, logits, target, **options) * slope)


def _case(rows: tuple[int, ...], weight: Input, ignored: float = 0.4, **options: Any) -> Case:
    classes, width = weight.shape
    target = options.pop("target", Input(rows, "i32", plain.class_indices(classes, ignored)))
    return Case(x=Input((*rows, width), fill=normal(0.3)), weight=weight, target=target, **options)


def _draw(draw: Draw) -> Case:
    rows = (*draw.batch()[:1], draw.length("rows", 80, huge=1 << 10))
    classes, width = (
        draw.length("classes", 300, huge=1 << 17, least=1),
        draw.length("width", 70, huge=1 << 11),
    )
    if draw.flag("dense"):
        target = draw.tensor("target", (*rows, classes), FLOATS, uniform(0, 2 / classes))
    else:
        target = draw.tensor(
            "target", rows, [I32], plain.class_indices(classes, draw.choice("ignored", (0, 0.6, 1)))
        )
    return Case(
        x=draw.tensor("x", (*rows, width), FLOATS, normal(0.3)),
        weight=draw.tensor("weight", (classes, width), WEIGHTS),
        target=target,
        softcap=draw.choice("softcap", (None, 3.0)),
        reduction=draw.choice("reduction", REDUCTIONS),
        label_smoothing=draw.choice("label_smoothing", (0.0, 0.1)),
    )


class LinearCrossEntropy(Op):
    name = "linear_cross_entropy"
    schedules = (*SCHEDULES, "matrix")
    saves = {"x": ("d_x", "x", "weight", "target"), "weight": ("x", "weight", "target")}

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View,
        target: View,
        with_gradient: bool = False,
        **options: Any,
    ) -> list[View | None]:
        """`with_gradient` adds the gradient of x for an upstream gradient of 1, from the same logits."""
        head = _Head(planner, x, weight, target, **options)
        loss, d_x, _ = head.plan(("loss", "x") if with_gradient else ("loss",))
        return [loss, d_x] if with_gradient else [loss]

    def reference(
        self,
        x: Array,
        weight: Array,
        target: Array,
        softcap: float | None = None,
        with_gradient: bool = False,
        **options: Any,
    ) -> list[Array]:
        loss = plain.CROSS_ENTROPY.reference(_logits(x, weight, softcap)[0], target, **options)
        return [loss, _d_logits(1.0, x, weight, target, softcap, **options) @ weight][: 1 + with_gradient]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        x = inputs["x"]
        # Only one loss can scale a finished gradient: a factor per row may be infinite on an ignored one.
        single = options.get("reduction") != "none"
        if wanted != {"x"} or not single or 4 * x.size > _KEPT_BYTES[x.dtype]:
            return self.run(inputs, **options), {}
        loss, d_x = self.run(inputs, **options | {"with_gradient": True})
        return loss, {"d_x": d_x}

    def gradient(
        self,
        grad: Tensor,
        wanted: frozenset[str],
        x: Any,
        weight: Any,
        target: Any,
        d_x: Any = None,
        with_gradient: bool = False,
        **options: Any,
    ) -> dict[str, Tensor]:
        if d_x is not None:
            return {"x": d_x * grad}
        inputs = {"grad": grad, "x": x, "weight": weight, "target": target}
        return dict(zip(_BOTH, BACKWARD.run(inputs, wanted=tuple(sorted(wanted)), **options), strict=True))

    def cases(self) -> Iterator[Case]:
        yield _case((2, 50), Input((300, 64), "q4_0"), with_gradient=True)
        yield _case((70,), Input((300, 64), "q4_0"), softcap=3.0, label_smoothing=0.1, reduction="none")
        yield _case((8,), Input((300, 64), "q4_0"), ignored=1, with_gradient=True)

    def grad_cases(self) -> Iterator[Case]:
        yield _case((6,), Input((12, 8)), softcap=1.5, reduction="none")
        yield _case((6,), Input((12, 8)), target=Input((6, 12), fill=uniform(0, 0.2)), label_smoothing=0.1)

    def perf_cases(self) -> Iterator[Case]:
        for ignored in (0, 0.75):
            yield _case((256,), Input((32000, 256), "q8_0"), ignored, with_gradient=True)

    def draw(self, draw: Draw) -> Case:
        case = _draw(draw)
        return Case(**case.inputs, **case.options, with_gradient=draw.flag("with_gradient"))


class LinearCrossEntropyBackward(Op):
    """The gradients of x and of a float head, from logits that are computed again."""

    name = "linear_cross_entropy_backward"
    backward_of = ("linear_cross_entropy",)
    schedules = (*SCHEDULES, "matrix")
    numbers = ("grad",)

    def plan(
        self,
        planner: Planner,
        grad: Any,
        x: View,
        weight: View,
        target: View,
        wanted: tuple[str, ...] = _BOTH,
        **options: Any,
    ) -> tuple[View | None, ...]:
        return _Head(planner, x, weight, target, **options).plan(wanted, grad, x.dtype)[1:]

    def reference(
        self, grad: Any, x: Array, weight: Array, target: Array, softcap: float | None = None, **options: Any
    ) -> tuple[Array, Array]:
        rows, d_logits = list(range(x.ndim - 1)), _d_logits(grad, x, weight, target, softcap, **options)
        return d_logits @ weight, np.tensordot(d_logits, x, (rows, rows))

    def cases(self) -> Iterator[Case]:
        yield _case((70,), Input((12, 8)), grad=Input((70,)), softcap=1.5, reduction="none")

    def draw(self, draw: Draw) -> Case:
        case = _draw(draw)
        rows = case.inputs["x"].shape[:-1] if case.options["reduction"] == "none" else ()
        return Case(
            grad=draw.tensor("grad", rows) if draw.flag("grad") else 1.5, **case.inputs, **case.options
        )


FORWARD = register(LinearCrossEntropy())
BACKWARD = register(LinearCrossEntropyBackward())
