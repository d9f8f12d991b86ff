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


def templates(limits, precision, tokens, x_type, weight_type):
    inputs = {"x": Input((tokens, 4096), x_type), "weight": Input((4096, 4096), weight_type)}
    views = {name: each.view(PROFILES[limits]) for name, each in inputs.items()}
    plan = OPS["linear"].make_plan(Target(PROFILES[limits], precision), views, {})
    return " ".join(stage.shader.template.removeprefix("product/").partition(".")[0] for stage in plan.stages)


@pytest.mark.parametrize(
    ("call", "taken"),
    [
        (("nvidia", "exact", 512, "f32", "f16"), "tiles"),
        (("nvidia", "exact", 512, "f16", "f16"), "matrix"),
        (("nvidia", "exact", 1, "f32", "q4_k"), "stream"),
        (("nvidia", "fast", 512, "f32", "q4_k"), "matrix"),
        (("nvidia", "fast", 1, "f32", "q4_k"), "pack stream"),
        (("intel-arc", "fast", 512, "f32", "q4_k"), "pack packed_tiles"),
        (("lavapipe", "fast", 512, "f32", "q4_k"), "broadcast"),
    ],
)
def test_f32_is_rounded_only_on_request(call, taken):
    assert templates(*call) == taken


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
    (stage,) = plan_case(OPS["linear"], case, limits, "matrix").stages
    source = assemble(stage.shader, "glsl").text
    assert f"coopmat<float, gl_ScopeSubgroup, {unit[0]}, {unit[1]}, gl_MatrixUseAccumulator>" in source
    assert b"SPV_KHR_cooperative_matrix" in compile_glsl(source)
