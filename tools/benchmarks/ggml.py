"""ggml's Vulkan backend, through ctypes. The signatures are those of ggml.h and ggml-backend.h."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np

from . import workloads as w
from .contender import MissingError, Prepared, UnsupportedError
from .device import PhysicalDevice

PRECISION_F32 = 10
CONTEXT_BYTES = 1 << 20
"""Holds only the descriptions of a few tensors and one graph."""


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


POINTER = c_void_p
SIGNATURES = {
    "version": (c_char_p, []),
    "commit": (c_char_p, []),
    "init": (POINTER, [InitParams]),
    "free": (None, [POINTER]),
    "new_tensor": (POINTER, [POINTER, c_int, c_int, ctypes.POINTER(c_int64)]),
    "new_graph": (POINTER, [POINTER]),
    "build_forward_expand": (None, [POINTER] * 2),
    "flash_attn_ext": (POINTER, [POINTER] * 5 + [c_float] * 3),
    "flash_attn_ext_add_sinks": (None, [POINTER] * 2),
    "flash_attn_ext_set_prec": (None, [POINTER, c_int]),
    "soft_max": (POINTER, [POINTER] * 2),
    "cross_entropy_loss_back": (POINTER, [POINTER] * 4),
    "geglu_split": (POINTER, [POINTER] * 3),
    "mul_mat": (POINTER, [POINTER] * 3),
    "out_prod": (POINTER, [POINTER] * 3),
    "backend_vk_init": (POINTER, [c_size_t]),
    "backend_supports_op": (c_bool, [POINTER] * 2),
    "backend_alloc_ctx_tensors": (POINTER, [POINTER] * 2),
    "backend_buffer_free": (None, [POINTER]),
    "backend_tensor_set": (None, [POINTER, POINTER, c_size_t, c_size_t]),
    "backend_tensor_get": (None, [POINTER, POINTER, c_size_t, c_size_t]),
    "backend_graph_compute": (c_int, [POINTER] * 2),
}


def _load(folder: Path) -> SimpleNamespace:
    # The symbols of libggml-base, on which it depends, are found through this handle too.
    library = ctypes.CDLL(str(folder / "libggml-vulkan.so"))
    functions = {name: library[f"ggml_{name}"] for name in SIGNATURES}
    for name, function in functions.items():
        function.restype, function.argtypes = SIGNATURES[name]
    return SimpleNamespace(**functions)


class Ggml:
    def __init__(self, device: PhysicalDevice) -> None:
        if not os.environ.get("GGML_LIBDIR"):
            raise MissingError("GGML_LIBDIR does not name a folder with libggml-vulkan.so")
        os.environ["GGML_VK_VISIBLE_DEVICES"] = str(device.index)
        if device.kind == "software":
            # lavapipe emulates cooperative matrices, slowly.
            os.environ.update(GGML_VK_DISABLE_COOPMAT="1", GGML_VK_DISABLE_COOPMAT2="1")
        try:
            self.ggml = _load(Path(os.environ["GGML_LIBDIR"]))
        except OSError as error:
            raise MissingError(str(error)) from error
        self.backend = self.ggml.backend_vk_init(0)
        self.version = f"ggml {self.ggml.version().decode()} ({self.ggml.commit().decode()}), Vulkan backend"

    def prepare(self, workload: w.Workload, inputs: w.Inputs) -> Iterator[Prepared]:
        ggml = self.ggml
        uploads: dict[int, w.Array] = {}

        def tensor(array: w.Array, dtype: str = "f32") -> int:
            kind = gguf.GGMLQuantizationType[dtype.upper()]
            shape = gguf.quant_shape_from_byte_shape(array.view(np.uint8).shape, kind)
            handle = ggml.new_tensor(context, kind, len(shape), (c_int64 * len(shape))(*reversed(shape)))
            uploads[handle] = array
            return handle

        def compute() -> None:
            if status := ggml.backend_graph_compute(self.backend, graph):
                raise RuntimeError(f"ggml_backend_graph_compute returned {status}")

        def read(_: None) -> list[w.Array]:
            out = np.empty(shape, np.float32)
            ggml.backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
            return [out.swapaxes(1, 2) if isinstance(workload, w.Attention) else out]

        with ExitStack() as cleanup:
            context = ggml.init(InitParams(CONTEXT_BYTES, None, True))
            cleanup.callback(ggml.free, context)
            result, shape = self._describe(workload, inputs, context, tensor)
            if not ggml.backend_supports_op(self.backend, result):
                raise UnsupportedError("its Vulkan backend lacks the op")
            graph = ggml.new_graph(context)
            ggml.build_forward_expand(graph, result)
            buffer = ggml.backend_alloc_ctx_tensors(context, self.backend)
            if not buffer:
                raise MemoryError("ggml could not allocate the tensors")
            cleanup.callback(ggml.backend_buffer_free, buffer)
            for handle, array in uploads.items():
                ggml.backend_tensor_set(handle, array.ctypes.data, 0, array.nbytes)
            # ggml_backend_graph_compute itself waits for the device.
            yield Prepared(compute, lambda: None, read)

    def _describe(
        self, workload: w.Workload, inputs: w.Inputs, context: int, tensor: Callable[..., int]
    ) -> tuple[int, tuple[int, ...]]:
        """The result's tensor, and its shape in NumPy's order."""
        ggml = self.ggml
        match workload:
            case w.Attention():
                q, k, v = tensor(inputs["q"]), tensor(inputs["k"], "f16"), tensor(inputs["v"], "f16")
                mask = None
                if workload.causal or workload.window:
                    mask = tensor(np.where(workload.visible(), 0, -np.inf).astype(np.float16), "f16")
                out = ggml.flash_attn_ext(context, q, k, v, mask, workload.head_size**-0.5, 0, 0)
                # Sums in f32, as llama.cpp asks for and as ours always has.
                ggml.flash_attn_ext_set_prec(out, PRECISION_F32)
                if workload.sinks:
                    ggml.flash_attn_ext_add_sinks(out, tensor(inputs["sinks"]))
                return out, (1, workload.queries, workload.heads, workload.head_size)
            case w.Softmax():
                return ggml.soft_max(context, tensor(inputs["x"])), inputs["x"].shape
            case w.CrossEntropyBackward():
                # The gradient comes first, whatever the comments in ggml.h say.
                operands = map(tensor, (np.ones(1, np.float32), inputs["logits"], inputs["labels"]))
                return ggml.cross_entropy_loss_back(context, *operands), inputs["logits"].shape
            case w.Geglu():
                gate, up = tensor(inputs["gate"]), tensor(inputs["up"])
                return ggml.geglu_split(context, gate, up), inputs["gate"].shape
            case w.Product():
                # mul_mat wants both operands with k last; the transposition is not timed.
                weight = inputs["weight"].T.copy() if isinstance(workload, w.Matmul) else inputs["weight"]
                op = ggml.out_prod if isinstance(workload, w.OutProd) else ggml.mul_mat
                out = op(context, tensor(weight, workload.dtype), tensor(inputs["x"]))
                return out, (workload.n, workload.m)
        raise UnsupportedError("no graph is written for it")
