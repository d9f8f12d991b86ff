"""Matrix units and packed dot products: when they are taken, and that rounding loses no range."""

from dataclasses import replace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.limits import MatrixUnit
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import ROUNDING_TOLERANCE, nmse

pytestmark = pytest.mark.needs("matrices", "packed_dots")


def planned(limits, precision, tokens, x_type, weight_type, training=False, shape=(4096, 4096)):
    inputs = {"x": Input((tokens, shape[1]), x_type), "weight": Input(shape, weight_type)}
    views = {name: each.view(PROFILES[limits]) for name, each in inputs.items()}
    return OPS["linear"].make_plan(Target(PROFILES[limits], precision, training=training), views, {})


def templates(*call):
    names = [stage.shader.template.removeprefix("matmul/") for stage in planned(*call).stages]
    return " ".join(name.partition(".")[0] for name in names if not name.startswith("sum_parts"))


@pytest.mark.parametrize(
    ("call", "taken"),
    [
        (("nvidia", "exact", 512, "f32", "f16"), "tiles"),
        (("nvidia", "exact", 512, "f16", "f16"), "matrix"),
        (("nvidia", "exact", 1, "f32", "q4_k"), "stream"),
        (("nvidia", "fast", 512, "f32", "q4_k"), "to_halves matrix"),
        (("nvidia", "fast", 1, "f32", "q4_k"), "packing_stream"),
        (("nvidia", "fast", 4, "f32", "q4_k"), "pack stream"),
        (("intel-arc", "fast", 512, "f32", "q4_k"), "pack packed_tiles"),
        (("lavapipe", "fast", 512, "f32", "q4_k"), "broadcast"),
    ],
)
def test_f32_is_rounded_only_on_request(call, taken):
    assert templates(*call) == taken


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("tokens", [2, 8, 512])
def test_training_never_rounds_to_eight_bits_nor_lets_the_tuner(profile, tokens):
    plan = planned(profile, "fast", tokens, "f32", "q4_0", training=True)
    assert not any("pack" in name for names in plan.choices.values() for name in names)
    assert "pack" not in templates(profile, "fast", tokens, "f32", "q4_0", True)


def test_only_no_grad_lets_many_tokens_round_to_eight_bits():
    rng, device = np.random.default_rng(0), sg.device("vulkan@apple-m")
    x, weight = rng.normal(size=(70, 512)), sg.quantize(rng.normal(size=(68, 512)), "q8_0", device)
    want = x @ weight.numpy().T
    with sg.precision("fast"):
        assert nmse(sg.linear(x, weight).numpy(), want) < 1e-12
        with sg.no_grad():
            assert 1e-7 < nmse(sg.linear(x, weight).numpy(), want) < ROUNDING_TOLERANCE["packed"]


@pytest.mark.parametrize("profile", ["nvidia", "amd-rdna", "apple-m"])
@pytest.mark.parametrize(("tokens", "shape"), [(1, (576, 576)), (1, (1024, 4096)), (512, (1024, 4096))])
def test_a_projection_has_a_workgroup_for_every_core(profile, tokens, shape):
    plan = planned(profile, "fast", tokens, "f32", "q4_0", shape=shape)
    (matmul,) = [stage for stage in plan.stages if "right" in stage.kernel.operands]
    assert sum(launch.groups for launch in matmul.launches) >= PROFILES[profile].cores


@pytest.mark.parametrize(
    ("x_layout", "weight_type"), [("rows", "q4_0"), ("columns", "f32"), ("ragged", "bf16")]
)
def test_each_row_and_column_has_a_range_of_its_own(x_layout, weight_type):
    rng, inner = np.random.default_rng(0), 99 if x_layout == "ragged" else 96
    x = (rng.normal(size=(35, inner)) * 2.0 ** (-30 * (np.arange(35) % 3))[:, None]).astype(np.float32)
    weights = rng.normal(size=(68, inner)) * 2.0 ** (15 - 16 * (np.arange(68) % 3))[:, None]
    # The first step gives no hint of what follows.
    weights[::2, :32] *= 2.0**-14
    weight = (sg.quantize if weight_type == "q4_0" else sg.tensor)(weights, weight_type, "vulkan")
    given = sg.tensor(x.T.copy(), device="vulkan").mT if x_layout == "columns" else x
    with sg.precision("fast"), sg.schedule("matrix"):
        got = sg.linear(given, weight, np.zeros(68, np.float32)).numpy()
    want = x.astype(float) @ weight.numpy().astype(float).T
    errors = [nmse(got[r::3, c::3], want[r::3, c::3]) for r in range(3) for c in range(3)]
    assert max(errors) <= ROUNDING_TOLERANCE["matrix"]


@pytest.mark.parametrize("size", [1e-33, 1e33])
def test_huge_values_times_tiny_ones(size):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(35, 96)) * size, rng.normal(size=(68, 96)) / size
    given = sg.tensor(x.T.copy(), device="vulkan").mT
    with sg.precision("fast"), sg.schedule("matrix"):
        got = sg.linear(given, weight, np.zeros(68, np.float32)).numpy()
    assert nmse(got, x @ weight.T) <= ROUNDING_TOLERANCE["matrix"]


def test_the_fused_loss_takes_512_rows_of_a_large_vocabulary_at_once():
    inputs = {
        "x": Input((512, 4096)),
        "weight": Input((128256, 4096), "q6_k"),
        "target": Input((512,), "i32"),
    }
    plan = plan_case(OPS["linear_cross_entropy"], Case(**inputs), PROFILES["nvidia"], "matrix")
    assert sum(bool(stage.shader.matrices) for stage in plan.stages) == 1
    assert plan.scratch_bytes < 420 << 20


@pytest.mark.heavy
@pytest.mark.parametrize(("op", "registers"), [("linear", 256), ("out_prod", 128)])
def test_a_gpus_large_tiles(op, registers):
    limits = replace(PROFILES["amd-rdna"], cores=8, registers=registers)
    device = sg.device("vulkan")._hold_to("test", limits)
    case = Case(x=Input((200, 256)), weight=Input((256, 256), "q6_k"))
    if op == "out_prod":
        case = Case(a=Input((251, 256), "q4_k"), b=Input((251, 200), layout="transposed"))
    assert plan_case(OPS[op], case, device.limits, "matrix").stages[-1].shader.tile[-2:] == (128, 128)
    result = runner.run("test", runner.Job(OPS[op], case, "matrix"), device)
    assert result.status == "ok", result.reason


def falling(x):
    x[..., 32:] *= 1e-9


def rising(x):
    x[..., 32:] *= 1e9


def late(x):
    x[..., :64] = 0


@pytest.mark.parametrize("schedule", ["matrix", "packed"])
@pytest.mark.parametrize("size", [1e-25, 1e-9, 1e6, 1e25])
@pytest.mark.parametrize("shape", [falling, rising, late])
def test_values_far_outside_f16(schedule, size, shape):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(2, 35, 96)) * size).astype(np.float32)
    shape(x)
    weight = sg.quantize(rng.normal(size=(68, 96)) * 1e5, "q4_0", "vulkan")
    if shape is rising and size > 1e20:
        x *= 1e-9
    with sg.precision("fast"), sg.schedule(schedule):
        got = sg.linear(x, weight, np.zeros(68, np.float32)).numpy()
    assert nmse(got / size, x.astype(float) @ weight.numpy().T / size) <= ROUNDING_TOLERANCE[schedule]


@pytest.mark.parametrize("schedule", ["matrix", "packed"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(schedule, bad):
    x = np.ones((2, 35, 96), np.float32)
    x[0, 3, 50] = bad
    with sg.precision("fast"), sg.schedule(schedule):
        got = sg.linear(x, sg.quantize(np.ones((68, 96)), "q4_0", "vulkan"), np.zeros(68, np.float32)).numpy()
    assert not np.isfinite(got[0, 3]).any()
    got[0, 3] = 96
    np.testing.assert_allclose(got, 96, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["q5_k", "q6_k", "nbits8x32_f16_f16"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_packed_products_with_offsets_and_short_runs(dtype, tokens):
    case = Case(x=Input((tokens, 512)), weight=Input((68, 512), dtype))
    result = runner.run(
        "test", runner.Job(OPS["linear"], case, "packed"), sg.device("vulkan", limits="nvidia")
    )
    assert result.status == "ok", result.reason
    assert result.nmse > 1e-7


@pytest.mark.parametrize("unit", [(16, 16, 16, 32), (16, 8, 16, 32), (16, 16, 16, 64), (8, 16, 16, 16)])
def test_the_shapes_of_real_matrix_units_compile(unit):
    limits = replace(PROFILES["nvidia"], matrix_unit=MatrixUnit(*unit))
    case = Case(x=Input((4096, 4096)), weight=Input((4096, 4096), "q4_k"))
    *_, stage = plan_case(OPS["linear"], case, limits, "matrix").stages
    source = assemble(stage.shader, "glsl").text
    assert f"coopmat<float, gl_ScopeSubgroup, {unit[0]}, {unit[1]}, gl_MatrixUseAccumulator>" in source
    assert b"SPV_KHR_cooperative_matrix" in compile_glsl(source)
