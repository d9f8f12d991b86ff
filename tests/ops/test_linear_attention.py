"""What the ops' own cases do not show. The quick tests have their layouts, and so share their shaders."""

import importlib

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input, integers, uniform
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.compare import nmse

NAMES = ("q", "k", "v", "g", "beta")


def rule_inputs(batch=1, tokens=100, heads=(2, 4), sizes=(40, 24)):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, batch, tokens, heads[0], sizes[0]))
    v, gates = rng.normal(size=(batch, tokens, heads[1], sizes[1])), rng.random((2, batch, tokens, heads[1]))
    return [each.astype(np.float32) for each in (q, k, v, -0.2 * gates[0], gates[1])]


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def bounds_of(*ends):
    pairs = np.array([(0, *ends[:-1]), ends], np.int32).T
    return pairs.repeat(pairs[:, 1] - pairs[:, 0], 0)


def both_ways(op, arrays, grad, **options):
    leaves = [sg.tensor(each, requires_grad=True) for each in arrays]
    result = op(*leaves, **options)
    result.backward(grad)
    return [result.numpy(), *(each.grad.numpy() for each in leaves)]


@pytest.mark.parametrize("example", [slice(0, 7), slice(7, 64), slice(64, 65), slice(65, 98), slice(98, 100)])
def test_nan_stays_in_its_packed_example(example):
    bounds, others = bounds_of(7, 64, 65, 98, 100), np.ones(100, bool)
    others[example] = False

    def run(*arrays):
        *inputs, grad, x, x_grad = arrays
        convolved = both_ways(sg.causal_conv1d, [x, normal(8, 4)], x_grad, activation="silu", bounds=bounds)
        return both_ways(sg.gated_delta_rule, inputs, grad, l2_norm=True, bounds=bounds) + convolved[:2]

    arrays = [*rule_inputs(), normal(1, 100, 4, 24), normal(1, 100, 8), -normal(1, 100, 8)]
    clean = run(*arrays)
    for each in arrays:
        each[:, example] = np.nan
    for got, want in zip(run(*arrays), clean, strict=True):
        assert np.isfinite(want).all()
        assert got[:, others].tobytes() == want[:, others].tobytes()


def test_a_padded_prefill_and_captured_steps_continue_each_sequence():
    inputs, x, weight = rule_inputs(3, 43, (1, 2), (128, 20)), normal(3, 43, 260), normal(260, 4)
    counts = np.array([40, 0, 2], np.int32)
    whole = (
        OPS["gated_delta_rule"].reference(**dict(zip(NAMES, inputs, strict=True)), l2_norm=True)[0],
        OPS["causal_conv1d"].reference(x=x, weight=weight, activation="silu")[0],
    )
    memory, recent, taps = sg.zeros((3, 2, 128, 20)), sg.zeros((3, 3, 260)), sg.tensor(weight)

    def step(lengths, x, *inputs):
        return (
            sg.gated_delta_rule(*inputs, state=memory, l2_norm=True, lengths=lengths),
            sg.causal_conv1d(x, taps, state=recent, activation="silu", lengths=lengths),
        )

    def tokens_at(positions):
        return [
            sg.tensor(np.ones(3, np.int32)),
            *(sg.tensor(a[range(3), positions, None]) for a in (x, *inputs)),
        ]

    plan = sg.capture(step, *tokens_at(counts))
    step(counts, x, *inputs)
    for positions in counts + np.arange(3)[:, None]:
        for got, want in zip(plan(*tokens_at(positions)), whole, strict=True):
            assert nmse(got.numpy(), want[range(3), positions, None]) <= 1e-9


def qwen(tokens, heads=32, **more):
    keys, gates = Input((1, tokens, 16, 128)), Input((1, tokens, heads))
    return Case(q=keys, k=keys, v=Input((1, tokens, heads, 128)), g=gates, beta=gates, **more)


def test_decoding_is_one_dispatch_for_each_op():
    lengths = Input((1,), "i32")
    convolution = Case(
        x=Input((1, 1, 8192)), weight=Input((8192, 4)), state=Input((1, 3, 8192)), lengths=lengths
    )
    rule = qwen(1, state=Input((1, 32, 128, 128)), lengths=lengths)
    for name, case in (("causal_conv1d", convolution), ("gated_delta_rule", rule)):
        plan = plan_case(OPS[name], case, PROFILES["nvidia"], None)
        assert [len(stage.launches) for stage in plan.stages] == [1]


def test_a_long_sequence_fills_a_gpu_and_takes_little_scratch():
    tokens = 32768
    case = qwen(tokens, grad=Input((1, tokens, 32, 128)))
    plan = plan_case(OPS["gated_delta_rule_backward"], case, PROFILES["nvidia"], None)
    assert plan.scratch_bytes <= (400 << 20) + tokens * (10 << 10)
    plan = plan_case(OPS["gated_delta_rule"], qwen(tokens, 16), PROFILES["nvidia"], None)
    assert min(launch.groups for stage in plan.stages for launch in stage.launches) >= 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": np.zeros((1, 4, 40, 24))}, "state is ndarray; give a tensor"),
        ({"k": normal(1, 100, 4, 40)}, "it must be .* the shape of q"),
        ({"g": normal(1, 4, 100)}, r"\[batch, tokens, value heads\]"),
        ({"q": normal(1, 100, 3, 40), "k": normal(1, 100, 3, 40)}, "v has 4 heads and k has 3"),
        ({"q": normal(1, 100, 2, 257), "k": normal(1, 100, 2, 257)}, "from 1 to 256"),
        ({"head_order": "mixed"}, "'grouped' or 'tiled'"),
        ({"bounds": bounds_of(100), "lengths": [5]}, "both bounds and lengths"),
        ({"bounds": bounds_of(99)}, "bounds has shape"),
        ({"lengths": [101]}, "lengths holds 101; it must be from 0 to 100"),
        ({"bounds": bounds_of(50, 100).clip(0, 99)}, "bounds is wrong at token 99"),
        ({"bounds": np.array([[0, 60]] * 50 + [[50, 100]] * 50, np.int32)}, "bounds is wrong at token 50"),
    ],
)
def test_bad_arguments_of_the_rule(change, message):
    arguments = dict(zip(NAMES, rule_inputs(), strict=True)) | change
    with pytest.raises(sg.Error, match=message):
        sg.gated_delta_rule(**arguments).numpy()


def test_bad_arguments_of_the_convolution():
    x, weight = normal(2, 1, 8), sg.tensor(normal(8, 4))
    with pytest.raises(sg.ArgumentError, match=r"must be \[channels, taps\]"):
        sg.causal_conv1d(x, weight.mT)
    with pytest.raises(sg.ArgumentError, match=r"Conv1d, give weight\[:, 0\]"):
        sg.causal_conv1d(x, weight[:, None])
    with pytest.raises(sg.ArgumentError, match=r"must be \(2, 3, 8\)"):
        sg.causal_conv1d(x, weight, state=sg.zeros((2, 8, 3)))
    with pytest.raises(sg.OutOfRangeError, match="lengths holds -1"):
        sg.causal_conv1d(x, weight, state=sg.zeros((2, 3, 8)), activation="silu", lengths=[1, -1]).numpy()
    with pytest.raises(sg.GradientError, match="changes state in place"):
        sg.causal_conv1d(x, weight.requires_grad_(), state=sg.zeros((2, 3, 8)))


def check(name, device, **arguments):
    result = runner.run("test", runner.Job(OPS[name], Case(**arguments), None), device)
    assert result.status == "ok", result.reason


def rule_case(batch, tokens, heads, sizes, dtype="f32"):
    keys, values = (Input((batch, tokens, *each), dtype) for each in zip(heads, sizes, strict=True))
    g, beta = (Input(values.shape[:3], fill=uniform(*ends)) for ends in ((-0.02, 0), (0, 1)))
    return {"q": keys, "k": keys, "v": values, "g": g, "beta": beta, "l2_norm": True}


@pytest.mark.heavy
def test_a_long_sequence_in_many_buffers_and_launches(held):
    """It has several stretches in the backward pass, and seams inside its chunks."""
    device = held(sg.device("vulkan"), buffer_bytes=50_000, loop_steps=5000)
    rule, lengths = rule_case(2, 4203, (1, 2), (8, 4)), Input((2,), "i32", integers(4000, 4203))
    check("gated_delta_rule", device, **rule, lengths=lengths, state=Input((2, 2, 8, 4)))
    check("gated_delta_rule_backward", device, **rule, lengths=lengths, grad=rule["v"])
    convolution = {"x": Input((2, 4203, 7)), "weight": Input((7, 6)), "bias": Input((7,)), "lengths": lengths}
    check("causal_conv1d", device, **convolution, state=Input((2, 5, 7)))
    check("causal_conv1d_backward", device, **convolution, grad=convolution["x"])


@pytest.mark.heavy
def test_the_kernels_of_a_gpu_on_the_least_of_devices():
    device, rule = sg.device("vulkan", limits="webgpu-compat"), rule_case(1, 45, (1, 2), (256, 20), "bf16")
    check("gated_delta_rule_backward", device, **rule, grad=rule["v"])
    for tokens in (2, 45):
        rule = rule_case(1, tokens, (1, 2), (256, 20), "bf16")
        check("gated_delta_rule", device, **rule, state=Input((1, 2, 256, 20), "f16"))


@pytest.fixture(scope="module")
def peer():
    return importlib.import_module("torch"), importlib.import_module(
        "transformers.models.qwen3_5.modeling_qwen3_5"
    )


@pytest.mark.heavy
def test_the_rule_against_transformers(peer):
    torch, qwen3_5 = peer
    arrays, grad = rule_inputs(1, 150), normal(1, 150, 4, 24)
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    result, _ = qwen3_5.torch_chunk_gated_delta_rule(*leaves, use_qk_l2norm_in_kernel=True)
    result.backward(torch.tensor(grad))
    theirs = [result.detach().numpy(), *(each.grad.numpy() for each in leaves)]
    assert max(map(nmse, both_ways(sg.gated_delta_rule, arrays, grad, l2_norm=True), theirs)) <= 1e-9

    start = normal(1, 4, 40, 24)
    result, end = qwen3_5.torch_recurrent_gated_delta_rule(
        *map(torch.tensor, arrays), torch.tensor(start), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    state = sg.tensor(start)
    assert nmse(sg.gated_delta_rule(*arrays, state=state, l2_norm=True).numpy(), result.numpy()) <= 1e-9
    assert nmse(state.numpy(), end.numpy()) <= 1e-9


@pytest.mark.heavy
@pytest.mark.parametrize("beta", [0.95, 1.95])
def test_with_one_key_throughout_gradients_are_about_as_exact_as_transformers(peer, beta):
    """Each token then overwrites the last, and in chunks g's gradient is a small sum of large terms."""
    torch, qwen3_5 = peer
    q, k, v, g, _ = rule_inputs()
    arrays, grad = [q, k[:, :1].repeat(100, 1), v, 0 * g, np.full_like(g, beta)], normal(*v.shape)
    exact = OPS["gated_delta_rule_backward"].reference(
        grad=grad.astype(float),
        **{n: x.astype(float) for n, x in zip(NAMES, arrays, strict=True)},
        l2_norm=True,
    )
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    qwen3_5.torch_chunk_gated_delta_rule(*leaves, use_qk_l2norm_in_kernel=True)[0].backward(
        torch.tensor(grad)
    )
    ours = both_ways(sg.gated_delta_rule, arrays, grad, l2_norm=True)[1:]
    for got, leaf, want in zip(ours, leaves, exact, strict=True):
        assert nmse(got, want) <= max(1e-9, 2 * nmse(leaf.grad.numpy(), want))


@pytest.mark.heavy
def test_the_convolution_against_transformers(peer):
    torch, qwen3_5 = peer
    arrays, grad = [normal(2, 70, 24), normal(24, 4), normal(24)], -normal(2, 70, 24)[:, ::-1].copy()
    x, weight, bias = leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    result = qwen3_5.causal_conv1d_fn(x.mT, weight, bias, "silu").mT
    result.backward(torch.tensor(grad))
    theirs = [result.detach().numpy(), *(each.grad.numpy() for each in leaves)]
    assert max(map(nmse, both_ways(sg.causal_conv1d, arrays, grad, activation="silu"), theirs)) <= 1e-9

    state, their_state = sg.tensor(normal(2, 3, 24)), torch.tensor(normal(2, 3, 24))
    with torch.no_grad():
        result = qwen3_5.causal_conv1d_update(x.mT, their_state.mT, weight, bias).mT
    assert nmse(sg.causal_conv1d(*arrays, state=state).numpy(), result.numpy()) <= 1e-9
    assert state.numpy().tolist() == their_state.tolist()
