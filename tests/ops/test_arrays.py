"""NumPy's array functions where NMSE on normal data would see nothing."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import shadegrad as sg
from shadegrad.core.cases import Case, Input, normal
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case

SPECIAL = np.array(
    [
        [-inf] * 4,
        [1, nan, inf, 0],
        [-nan, 1, 2, 3],
        [inf, 1, -inf, 0],
        [-inf, 0, -1e-45, -inf],
        [3e38, -3e38] * 2,
    ],
    np.float32,
)


@pytest.mark.parametrize("name", ["max", "min", "argmin", "any", "all"])
def test_extremes_of_special_values(name):
    assert_array_equal(getattr(sg, name)(SPECIAL, 1), getattr(np, name)(SPECIAL, 1))


def test_extremes_down_columns_and_over_several_axes():
    columns = np.tile(SPECIAL.T, 2)
    assert_array_equal(sg.max(columns, 0), columns.max(0))
    whole = np.array([-(2**31), 2**24 + 1, 2**24, 2**31 - 1] * 6, np.int32).reshape(2, 4, 3)
    assert_array_equal(sg.tensor(whole).min((0, 2), keepdims=True), whole.min((0, 2), keepdims=True))


def test_ties_share_the_gradient():
    x = sg.tensor([[1.0, 3, 3, 0], [nan, 1, 1, 1]], requires_grad=True)
    x.max(1).backward([4.0, 1])
    assert_array_equal(x.grad, [[0, 2, 2, 0], [nan] * 4])


def test_empty_axes():
    x = sg.zeros((0, 4))
    assert [x.any().item(), x.all().item(), sg.logsumexp(x).item()] == [False, True, -inf]
    assert np.isnan(x.var().item())
    assert [y.shape for y in (x.max(1), x.cumsum(0), sg.log_softmax(x), sg.tril(x))] == [(0,), *[(0, 4)] * 3]
    with pytest.raises(sg.ArgumentError, match="an empty axis has no minimum"):
        x.min(0)


def test_variance_and_its_gradient_beside_a_large_mean():
    values = (1e7 + np.random.default_rng(0).integers(0, 3, (3, 12))).astype(np.float32)
    x, wide = sg.tensor(values, requires_grad=True), values.astype(np.float64)
    (y := x.var(1, ddof=1)).backward(1)
    assert_allclose(y, wide.var(1, ddof=1), rtol=1e-6)
    assert_allclose(x.grad, 2 * (wide - wide.mean(1, keepdims=True)) / 11, atol=1e-7)


def test_variance_of_special_values():
    assert np.isnan(sg.std(SPECIAL[:5], 1).numpy()).all()
    assert_array_equal(sg.var([[2.0] * 4, [0, 1, 2, 3]], 1, ddof=5), [nan, inf])


def test_logsumexp_and_log_softmax_of_special_values(device):
    x, half = sg.tensor(SPECIAL, device=device), -np.log(2)
    assert_allclose(sg.logsumexp(x, 1), [-inf, nan, nan, inf, -half, 3e38], rtol=1e-6)
    want = [[-inf] * 4, *[[nan] * 4] * 3, [-inf, half, half, -inf], [half, -inf] * 2]
    assert_allclose(sg.log_softmax(x), want, rtol=1e-6)


def test_logsumexp_keeps_small_terms_and_the_gradient_of_large_ones():
    x = sg.tensor([[0, -30, -inf, -inf], [1e30, 1e30, 0, -inf], [-inf] * 4], requires_grad=True)
    (y := sg.logsumexp(x, 1)).backward(1)
    assert_allclose(y, [np.exp(-30), 1e30, -inf], rtol=1e-5)
    assert_allclose(x.grad, [[1, np.exp(-30), 0, 0], [0.5, 0.5, 0, 0], [0] * 4], rtol=1e-5)


def test_sine_and_cosine_keep_their_precision_at_every_size(device):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0x00800000, 0x7F800000, 20000, np.uint32).view(np.float32)
    # The last is the f32 that lies closest to a multiple of pi / 2.
    x = np.concatenate([patterns, np.arange(3997) * np.pi / 2, [inf, nan, 16367173 * 2.0**72]]).astype(
        np.float32
    )
    x = np.concatenate([x, -x])
    for name in ("sin", "cos"):
        with np.errstate(invalid="ignore"):
            want = getattr(np, name)(x.astype(np.float64))
        assert_allclose(getattr(sg, name)(sg.tensor(x, device=device)), want, rtol=4e-7)


def test_sine_of_integers_that_f32_cannot_hold():
    x = np.array([0, 2**24 + 1, 2**31 - 1, -(2**31)], np.int32)
    assert_allclose(sg.sin(x), np.sin(x), rtol=4e-7)


def test_triangles_choose_and_do_not_multiply():
    for k in (-9, -1, 0, 2, 2**40):
        assert_array_equal(sg.tril(SPECIAL, k), np.tril(SPECIAL, min(k, 9)))
        assert_array_equal(sg.triu(SPECIAL, k), np.triu(SPECIAL, min(k, 9)))
    assert sg.tril([2**24 + 1, 3]).tolist() == [[2**24 + 1, 0], [2**24 + 1, 3]]


@pytest.mark.heavy
def test_a_long_cumulative_sum_does_not_drift():
    count = 2048 * 2049 + 5
    want = np.arange(1, count + 1) * np.float64(np.float32(0.1))
    assert_allclose(sg.full(count, 0.1).cumsum(), want, rtol=2e-6)


def test_a_cumulative_sum_is_not_spoiled_by_what_follows():
    x = np.ones((3, 5001), np.float32)
    x[0, 2050], x[1, 17], x[2, 4999] = inf, nan, -inf
    assert_array_equal(sg.cumsum(x, 1), x.cumsum(1))


@pytest.mark.parametrize(("shape", "axis"), [((3, 5001), 1), ((70, 200), 0)])
def test_blocks_of_a_cumulative_sum_across_buffers(held, shape, axis):
    device = held(sg.device("vulkan"), buffer_bytes=20_000)
    case = Case(x=Input(shape, fill=normal(1, 1)), axis=axis)
    result = runner.run("test", runner.Job(OPS["cumsum"], case, None), device)
    assert result.status == "ok", result.reason


@pytest.mark.parametrize("profile", PROFILES)
def test_rows_of_a_hundred_million_fill_every_device(profile):
    for op in ("cumsum", "max", "var", "logsumexp", "log_softmax"):
        for shape, axis in (((10**8,), 0), ((2, 10**8), 1), ((10**7, 9), 0)):
            plan = plan_case(OPS[op], Case(x=Input(shape), axis=axis), PROFILES[profile], None)
            assert sum(each.groups for each in plan.stages[0].launches) >= PROFILES[profile].busy_groups // 2


@pytest.mark.parametrize(
    "arguments",
    [
        (5,),
        (0,),
        (3, -4, -2),
        (5, 1),
        (2**31 - 3, 2**31),
        (-(2**31), 2**31, 2**31),
        (2.5,),
        (1e-30, 3),
        (-1, 1, 0.125),
    ],
)
def test_arange_is_numpys(arguments):
    want = np.arange(*arguments)
    assert_array_equal(sg.arange(*arguments).numpy(), sg.tensor(want).numpy(), strict=True)


def test_arange_of_floats_is_rounded_once():
    assert_allclose(sg.arange(-1000, 1000, 0.1), -1000 + 0.1 * np.arange(20000), rtol=6e-8, atol=1e-11)
    assert_array_equal(
        sg.arange(2**24 - 8, 2**24 + 8, dtype="f32"), np.arange(2**24 - 8, 2**24 + 8).astype("f4")
    )


def test_split_gives_views_and_stack_joins_them():
    values = np.arange(48.0).reshape(4, 12)
    x = sg.tensor(values, requires_grad=True)
    for cuts in (3, [2, 2, -1, 20]):
        assert [part.tolist() for part in sg.split(x, cuts, -1)] == [
            a.tolist() for a in np.split(values, cuts, -1)
        ]
    first, _, last = sg.split(x, 3, 1)
    (joined := sg.stack([last, values[:, :4], first], -2)).backward(2)
    assert_array_equal(joined, np.stack([values[:, 8:], values[:, :4], values[:, :4]], -2))
    assert x.grad.tolist() == [[2] * 4 + [0] * 4 + [2] * 4] * 4


def test_like(device):
    x = sg.zeros((2, 32), "i32", device)
    made = [sg.zeros_like(x), sg.full_like(x, 7), sg.ones_like(x, "f32"), sg.ones_like(x.astype("q8_0"))]
    assert [(y.dtype, y.tolist()[1][31]) for y in made] == [("i32", 0), ("i32", 7), ("f32", 1), ("f32", 1)]
    assert {(y.shape, y.device) for y in made} == {(x.shape, device)}


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: sg.arange(0, 5, 0), "step is 0"),
        (lambda: sg.arange(inf), "arange: stop is inf"),
        (lambda: sg.arange(2**31, 2**31 + 2), "does not fit i32"),
        (lambda: sg.arange(0, 1, 0.5, "i32"), "needs whole numbers"),
        (lambda: sg.arange(0, 1, 1e-320), "more than 2147483647 elements"),
        (lambda: sg.split(np.ones(4), 3), "does not make 3 equal sections"),
        (lambda: sg.stack([np.ones(4), np.ones(3)]), r"tensors\[1\] has shape \(3,\)"),
        (lambda: sg.stack([]), "empty"),
        (lambda: sg.tril(np.float32(1)), r"tril: x has shape \(\)"),
        (lambda: sg.cumsum(np.ones(4), (0,)), "give an integer"),
        (lambda: sg.var(np.ones(4), ddof="1"), "ddof is '1'"),
    ],
)
def test_bad_arguments(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call()
