"""Training steps as plans, against the same steps run eagerly."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg

X = np.arange(1.0, 25.0, dtype=np.float32).reshape(3, 8) / 8


class Model:
    def __init__(self, device=None):
        self.params = [sg.tensor(values, device=device, requires_grad=True) for values in (X, -X)]
        self.opt = sg.optim.AdamW(self.params, lr=0.1)

    def backward(self, x):
        a, b = self.params
        loss = sg.recompute(lambda h: (h * b + X) * h, x * a).sum()
        loss.backward()
        return loss

    def update(self, set_to_none=True):
        self.opt.step()
        self.opt.zero_grad(set_to_none)

    def clear_last(self, x):
        loss = self.backward(x)
        self.update()
        return loss

    def clear_first(self, x):
        self.opt.zero_grad()
        loss = self.backward(x)
        self.opt.step()
        return loss

    def state(self):
        return [None if x is None else x.numpy().tolist() for p in self.params for x in (p, p.grad)]


@pytest.mark.parametrize("step", ["clear_last", "clear_first", "backward"])
def test_a_step_replays_bit_for_bit(device, step):
    eager, model = Model(device), Model(device)
    plan = sg.capture(getattr(model, step), sg.tensor(X, device=device))
    for i in range(1, 4):
        assert model.state() == eager.state()
        eager.opt.lr = model.opt.lr = 0.1 / i
        assert plan(X * i).item() == getattr(eager, step)(sg.tensor(X * i, device=device)).item()
    assert model.state() == eager.state()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_with_a_separate_optimiser_plan(set_to_none):
    eager, model = Model(), Model()
    for param in (*eager.params, *model.params):
        param.grad = np.zeros_like(X)
    backward, update = sg.capture(model.backward, X), sg.capture(lambda: model.update(set_to_none))
    both = sg.capture(lambda x: (backward(x), backward(-x), update()), X)

    def apart(x):
        backward(x), backward(-x), update()

    def mixed(x):
        model.backward(sg.tensor(x)), backward(-x), update()

    for i, step in enumerate((apart, apart, both, mixed, both), 1):
        step(X * i)
        eager.backward(sg.tensor(X * i)), eager.backward(sg.tensor(-X * i)), eager.update(set_to_none)
        assert model.state() == eager.state()


def test_a_grad_in_another_state_is_refused():
    model = Model()
    whole, empty_update = sg.capture(model.clear_last, X), sg.capture(model.update)
    model.backward(sg.tensor(X))
    update, state = sg.capture(model.update), model.state()
    for call in (lambda: whole(X), empty_update):
        with pytest.raises(sg.CaptureError, match="was None at the capture and is set now"):
            call()
    assert model.state() == state
    update()
    with pytest.raises(sg.CaptureError, match="was set at the capture and is None now"):
        update()


def test_inputs_get_gradients_of_their_own():
    example, a, b = (sg.tensor(X * i, requires_grad=True) for i in (1, 2, 3))
    plan = sg.capture(lambda x: (x * x).sum().backward(), example)
    for x in (a, b, a):
        plan(x)
    assert example.grad is None
    assert_array_equal([a.grad.numpy(), b.grad.numpy()], [8 * X, 6 * X])
    for x in (a + a, a.detach()):
        with pytest.raises(sg.GradientError, match="give a leaf"):
            plan(x)


def test_a_leaf_made_inside_starts_afresh_on_each_replay():
    def gradient(x):
        leaf = x.detach().requires_grad_()
        (leaf * leaf).sum().backward()
        return leaf.grad

    plan = sg.capture(gradient, X)
    for i in (1, 2):
        assert_array_equal(plan(X * i), 2 * i * X)


def test_no_gradient_passes_into_or_out_of_a_plan():
    w = sg.tensor(X, requires_grad=True)
    plan, earlier = sg.capture(lambda x: x * x, X), w * w
    with pytest.raises(sg.GradientError, match="a plan's result has no gradient"):
        (plan(w) + w).sum().backward()
    with pytest.raises(sg.GradientError, match="inside recompute"):
        sg.recompute(plan, w)
    with pytest.raises(sg.CaptureError, match="computed before the capture"):
        sg.capture(lambda: earlier.sum().backward())
