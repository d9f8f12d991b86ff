"""Vulkan's C API through cffi: structs, constants, entry points and result codes."""

import functools
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shadegrad.core.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError
from shadegrad.runtime.backends.failures import AFTER_A_LOSS

Handle = Any
Struct = Any


def _declarations() -> Any:
    """The `vulkan` package's cffi declarations.

    Importing the package would open a loader, and fail on Android, under Homebrew or without a driver.
    """
    package = importlib.util.find_spec("vulkan")
    if package and package.origin:
        path = Path(package.origin).with_name("_vulkancache.py")
        spec = importlib.util.spec_from_file_location("_vulkancache", path)
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module.ffi
    raise NoDeviceError("The Vulkan backend needs the `vulkan` package: pip install vulkan")


ffi = _declarations()
NULL = ffi.NULL
WHOLE_SIZE = (1 << 64) - 1
VERSION_1_1 = 1 << 22 | 1 << 12
VERSION_1_3 = 1 << 22 | 3 << 12


class _Constants:
    def __getattr__(self, name: str) -> int:
        value: int = ffi.integer_const(f"VK_{name}")
        setattr(self, name, value)
        return value


VK = _Constants()


class Functions:
    """The entry points of an instance or a device, looked up on first use."""

    def __init__(self, lookup: Callable[[Handle, bytes], Any], owner: Handle) -> None:
        self._lookup = lookup
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        address = self._lookup(self._owner, f"vk{name}".encode())
        if not address:
            raise AttributeError(f"the Vulkan driver has no vk{name}")
        function = ffi.cast(f"PFN_vk{name}", address)
        setattr(self, name, function)
        return function


@functools.cache
def _structure_type(name: str) -> int:
    words = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    # Vulkan keeps the names of types whole.
    words = re.sub(r"(?:(?<=Float)|(?<=Int))_(?=\d)|(?<=\d)_(?=Bit)", "", words)
    value: int = getattr(VK, f"STRUCTURE_TYPE_{words.upper()}")
    return value


def struct(name: str, **fields: Any) -> Struct:
    """A pointer to a new `Vk<name>` with its `sType` set, which keeps alive what its fields point to."""
    pointer = ffi.new(f"Vk{name} *", fields)
    if hasattr(pointer, "sType"):
        pointer.sType = _structure_type(name)
    return ffi.gc(pointer, lambda _: fields)


def strings(texts: list[str]) -> Any:
    """A `char *[]` that keeps its strings alive."""
    items = [ffi.new("char[]", text.encode()) for text in texts]
    return ffi.gc(ffi.new("char *[]", items), lambda _: items)


def text(characters: Any) -> str:
    return bytes(ffi.string(characters)).decode(errors="replace")


def listed(item_type: str, function: Callable[..., int | None], *arguments: Any) -> list[Any]:
    """The items of a call that is made twice, first for their count."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0, f"list {item_type}")
    items = ffi.new(f"{item_type}[]", count[0])
    for item in items:
        if hasattr(item, "sType"):
            item.sType = _structure_type(item_type.removeprefix("Vk"))
    check(function(*arguments, count, items) or 0, f"list {item_type}")
    if ffi.typeof(item_type).kind == "pointer":
        return list(items[0 : count[0]])
    # An element of an array does not keep the array alive.
    return [ffi.new(f"{item_type} *", item) for item in items[0 : count[0]]]


def check(result: int, action: str) -> None:
    """Raise the error that stands for a negative `VkResult`."""
    if result >= 0:
        return
    message = f"Vulkan could not {action}: {ffi.string(ffi.cast('VkResult', result))}"
    if result == VK.ERROR_DEVICE_LOST:
        raise DeviceLostError(f"{message}. {AFTER_A_LOSS}")
    if result in (
        VK.ERROR_OUT_OF_DEVICE_MEMORY,
        VK.ERROR_OUT_OF_HOST_MEMORY,
        VK.ERROR_OUT_OF_POOL_MEMORY,
        VK.ERROR_TOO_MANY_OBJECTS,
    ):
        raise OutOfMemoryError(message)
    raise DeviceError(message)
