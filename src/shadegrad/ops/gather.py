"""One element along an axis for each element of an index, and the gradient of that."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index
from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import I32, PLAIN, Q8_0, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.kernel import Kernel, Reduction, read, update
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View, broadcast_shapes, merge_axes
from shadegrad.ops import checks
from shadegrad.ops.arange import ARANGE
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.elementwise import row_tiling
from shadegrad.ops.frames.picks import add_picks, add_sums_by_key, bad_index, check_entries, flat_keys
from shadegrad.ops.promotion import common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, as_tensor

_FEW_PICKS = 64
"""Up to this many indices on the axis, comparing each with every element's place is cheaper than a sort."""


def gather(x: Any, *arguments: Any, axis: int | None = None, index: Any = None) -> Tensor:
    """PyTorch's `gather`: on axis 1, `result[i, j] = x[i, index[i, j]]`. The result has the shape of `index`.

    Call it as `gather(x, axis, index)` or `gather(x, index, axis)`, or name either.
    """
    given = [each for each in (*arguments, axis, index) if each is not None]
    given.sort(key=lambda each: not isinstance(each, int | np.integer))
    if len(given) != 2:
        raise ArgumentTypeError("gather: give x, an axis and an index, as in gather(x, 1, index)")
    source, ids, axis = _operands("gather", x, given[1], given[0])
    shape = (*ids.shape[:axis], source.shape[axis], *ids.shape[axis + 1 :])
    if any(have not in (1, need) and have < need for have, need in zip(source.shape, shape, strict=True)):
        raise ArgumentError(
            f"gather: index has shape {ids.shape} and x {source.shape}; only axis {axis} may be longer"
        )
    result: Tensor = GATHER.run(
        {"x": source[tuple(map(slice, shape))].broadcast_to(shape), "ids": ids}, axis=axis
    )
    return result


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """NumPy's form of `gather`, in which the other axes broadcast. None flattens `x`."""
    if axis is None:
        x, axis = as_tensor(x, "take_along_axis: x", indices).flatten(), 0
    source, ids, axis = _operands("take_along_axis", x, indices, axis)
    others = broadcast_shapes(*(_with_length(each.shape, axis, 1) for each in (source, ids)))
    if others is None:
        raise ArgumentError(
            f"take_along_axis: indices has shape {ids.shape} and x {source.shape}; they must broadcast "
            f"together on all but axis {axis}"
        )
    source, ids = (each.broadcast_to(_with_length(others, axis, each.shape[axis])) for each in (source, ids))
    result: Tensor = GATHER.run({"x": source, "ids": ids}, axis=axis)
    return result


def _operands(op: str, x: Any, index: Any, axis: Any) -> tuple[Tensor, Tensor, int]:
    source = as_tensor(x, f"{op}: x", index)
    ids = as_tensor(index, f"{op}: the index", source)
    if ids.ndim != source.ndim:
        raise ArgumentError(
            f"{op}: the index has shape {ids.shape}; it must have {source.ndim} axes, as x has"
        )
    return source, ids, axis_index(axis, source.ndim, f"{op}: axis")


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _draw_ids(draw: Draw) -> tuple[Input, int, int]:
    """Indices, their axis, and its length in x."""
    shape = (*draw.batch()[:1], draw.length("rows", 40, huge=1 << 12), draw.length("cols", 200, huge=1 << 12))
    entries = draw.length("entries", 100, huge=1 << 12, least=1)
    ids = draw.tensor("ids", shape, [I32], integers(-entries, entries - 1))
    return ids, draw.choice("axis", range(len(shape))[::-1]), entries


class Gather(Op):
    name = "gather"
    aliases = ("take_along_axis",)
    saves = {"x": ("ids",)}
    function = staticmethod(gather)
    """For `Tensor.gather`, which cannot import it."""

    def plan(self, planner: Planner, x: View, ids: View, axis: int) -> View:
        checks.typed("the index", ids, [I32])
        axis = axis_index(axis, ids.ndim, "axis")
        checks.shaped("ids", ids, _with_length(x.shape, axis, ids.shape[axis]), "as x on the other axes")
        check_entries(x.shape[axis], ids.size)
        result = planner.new(ids.shape, common_type(x))
        add_picks(
            planner, x.insert(0).transpose(0, axis + 1), ids, result, bad_index(self.name, x.shape[axis])
        )
        return result

    def reference(self, x: Array, ids: Array, axis: int) -> Array:
        return np.take_along_axis(x, ids, axis)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, ids: Tensor, axis: int
    ) -> dict[str, Tensor]:
        return {"x": BACKWARD.run({"grad": grad, "ids": ids}, axis=axis, entries=x.shape[axis])}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((33, 50)), ids=Input((33, 7), "i32", integers(-50, 49)), axis=1)
        yield Case(x=Input((5, 9), "i32", normal(1e8)), ids=Input((8, 9), "i32", integers(-5, 4)), axis=0)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 4)), ids=Input((3, 7), "i32", integers(-4, 3)), axis=1)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4096)), ids=Input((512, 4096), "i32", integers(0, 4095)), axis=1)

    def draw(self, draw: Draw) -> Case:
        ids, axis, entries = _draw_ids(draw)
        x = draw.tensor("x", _with_length(ids.shape, axis, entries), (*PLAIN, Q8_0), normal(9))
        return Case(x=x, ids=ids, axis=axis)


class GatherBackward(Op):
    name = "gather_backward"
    backward_of = ("gather",)

    def plan(self, planner: Planner, grad: View, ids: View, axis: int, entries: int) -> View:
        checks.typed("grad", grad)
        checks.typed("ids", ids, [I32])
        checks.shaped("ids", ids, grad.shape, "that of grad")
        axis = axis_index(axis, ids.ndim, "axis")
        check_entries(checks.whole("entries", entries, 0), ids.size)
        result = planner.new(_with_length(ids.shape, axis, entries))
        if not ids.size:
            add_fill(planner, result, 0)
        elif ids.shape[axis] <= _FEW_PICKS:
            planner.add(_compare_each(grad, ids, axis, result))
        else:
            _sort_and_sum(planner, grad, ids, axis, result)
        return result

    def reference(self, grad: Array, ids: Array, axis: int, entries: int) -> Array:
        sums = np.zeros(_with_length(ids.shape, axis % ids.ndim, entries))
        places: list[Any] = [*np.indices(ids.shape)]
        places[axis] = ids
        np.add.at(sums, tuple(places), grad)
        return sums

    def cases(self) -> Iterator[Case]:
        for shape, axis in (((8, 12), 0), ((3, 100), 1)):
            yield Case(grad=Input(shape), ids=Input(shape, "i32", integers(-5, 4)), axis=axis, entries=5)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(grad=Input((512, 1)), ids=Input((512, 1), "i32", integers(0, 4095)), axis=1, entries=4096)

    def draw(self, draw: Draw) -> Case:
        ids, axis, entries = _draw_ids(draw)
        return Case(grad=draw.tensor("grad", ids.shape), ids=ids, axis=axis, entries=entries)


def _compare_each(grad: View, ids: View, axis: int, result: View) -> Kernel:
    """Each element of the result adds up the gradients whose index names it."""
    along = "cols" if axis == result.ndim - 1 else "rows"
    order = [each for each in range(result.ndim) if each != axis]
    views = merge_axes([view.permute([*order, axis]) for view in (grad, ids, result)], keep=1)
    grad, ids, result = (view.pad(2) if along == "cols" else view.pad(2).transpose(-2, -1) for view in views)
    axes = "... rows picks" if along == "cols" else "... picks cols"
    tiling, across = row_tiling(result.shape[-1], 1)
    operands = {
        "grad": read(grad, axes, vector=along == "rows"),
        "ids": read(ids, axes, vector=along == "rows"),
        "result": update(result, "... rows cols", vector=True),
    }
    return Kernel(
        "picks/spread.wgsl.j2",
        tiling,
        operands,
        Reduction("picks", lambda picks: picks + 4),
        constants={"ACROSS": across, "along": along},
        params={"extent": views[2].shape[-1]},
        positions=(along,),
        flops=2 * result.size * views[1].shape[-1],
    )


def _sort_and_sum(planner: Planner, grad: View, ids: View, axis: int, result: View) -> None:
    """The key of each gradient is its element's place in the flattened result."""
    before, after = math.prod(ids.shape[:axis]), math.prod(ids.shape[axis + 1 :])
    shape = (before, ids.shape[axis], after)
    outer, inner = (ARANGE.plan(planner, planner.new((n,), I32), 0, 1) for n in (before, after))
    indices = [outer.insert(1).insert(1), reshaped(planner, ids, shape), inner]
    keys = flat_keys(planner, "gather", indices, (before, result.shape[axis], after), shape)
    rows, sums = (reshaped(planner, view, (view.size, 1)) for view in (grad, result))
    add_sums_by_key(planner, rows, reshaped(planner, keys, (keys.size,)), sums)


GATHER = register(Gather())
BACKWARD = register(GatherBackward())
