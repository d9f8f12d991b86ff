import importlib
import math

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.profiles import PROFILES
from shadegrad.ops import random
from shadegrad.ops.frames.threefry import KEY_INPUT, random_bits
from shadegrad.testing.arguments import plan_case


def words(text):
    return [int(word, 16) for word in text.split()]


def ones(device=None, **options):
    return sg.ones((4, 64), device=device, **options)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0 0 0", "9c6ca96a e17eae66 fc10ecd4 5256a7d8"),
        ("ffffffff " * 4, "ffffffff " * 4, "2a881696 57012287 f6c7446e a16a6732"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0 082efa98 ec4e6c89",
            "59cd1dbb b8879579 86b5d00c ac8b6d84",
        ),
    ],
)
def test_the_reference_gives_random123s_known_answers(counter, key, expected):
    assert random_bits(words(key), *words(counter)).tolist() == words(expected)


def test_values_follow_from_the_seed_the_count_of_draws_and_the_index(device):
    sg.seed(7 + (9 << 32))
    for count, shape in enumerate([(24,), (2, 3, 4), (0,), (), (3, 7)]):
        bits = random_bits([7, 9, count, 0], np.arange(6), 0, 0, 0).ravel()[: math.prod(shape)]
        assert sg.rand(shape, device=device).numpy().ravel().tolist() == ((bits >> 8) / 2**24).tolist()


def test_cuts_and_layouts_change_no_value(device, held):
    def draws(on, layout):
        sg.seed(1)
        x = layout(sg.tensor(np.arange(1, 2815).reshape(42, 67), "f32", on))
        return [each.numpy().tolist() for each in (sg.dropout(x, 0.5), sg.rand((42, 67), device=on))]

    # Buffers of 3 rows put launches at every offset within a group of four.
    small = held(device, buffer_bytes=1024, binding_bytes=1024)
    assert draws(small, lambda x: x) == draws(device, lambda x: x.mT.clone().mT)


def test_more_elements_than_32_bits_count_do_not_repeat(monkeypatch):
    case = Case(into=Input((5, 1 << 30), "f16"), key=KEY_INPUT)
    stages = plan_case(random.RAND, case, PROFILES["nvidia"], None).stages
    assert [stage.kernel.params["stretch"] for stage in stages] == list(range(5))
    monkeypatch.setattr(random, "STRETCH", 256)
    sg.seed(2)
    assert len(np.unique(sg.rand((250, 4)).numpy(), axis=0)) == 250


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_rand_stays_below_1_and_has_no_bias(dtype):
    sg.seed(3)
    values = sg.rand(1 << 19, dtype).numpy().astype(float)
    assert 0 <= values.min() < 1e-4
    assert 0.996 < values.max() < 1
    assert values.mean() == pytest.approx(0.5, abs=1.2e-3)


def test_randn_has_normal_tails_and_independent_neighbours():
    sg.seed(4)
    values = sg.randn(1 << 19).numpy().astype(float)
    for bound in (-4, -3, -1, 0, 1e-3, 2, 4):
        expected = len(values) * math.erfc(abs(bound) / math.sqrt(2)) / 2
        beyond = (values < bound if bound < 0 else values > bound).sum()
        assert abs(beyond - expected) < 4 * math.sqrt(expected)
    assert np.abs(np.corrcoef(np.square(values).reshape(-1, 4).T) - np.eye(4)).max() < 0.012


def test_replays_draw_what_eager_calls_do_and_capturing_draws_nothing(device):
    x = ones(device)

    def draws():
        # An unused draw counts too, and equal calls are not shared.
        sg.rand(8, device=device)
        return sg.dropout(x, 0.5) + 4 * sg.dropout(x, 0.5) + sg.rand(x.shape, device=device)

    sg.seed(5)
    eager = [draws().numpy().tolist() for _ in range(3)]
    sg.seed(5)
    plan = sg.capture(draws)
    outer = sg.capture(lambda: plan())
    assert [each().numpy().tolist() for each in (plan, draws, outer)] == eager
    assert eager[0] != eager[1]
    sg.seed(5)
    assert plan().numpy().tolist() == eager[0]


@pytest.mark.parametrize("captured", [False, True])
def test_recompute_repeats_the_masks_and_leaves_later_draws_alone(captured):
    def run(wrap):
        x = sg.tensor(np.linspace(1, 2, 256).reshape(4, 64), requires_grad=True)

        def inner(y):
            return sg.dropout(y, 0.25) * y * sg.rand(y.shape)

        def step():
            y = wrap(lambda y: sg.dropout(wrap(inner, sg.dropout(y, 0.25) * y), 0.25) * y, x)
            y.backward(ones(), retain_graph=True)
            y.backward(ones())
            grad, x.grad = x.grad, None
            return y, grad, sg.rand(8)

        plan = sg.capture(step) if captured and wrap is sg.recompute else step
        sg.seed(6)
        return [each.numpy().copy() for _ in range(2) for each in plan()]

    for got, want in zip(run(sg.recompute), run(lambda fn, y: fn(y)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_seed_inside_recompute_is_not_repeated():
    def block(y):
        sg.seed(8)
        return sg.dropout(y, 0.5) * y

    y = sg.recompute(block, ones(requires_grad=True))
    before = sg.rand(8).numpy()
    y.backward(ones())
    after = sg.rand(8).numpy()
    block(ones())
    assert [sg.rand(8).numpy().tolist() for _ in range(2)] == [before.tolist(), after.tolist()]


def test_dropout_keeps_no_mask_and_its_gradient_has_the_same_zeros(device):
    x = sg.ones((256, 256), device=device, requires_grad=True)
    sg.seed(9)
    sg.dropout(x, 0.25)
    before = device.memory().in_use
    y = sg.dropout(x, 0.25)
    assert device.memory().in_use - before <= 4 * x.size + 1024
    y.backward(np.ones(x.shape))
    assert np.unique(y.numpy()).tolist() == [0, np.float32(4 / 3)]
    assert y.numpy().mean() == pytest.approx(1, abs=0.01)
    assert x.grad.numpy().tolist() == y.numpy().tolist()


def test_a_dropped_infinity_or_nan_becomes_zero(device):
    x = sg.tensor(np.resize([np.inf, np.nan, -np.inf, 1], (4, 64)), device=device)
    sg.seed(10)
    kept = sg.dropout(ones(device), 0.5).numpy() != 0
    sg.seed(10)
    np.testing.assert_array_equal(sg.dropout(x, 0.5).numpy(), np.where(kept, 2 * x.numpy(), 0))
    assert not sg.dropout(x, 1).numpy().any()


def test_calls_that_drop_nothing_or_are_refused_draw_nothing():
    x = ones()
    sg.seed(11)
    expected = sg.rand(8).numpy().tolist()
    sg.seed(11)
    assert sg.dropout(x, 0) is sg.dropout(x, 0.5, training=False) is sg.dropout(x, 0.5, False) is x
    for call, message in [
        (lambda: sg.dropout(x, 1.5), "dropout: p is 1.5; it must be from 0 to 1"),
        (lambda: sg.dropout(x, math.nan), "dropout: p is nan"),
        (lambda: sg.dropout([1, 2], 0.5), "dropout: x is i32"),
        (lambda: sg.rand(4, "i32"), "rand: the type is i32"),
        (lambda: sg.randn((4, -1)), "randn: .* cannot be negative"),
        (lambda: sg.seed(0.5), "seed: n is 0.5; give an integer"),
        (lambda: sg.seed(1 << 64), "fits 64 bits"),
        (lambda: sg.capture(lambda: sg.seed(0)), "seed: called inside a capture"),
    ]:
        with pytest.raises(sg.Error, match=message):
            call()
    assert sg.rand(8).numpy().tolist() == expected


@pytest.mark.heavy
def test_unseeded_processes_differ(python):
    first, second = (python("print(sg.rand(4).numpy())") for _ in range(2))
    assert first.returncode == second.returncode == 0
    assert first.stdout != second.stdout


@pytest.mark.heavy
def test_the_distributions_are_pytorchs():
    torch, count = importlib.import_module("torch"), 1 << 18
    torch.manual_seed(0)
    sg.seed(0)
    for ours, theirs in [
        (sg.rand(count), torch.rand(count)),
        (sg.randn(count), torch.randn(count)),
        (sg.dropout(sg.rand(count), 0.3), torch.nn.functional.dropout(torch.rand(count), 0.3)),
    ]:
        points = np.linspace(-4, 4, 801)
        cdfs = [np.searchsorted(np.sort(each.numpy()), points, "right") / count for each in (ours, theirs)]
        # Kolmogorov and Smirnov's bound at a significance of 0.001.
        assert np.abs(cdfs[0] - cdfs[1]).max() < 1.95 * math.sqrt(2 / count)
