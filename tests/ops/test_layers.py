"""RMS norm, RoPE and the SwiGLUs, at the values where such kernels go wrong."""

import math

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.core.view import fresh_view
from shadegrad.runtime.registry import OPS
from shadegrad.testing.compare import nmse

X = np.ones((2, 3, 2, 8), np.float32)
AT, FREQUENCIES = np.arange(3), np.ones(4, np.float32)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("size", [1e-15, 300.0, 1e19, 1e30])
def test_rms_norm_is_blind_to_a_rows_size(device, size):
    x, grad = draw((3, 128), (3, 128))
    scaled, ones = sg.tensor(x * size, device=device), np.ones(128)
    assert nmse(sg.rms_norm(scaled, ones, eps=0).numpy(), OPS["rms_norm"].reference(x, eps=0)) <= 1e-12
    dx, dweight = sg.rms_norm_backward(grad, scaled, ones, eps=0)
    expected = OPS["rms_norm_backward"].reference(grad, x, ones, eps=0)
    assert nmse(dx.numpy() * size, expected[0]) <= 1e-12
    assert nmse(dweight.numpy(), expected[1]) <= 1e-12


def test_rms_norm_of_zero_rows_and_of_nan(device):
    x, ones = np.zeros((3, 128), np.float32), np.ones(128)
    x[1, 5] = np.nan
    x = sg.tensor(x, device=device)
    for eps in (0, 0.25):
        y = sg.rms_norm(x, ones, eps=eps).numpy()
        assert not y[::2].any()
        assert np.isnan(y[1]).all()
    dx, _ = sg.rms_norm_backward(np.ones((3, 128)), x, ones, eps=0.25)
    assert (dx.numpy()[::2] == 2).all()


def test_rms_norm_gradient_in_a_row_of_one():
    x = np.array([[3.0], [-0.5]])
    dx, dweight = sg.rms_norm_backward(np.ones((2, 1)), x)
    assert dweight is None
    np.testing.assert_allclose(dx.numpy(), 1e-6 / (x * x + 1e-6) ** 1.5, rtol=1e-5)


def test_no_rows_give_the_weight_a_zero_gradient():
    dx, dweight = sg.rms_norm_backward(np.ones((0, 128)), np.ones((0, 128)), np.ones(128))
    assert dx.shape == (0, 128)
    assert dweight.numpy().tolist() == [0] * 128


def test_a_frozen_norm_computes_no_gradient_for_its_weight(monkeypatch):
    x, weight, grad = draw((3, 128), (128,), (3, 128))
    backward, results = OPS["rms_norm_backward"], []
    run = backward.run
    monkeypatch.setattr(backward, "run", lambda *a, **k: results.append(run(*a, **k)) or results[-1])
    leaf = sg.tensor(x, requires_grad=True)
    sg.rms_norm(leaf, weight).backward(grad)
    assert [dweight for _, dweight in results] == [None]
    assert nmse(leaf.grad.numpy(), backward.reference(grad, x, weight)[0]) <= 1e-9


@pytest.mark.parametrize("position", [0, 131_071, 1_048_577, -131_072, 2**29 - 1])
def test_rope_keeps_every_angle(device, position):
    frequencies = sg.rope_frequencies(64, 500000.0)
    x = sg.tensor(np.repeat([1.0, 0.0], 32).reshape(1, 1, 1, 64), device=device)
    # Up to 2^29 these products are exact in float64.
    angles = position * frequencies.astype(np.float64)
    expected = np.concatenate([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(sg.rope(x, [position], frequencies).numpy().ravel(), expected, 0, 2e-7)


def test_rope_gives_nan_for_a_frequency_it_cannot_use(device):
    x = sg.tensor(np.ones((1, 1, 1, 8)), device=device)
    y = sg.rope(x, [5], np.array([np.nan, np.inf, 2.0**24, 0])).numpy().ravel()
    np.testing.assert_array_equal(y, [np.nan, np.nan, np.nan, 1] * 2)


@pytest.mark.parametrize("profile", ["lavapipe", "nvidia"])
def test_rope_is_one_dispatch_on_a_transposed_view(profile):
    limits = PROFILES[profile]
    x = sg.tensor(np.zeros((2, 32, 5, 128)))._view.transpose(1, 2)
    positions, frequencies = sg.tensor(np.arange(5))._view, fresh_view((32,), x.dtype, limits)
    views = {"x": x, "positions": positions, "frequencies": frequencies}
    assert [len(stage.launches) for stage in OPS["rope"].make_plan(Target(limits), views, {}).stages] == [1]


def test_plain_frequencies():
    frequencies = sg.rope_frequencies(8)
    assert frequencies.dtype == np.float32
    np.testing.assert_allclose(frequencies, [1, 0.1, 0.01, 0.001], rtol=1e-7)


def test_llama3_frequencies():
    # In 1000 positions the four pairs turn 159, 15.9, 1.59 and 0.159 times.
    options = {"factor": 8, "low_frequency_factor": 1, "original_context": 1000}
    kept = (10 / math.tau - 1) / 3
    blended = sg.llama3_frequencies(8, 10000, high_frequency_factor=4, **options)
    np.testing.assert_allclose(blended, [1, 0.1, 0.01 * (kept + (1 - kept) / 8), 0.001 / 8], rtol=1e-7)
    abrupt = sg.llama3_frequencies(8, 10000, high_frequency_factor=1, **options)
    np.testing.assert_allclose(abrupt, [1, 0.1, 0.01, 0.001 / 8], rtol=1e-7)


@pytest.mark.parametrize(("round_ends", "first", "last"), [(True, 8, 18), (False, 8.092779, 17.398025)])
def test_yarn_frequencies_of_gpt_oss(round_ends, first, last):
    frequencies, gain = sg.yarn_frequencies(
        64, 150000, factor=32, original_context=4096, round_ends=round_ends
    )
    slowed = np.interp(np.arange(32), [first, last], [1, 1 / 32])
    np.testing.assert_allclose(frequencies, slowed * 150000 ** -(np.arange(32) / 32), rtol=2e-6)
    assert gain == pytest.approx(1.34657359)


def test_swiglu_of_huge_gates(device):
    gate, ones = sg.tensor([3e38, 1e4, -1e4, -3e38], device=device), np.ones(4)
    rectified = np.maximum(gate.numpy(), 0).tolist()
    assert sg.swiglu(gate, ones).numpy().tolist() == rectified
    d_gate, d_up = sg.swiglu_backward(ones, gate, ones)
    assert (d_gate.numpy().tolist(), d_up.numpy().tolist()) == ([1, 1, 0, 0], rectified)


def test_swiglu_oai_clamps_huge_values_and_keeps_nan(device):
    gate = sg.tensor([3e38, np.inf, -3e38, 7, 7, 7, np.nan, 7], device=device)
    up = np.array([3e38, -np.inf, 3e38, 7, -7, 7.001, 1, np.nan])
    top = 7 / (1 + math.exp(-1.702 * 7))
    expected = top * np.array([8, -6, 0, 8, -6, 8, np.nan, np.nan])
    np.testing.assert_allclose(sg.swiglu_oai(gate, up).numpy(), expected, rtol=1e-6)
    d_gate, d_up = sg.swiglu_oai_backward(np.ones(8), gate, up)
    np.testing.assert_allclose(d_gate.numpy(), [0, 0, 0, 8, -6, 8, np.nan, np.nan], rtol=1e-4)
    np.testing.assert_allclose(d_up.numpy()[:6], [0, 0, 0, top, top, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sg.rms_norm(X, np.ones(7)), r"rms_norm: weight has shape \(7,\); it must be \(8,\)"),
        (lambda: sg.rms_norm(X, eps=-1), "eps is -1"),
        (lambda: sg.rms_norm(np.float32(1)), r"x has shape \(\)"),
        (lambda: sg.rms_norm_backward(X[0], X), "grad has shape"),
        (lambda: sg.rope(X[0, 0], AT, FREQUENCIES), "rope: x has shape"),
        (lambda: sg.rope(X, AT * 1.0, FREQUENCIES), "positions is f32; use i32"),
        (lambda: sg.rope(X, AT[:1], FREQUENCIES), "its last axis must be 3 long"),
        (lambda: sg.rope(X, [AT] * 3, FREQUENCIES), r"must broadcast to \(2, 3\)"),
        (lambda: sg.rope_backward(X, AT, np.ones(8)), "at most 4 for heads of 8"),
        (lambda: sg.rope(X, AT, FREQUENCIES, interleaved="neox"), "give True or False"),
        (lambda: sg.rope_frequencies(7), "rope_frequencies: dims is 7; it must be even"),
        (lambda: sg.rope_frequencies(8, 1), "base is 1; it must be above 1"),
        (lambda: sg.yarn_frequencies(8, 1e4, factor=0.25, original_context=9), "factor is 0.25"),
        (lambda: sg.swiglu(X, X[0]), "swiglu: up has shape"),
        (lambda: sg.swiglu_oai(X, X, limit=-1), "limit is -1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sg.Error, match=message):
        call()
