"""Pipelines, their layouts and the cache of bind groups."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from shadegrad.core.errors import DeviceError, DeviceLostError, OutOfMemoryError, ShaderError
from shadegrad.runtime.backends.base import MAX_PARAMS_BYTES
from shadegrad.runtime.backends.webgpu.device import Device
from shadegrad.runtime.backends.webgpu.native import Handle

CACHED_GROUPS = 16384
KEEP_BOUNDS_CHECKS = 1


@dataclass(eq=False, slots=True)
class Buffer:
    handle: Handle
    group_keys: set[Any] = field(default_factory=set)
    """The cached bind groups that refer to it."""


Bindings = tuple[tuple[Buffer, int, int], ...]


class Layout:
    """What all pipelines with one pattern of writable bindings share."""

    def __init__(self, device: Device, writable: tuple[bool, ...], params: Handle) -> None:
        self._device, self._params = device, params
        ffi, lib = device.native.ffi, device.native.lib
        kinds = [
            {"type": lib.WGPUBufferBindingType_Storage if item else lib.WGPUBufferBindingType_ReadOnlyStorage}
            for item in writable
        ]
        kinds.append(
            {
                "type": lib.WGPUBufferBindingType_Uniform,
                "hasDynamicOffset": 1,
                "minBindingSize": MAX_PARAMS_BYTES,
            }
        )
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [
                {"binding": index, "visibility": lib.WGPUShaderStage_Compute, "buffer": kind}
                for index, kind in enumerate(kinds)
            ],
        )
        self._group_layout = lib.wgpuDeviceCreateBindGroupLayout(
            device.handle,
            ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(kinds), "entries": entries}),
        )
        layouts = ffi.new("WGPUBindGroupLayout *", self._group_layout)
        self.handle = lib.wgpuDeviceCreatePipelineLayout(
            device.handle,
            ffi.new(
                "WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 1, "bindGroupLayouts": layouts}
            ),
        )
        device.own("BindGroupLayout", self._group_layout)
        device.own("PipelineLayout", self.handle)
        device.check()
        self._entries = ffi.new("WGPUBindGroupEntry[]", len(kinds))
        self._descriptor = ffi.new(
            "WGPUBindGroupDescriptor *",
            {"layout": self._group_layout, "entryCount": len(kinds), "entries": self._entries},
        )

    def bind(self, bindings: Bindings, params: Handle | None = None) -> Handle:
        """A bind group with these bindings, and the parameters of batches unless others are given."""
        device, null = self._device, self._device.native.ffi.NULL
        for index, (buffer, offset, nbytes) in enumerate(bindings):
            self._entries[index] = (null, index, buffer.handle, offset, nbytes)
        self._entries[len(bindings)] = (null, len(bindings), params or self._params, 0, MAX_PARAMS_BYTES)
        return device.checked(
            "BindGroup", device.native.lib.wgpuDeviceCreateBindGroup(device.handle, self._descriptor)
        )


@dataclass(eq=False, slots=True)
class Pipeline:
    handle: Handle
    layout: Layout


def create_pipeline(device: Device, wgsl: bytes | str, layout: Layout, unbounded_loops: bool) -> Pipeline:
    ffi, lib = device.native.ffi, device.native.lib
    encoded = wgsl.encode() if isinstance(wgsl, str) else wgsl
    code, entry_point = ffi.new("char[]", encoded), ffi.new("char[]", b"main")
    source = ffi.new(
        "WGPUShaderSourceWGSL *",
        {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": (code, len(encoded))},
    )
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source.chain)})
    try:
        if unbounded_loops:
            module = lib.wgpuDeviceCreateShaderModuleTrusted(device.handle, descriptor, KEEP_BOUNDS_CHECKS)
        else:
            module = lib.wgpuDeviceCreateShaderModule(device.handle, descriptor)
        device.checked("ShaderModule", module)
        stage = {"module": module, "entryPoint": (entry_point, len(b"main"))}
        handle = lib.wgpuDeviceCreateComputePipeline(
            device.handle,
            ffi.new("WGPUComputePipelineDescriptor *", {"layout": layout.handle, "compute": stage}),
        )
        device.release("ShaderModule", module)
        return Pipeline(device.checked("ComputePipeline", handle), layout)
    except (OutOfMemoryError, DeviceLostError):
        raise
    except DeviceError as error:
        raise ShaderError(str(error)) from None


class BindGroupCache:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._groups: OrderedDict[tuple[Layout, Bindings], Handle] = OrderedDict()

    def __len__(self) -> int:
        return len(self._groups)

    def get(self, layout: Layout, bindings: Bindings) -> Handle:
        key = layout, bindings
        group = self._groups.get(key)
        if group is not None:
            self._groups.move_to_end(key)
            return group
        if len(self._groups) >= CACHED_GROUPS:
            self._drop(next(iter(self._groups)))
        group = self._groups[key] = layout.bind(bindings)
        for buffer, _, _ in bindings:
            buffer.group_keys.add(key)
        return group

    def forget(self, buffer: Buffer) -> None:
        for key in list(buffer.group_keys):
            self._drop(key)

    def _drop(self, key: tuple[Layout, Bindings]) -> None:
        for buffer, _, _ in key[1]:
            buffer.group_keys.discard(key)
        self._device.release("BindGroup", self._groups.pop(key))
