"""When attention takes matrix units, and that f16's narrow range never shows in its results."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.limits import MatrixUnit
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.ops.attention import reference
from shadegrad.ops.attention.backward import BACKWARD
from shadegrad.ops.attention.forward import ATTENTION
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.needs("matrices")

TOKENS = 100


def planned(profile="nvidia", precision="fast", dtype="f32", queries=512, size=64):
    limits = PROFILES[profile]
    views = {name: Input((1, 8, queries if name == "q" else 512, size), dtype).view(limits) for name in "qkv"}
    return ATTENTION.make_plan(Target(limits, precision), views, {})


def matrix_kernels(plan):
    return sum(bool(stage.shader.matrices) for stage in plan.stages)


@pytest.mark.parametrize(
    ("call", "count"),
    [
        ({}, 1),
        ({"size": 256}, 1),
        ({"size": 576}, 1),
        ({"profile": "amd-rdna", "size": 512}, 1),
        ({"profile": "amd-rdna", "size": 128}, 1),
        ({"precision": "exact", "dtype": "f16"}, 1),
        ({"precision": "exact"}, 0),
        ({"precision": "exact", "dtype": "bf16"}, 0),
        ({"profile": "lavapipe"}, 0),
        ({"profile": "apple-m"}, 0),
        ({"queries": 1}, 0),
    ],
    ids=str,
)
def test_matrices_are_the_default_where_they_pay_and_may_round(call, count):
    assert matrix_kernels(planned(**call)) == count


def test_the_tuner_is_not_offered_rounding_under_exact_precision():
    (options,) = planned(precision="exact").choices.values()
    assert len(options) > 1
    assert not any("matrix" in name for name in options)


@pytest.mark.parametrize(("op", "count"), [(ATTENTION, 1), (BACKWARD, 2)], ids=["forward", "backward"])
@pytest.mark.parametrize("profile", ["nvidia", "amd-rdna", "lavapipe"])
def test_the_case_that_is_run_on_every_schedule_takes_matrices(op, count, profile):
    assert matrix_kernels(plan_case(op, next(op.cases()), PROFILES[profile], "matrix")) == count


@pytest.mark.parametrize("op", [ATTENTION, BACKWARD], ids=["forward", "backward"])
@pytest.mark.parametrize("profile", ["nvidia", "amd-rdna", "webgpu-compat"])
def test_each_option_plans_a_kernel_of_its_own(op, profile):
    limits = PROFILES[profile]
    for case in op.tuning_cases():
        views = {name: each.view(limits) for name, each in case.inputs.items()}
        for key, names in op.make_plan(Target(limits, "fast"), views, case.options).choices.items():
            plans = [op.make_plan(Target(limits, "fast", None, {key: n}), views, case.options) for n in names]
            assert len({tuple(stage.shader for stage in plan.stages) for plan in plans}) == len(names)


@pytest.mark.parametrize(
    ("profile", "unit"),
    [("nvidia", (16, 16, 16, 32)), ("amd-rdna", (16, 16, 16, 64)), ("intel-arc", (8, 16, 16, 16))],
)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_backward_pass_stays_on_matrices_at_every_head_size(profile, unit, size):
    limits = replace(PROFILES[profile], features=PROFILES["nvidia"].features, matrix_unit=MatrixUnit(*unit))
    inputs = {name: Input((1, 8, 512, size)) for name in ("grad", "q", "k", "v", "out")}
    case = Case(**inputs, lse=Input((1, 8, 512)))
    assert matrix_kernels(plan_case(BACKWARD, case, limits, "matrix")) == 2


def arrays(heads=(4, 2), size=64):
    """q, k, v and grad. By default they share the shaders of the ops' first case, which compile slowly."""
    rng, (query_heads, kv_heads) = np.random.default_rng(0), heads
    counts = (query_heads, kv_heads, kv_heads, query_heads)
    return [rng.normal(size=(1, count, TOKENS, size)).astype(np.float32) for count in counts]


def both_passes(q, k, v, grad, device=None, precision="fast", **options):
    with sg.precision(precision), sg.schedule("matrix"):
        q = sg.tensor(q, device=device or sg.device("vulkan"))
        out, lse = sg.attention(q, k, v, return_lse=True, **options)
        gradients = sg.attention_backward(grad, q, k, v, out, lse, **options)[:3]
    return [each.numpy().astype(np.float64) for each in (out, lse, *gradients)]


def expected(out, *tensors, **options):
    q, k, v, grad = (each.astype(np.float64) for each in tensors)
    return [*reference.forward(q, k, v, **options), *reference.backward(grad, q, k, v, out, **options)[:3]]


def check(*tensors, **options):
    results = both_passes(*tensors, **options)
    for got, want in zip(results, expected(results[0], *tensors, **options), strict=True):
        assert nmse(got, want) < 2e-5


@pytest.mark.heavy
@pytest.mark.parametrize(
    "factors", [(1e9, 1e-9, 1e12, 1e-10), (1e-7, 1e7, 1e-20, 1e20), (1, 1, 1, 1e-25), (1, 1, 0, 0)], ids=str
)
def test_tensors_beyond_f16s_range_survive(factors):
    check(*(each * np.float32(factor) for each, factor in zip(arrays(), factors, strict=True)), causal=True)


@pytest.mark.heavy
def test_a_small_gradient_survives_beside_large_ones():
    q, k, v, grad = arrays()
    grad *= np.float32(1e-5) ** (np.arange(TOKENS, dtype=np.float32)[:, None] % 4)
    out, _, dq, _, _ = both_passes(q, k, v, grad)
    want = expected(out, q, k, v, grad)[2]
    assert max(nmse(dq[:, :, row::4], want[:, :, row::4]) for row in range(4)) < 2e-5


@pytest.mark.heavy
def test_huge_values_of_keys_that_lose_their_weight_drown_nothing():
    q, k, v, grad = arrays()
    q[..., 0], k[:, :, :40, 0] = 32, -32
    v[:, :, :40] *= 1e15
    check(q, k, v, grad)


@pytest.mark.heavy
def test_an_infinite_value_spoils_only_its_own_dimension():
    q, k, v, grad = arrays()
    want = reference.forward(q, k, v)[0]
    v[:, :, 7, 0] = np.inf
    out = both_passes(q, k, v, grad)[0]
    assert not np.isfinite(out[..., 0]).any()
    assert nmse(out[..., 1:], want[..., 1:]) < 2e-5


@pytest.mark.heavy
def test_hidden_tiles_are_never_visited_and_every_run_gives_the_same_bits():
    q, k, v, grad = arrays()
    clean = both_passes(q, k, v, grad, window=9)
    k[:, :, 0] = v[:, :, 0] = np.nan
    spoiled = both_passes(q, k, v, grad, window=9)
    for got, want in zip(spoiled[:3], clean[:3], strict=True):
        assert_array_equal(got[:, :, 64:], want[:, :, 64:], strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize("work", [10**9, 300_000], ids=["whole", "resumed"])
def test_f16_meets_the_ordinary_tolerances_with_a_gpus_tiles(work):
    device = sg.device("vulkan")._hold_to("test", replace(PROFILES["nvidia"], work=work))
    q, k, v, grad = arrays((2, 2), 16)
    # Logits that keep rising make every step rescale its sums.
    q[..., 0], k[..., 0] = 16, np.linspace(-4, 4, TOKENS)
    tensors = [each.astype(np.float16) for each in (q, k, v, grad)]
    results = both_passes(*tensors, device, "exact")
    tolerances = (1e-6, 1e-9, 1e-6, 1e-6, 1e-6)
    for got, want, most in zip(results, expected(results[0], *tensors), tolerances, strict=True):
        assert nmse(got, want) < most


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"bounds": np.repeat([(0, 7), (7, 90), (90, TOKENS)], [7, 83, TOKENS - 90], 0)}],
    ids=["causal", "bounds"],
)
def test_a_gpu_with_few_registers_and_little_shared_memory(options):
    limits = replace(PROFILES["nvidia"], registers=128, shared_bytes=9 << 10)
    tensors = arrays((1, 1))
    results = both_passes(*tensors, sg.device("vulkan")._hold_to("test", limits), **options)
    for got, want in zip(results, expected(results[0], *tensors, **options), strict=True):
        assert 0 < nmse(got, want) < 2e-5


@pytest.mark.heavy
@pytest.mark.parametrize("exact_in_bf16", [False, True])
def test_channels_with_large_offsets_cost_no_more_than_in_pytorchs_bf16(exact_in_bf16):
    torch, tensors = importlib.import_module("torch"), arrays()
    tensors[0][..., 0] += 50
    tensors[1][..., 0] += 300
    q, k, v, grad = rounded = [torch.from_numpy(each).bfloat16().requires_grad_() for each in tensors]
    if exact_in_bf16:
        tensors = [each.detach().float().numpy() for each in rounded]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    theirs = [each.detach().double().numpy() for each in (out, *torch.autograd.grad(out, (q, k, v), grad))]
    ours = both_passes(*tensors, causal=True)
    wanted = expected(
        reference.forward(*(x.astype(float) for x in tensors[:3]), causal=True)[0], *tensors, causal=True
    )
    del ours[1], wanted[1]
    for mine, other, want in zip(ours, theirs, wanted, strict=True):
        assert nmse(mine, want) <= nmse(other, want)
