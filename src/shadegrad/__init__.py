"""Compute shaders on Vulkan and WebGPU, with the kernels to run and train language models."""

from shadegrad import optim
from shadegrad.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CaptureError,
    CompilerError,
    DataError,
    DeviceError,
    DeviceLostError,
    DLPackError,
    Error,
    ForkError,
    GradientError,
    LimitError,
    ModelError,
    NoDeviceError,
    OutOfMemoryError,
    OutOfRangeError,
    ShaderError,
    TrainingError,
)
from shadegrad.ops import known_answers as _known_answers  # noqa: F401 (registers its checks)
from shadegrad.ops.add_id import add_id
from shadegrad.ops.arange import arange
from shadegrad.ops.attention.backward import attention_backward
from shadegrad.ops.attention.cache import write_cache
from shadegrad.ops.attention.forward import attention
from shadegrad.ops.compare import isfinite, isinf, isnan
from shadegrad.ops.concatenate import concatenate, split, stack
from shadegrad.ops.cross_entropy import cross_entropy, cross_entropy_backward
from shadegrad.ops.cumsum import cumsum
from shadegrad.ops.embedding import embedding
from shadegrad.ops.extremes import all, any, argmax, argmin, max, min
from shadegrad.ops.fill import full, full_like, ones, ones_like, zeros, zeros_like
from shadegrad.ops.frequencies import llama3_frequencies, rope_frequencies, yarn_frequencies
from shadegrad.ops.gather import gather, take_along_axis
from shadegrad.ops.geglu import geglu, geglu_backward
from shadegrad.ops.layer_norm import layer_norm, layer_norm_backward
from shadegrad.ops.linear_attention.convolution import causal_conv1d
from shadegrad.ops.linear_attention.delta_rule import gated_delta_rule
from shadegrad.ops.linear_cross_entropy import linear_cross_entropy
from shadegrad.ops.linear_id import linear_id
from shadegrad.ops.log_softmax import log_softmax, logsumexp
from shadegrad.ops.matmul import linear, matmul, out_prod
from shadegrad.ops.norm import rms_norm, rms_norm_backward
from shadegrad.ops.random import dropout, rand, randn
from shadegrad.ops.reduce import mean, sum
from shadegrad.ops.reglu import reglu, reglu_backward
from shadegrad.ops.rope import rope, rope_backward
from shadegrad.ops.routing import route_experts, top_k
from shadegrad.ops.sample import sample
from shadegrad.ops.select import clip, maximum, minimum, where
from shadegrad.ops.softmax import softmax, softmax_backward
from shadegrad.ops.swiglu import swiglu, swiglu_backward, swiglu_oai, swiglu_oai_backward
from shadegrad.ops.take import take
from shadegrad.ops.triangle import tril, triu
from shadegrad.ops.unary import (
    abs,
    cos,
    exp,
    gelu,
    log,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
)
from shadegrad.ops.variance import std, var
from shadegrad.runtime.capture.plan import capture
from shadegrad.runtime.creation import from_blocks, from_dlpack, from_nbits, quantize, tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.discovery import device, devices
from shadegrad.runtime.generator import seed
from shadegrad.runtime.profiler import profile
from shadegrad.runtime.recompute import recompute
from shadegrad.runtime.saving import load, save
from shadegrad.runtime.settings import precision, schedule
from shadegrad.runtime.tape.no_grad import no_grad
from shadegrad.runtime.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CaptureError",
    "CompilerError",
    "DLPackError",
    "DataError",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "Error",
    "ForkError",
    "GradientError",
    "LimitError",
    "ModelError",
    "NoDeviceError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ShaderError",
    "Tensor",
    "TrainingError",
    "abs",
    "add_id",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "attention",
    "attention_backward",
    "capture",
    "causal_conv1d",
    "clip",
    "concatenate",
    "cos",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "device",
    "devices",
    "dropout",
    "embedding",
    "exp",
    "from_blocks",
    "from_dlpack",
    "from_nbits",
    "full",
    "full_like",
    "gated_delta_rule",
    "gather",
    "geglu",
    "geglu_backward",
    "gelu",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_cross_entropy",
    "linear_id",
    "llama3_frequencies",
    "load",
    "log",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "out_prod",
    "precision",
    "profile",
    "quantize",
    "rand",
    "randn",
    "recompute",
    "reglu",
    "reglu_backward",
    "relu",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "rope_frequencies",
    "route_experts",
    "rsqrt",
    "sample",
    "save",
    "schedule",
    "seed",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softmax_backward",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "std",
    "sum",
    "swiglu",
    "swiglu_backward",
    "swiglu_oai",
    "swiglu_oai_backward",
    "take",
    "take_along_axis",
    "tanh",
    "tensor",
    "top_k",
    "tril",
    "triu",
    "var",
    "where",
    "write_cache",
    "yarn_frequencies",
    "zeros",
    "zeros_like",
]
