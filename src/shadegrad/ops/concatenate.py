"""Joins tensors along an axis, and splits one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shadegrad.core.arguments import axis_index, integer
from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import PLAIN, Q8_0, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.copy import add_copy, reshaped
from shadegrad.ops.promotion import common_type
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, as_tensor


def concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Tensor:
    """The tensors, which agree on their other axes, joined in their common type. None flattens them."""
    _check_listed("concatenate", tensors)
    result: Tensor = CONCATENATE.run({f"x{i}": each for i, each in enumerate(tensors)}, axis=axis)
    return result


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined in their common type along a new axis, which is `axis` of the result."""
    _check_listed("stack", tensors)
    given = list(tensors)
    if not given:
        raise ArgumentError("stack: tensors is empty; give at least one")
    beside = next((each for each in given if isinstance(each, Tensor)), None)
    parts = [as_tensor(each, f"stack: tensors[{i}]", beside) for i, each in enumerate(given)]
    shape = parts[0].shape
    for i, part in enumerate(parts):
        if part.shape != shape:
            raise ArgumentError(
                f"stack: tensors[{i}] has shape {part.shape}; it must be {shape}, as the first"
            )
    axis = axis_index(axis, len(shape) + 1, "stack: axis", "the result")
    return concatenate([part.unsqueeze(axis) for part in parts], axis)


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views of `x`: a number of equal sections, or the pieces before, between and after some indices."""
    whole, cuts = as_tensor(x, "split: x"), indices_or_sections
    axis = axis_index(axis, whole.ndim, "split: axis")
    length = whole.shape[axis]
    cuts = cuts.tolist() if isinstance(cuts, Tensor | np.ndarray) else cuts
    if isinstance(cuts, list | tuple | range):
        ends = [0, *(integer(each, "split: an index") for each in cuts), length]
    elif (sections := integer(cuts, "split: indices_or_sections")) < 1 or length % sections:
        raise ArgumentError(
            f"split: axis {axis} has length {length}, which does not make {sections} equal sections; "
            "give a divisor, or a list of the indices to cut at"
        )
    else:
        ends = [length // sections * i for i in range(sections + 1)]
    return [whole[(*[slice(None)] * axis, slice(*pair))] for pair in pairwise(ends)]


def _check_listed(op: str, tensors: Any) -> None:
    listed = isinstance(tensors, list | tuple) or (isinstance(tensors, Tensor | np.ndarray) and tensors.ndim)
    if not listed or any(each is None for each in tensors):
        came = "holds None" if listed else f"is {type(tensors).__name__}"
        raise ArgumentTypeError(f"{op}: tensors {came}; give a list or tuple of tensors")


def _pieces(lengths: Sequence[int], axis: int) -> list[tuple[slice, ...]]:
    """Where each input lies in the result."""
    return [(*[slice(None)] * axis, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


class _EveryInput(dict[str, tuple[str, ...]]):
    """The `saves` of any number of inputs whose gradients read nothing."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> tuple[str, ...]:
        return ()


class Concatenate(Op):
    name = "concatenate"
    aliases = ("CONCAT",)
    saves = _EveryInput()

    def plan(self, planner: Planner, axis: int | None = 0, **tensors: View) -> View:
        views = list(tensors.values())
        if not views:
            raise ArgumentError("tensors is empty; give at least one")
        if axis is None:
            views, axis = [reshaped(planner, view, (view.size,)) for view in views], 0
        first = views[0].shape
        axis = axis_index(axis, len(first), "axis")
        for i, view in enumerate(views):
            checks.with_axes(
                f"tensors[{i}]", view, len(first), f"of {len(first)} axes, as tensors[0]", len(first)
            )
            shape = (*first[:axis], view.shape[axis], *first[axis + 1 :])
            checks.shaped(f"tensors[{i}]", view, shape, f"as tensors[0] on all but axis {axis}")
        lengths = [view.shape[axis] for view in views]
        result = planner.new((*first[:axis], sum(lengths), *first[axis + 1 :]), common_type(*views))
        for view, piece in zip(views, _pieces(lengths, axis), strict=True):
            add_copy(planner, view, result.index(piece))
        return result

    def reference(self, axis: int | None = 0, **tensors: Array) -> Array:
        return np.concatenate(list(tensors.values()), axis)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], axis: int | None = 0, **tensors: View
    ) -> dict[str, Tensor]:
        views = [tensors[f"x{i}"] for i in range(len(tensors))]
        lengths = [view.size if axis is None else view.shape[axis] for view in views]
        pieces = _pieces(lengths, (axis or 0) % grad.ndim)
        return {name: grad[pieces[int(name[1:])]].reshape(tensors[name].shape) for name in wanted}

    def cases(self) -> Iterator[Case]:
        yield Case(x0=Input((3, 64)), x1=Input((0, 64)), x2=Input((5, 64), "f16"))
        yield Case(x0=Input((2, 5, 3), "f16"), x1=Input((2, 5, 7), "f16", layout="offset"), axis=-1)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x0=Input((3, 4)), x1=Input((3, 8)), axis=1)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x0=Input((512, 2048)), x1=Input((512, 2048)), axis=1)

    def draw(self, draw: Draw) -> Case:
        shape, tensors = list(draw.shape()), {}
        axis = draw.choice("axis", range(-len(shape), 0))
        for i in range(draw.choice("tensors", (1, 2, 3))):
            tensors[f"x{i}"] = draw.tensor(f"x{i}", tuple(shape), (*PLAIN, Q8_0), normal(9))
            shape[axis] = draw.length(f"length{i}", 40)
        return Case(**tensors, axis=axis)


CONCATENATE = register(Concatenate())
