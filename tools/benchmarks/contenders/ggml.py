"""ggml's Vulkan backend, through ctypes. The signatures are those of ggml.h and ggml-backend.h."""

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from .. import row_ops
from .. import workloads as w
from ..contender import MissingError, Prepared, UnsupportedError
from ..data import Array, Blocks, Inputs, ggml_type
from ..device import PhysicalDevice

PRECISION_F32 = 10
ROPE_NEOX = 2
CONTEXT_BYTES = 8 << 20
"""Holds only the descriptions of a few thousand tensors, and one graph."""
TYPES = {np.dtype(np.float32): "f32", np.dtype(np.float16): "f16", np.dtype(np.int32): "i32"}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


POINTER = c_void_p
SIGNATURES = {
    "version": (c_char_p, []),
    "commit": (c_char_p, []),
    "init": (POINTER, [InitParams]),
    "free": (None, [POINTER]),
    "nbytes": (c_size_t, [POINTER]),
    "set_param": (None, [POINTER]),
    "new_tensor": (POINTER, [POINTER, c_int, c_int, ctypes.POINTER(c_int64)]),
    "new_graph": (POINTER, [POINTER]),
    "build_forward_expand": (None, [POINTER] * 2),
    "flash_attn_ext_add_sinks": (None, [POINTER] * 2),
    "flash_attn_ext_set_prec": (None, [POINTER, c_int]),
    "backend_vk_init": (POINTER, [c_size_t]),
    "backend_supports_op": (c_bool, [POINTER] * 2),
    "backend_alloc_ctx_tensors": (POINTER, [POINTER] * 2),
    "backend_buffer_free": (None, [POINTER]),
    "backend_tensor_set": (None, [POINTER, POINTER, c_size_t, c_size_t]),
    "backend_tensor_get": (None, [POINTER, POINTER, c_size_t, c_size_t]),
    "backend_tensor_copy": (None, [POINTER] * 2),
    "backend_graph_compute_async": (c_int, [POINTER] * 2),
    "backend_synchronize": (None, [POINTER]),
}

Op = Callable[..., c_void_p]
"""Adds a node: takes ggml's name for it, then tensors, ints and floats as its C function does."""


def _rope(name: str, op: Op, heads: c_void_p, positions: c_void_p) -> c_void_p:
    unscaled = (float(row_ops.ROPE_BASE), 1.0, 0.0, 1.0, 0.0, 0.0)
    return op(name, heads, positions, None, row_ops.HEAD, ROPE_NEOX, 0, *unscaled)


GRAPHS: dict[str, str | Callable[..., c_void_p]] = {
    "copy": "cont",
    "softmax": "soft_max",
    "softmax_backward": lambda op, grad, y: op("soft_max_ext_back", grad, y, 1.0, 0.0),
    # Its Vulkan backend fuses the two.
    "rms_norm": lambda op, x, weight: op("mul", op("rms_norm", x, row_ops.EPS), weight),
    # The gradient comes first, here and in the loss, whatever the comments in ggml.h say.
    "rms_norm_backward": lambda op, grad, x: op("rms_norm_back", grad, x, row_ops.EPS),
    "cross_entropy_backward": lambda op, x, labels, grad: op("cross_entropy_loss_back", grad, x, labels),
    "rope": partial(_rope, "rope_ext"),
    "rope_backward": partial(_rope, "rope_ext_back"),
    **{name: f"{name}_split" for name in ("geglu", "geglu_erf", "geglu_quick", "swiglu")},
    "swiglu_oai": lambda op, gate, up: op("swiglu_oai", gate, up, 1.702, 7.0),
    "embedding": lambda op, ids, table: op("get_rows", table, ids),
    "write_cache": "set_rows",
    "adamw": "opt_step_adamw",
    "sum": "sum_rows",
    "top_k": lambda op, x: op("top_k", x, row_ops.TOP),
    "astype_f16": lambda op, x: op("cast", x, int(ggml_type("f16"))),
    "concatenate": lambda op, x, y: op("concat", x, y, 0),
    "scale": lambda op, x: op("scale", x, 2.5),
    "square": "sqr",
    "clip": lambda op, x: op("clamp", x, -1.0, 1.0),
    **{name: name for name in ("add_id", "mean", "argmax", "add", "sub", "mul", "div", "exp", "log")},
    **{name: name for name in ("sqrt", "tanh", "sigmoid", "silu", "gelu", "relu", "abs")},
    **dict.fromkeys(("matmul", "linear"), lambda op, x, weight: op("mul_mat", weight, x)),
    "out_prod": lambda op, x, weight: op("out_prod", weight, x),
    "linear_id": lambda op, x, weight, ids: op("mul_mat_id", weight, x, ids),
}
"""ggml's name where it takes the inputs in their order."""


def _its_inputs(workload: w.Workload, inputs: Inputs) -> Inputs:
    """What it needs beyond the others, or in another layout. None of this is timed."""
    match workload:
        case w.Matmul():
            return inputs | {"weight": inputs["weight"].T.copy()}
        case w.Attention() if workload.causal or workload.window:
            return inputs | {"mask": workload.mask(np.float16(0), np.float16(-np.inf)).copy()}
        case row_ops.Rows(op="cross_entropy_backward"):
            return inputs | {"grad": np.ones(1, np.float32)}
        case row_ops.Rows(op="adamw"):
            settings = [
                row_ops.LR,
                *row_ops.BETAS,
                row_ops.EPS,
                row_ops.DECAY,
                *(1 / (1 - beta) for beta in row_ops.BETAS),
            ]
            zeros = np.zeros_like(inputs["x"])
            return inputs | {"m": zeros, "v": zeros, "settings": np.array(settings, np.float32)}
    return inputs


class Ggml:
    def __init__(self, device: PhysicalDevice) -> None:
        if not os.environ.get("GGML_LIBDIR"):
            raise MissingError("GGML_LIBDIR does not name a folder with libggml-vulkan.so")
        os.environ.update(device.for_ggml)
        try:
            # The symbols of libggml-base, on which it depends, are found through this handle too.
            self.library = ctypes.CDLL(str(Path(os.environ["GGML_LIBDIR"], "libggml-vulkan.so")))
        except OSError as error:
            raise MissingError(str(error)) from error
        self.ggml = SimpleNamespace(**{name: self.library[f"ggml_{name}"] for name in SIGNATURES})
        for name, function in vars(self.ggml).items():
            function.restype, function.argtypes = SIGNATURES[name]
        self.backend = self.ggml.backend_vk_init(0)
        self.version = f"ggml {self.ggml.version().decode()} ({self.ggml.commit().decode()}), Vulkan backend"

    def prepare(
        self, workload: w.Workload, inputs: Inputs, copies: int, cleanup: ExitStack
    ) -> list[Prepared]:
        ggml, inputs = self.ggml, _its_inputs(workload, inputs)
        context = c_void_p(ggml.init(InitParams(CONTEXT_BYTES, None, True)))
        cleanup.callback(ggml.free, context)
        first = {name: self._tensor(context, array) for name, array in inputs.items()}
        # One mask serves every layer of a model too.
        own = [name for name in inputs if name != "mask"]
        others = [{name: self._tensor(context, inputs[name]) for name in own} for _ in range(copies - 1)]
        graph = ggml.new_graph(context)
        for tensors in ({}, *others):
            result = self._describe(workload, partial(self._op, context), first | tensors)
            ggml.build_forward_expand(graph, result)

        buffer = ggml.backend_alloc_ctx_tensors(context, self.backend)
        if not buffer:
            raise MemoryError("ggml could not allocate the tensors")
        cleanup.callback(ggml.backend_buffer_free, buffer)
        for name, array in inputs.items():
            data = array.data if isinstance(array, Blocks) else array
            ggml.backend_tensor_set(first[name], data.ctypes.data, 0, data.nbytes)
        for tensors in others:
            for name, tensor in tensors.items():
                ggml.backend_tensor_copy(first[name], tensor)

        def launch() -> None:
            if status := ggml.backend_graph_compute_async(self.backend, graph):
                raise RuntimeError(f"ggml_backend_graph_compute_async returned {status}")

        def read(_: None) -> list[Array]:
            # A tensor's first field is its type.
            kind = c_int.from_address(result.value).value
            dtype = next(dtype for dtype, name in TYPES.items() if ggml_type(name) == kind)
            out = np.empty(ggml.nbytes(result) // dtype.itemsize, dtype)
            ggml.backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
            return [workload.heads_first(out) if isinstance(workload, w.Attention) else out]

        return [Prepared(launch, partial(ggml.backend_synchronize, self.backend), read)]

    def _tensor(self, context: c_void_p, array: Array | Blocks) -> c_void_p:
        if isinstance(array, Blocks):
            kind = ggml_type(array.dtype)
            shape = gguf.quant_shape_from_byte_shape(array.data.shape, kind)
        else:
            kind, shape = ggml_type(TYPES[array.dtype]), array.shape
        return c_void_p(self.ggml.new_tensor(context, kind, len(shape), (c_int64 * len(shape))(*shape[::-1])))

    def _op(self, context: c_void_p, name: str, *args: c_void_p | float | None) -> c_void_p:
        function = self.library[f"ggml_{name}"]
        function.restype = POINTER
        if name == "opt_step_adamw":
            self.ggml.set_param(args[0])
        node = c_void_p(function(context, *(c_float(arg) if isinstance(arg, float) else arg for arg in args)))
        if not self.ggml.backend_supports_op(self.backend, node):
            raise UnsupportedError("its Vulkan backend lacks the op")
        return node

    def _describe(self, workload: w.Workload, op: Op, tensors: dict[str, c_void_p]) -> c_void_p:
        if isinstance(workload, w.Attention):
            operands = map(tensors.get, ("q", "k", "v", "mask"))
            out = op("flash_attn_ext", *operands, workload.head_size**-0.5, 0.0, 0.0)
            # Sums in f32, as llama.cpp asks for and as ours always has.
            self.ggml.flash_attn_ext_set_prec(out, PRECISION_F32)
            if workload.sinks:
                self.ggml.flash_attn_ext_add_sinks(out, tensors["sinks"])
            return out
        graph = GRAPHS.get(getattr(workload, "op", ""))
        if graph is None:
            raise UnsupportedError("no graph is written for it")
        return op(graph, *tensors.values()) if isinstance(graph, str) else graph(op, *tensors.values())
