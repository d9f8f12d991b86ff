"""Compute shaders on Vulkan and WebGPU, with the kernels to run and train language models."""

from shadegrad.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompilerError,
    DeviceError,
    DeviceLostError,
    Error,
    ForkError,
    LimitError,
    NoDeviceError,
    OutOfMemoryError,
    OutOfRangeError,
    ShaderError,
)
from shadegrad.ops.attention.backward import attention_backward
from shadegrad.ops.attention.cache import write_cache
from shadegrad.ops.attention.forward import attention
from shadegrad.ops.cross_entropy import cross_entropy, cross_entropy_backward
from shadegrad.ops.geglu import geglu, geglu_backward
from shadegrad.ops.matmul import linear, matmul, out_prod
from shadegrad.ops.softmax import softmax, softmax_backward
from shadegrad.runtime.creation import from_blocks, quantize, tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.discovery import device, devices
from shadegrad.runtime.settings import precision, schedule
from shadegrad.runtime.tensor import Tensor

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CompilerError",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "Error",
    "ForkError",
    "LimitError",
    "NoDeviceError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ShaderError",
    "Tensor",
    "attention",
    "attention_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "device",
    "devices",
    "from_blocks",
    "geglu",
    "geglu_backward",
    "linear",
    "matmul",
    "out_prod",
    "precision",
    "quantize",
    "schedule",
    "softmax",
    "softmax_backward",
    "tensor",
    "write_cache",
]
