"""wgpu-native's C API, through the cffi layer of the `wgpu` package.

The package's own classes cost several times more for each dispatch, and run a polling thread.
"""

import functools
import importlib
from typing import Any

from shadegrad.core.errors import NoDeviceError

Handle = Any


class Native:
    def __init__(self, ffi: Any, lib: Any) -> None:
        self.ffi = ffi
        self.lib = lib

    def text(self, view: Any) -> str:
        """The content of a `WGPUStringView`."""
        return bytes(self.ffi.unpack(view.data, view.length)).decode(errors="replace") if view.data else ""


@functools.cache
def load() -> Native:
    try:
        module = importlib.import_module("wgpu.backends.wgpu_native._ffi")
    except (ImportError, OSError, RuntimeError) as error:
        raise NoDeviceError(
            f"wgpu-native cannot be loaded: {error}\nRun `pip install wgpu`. Where it has no wheel, as on "
            "Android, use the Vulkan backend or point WGPU_LIB_PATH at a build of wgpu-native."
        ) from error
    return Native(module.ffi, module.lib)
