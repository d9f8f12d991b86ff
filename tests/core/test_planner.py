"""Plans alone, for sizes and devices that cannot be run here."""

from dataclasses import replace

import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.kernel import Kernel, Tiling, read, write
from shadegrad.core.planner import Planner, Target
from shadegrad.core.profiles import MIB, PROFILES
from shadegrad.core.view import fresh_view
from shadegrad.runtime.registry import OPS
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.fuzz.plans import check_plan

WEBGPU = PROFILES["webgpu-default"]


def checked(op, case, limits=WEBGPU, schedule=None):
    plan = plan_case(OPS[op], case, limits, schedule)
    storages = [
        fresh_view(each.placement()[0], as_dtype(each.dtype), limits) for each in case.inputs.values()
    ]
    check_plan(plan, storages, limits)
    return plan


def launches(plan):
    return [launch for stage in plan.stages for launch in stage.launches]


def attention(queries, keys, heads=8, size=64, **options):
    kv = Input((1, heads, keys, size), "f16")
    return Case(q=Input((1, heads, queries, size)), k=kv, v=kv, **options)


def backward(forward):
    q = forward.inputs["q"]
    return Case(grad=q, **forward.inputs, out=q, lse=Input(q.shape[:3]), **forward.options)


@pytest.mark.parametrize(
    ("count", "groups"), [(1, [1]), (64, [1]), (65, [2]), (65535 * 64 + 1, [32768, 32768])]
)
def test_a_grid_has_exactly_the_groups_that_its_tiles_need(count, groups):
    planner = Planner(Target(WEBGPU), inputs=0)
    planner.add(Kernel("any", Tiling(64, {"items": 64}), {"y": write(planner.new((count,)), "items")}))
    assert [launch.groups for launch in launches(planner.finish(()))] == groups


def test_operands_that_disagree_on_an_axis_are_refused():
    planner = Planner(Target(WEBGPU), inputs=0)
    operands = {"x": read(planner.new((3, 4)), "rows cols"), "y": write(planner.new((5, 4)), "rows cols")}
    with pytest.raises(sg.ShaderError, match="'rows' is 5 long in y but 3"):
        planner.add(Kernel("any", Tiling(64, {"rows": 1}), operands))


@pytest.mark.parametrize(
    ("tiling", "params", "problem"),
    [
        (Tiling(64, {}), {"count": 2**31}, "the parameter count is"),
        (Tiling(64, {}), {"gain": 1e39}, "the parameter gain is"),
        (Tiling(64, {"cols": 0}), {}, "the tiling has 0 for cols"),
        (Tiling(128 / 2, {}), {}, "the tiling has 64.0 for the workgroup"),
        (Tiling(64, {}, {"tile": ("f16", 4)}), {}, "the shared array tile is f16"),
    ],
)
def test_values_that_no_shader_can_hold_are_refused(tiling, params, problem):
    planner = Planner(Target(WEBGPU), inputs=0)
    with pytest.raises(sg.ShaderError, match=problem):
        planner.add(Kernel("any", tiling, {"y": write(planner.new([4], "F16"), "cols")}, params=params))


def test_a_form_in_parts_needs_a_reduced_axis():
    with pytest.raises(sg.ShaderError, match="has a Reduction"):
        Planner(Target(WEBGPU), 0).add_reduction(
            Kernel("any", Tiling(64, {}), {}), list, shortest=1, state_bytes=4
        )


def test_an_output_without_a_parallel_axis_is_refused():
    planner = Planner(Target(WEBGPU), inputs=0)
    operands = {"x": read(planner.new((3, 4)), "rows cols"), "y": write(planner.new((4,)), "cols")}
    with pytest.raises(sg.ShaderError, match="stored twice"):
        planner.add(Kernel("any", Tiling(64, {"rows": 1}), operands))


@pytest.mark.parametrize("profile", PROFILES)
def test_every_listed_case_fits_every_profile(profile):
    for op in OPS.values():
        for case in (*op.cases(), *op.perf_cases()):
            assert checked(op.name, case, PROFILES[profile]).outputs


@pytest.mark.parametrize("size", [4, 8, 16, 32, 64, 128])
def test_every_subgroup_size_plans(size):
    limits = replace(PROFILES["vulkan-minimum"], subgroup_size=size)
    for op in OPS.values():
        for case in op.cases() if "subgroup" in op.schedules else ():
            stages = checked(op.name, case, limits, "subgroup").stages
            # Sums down columns and of nothing, and an adapter's matmuls on rounded rows, have one schedule.
            templates = {stage.shader.template.partition(".")[0] for stage in stages}
            single = templates <= {"sum_columns", "fill"}
            single |= "units" in case.inputs and templates == {"matmul/thin"}
            assert any(stage.shader.subgroups for stage in stages) or single


@pytest.mark.parametrize("profile", ["webgpu-default", "adreno-830", "mali-g76", "nvidia"])
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("matmul", Case(a=Input((104, 21)), b=Input((21, 10342400)))),
        (
            "geglu_backward",
            Case(**dict.fromkeys(("grad", "gate", "up"), Input((65537, 32768), "f16")), approximate="tanh"),
        ),
        ("out_prod", Case(a=Input((151936, 4096), "q8_0"), b=Input((151936, 64), layout="transposed"))),
        ("linear", Case(x=Input((1, 4096)), weight=Input((151936, 4096), "q8_0"))),
        ("softmax", Case(x=Input((2, 300_000_001)))),
        ("softmax", Case(x=Input((40000, 40000)), axis=0)),
        (
            "cross_entropy_backward",
            Case(grad=1.0, logits=Input((8192, 262144), "f16"), target=Input((8192,), "i32")),
        ),
        ("attention", attention(1, 4_000_000)),
        ("attention_backward", backward(attention(16384, 16384, causal=True))),
        (
            "write_cache",
            Case(
                cache=Input((1, 2, 4_000_000, 128), "q8_0"),
                rows=Input((1, 2, 1, 128)),
                position=Input((1,), "i32"),
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_beyond_one_binding_or_32_bits_are_split(profile, op, case):
    assert launches(checked(op, case, PROFILES[profile]))


def test_adreno_never_binds_more_than_128_mib_at_once():
    case = Case(a=Input((16384, 4096), "f16"), b=Input((16384, 2048)))
    totals = [
        sum(w.size for w in x.windows) for x in launches(checked("out_prod", case, PROFILES["adreno-830"]))
    ]
    assert 32 * MIB < max(totals) <= 128 * MIB


def test_long_work_is_cut_to_the_watchdog_budget():
    found = launches(
        checked("attention", attention(512, 65536, heads=32, size=128), replace(WEBGPU, work=10**10))
    )
    assert max(launch.work for launch in found) <= 10**10
    assert sum(launch.work for launch in found) >= 4 * 32 * 512 * 65536 * 128


@pytest.mark.parametrize("op", ["attention", "attention_backward"])
@pytest.mark.parametrize("options", [{"window": 128}, {"causal": True}], ids=["window", "causal"])
def test_scratch_grows_linearly_and_so_does_work_under_a_window(op, options):
    def cost(tokens):
        case = attention(tokens, tokens, **options)
        plan = checked(op, case if op == "attention" else backward(case), PROFILES["nvidia"])
        work = sum(launch.work for launch in launches(plan))
        return sum(slot.view.size for slot in plan.slots), work if "window" in options else 0

    assert all(large <= 10.5 * small for small, large in zip(cost(16384), cost(163840), strict=True))


def test_no_launch_of_causal_attention_passes_the_work_budget():
    (stage, _) = checked("attention", attention(16384, 16384, heads=4, size=128, causal=True)).stages
    for launch in stage.launches:
        box = dict(zip(stage.shader.axes, launch.box, strict=True))
        (query, queries), (key, keys) = box["queries"], box["keys"]
        scores = sum(min(max(row + 1 - key, 0), keys) for row in range(query, query + queries))
        assert 4 * 128 * scores * box["kv_heads"][1] <= WEBGPU.work


def test_a_large_f32_product_takes_no_scratch():
    case = Case(x=Input((4096, 2880)), weight=Input((201088, 2880), "f16"))
    assert len(checked("linear", case, PROFILES["adreno-750"]).slots) == 1


def test_a_view_that_spreads_a_head_over_too_much_memory_is_gathered_first():
    keys = Input((1, 1, 1_000_000, 64), layout="transposed")
    plan = checked("attention", Case(q=Input((1, 1, 8, 64)), k=keys, v=keys._replace(layout="dense")))
    assert plan.stages[0].shader.template == "copy.wgsl.j2"


def test_what_cannot_be_split_is_refused_by_name():
    with pytest.raises(sg.LimitError, match="add: is too large for the device's group count"):
        checked("add", Case(a=Input((1 << 30, 1)), b=Input((1, 1 << 30))))
    with pytest.raises(sg.LimitError, match="bytes of shared memory; the limit is 4096"):
        checked("matmul", Case(a=Input((64, 64)), b=Input((64, 64))), replace(WEBGPU, shared_bytes=4096))


def test_empty_results_dispatch_nothing():
    assert launches(checked("softmax", Case(x=Input((0, 8))))) == []


@pytest.mark.parametrize("profile", ["lavapipe", "nvidia", "webgpu-default"])
def test_a_new_sequence_length_needs_no_new_shader(profile):
    def shaders(tokens):
        case = attention(tokens, tokens, mask=Input((tokens, tokens), "bool"), causal=True)
        plans = (
            checked("attention", case, PROFILES[profile]),
            checked("attention", attention(1, tokens), PROFILES[profile]),
        )
        return {stage.shader for plan in plans for stage in plan.stages}

    assert shaders(2048) == shaders(2049) == shaders(3001)


def test_a_profile_takes_the_smaller_limits_and_keeps_the_subgroup():
    held = PROFILES["lavapipe"].within(PROFILES["adreno-830"])
    assert (held.binding_bytes, held.buffer_bytes, held.dispatch_bytes) == (128 * MIB, 1024 * MIB, 128 * MIB)
    assert (held.subgroup_size, held.binding_alignment) == (8, 64)
    assert "vector_loads" not in held.features


def test_a_backend_that_binds_whole_buffers_keeps_to_a_smaller_profile():
    whole = replace(WEBGPU, binding_bytes=512 * MIB, buffer_bytes=512 * MIB, binding_alignment=512 * MIB)
    case = Case(a=Input((16384, 4096)), b=Input((16384, 64)))
    for profile in ("webgpu-default", "adreno-830"):
        assert launches(checked("out_prod", case, whole.within(PROFILES[profile])))
