"""Tensors: a view of storage on a device."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Array
from shadegrad.core.dtypes import F32, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.view import MAX_AXES, Shape, View, buffer_sizes, fresh_view
from shadegrad.runtime import host
from shadegrad.runtime.device import Device
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.storage import Storage

_SPARSE_BYTES = 1 << 20
"""A view with more than this between its elements is gathered on the device before a read-back."""
_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "matmul": "__rmatmul__",
}


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentTypeError(f"{what} is {value!r}; give an integer")
    return operator.index(value)


def axis_index(axis: Any, ndim: int, what: str) -> int:
    if not -ndim <= integer(axis, what) < ndim:
        raise ArgumentError(f"{what} is {axis}, but the tensor has {ndim} axes")
    return int(axis) % ndim


def as_shape(given: Any, op: str) -> Shape:
    lengths = given if isinstance(given, tuple | list) else (given,)
    if len(lengths) > MAX_AXES:
        raise ArgumentError(f"{op}: got {len(lengths)} axes; the limit is {MAX_AXES}")
    return tuple([integer(length, f"{op}: a length") for length in lengths])


def _operator(name: str, reflected: bool = False) -> Any:
    def apply(self: "Tensor", other: Any) -> Any:
        return BUILT_IN[name].run({"a": other, "b": self} if reflected else {"a": self, "b": other})

    return apply


def _relation(name: str) -> Any:
    def apply(self: "Tensor", other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return BUILT_IN["compare"].run({"a": self, "b": other}, relation=name)

    return apply


def _in_place(name: str) -> Any:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        result = BUILT_IN[name].run({"a": self, "b": other})
        if self.dtype.numpy.kind in "ib" and result.dtype != self.dtype:
            raise ArgumentTypeError(
                f"{name}: cannot store {result.dtype} in a tensor of {self.dtype} in place"
            )
        return self.copy_(result)

    return apply


class Tensor:
    """An array on a device. Make one with `shadegrad.tensor`."""

    __slots__ = ("__weakref__", "_device", "_storage", "_view")
    __hash__ = object.__hash__

    def __init__(self, device: Device, storage: Storage, view: View) -> None:
        self._device, self._storage, self._view = device, storage, view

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

    def __repr__(self) -> str:
        return f"<shadegrad tensor {self.dtype}{list(self.shape)} on {self._device.spec}>"

    def numpy(self) -> Array:
        """A copy of the values on the host; f32 for a quantised tensor. Waits for the device."""
        return self._read(self._view)

    def blocks(self) -> Array:
        """A quantised tensor's raw ggml blocks, as bytes on the last axis."""
        raw = self._view.raw() if self.dtype.quantized else None
        if raw is None:
            raise ArgumentError(f"blocks: {self!r} is not made of whole quantised blocks")
        return self._read(raw).view(np.uint8).reshape(*self.shape[:-1], self.dtype.nbytes(self.shape[-1]))

    def _read(self, view: View) -> Array:
        self._device.synchronize()
        if view.size == 0:
            return np.empty(view.shape, view.dtype.numpy)
        start, end = host.byte_range(view)
        if view is self._view and end - start > 4 * view.dtype.nbytes(view.size) + _SPARSE_BYTES:
            return self.clone().numpy()
        return host.decode(self._storage.download(self._device._connection.queue, start, end), view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a tensor lives on a device, so NumPy can only have a copy of it")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array + tensor` and its kin run on the device. The rest, `array += tensor` too, is NumPy's."""
        if method == "__call__" and not keywords and ufunc.__name__ in _REFLECTED and inputs[1] is self:
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])
        if any(isinstance(each, Tensor) for each in keywords.get("out", ())):
            raise ArgumentTypeError(f"{ufunc.__name__}: out is a tensor, which NumPy cannot write; use copy_")
        return getattr(ufunc, method)(
            *(x.numpy() if isinstance(x, Tensor) else x for x in inputs), **keywords
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def item(self) -> Any:
        if self.size != 1:
            raise ArgumentError(f"item: the tensor has shape {self.shape}; it must hold one element")
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len: the tensor has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def _with(self, view: View) -> "Tensor":
        return Tensor(self._device, self._storage, view)

    def __getitem__(self, key: Any) -> "Tensor":
        view = self._view.index(key)
        as_shape(view.shape, "index")
        return self._with(view)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_(value)

    def reshape(self, *shape: Any) -> "Tensor":
        """A view where the strides allow one, else a copy. One length may be -1."""
        given = as_shape(shape[0] if len(shape) == 1 else shape, "reshape")
        known = math.prod(length for length in given if length != -1)
        lengths = tuple([self.size // known if length == -1 and known else length for length in given])
        if given.count(-1) > 1 or min(lengths, default=0) < 0 or math.prod(lengths) != self.size:
            raise ArgumentError(f"reshape: {given} does not hold the {self.size} elements of {self.shape}")
        view = self._view.reshape(lengths)
        return self.clone().reshape(lengths) if view is None else self._with(view)

    def transpose(self, a: int, b: int) -> "Tensor":
        """A view with two axes swapped."""
        axes = (axis_index(axis, self.ndim, "transpose: an axis") for axis in (a, b))
        return self._with(self._view.transpose(*axes))

    @property
    def mT(self) -> "Tensor":
        return self.transpose(-2, -1)

    def astype(self, dtype: Any) -> "Tensor":
        """A contiguous copy in another type, converted on the device."""
        result: Tensor = BUILT_IN["copy"].run({"source": self}, dtype=as_dtype(dtype, "astype"))
        return result

    def clone(self) -> "Tensor":
        """A contiguous copy with the same values; f32 for a view that cuts through quantised blocks."""
        result: Tensor = BUILT_IN["copy"].run({"source": self})
        return result

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self.clone()

    def copy_(self, other: Any) -> "Tensor":
        """Stores `other`, broadcast and converted, in this view."""
        if not isinstance(other, Tensor):
            other = upload(
                other, F32 if self.dtype.quantized else self.dtype, self._device, "copy: the source"
            )
        if other._storage is not self._storage or other._view != self._view:
            BUILT_IN["copy"].run({"source": other, "into": self})
        return self

    def __neg__(self) -> "Tensor":
        result: Tensor = self * -1
        return result

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _operator("div", True), _in_place("div")
    __matmul__, __rmatmul__, __imatmul__ = _operator("matmul"), _operator("matmul", True), _in_place("matmul")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_relation, ("eq", "ne", "lt", "le", "gt", "ge"))


def from_bytes(device: Device, shape: Shape, dtype: DType, data: Array) -> Tensor:
    view = fresh_view(shape, dtype, device.limits)
    return Tensor(device, device._upload(buffer_sizes(view), data), view)


def upload(values: Any, dtype: DType | None, device: Device, what: str) -> Tensor:
    array = host.as_array(values, what)
    return from_bytes(device, array.shape, *host.encode(array, dtype, what))
