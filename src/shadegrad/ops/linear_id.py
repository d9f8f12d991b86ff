"""A linear layer in which each token picks its experts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers
from shadegrad.core.dtypes import I32, WEIGHTS, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_pow2
from shadegrad.core.planner import ALL_SCHEDULES, SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.embedding import ids_input
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.grouping import sort_by_key, tile_groups
from shadegrad.ops.frames.lookup import add_gather, add_scatter, bad_id, check_range
from shadegrad.ops.frames.matmul import TiledMatmul
from shadegrad.ops.frames.matmul_schedules import full_tile_rows
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_FEW_PAIRS = 8


def linear_id(x: Any, weight: Any, ids: Any) -> Tensor:
    """result[t, u] = weight[ids[t, u]] @ x[t, u], for x [T, U, K] or [T, 1, K] and weight [E, M, K]."""
    result: Tensor = LINEAR_ID.run({"x": x, "weight": weight, "ids": ids})
    return result


def _check(planner: Planner, x: View, ids: View, experts: int) -> None:
    checks.typed("x", x)
    checks.typed("ids", ids, [I32])
    checks.with_axes("ids", ids, 2, "[tokens, slots]", 2)
    if x.ndim != 3 or x.shape[:2] not in (ids.shape, (ids.shape[0], 1)):
        raise ArgumentError(
            f"x has shape {x.shape} and ids has shape {ids.shape}; "
            "x must be [tokens, slots, K] or [tokens, 1, K]"
        )
    check_range(planner, ids, experts - 1, bad_id("linear_id", "the experts of weight", experts))


def _per_pair(planner: Planner, x: View, ids: View) -> View:
    """A row for each token and slot."""
    return reshaped(planner, x.broadcast((*ids.shape, x.shape[2])), (ids.size, x.shape[2]))


def _add_grouped(planner: Planner, x: View, matrices: View, ids: View, result: View) -> None:
    """Gathers each expert's tokens into whole tiles, so that a tile reads its matrix once."""
    (experts, inner, cols), pairs = matrices.shape, ids.size
    height = min(max(8, ceil_pow2(pairs // experts)), full_tile_rows(planner.limits))
    groups = sort_by_key(planner, reshaped(planner, ids, (pairs,)), experts)
    tiles = tile_groups(planner, groups, height, share=ids.shape[1] // x.shape[1])
    gathered = planner.new((*tiles.sources.shape, inner), x.dtype)
    add_gather(planner, reshaped(planner, x, (x.shape[0] * x.shape[1], inner)), tiles.sources, gathered)
    results = planner.new((*tiles.sources.shape, cols))
    TiledMatmul(gathered, matrices, results, choices=tiles.choices).add_to(planner)
    add_scatter(planner, results, tiles.members, result)


def _draw(draw: Draw) -> tuple[Input, Input, int, int]:
    """x, ids, the number of experts, and the rows of each."""
    tokens, slots = draw.length("tokens", 70, huge=1 << 13), draw.length("slots", 4)
    experts = draw.length("experts", 9, huge=128, least=1)
    inner = draw.length("inner", 130, huge=1 << 12)
    inner += -inner % draw.choice("inner_grain", (1, 32))
    x = draw.tensor("x", (tokens, 1 if draw.flag("shared") else slots, inner))
    ids = draw.tensor("ids", (tokens, slots), [I32], integers(0, draw.choice("used", (experts - 1, 0))))
    return x, ids, experts, draw.length("cols", 140, huge=1 << 12)


class LinearId(Op):
    name = "linear_id"
    aliases = ("MUL_MAT_ID",)
    schedules = ALL_SCHEDULES
    saves = {"x": ("weight", "ids"), "weight": ("x", "ids")}

    def plan(self, planner: Planner, x: View, weight: View, ids: View) -> View:
        checks.weights("weight", weight)
        checks.with_axes("weight", weight, 3, "[experts, M, K]", 3)
        experts, cols, _ = weight.shape
        _check(planner, x, ids, experts)
        checks.shaped("weight", weight, (experts, cols, x.shape[2]), "with the last axis of x")
        result = planner.new((*ids.shape, cols), x.dtype)
        if not (result.size and weight.size):
            add_fill(planner, result, 0)
            return result
        rows, matrices = reshaped(planner, result, (ids.size, cols)), weight.transpose(1, 2)
        if ids.size > max(_FEW_PAIRS, experts):
            _add_grouped(planner, x, matrices, ids, rows)
        else:
            # Few pairs share an expert, so sorting them would save little.
            choices = reshaped(planner, ids, (ids.size,))
            TiledMatmul(
                _per_pair(planner, x, ids).insert(1), matrices, rows.insert(1), choices=choices
            ).add_to(planner)
        return result

    def reference(self, x: Array, weight: Array, ids: Array) -> Array:
        x, result = np.broadcast_to(x, (*ids.shape, x.shape[2])), np.zeros((*ids.shape, weight.shape[1]))
        for expert, matrix in enumerate(weight):
            result[ids == expert] = x[ids == expert] @ matrix.T
        return result

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: Any, weight: Any, ids: Tensor
    ) -> dict[str, Tensor]:
        rules: dict[str, Callable[[], Tensor]] = {
            "x": lambda: linear_id(grad, weight.mT, ids),
            "weight": lambda: BACKWARD.run({"grad": grad, "x": x, "ids": ids}, experts=weight.shape[0]),
        }
        return {name: rules[name]() for name in wanted}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((40, 1, 96)), weight=Input((5, 68, 96), "mxfp4"), ids=ids_input((40, 3), 5))
        yield Case(x=Input((1, 4, 96)), weight=Input((32, 68, 96), "mxfp4"), ids=ids_input((1, 4), 32))
        yield Case(x=Input((9, 2, 30), "f16"), weight=Input((4, 21, 30), "f16"), ids=ids_input((9, 2), 1))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((6, 1, 8)), weight=Input((3, 4, 8)), ids=ids_input((6, 2), 3))
        yield Case(x=Input((2, 2, 32)), weight=Input((3, 4, 32), "q4_0"), ids=ids_input((2, 2), 3))

    def perf_cases(self) -> Iterator[Case]:
        for tokens in (1, 256):
            yield Case(
                x=Input((tokens, 1, 1024)),
                weight=Input((16, 1024, 1024), "mxfp4"),
                ids=ids_input((tokens, 4), 16),
            )

    def draw(self, draw: Draw) -> Case:
        x, ids, experts, cols = _draw(draw)
        return Case(x=x, weight=draw.tensor("weight", (experts, cols, x.shape[2]), WEIGHTS), ids=ids)


class LinearIdBackward(Op):
    """The gradient of the weight. That of x is `linear_id` with the weight transposed."""

    name = "linear_id_backward"
    backward_of = ("linear_id",)
    schedules = (*SCHEDULES, "matrix")

    def plan(self, planner: Planner, grad: View, x: View, ids: View, experts: int) -> View:
        _check(planner, x, ids, experts)
        result = planner.new((experts, grad.shape[2], x.shape[2]))
        if not (result.size and ids.size):
            add_fill(planner, result, 0)
            return result
        groups = sort_by_key(planner, reshaped(planner, ids, (ids.size,)), experts)
        left, right = (planner.new((ids.size, view.shape[2]), view.dtype) for view in (grad, x))
        for view, in_order in ((grad, left), (x, right)):
            add_gather(planner, _per_pair(planner, view, ids), groups.order, in_order)
        TiledMatmul(left.transpose(0, 1), right, result, bounds=groups.bounds).add_to(planner)
        return result

    def reference(self, grad: Array, x: Array, ids: Array, experts: int) -> Array:
        x = np.broadcast_to(x, (*ids.shape, x.shape[2]))
        return np.stack([grad[ids == expert].T @ x[ids == expert] for expert in range(experts)])

    def cases(self) -> Iterator[Case]:
        yield Case(grad=Input((41, 3, 68)), x=Input((41, 1, 96)), ids=ids_input((41, 3), 5), experts=6)

    def draw(self, draw: Draw) -> Case:
        x, ids, experts, cols = _draw(draw)
        return Case(grad=draw.tensor("grad", (*ids.shape, cols)), x=x, ids=ids, experts=experts)


LINEAR_ID = register(LinearId())
BACKWARD = register(LinearIdBackward())
