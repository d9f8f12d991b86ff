"""The output head and its loss in one, a few rows of logits at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shadegrad.core.cases import Case, Draw, Input, uniform
from shadegrad.core.dtypes import BOOL, F32, I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError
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
from shadegrad.ops.frames.matmul_schedules import MOST_THIN_ROWS, full_tile_rows
from shadegrad.ops.linear_cross_entropy_cases import capped_logits, draw_head_case, head_case, head_gradients
from shadegrad.ops.loss import Loss
from shadegrad.ops.select import where
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_CHUNK_BYTES = 80 << 20
"""Scratch for one chunk of rows."""
_MATRIX_CHUNK_ROWS, _MATRIX_CHUNK_BYTES = 512, 400 << 20
"""Each chunk reads the head again, and tensor cores would wait for that with fewer rows."""
_KEPT_BYTES = {"f32": 96 << 20, "f16": 32 << 20, "bf16": 32 << 20}
"""By the type of x, the largest f32 gradient that the forward pass keeps, within 128 MiB of extra memory."""
_MOST_CHUNKS = 4096
_FLOAT_INPUTS = ("x", "weight", "low_x", "low_weight")
_PAIRS = (_FLOAT_INPUTS[:2], _FLOAT_INPUTS[2:])
"""Each adds linear(rows, matrix) to the logits."""
_EARLY = ("x", "low_x", "low_weight")
"""The inputs whose gradients the forward pass can give."""


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    low_rank: tuple[Any, Any] | None = None,
    softcap: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight), target)` without the logits in memory. Ignored rows cost nothing.

    `low_rank` is (low_x [..., rank], low_weight [classes, rank]), and adds `linear(low_x, low_weight)` to the
    logits, as an adapter of the head does. With `softcap`, a logit z becomes softcap * tanh(z / softcap).
    """
    if low_rank is not None and not (isinstance(low_rank, tuple | list) and len(low_rank) == 2):
        raise ArgumentTypeError("linear_cross_entropy: low_rank must be a pair, (low_x, low_weight)")
    low_x, low_weight = low_rank or (None, None)
    loss: Tensor = FORWARD.run(
        {"x": x, "weight": weight, "target": target, "low_x": low_x, "low_weight": low_weight},
        softcap=softcap,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss


def _low_rank(x: View, classes: int, low_x: View | None, low_weight: View | None) -> dict[str, View]:
    if low_x is None and low_weight is None:
        return {}
    if low_x is None or low_weight is None:
        raise ArgumentError("low_rank needs both low_x and low_weight")
    checks.typed("low_x", low_x)
    checks.typed("low_weight", low_weight)
    checks.with_axes("low_weight", low_weight, 2, "[classes, rank]", 2)
    rank = low_weight.shape[1]
    checks.shaped("low_weight", low_weight, (classes, rank), "a row for each row of weight")
    checks.shaped("low_x", low_x, (*x.shape[:-1], rank), "a row as wide as low_weight's for each row of x")
    return {"low_x": low_x, "low_weight": low_weight}


class _Head:
    """Puts the rows that count first, and takes them through the logits in chunks of whole tiles."""

    def __init__(
        self,
        planner: Planner,
        x: View,
        weight: View,
        target: View,
        low_x: View | None = None,
        low_weight: View | None = None,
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
        self.inputs = {"x": x, "weight": weight} | _low_rank(x, weight.shape[0], low_x, low_weight)
        self.loss = Loss(planner, "linear_cross_entropy", (*x.shape[:-1], weight.shape[0]), target, **options)
        self.count = math.prod(x.shape[:-1])

    def plan(self, wanted: tuple[str, ...], grad: Any = 1.0, d_x_type: str = F32) -> dict[str, View]:
        """Those that are wanted of "loss" and, by their names, the gradients of the inputs."""
        shapes = {"loss": self.x.shape[:-1]} | {name: each.shape for name, each in self.inputs.items()}
        results = {
            name: self.planner.new(shape, d_x_type if name == "x" else F32)
            for name, shape in shapes.items()
            if name in wanted
        }
        for name, result in results.items():
            if not (self.count and name.endswith("weight")):
                add_fill(self.planner, result, 0)
        if self.count:
            self._add_chunks(results, grad)
        if "loss" in results:
            results["loss"] = self.loss.reduce(results["loss"])
        return results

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
        rank = self.inputs["low_x"].shape[-1] if "low_x" in self.inputs else 0
        row_bytes = 4 * (classes * (1 if self.loss.indexed else 2) + 2 * (width + rank))
        if self.planner.precision == "fast" and "matrices" in limits.features:
            # Tensor cores read a copy in f16.
            row_bytes += 2 * max(classes, width)
            if not limits.software:
                head_bytes = self.weight.dtype.nbytes(self.weight.size)
                budget = max(budget, min(_MATRIX_CHUNK_ROWS * row_bytes, _MATRIX_CHUNK_BYTES, head_bytes))
        return max(1, budget // row_bytes)

    def _add_chunks(self, results: Mapping[str, View], grad: Any) -> None:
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
        pairs = [
            pair
            for pair in _PAIRS
            if pair[0] in self.inputs and (pair[0] == "x" or self.inputs[pair[0]].size)
        ]
        flat, target = {name: self._flat(self.inputs[name]) for name, _ in pairs}, self._flat(loss.target)
        upstream = loss.upstream(grad) if results.keys() - {"loss"} else None
        per_row = (
            upstream and upstream.per_row and self._flat(upstream.per_row.broadcast((*self.x.shape[:-1], 1)))
        )

        for first in range(0, tiles.choices.size, room // height):
            chunk = slice(first, first + room // height)
            choices, members = tiles.choices.index(chunk), tiles.members.index(chunk)
            rows = {name: self._in_tiles(each, members) for name, each in flat.items()}
            logits = planner.new((*members.shape, classes))
            for name, matrix in pairs:
                across = self.inputs[matrix].transpose(0, 1).insert(0)
                TiledMatmul(rows[name], across, logits, choices=choices, accumulate=name != "x").add_to(
                    planner
                )

            if upstream and per_row:
                upstream = upstream._replace(per_row=self._in_tiles(per_row, members))
            losses = planner.new((*members.shape, 1))
            kernel = loss.kernel(logits, self._in_tiles(target, members), losses, upstream, self.softcap)
            replace(kernel, present=members.insert(-1), in_place="logits" if upstream else "").add_to(planner)

            if "loss" in results:
                add_scatter(planner, losses, members, self._flat(results["loss"]))
            for name, matrix in pairs:
                if name in results and rows[name].size:
                    d_rows = planner.new(rows[name].shape)
                    TiledMatmul(logits, self.inputs[matrix].insert(0), d_rows, choices=choices).add_to(
                        planner
                    )
                    add_scatter(planner, d_rows, members, self._flat(results[name]))
                if matrix in results and rows[name].size:
                    self._add_d_matrix(logits, rows[name], results[matrix], groups.bounds, first * height)

    def _add_d_matrix(self, d_logits: View, rows: View, result: View, bounds: View, skipped: int) -> None:
        """Adds a chunk's share, which starts after `skipped` rows, to the gradient of a matrix."""
        count = math.prod(rows.shape[:2])
        left, right = (reshaped(self.planner, each, (count, each.shape[2])) for each in (d_logits, rows))
        if result.shape[1] <= MOST_THIN_ROWS < result.shape[0]:
            # Tiles come in small heights only, so a rank goes down the rows.
            left, right, result = right, left, result.transpose(0, 1)
        TiledMatmul(
            left.transpose(0, 1),
            right,
            result.insert(0),
            bounds=bounds,
            skipped=skipped,
            accumulate=skipped > 0,
        ).add_to(self.planner)


class LinearCrossEntropy(Op):
    name = "linear_cross_entropy"
    schedules = (*SCHEDULES, "matrix")
    saves = {name: (f"d_{name}", *_FLOAT_INPUTS, "target") for name in _FLOAT_INPUTS}

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View,
        target: View,
        low_x: View | None = None,
        low_weight: View | None = None,
        with_gradient: bool | tuple[str, ...] = False,
        **options: Any,
    ) -> list[View]:
        """`with_gradient` adds gradients for an upstream gradient of 1, from the same logits.

        They are those of x and of the low-rank pair, or of the ones that it names.
        """
        wanted = _EARLY if with_gradient is True else with_gradient or ()
        head = _Head(planner, x, weight, target, low_x, low_weight, **options)
        return list(head.plan(("loss", *wanted)).values())

    def reference(
        self,
        x: Array,
        weight: Array,
        target: Array,
        low_x: Array | None = None,
        low_weight: Array | None = None,
        softcap: float | None = None,
        with_gradient: bool = False,
        **options: Any,
    ) -> list[Array]:
        loss = plain.CROSS_ENTROPY.reference(
            capped_logits(x, weight, low_x, low_weight, softcap)[0], target, **options
        )
        if not with_gradient:
            return [loss]
        d_x, _, *d_low_rank = head_gradients(1.0, x, weight, target, low_x, low_weight, softcap, **options)
        return [loss, d_x, *d_low_rank]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        x = inputs["x"]
        # A matrix's gradient is a sum over the rows, which cannot get a factor each afterwards.
        possible = ("x", "low_x") if options.get("reduction") == "none" else _EARLY
        early = tuple(name for name in possible if name in wanted)
        if len(early) < len(wanted) or ("x" in wanted and 4 * x.size > _KEPT_BYTES[x.dtype]):
            return self.run(inputs, **options), {}
        loss, *gradients = self.run(inputs, **options | {"with_gradient": early})
        return loss, {f"d_{name}": each for name, each in zip(early, gradients, strict=True)}

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], target: Tensor, **given: Any
    ) -> dict[str, Tensor]:
        if f"d_{min(wanted)}" in given:
            if given.get("reduction") == "none":
                if target.dtype == I32:
                    # An ignored row's factor may be infinite.
                    grad = where(target != given.get("ignore_index", -100), grad, 0.0)
                grad = grad[..., None]
            return {name: given[f"d_{name}"] * grad for name in sorted(wanted)}
        given.pop("with_gradient", None)
        inputs = {name: given.pop(name) for name in _FLOAT_INPUTS if name in given}
        found = BACKWARD.run(
            {"grad": grad, "target": target, **inputs}, wanted=tuple(sorted(wanted)), **given
        )
        return dict(zip(inputs, found, strict=True))

    def cases(self) -> Iterator[Case]:
        yield head_case((2, 50), Input((300, 64), "q4_0"), with_gradient=True)
        yield head_case((70,), Input((300, 64), "q4_0"), softcap=3.0, label_smoothing=0.1, reduction="none")
        yield head_case((8,), Input((300, 64), "q4_0"), ignored=1, with_gradient=True)
        yield head_case((2, 50), Input((300, 64), "q4_0"), rank=4, with_gradient=True)

    def grad_cases(self) -> Iterator[Case]:
        yield head_case((6,), Input((12, 8)), rank=4, softcap=1.5, reduction="none")
        yield head_case(
            (6,), Input((12, 8)), target=Input((6, 12), fill=uniform(0, 0.2)), label_smoothing=0.1
        )

    def perf_cases(self) -> Iterator[Case]:
        for ignored in (0, 0.75):
            yield head_case((256,), Input((32000, 256), "q8_0"), ignored, with_gradient=True)
        yield head_case((256,), Input((32000, 256), "q8_0"), 0, rank=16, with_gradient=True)

    def draw(self, draw: Draw) -> Case:
        case = draw_head_case(draw)
        return Case(**case.inputs, **case.options, with_gradient=draw.flag("with_gradient"))


class LinearCrossEntropyBackward(Op):
    """The gradients of x, of a float head and of a low-rank pair, from logits that are computed again."""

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
        low_x: View | None = None,
        low_weight: View | None = None,
        wanted: tuple[str, ...] = _FLOAT_INPUTS,
        **options: Any,
    ) -> tuple[View | None, ...]:
        head = _Head(planner, x, weight, target, low_x, low_weight, **options)
        return tuple(map(head.plan(wanted, grad, x.dtype).get, head.inputs))

    def reference(self, grad: Any, x: Array, weight: Array, target: Array, **rest: Any) -> list[Array]:
        return head_gradients(grad, x, weight, target, **rest)

    def cases(self) -> Iterator[Case]:
        yield head_case((70,), Input((12, 8)), rank=4, grad=Input((70,)), softcap=1.5, reduction="none")

    def draw(self, draw: Draw) -> Case:
        case = draw_head_case(draw)
        rows = case.inputs["x"].shape[:-1] if case.options["reduction"] == "none" else ()
        return Case(
            grad=draw.tensor("grad", rows) if draw.flag("grad") else 1.5, **case.inputs, **case.options
        )


FORWARD = register(LinearCrossEntropy())
BACKWARD = register(LinearCrossEntropyBackward())
