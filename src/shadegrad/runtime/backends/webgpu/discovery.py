"""Lists wgpu's adapters, each device once."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shadegrad.core import systems
from shadegrad.core.errors import NoDeviceError
from shadegrad.core.limits import BASELINE_FEATURES, Limits
from shadegrad.runtime.backends.base import Adapter, Kind
from shadegrad.runtime.backends.mesa import without_wayland_noise
from shadegrad.runtime.backends.webgpu.backend import WebGPUBackend
from shadegrad.runtime.backends.webgpu.device import optional_features
from shadegrad.runtime.backends.webgpu.native import Handle, Native, load

INSTALL_HINT = systems.pick(
    linux="Install a Vulkan driver for your GPU (Debian and Ubuntu: `apt install libvulkan1 "
    "mesa-vulkan-drivers`, which includes a CPU driver).",
    macos="Metal is built into macOS, but virtual machines may lack it.",
    windows="Install the current driver from your GPU's maker.",
    android="Use the Vulkan backend.",
)
APIS = ("Metal", "Vulkan", "D3D12", "OpenGL", "OpenGLES")
"""Best first. On D3D12 wgpu usually finds only the old FXC compiler, which has no subgroups."""
# wgpu.h writes these flags as shifts, which cffi does not evaluate.
VULKAN, OPENGL, METAL, D3D12 = 1, 2, 4, 8
DISCARD_LABELS = 4
KINDS: dict[str, Kind] = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}


class Candidate(NamedTuple):
    adapter: Adapter
    api: str
    device_id: int


def adapters() -> list[Adapter]:
    native = load()
    found = _candidates(native, VULKAN | METAL | D3D12)
    # Probing OpenGL is slow and noisy, so it needs a reason: nothing else, or a GPU that Vulkan missed.
    only_software = all(candidate.adapter.kind == "software" for candidate in found)
    if not found or (only_software and any(Path("/dev/dri").glob("renderD*"))):
        found += tuple(
            candidate
            for candidate in _candidates(native, OPENGL)
            if not (found and candidate.adapter.limits.software)
        )
    if not found:
        raise NoDeviceError(f"WebGPU found no device that runs compute shaders. {INSTALL_HINT}")
    return without_duplicates(found)


def without_duplicates(found: Sequence[Candidate]) -> list[Adapter]:
    """Each model of device on its best API only, which keeps two cards of one model apart."""

    def outranks(one: Candidate, other: Candidate) -> bool:
        same_model = one.adapter.name == other.adapter.name or (
            (one.adapter.vendor_id, one.device_id) == (other.adapter.vendor_id, other.device_id)
        )
        return same_model and APIS.index(one.api) < APIS.index(other.api)

    return [item.adapter for item in found if not any(outranks(other, item) for other in found)]


@functools.cache
def _candidates(native: Native, apis: int) -> tuple[Candidate, ...]:
    """The adapters of a new instance, which lives as long as the process."""
    ffi, lib = native.ffi, native.lib
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = apis
    extras.flags = DISCARD_LABELS
    descriptor = ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras.chain)})
    with without_wayland_noise():
        instance = lib.wgpuCreateInstance(descriptor)
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL))
    if len(handles):
        lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    described = (_describe(native, handle) for handle in handles)
    # OpenGL before 4.3 and OpenGL ES before 3.1 have no compute shaders.
    return tuple(item for item in described if item.api in APIS and item.adapter.limits.invocations)


def _describe(native: Native, handle: Handle) -> Candidate:
    ffi, lib = native.ffi, native.lib
    info = ffi.new("WGPUAdapterInfo *")
    lib.wgpuAdapterGetInfo(handle, info)
    api = ffi.string(ffi.cast("WGPUBackendType", info.backendType)).removeprefix("WGPUBackendType_")
    adapter_type = ffi.string(ffi.cast("WGPUAdapterType", info.adapterType)).removeprefix("WGPUAdapterType_")
    kind = KINDS.get(adapter_type, "other")
    # wgpu-native puts the driver's name under `vendor` and its version under `description`.
    name, driver, details = native.text(info.device), native.text(info.vendor), native.text(info.description)
    lib.wgpuAdapterInfoFreeMembers(info[0])

    features = {
        feature
        for feature, code in optional_features(native).items()
        if lib.wgpuAdapterHasFeature(handle, code) & 0xFF
    }
    if hasattr(lib, "wgpuDeviceCreateShaderModuleTrusted"):
        features.add("unbounded_loops")
    if api == "Vulkan":
        # Elsewhere wgpu spells the built-in out in ordinary arithmetic, which gains nothing.
        features.add("packed_dots")
    reported = ffi.new("WGPULimits *")
    lib.wgpuAdapterGetLimits(handle, reported)
    limits = Limits(
        invocations=min(reported.maxComputeInvocationsPerWorkgroup, reported.maxComputeWorkgroupSizeX),
        shared_bytes=reported.maxComputeWorkgroupStorageSize,
        groups=reported.maxComputeWorkgroupsPerDimension,
        groups_yz=reported.maxComputeWorkgroupsPerDimension,
        invocations_z=reported.maxComputeWorkgroupSizeZ,
        binding_bytes=reported.maxStorageBufferBindingSize,
        binding_alignment=reported.minStorageBufferOffsetAlignment,
        buffer_bytes=reported.maxBufferSize,
        storage_buffers=reported.maxStorageBuffersPerShaderStage,
        # The subgroup size stays unknown: the range in the adapter's info is a placeholder.
        features=BASELINE_FEATURES | features,
        software=kind == "software",
    )
    adapter = Adapter(
        name=name,
        kind=kind,
        vendor_id=info.vendorID,
        driver=details if details.startswith("Mesa") else f"{driver} {details}".strip() or api,
        limits=limits,
        open=functools.partial(WebGPUBackend, native, handle),
        device_id=info.deviceID,
    )
    return Candidate(adapter, api, info.deviceID)
