import numpy as np
import pytest

import shadegrad as sg

SPECIAL = np.array([-np.inf, -1, 0, 2, np.inf, np.nan], np.float32)
A, B = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_nan_wins(device, name):
    got = getattr(sg, name)(sg.tensor(A, device=device), B)
    np.testing.assert_array_equal(got.numpy(), getattr(np, name)(A, B))


@pytest.mark.parametrize("bounds", [(None, 1), (-0.5, None), (1, -1), (np.nan, 1)])
def test_clip(bounds):
    np.testing.assert_array_equal(sg.clip(A, *bounds).numpy(), np.clip(A, *bounds))


def test_types_that_numbers_give():
    condition = np.array([np.nan, 0, -0.0, 1e-45], np.float32)
    chosen = sg.where(condition, 2**30 + 1, False)
    assert (chosen.dtype, chosen.numpy().tolist()) == ("i32", [2**30 + 1, 0, 0, 2**30 + 1])
    assert sg.clip(chosen, high=7).numpy().tolist() == [7, 0, 0, 7]
    assert sg.maximum(chosen, 0.5).dtype == "f32"


def test_a_number_as_the_condition_between_integers(device):
    x = sg.tensor([1, 2], device=device)
    assert [sg.where(condition, x, 0).numpy().tolist() for condition in (True, 0)] == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: sg.maximum(x, 1), [0, 0.5, 1, 1]),
        (lambda x: sg.minimum(1, x), [1, 0.5, 0, 0]),
        (lambda x: sg.maximum(x, x), [1, 1, 1, 1]),
        (lambda x: sg.clip(x, 1, 2), [0, 1, 1, 0]),
        (lambda x: sg.clip(np.full(4, 1.5), x), [0, 0, 1, 1]),
        (lambda x: sg.where(False, 5, x), [1, 1, 1, 1]),
    ],
)
def test_gradients_at_ties_and_beside_numbers(function, expected):
    x = sg.tensor([0.0, 1, 2, 3], requires_grad=True)
    function(x).sum().backward()
    assert x.grad.numpy().tolist() == expected


def test_shapes_must_broadcast():
    with pytest.raises(sg.ArgumentError, match=r"where: condition has shape \(2,\) and a has shape \(3,\)"):
        sg.where([True, False], np.ones(3), 0)
