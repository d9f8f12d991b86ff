"""A view of storage on a device: all of a tensor that the tape needs, and nothing that needs the tape."""

import math
from typing import Any, Self, TypeVar

import numpy as np

from shadegrad.core.arguments import as_shape, axis_index
from shadegrad.core.dtypes import DType, as_dtype
from shadegrad.core.errors import ArgumentError
from shadegrad.core.view import Shape, View, broadcast_shapes, fresh_view
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.graph import Value
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.settings import taping

Viewed = TypeVar("Viewed", bound="TensorBase")


class TensorBase:
    __slots__ = ("__weakref__", "_base", "_device", "_grad", "_node", "_storage", "_view")

    def __init__(self, device: Device, storage: Storage, view: View, base: Self | None = None) -> None:
        self._device, self._storage, self._view = device, storage, view
        self._base = base
        """The tensor that this is a view of, and whose node it shares."""
        self._node: Any = None
        """Its place on the tape, if it has one."""
        self._grad: Any = None

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    def detach(self) -> Self:
        """A view of the same storage that has no history and requires no gradient."""
        return type(self)(self._device, self._storage, self._view)

    def _with(self, view: View) -> Self:
        base = self if self._base is None else self._base
        follows = base._node is None or taping.get()
        return type(self)(self._device, self._storage, view, base if follows else None)

    def _empty(self, shape: Shape, dtype: DType) -> Self:
        """A tensor on the same device, not yet written."""
        view = fresh_view(shape, dtype, self._device.limits)
        return type(self)(self._device, current.executor.allocate(self._device, view), view)

    def __getitem__(self, key: Any) -> Self:
        if has_arrays(key):
            taken: Self = BUILT_IN["take"].subscript(self, key)
            return taken
        view = self._view.index(key)
        as_shape(view.shape, "index")
        return self._with(view)

    def reshape(self, *shape: Any) -> Self:
        """A view where the strides allow one, else a copy. One length may be -1."""
        given = as_shape(shape[0] if len(shape) == 1 else shape, "reshape")
        known = math.prod(length for length in given if length != -1)
        lengths = tuple([self.size // known if length == -1 and known else length for length in given])
        if given.count(-1) > 1 or min(lengths, default=0) < 0 or math.prod(lengths) != self.size:
            raise ArgumentError(f"reshape: {given} does not hold the {self.size} elements of {self.shape}")
        view = self._view.reshape(lengths)
        return self.clone().reshape(lengths) if view is None else self._with(view)

    def transpose(self, a: int, b: int) -> Self:
        """A view with two axes swapped."""
        axes = (axis_index(axis, self.ndim, "transpose: an axis") for axis in (a, b))
        return self._with(self._view.transpose(*axes))

    def permute(self, *axes: Any) -> Self:
        """A view whose axis `i` is `axes[i]` of this one."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [axis_index(axis, self.ndim, "permute: an axis") for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ArgumentError(f"permute: got {tuple(given)}; name each of the {self.ndim} axes once")
        return self._with(self._view.permute(order))

    def broadcast_to(self, *shape: Any) -> Self:
        """A view that repeats this one by NumPy's rules, and cannot be written."""
        lengths = as_shape(shape[0] if len(shape) == 1 else shape, "broadcast_to")
        if min(lengths, default=0) < 0 or broadcast_shapes(self.shape, lengths) != lengths:
            raise ArgumentError(f"broadcast_to: the shape {self.shape} does not broadcast to {lengths}")
        return self._with(self._view.broadcast(lengths))

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1)

    def astype(self, dtype: Any) -> Self:
        """A contiguous copy in another type, converted on the device."""
        result: Self = BUILT_IN["copy"].run({"source": self}, dtype=as_dtype(dtype, "astype"))
        return result

    def clone(self) -> Self:
        """A contiguous copy with the same values; f32 for a view that cuts through quantised blocks."""
        result: Self = BUILT_IN["copy"].run({"source": self})
        return result


INDEX_ARRAYS = (TensorBase, np.ndarray, list, tuple, range)


def has_arrays(key: Any) -> bool:
    """Whether a subscript is what NumPy calls advanced indexing, which gives a copy and not a view."""
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, INDEX_ARRAYS) and not (isinstance(item, np.ndarray) and item.ndim == 0):
            return True
    return False


def describe(tensor: TensorBase) -> str:
    """For messages. Unlike `repr`, it does not wait for the device."""
    return f"<shadegrad tensor {tensor.dtype}{list(tensor.shape)} on {tensor.device.spec}>"


def value_of(tensor: TensorBase) -> Value:
    return Value(tensor._storage, tensor._view)


def viewed_as(tensor: Viewed, view: View) -> Viewed:
    """Other elements of the same storage."""
    return tensor._with(view)
