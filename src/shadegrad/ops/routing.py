"""The k largest of each row, and the routing of tokens to experts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, F32, FLOATS, I32, PLAIN, Q8_0, Array
from shadegrad.core.integers import ceil_div, ceil_pow2
from shadegrad.core.kernel import LOOKED_UP, Kernel, Operand, Reduction, Tiling, read, scatter, write
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.scores import normalise
from shadegrad.ops.softmax import softmax, softmax_backward
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_CHUNK = 1024
"""The ranks that fit in 8 KiB of shared memory."""
_SHORT_ROW = 64
MOST_KEPT = _CHUNK // 2
"""Each round has to drop at least half of a chunk."""


def top_k(x: Any, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest on the last axis, descending, and their i32 indices. Ties go to the lower index."""
    result: tuple[Tensor, Tensor] = TOP_K.run({"x": x}, k=k)
    return result


def route_experts(logits: Any, k: int, *, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's `k` best experts.

    With `normalize` the weights are the softmax of the chosen logits, else their share of the softmax of all.
    """
    result: tuple[Tensor, Tensor] = ROUTE.run({"logits": logits}, k=k, normalize=normalize)
    return result


def _round(
    limits: Limits, operands: dict[str, Operand], shape: Shape, k: int, over: str, floats: bool
) -> Kernel:
    """One round of the tournament, among `shape[-1]` entrants a row."""
    workgroup = 32 if limits.software else 128
    span, team = (_SHORT_ROW, 8) if shape[-1] <= _SHORT_ROW else (_CHUNK, workgroup)
    width, run = max(4, min(span, ceil_pow2(shape[-1]))), ceil_pow2(k)
    stages = run.bit_length() * (2 * width.bit_length() - run.bit_length() - 1) // 2
    shared = {"ranks": ("vec2<i32>", workgroup // team * span)}
    chunked = {"chunks": 1} if "winners" in operands else {}
    if over != "none":
        shared["exchange"] = ("f32", workgroup)
    return Kernel(
        "top_k.wgsl.j2",
        Tiling(workgroup, {"rows": workgroup // team, **chunked}, shared),
        operands,
        Reduction("cols", lambda _: (stages + 6) * (ceil_div(width, 2 * team) + 3) + 16, reach=span),
        constants={"TEAM": team, "SPAN": span, "softmax": over, "floats": floats},
        params={"width": width, "run": run},
        positions=tuple(chunked),
        flops=4 * stages * math.prod(shape),
    )


def _plan(planner: Planner, name: str, x: View, k: int, over: str) -> tuple[View, View]:
    """`over` says over what the values are a softmax: "none", the "chosen" or "all"."""
    checks.with_axes(name, x, 1, "[..., N]")
    k = checks.whole("k", k, 0, min(x.shape[-1], MOST_KEPT))
    shape, floats = (*x.shape[:-1], k), x.dtype not in (I32, BOOL)
    results = planner.new(shape, F32 if x.dtype.quantized else x.dtype), planner.new(shape, I32)
    if results[0].size == 0:
        return results
    x, values, ids = (view.pad(2) for view in merge_axes([x, *results], keep=1))
    source, shape = {"x": read(x, "... rows cols", vector=True)}, x.shape
    while shape[-1] > _CHUNK:
        chunks = ceil_div(shape[-1], _CHUNK)
        winners = planner.new((*shape[:-1], chunks, k, 4), I32)
        output = {"winners": write(winners, "... rows chunks places fields", vector=True)}
        planner.add(
            _round(planner.limits, source | output, shape, k, over if over == "all" else "none", floats)
        )
        shape = (*shape[:-1], chunks * k)
        source = {
            "entrants": read(reshaped(planner, winners, (*shape, 4)), "... rows cols fields", vector=True)
        }
    output = {"values": write(values, "... rows places"), "ids": write(ids, "... rows places")}
    planner.add(_round(planner.limits, source | output, shape, k, over, floats))
    return results


def _best(x: Array, k: int) -> Array:
    # Sorting the mirror image keeps NaN on top and the lower index first.
    ids: Array = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return ids


def _draw_shape(draw: Draw) -> tuple[Shape, int]:
    """A shape, and a k for it."""
    if draw.flag("long"):
        shape = draw.length("rows", 3, huge=1 << 8), draw.length("cols", 9000, huge=1 << 22)
        return shape, min(shape[-1], draw.length("k", MOST_KEPT))
    batch = (*draw.batch(), draw.length("rows", 40, huge=1 << 20), draw.length("cols", 140, huge=1 << 10))
    return batch, min(batch[-1], draw.length("k", 20))


def _spread(grad: Tensor, ids: Tensor, length: int) -> Tensor:
    result: Tensor = BACKWARD.run({"grad": grad, "ids": ids}, length=length)
    return result


class _Ranking(Op):
    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        results = self.run(inputs, **options)
        return results, {"ids": results[1]}


class TopK(_Ranking):
    name = "top_k"
    saves = {"x": ("ids",)}

    def plan(self, planner: Planner, x: View, k: int) -> tuple[View, View]:
        return _plan(planner, "x", x, k, "none")

    def reference(self, x: Array, k: int) -> tuple[Array, Array]:
        ids = _best(x, k)
        return np.take_along_axis(x, ids, -1), ids

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, ids: Tensor, k: int
    ) -> dict[str, Tensor]:
        return {"x": _spread(grad, ids, x.shape[-1])}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 11, 32), fill=integers(-9, 3), note="ties"), k=5)
        yield Case(x=Input((2, 5000)), k=300)
        yield Case(x=Input((5, 7), "i32", normal(1e8), "transposed"), k=7)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 8)), k=3)

    def perf_cases(self) -> Iterator[Case]:
        for k in (40, 256):
            yield Case(x=Input((1, 262144)), k=k)

    def draw(self, draw: Draw) -> Case:
        shape, k = _draw_shape(draw)
        return Case(x=draw.tensor("x", shape, (*PLAIN, Q8_0), normal(9)), k=k)


class RouteExperts(_Ranking):
    name = "route_experts"
    saves = {"logits": ("logits", "result", "ids")}

    def plan(self, planner: Planner, logits: View, k: int, normalize: bool = True) -> tuple[View, View]:
        checks.typed("logits", logits)
        return _plan(planner, "logits", logits, k, "chosen" if checks.flag("normalize", normalize) else "all")

    def reference(self, logits: Array, k: int, normalize: bool = True) -> tuple[Array, Array]:
        ids = _best(logits, k)
        if normalize:
            return normalise(np.take_along_axis(logits, ids, -1), None, -1)[0], ids
        return np.take_along_axis(normalise(logits, None, -1)[0], ids, -1), ids

    def gradient(
        self,
        grad: Tensor,
        wanted: frozenset[str],
        logits: Tensor,
        result: Tensor,
        ids: Tensor,
        k: int,
        normalize: bool = True,
    ) -> dict[str, Tensor]:
        if normalize:
            return {"logits": _spread(softmax_backward(grad, result), ids, logits.shape[-1])}
        return {"logits": softmax_backward(_spread(grad, ids, logits.shape[-1]), softmax(logits))}

    def cases(self) -> Iterator[Case]:
        yield Case(logits=Input((2, 19, 32), fill=normal(3)), k=4)
        yield Case(logits=Input((9, 60), fill=normal(3)), k=6, normalize=False)
        yield Case(logits=Input((5, 384), "f16", normal(3)), k=10)

    def grad_cases(self) -> Iterator[Case]:
        for normalize in (True, False):
            yield Case(logits=Input((3, 8)), k=4, normalize=normalize)

    def perf_cases(self) -> Iterator[Case]:
        for shape in ((1, 32), (512, 128)):
            yield Case(logits=Input(shape), k=4)

    def draw(self, draw: Draw) -> Case:
        shape, k = _draw_shape(draw)
        logits = draw.tensor("logits", shape, FLOATS, normal(3))
        return Case(logits=logits, k=k, normalize=not draw.flag("share_of_all"))


class TopKBackward(Op):
    """Rows of zeros, with `grad` at `ids`, which are top_k's and so distinct and in range."""

    name = "top_k_backward"
    backward_of = ("top_k",)

    def plan(self, planner: Planner, grad: View, ids: View, length: int) -> View:
        result = planner.new((*grad.shape[:-1], length), grad.dtype)
        add_fill(planner, result, 0)
        if grad.size:
            grad, ids, dx = (view.pad(2) for view in merge_axes([grad, ids, result], keep=1))
            operands = {"grad": read(grad, "... rows places"), "ids": read(ids, "... rows places")}
            operands["dx"] = scatter(dx, "... rows cols")
            tiling = Tiling(64, {"cols": LOOKED_UP, "rows": 8, "places": 8})
            planner.add(
                Kernel("top_k_backward.wgsl.j2", tiling, operands, positions=("cols",), may_idle=True)
            )
        return result

    def reference(self, grad: Array, ids: Array, length: int) -> Array:
        dx = np.zeros((*grad.shape[:-1], length))
        np.put_along_axis(dx, ids, grad, -1)
        return dx

    def _case(self, grad: Input, length: int) -> Case:
        def distinct(rng: np.random.Generator, shape: Shape) -> Array:
            return _best(rng.random((*shape[:-1], length)), shape[-1])

        return Case(grad=grad, ids=Input(grad.shape, "i32", distinct), length=length)

    def cases(self) -> Iterator[Case]:
        yield self._case(Input((2, 9, 11)), 40)

    def draw(self, draw: Draw) -> Case:
        shape, k = _draw_shape(draw)
        return self._case(draw.tensor("grad", (*shape[:-1], k)), shape[-1])


TOP_K = register(TopK())
ROUTE = register(RouteExperts())
BACKWARD = register(TopKBackward())
