"""Each format's decoder against the `gguf` package, and MatMulNBits against its definition."""

import gguf
import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.dtypes import QUANTIZED, WRITABLE, as_dtype
from shadegrad.custom import Kernel, Op, Reduction, Tiling, read, write
from shadegrad.runtime.host import scale_fields
from shadegrad.testing.arguments import random_blocks
from shadegrad.testing.compare import nmse

EDGE_SCALES = [0, -0.0, 2.0**-24, -1023 * 2.0**-24, 2.0**-14, 65504, -65504]
EVERY_ENTRY_POINT = """
fn compute(lane: u32, tile: Tile) {
    let row: u32 = tile.rows + lane;
    for (var at: u32 = 0u; at < p.cols; at += 4u) {
        store4_result(row, 0u, at, load4_quads(row, at));
    }
{% for name in operands if operands[name].runs %}
{% set way, length = loop.index, operands[name].runs %}
{% set twin = operands[name].dtype.twin if loop.last else 0 %}
    for (var at: u32 = 0u; at < p.cols; at += {{ length }}u) {
        var run: Run = decode_run_{{ name }}(raw_{{ name }}(row, at));
{% if twin %}
        if ((at & {{ twin }}u) != 0u) {
            run = twin_run_{{ name }}(raw_{{ name }}(row, at - {{ twin }}u));
        }
{% endif %}
        let codes: array<u32, 8> = array<u32, 8>({% for i in range(8) %}run.code{{ i }}, {% endfor %});
        for (var i: u32 = 0u; i < min({{ length }}u, p.cols); i += 4u) {
            store4_result(row, {{ way }}u, at + i, run_values(run, codes[i / 4u]));
        }
        // Kernels that multiply the codes themselves rely on what the decoder says of them.
        let bytes: vec4<f32> = vec4<f32>(signed_bytes(run.code0));
        let offset: f32 = run.scale * (f32(run.lift) - run.zero) + run.base;
        let too_large: bool = max4(abs(bytes)) > run.kind.largest;
        let stray_base: bool = run.base != 0.0 && !{{ operands[name].dtype.has_base }};
        if (too_large || stray_base || (offset != 0.0 && !run.kind.offsets)) {
            store4_result(row, {{ way }}u, at, vec4<f32>(LOWEST));
        }
    }
{% endfor %}
}
"""


class Decode(Op):
    """Gives [rows, ways, cols]: by quads, and by runs of each length, the last with its twin."""

    name = "decode"

    def plan(self, planner, weight):
        lengths = [8, 16, weight.dtype.run][: 2 + (weight.dtype.run > 16 or weight.dtype.twin > 0)]
        result = planner.new((weight.shape[0], 1 + len(lengths), weight.shape[1]))
        quads = read(weight, "rows cols", vector=True)
        runs = {f"runs{way}": quads._replace(runs=length) for way, length in enumerate(lengths)}
        operands = {"quads": quads, **runs, "result": write(result, "rows ways cols", vector=True)}
        planner.add(Kernel(EVERY_ENTRY_POINT, Tiling(32, {"rows": 32}), operands))
        return result


def any_blocks(dtype, rows, cols):
    """Random bits, and the extremes of f16 scales. No driver need compute infinities or f32's subnormals."""
    count = rows * cols // dtype.block
    data = np.random.default_rng(0).integers(0, 256, (2 * count, dtype.block_bytes), np.uint8)
    for scales in scale_fields(data, dtype):
        scales[: len(EDGE_SCALES)] = EDGE_SCALES
    with np.errstate(all="ignore"):
        sizes = np.abs(ggufs(data, dtype))
    usable = np.isfinite(sizes) & ((sizes == 0) | (sizes >= 2.0**-124))
    return data[usable.all(1)][:count].reshape(rows, -1)


def ggufs(data, dtype):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype.upper()])


def test_every_type_that_gguf_decodes_is_read():
    def is_decoded(kind):
        try:
            return ggufs(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind.name).size
        except NotImplementedError:
            return False

    theirs = {kind: size for kind, size in gguf.GGML_QUANT_SIZES.items() if size[0] > 1 and is_decoded(kind)}
    ours = {gguf.GGMLQuantizationType[each.upper()]: (each.block, each.block_bytes) for each in QUANTIZED}
    assert ours == theirs


@pytest.mark.parametrize("backend", ["vulkan", pytest.param("webgpu", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_decoding_gives_ggufs_bits_through_every_entry_point(backend, dtype):
    # Each of the 2,048 entries of the largest grid comes up 16 times, on average.
    data = any_blocks(dtype, 512, 512)
    got = Decode()(sg.from_blocks(data, dtype.upper(), backend)).numpy()
    for way in got.swapaxes(0, 1):
        np.testing.assert_array_equal(way.view(np.uint32), ggufs(data, dtype).view(np.uint32))


@pytest.mark.parametrize("dtype", [as_dtype("mxfp4"), as_dtype("iq1_m")])
def test_blocks_are_copied_whole_and_a_view_may_cut_through_them(dtype):
    data = any_blocks(dtype, 5, 512)
    weight = sg.from_blocks(data, dtype, "vulkan")
    np.testing.assert_array_equal(weight.clone().blocks(), data)
    np.testing.assert_array_equal(weight[1:, 3::5].astype("f32").numpy(), ggufs(data, dtype)[1:, 3::5])


class RowSums(Op):
    name = "row_sums"
    template = """
        fn compute(lane: u32, tile: Tile) {
            var sum: f32 = 0.0;
            for (var col: u32 = 0u; col < p.cols; col += 1u) {
                sum += load_a(tile.rows + lane, col) + load_b(tile.rows + lane, col);
            }
            sums[lane] = sum;
            store_result(tile.rows + lane, sums[lane]);
        }"""

    def plan(self, planner, a, b, shared):
        result = planner.new(a.shape[:1])
        operands = {"a": read(a, "rows cols"), "b": read(b, "rows cols"), "result": write(result, "rows")}
        tiling = Tiling(96, {"rows": 96}, {"sums": ("f32", shared)})
        planner.add(Kernel(self.template, tiling, operands, Reduction("cols", lambda n: n + 1)))
        return result


@pytest.mark.parametrize("shared", [96, 4096])
def test_a_users_kernel_reads_two_grids_however_much_shared_memory_it_leaves(shared):
    device, rng = sg.device("webgpu", limits="webgpu-compat"), np.random.default_rng(0)
    data = {each: random_blocks(96, as_dtype(each), rng).reshape(96, -1) for each in ("iq1_s", "iq2_xxs")}
    got = RowSums()(*(sg.from_blocks(data[each], each, device) for each in data), shared=shared)
    assert nmse(got.numpy(), sum(ggufs(data[each], each).sum(1, dtype=float) for each in data)) <= 1e-11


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
    with pytest.raises(sg.ArgumentError, match=r"q4_k.*q8_0.*from_blocks"):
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
