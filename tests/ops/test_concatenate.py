import numpy as np
import pytest

import shadegrad as sg


def test_more_tensors_than_a_kernel_has_bindings():
    x = sg.tensor(np.arange(8.0).reshape(2, 4), requires_grad=True)
    joined = sg.concatenate([x, np.ones((1, 4))] * 11, axis=None)
    assert joined.numpy().tolist() == [*range(8), 1, 1, 1, 1] * 11
    joined.backward(np.arange(132))
    assert x.grad.numpy().ravel().tolist() == np.arange(132).reshape(11, 12).sum(0)[:8].tolist()


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ([], "concatenate: tensors is empty"),
        ([np.ones(2), None], "give a list or tuple of tensors"),
        ([np.ones((2, 3)), np.ones(3)], r"tensors\[1\] has shape \(3,\); it must be of 2 axes"),
        ([np.ones((2, 3)), np.ones((2, 1))], r"tensors\[1\] has shape \(2, 1\); it must be \(2, 3\)"),
        (np.ones(()), "give a list or tuple of tensors"),
        ([1.0, 2.0], "has 0 axes"),
    ],
)
def test_bad_argument(tensors, problem):
    with pytest.raises(sg.Error, match=problem):
        sg.concatenate(tensors)
