"""Each format's decoder against the `gguf` package, and MatMulNBits against its definition."""

import gguf
import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.dtypes import QUANTIZED, WRITABLE
from shadegrad.runtime.host import scale_fields
from shadegrad.testing.compare import nmse


def any_blocks(dtype, rows, cols):
    """Every bit pattern that decodes to a normal float."""
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (rows, dtype.nbytes(cols)), np.uint8)
    for scales in scale_fields(data, dtype):
        scales[:] = rng.normal(size=scales.shape) * 10.0 ** rng.integers(-3, 4, scales.shape)
    if dtype == "mxfp4":
        data[:, :: dtype.block_bytes] = rng.integers(2, 250, (rows, cols // 32))
    return data


def ggufs(data, dtype):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype.upper()])


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_decoding_is_exact(device, dtype):
    data = any_blocks(dtype, 5, 768)
    weight = sg.from_blocks(data, dtype.upper(), device)
    np.testing.assert_array_equal(weight.astype("f32").numpy(), ggufs(data, dtype))
    np.testing.assert_array_equal(weight.clone().blocks(), data)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_view_may_cut_through_blocks(dtype):
    data = any_blocks(dtype, 5, 512)
    view = sg.from_blocks(data, dtype, "vulkan")[1:, 3::5]
    np.testing.assert_array_equal(view.astype("f32").numpy(), ggufs(data, dtype)[1:, 3::5])


@pytest.mark.parametrize("dtype", WRITABLE)
def test_quantising_rounds_as_gguf_does(dtype):
    values = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    want = gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype.upper()])
    np.testing.assert_array_equal(sg.quantize(values, dtype).blocks(), want)
    np.testing.assert_array_equal(sg.quantize(sg.tensor(values), dtype).blocks(), want)
    values[1, 1] = np.nan
    with pytest.raises(sg.ArgumentError, match="NaN"):
        sg.quantize(values, dtype)


def test_k_quants_cannot_be_made():
    with pytest.raises(sg.ArgumentError, match=r"q4_k.*q8_0"):
        sg.quantize(np.ones(256), "q4_k")
    with pytest.raises(sg.ArgumentError, match="q6_k"):
        sg.tensor(np.ones(256), "q6_k")
    with pytest.raises(sg.ArgumentError, match=r"shadegrad\.quantize"):
        sg.tensor(np.ones(256)).astype("q5_0")


def pack(codes, bits):
    if bits == 8:
        return codes
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4


def node_inputs(bits, block, scale_type, zeros, k, rows=9):
    """What a MatMulNBits node holds, and the weight that it stands for."""
    rng, count = np.random.default_rng(0), -(-k // block)
    codes = rng.integers(0, 1 << bits, (rows, count, block), np.uint8)
    scales = (rng.normal(size=(rows, count)) / 2**bits).astype(scale_type)
    points = (
        np.full((rows, count), 1 << bits - 1) if zeros is None else rng.uniform(0, 1 << bits, scales.shape)
    )
    points = points.astype(np.uint8 if zeros == "packed" else scale_type)
    given = None if zeros is None else pack(points, bits) if zeros == "packed" else points
    values = (codes.astype(np.float32) - points[..., None]) * scales[..., None]
    return (pack(codes, bits), scales, given), values.reshape(rows, -1)[:, :k]


NBITS = [
    (4, 16, np.float16, "packed", 100),
    (4, 32, np.float32, None, 96),
    (4, 128, np.float16, "float", 384),
    (4, 512, np.float32, "packed", 1100),
    (8, 16, np.float32, "float", 33),
    (8, 64, np.float16, None, 192),
    (8, 256, np.float32, "packed", 768),
]


@pytest.mark.parametrize(("bits", "block", "scale_type", "zeros", "k"), NBITS)
def test_nbits(device, bits, block, scale_type, zeros, k):
    inputs, values = node_inputs(bits, block, scale_type, zeros, k)
    weight = sg.from_nbits(*inputs, k=k, block_size=block, bits=bits, device=device)
    np.testing.assert_array_equal(weight.numpy(), values)
    np.testing.assert_array_equal(weight.astype("f32").numpy(), values)
    x = np.random.default_rng(1).normal(size=(1, k)).astype(np.float32)
    assert nmse(sg.linear(x, weight).numpy(), x.astype(float) @ values.T) <= 1e-9
    assert sum(weight._storage.sizes) <= 1.15 * sum(each.nbytes for each in inputs if each is not None)


def test_nbits_with_blocks_of_512(device):
    packed, points = np.full((4, 4, 256), 0x22, np.uint8), np.full((4, 2), 0x33, np.uint8)
    weight = sg.from_nbits(
        packed, np.full(16, 0.5, np.float32), points, k=2048, block_size=512, device=device
    )
    assert sg.linear(np.ones(2048), weight).numpy().tolist() == [-1024] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 2}, "bits is 2"),
        ({"block_size": 48}, "power of two"),
        ({"k": 200}, r"need \[N, 7, 16\]"),
        ({"k": 1.5}, "integer"),
        ({"packed": np.zeros((9, 3, 16), np.int32)}, "uint8"),
        ({"scales": np.zeros((3, 9), np.float32)}, r"scales has shape \(3, 9\)"),
        ({"zero_points": np.zeros((9, 3), np.uint8)}, r"packed zero_points.*\[9, 2\]"),
        ({"zero_points": np.zeros((9, 3), np.int64)}, "zero_points is int64"),
    ],
)
def test_nbits_refuses(change, message):
    (packed, scales, _), _ = node_inputs(4, 32, np.float32, None, 96)
    with pytest.raises(sg.Error, match=message):
        sg.from_nbits(**{"packed": packed, "scales": scales, "k": 96, "block_size": 32} | change)


@pytest.mark.heavy
@pytest.mark.parametrize("activations", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "k"),
    [
        (4, 16, "packed", 100),
        (4, 32, None, 96),
        (4, 128, "float", 300),
        (8, 64, "packed", 200),
        (8, 256, None, 512),
    ],
)
def test_nbits_against_onnx_runtime(onnx_node, activations, bits, block, zeros, k):
    inputs, _ = node_inputs(bits, block, activations, zeros, k)
    x = np.random.default_rng(1).normal(size=(20, k)).astype(activations)
    theirs = onnx_node("MatMulNBits", x, inputs, K=k, N=9, bits=bits, block_size=block)
    ours = sg.linear(x, sg.from_nbits(*inputs, k=k, block_size=block, bits=bits)).numpy()
    assert ours.dtype == activations
    assert nmse(ours, theirs) <= (1e-9 if activations == np.float32 else 1e-6)


@pytest.fixture
def onnx_node():
    onnx, runtime = (__import__(name) for name in ("onnx", "onnxruntime"))

    def run(op, x, constants, **attributes):
        held = [onnx.numpy_helper.from_array(v, f"c{i}") for i, v in enumerate(constants) if v is not None]
        node = onnx.helper.make_node(
            op, ["x", *(v.name for v in held)], ["y"], domain="com.microsoft", **attributes
        )
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        ends = [[onnx.helper.make_tensor_value_info(name, kind, None)] for name in "xy"]
        imports = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], op, *ends, held), opset_imports=imports, ir_version=10
        )
        session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return session.run(None, {"x": x})[0]

    return run
