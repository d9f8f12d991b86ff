"""Lists devices and picks one."""

import importlib
import os
import re
import sys
import threading
from contextlib import suppress
from functools import cache
from itertools import pairwise

from shadegrad.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompilerError,
    DeviceError,
    NoDeviceError,
    OutOfMemoryError,
    ShaderError,
)
from shadegrad.core.limits import STORAGE_BUFFER_FLOOR
from shadegrad.core.profiles import profile
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.device import Device
from shadegrad.runtime.gpus import each_once, with_vulkan_facts
from shadegrad.runtime.process import refuse_if_forked, uses_driver
from shadegrad.runtime.quirks import mesa_version
from shadegrad.shaders import glslang

BACKENDS = ("vulkan", "webgpu", "kompute")
"""In order of preference."""
OPTIONAL_BACKENDS = ("kompute",)
_KINDS = ("discrete", "integrated", "virtual", "other", "software")
_SPEC = re.compile(r"(\w+)(?::(\d+))?(?:@(.+))?")

_lock = threading.RLock()
_found: dict[str, list[Device]] = {}
_held: dict[tuple[Device, str], Device] = {}


def backend_devices(backend: str) -> list[Device]:
    """A backend's usable devices, best first, or an error that says what is missing."""
    if backend not in BACKENDS:
        raise ArgumentError(f"device: there is no backend {backend!r}; use one of {', '.join(BACKENDS)}")
    refuse_if_forked()
    with _lock:
        if backend not in _found:
            if backend != "webgpu":
                glslang.find()
            adapters = _adapters(backend)
            if backend == "webgpu" and any(adapter.kind != "software" for adapter in adapters):
                # Metal and Direct3D may have no Vulkan driver beside them.
                with suppress(DeviceError):
                    adapters = with_vulkan_facts(adapters, _adapters("vulkan"))
            _found[backend] = [Device(f"{backend}:{i}", found) for i, found in enumerate(rank(adapters))]
        return _found[backend]


def _adapters(backend: str) -> list[Adapter]:
    adapters: list[Adapter] = importlib.import_module(f"shadegrad.runtime.backends.{backend}").adapters()
    uses_driver(adapters)
    return adapters


def rank(adapters: list[Adapter]) -> list[Adapter]:
    """Real GPUs first; of software drivers, the newest lavapipe, which is several times the fastest."""
    usable = [adapter for adapter in adapters if adapter.limits.storage_buffers >= STORAGE_BUFFER_FLOOR]
    if not usable:
        counts = ", ".join(f"{adapter.name} has {adapter.limits.storage_buffers}" for adapter in adapters)
        raise NoDeviceError(f"shadegrad needs {STORAGE_BUFFER_FLOOR} storage buffers per shader; {counts}")
    usable.sort(key=lambda adapter: mesa_version(adapter) if adapter.kind == "software" else (), reverse=True)
    return sorted(each_once(usable), key=lambda adapter: _KINDS.index(adapter.kind))


def survey() -> tuple[list[Device], dict[str, str]]:
    """Every usable device, best first, and why each backend that has none has none."""
    found, missing = [], {}
    for backend in BACKENDS:
        try:
            found += backend_devices(backend)
        except (NoDeviceError, CompilerError) as error:
            missing[backend] = str(error)
    return sorted(found, key=lambda found_device: _KINDS.index(found_device.kind)), missing


def devices() -> list[Device]:
    """Every usable device, best first. `shadegrad devices` says what the missing backends need."""
    return survey()[0]


def spec_from_environment() -> str | None:
    return os.environ.get("SHADEGRAD_DEVICE", "").strip() or None


def device(spec: str | Device | None = None, *, limits: str | None = None) -> Device:
    """The device for a spec such as "vulkan", "webgpu:1" or "vulkan@adreno-830".

    None means `SHADEGRAD_DEVICE`, else the best one that opens. `limits` holds it to a named profile.
    """
    if spec is None:
        spec = spec_from_environment() or _best()
    if isinstance(spec, str):
        spec = _parse(spec)
    if not isinstance(spec, Device):
        raise ArgumentTypeError(
            f"device: got {spec!r}; give a Device or a spec such as 'vulkan' or 'webgpu:1'"
        )
    if limits is None:
        return spec
    held_to, label, base = profile(limits), limits.lower(), spec._base or spec
    return _held.setdefault((base, label), base._hold_to(label, held_to))


def _parse(spec: str) -> Device:
    parts = _SPEC.fullmatch(spec.strip().lower())
    if not parts:
        raise ArgumentError(f"device: cannot read {spec!r}; write a spec such as 'vulkan' or 'webgpu:1'")
    found, index = backend_devices(parts[1]), int(parts[2] or 0)
    if index >= len(found):
        names = ", ".join(f"{each.spec} ({each.name})" for each in found)
        raise NoDeviceError(f"device: there is no {parts[1]}:{index}; there is {names}")
    return device(found[index], limits=parts[3])


@cache
def _best() -> Device:
    found, missing = survey()
    if not found:
        raise NoDeviceError("\n".join(["no usable device", *(f"{k}: {v}" for k, v in missing.items())]))
    for each, following in pairwise(found):
        # A software driver never stands in for a GPU that fails.
        if following.kind == "software" or _opens(each, following):
            return each
    return found[-1]


def _opens(gpu: Device, following: Device) -> bool:
    """A GPU that fails through one API may work through another. One that is only full is not passed over."""
    try:
        return bool(gpu.limits)
    except OutOfMemoryError:
        raise
    except (DeviceError, ShaderError) as error:
        instead = f"{following.spec} ({following.name})"
        print(f"shadegrad: trying {instead}, as {gpu.spec} does not open: {error}", file=sys.stderr)
        return False
