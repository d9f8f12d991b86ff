"""Elementwise functions at the ends of their domains, element by element, where NMSE would see nothing."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner

SIZES = [0, 1e-30, 1e-7, 0.12, 0.13, 1 - 2**-24, 1, 1 + 2**-23, 1.001, 1.5, 2, 3, 20, 87, 88.7, 89, 200, 1e30]
EDGES = np.array([*SIZES, np.inf, np.nan], np.float32)
EDGES = np.concatenate([EDGES, -EDGES])
TINY = np.finfo(np.float32).tiny


def assert_close(got, want):
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(got.numpy(), want.astype(np.float32), rtol=2e-5, atol=TINY)


def check(name, device, **options):
    x = sg.tensor(EDGES, device=device, requires_grad=True)
    y = OPS[name].run({"x": x}, **options)
    y.backward(np.ones(x.shape))
    wide = EDGES.astype(np.float64)
    with np.errstate(all="ignore"):
        value = OPS[name].reference(wide, **options)
        slope = OPS["unary_backward"].reference(1, wide, name, **options)
    assert_close(y, value)
    assert_close(x.grad, slope)


@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "softplus", "relu", "abs"]
)
def test_edges(device, name):
    check(name, device)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3.0, -1, -2, -3, 65, 66, -65, 0.5, -0.5, 1.5, -1.25])
def test_edges_of_powers(device, exponent):
    check("power", device, exponent=exponent)


def test_asking_for_the_backward_op_checks_every_functions_gradient():
    checked = {job.op.name for job in runner.jobs("grad", [OPS["unary_backward"]])}
    assert checked >= {"exp", "silu", "gelu", "power"}


def test_log_of_subnormals():
    x = np.array([1e-45, 1e-40, TINY, 3e38], np.float32)
    assert_close(sg.log(x), np.log(x.astype(np.float64)))


def test_whole_powers_are_exact():
    x = np.arange(-20, 20)
    assert (sg.tensor(x, "f32") ** 5).numpy().tolist() == (x**5).tolist()
    wrapped = sg.tensor(x) ** 21
    assert (wrapped.dtype, wrapped.numpy().tolist()) == ("i32", (x.astype(np.int32) ** 21).tolist())


def test_integers_stay_integers_only_where_they_can():
    x = np.array([-(2**30) - 1, 0, 4, 2**30 + 1])
    assert sg.abs(x).numpy().tolist() == np.abs(x).tolist()
    assert sg.relu(x).numpy().tolist() == [0, 0, 4, 2**30 + 1]
    assert sg.silu(x).numpy().tolist() == pytest.approx([0, 0, 3.928055, 2**30])


def test_relu_stops_an_infinite_gradient():
    x = sg.tensor([-1.0, 0, 1, 2], requires_grad=True)
    sg.relu(x).backward(np.full(4, np.inf))
    assert x.grad.numpy().tolist() == [0, 0, np.inf, np.inf]


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: sg.tensor([1]) ** -1, "power: exponent is -1, but x is i32"),
        (lambda: sg.tensor([1.0]) ** sg.tensor([1.0]), "power: exponent is <shadegrad tensor.*give a number"),
        (lambda: sg.gelu([1.0], approximate="erf"), "gelu: approximate is 'erf'"),
        (lambda: sg.exp(None), "exp: .*'x'"),
    ],
)
def test_bad_argument(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call()
