"""out_prod, linear and matmul: three ways to name the axes of one tiled matmul."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, uniform
from shadegrad.core.dtypes import F32, QUANTIZED, WEIGHTS, Array, DType, promote
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import ALL_SCHEDULES, SCHEDULES, Planner
from shadegrad.core.view import Shape, View, broadcast_shapes, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.frames.matmul import TiledMatmul
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_TILED_SIZES = ((256, 2048, 1024), (1024, 4096, 512))
"""Rows, columns and inner length of a matmul for small tiles, and of one for large tiles."""


def out_prod(a: Any, b: Any) -> Tensor:
    """b.mT @ a, for a [..., K, M] and b [..., K, N]. `a` may be quantised."""
    result: Tensor = OUT_PROD.run({"a": a, "b": b})
    return result


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.mT + bias. `weight` may be quantised."""
    result: Tensor = LINEAR.run({"x": x, "weight": weight, "bias": bias})
    return result


def matmul(a: Any, b: Any) -> Tensor:
    """a @ b, by NumPy's rules."""
    result: Tensor = MATMUL.run({"a": a, "b": b})
    return result


def _add_matmul(
    planner: Planner, left: View, right: View, dtype: DType, bias: View | None = None
) -> View | None:
    """left @ right, where a leading axis of `right` may divide that of `left`; None if they disagree."""
    ndim = max(left.ndim, right.ndim)
    left, right = left.pad(ndim), right.pad(ndim)
    batch = []
    for mine, theirs in zip(left.shape[:-2], right.shape[:-2], strict=True):
        if not (mine in (1, theirs) or (theirs and mine % theirs == 0)):
            return None
        batch.append(theirs if mine == 1 else mine)
    output = result = planner.new((*batch, left.shape[-2], right.shape[-1]), dtype)
    if result.size == 0:
        return output
    for axis in reversed(range(ndim - 2)):
        if right.shape[axis] not in (1, batch[axis]):
            groups = right.shape[axis], batch[axis] // right.shape[axis]
            left, result, right = (
                left.unflatten(axis, *groups),
                result.unflatten(axis, *groups),
                right.insert(axis + 1),
            )
    if all(length == 1 for length in right.shape[:-2]):
        # One matrix serves every batch, so the batches are more rows, and its tiles are loaded less often.
        left, result = (view.pad(2) for view in merge_axes([left, result], keep=1))
        right = right.restride(right.shape[-2:], right.strides[-2:])
    TiledMatmul(left, right, result, bias).add_to(planner)
    return output


def _summed_matmul(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """a.mT @ b, summed over the batches that share each matrix of an operand of this shape.

    It is f32, as that operand may be f32 where both of these are f16.
    """
    if math.prod(shape[:-2]) == 1 and a.shape[:-1] == b.shape[:-1]:
        # The batches are more of the summed axis, so no matrix is made for each.
        rows = math.prod(a.shape[:-1])
        a, b = a.reshape(rows, a.shape[-1]), b.reshape(rows, b.shape[-1])
    summed: Tensor = MATMUL.run({"a": a.mT, "b": b}, dtype=F32)
    for axis in range(-3, -min(len(shape), summed.ndim) - 1, -1):
        before, length, after = summed.shape[:axis], summed.shape[axis], summed.shape[axis + 1 :]
        if shape[axis] not in (1, length):
            summed = summed.reshape(*before, shape[axis], length // shape[axis], *after).sum(axis)
    return summed


def _grouped(weights: Array, activations: Array) -> Array:
    """Weights with each leading axis repeated to the length of the activations'."""
    for axis in range(-3, -min(weights.ndim, activations.ndim) - 1, -1):
        if weights.shape[axis] > 1 and activations.shape[axis] != 1:
            weights = weights.repeat(activations.shape[axis] // weights.shape[axis], axis)
    return weights


def _draw_sizes(draw: Draw) -> tuple[Shape, Shape, int, int, int]:
    """The leading axes of the activations and the weights, then rows, inner length and columns."""
    batch = draw.batch()[:2]
    weights = draw.broadcast("weights", batch)
    if batch and draw.flag("grouped"):
        batch = (*batch[:-1], batch[-1] * 2)
    if draw.flag("long"):
        inner = draw.length("inner", 5000, huge=1 << 26)
        # Whole runs of a quantised type have a kernel of their own.
        inner += -inner % draw.choice("inner_grain", (1, 32))
        return batch, weights, draw.length("rows", 9), inner, draw.length("cols", 40)
    rows, inner = draw.length("rows", 140, huge=1 << 14), draw.length("inner", 100, huge=1 << 14)
    return batch, weights, rows, inner, draw.length("cols", 270, huge=1 << 18)


class OutProd(Op):
    name = "out_prod"
    schedules = (*SCHEDULES, "matrix")
    saves = {"a": ("b",), "b": ("a",)}

    def plan(self, planner: Planner, a: View, b: View) -> View:
        checks.weights("a", a)
        checks.typed("b", b)
        checks.with_axes("a", a, 2, "[..., K, M]")
        checks.with_axes("b", b, 2, "[..., K, N]")
        result = _add_matmul(planner, b.transpose(-2, -1), a, b.dtype) if a.shape[-2] == b.shape[-2] else None
        if result is None:
            raise ArgumentError(
                f"a has shape {a.shape} and b has shape {b.shape}; they must be [..., K, M] and [..., K, N], "
                "with each leading axis of a dividing that of b"
            )
        return result

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(b.swapaxes(-2, -1) @ _grouped(a, b))

    def gradient(self, grad: Tensor, wanted: frozenset[str], a: Any, b: Any) -> dict[str, Tensor]:
        rules = {"a": lambda: _summed_matmul(b.mT, grad, a.shape), "b": lambda: linear(grad, a).mT}
        return {name: rules[name]() for name in rules if name in wanted}

    def cases(self) -> Iterator[Case]:
        for dtype in ("f32", "f16", "q8_0", "q4_0"):
            yield Case(a=Input((70, 96), dtype), b=Input((70, 132), layout="padded"))
            yield Case(a=Input((2, 1, 48, 160), dtype), b=Input((4, 3, 48, 37), layout="transposed"))
        yield Case(a=Input((70, 512), "q6_k"), b=Input((70, 7), layout="transposed"))
        yield Case(a=Input((33, 33)), b=Input((33, 33)))
        yield Case(a=Input((1, 64), "q4_0"), b=Input((1, 1)))
        yield Case(a=Input((0, 3)), b=Input((0, 2)))
        yield Case(a=Input((20000, 32), "q8_0"), b=Input((20000, 4)))
        yield Case(
            a=Input((16384, 4), fill=uniform(0.1, 0.1), note="equal"),
            b=Input((16384, 600), fill=uniform(1, 1)),
        )
        yield Case(a=Input((64, 64), "f16"), b=Input((64, 40), "f16"))

    def grad_cases(self) -> Iterator[Case]:
        for dtype in ("f32", "q4_0"):
            yield Case(a=Input((8, 32), dtype), b=Input((2, 8, 3)))

    def perf_cases(self) -> Iterator[Case]:
        for dtype in ("f32", "f16", "q8_0", "q4_0"):
            yield Case(a=Input((512, 512), dtype), b=Input((512, 512)))
        yield Case(a=Input((2048, 2048), "q4_0"), b=Input((2048, 128), layout="transposed"))

    def tuning_cases(self) -> Iterator[Case]:
        for dtype in ("f32", "q4_0"):
            for tokens, cols, inner in _TILED_SIZES:
                yield Case(a=Input((inner, cols), dtype), b=Input((inner, tokens), layout="transposed"))

    def draw(self, draw: Draw) -> Case:
        batch, weights, rows, inner, cols = _draw_sizes(draw)
        return Case(
            a=draw.tensor("a", (*weights, inner, cols), WEIGHTS), b=draw.tensor("b", (*batch, inner, rows))
        )


class Linear(Op):
    name = "linear"
    aliases = ("MUL_MAT",)
    saves = {"x": ("weight",), "weight": ("x",), "bias": ()}
    schedules = ALL_SCHEDULES

    def plan(self, planner: Planner, x: View, weight: View, bias: View | None = None) -> View:
        checks.typed("x", x)
        checks.weights("weight", weight)
        checks.with_axes("x", x, 1, "[..., K]")
        checks.with_axes("weight", weight, 2, "[..., M, K]")
        if bias:
            checks.typed("bias", bias)
            checks.shaped("bias", bias, weight.shape[-2:-1], "one per row of weight")
        fits = x.shape[-1] == weight.shape[-1]
        result = _add_matmul(planner, x.pad(2), weight.transpose(-2, -1), x.dtype, bias) if fits else None
        if result is None:
            raise ArgumentError(
                f"x has shape {x.shape} and weight has shape {weight.shape}; they must be [..., N, K] and "
                "[..., M, K], with each leading axis of weight dividing that of x"
            )
        return result.index((..., 0, slice(None))) if x.ndim == 1 else result

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return np.asarray(x @ _grouped(weight, x).swapaxes(-2, -1) + (0 if bias is None else bias))

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: Any, weight: Any, bias: Any = None
    ) -> dict[str, Tensor]:
        rows = grad[..., None, :] if x.ndim == 1 else grad
        rules = {
            "x": lambda: out_prod(weight, rows.mT),
            "weight": lambda: _summed_matmul(rows, x[None] if x.ndim == 1 else x, weight.shape),
            "bias": lambda: grad,
        }
        return {name: rules[name]() for name in rules if name in wanted}

    def cases(self) -> Iterator[Case]:
        for dtype in ("q4_0", "f16"):
            yield Case(x=Input((2, 35, 96)), weight=Input((68, 96), dtype), bias=Input((68,)))
        yield Case(x=Input((300, 2100)), weight=Input((40, 2100)), bias=Input((40,)))
        # One of each kind that the kernels tell apart. The cases of `embedding` have every type.
        for dtype in ("f16", "q8_0", "q4_0", "q5_1", "mxfp4", "q4_k", "q6_k", "iq2_xs"):
            yield Case(x=Input((1024,)), weight=Input((100, 1024), dtype))
        yield Case(x=Input((7, 768)), weight=Input((21, 768), "q6_k"))
        yield Case(x=Input((5, 101)), weight=Input((37, 101), "f16"))
        yield Case(x=Input((3, 4352)), weight=Input((21, 4352), "q4_k"))
        yield Case(x=Input((2, 200), "f16"), weight=Input((30, 200), "nbits4x32_f16_u8"))
        yield Case(x=Input((130, 576)), weight=Input((8, 576)))
        yield Case(x=Input((8, 45, 30), "bf16"), weight=Input((2, 63, 30), "bf16"))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((32,)), weight=Input((8, 32), "q8_0"))
        yield Case(x=Input((2, 3, 8)), weight=Input((4, 8)), bias=Input((4,)))
        yield Case(x=Input((4, 3, 8)), weight=Input((2, 4, 8)))

    def perf_cases(self) -> Iterator[Case]:
        for dtype in ("f16", *QUANTIZED):
            for tokens in (1, 128):
                yield Case(x=Input((tokens, 2048)), weight=Input((2048, 2048), dtype))
        yield Case(x=Input((4, 2048)), weight=Input((2048, 2048), "q4_0"))
        yield Case(x=Input((512, 2048)), weight=Input((8, 2048)))

    def tuning_cases(self) -> Iterator[Case]:
        few = [(1, 8192, 1024), *((tokens, 4096, 4096) for tokens in (1, 4, 8)), (32, 4096, 1024)]
        for dtype in ("f32", "f16", "q4_0"):
            for tokens, rows, inner in (*few, *_TILED_SIZES):
                yield Case(x=Input((tokens, inner)), weight=Input((rows, inner), dtype))
        for tokens, rows, inner in _TILED_SIZES:
            yield Case(x=Input((tokens, inner), "f16"), weight=Input((rows, inner), "f16"))

    def draw(self, draw: Draw) -> Case:
        batch, weights, rows, inner, cols = _draw_sizes(draw)
        return Case(
            x=draw.tensor("x", (*batch, rows, inner)),
            weight=draw.tensor("weight", (*weights, cols, inner), WEIGHTS),
            bias=draw.tensor("bias", (cols,)) if draw.flag("bias") else None,
        )


class Matmul(Op):
    name = "matmul"
    aliases = ("MUL_MAT",)
    saves = {"a": ("b",), "b": ("a",)}
    schedules = (*SCHEDULES, "matrix")

    def plan(self, planner: Planner, a: View, b: View, dtype: DType | None = None) -> View:
        for name, view in (("a", a), ("b", b)):
            checks.weights(name, view)
            checks.with_axes(name, view, 1, "a vector, a matrix or a batch of matrices")
        left, right = a.pad(2), b.insert(-1) if b.ndim == 1 else b
        fits = (
            left.shape[-1] == right.shape[-2]
            and broadcast_shapes(left.shape[:-2], right.shape[:-2]) is not None
        )
        result = _add_matmul(planner, left, right, dtype or promote(a.dtype, b.dtype)) if fits else None
        if result is None:
            raise ArgumentError(
                f"a has shape {a.shape} and b has shape {b.shape}; they must be [..., N, K] and [..., K, M], "
                "with leading axes that broadcast"
            )
        return result.index((..., *(0 if view.ndim == 1 else slice(None) for view in (a, b))))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def gradient(self, grad: Tensor, wanted: frozenset[str], a: Any, b: Any) -> dict[str, Tensor]:
        grad = grad[..., None] if b.ndim == 1 else grad
        grad = grad[..., None, :] if a.ndim == 1 else grad
        found = {}
        if "a" in wanted:
            right = b[:, None] if b.ndim == 1 else b
            found["a"] = _summed_matmul(grad.mT, right.mT, a.shape if a.ndim > 1 else (1, *a.shape))
        if "b" in wanted:
            summed = _summed_matmul(
                a[None] if a.ndim == 1 else a, grad, b.shape if b.ndim > 1 else (*b.shape, 1)
            )
            found["b"] = summed if b.ndim > 1 else summed[..., 0]
        return found

    def grad_cases(self) -> Iterator[Case]:
        yield Case(a=Input((2, 1, 4, 8)), b=Input((3, 8, 4)))
        yield Case(a=Input((8,)), b=Input((2, 8, 4)))
        yield Case(a=Input((2, 4, 8)), b=Input((8,)))

    def cases(self) -> Iterator[Case]:
        yield Case(a=Input((65, 128)), b=Input((128, 72)))
        yield Case(a=Input((3, 1, 19, 7), "f16"), b=Input((2, 7, 5)))
        yield Case(a=Input((9, 300)), b=Input((300,)))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(a=Input((512, 512)), b=Input((512, 512)))

    def tuning_cases(self) -> Iterator[Case]:
        for rows, cols, inner in _TILED_SIZES:
            yield Case(a=Input((rows, inner), "f16"), b=Input((inner, cols), "f16"))

    def draw(self, draw: Draw) -> Case:
        batch, _, rows, inner, cols = _draw_sizes(draw)
        a = (inner,) if draw.choice("a_vector", (0, 0, 1)) else (*draw.broadcast("a", batch), rows, inner)
        b = (inner,) if draw.choice("b_vector", (0, 0, 1)) else (*draw.broadcast("b", batch), inner, cols)
        return Case(a=draw.tensor("a", a, WEIGHTS), b=draw.tensor("b", b, WEIGHTS))


OUT_PROD = register(OutProd())
LINEAR = register(Linear())
MATMUL = register(Matmul())
