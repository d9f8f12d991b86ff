"""Strided views of storage, and how storage is cut into buffers."""

import math
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from shadegrad.core.dtypes import RAW8, RAW16, DType
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from shadegrad.core.limits import Limits

Shape = tuple[int, ...]
MAX_AXES = 16
BUFFER_GRAIN = 256
"""Buffers are a multiple of this many bytes, so a binding can always be rounded up."""

copies_on_demand: ContextVar[bool] = ContextVar("copies_on_demand", default=False)
"""Set while a user's `plan` runs, for which `reshape` raises `NeedsCopy` and never gives None."""


class NeedsCopy(ArgumentError):
    """A view's strides do not allow a shape."""

    def __init__(self, message: str, slot: int) -> None:
        super().__init__(message)
        self.slot = slot


class View(NamedTuple):
    """Where a tensor's elements lie in its storage. Strides and offsets count elements."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    cut: int = 0
    """Elements per buffer, or 0 when the storage is one buffer."""
    slot: int = -1
    """Inside a plan, the index of the storage that this views."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address, and one past the highest, of a view that is not empty."""
        reach = [stride * (n - 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(r for r in reach if r < 0), self.offset + sum(r for r in reach if r > 0) + 1

    def restride(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        return View(self.dtype, tuple(shape), tuple(strides), self.offset, self.cut, self.slot)

    def permute(self, order: Sequence[int], *more: int) -> "View":
        axes = [_axis("permute", axis, self.ndim) for axis in _integers("permute", order, more)]
        if len(axes) != self.ndim or len(set(axes)) != self.ndim:
            raise ArgumentError(f"permute: got {tuple(axes)}; give each of the {self.ndim} axes once")
        return self.restride([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def transpose(self, a: int, b: int) -> "View":
        a, b = _axis("transpose", a, self.ndim), _axis("transpose", b, self.ndim)
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.permute(order)

    def insert(self, axis: int) -> "View":
        """With a new axis of length 1, which is `axis` of the result."""
        at = _axis("insert", axis, self.ndim + 1)
        shape, strides = self.shape, self.strides
        return self.restride((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))

    def unflatten(self, axis: int, outer: int, inner: int) -> "View":
        """With one axis split in two. An axis of length 1 stays a broadcast."""
        at = axis % self.ndim
        stride = self.strides[at]
        lengths = (1, 1) if self.shape[at] == 1 else (outer, inner)
        return self.restride(
            (*self.shape[:at], *lengths, *self.shape[at + 1 :]),
            (*self.strides[:at], stride * inner, stride, *self.strides[at + 1 :]),
        )

    def pad(self, ndim: int) -> "View":
        """With leading axes of length 1, up to `ndim`."""
        extra = ndim - self.ndim
        return self.restride((1,) * extra + self.shape, (0,) * extra + self.strides) if extra > 0 else self

    def broadcast(self, shape: Shape) -> "View":
        padded = self.pad(len(shape))
        pairs = zip(padded.shape, padded.strides, strict=True)
        return self.restride(shape, [0 if n == 1 else stride for n, stride in pairs])

    def reshape(self, shape: Shape, *more: int) -> "View | None":
        """The same elements in another shape, or None when that takes a copy. One length may be -1."""
        shape = _fill_in(self.shape, _integers("reshape", shape, more))
        if self.size == 0:
            return self.restride(shape, dense_strides(shape))
        (merged,) = merge_axes([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides = []
        left, stride = 1, 1
        for length in reversed(shape):
            if left == 1 and length != 1:
                left, stride = runs.pop()
            if left % length:
                if copies_on_demand.get():
                    raise NeedsCopy(
                        f"reshape: the strides of this {self.shape} view do not allow {shape}; reshape "
                        "before transposing or slicing, or have a kernel copy it to planner.new(...)",
                        self.slot,
                    )
                return None
            strides.append(stride)
            left, stride = left // length, stride * length
        return self.restride(shape, strides[::-1])

    def index(self, key: Any) -> "View":  # type: ignore[override]
        """NumPy's basic indexing."""
        items = _expand_ellipsis(key if isinstance(key, tuple) else (key,), self.ndim)
        shape: list[int] = []
        strides: list[int] = []
        offset, axis = self.offset, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            chosen = _choose(item, self.shape[axis], axis)
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(self.strides[axis] * (chosen.step if len(chosen) > 1 else 1))
                offset += self.strides[axis] * chosen.start if chosen else 0
            else:
                offset += self.strides[axis] * chosen
            axis += 1
        return View(self.dtype, tuple(shape), tuple(strides), offset, self.cut, self.slot)

    def __getitem__(self, key: Any) -> "View":  # type: ignore[override]
        """Not the tuple's, with which `x[0]` would be the type."""
        return self.index(key)

    def aligned(self, step: int) -> bool:
        """Whether the last axis is contiguous, and made of whole groups of `step` elements of the storage."""
        if self.strides[-1] != 1 or self.shape[-1] % step or self.offset % step or self.cut % step:
            return False
        return not any(s % step for n, s in zip(self.shape[:-1], self.strides, strict=False) if n > 1)

    def raw(self, word: DType | None = None) -> "View | None":
        """Whole blocks as `[..., blocks, words]`, or None when the view cuts through blocks."""
        word = word or (RAW8 if self.dtype.block_bytes % 2 else RAW16)
        block, words = self.dtype.block, self.dtype.block_bytes // word.block_bytes
        if not self.shape or self.shape[-1] % block or self.offset % block or self.strides[-1] != 1:
            return None
        outer = [0 if n == 1 else s for n, s in zip(self.shape[:-1], self.strides[:-1], strict=True)]
        if self.size and any(stride % block for stride in outer):
            return None
        shape = (*self.shape[:-1], self.shape[-1] // block, words)
        strides = (*(stride // block * words for stride in outer), words, 1)
        return View(word, shape, strides, self.offset // block * words, self.cut // block * words, self.slot)


def _integers(method: str, first: Any, more: tuple[Any, ...] = ()) -> Shape:
    """From one sequence, or from separate arguments."""
    given = tuple(first) if isinstance(first, tuple | list | range) and not more else (first, *more)
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise ArgumentTypeError(f"{method}: got {given!r}; give integers") from None


def _axis(method: str, axis: Any, ndim: int) -> int:
    (at,) = (axis,) if type(axis) is int else _integers(method, [axis])
    if not -ndim <= at < ndim:
        valid = f"give one from {-ndim} to {ndim - 1}" if ndim else "the view has none"
        raise OutOfRangeError(f"{method}: there is no axis {at}; {valid}")
    return at % ndim


def _fill_in(old: Shape, shape: Shape) -> Shape:
    """`shape` with its -1 worked out, if it then has as many elements as `old`."""
    size, full = math.prod(old), shape
    if shape.count(-1) == 1:
        at = shape.index(-1)
        rest, kept = -math.prod(shape), len(shape) - at - 1
        if rest:
            full = (*shape[:at], size // rest, *shape[at + 1 :])
        elif at == 0 and old[len(old) - kept :] == shape[1:]:
            # Rows of no elements are still as many rows.
            full = (math.prod(old[: len(old) - kept]), *shape[1:])
    if math.prod(full) != size or min(full, default=0) < 0:
        raise ArgumentError(
            f"reshape: cannot give {old} the shape {shape}; it must hold {size} elements, with at most one -1"
        )
    return full


def _expand_ellipsis(items: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    dots = [at for at, item in enumerate(items) if item is Ellipsis]
    spare = ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(dots) > 1:
        raise OutOfRangeError(f"index: got {items!r}; give at most {ndim} indices and one '...'")
    at = dots[0] if dots else len(items)
    return (*items[:at], *[slice(None)] * spare, *items[at + 1 :])


def _choose(item: Any, length: int, axis: int) -> range | int:
    try:
        if isinstance(item, bool):
            raise TypeError
        return range(length)[item] if isinstance(item, slice) else range(length)[operator.index(item)]
    except IndexError:
        raise OutOfRangeError(f"index: {item} is outside axis {axis}, whose length is {length}") from None
    except ValueError:
        raise ArgumentError(f"index: got {item!r}; a step cannot be 0") from None
    except TypeError:
        raise ArgumentTypeError(f"index: got {item!r}; use integers, slices of them, None or '...'") from None


def repeats(view: View) -> bool:
    """Whether a broadcast makes several elements share an address."""
    return 0 in view.strides and any(n > 1 and not s for n, s in zip(view.shape, view.strides, strict=True))


def dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= length or 1
    return tuple(reversed(strides))


def merge_axes(views: Sequence[View], keep: int = 0) -> list[View]:
    """Views with as few axes as all their strides allow. The last `keep` axes stay as they are.

    The other axes have the same lengths in every view.
    """
    outer = views[0].ndim - keep
    lengths: list[int] = []
    columns: list[list[int]] = []
    for axis, length in enumerate(views[0].shape[:outer]):
        if length == 1:
            continue
        column = [view.strides[axis] for view in views]
        if columns and columns[-1] == [stride * length for stride in column]:
            lengths[-1] *= length
            columns[-1] = column
        else:
            lengths.append(length)
            columns.append(column)
    return [
        view.restride((*lengths, *view.shape[outer:]), (*[c[i] for c in columns], *view.strides[outer:]))
        for i, view in enumerate(views)
    ]


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """NumPy's rule, without its limit on sizes; None when the shapes disagree."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                return None
    return tuple(result)


def fresh_view(shape: Shape, dtype: DType, limits: Limits, slot: int = -1) -> View:
    """The view of new storage. If it exceeds a buffer, it is split between the largest slices that fit."""
    strides = dense_strides(shape)
    capacity = limits.storage_cut_bytes // BUFFER_GRAIN * BUFFER_GRAIN // dtype.block_bytes * dtype.block
    if math.prod(shape) <= capacity:
        return View(dtype, shape, strides, 0, 0, slot)
    unit = next((stride for stride in strides[:-1] if stride <= capacity), max(256, dtype.block))
    count = capacity // unit
    # A round count lets launches end on a tile's edge.
    return View(dtype, shape, strides, 0, unit * (count // 256 * 256 if count >= 1024 else count), slot)


def buffer_sizes(view: View) -> list[int]:
    """The bytes in each buffer of a fresh view's storage. Empty storage has one buffer too."""
    full, rest = divmod(view.size, view.cut) if view.cut else (0, view.size)
    return [view.dtype.nbytes(view.cut)] * full + ([view.dtype.nbytes(rest)] if rest or not full else [])
