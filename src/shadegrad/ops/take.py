"""`x[ids]`: NumPy's advanced indexing, and its gradient."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shadegrad.core.arguments import as_shape, axis_index
from shadegrad.core.cases import Case, Draw, Input, integers, normal
from shadegrad.core.dtypes import BOOL, I32, PLAIN, Q8_0, Array
from shadegrad.core.errors import ArgumentTypeError, OutOfRangeError
from shadegrad.core.planner import Planner
from shadegrad.core.view import MAX_AXES, Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.fill import add_fill
from shadegrad.ops.frames.picks import add_picks, add_sums_by_key, bad_index, check_entries, flat_keys
from shadegrad.ops.promotion import common_type
from shadegrad.runtime.host import as_array
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, as_tensor
from shadegrad.runtime.tensor_base import has_arrays

Index = Tensor | Array


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """`x[:, ..., indices]` with the integers on `axis`, or of the flattened tensor."""
    source, index = as_tensor(x, "take: x", indices), _as_index(indices)
    if _is_mask(index):
        raise ArgumentTypeError("take: indices is bool; give integers, or index with x[mask]")
    if axis is None:
        source, axis = source.flatten(), 0
    # A copy, even for one integer.
    taken = source[(*[slice(None)] * axis_index(axis, source.ndim, "take: axis"), index)]
    return taken if has_arrays(index) else taken.clone()


def _as_index(item: Any) -> Index:
    """Integers, or a mask on the host, since its values decide the result's shape."""
    if isinstance(item, Tensor) and item.dtype == I32:
        return item
    index = item if isinstance(item, Tensor) and item.dtype != BOOL else as_array(item, "index: an index")
    if isinstance(index, np.ndarray):
        if index.dtype.kind in "iu" or (index.dtype.kind == "b" and index.ndim):
            return index
        if not index.size and not isinstance(item, np.ndarray):
            return index.astype(np.int32)
    raise ArgumentTypeError(
        f"index: got {index.dtype} of shape {index.shape}; use integers, or a bool mask that has axes"
    )


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b" and item.ndim > 0


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else int(item.ndim) if _is_mask(item) else 1


def _on_axes(index: Index, lengths: Shape, axis: int) -> Sequence[Index]:
    """An index for each axis that it covers. What is on the host is checked at once."""
    if isinstance(index, Tensor):
        return [index]
    if _is_mask(index):
        if index.shape != lengths:
            raise OutOfRangeError(
                f"index: the mask has shape {index.shape}; it must be {lengths}, as its axes"
            )
        return index.nonzero()
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        if not -lengths[0] <= extreme < lengths[0]:
            raise OutOfRangeError(f"index: {extreme} is outside axis {axis}, whose length is {lengths[0]}")
    return [index]


def _in_order(indices: dict[str, Any]) -> list[Any]:
    return [indices[f"ids{i}"] for i in range(len(indices))]


def _common_shape(indices: dict[str, View]) -> Shape:
    for name, view in indices.items():
        checks.typed(name, view, [I32])
    return checks.common_shape(**indices)


def _indices(shape: Shape, entries: int) -> Input:
    return Input(shape, "i32", integers(-entries, entries - 1))


def _draw_call(draw: Draw) -> tuple[Shape, Shape, dict[str, Any]]:
    """The shapes of x and of the result, and the other arguments."""
    lengths = [
        draw.length(f"entries{i}", 30 if i else 100, huge=1 << 12, least=1)
        for i in range(draw.choice("axes", (1, 1, 2)))
    ]
    before = (draw.length("before", 5, huge=64),) * draw.flag("has_before")
    after = (draw.length("after", 600, huge=1 << 12),) * (not draw.flag("no_after"))
    shape = (draw.length("lists", 3), draw.length("ids", 100, huge=1 << 14))[draw.choice("drop", (1, 0, 2)) :]
    arguments: dict[str, Any] = {"at": len(before)}
    for i, n in enumerate(lengths):
        own = draw.broadcast(f"ids{i}", shape) if i else shape
        arguments[f"ids{i}"] = draw.tensor(f"ids{i}", own, [I32], integers(-n, n - 1))
    return (*before, *lengths, *after), (*before, *shape, *after), arguments


class Take(Op):
    """x[:, ..., ids0, ids1, ...], with `at` whole axes before the indices."""

    name = "take"
    aliases = ("index",)
    saves = {"x": tuple(f"ids{i}" for i in range(MAX_AXES))}

    def subscript(self, x: Tensor, key: Any) -> Tensor:
        """The slices and integers of `key` make a view, which its arrays then index."""
        given = key if isinstance(key, tuple) else (key,)
        arrays = [has_arrays((item,)) for item in given]
        items = [_as_index(item) if array else item for item, array in zip(given, arrays, strict=True)]
        spare = x.ndim - sum(map(_axes_taken, items))
        if spare < 0 or sum(item is Ellipsis for item in items) > 1:
            raise OutOfRangeError(f"index: got too many; give at most {x.ndim} indices and one '...'")
        basic: list[Any] = []
        indices: dict[int, Index] = {}
        axis = kept = 0
        for item, array in zip(items, arrays, strict=True):
            taken = spare if item is Ellipsis else _axes_taken(item)
            if array:
                indices.update(enumerate(_on_axes(item, x.shape[axis : axis + taken], axis), kept))
            basic += [slice(None)] * taken if array else [item]
            kept += taken if array or item is Ellipsis else item is None or isinstance(item, slice)
            axis += taken
        view = x[tuple(basic)]
        # As in NumPy, the indices' axes go first if a slice parts them, and an integer counts as an index.
        advanced = [i for i, each in enumerate(items) if not isinstance(each, slice | type(...) | None)]
        at = min(indices) if advanced[-1] - advanced[0] < len(advanced) else 0
        others = [each for each in range(view.ndim) if each not in indices]
        inputs = {f"ids{i}": index for i, index in enumerate(indices.values())}
        result: Tensor = self.run(
            {"x": view.permute([*others[:at], *indices, *others[at:]]), **inputs}, at=at
        )
        return result

    def plan(self, planner: Planner, x: View, at: int = 0, **indices: View) -> View:
        shape, end = _common_shape(indices), at + len(indices)
        before, lengths, after = x.shape[:at], x.shape[at:end], x.shape[end:]
        entries = math.prod(lengths)
        check_entries(entries, math.prod(shape))
        result = planner.new(as_shape((*before, *shape, *after), "the result"), common_type(x))
        ids = indices["ids0"]
        if len(indices) > 1 or not result.size:
            ids = flat_keys(planner, "index", _in_order(indices), lengths, shape)
        if result.size:
            table = reshaped(planner, x, (*before, entries, *after))
            table = table.permute([at, *range(at), *range(at + 1, table.ndim)])
            table = table.index((*[slice(None)] * (at + 1), *[None] * len(shape)))
            problem = bad_index("index", entries) if len(indices) == 1 else ""
            add_picks(planner, table, ids.index((..., *[None] * len(after))), result, problem)
        return result

    def reference(self, x: Array, at: int = 0, **indices: Array) -> Array:
        return np.asarray(x[(*[slice(None)] * at, *_in_order(indices))])

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, at: int = 0, **indices: Tensor
    ) -> dict[str, Tensor]:
        return {"x": BACKWARD.run({"grad": grad, **indices}, shape=x.shape, at=at)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((50, 4, 16)), ids0=_indices((3, 23), 50))
        yield Case(x=Input((7, 9), "i32", normal(1e8)), ids0=_indices((20,), 9), at=1)
        yield Case(x=Input((7, 9)), ids0=_indices((5, 1), 7), ids1=_indices((4,), 9))

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((2, 3, 4)), ids0=_indices((2, 4), 3), at=1)
        yield Case(x=Input((3, 2, 8)), ids0=_indices((8,), 3), ids1=_indices((8,), 2))

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((8192, 2048)), ids0=_indices((512,), 8192))

    def draw(self, draw: Draw) -> Case:
        shape, _, arguments = _draw_call(draw)
        return Case(x=draw.tensor("x", shape, (*PLAIN, Q8_0), normal(9)), **arguments)


class TakeBackward(Op):
    name = "take_backward"
    backward_of = ("take",)

    def plan(self, planner: Planner, grad: View, shape: Shape, at: int = 0, **indices: View) -> View:
        """`shape` is that of x."""
        picked, end = _common_shape(indices), at + len(indices)
        checks.shaped("grad", grad, (*shape[:at], *picked, *shape[end:]), "that of the result")
        lengths, others = shape[at:end], (*shape[:at], *shape[end:])
        count, width = math.prod(picked), math.prod(others)
        sums = planner.new((math.prod(lengths), width))
        if grad.size:
            keys = flat_keys(planner, "index", _in_order(indices), lengths, picked)
            rows = grad.permute(
                [*range(at, at + len(picked)), *range(at), *range(at + len(picked), grad.ndim)]
            )
            add_sums_by_key(
                planner, reshaped(planner, rows, (count, width)), reshaped(planner, keys, (count,)), sums
            )
        else:
            add_fill(planner, sums, 0)
        result = reshaped(planner, sums, (*lengths, *others))
        return result.permute([*range(len(lengths), end), *range(len(lengths)), *range(end, len(shape))])

    def reference(self, grad: Array, shape: Shape, at: int = 0, **indices: Array) -> Array:
        sums = np.zeros(shape)
        places: Any = (*[slice(None)] * at, *_in_order(indices))
        np.add.at(sums, places, grad)
        return sums

    def cases(self) -> Iterator[Case]:
        yield Case(grad=Input((3, 23, 256)), ids0=_indices((3, 23), 50), shape=(50, 256))
        yield Case(grad=Input((9, 256)), ids0=_indices((9,), 4), shape=(80, 256))

    def draw(self, draw: Draw) -> Case:
        shape, result, arguments = _draw_call(draw)
        return Case(grad=draw.tensor("grad", result), shape=shape, **arguments)


register(Take())
BACKWARD = register(TakeBackward())
