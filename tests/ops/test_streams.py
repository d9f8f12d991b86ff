"""The matmuls of a few rows: how many kernels they take, and the rounding of their rows to 8 bits."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import Arguments, plan_case, plan_for
from shadegrad.testing.compare import ROUNDING_TOLERANCE, nmse
from shadegrad.testing.fuzz.audited import audit

pytestmark = pytest.mark.needs("packed_dots")


@pytest.mark.parametrize("profile", ["nvidia", "amd-rdna", "intel-arc", "apple-m"])
@pytest.mark.parametrize("dtype", ["q4_0", "q6_k", "f16", "f32"])
@pytest.mark.parametrize("shape", [(64, 256), (512, 2048), (2048, 8192), (4096, 14336), (8192, 28672)])
def test_one_token_takes_one_kernel(profile, dtype, shape):
    case = Case(x=Input((1, shape[1])), weight=Input(shape, dtype))
    assert len(plan_for(OPS["linear"], case, Target(PROFILES[profile], "fast")).stages) == 1


@pytest.mark.parametrize("dtype", ["q4_0", pytest.param("q6_k", marks=pytest.mark.heavy)])
def test_a_row_that_its_workgroups_pack_in_several_chunks(dtype):
    device = sg.device("vulkan", limits="intel-arc")
    case = Case(x=Input((1, 8192 + 768)), weight=Input((21, 8192 + 768), dtype))
    plan = plan_case(OPS["linear"], case, device.limits, "packed")
    assert len(plan.stages) == 1
    audit(device, plan, Arguments(OPS["linear"], case))
    result = runner.run("test", runner.Job(OPS["linear"], case, "packed"), device)
    assert result.status == "ok", result.reason


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_survives_packing_in_the_workgroup(bad):
    x = np.ones((1, 8192), np.float32)
    x[0, 50] = bad
    weight = sg.quantize(np.ones((21, 8192)), "q4_0", "vulkan@intel-arc")
    with sg.precision("fast"), sg.schedule("packed"):
        assert not np.isfinite(sg.linear(x, weight).numpy()).any()


@pytest.mark.parametrize("size", [0, 1e-4, 1e19, 1e30])
def test_a_norm_that_packs_takes_rows_of_any_size(size):
    rng = np.random.default_rng(0)
    x, norm = (
        (rng.normal(size=(1, 1, 256)) * size).astype(np.float32),
        rng.normal(size=256).astype(np.float32),
    )
    weight = sg.quantize(rng.normal(size=(72, 256)) / 16, "q4_0", "vulkan")
    with sg.precision("fast"), sg.schedule("packed"):
        got = OPS["linear_gated"].run({"x": x, "gate": weight, "up": weight, "norm": norm}, eps=1e-5)
    values = weight.numpy().astype(float)
    want = OPS["linear_gated"].reference(x.astype(float), values, values, norm=norm, eps=1e-5)
    assert nmse(got[0].numpy(), want[0]) <= ROUNDING_TOLERANCE["packed"]
    assert nmse(got[1].numpy(), want[1]) <= 1e-12
