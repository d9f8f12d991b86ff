"""What the products do besides giving right values: their schedules, their memory and their experts."""

import itertools

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.dtypes import WEIGHTS
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse

MIB = 1 << 20


def plan(op, limits="nvidia", **arguments):
    return plan_case(OPS[op], Case(**arguments), PROFILES[limits], None)


@pytest.mark.parametrize(
    ("tokens", "template", "rows"), [(1, "stream", 1), (7, "stream", 8), (512, "tiles", 128)]
)
def test_each_number_of_tokens_has_its_schedule(tokens, template, rows):
    (stage,) = plan("linear", x=Input((tokens, 2048)), weight=Input((4096, 2048), "q4_k")).stages
    assert (stage.shader.template, stage.kernel.tiling.tile["rows"]) == (f"matmul/{template}.wgsl.j2", rows)


def test_a_thin_output_is_split_along_k():
    product, merge = plan("out_prod", a=Input((8192, 1024)), b=Input((8192, 8))).stages
    assert sum(launch.groups for launch in product.launches) * product.shader.workgroup >= 256 * 128
    assert merge.shader.template == "sum_parts.wgsl.j2"


@pytest.mark.parametrize("dtype", WEIGHTS)
def test_weights_are_never_expanded(dtype):
    weight, experts, ids = Input((4096, 4096), dtype), Input((8, 4096, 4096), dtype), Input((3, 4), "i32")
    plans = [
        plan("linear", x=Input((1, 4096)), weight=weight),
        plan("linear", x=Input((64, 4096)), weight=weight),
        plan("out_prod", a=weight, b=Input((4096, 16), layout="transposed")),
        plan("linear_id", x=Input((3, 1, 4096)), weight=experts, ids=ids),
        plan("embedding", ids=ids, weight=weight),
    ]
    assert max(each.scratch_bytes for each in plans) <= 5 * MIB


def test_one_token_reads_only_its_experts():
    made = plan(
        "linear_id", x=Input((1, 1, 2880)), weight=Input((128, 2880, 2880), "mxfp4"), ids=Input((1, 4), "i32")
    )
    assert sum(launch.work for stage in made.stages for launch in stage.launches) < 3e8


@pytest.mark.parametrize("limit", [{"binding_bytes": 9000}, {"buffer_bytes": 9000}, {"groups": 3}])
@pytest.mark.parametrize("index", [0, 1])
def test_experts_spread_over_launches(held, limit, index):
    device, case = held(sg.device("vulkan"), **limit), list(OPS["linear_id"].cases())[index]
    stages = plan_case(OPS["linear_id"], case, device.limits, None).stages
    assert any(len(stage.launches) > 1 and "matmul" in stage.shader.template for stage in stages)
    result = runner.run("test", runner.Job(OPS["linear_id"], case, None), device)
    assert result.status == "ok", result.reason


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("bad", [-1, 5])
def test_an_expert_out_of_range_is_an_error(tokens, bad):
    ids = np.zeros((tokens, 3), np.int32)
    ids[-1, -1] = bad
    result = sg.linear_id(np.ones((tokens, 1, 96)), sg.quantize(np.ones((5, 68, 96)), "mxfp4"), ids)
    with pytest.raises(
        sg.OutOfRangeError, match=f"linear_id: ids holds {bad}; it must be at least 0 and below 5"
    ):
        result.numpy()


@pytest.mark.parametrize("limits", ["nvidia", "webgpu-default", "adreno-830", "lavapipe-22"])
@pytest.mark.parametrize("dtype", ["q6_k", "f16"])
def test_the_fused_loss_never_holds_all_logits(limits, dtype):
    inputs = {
        "x": Input((4096, 1152)),
        "weight": Input((262144, 1152), dtype),
        "target": Input((4096,), "i32"),
    }
    assert plan("linear_cross_entropy", limits, **inputs, with_gradient=True).scratch_bytes < 100 * MIB


def test_the_fused_loss_takes_the_memory_that_its_plan_says(monkeypatch):
    monkeypatch.setattr("shadegrad.ops.linear_cross_entropy_chunks._CHUNK_BYTES", MIB)
    device, rng = sg.device("vulkan"), np.random.default_rng(0)
    x = sg.tensor(rng.normal(size=(1001, 64)) / 8, device=device, requires_grad=True)
    weight, target = sg.quantize(rng.normal(size=(4000, 64)), "q4_0", device), rng.integers(-1, 4000, 1001)
    target[rng.random(1001) < 0.3] = -1
    before = device.memory().in_use
    device.reset_peak_memory()
    loss = sg.linear_cross_entropy(x, weight, target, ignore_index=-1)
    loss.backward()
    assert device.memory().peak - before < 2 * MIB < 1001 * 4000 * 4 / 7

    want = OPS["linear_cross_entropy"].reference(
        x.numpy().astype(float), weight.numpy(), target, with_gradient=True, ignore_index=-1
    )
    assert max(nmse(loss.numpy(), want[0]), nmse(x.grad.numpy(), want[1])) <= 1e-9


def test_a_head_gradient_adds_up_over_chunks(monkeypatch):
    monkeypatch.setattr("shadegrad.ops.linear_cross_entropy_chunks._CHUNK_BYTES", 4000)
    case = next(OPS["linear_cross_entropy_backward"].cases())
    result = runner.run(
        "test", runner.Job(OPS["linear_cross_entropy_backward"], case, None), sg.device("vulkan")
    )
    assert result.status == "ok", result.reason


def test_ignored_rows_are_never_read():
    x, target = np.ones((70, 64)), np.arange(70)
    x[::2], target[::2] = np.nan, -100
    x = sg.tensor(x, requires_grad=True)
    loss = sg.linear_cross_entropy(x, sg.quantize(np.ones((300, 64)), "q4_0"), target)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(300))
    assert not x.grad.numpy()[::2].any()


@pytest.mark.parametrize("bad", [-4, 300])
def test_a_fused_target_out_of_range_is_an_error(bad):
    loss = sg.linear_cross_entropy(
        np.ones((2, 64)), sg.quantize(np.ones((300, 64)), "q4_0"), np.array([0, bad])
    )
    with pytest.raises(sg.OutOfRangeError, match=f"linear_cross_entropy: target holds {bad}"):
        loss.item()


def test_an_ignored_row_has_no_gradient_whatever_comes_from_above():
    x = sg.tensor(np.ones((4, 8)), requires_grad=True)
    losses = sg.linear_cross_entropy(
        x, np.eye(12, 8), np.array([0, -100, 1, 2]), softcap=1.5, reduction="none"
    )
    losses.backward(np.array([1, np.inf, 1, 1]))
    assert not x.grad.numpy()[1].any()


def test_a_copy_of_x_counts_against_the_fused_loss():
    inputs = {"x": Input((2, 2048, 3840), layout="swapped"), "target": Input((2, 2048), "i32")}
    assert (
        plan("linear_cross_entropy", **inputs, weight=Input((262144, 3840), "q4_0")).scratch_bytes < 100 * MIB
    )


@pytest.mark.parametrize(("value", "upstream"), [(100.0, 1.0), (2.0**-14, 2.0**-16)])
def test_an_f32_weight_gets_an_f32_gradient_from_f16_activations(value, upstream):
    weight = sg.zeros((4, 8), requires_grad=True)
    sg.linear(sg.full((1024, 8), value, "f16"), weight).backward(upstream)
    np.testing.assert_array_equal(weight.grad.numpy(), 1024 * value * upstream)


@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32, 512])
def test_every_option_of_a_gpu_compiles(tokens):
    limits = PROFILES["nvidia"]
    views = {"x": Input((tokens, 4096)).view(limits), "weight": Input((4096, 4096), "q4_1").view(limits)}
    ((key, options),) = OPS["linear"].make_plan(Target(limits, "fast"), views, {}).choices.items()
    for option in {name.partition("x")[0]: name for name in options}.values():
        for stage in OPS["linear"].make_plan(Target(limits, "fast", None, {key: option}), views, {}).stages:
            assert compile_glsl(assemble(stage.shader, "glsl").text)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_tuning_reaches_the_products_of_a_model(precision):
    def keys(case):
        views = {name: each.view(PROFILES["nvidia"]) for name, each in case.inputs.items()}
        return OPS["linear"].make_plan(Target(PROFILES["nvidia"], precision), views, {}).choices.keys()

    reached = {key for case in OPS["linear"].tuning_cases() for key in keys(case)}
    for tokens, dtype in itertools.product((1, 8, 512, 4096), ("f16", "q4_k")):
        assert keys(Case(x=Input((tokens, 4096)), weight=Input((4096, 4096), dtype))) <= reached


def test_eight_tokens_with_a_gpus_tiles():
    case = Case(x=Input((7, 256)), weight=Input((64, 256), "q4_0"))
    result = runner.run("test", runner.Job(OPS["linear"], case, None), sg.device("vulkan", limits="nvidia"))
    assert result.status == "ok", result.reason
