import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.executors.eager import Eager


@pytest.mark.parametrize("dtype", ["f32", "i32", "bool", "q8_0"])
def test_nothing_is_uploaded(monkeypatch, dtype):
    monkeypatch.setattr(Eager, "upload", None)
    for make, value in ((sg.ones, 1), (sg.zeros, 0)):
        x = make((2, 64), dtype)
        assert x.dtype == dtype
        np.testing.assert_allclose(x.numpy(), np.full((2, 64), value), rtol=1e-4)


def test_special_values_keep_their_bits(device):
    for value in (0.0, -0.0, -np.inf, np.nan, np.float32(0.1)):
        assert sg.full(4, value, device=device).numpy().tobytes() == np.full(4, value, np.float32).tobytes()


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: sg.zeros((2, -1)), "zeros: the shape is .*negative"),
        (lambda: sg.zeros((10**15, 10**15)), "zeros: the shape is .*up to 1099511627776 elements"),
        (lambda: sg.zeros(33, "q8_0"), "multiple of 32"),
        (lambda: sg.zeros(256, "q4_k"), "is q4_k; use"),
        (lambda: sg.ones(4, "i32", requires_grad=True), "the tensor is i32"),
        (lambda: sg.full(4, [1, 2]), "value is list; give a number"),
        (lambda: sg.full(4, np.nan, "i32"), "value is nan"),
        (lambda: sg.full(4, 2**31, "i32"), "value is 2147483648"),
    ],
)
def test_bad_argument(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call()
