import importlib

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.testing.compare import nmse


def arrays(shape, mean=0.0):
    rng = np.random.default_rng(0)
    drawn = rng.normal(mean, 1, shape), *rng.normal(size=(2, shape[-1])), rng.normal(size=shape)
    return [each.astype(np.float32) for each in drawn]


def test_a_constant_row_gives_the_bias(device):
    _, weight, bias, _ = arrays((128,))
    x = sg.tensor(np.repeat([[0.0], [0.1], [-3e37]], 128, 1), device=device)
    for eps in (1e-5, 0):
        assert sg.layer_norm(x, weight, bias, eps=eps).numpy().tolist() == [bias.tolist()] * 3


def test_a_row_that_is_not_finite_spoils_only_itself(device):
    x, weight, bias, _ = arrays((3, 128))
    x[0, 5], x[1, 0] = np.nan, np.inf
    y = sg.layer_norm(sg.tensor(x, device=device), weight, bias).numpy()
    assert not np.isfinite(y[:2]).any()
    assert np.isfinite(y[2]).all()


def test_rows_of_one_and_two_have_exact_gradients():
    x, weight, _, grad = arrays((5, 2))
    assert not sg.layer_norm_backward(grad[:, :1], x[:, :1], weight[:1])[0].numpy().any()
    variance, scaled = x.astype(float).var(-1, keepdims=True), grad * weight.astype(float)
    expected = (scaled - scaled.mean(-1, keepdims=True)) * 1e-5 * (variance + 1e-5) ** -1.5
    assert nmse(sg.layer_norm_backward(grad, x, weight)[0].numpy(), expected) <= 1e-9


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_each_gradient_alone_has_the_bits_that_it_has_with_the_others(trained):
    *given, grad = arrays((700, 128))
    tensors = [sg.tensor(each, requires_grad=index == trained) for index, each in enumerate(given)]
    sg.layer_norm(*tensors).backward(grad)
    together = sg.layer_norm_backward(grad, *given[:2])
    assert tensors[trained].grad.numpy().tobytes() == together[trained].numpy().tobytes()


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_tensors(shape):
    *given, grad = arrays(shape)
    x, weight, bias = (sg.tensor(each, requires_grad=True) for each in given)
    sg.layer_norm(x, weight, bias).backward(grad)
    assert x.grad.shape == shape
    assert weight.grad.numpy().tolist() == bias.grad.numpy().tolist() == [0] * shape[1]


def test_a_bias_of_another_shape_is_refused():
    with pytest.raises(sg.ArgumentError, match=r"layer_norm: bias has shape \(3,\); it must be \(4,\)"):
        sg.layer_norm(np.ones((3, 4)), None, np.ones(3))


def test_reglu_keeps_nan_and_has_no_slope_at_zero(device):
    gate = sg.tensor([np.nan, -np.inf, -1, -0.0, 0, 1e-30, 2, -np.nan], device=device)
    up = np.full(8, 2.0)
    np.testing.assert_allclose(sg.reglu(gate, up).numpy(), [np.nan, 0, 0, 0, 0, 2e-30, 4, np.nan], rtol=1e-6)
    assert sg.reglu_backward(up, gate, up)[0].numpy().tolist() == [4, 0, 0, 0, 0, 4, 4, 4]


@pytest.mark.heavy
@pytest.mark.parametrize(("shape", "mean"), [((2, 37, 768), 0), ((9, 67), 1e4), ((2, 50_000), -1e4)])
def test_layer_norm_and_reglu_against_pytorch(device, shape, mean):
    torch = importlib.import_module("torch")
    *given, grad = arrays(shape, mean)
    given.append(grad[::-1].copy())
    ours = [sg.tensor(each, device=device, requires_grad=True) for each in given]
    result = sg.reglu(ours[3], sg.layer_norm(*ours[:3]))
    result.backward(grad)
    theirs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in given]
    expected = theirs[3].relu() * torch.nn.functional.layer_norm(theirs[0], shape[-1:], *theirs[1:3])
    expected.backward(torch.tensor(grad))
    assert nmse(result.numpy(), expected.detach().numpy()) <= 1e-12
    for got, want in zip(ours, theirs, strict=True):
        assert nmse(got.grad.numpy(), want.grad.numpy()) <= 1e-12
