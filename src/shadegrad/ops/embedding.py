"""Rows of a table by their ids, and the table's gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers
from shadegrad.core.dtypes import I32, QUANTIZED, WEIGHTS, Array
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.frames.grouping import add_group_sums, sort_by_key
from shadegrad.ops.frames.lookup import add_gather, bad_id, check_range
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def embedding(ids: Any, weight: Any) -> Tensor:
    """weight[ids] in f32, for ids of any shape and a float or quantised weight [entries, width]."""
    result: Tensor = EMBEDDING.run({"ids": ids, "weight": weight})
    return result


def embedding_backward(grad: Any, ids: Any, entries: int) -> Tensor:
    """The gradient of a weight [entries, width], in f32: for each id, the sum of its rows of `grad`."""
    result: Tensor = BACKWARD.run({"grad": grad, "ids": ids}, entries=entries)
    return result


def ids_input(shape: Shape, entries: int) -> Input:
    return Input(shape, "i32", integers(0, entries - 1))


def draw_ids(draw: Draw) -> tuple[Input, int, int]:
    """Ids, and the entries and width of their table."""
    shape = (*draw.batch(), draw.length("ids", 200, huge=1 << 16))[: draw.choice("ids_axes", (4, 4, 4, 0))]
    entries = draw.length("entries", 150, huge=1 << 18, least=1)
    ids = draw.tensor("ids", shape, [I32], integers(0, draw.choice("last_id", (entries - 1, 0))))
    return ids, entries, draw.length("width", 600, huge=1 << 13)


class Embedding(Op):
    name = "embedding"
    aliases = ("GET_ROWS",)
    saves = {"weight": ("ids",)}

    def plan(self, planner: Planner, ids: View, weight: View) -> View:
        checks.typed("ids", ids, [I32])
        checks.weights("weight", weight)
        checks.with_axes("weight", weight, 2, "[entries, width]", 2)
        result = planner.new((*ids.shape, weight.shape[1]))
        add_gather(
            planner, weight, ids, result, problem=bad_id(self.name, "the rows of weight", weight.shape[0])
        )
        return result

    def reference(self, ids: Array, weight: Array) -> Array:
        return np.asarray(weight[ids])

    def gradient(self, grad: Tensor, wanted: frozenset[str], ids: Tensor, weight: View) -> dict[str, Tensor]:
        return {"weight": embedding_backward(grad, ids, weight.shape[0])}

    def cases(self) -> Iterator[Case]:
        yield Case(ids=ids_input((3, 23), 50), weight=Input((50, 256)))
        yield Case(ids=ids_input((), 9), weight=Input((9, 515), "f16", layout="transposed"))
        for dtype in QUANTIZED:
            yield Case(ids=ids_input((19,), 12), weight=Input((12, 256), dtype))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(ids=ids_input((2, 5), 6), weight=Input((7, 8)))

    def perf_cases(self) -> Iterator[Case]:
        for dtype in ("f16", "q8_0"):
            yield Case(ids=ids_input((512,), 8192), weight=Input((8192, 2048), dtype))

    def draw(self, draw: Draw) -> Case:
        ids, entries, width = draw_ids(draw)
        return Case(ids=ids, weight=draw.tensor("weight", (entries, width), WEIGHTS))


class EmbeddingBackward(Op):
    name = "embedding_backward"
    backward_of = ("embedding",)
    aliases = ("GET_ROWS_BACK",)

    def plan(self, planner: Planner, grad: View, ids: View, entries: Any) -> View:
        checks.typed("grad", grad)
        checks.typed("ids", ids, [I32])
        checks.with_axes("grad", grad, 1, "[..., width]")
        checks.shaped("ids", ids, grad.shape[:-1], "one for each row of grad")
        count, width = checks.whole("entries", entries, 0), grad.shape[-1]
        check_range(planner, ids, count - 1, bad_id(self.name, "the rows of the result", count))
        groups = sort_by_key(planner, reshaped(planner, ids, (ids.size,)), count)
        result = planner.new((count, width))
        add_group_sums(planner, reshaped(planner, grad, (ids.size, width)), groups, result)
        return result

    def reference(self, grad: Array, ids: Array, entries: int) -> Array:
        sums = np.zeros((entries, grad.shape[-1]))
        np.add.at(sums, ids, grad)
        return sums

    def cases(self) -> Iterator[Case]:
        yield Case(grad=Input((3, 23, 256)), ids=ids_input((3, 23), 50), entries=60)
        yield Case(grad=Input((9000, 8)), ids=ids_input((9000,), 2), entries=3)
        yield Case(grad=Input((7, 515), "bf16", layout="offset"), ids=ids_input((7,), 4), entries=4)

    def perf_cases(self) -> Iterator[Case]:
        for entries in (32, 8192):
            yield Case(grad=Input((2048, 1024)), ids=ids_input((2048,), entries), entries=entries)

    def draw(self, draw: Draw) -> Case:
        ids, entries, width = draw_ids(draw)
        return Case(grad=draw.tensor("grad", (*ids.shape, width)), ids=ids, entries=entries)


EMBEDDING = register(Embedding())
BACKWARD = register(EmbeddingBackward())
