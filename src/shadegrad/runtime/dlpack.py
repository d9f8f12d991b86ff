"""Host arrays to and from DLPack capsules, bf16 included, which NumPy's own functions refuse."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from shadegrad.core.dtypes import BF16, BFLOAT16, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, DLPackError

HOST = (1, 0)
_HOST_MEMORY = (1, 3, 11)
"""The device types for plain memory, and for memory that CUDA or ROCm has pinned."""
_VERSION = (1, 0)
_IS_COPIED = 2
_BFLOAT = 4
_TYPES = {
    **{(code, 8 * size): f"{kind}{size}" for code, kind in enumerate("iu") for size in (1, 2, 4, 8)},
    **{(2, 8 * size): f"f{size}" for size in (2, 4, 8)},
    (_BFLOAT, 16): "u2",
    (6, 8): "b1",
}
"""NumPy's type for DLPack's code and bits."""

# Prototypes of our own, as other libraries set the types of those in `ctypes.pythonapi`.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Described(ctypes.Structure):
    """DLTensor, with which the unversioned DLManagedTensor starts."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("described", _Described),
    )


def _open(capsule: Any) -> tuple[_Described, _Versioned | None]:
    """The capsule's own structures, which last as long as it does."""
    if _is_capsule(capsule, b"dltensor"):
        return _Described.from_address(_address(capsule, b"dltensor")), None
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise DLPackError(f"from_dlpack: x gave {capsule!r}, which is not an unused DLPack capsule")
    header = _Versioned.from_address(_address(capsule, b"dltensor_versioned"))
    if header.major != _VERSION[0]:
        raise DLPackError(f"from_dlpack: x gave DLPack {header.major}.{header.minor}; only 1.x can be read")
    return header.described, header


def _ask(producer: Any, max_version: Any) -> Any:
    try:
        return producer.__dlpack__(max_version=max_version)
    except TypeError:
        # Producers from before DLPack 1.0, such as NumPy 1, take no version.
        return producer.__dlpack__()


def check_request(stream: Any, dl_device: Any, copy: bool | None) -> None:
    """Refuses what a copy in host memory cannot satisfy."""
    if stream not in (None, -1):
        raise ArgumentError(f"__dlpack__: stream is {stream!r}; host memory has none, so give None")
    if dl_device is not None and tuple(dl_device) != HOST:
        raise DLPackError(f"__dlpack__: dl_device is {dl_device}; only the host, {HOST}, can be given a copy")
    if copy is False:
        raise DLPackError("__dlpack__: copy is False, but a tensor lives on a device; allow a copy")


def export(copy: Array, max_version: tuple[int, int] | None) -> Any:
    """A capsule that owns an array which nothing else holds."""
    bf16 = copy.dtype.name == BFLOAT16
    capsule = _ask(copy.view(np.uint16) if bf16 else copy, max_version)
    described, header = _open(capsule)
    if bf16:
        described.code = _BFLOAT
    if header:
        header.flags |= _IS_COPIED
    return capsule


def _host_capsule(producer: Any) -> Any:
    came = type(producer).__name__
    if not hasattr(producer, "__dlpack__") or not hasattr(producer, "__dlpack_device__"):
        raise ArgumentTypeError(f"from_dlpack: x is {came}; give an array with __dlpack__, or use tensor()")
    if hasattr(producer, "resolve_neg"):
        # DLPack knows nothing of the flag with which PyTorch puts off a negation.
        producer = producer.resolve_neg()
    try:
        if producer.__dlpack_device__()[0] in _HOST_MEMORY:
            return _ask(producer, _VERSION)
        came += " on another device"
        return producer.__dlpack__(max_version=_VERSION, dl_device=HOST)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DLPackError(f"from_dlpack: x, a {came}, gave no values in host memory: {error}") from error


def borrow(producer: Any) -> Array:
    """A read-only view of a producer's values, or of its host copy of them."""
    capsule = _host_capsule(producer)
    given, _ = _open(capsule)
    if given.device_type not in _HOST_MEMORY:
        raise DLPackError(f"from_dlpack: x stays on device type {given.device_type}; move it to the host")
    if given.lanes != 1 or (given.code, given.bits) not in _TYPES:
        raise ArgumentTypeError(
            f"from_dlpack: x has DLPack's type {given.code} with {given.lanes} x {given.bits} bits; "
            "give floats of 16 to 64 bits, integers or booleans"
        )
    dtype, axes = np.dtype(_TYPES[given.code, given.bits]), range(given.ndim)
    shape = tuple([given.shape[axis] for axis in axes])
    if 0 in shape:
        values = np.empty(shape, dtype)
    elif not given.data:
        raise DLPackError(f"from_dlpack: x has shape {shape} but no memory; give an array that holds values")
    else:
        interface = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (given.data + given.byte_offset, True),
            "strides": tuple([given.strides[i] * dtype.itemsize for i in axes]) if given.strides else None,
        }
        # The capsule stays unused, so it frees the memory itself when the view lets go of it.
        values = np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule))
    return values.view(BF16.numpy) if given.code == _BFLOAT else values
