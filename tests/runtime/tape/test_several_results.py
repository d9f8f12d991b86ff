import numpy as np
import pytest
from numpy.testing import assert_allclose

import shadegrad as sg
from shadegrad.custom import Op
from shadegrad.runtime.registry import BUILT_IN

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


class TanhAndExp(Op):
    name = "tanh_and_exp"
    saves = {"x": ("result", "result1")}
    cases = draw = None

    def plan(self, planner, x):
        return BUILT_IN["tanh"].plan(planner, x=x), BUILT_IN["exp"].plan(planner, x=x)

    def gradients(self, grads, wanted, x, result, result1):
        self.used = [grad is not None for grad in grads]
        slopes = 1 - result * result, result1
        return {"x": sum(grad * slope for grad, slope in zip(grads, slopes, strict=True) if grad is not None)}


@pytest.mark.parametrize("weights", [(2, 3), (2, 0), (0, 3)])
@pytest.mark.parametrize("how", ["eager", "recomputed", "captured"])
def test_each_result_that_is_used_gives_its_gradient(weights, how):
    op, x = TanhAndExp(), sg.tensor(X, requires_grad=True)

    def loss(x):
        return sum((w * each[1:]).sum() for w, each in zip(weights, op.run({"x": x}), strict=True) if w)

    def step():
        (sg.recompute(loss, x) if how == "recomputed" else loss(x)).backward()

    sg.capture(step)() if how == "captured" else step()
    expected = weights[0] * (1 - np.tanh(X) ** 2) + weights[1] * np.exp(X)
    assert_allclose(x.grad.numpy(), expected * [[0], [1], [1]], rtol=1e-5)
    assert op.used == [bool(w) for w in weights]


def test_a_backward_through_one_result_frees_the_call_of_both():
    first, second = TanhAndExp().run({"x": sg.tensor(X, requires_grad=True)})
    first.sum().backward()
    with pytest.raises(sg.GradientError, match="retain_graph"):
        second.sum().backward()


def test_slices_of_a_leaf_add_to_the_gradient_that_it_has():
    flat = sg.tensor(X.reshape(-1), requires_grad=True)
    flat.grad = np.ones(24)
    held = flat.grad
    (flat[:8].sum() + (2 * flat[4:12].reshape(2, 4).mT).sum() + flat[::-1][:2].sum() + flat.sum()).backward()
    assert flat.grad is held
    assert held.numpy().tolist() == [3] * 4 + [5] * 4 + [4] * 4 + [2] * 10 + [3] * 2
