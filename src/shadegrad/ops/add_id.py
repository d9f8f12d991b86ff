"""Adds to each row the bias of the expert that made it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.embedding import draw_ids, embedding_backward, ids_input
from shadegrad.ops.frames.lookup import add_gather, bad_id
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def add_id(x: Any, bias: Any, ids: Any) -> Tensor:
    """x + bias[ids], for x [..., width], bias [experts, width] and ids [...]."""
    result: Tensor = ADD_ID.run({"x": x, "bias": bias, "ids": ids})
    return result


class AddId(Op):
    name = "add_id"
    saves = {"x": (), "bias": ("ids",)}

    def plan(self, planner: Planner, x: View, bias: View, ids: View) -> View:
        checks.typed("x", x)
        checks.typed("bias", bias)
        checks.typed("ids", ids, [I32])
        checks.with_axes("x", x, 1, "[..., width]")
        checks.with_axes("bias", bias, 2, "[experts, width]", 2)
        checks.shaped("bias", bias, (bias.shape[0], x.shape[-1]), "with the width of x")
        checks.shaped("ids", ids, x.shape[:-1], "one for each row of x")
        result = planner.new(x.shape, x.dtype)
        add_gather(
            planner, bias, ids, result, addend=x, problem=bad_id(self.name, "the rows of bias", bias.shape[0])
        )
        return result

    def reference(self, x: Array, bias: Array, ids: Array) -> Array:
        return np.asarray(x + bias[ids])

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, bias: View, ids: Tensor | View
    ) -> dict[str, Tensor]:
        if "bias" not in wanted:
            return {"x": grad}
        return {"x": grad, "bias": embedding_backward(grad, ids, bias.shape[0])}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((9, 4, 256)), bias=Input((8, 256)), ids=ids_input((9, 4), 8))
        # A router's choices are often a slice of a longer ranking.
        chosen = ids_input((5, 2), 3)._replace(layout="offset")
        yield Case(x=Input((5, 2, 515), "f16"), bias=Input((3, 515), "bf16"), ids=chosen)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 2, 8)), bias=Input((5, 8)), ids=ids_input((3, 2), 4))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4, 2880)), bias=Input((32, 2880)), ids=ids_input((512, 4), 32))

    def draw(self, draw: Draw) -> Case:
        ids, experts, width = draw_ids(draw)
        return Case(
            x=draw.tensor("x", (*ids.shape, width)), bias=draw.tensor("bias", (experts, width)), ids=ids
        )


ADD_ID = register(AddId())
