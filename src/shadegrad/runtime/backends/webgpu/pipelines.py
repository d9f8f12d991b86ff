"""Pipelines, their layouts and their bind groups."""

import re
from dataclasses import dataclass
from functools import partial

from shadegrad.core.errors import LimitError
from shadegrad.core.module import ParamLayout
from shadegrad.runtime.backends.base import Bindings
from shadegrad.runtime.backends.failures import blaming_the_shader
from shadegrad.runtime.backends.params import UNIFORM_BYTES
from shadegrad.runtime.backends.webgpu.device import WgpuDevice
from shadegrad.runtime.backends.webgpu.native import Handle

KEEP_BOUNDS_CHECKS = 1
_BROWSERS_ONLY = re.compile(r"(?<!@)\bdiagnostic *\( *\w+ *, *subgroup_uniformity *\) *;")
"""wgpu prints a complaint about this rule, which it does not have."""
_ENABLE = re.compile(r"(?:^|(?<=;)|(?<=\*/))[ \t]*enable\s+([\w\s,]+);", re.MULTILINE)


@dataclass(eq=False, slots=True)
class Buffer:
    """wgpu gives a freed handle's address to later buffers, so a handle alone is no identity."""

    handle: Handle


class Layout:
    """What all pipelines with one pattern of writable bindings and one layout of parameters share."""

    def __init__(self, device: WgpuDevice, writable: tuple[bool, ...], params: ParamLayout) -> None:
        self._device, self.uniforms = device, params.uniforms
        ffi, lib = device.native.ffi, device.native.lib
        kinds = [
            {"type": lib.WGPUBufferBindingType_Storage if item else lib.WGPUBufferBindingType_ReadOnlyStorage}
            for item in writable
        ]
        kinds += [
            {
                "type": lib.WGPUBufferBindingType_Uniform,
                "hasDynamicOffset": 1,
                "minBindingSize": UNIFORM_BYTES - offset,
            }
            for offset in self.uniforms
        ]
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

    def bind(self, bindings: Bindings, params: Buffer) -> Handle:
        device, null = self._device, self._device.native.ffi.NULL
        for index, (buffer, offset, nbytes) in enumerate(bindings):
            self._entries[index] = (null, index, buffer.handle, offset, nbytes)
        for index, offset in enumerate(self.uniforms, len(bindings)):
            self._entries[index] = (null, index, params.handle, offset, UNIFORM_BYTES - offset)
        return device.checked(
            "BindGroup", device.native.lib.wgpuDeviceCreateBindGroup(device.handle, self._descriptor)
        )

    def release(self, group: Handle) -> None:
        self._device.release("BindGroup", group)


@dataclass(eq=False, slots=True)
class Pipeline:
    handle: Handle
    layout: Layout


def _enabled(device: WgpuDevice, directive: re.Match[str]) -> str:
    """Without `subgroups`, which browsers require there and wgpu refuses."""
    names = [name for name in re.findall(r"\w+", directive[1]) if name != "subgroups"]
    if "f16" in names and not device.has_f16:
        raise LimitError("needs f16, which the device lacks")
    return f"enable {', '.join(names)};" * bool(names) + "\n" * directive[0].count("\n")


def create_pipeline(device: WgpuDevice, wgsl: bytes | str, layout: Layout, unbounded_loops: bool) -> Pipeline:
    ffi, lib = device.native.ffi, device.native.lib
    if isinstance(wgsl, str):
        wgsl = _ENABLE.sub(partial(_enabled, device), _BROWSERS_ONLY.sub("", wgsl))
    encoded = wgsl.encode() if isinstance(wgsl, str) else wgsl
    code, entry_point = ffi.new("char[]", encoded), ffi.new("char[]", b"main")
    source = ffi.new(
        "WGPUShaderSourceWGSL *",
        {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": (code, len(encoded))},
    )
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source.chain)})
    with blaming_the_shader():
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
