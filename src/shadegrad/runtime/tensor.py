"""Tensors: their gradients, read-backs, operators and writes in place."""

import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from shadegrad.core.dtypes import BOOL, CACHE_TYPES, F32, FLOATS, I32, Array, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, GradientError
from shadegrad.core.view import MAX_AXES, Shape, fresh_view, repeats
from shadegrad.runtime import discovery, display, host, readback
from shadegrad.runtime.device import Device
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.methods import ArrayMethods
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.settings import taping
from shadegrad.runtime.tape.backward import run_backward
from shadegrad.runtime.tape.fingerprints import set_fingerprint
from shadegrad.runtime.tape.in_place import overwrite
from shadegrad.runtime.tape.journal import held_grad, open_journal, put_grad, undo_after_capture
from shadegrad.runtime.tape.nodes import Leaf, current_block, edge
from shadegrad.runtime.tensor_base import describe, has_arrays

_SPARSE_BYTES = 1 << 20
"""A view with more than this between its elements is gathered on the device before a read-back."""
Binary = Callable[["Tensor", Any], "Tensor"]


def _operator(name: str, reflected: bool = False) -> Binary:
    def apply(self: "Tensor", other: Any) -> Any:
        return BUILT_IN[name].run({"a": other, "b": self} if reflected else {"a": self, "b": other})

    return apply


def _relation(name: str) -> Any:
    def apply(self: "Tensor", other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        if isinstance(other, np.generic):
            return BUILT_IN["compare"].run({"a": self, "b": other}, relation=name, exact=True)
        return BUILT_IN["compare"].run({"a": self, "b": other}, relation=name)

    return apply


def _in_place(name: str) -> Any:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        return self._update(name, BUILT_IN[name].run({"a": self, "b": other}))

    return apply


def _operators(name: str) -> tuple[Binary, Binary, Any]:
    return _operator(name), _operator(name, True), _in_place(name)


class Tensor(ArrayMethods):
    """An array on a device. Make one with `shadegrad.tensor`."""

    __slots__ = ()
    __hash__ = object.__hash__

    @property
    def requires_grad(self) -> bool:
        return (self if self._base is None else self._base)._node is not None

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, flag: bool = True) -> "Tensor":
        """Makes this a leaf whose `.grad` backward fills, or ends that."""
        if not isinstance(flag, int | np.bool_) or flag not in (0, 1):
            raise ArgumentTypeError(f"requires_grad is {flag!r}; give True or False")
        if flag == self.requires_grad:
            return self
        if not flag and type(self._node) is not Leaf:
            raise GradientError("requires_grad: the tensor comes from one that requires it; use detach()")
        if self.dtype not in FLOATS:
            raise ArgumentTypeError(f"requires_grad: the tensor is {self.dtype}; use {' or '.join(FLOATS)}")
        if repeats(self._view):
            raise ArgumentError("requires_grad: the tensor is a broadcast; use its source, or a clone()")
        if flag and (journal := open_journal()):
            journal.leaves.add(self)
        undo_after_capture(self, "_base", "_node")
        self._base, self._node = None, Leaf(self) if flag else None
        return self

    @property
    def grad(self) -> "Tensor | None":
        """A leaf's gradient, to which each backward adds in place. What is assigned to it is copied."""
        grad: Tensor | None = held_grad(self, "read")
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        held = held_grad(self, "set")
        if value is not held:
            put_grad(self, None if value is None else self._as_gradient(value, "grad").astype(self.dtype))

    def _as_gradient(self, value: Any, what: str) -> "Tensor":
        grad = value.detach() if isinstance(value, Tensor) else upload(value, F32, self._device, what)
        if self.dtype not in FLOATS or grad.dtype not in FLOATS:
            raise ArgumentTypeError(
                f"{what} is {grad.dtype} and the tensor {self.dtype}; both must be floats"
            )
        if grad.shape != self.shape or grad.device is not self._device:
            raise ArgumentError(
                f"{what} is {describe(grad)}; it must have the shape and device of {describe(self)}"
            )
        return grad

    def backward(self, grad: Any = None, *, retain_graph: bool = False) -> None:
        """Adds the gradient of `(self * grad).sum()` to each leaf's `.grad`, and frees the graph."""
        start = edge(self)
        if start is None:
            raise GradientError(
                "backward: the tensor does not require a gradient; give an input requires_grad=True, "
                "and compute outside no_grad()"
            )
        if grad is None and self.size != 1:
            raise ArgumentError(f"backward: the tensor has shape {self.shape}; sum it, or give grad")
        if grad is None or isinstance(grad, int | float):
            seed = self._empty(self.shape, self.dtype).fill_(1 if grad is None else grad)
        else:
            seed = self._as_gradient(grad, "backward: grad")
        run_backward(start, seed, retain_graph)

    def numpy(self) -> Array:
        """A copy of the values on the host; f32 for a quantised tensor. Waits for the device."""
        start, end = host.byte_range(self._view) if self.size else (0, 0)
        sparse = end - start > 4 * self.dtype.nbytes(self.size) + _SPARSE_BYTES
        source = self.detach().clone() if sparse else self
        return readback.read(self._device, source._storage, source._view)

    def blocks(self) -> Array:
        """A quantised tensor's raw ggml blocks, as bytes on the last axis."""
        raw = self._view.raw() if self.dtype.quantized else None
        if raw is None:
            raise ArgumentError(f"blocks: {describe(self)} is not made of whole quantised blocks")
        words = readback.read(self._device, self._storage, raw)
        return words.view(np.uint8).reshape(*self.shape[:-1], self.dtype.nbytes(self.shape[-1]))

    def item(self) -> Any:
        """The one element as a Python number. Waits for the device."""
        if self.size != 1:
            raise ArgumentError(f"item: the tensor has shape {self.shape}; it must hold one element")
        return self.numpy().item()

    def to(self, *targets: Any, dtype: Any = None, device: Device | str | None = None) -> "Tensor":
        """In a type, on a device, or both, as another tensor gives them. It is `self` if nothing changes."""
        if len(targets) == 1 and isinstance(targets[0], Tensor):
            targets = (targets[0].dtype, targets[0].device)
        given = {"dtype": dtype, "device": device}
        for target in targets:
            kind = "device" if _names_device(target) else "dtype"
            if given[kind] is not None:
                raise ArgumentError(f"to: got both {given[kind]!r} and {target!r}; give one {kind}")
            given[kind] = target
        stored = self.dtype if given["dtype"] is None else as_dtype(given["dtype"], "to")
        place = self._device if given["device"] is None else discovery.device(given["device"])
        if place is self._device and stored == self.dtype:
            return self
        if place is not self._device and self.requires_grad and taping.get():
            raise GradientError(
                "to: the tensor requires a gradient, which cannot pass between devices; detach() it first"
            )
        return converted(self, None if given["dtype"] is None else stored, place)

    def __repr__(self) -> str:
        return display.show(self)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len: the tensor has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if has_arrays(key):
            raise ArgumentTypeError(
                "index: cannot assign through an array of indices or a mask; assign to a slice, or write "
                "x.copy_(where(mask, value, x))"
            )
        self[key].copy_(value)

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __copy__(self) -> "Tensor":
        return self._with(self._view)

    def copy_(self, other: Any) -> "Tensor":
        """Stores `other`, broadcast and converted, in this view."""
        if not isinstance(other, Tensor):
            stored = F32 if self.dtype.quantized else self.dtype
            other = upload_operand(other, stored, self._device, "copy: the source")
        return self._store("copy", other)

    def _store(self, op: str, source: "Tensor", updating: bool = False) -> "Tensor":
        def write() -> None:
            if not same_place:
                BUILT_IN["copy"].run({"source": source, "into": self})

        same_place = source._storage is self._storage and source._view == self._view
        # `x[i] += y` ends by storing x[i] in itself.
        if not same_place or edge(source) != edge(self):
            overwrite(op, self, source, write, updating)
        return self

    def _update(self, op: str, result: "Tensor") -> "Tensor":
        if self.dtype in (I32, BOOL) and result.dtype != self.dtype:
            raise ArgumentTypeError(f"{op}: cannot store {result.dtype} in a tensor of {self.dtype} in place")
        return self._store(op, result, updating=True)

    def fill_(self, value: float) -> "Tensor":
        """Stores one number in every element of this view."""
        overwrite("fill", self, None, lambda: BUILT_IN["fill"].run({"into": self}, value=value))
        return self

    def zero_(self) -> "Tensor":
        return self.fill_(0)

    def __pow__(self, exponent: float) -> "Tensor":
        result: Tensor = BUILT_IN["power"].run({"x": self}, exponent=exponent)
        return result

    def __ipow__(self, exponent: float) -> "Tensor":
        return self._update("power", self**exponent)

    def __neg__(self) -> "Tensor":
        result: Tensor = self * -1
        return result

    def __invert__(self) -> "Tensor":
        if self.dtype not in (I32, BOOL):
            raise ArgumentTypeError(f"~: the tensor is {self.dtype}; use bool or i32")
        result: Tensor = self ^ (True if self.dtype == BOOL else -1)
        return result

    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_relation, ("eq", "ne", "lt", "le", "gt", "ge"))


def from_bytes(device: Device, shape: Shape, dtype: DType, data: Array) -> Tensor:
    view = fresh_view(shape, dtype, device.limits)
    storage = current.executor.upload(device, view, data)
    if current_block.get():
        set_fingerprint(storage, hash((zlib.crc32(np.ascontiguousarray(data).data), view, device)))
    return Tensor(device, storage, view)


def empty(device: Device, shape: Shape, dtype: DType) -> Tensor:
    """It is not yet written."""
    view = fresh_view(shape, dtype, device.limits)
    return Tensor(device, current.executor.allocate(device, view), view)


def upload(values: Any, dtype: DType | None, device: Device, what: str) -> Tensor:
    array = host.as_array(values, what)
    return from_bytes(device, array.shape, *host.encode(array, dtype, what))


def _names_device(target: Any) -> bool:
    if isinstance(target, str):
        return target.strip().lower().startswith((*discovery.BACKENDS, "cpu", "cuda", "mps"))
    return isinstance(target, Device)


def converted(source: Tensor, dtype: DType | None, device: Device) -> Tensor:
    """A copy. Between devices it passes through the host."""
    if dtype and dtype.quantized and dtype not in (*CACHE_TYPES, source.dtype):
        if source.requires_grad and taping.get():
            raise GradientError(
                f"to: the tensor requires a gradient, which {dtype} cannot carry; detach() it"
            )
        return upload(source.numpy(), dtype, device, "quantize: array")
    copy = source.clone() if dtype is None else source.astype(dtype)
    if device is source.device:
        return copy
    if copy.dtype.quantized:
        return from_bytes(device, copy.shape, copy.dtype, copy.blocks().reshape(-1))
    return upload(copy.numpy(), None, device, "tensor: array")


def as_tensor(value: Any, what: str, *beside: Any) -> Tensor:
    """For a function that takes views of an input. An array goes where an op call would put it."""
    if isinstance(value, Tensor):
        return value
    device = next((each.device for each in beside if isinstance(each, Tensor)), None)
    return upload_operand(value, None, device or current.executor.device or discovery.device(), what)


def upload_operand(values: Any, dtype: DType | None, device: Device, what: str) -> Tensor:
    """For an input of a call, whose gradient must not be lost on the way through the host."""
    if isinstance(values, list | tuple) and taping.get() and any(map(edge, tensors_in(values))):
        raise GradientError(
            f"{what} is a {type(values).__name__} with a tensor that requires a gradient, which would be "
            "lost; join the tensors with concatenate or stack, or detach() them"
        )
    return upload(values, dtype, device, what)


def tensors_in(values: list[Any] | tuple[Any, ...]) -> Iterator[Tensor]:
    """The tensors in nested lists and tuples."""
    level = values
    # Looking at the types alone keeps a long list of numbers quick.
    for _ in range(MAX_AXES):
        if not any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, level))):
            return
        yield from (each for each in level if isinstance(each, Tensor))
        level = [*chain.from_iterable(each for each in level if isinstance(each, list | tuple))]
