"""The lower and upper triangles of matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.arguments import integer
from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import PLAIN, Q8_0, Array
from shadegrad.core.kernel import Kernel, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import row_tiling, vectors_per_lane
from shadegrad.ops.promotion import common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def tril(x: Any, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes. 0 is the main diagonal, and 1 the one above."""
    result: Tensor = TRIL.run({"x": x}, k=k)
    return result


def triu(x: Any, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    result: Tensor = TRIU.run({"x": x}, k=k)
    return result


class Triangle(Op):
    aliases = ("TRI",)
    saves = {"x": ()}

    def __init__(self, name: str) -> None:
        self.name = name

    def plan(self, planner: Planner, x: View, k: int = 0) -> View:
        checks.with_axes("x", x, 1, "[..., rows, cols], or one row for a square")
        x = x.broadcast(x.shape * 2) if x.ndim == 1 else x
        result, (rows, cols) = planner.new(x.shape, common_type(x)), x.shape[-2:]
        tiling, across = row_tiling(cols, vectors_per_lane(planner.limits))
        operands = {
            "x": read(x, "... rows cols", vector=True),
            "result": write(result, "... rows cols", vector=True),
        }
        diagonal = max(-rows, -checks.I32_MAX, min(integer(k, "k"), cols, checks.I32_MAX))
        params = {"diagonal": diagonal, "side": 1 if self.name == "tril" else -1}
        planner.add(
            Kernel("triangle.wgsl.j2", tiling, operands, None, {"ACROSS": across}, params, ("rows", "cols"))
        )
        return result

    def reference(self, x: Array, k: int = 0) -> Array:
        return np.asarray(getattr(np, self.name)(x, k))

    def gradient(self, grad: Tensor, wanted: frozenset[str], x: View, k: int = 0) -> dict[str, Tensor]:
        return {"x": self.run({"x": grad}, k=k)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((2, 19, 24)), k=-2)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 4)), k=1)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((8, 512, 512)))

    def draw(self, draw: Draw) -> Case:
        x = draw.tensor("x", draw.shape(), (*PLAIN, Q8_0), normal(9))
        return Case(x=x, k=draw.choice("k", (0, 1, -1, 30, -7, 1000)))


TRIL = register(Triangle("tril"))
TRIU = register(Triangle("triu"))
