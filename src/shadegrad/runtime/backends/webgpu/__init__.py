"""The WebGPU backend: WGSL through wgpu-native, on Vulkan, Metal, D3D12 or OpenGL."""

from shadegrad.runtime.backends.webgpu.discovery import adapters

__all__ = ["adapters"]
