"""Plans the fused loss and its gradients, a chunk of rows at a time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shadegrad.core.dtypes import BOOL, F32, I32
from shadegrad.core.errors import ArgumentError, LimitError
from shadegrad.core.integers import ceil_div, ceil_pow2, floor_pow2
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.compare import COMPARE
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.grouping import sort_by_key, tile_groups
from shadegrad.ops.frames.lookup import add_gather, add_scatter
from shadegrad.ops.frames.matmul import TiledMatmul
from shadegrad.ops.frames.matmul_schedules import MOST_THIN_ROWS, full_tile_rows
from shadegrad.ops.loss import Loss

_CHUNK_BYTES = 80 << 20
"""Scratch for one chunk of rows."""
_MATRIX_CHUNK_ROWS, _MATRIX_CHUNK_BYTES = 512, 400 << 20
"""Each chunk reads the head again, and tensor cores would wait for that with fewer rows."""
_MOST_CHUNKS = 4096
_PAIRS = (("x", "weight"), ("low_x", "low_weight"))
"""Each adds linear(rows, matrix) to the logits."""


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


class ChunkedHead:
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
                term = TiledMatmul(rows[name], across, logits, choices=choices, accumulate=name != "x")
                term.add_to(planner)

            if upstream and per_row:
                upstream = upstream._replace(per_row=self._in_tiles(per_row, members))
            losses = planner.new((*members.shape, 1))
            kernel = loss.kernel(logits, self._in_tiles(target, members), losses, upstream, self.softcap)
            replace(kernel, present=members.insert(-1), in_place="logits" if upstream else "").add_to(planner)

            if "loss" in results:
                add_scatter(planner, losses, members, self._flat(results["loss"]))
            for name, matrix in pairs:
                if name in results and rows[name].size:
                    d_rows, along = planner.new(rows[name].shape), self.inputs[matrix].insert(0)
                    TiledMatmul(logits, along, d_rows, choices=choices).add_to(planner)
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
