"""Each workload as ONNX graphs: every formulation that might be ONNX Runtime's fastest."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import NodeProto
from onnx.helper import make_node

from .. import workloads as w
from ..contender import UnsupportedError
from ..data import Array, Blocks, Inputs
from ..row_ops import Rows

CONTRIB = "com.microsoft"
BLOCK = 32


@dataclass(frozen=True)
class Graph:
    """Its result is named "out" and has the type of the first input."""

    nodes: list[NodeProto]
    inputs: Inputs
    out_shape: tuple[int, ...]
    constants: Inputs = field(default_factory=dict)
    in_place: dict[str, str] = field(default_factory=dict)
    """Further outputs, and the inputs whose buffers they share."""
    note: str = ""


def graphs(workload: w.Workload, inputs: Inputs) -> Iterator[Graph]:
    match workload:
        case w.Attention():
            yield _attention(workload, inputs, np.dtype(np.float32))
            yield _attention(workload, inputs, np.dtype(np.float16))
        case Rows(op="softmax"):
            yield Graph([make_node("Softmax", ["x"], ["out"])], inputs, inputs["x"].shape)
        case Rows(op="cross_entropy_backward"):
            nodes = [
                make_node("Softmax", ["logits"], ["probabilities"]),
                make_node("Sub", ["probabilities", "shares"], ["difference"]),
                make_node("Mul", ["difference", "scale"], ["out"]),
            ]
            scale = {"scale": np.array(1 / workload.rows, np.float32)}
            yield Graph(nodes, inputs, inputs["logits"].shape, scale, note="three ops")
        case Rows(op="geglu"):
            nodes = [
                make_node("Gelu", ["gate"], ["activation"], approximate="tanh"),
                make_node("Mul", ["activation", "up"], ["out"]),
            ]
            yield Graph(nodes, inputs, inputs["gate"].shape, note="two ops")
        case w.Matmul():
            yield Graph([make_node("MatMul", ["x", "weight"], ["out"])], inputs, (workload.n, workload.m))
        case w.OutProd():
            yield from _out_prod(workload, inputs)
        case w.Linear():
            yield from _linear(workload, inputs)
        case _:
            raise UnsupportedError("no graph is written for it")


def _attention(shape: w.Attention, inputs: Inputs, dtype: np.dtype) -> Graph:
    """The op appends the newest keys to a cache, which is updated in place so that it is not copied."""

    def newest_tokens(array: Array) -> Array:
        return array[:, :, -shape.queries :].swapaxes(1, 2).reshape(1, shape.queries, -1)

    feeds = {name: newest_tokens(inputs[name]) for name in "qkv"}
    feeds |= {"past_k": inputs["k"], "past_v": inputs["v"]}
    names = [*feeds, "last_key", "keys"]
    if shape.sinks:
        feeds["sinks"] = inputs["sinks"]
        names += ["", "", "", "", "sinks"]
    node = make_node(
        "GroupQueryAttention",
        names,
        ["out", "present_k", "present_v"],
        domain=CONTRIB,
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        local_window_size=shape.window or -1,
    )
    return Graph(
        [node],
        {name: np.ascontiguousarray(array, dtype) for name, array in feeds.items()},
        feeds["q"].shape,
        {"last_key": np.array([shape.keys - 1], np.int32), "keys": np.array(shape.keys, np.int32)},
        {"present_k": "past_k", "present_v": "past_v"},
        note=f"all in {dtype.name}",
    )


def _unpack(weight: Blocks) -> tuple[Array, Array]:
    """ggml's blocks as signed codes [rows, blocks, 32] and scales [rows, blocks]."""
    stored, dtype = weight.data, weight.dtype
    blocks = stored.reshape(len(stored), -1, 2 + (BLOCK if dtype == "q8_0" else BLOCK // 2))
    scales = blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32)
    payload = blocks[..., 2:]
    if dtype == "q8_0":
        return payload.view(np.int8), scales
    return np.concatenate([payload & 15, payload >> 4], axis=-1).astype(np.int8) - 8, scales


def _linear(workload: w.Linear, inputs: Inputs) -> Iterator[Graph]:
    codes, scales = _unpack(inputs["weight"])
    bits = 8 if workload.dtype == "q8_0" else 4
    packed = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    if bits == 4:
        packed = packed[..., ::2] | packed[..., 1::2] << 4
    sizes = {"K": workload.k, "N": workload.m, "bits": bits, "block_size": BLOCK}
    constants = {"packed": packed, "scales": scales}
    for level, note in ((1, "f32 activations"), (4, "activations may be rounded to 8 bits")):
        node = make_node(
            "MatMulNBits", ["x", *constants], ["out"], domain=CONTRIB, accuracy_level=level, **sizes
        )
        yield Graph([node], {"x": inputs["x"]}, (workload.n, workload.m), constants, note=note)


def _out_prod(workload: w.OutProd, inputs: Inputs) -> Iterator[Graph]:
    dequantise, constants, note = [], {}, ""
    if workload.dtype != "f32":
        codes, scales = _unpack(inputs["weight"])
        codes = codes.reshape(workload.k, -1).astype(np.int8 if workload.dtype == "q8_0" else ml_dtypes.int4)
        inputs, constants, note = {"x": inputs["x"]}, {"codes": codes, "scales": scales}, "dequantises, "
        dequantise = [make_node("DequantizeLinear", list(constants), ["weight"], axis=1, block_size=BLOCK)]
    products = {
        "Gemm": [make_node("Gemm", ["x", "weight"], ["out"], transA=1)],
        "Transpose, MatMul": [
            make_node("Transpose", ["x"], ["rows"], perm=[1, 0]),
            make_node("MatMul", ["rows", "weight"], ["out"]),
        ],
    }
    for name, nodes in products.items():
        yield Graph(dequantise + nodes, inputs, (workload.n, workload.m), constants, note=note + name)
