"""The worker for ggml's side of the table. The statistics layer says what its Vulkan backend launches."""

import ctypes
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gguf

from shadegrad.core.errors import DeviceError
from shadegrad.runtime.backends.statistics import normalised

from ..cases import CASES, CONTEXT, KEY_HEADS, PROMPT, QUERY_HEADS, TOKENS, VOCABULARY, WIDTH
from ..children import Json
from . import figures
from .serving import Items, serve

PRECISION_F32 = 10
CONTEXT_BYTES = 2 << 20
MANY_WORKGROUPS = 64


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "init": (c_void_p, [InitParams]),
    "new_tensor_4d": (c_void_p, [c_void_p, c_int, *[c_int64] * 4]),
    "new_graph": (c_void_p, [c_void_p]),
    "build_forward_expand": (None, [c_void_p] * 2),
    "backend_vk_init": (c_void_p, [c_size_t]),
    "backend_supports_op": (c_bool, [c_void_p] * 2),
    "backend_alloc_ctx_tensors": (c_void_p, [c_void_p] * 2),
    "backend_buffer_free": (None, [c_void_p]),
    "backend_graph_compute": (c_int, [c_void_p] * 2),
    "transpose": (c_void_p, [c_void_p] * 2),
    "mul_mat": (c_void_p, [c_void_p] * 3),
    "mul": (c_void_p, [c_void_p] * 3),
    "out_prod": (c_void_p, [c_void_p] * 3),
    "flash_attn_ext": (c_void_p, [*[c_void_p] * 5, *[c_float] * 3]),
    "flash_attn_ext_set_prec": (None, [c_void_p, c_int]),
    "soft_max": (c_void_p, [c_void_p] * 2),
    "rms_norm": (c_void_p, [c_void_p, c_void_p, c_float]),
    "cross_entropy_loss_back": (c_void_p, [c_void_p] * 4),
}


class Graph:
    """Each public method is a case's function, and gives the last node. Shapes are in NumPy's order."""

    def __init__(self, ggml: SimpleNamespace) -> None:
        self.ggml = ggml
        self.context = ggml.init(InitParams(mem_size=CONTEXT_BYTES, no_alloc=True))

    def _node(self, name: str, *arguments: float | None) -> int:
        return int(getattr(self.ggml, name)(self.context, *arguments))

    def _tensor(self, *shape: int, dtype: str = "f32") -> int:
        lengths = (*reversed(shape), 1, 1, 1)[:4]
        return self._node("new_tensor_4d", gguf.GGMLQuantizationType[dtype.upper()], *lengths)

    def _attention(self, head: int, queries: int, keys: int, mask: int | None) -> int:
        k, v = (self._tensor(KEY_HEADS, keys, head, dtype="f16") for _ in range(2))
        q = self._tensor(QUERY_HEADS, queries, head)
        node = self._node("flash_attn_ext", q, k, v, mask, head**-0.5, 0, 0)
        # llama.cpp asks for the same.
        self.ggml.flash_attn_ext_set_prec(node, PRECISION_F32)
        return node

    def linear(self, dtype: str, tokens: int) -> int:
        return self._node("mul_mat", self._tensor(WIDTH, WIDTH, dtype=dtype), self._tensor(tokens, WIDTH))

    def out_prod(self, dtype: str) -> int:
        grad = self._node("transpose", self._tensor(TOKENS, WIDTH))
        return self._node("out_prod", self._tensor(WIDTH, WIDTH, dtype=dtype), grad)

    def prefill(self, head: int) -> int:
        return self._attention(head, PROMPT, PROMPT, self._tensor(PROMPT, PROMPT, dtype="f16"))

    def decode(self, head: int) -> int:
        return self._attention(head, 1, CONTEXT, None)

    def softmax(self) -> int:
        return self._node("soft_max", self._tensor(TOKENS, WIDTH))

    def rms_norm(self) -> int:
        """The backend fuses the two nodes."""
        normed = self._node("rms_norm", self._tensor(TOKENS, WIDTH), 1e-6)
        return self._node("mul", normed, self._tensor(WIDTH))

    def cross_entropy_backward(self) -> int:
        logits, labels = self._tensor(TOKENS, VOCABULARY), self._tensor(TOKENS, VOCABULARY)
        return self._node("cross_entropy_loss_back", self._tensor(1), logits, labels)


class Layer:
    """Reads what native/statistics_layer.c records."""

    def __init__(self, folder: Path) -> None:
        os.environ["STATISTICS_FOLDER"] = str(folder)
        self.folder = folder

    def events(self) -> list[Json]:
        path = self.folder / "events.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def launched_by(self, call: Callable[[], object]) -> list[tuple[Json, int]]:
        """Each pipeline, whenever it was compiled, and its workgroups."""
        before = len(self.events())
        call()
        pipelines, by_handle, groups = {}, {}, Counter[int]()
        for index, event in enumerate(self.events()):
            if event["event"] == "compiled":
                pipelines[event["number"]] = by_handle[event["handle"]] = event
            elif event["event"] == "dispatch" and index >= before:
                groups[by_handle[event["handle"]]["number"]] += event["workgroups"]
        return [(pipelines[number], count) for number, count in groups.items()]

    def machine_code(self, pipeline: Json) -> str:
        text = (self.folder / f"{pipeline['number']}.txt").read_text(errors="replace")
        parts = re.split(r"^=== (.*)\n", text, flags=re.MULTILINE)
        listings = zip(parts[1::2], parts[2::2], strict=True)
        return next((code for name, code in listings if "assembly" in name.lower()), "")


def start(request: Json) -> tuple[Json, Items]:
    layer = Layer(Path(sys.argv[1]).parent)
    # A symbol is also looked for in the libraries that this one needs, which brings in ggml-base.
    library = ctypes.CDLL(request["library"])
    ggml = SimpleNamespace(**{name: library[f"ggml_{name}"] for name in SIGNATURES})
    for name, function in vars(ggml).items():
        function.restype, function.argtypes = SIGNATURES[name]
    backend = ggml.backend_vk_init(0)
    if [event["software"] for event in layer.events() if event["event"] == "device"] != [False]:
        sys.exit("ggml did not open the mock")
    return {}, {name: partial(_measure, ggml, backend, layer, name, request["keep"]) for name in CASES}


def _measure(ggml: SimpleNamespace, backend: int, layer: Layer, case: str, folder: str | None) -> Json:
    function, arguments = CASES[case]
    graph = Graph(ggml)
    node = getattr(graph, function)(*arguments) if hasattr(graph, function) else None
    if not node or not ggml.backend_supports_op(backend, node):
        return {}

    def compute() -> None:
        nodes = ggml.new_graph(graph.context)
        ggml.build_forward_expand(nodes, node)
        if not (buffer := ggml.backend_alloc_ctx_tensors(graph.context, backend)):
            raise DeviceError("ggml could not allocate the tensors")
        status = ggml.backend_graph_compute(backend, nodes)
        ggml.backend_buffer_free(buffer)
        if status:
            raise DeviceError(f"ggml_backend_graph_compute returned {status}")

    kernels: list[Json] = []
    for pipeline, groups in layer.launched_by(compute):
        name, code = f"ggml-{len(kernels)}", layer.machine_code(pipeline)
        figures.keep(folder, case, name, code)
        statistics = normalised(pipeline["statistics"], pipeline["lanes"])
        kernels.append(figures.describe(name, statistics, code, groups))
    if not kernels:
        raise DeviceError("the layer saw no dispatch")
    # Prefill starts with a pass over the mask, whose unrolled code is the longer.
    return figures.summarise(kernels, kernels[-1] if function == "prefill" else max(kernels, key=_weight))


def _weight(kernel: Json) -> tuple[bool, int]:
    """Matrix kernels come first, then the longest; one with only a few workgroups counts for less."""
    length = kernel["instructions"] or 0
    return figures.on_matrix_units(kernel), length * min(kernel["workgroups"], MANY_WORKGROUPS)


if __name__ == "__main__":
    serve(start)
