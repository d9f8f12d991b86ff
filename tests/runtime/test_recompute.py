"""Recomputed blocks give the gradients of plain ones, in less memory."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.core.errors import GradientError
from shadegrad.runtime.settings import current_precision, current_schedule

VALUES = np.linspace(0.5, 1, 4096)
SIZE = 4 * VALUES.size


def leaf():
    return sg.tensor(VALUES, requires_grad=True)


def direct(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def layer(h, w):
    for _ in range(4):
        h = h * w / (h + 1)
    return h


def several_results(call, x, w):
    def block(h, *, scale):
        h = layer(h, w)
        return {"sum": h.sum() * scale, "half": h[::2] * h[1::2], "unused": h * h, "argument": x}

    found = call(block, x[::-1], scale=0.5)
    return found["sum"] + found["half"].sum() + found["argument"].sum()


def closed_over(call, x, w):
    return call(lambda h: layer(h, w) * x, x.detach()).sum()


def nested(call, x, w):
    return call(lambda h: call(layer, call(layer, h * h, w) * h, w=w), x).sum()


def in_place(call, x, w):
    def block(h):
        made = sg.zeros(h.shape) + VALUES
        made += layer(made * h, w)
        made *= h
        return made * made

    h = x * 2
    h += call(block, h)
    return h.sum()


def cached(call, x, w):
    tables = []

    def block(h):
        tables[:] = tables or [sg.tensor(VALUES) * 2]
        return layer(h * tables[0], w)

    return call(block, x).sum()


@pytest.mark.parametrize("model", [several_results, closed_over, nested, in_place, cached])
def test_the_same_bits_as_without(model):
    found = []
    for call in (direct, sg.recompute):
        x, w = leaf(), leaf()
        loss = model(call, x, w)
        loss.backward(retain_graph=True)
        loss.backward()
        found.append([x.grad.numpy(), w.grad.numpy()])
    assert_array_equal(*found)


@pytest.mark.parametrize("block", [layer, lambda h, w: sg.recompute(layer, sg.recompute(layer, h, w), w)])
def test_only_the_arguments_are_kept(device, block):
    h = w = sg.tensor(VALUES, device=device, requires_grad=True)
    gc.collect()
    before = device.memory().in_use
    for _ in range(12):
        h = sg.recompute(block, h, w)
    assert device.memory().in_use - before == 12 * SIZE
    device.reset_peak_memory()
    h.backward(1.0)
    assert device.memory().peak - before <= 28 * SIZE
    del h
    assert device.memory().in_use - before == SIZE


def test_the_second_run_has_the_settings_of_the_first_and_ends_early():
    seen = []

    def block(h):
        seen.append((current_precision.get(), current_schedule.get()))
        h = (h + 1) * h
        seen.append("end")
        return h

    with sg.precision("fast"), sg.schedule("portable"):
        result = sg.recompute(block, leaf())
    result.backward(1.0)
    assert seen == [("fast", "portable"), "end", ("fast", "portable")]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda state: state["argument"].zero_(), r"argument 0 of recompute .* overwritten"),
        (lambda state: state["tensor"][0].zero_(), "came out differently"),
        (lambda state: state.update(tensor=sg.tensor(2 * VALUES)), "came out differently"),
        (lambda state: state.update(array=2 * VALUES), "came out differently"),
        (lambda state: state.update(number=3), "came out differently"),
    ],
)
def test_a_block_that_would_give_other_values_is_refused(change, problem):
    state = {"argument": sg.tensor(VALUES), "tensor": sg.tensor(VALUES), "array": VALUES, "number": 2}
    w = leaf()
    result = sg.recompute(
        lambda h: (h + state["tensor"] + state["array"] + state["number"]) * w, state["argument"]
    )
    change(state)
    with pytest.raises(GradientError, match=problem):
        result.backward(1.0)


@pytest.mark.parametrize(
    ("block", "problem"),
    [
        (lambda h: h.__iadd__(1), "only change tensors that it has made"),
        (lambda h: h.detach().zero_(), "only change tensors that it has made"),
        (lambda h: h.sum().backward(), "inside recompute"),
        ("layer", "give a function"),
    ],
)
def test_side_effects_are_refused_before_they_happen(block, problem):
    h = leaf() * 2
    with pytest.raises(sg.Error, match=problem):
        sg.recompute(block, h)
    assert h[0].item() == 1


def test_calls_that_differ_only_by_minus_one_and_minus_two():
    def both(x):
        return sg.softmax(x, -1) * sg.softmax(x, -2)

    values, upstream = np.random.default_rng(0).normal(size=(2, 4, 4))
    plain, recomputed = (sg.tensor(values, requires_grad=True) for _ in range(2))
    both(plain).backward(upstream)
    sg.recompute(both, recomputed).backward(upstream)
    np.testing.assert_array_equal(recomputed.grad.numpy(), plain.grad.numpy())
