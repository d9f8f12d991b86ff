"""Attention's dropout: what its masks are like, and that every pass and every device gets the same one."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.ops.attention import reference
from shadegrad.testing.compare import nmse

KEY = np.array([1, -2, 3, 4], np.int32)
IDENTITY = np.tile(np.eye(32, dtype=np.float32), (2, 2, 1, 1))
"""As values, it makes the result the weights."""


def arrays(keys=32):
    rng = np.random.default_rng(0)
    shapes = [(2, 4, 40, 32), (2, 2, keys, 32), (2, 2, keys, 32), (2, 4, 40, 32)]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_weights_are_dropped_after_the_softmax_and_the_rest_scaled(device, p):
    q, k, _, _ = arrays()
    out, lse = sg.attention(
        sg.tensor(q, device=device), k, IDENTITY, dropout=p, dropout_key=KEY, return_lse=True
    )
    weights, plain_lse = reference.forward(q, k, IDENTITY)
    kept = out.numpy() != 0
    assert abs(kept.mean() - (1 - p)) < 0.02
    assert_allclose(out.numpy()[kept] * (1 - p), weights[kept], rtol=1e-4)
    assert nmse(lse.numpy(), plain_lse) < 1e-9


def test_no_two_rows_columns_heads_or_keys_have_related_masks():
    def signs(key):
        zeros, identity = np.zeros((2, 2, 512, 1)), np.tile(np.eye(512), (2, 2, 1, 1))
        return np.where(reference.forward(zeros, zeros, identity, dropout=0.5, dropout_key=key)[0], 1.0, -1.0)

    masks = np.stack([signs(KEY), signs(KEY + np.array([0, 0, 1, 0]))])
    # The correlations at every shift along every axis, in standard deviations.
    related = np.fft.ifftn(np.abs(np.fft.fftn(masks)) ** 2).real.ravel()[1:] / masks.size**0.5
    assert np.abs(related).max() < 6
    for lines in (masks[0, 0, 0], masks[0, 0, 0].T):
        assert np.abs(np.triu(lines @ lines.T, 1)).max() < 6 * 512**0.5


def test_each_call_and_replay_draws_a_mask_and_a_seed_repeats_them(device):
    q, k, v = (sg.tensor(each, device=device) for each in arrays()[:3])

    def attend(q):
        return sg.attention(q, k, v, dropout=0.5, return_lse=True)[0]

    plan, runs = sg.capture(attend, q), []
    for function in (attend, plan):
        sg.seed(7)
        runs.append([function(q).numpy().tobytes() for _ in range(3)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 3


@pytest.mark.parametrize("recomputed", [False, True])
def test_gradients_use_the_mask_of_their_forward_pass(device, recomputed):
    q, k, _, grad = arrays()
    q, v = sg.tensor(q, device=device), sg.tensor(IDENTITY, device=device).requires_grad_()

    def attend(v):
        return sg.attention(q, k, v, dropout=0.5)

    weights = sg.recompute(attend, v) if recomputed else attend(v)
    attend(v)
    (weights * grad).sum().backward()
    assert (
        nmse(v.grad.numpy(), (weights.numpy().swapaxes(2, 3) @ grad).reshape(2, 2, 2, 32, 32).sum(2)) < 1e-9
    )


def test_the_mask_does_not_depend_on_how_launches_are_cut(device):
    q, k, v, grad = arrays(keys=150)
    cut = device._hold_to("test", replace(PROFILES["lavapipe"], work=200_000, groups=1))
    options = {"dropout": 0.3, "dropout_key": KEY}
    out, lse = sg.attention(sg.tensor(q, device=cut), k, v, return_lse=True, **options)
    got = out, lse, *sg.attention_backward(grad, q, k, v, out, lse, **options)[:3]
    want = reference.forward(q, k, v, **options)
    for each, wanted in zip(
        got, (*want, *reference.backward(grad, q, k, v, want[0], **options)[:3]), strict=True
    ):
        assert nmse(each.numpy(), wanted) < 1e-9


def test_no_dropout_draws_nothing(device):
    q, k, v = (sg.tensor(each, device=device) for each in arrays()[:3])
    sg.seed(7)
    first = sg.attention(q, k, v, dropout=0.5, return_lse=True)[0]
    sg.seed(7)
    assert_array_equal(sg.attention(q, k, v, dropout=0), sg.attention(q, k, v))
    assert_array_equal(sg.attention(q, k, v, dropout=0.5, return_lse=True)[0], first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"dropout": -0.1, "dropout_key": KEY}, "dropout is -0.1"),
        ({"dropout": 0.5, "dropout_key": KEY[:3]}, "dropout_key has shape"),
        ({"dropout": 0.5, "dropout_key": KEY / 2}, "dropout_key is f32"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(sg.Error, match=message):
        sg.attention(*arrays()[:3], **options)


def test_the_backward_pass_alone_needs_the_key():
    q, k, v, grad = arrays()
    with pytest.raises(sg.ArgumentError, match="same four integers as dropout_key"):
        sg.attention_backward(grad, q, k, v, grad, grad[..., 0], dropout=0.5)
