"""The tape: what it gives, what it keeps, and what it refuses."""

import asyncio
import copy
import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shadegrad as sg
from shadegrad.core.errors import GradientError
from shadegrad.runtime.executors.eager import Eager
from shadegrad.runtime.registry import BUILT_IN

VALUES = np.arange(1.0, 25.0).reshape(3, 8)


def leaf(values=VALUES, dtype=None, device=None):
    return sg.tensor(values, dtype, device, requires_grad=True)


@pytest.fixture
def calls(monkeypatch):
    """The names of the ops that run from here on."""
    names, run = [], Eager.run

    def spy(self, device, planned, inputs):
        names.append(planned.name)
        return run(self, device, planned, inputs)

    monkeypatch.setattr(Eager, "run", spy)
    return names


def test_a_tensor_used_twice_and_a_broadcast(device):
    x, b = leaf(device=device), leaf(np.full(8, 2.0), device=device)
    (x * x + x / b - b).sum().backward()
    assert_allclose(x.grad, 2 * VALUES + 0.5)
    assert_allclose(b.grad, -VALUES.sum(0) / 4 - 3)


def test_gradients_add_up_in_storage_of_their_own():
    a, b, upstream = leaf(), leaf(), sg.tensor(VALUES)
    (a + b).backward(upstream)
    first = a.grad
    assert len({a.grad._storage, b.grad._storage, upstream._storage}) == 3
    (a * 2).backward(upstream)
    assert a.grad is first
    assert_array_equal([a.grad.numpy(), b.grad.numpy(), upstream.numpy()], [3 * VALUES, VALUES, VALUES])


def test_a_fresh_gradient_is_adopted_unless_it_is_shared(calls):
    a, b, upstream = leaf(), leaf(), sg.tensor(VALUES)
    (a * 2).backward(upstream)
    assert calls == ["mul", "mul"]
    a.grad = None
    total = a + b
    (total + total).backward(upstream)
    a.grad.zero_()
    assert_array_equal(b.grad, 2 * VALUES)


def test_a_broadcast_gradient_becomes_dense():
    x = leaf()
    x.sum().backward()
    x.grad[0] = 5
    assert x.grad.numpy()[:, 0].tolist() == [5, 1, 1]


def test_an_assigned_gradient_is_copied():
    x, start = leaf(), sg.tensor(VALUES)
    x.grad = start
    x.grad *= 2
    x.sum().backward()
    assert_array_equal([x.grad.numpy(), start.numpy()], [2 * VALUES + 1, VALUES])


def test_a_gradient_may_seed_the_backward_that_adds_to_it():
    a, b = leaf(), leaf()
    a.grad = VALUES
    (b * 1 + a).backward(a.grad)
    assert_array_equal([a.grad.numpy(), b.grad.numpy()], [2 * VALUES, VALUES])


@pytest.mark.parametrize(
    "split",
    [
        lambda x: [x[:, :4].reshape(3, 2, 2).transpose(0, 1), x[:, 4:6], x[:, 6:]],
        lambda x: [x[:, ::2], x[:, 1::2]],
        list,
    ],
)
def test_slices_that_cover_a_tensor_are_copied_into_one_buffer(split, calls):
    x = leaf()
    parts = split(x)
    loss = sum((part * part.detach()).sum() for part in parts)
    del calls[:]
    loss.backward(np.float32(1))
    assert sorted(calls) == ["copy"] * len(parts) + ["mul"] * len(parts)
    assert_array_equal(x.grad, VALUES)


def test_a_leaf_may_be_any_view_of_its_storage():
    w = sg.tensor(VALUES)[::-1, 1::3].mT.requires_grad_()
    (w[1:] * 2 + w[:2]).sum().backward()
    assert w.grad.numpy().tolist() == [[1] * 3, [3] * 3, [2] * 3]


def test_storage_across_buffers(held):
    values = np.arange(6700.0).reshape(100, 67)
    x = leaf(values, device=held(sg.device(), buffer_bytes=4096, binding_bytes=2048))
    h = x * 1
    h *= h
    h[1:].backward(values[1:])
    assert_allclose(x.grad, 2 * values**2 * (np.arange(100) > 0)[:, None], rtol=1e-6)


def test_a_loss_may_read_the_grad_that_its_slices_add_to():
    w = leaf(np.ones(4))
    w.grad = np.arange(4.0)
    ((w[:2] * w.grad[2:]).sum() + (w[2:] * w.grad[:2]).sum()).backward()
    assert_array_equal(w.grad, [2, 4, 2, 4])


def test_empty_tensors_and_slices_give_zeros():
    x, empty = leaf(), leaf(np.zeros((0, 8)))
    (x[:0] + empty + x[0]).sum().backward()
    assert (empty.grad.shape, x.grad.numpy().any()) == ((0, 8), False)


def test_narrow_gradients_are_summed_in_f32():
    x, wide = leaf(np.ones(8), "bf16"), leaf(np.ones(8))
    total = wide.astype("bf16")
    for _ in range(300):
        total = total + x
    total.backward(1.0)
    assert [(each.grad.dtype, each.grad[0].item()) for each in (x, wide)] == [("bf16", 300), ("f32", 1)]


@pytest.mark.parametrize("length", [2000, pytest.param(100_000, marks=pytest.mark.heavy)])
def test_a_long_graph_is_walked_and_freed_without_recursion(length):
    x = leaf(np.zeros(0))
    for walked in (True, False):
        y = x
        for _ in range(length):
            y = y + 1
        if walked:
            y.backward(1.0)
        del y
    assert x.grad.shape == (0,)


def test_saved_tensors_are_freed_as_backward_proceeds(monkeypatch):
    device, size = sg.device(), 1 << 16
    x, seen, rule = leaf(np.ones(size // 4)), [], BUILT_IN["mul"].gradient
    monkeypatch.setattr(
        BUILT_IN["mul"], "gradient", lambda *a, **k: seen.append(device.memory().in_use) or rule(*a, **k)
    )
    gc.collect()
    before, y = device.memory().in_use, x
    for _ in range(8):
        y = (y * y + 1) / 2
    assert device.memory().in_use - before == 8 * size
    y.backward(1.0)
    assert np.diff(seen).tolist() == [-size] * 7
    del y
    assert (device.memory().in_use - before, x.grad[0].item()) == (size, 1)


def test_a_graph_that_is_dropped_needs_no_garbage_collector():
    gc.collect()
    before = sg.device().memory().in_use
    y = sg.softmax(1 / leaf())
    y += y[0]
    del y
    assert sg.device().memory().in_use == before


def test_a_second_backward_needs_retain_graph():
    x = leaf()
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(GradientError, match="retain_graph"):
        (loss + x.sum()).backward()
    assert_array_equal(x.grad, 4 * VALUES)


def test_no_grad_is_per_thread_and_covers_functions_of_each_kind():
    x, seen = leaf(), []

    def records():
        return (x * 2).requires_grad or x[0].requires_grad

    @sg.no_grad()
    def steps():
        seen.append((yield records()))
        yield records()

    @sg.no_grad()
    async def task():
        await asyncio.sleep(0)
        return records()

    with sg.no_grad():
        assert not records()
        thread = threading.Thread(target=lambda: seen.append(records()))
        thread.start()
        thread.join()
    running = steps()
    assert [next(running), records(), running.send("sent")] == [False, True, False]
    assert [sg.no_grad()(records)(), asyncio.run(task()), *seen] == [False, False, True, "sent"]


def test_what_carries_no_gradient():
    x = leaf()
    assert not any(each.requires_grad for each in (x.detach(), x > 0, x.argmax(), sg.tensor(x)))
    twin = copy.deepcopy(x)
    loss = (twin * x).sum()
    x.requires_grad = False
    loss.backward()
    assert (x.grad, twin.grad[0, 1].item()) == (None, 2)


@pytest.mark.parametrize("change", [lambda t: t[1].zero_(), lambda t: t.copy_(1), lambda t: t.__iadd__(1)])
def test_an_overwritten_saved_tensor_is_named_before_any_gradient_changes(change):
    x, other, factor = leaf(), leaf(), sg.tensor(VALUES)
    loss = (x * factor + other).sum()
    change(factor)
    with pytest.raises(GradientError, match=r"b of mul .* overwritten"):
        loss.backward()
    assert other.grad is None


def test_only_what_a_wanted_gradient_reads_is_saved():
    x = leaf()
    loss = (x * sg.tensor(VALUES)).sum()
    with sg.no_grad():
        x -= 1
    loss.backward()
    assert_array_equal(x.grad, VALUES)


def test_descent_in_place():
    w = leaf(np.ones(8))
    for _ in range(3):
        (w * w).sum().backward()
        with sg.no_grad():
            w -= 0.25 * w.grad
        w.grad.zero_()
    assert (w[0].item(), w.requires_grad) == (0.125, True)


def test_augmented_assignment_keeps_what_its_right_side_saved():
    w, h, loss = leaf(np.full((3, 8), 2.0)), sg.tensor(VALUES), sg.zeros(())
    row = h[1]
    for _ in range(2):
        h += h * w
        loss += row.sum()
    loss.backward()
    assert_array_equal(h, 9 * VALUES)
    assert_array_equal(w.grad, 7 * VALUES * [[0], [1], [0]])


def test_a_buffer_may_be_filled_anew_each_step():
    x, buffer = leaf(), sg.zeros((3, 8))
    for _ in range(2):
        buffer.zero_()
        buffer[1:] = x[0] * 2
        buffer.sum().backward()
    assert x.grad.numpy()[:, 0].tolist() == [8, 0, 0]


def test_a_rule_without_saves_gets_every_input(monkeypatch):
    monkeypatch.setattr(BUILT_IN["mul"], "saves", None)
    monkeypatch.setattr(BUILT_IN["mul"], "gradient", lambda grad, a, b: {"a": grad * b + 0 * a})
    x = leaf()
    (x * VALUES).sum().backward()
    assert_array_equal(x.grad, VALUES)
    with pytest.raises(GradientError, match="mul: b requires a gradient"):
        (x * x).sum().backward()


def test_attention_runs_forward_once(calls):
    q, k, v = (leaf(np.ones((1, heads, length, 8))) for heads, length in ((4, 5), (2, 7), (2, 7)))
    result, lse = sg.attention(q, k, v, causal=True, return_lse=True)
    (result.sum() + lse.sum()).backward()
    assert calls.count("attention") == calls.count("attention_backward") == 1
    assert v.grad.sum().item() == pytest.approx(result.size)


def test_a_list_of_tensors_is_an_operand_where_no_gradient_is_lost():
    x = leaf()
    assert_array_equal(x * [x[0].detach()], VALUES * VALUES[0])
    with sg.no_grad():
        assert_array_equal(x * [x[0]], VALUES * VALUES[0])


def changed_unrecorded(x):
    h = x * 2
    h.detach().zero_()
    h.sum().backward()


@pytest.mark.parametrize(
    ("call", "kind", "problem"),
    [
        (lambda x: x.detach().sum().backward(), GradientError, "does not require"),
        (lambda x: x.backward(), ValueError, "give grad"),
        (lambda x: x.backward(np.ones(8)), ValueError, "must have the shape"),
        (lambda x: x.backward(x > 0), TypeError, "must be floats"),
        (lambda x: setattr(x, "grad", np.ones(8)), ValueError, "must have the shape"),
        (lambda x: sg.tensor([1]).requires_grad_(), TypeError, "is i32"),
        (lambda x: x.requires_grad_("no"), TypeError, "True or False"),
        (lambda x: x[0].requires_grad_(False), GradientError, "detach"),
        (lambda x: x.detach().broadcast_to(2, 3, 8).requires_grad_(), ValueError, "broadcast"),
        (lambda x: sg.mean([x, x]), GradientError, "mean: x is a list with a tensor that requires"),
        (lambda x: x * ([1.0] * 8, [*x[0]], VALUES[0]), GradientError, "mul: b is a tuple with a tensor"),
        (lambda x: sg.zeros((1, 8)).copy_([x[0]]), GradientError, "the source is a list with a tensor"),
        (lambda x: sg.concatenate([x, [x[0]]]), GradientError, "is a list with a tensor"),
        (lambda x: x.__iadd__(1), GradientError, "add: the destination is a leaf"),
        (lambda x: x[0].zero_(), GradientError, "fill: the destination is a leaf"),
        (changed_unrecorded, GradientError, "overwritten in place under no_grad"),
        (lambda x: sg.softmax_backward(x, x).sum().backward(), GradientError, "softmax_backward has no"),
        (lambda x: sg.cross_entropy(VALUES, x), GradientError, "cross_entropy: target requires"),
        (lambda x: sg.write_cache(sg.zeros((1, 1, 4, 8)), x[None, None], 0), GradientError, "rows requires"),
        (lambda x: sg.zeros((3, 32), "q8_0").copy_(x[:, :1]), GradientError, "q8_0 cannot carry"),
    ],
)
def test_what_is_refused(call, kind, problem):
    with pytest.raises(kind, match=problem) as caught:
        call(leaf())
    assert isinstance(caught.value, sg.Error)
