"""Inputs that broke other kernels, with results in closed form. Those of plans alone are in core/."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shadegrad as sg
from shadegrad.runtime.executors.eager import Eager
from shadegrad.testing.guarded import poisoned


@pytest.fixture
def on(device, monkeypatch):
    """Makes tensors, on a device whose results start out as poison."""

    run = Eager.run

    def with_poison(self, target, planned, inputs):
        return run(self, target, planned, inputs, lambda slot: poisoned(target, slot.sizes))

    monkeypatch.setattr(Eager, "run", with_poison)
    return lambda values, dtype="f32", target=device: sg.tensor(values, dtype, target)


def column(on, values, dtype="f32"):
    return on(np.reshape(values, (1, 1, -1, 1)), dtype)


def test_every_row_of_a_backward_pass_is_done(on, schedule):
    gradient = sg.cross_entropy_backward(1.0, on(np.zeros((300, 4))), np.zeros(300, int))
    assert_allclose(gradient, np.tile([-0.75, 0.25, 0.25, 0.25], (300, 1)) / 300, rtol=1e-6)


def test_more_groups_than_one_dispatch_takes(on, held, device):
    few = held(device, groups=100)
    result = sg.geglu(on(np.ones(4_194_241), target=few), on(np.full(4_194_241, 2), target=few))
    assert_allclose(result, 1.682384, rtol=1e-6)


@pytest.mark.parametrize("groups", [65536, 65535, 512])
def test_many_short_rows(on, held, device, schedule, groups):
    assert_array_equal(sg.softmax(on(np.zeros((65537, 2)), target=held(device, groups=groups))), 0.5)


def test_one_row_past_a_group_limit(on, held, device):
    small = held(device, groups=128)
    y = sg.softmax(on(np.zeros((513, 32)), target=small))
    assert_array_equal(y, 1 / 32)
    assert_array_equal(sg.softmax_backward(np.ones((513, 32)), y), 0)


def test_one_tensor_as_several_arguments(on):
    x = on([1, 2])
    assert_allclose(sg.geglu(x, x), [0.841192, 3.909195], rtol=1e-6)
    assert_allclose(x.copy_(sg.geglu(x, x)), [0.841192, 3.909195], rtol=1e-6)


def test_empty_tensors(on):
    assert sg.softmax(on(np.zeros((0, 8)))).numpy().shape == (0, 8)
    assert sg.softmax(on(np.zeros((8, 0)))).numpy().shape == (8, 0)
    assert_array_equal(
        sg.out_prod(on(np.zeros((0, 3))), on(np.zeros((0, 2)))), np.zeros((2, 3)), strict=False
    )
    assert sg.cross_entropy(on(np.zeros((0, 4))), np.zeros(0, int)).item() == 0
    assert sg.cross_entropy(on(np.zeros((2, 0))), np.zeros((2, 0))).item() == 0
    q, kv = column(on, []), column(on, [1, 3])
    gradients = sg.attention_backward(
        q, q, kv, kv, *sg.attention(q, kv, kv, return_lse=True), sinks=np.ones(1)
    )
    assert [each.numpy().ravel().tolist() for each in gradients] == [[], [0, 0], [0, 0], [0]]


def test_a_fully_masked_row(on, schedule):
    zeros, v, mask = column(on, [0, 0]), column(on, [1, 3]), np.array([[True, True], [False, False]])
    out, lse = sg.attention(zeros, zeros, v, mask=mask, return_lse=True)
    assert_array_equal(out.numpy().ravel(), [2, 0])
    assert_allclose(lse.numpy().ravel(), [np.log(2), -np.inf], rtol=1e-6)
    dq, dk, dv, d_sinks = sg.attention_backward(column(on, [1, 1]), zeros, zeros, v, out, lse, mask=mask)
    assert_allclose([each.numpy().ravel() for each in (dq, dk, dv)], [[0, 0], [0, 0], [0.5, 0.5]], rtol=1e-6)
    assert d_sinks is None


@pytest.mark.parametrize(
    ("shown", "sink", "expected"), [(False, 1.5, [0, 1.5, 0]), (True, 0.0, [0.5, np.log(2), -0.25])]
)
def test_a_row_with_a_sink(on, shown, sink, expected):
    zero, one = column(on, [0]), column(on, [1])
    options = {"mask": np.array([[shown]]), "sinks": np.array([sink])}
    out, lse = sg.attention(zero, zero, one, return_lse=True, **options)
    d_sinks = sg.attention_backward(one, zero, zero, one, out, lse, **options)[3]
    assert_allclose([out.item(), lse.item(), d_sinks.item()], expected, rtol=1e-6)


def test_causal_with_more_queries_than_keys(on, schedule):
    out = sg.attention(column(on, [0] * 4), column(on, [0, 0]), column(on, [1, 3]), causal=True)
    assert_array_equal(out.numpy().ravel(), [0, 0, 1, 2])


def test_a_dot_product_beyond_f16(on):
    q, k = on(np.full((1, 1, 1, 64), 40), "f16"), on(np.repeat([40, 0], 64).reshape(1, 1, 2, 64), "f16")
    assert sg.attention(q, k, column(on, [1, 3], "f16"), scale=1 / 8).item() == 1


def test_a_soft_cap_on_huge_and_on_tiny_scores(on):
    q, v = column(on, [1]), column(on, [0, 1])
    assert_allclose(
        sg.attention(q, column(on, [-1e30, 1e30]), v, softcap=1.0).item(), 1 / (1 + np.exp(-2)), rtol=1e-6
    )
    assert_allclose(
        sg.attention(q, column(on, [0, 1]), v, softcap=1e9).item(), 1 / (1 + np.exp(-1)), rtol=1e-6
    )


@pytest.mark.parametrize("approximate", ["tanh", "none", "quick"])
def test_gelu_saturates(on, approximate):
    gate = np.array([20.625, 1000, 3e38, -1000, -3e38], np.float32)
    ones, passed = on(np.ones(5)), np.maximum(gate, 0)
    assert_array_equal(sg.geglu(on(gate), ones, approximate=approximate), passed)
    d_gate, d_up = sg.geglu_backward(ones, on(gate), ones, approximate=approximate)
    assert_array_equal(d_gate, gate > 0)
    assert_array_equal(d_up, passed)


def test_each_gradient_goes_to_its_own_operand(on):
    assert_allclose(
        [each.item() for each in sg.geglu_backward(on([1]), on([1]), on([2]))],
        [2.165928, 0.841192],
        rtol=1e-6,
    )


def test_a_grouped_batch_of_weights(on, schedule):
    assert_array_equal(
        sg.linear(on(np.ones((32, 45, 128))), on(np.ones((8, 64, 128)), "f16")), np.full((32, 45, 64), 128)
    )


def test_a_product_one_past_a_tile_is_right_on_every_run(on, schedule):
    ones = on(np.ones((33, 33)))
    assert_array_equal([sg.out_prod(ones, ones).numpy() for _ in range(20)], 33)


def test_ignored_targets(on):
    logits = on(np.zeros((2, 4)))
    assert sg.cross_entropy(logits, [-100, -100]).item() == 0
    assert_array_equal(sg.cross_entropy_backward(1.0, logits, [-100, -100]), 0)
    assert_allclose(sg.cross_entropy(logits, [0, -100]).item(), 1.386294, rtol=1e-6)
    assert_array_equal(
        sg.cross_entropy_backward(1.0, logits, [0, -100]), [[-0.75, 0.25, 0.25, 0.25], [0] * 4]
    )


@pytest.mark.parametrize("target", [-4, 5, 2**31 - 1])
def test_a_target_out_of_range_is_an_error_once(on, target):
    logits = on(np.zeros((3, 5)))
    for op in (sg.cross_entropy, lambda *given, **options: sg.cross_entropy_backward(1.0, *given, **options)):
        with pytest.raises(sg.OutOfRangeError, match=f"target holds {target}; it must be from 0 to 4"):
            op(logits, on([0, target, -1], "i32"), ignore_index=-1).numpy()
        assert np.isfinite(op(logits, [0, 1, -1], ignore_index=-1)).all()


def test_nibble_order(on, device):
    block = np.concatenate([np.ones(1, np.float16).view(np.uint8), np.full(16, 0xF0, np.uint8)])
    assert sg.out_prod(sg.from_blocks(block[None], "q4_0", device), on([[1]])).numpy().tolist() == [
        [-8] * 16 + [7] * 16
    ]


def test_only_minus_infinity_hides(on):
    lowest, zeros = np.finfo(np.float32).min, on(np.zeros((3, 2)))
    mask = np.array([[0, -np.inf], [lowest, lowest], [lowest, -np.inf]], np.float32)
    assert_array_equal(sg.softmax(zeros, mask=mask), [[1, 0], [0.5, 0.5], [1, 0]])
    assert_array_equal(
        sg.softmax(on([[0, -np.inf], [-np.inf, -np.inf], [3e38, -3e38]])), [[1, 0], [0, 0], [1, 0]]
    )


def test_a_float64_mask_stays_finite(on):
    assert_array_equal(sg.softmax(on([0, 0, 0]), mask=np.array([-1e300, -1e300, -np.inf])), [0.5, 0.5, 0])


def test_a_class_at_minus_infinity(on):
    logits = on([[0, 0, -np.inf]])
    for target in ([0], [[1.0, 0, 0]]):
        assert_allclose(sg.cross_entropy(logits, target).item(), np.log(2), rtol=1e-6)
        assert_array_equal(sg.cross_entropy_backward(1.0, logits, target), [[-0.5, 0.5, 0]])
    assert sg.cross_entropy(logits, [2]).item() == np.inf


def test_nan_is_not_swallowed(on):
    row, ones = on([[np.nan, 0]]), on([[1, 1]])
    q, kv = column(on, [np.nan]), column(on, [1, 3])
    results = [
        sg.softmax(row),
        sg.cross_entropy(row, [1]),
        sg.cross_entropy_backward(1.0, row, [1]),
        sg.attention(q, kv, kv, softcap=2.0),
        sg.geglu(row, ones)[0, 0],
        sg.geglu_backward(ones, row, ones)[0][0, 0],
        on([np.nan] + [1] * 31).astype("q4_0"),
    ]
    assert [np.isnan(each.numpy()).all() for each in results] == [True] * len(results)
