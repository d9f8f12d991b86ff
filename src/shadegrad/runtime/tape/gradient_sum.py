"""Adds up the gradients that reach one tensor, whole or through its views."""

from collections.abc import Collection
from itertools import pairwise

from shadegrad.core.dtypes import F32, DType
from shadegrad.core.errors import GradientError
from shadegrad.core.view import Shape, View, broadcast_shapes, dense_strides, repeats
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.tensor_base import TensorBase


def as_type(tensor: TensorBase, dtype: DType) -> TensorBase:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def accumulate(into: TensorBase, source: TensorBase) -> None:
    BUILT_IN["accumulate"].run({"into": into, "source": source})


def store(into: TensorBase, source: TensorBase) -> None:
    BUILT_IN["copy"].run({"source": source, "into": into})


def zero(into: TensorBase) -> None:
    BUILT_IN["fill"].run({"into": into}, value=0)


def _add(a: TensorBase, b: TensorBase) -> TensorBase:
    total: TensorBase = BUILT_IN["add"].run({"a": a, "b": b})
    return total


def _is_dense(view: View) -> bool:
    return view.strides == dense_strides(view.shape)


class Mirror:
    """New storage with the addresses of `view`, so that each view within it has its place here too."""

    def __init__(self, like: TensorBase, view: View, dtype: DType) -> None:
        self._low, high = view.span if view.size else (view.offset, view.offset)
        self.all = like._empty(view.shape if _is_dense(view) else (high - self._low,), dtype)

    def __getitem__(self, view: View) -> TensorBase:
        place = self.all._view.restride(view.shape, view.strides)
        return self.all._with(place._replace(offset=view.offset - self._low))


def _sum_to(grad: TensorBase, shape: Shape, dtype: DType) -> TensorBase:
    """Undoes a broadcast."""
    own = (1,) * (len(shape) - grad.ndim) + grad.shape
    if broadcast_shapes(own, shape) != own:
        raise GradientError(f"backward: a rule gave a gradient of shape {grad.shape} for an input of {shape}")
    padded = (1,) * (len(own) - len(shape)) + shape
    if axes := tuple([axis for axis, length in enumerate(own) if length != padded[axis]]):
        terms = (as_type(grad, F32) if dtype == F32 else grad).reshape(own)
        grad = BUILT_IN["sum"].run({"x": terms}, axis=axes, keepdims=False)
    return grad.reshape(shape)


def _by_address(grad: TensorBase, view: View) -> TensorBase:
    """The gradient of `view`, with its elements in the order of their addresses."""
    forwards = grad[tuple([slice(None, None, -1 if stride < 0 else 1) for stride in view.strides])]
    return forwards.permute(sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis])))


def _apart(views: Collection[View]) -> bool:
    """Whether the views are slices along one axis that share no element. Others count as overlapping."""

    def within(period: int) -> bool:
        ranges = []
        for view in views:
            strides = [0 if period and stride % period == 0 else stride for stride in view.strides]
            low, high = view.restride(view.shape, strides).span
            start = low % period if period else low
            ranges.append((start, start + high - low))
        ranges.sort()
        return all(a[1] <= b[0] for a, b in pairwise(ranges)) and not 0 < period < ranges[-1][1]

    return len(views) < 2 or any(within(abs(period)) for period in (0, *next(iter(views)).strides))


def _total(terms: list[TensorBase]) -> TensorBase:
    return _add(*terms) if len(terms) > 1 else terms[0]


class GradientSum:
    """Gradients may be shared with other sums, so none is ever written to."""

    __slots__ = ("_terms", "_view")

    def __init__(self, view: View) -> None:
        self._view = view
        self._terms: dict[View, list[TensorBase]] = {}

    def add(self, view: View, grad: TensorBase) -> None:
        whole = self._view
        if view != whole and repeats(view):
            lengths = [n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides, strict=True)]
            view = view.restride(lengths, view.strides)
        if grad._view.shape != view.shape:
            grad = _sum_to(grad, view.shape, whole.dtype)
        if view != whole and view.size == whole.size > 0:
            # A result may be a transposed view of its storage, as attention's is.
            order = sorted(range(whole.ndim), key=lambda axis: -whole.strides[axis])
            stored = whole if _is_dense(whole) else whole.permute(order)
            if _is_dense(stored):
                view, grad = whole, _by_address(grad, view).reshape(stored.shape)
                if stored is not whole:
                    grad = grad.permute([order.index(axis) for axis in range(whole.ndim)])
        terms = self._terms.setdefault(view, [])
        terms.append(grad)
        # Two narrow terms wait, as their sum is rounded only once anyway. More are added in f32.
        if len(terms) > 2 or (len(terms) == 2 and F32 in (terms[0].dtype, grad.dtype, whole.dtype)):
            terms[:2] = [_add(terms[0] if terms[1].dtype == F32 else as_type(terms[0], F32), terms[1])]

    def total(self) -> TensorBase:
        whole = self._view
        if len(self._terms) == 1 and whole in self._terms:
            return as_type(_total(self._terms.pop(whole)), whole.dtype)
        like = next(iter(self._terms.values()))[0]
        views = sorted([view for view in self._terms if view.size], key=lambda view: -view.size)
        apart = _apart(views)
        mirror = Mirror(like, whole, whole.dtype if apart else F32)
        if sum(view.size for view in (views if apart else views[:1])) < whole.size:
            zero(mirror.all)
        for view in views:
            grad = _total(self._terms.pop(view))
            if apart or view is views[0]:
                store(mirror[view], grad)
            else:
                accumulate(mirror[view], grad)
        return as_type(mirror[whole], whole.dtype)
