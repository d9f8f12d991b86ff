"""`x[ids]`, `take`, `gather` and `take_along_axis` against NumPy."""

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_allclose, assert_array_equal

import shadegrad as sg

VALUES = np.arange(4 * 5 * 3 * 8, dtype=np.float32).reshape(4, 5, 3, 8)
IDS, ROWS = np.array([[0, -1, 2], [2, 2, -3]]), np.array([[1], [-4]])
MASK = VALUES[:, :, 0, 0] % 48 == 0


def on_device(key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(sg.tensor(each) if isinstance(each, np.ndarray) else each for each in items)


@pytest.mark.parametrize(
    "key",
    [
        *(IDS, [3, 0], [], range(2), np.array(2), IDS[:0], MASK, [True, False, True, False]),
        *(s_[:, IDS], s_[..., IDS], s_[ROWS, IDS], s_[::-1, ROWS, IDS], s_[ROWS, :, IDS], s_[1, :, IDS]),
        *(s_[:, 1, IDS], s_[None, IDS, None], s_[:, ROWS, ..., IDS, 1], s_[:, ROWS, None, IDS], s_[MASK, 1]),
        *(s_[(0, 1), (1, 2)], s_[..., VALUES[0, 0] > 20], s_[:0, IDS], s_[np.array(1), :, IDS]),
    ],
    ids=lambda key: "".join(str(key).split())[:30],
)
def test_subscripts_mean_what_they_do_in_numpy(key):
    x = sg.tensor(VALUES)
    assert_array_equal(x[key].numpy(), VALUES[key], strict=True)
    assert_array_equal(x[on_device(key)].numpy(), VALUES[key], strict=True)


@pytest.mark.parametrize("key", [IDS, s_[:, IDS], s_[ROWS, :, IDS], s_[IDS[:0]]])
def test_repeated_indices_sum_their_gradients(key):
    x, want = sg.tensor(VALUES, requires_grad=True), np.zeros_like(VALUES)
    x[on_device(key)].backward(VALUES[key] + 1)
    np.add.at(want, key, VALUES[key] + 1)
    assert_array_equal(x.grad, want)


@pytest.mark.parametrize("dtype", ["f16", "i32", "bool", "q8_0"])
def test_every_type_keeps_its_values(dtype):
    x = sg.tensor(np.arange(96).reshape(3, 32) * (2**24 + 1 if dtype == "i32" else 1), dtype)
    assert_array_equal(x[IDS].numpy(), x.numpy()[IDS], strict=True)


@pytest.mark.parametrize("bad", [4, -5, -(2**31)])
def test_an_index_out_of_range_raises(device, bad):
    x, ids = sg.ones((4, 4), device=device), sg.tensor([0, bad], device=device)
    for pick in (lambda: x[ids], lambda: x[[1, 2], ids], lambda: x[ids, :0], lambda: sg.gather(x[0], 0, ids)):
        with pytest.raises(sg.OutOfRangeError, match=f"{bad} is outside"):
            pick().numpy()
    with pytest.raises(sg.OutOfRangeError, match=f"{bad} is outside axis 1"):
        x[:, [bad]]


def test_take():
    assert_array_equal(sg.take(VALUES, IDS, -1), VALUES.take(IDS, -1))
    assert_array_equal(sg.take(VALUES, [-1, 7]), VALUES.take([-1, 7]))


def test_gather_is_pytorchs_and_take_along_axis_numpys():
    values, row = VALUES[0, :, 0], np.array([[7, 0, -1]])
    for got in (sg.gather(values, 1, row), sg.gather(values, row, 1), sg.gather(values, row, axis=-1)):
        assert_array_equal(got, values[:1, [7, 0, -1]])
    assert_array_equal(sg.take_along_axis(values, row, 1), np.take_along_axis(values, row, 1))


@pytest.mark.parametrize("picks", [3, 700])
def test_gathers_gradient_has_the_same_bits_each_time(picks):
    rng, found = np.random.default_rng(0), []
    ids, grad = rng.integers(-5, 5, (3, picks)), rng.normal(size=(3, picks))
    for _ in range(2):
        x = sg.zeros((4, 5), requires_grad=True)
        sg.gather(x, 1, ids).backward(grad)
        found.append(x.grad.numpy())
    want = np.zeros((4, 5))
    np.add.at(want, (np.arange(3)[:, None], ids), grad)
    assert_allclose(found[0], want, atol=1e-5)
    assert_array_equal(*found)


def test_a_table_cut_between_launches_and_more_indices_than_one_sort_takes(held):
    small, rng = held(sg.device("vulkan"), binding_bytes=8192), np.random.default_rng(0)
    values, ids = rng.normal(size=5000).astype(np.float32), rng.integers(-5000, 5000, 4500)
    x = sg.tensor(values, device=small, requires_grad=True)
    picked = x[ids]
    picked.backward(1)
    assert_array_equal(picked, values[ids])
    assert_array_equal(x.grad, np.bincount(ids % 5000, minlength=5000))


@pytest.mark.parametrize("count", [1, 5, 300])
def test_the_gradient_of_a_few_among_many(count):
    ids = np.random.default_rng(0).choice([0, 7, 4999, -1, 2500], count)
    x = sg.zeros(5000, requires_grad=True)
    x[ids].backward(np.arange(count) + 1.0)
    assert_array_equal(x.grad, np.bincount(ids % 5000, np.arange(count) + 1, 5000))


def test_a_plan_follows_new_indices():
    x = sg.tensor(VALUES)
    plan = sg.capture(lambda ids: x[ids] + sg.arange(8), sg.tensor(IDS))
    assert_array_equal(plan(sg.tensor(-IDS)), VALUES[-IDS] + np.arange(8))


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x: x[x], "use integers, or a bool mask"),
        (lambda x: x[[True]], r"the mask has shape \(1,\)"),
        (lambda x: x[[0], [0], [0]], "at most 2 indices"),
        (lambda x: x[[0, 1], [0, 1, 2]], "broadcast together"),
        (lambda x: x[:0][sg.tensor([0])], "axis is empty"),
        (lambda x: x.__setitem__([0], 1), "cannot assign through"),
        (lambda x: x.__setitem__(x > 0, 1), "cannot assign through"),
        (lambda x: sg.capture(lambda y: y[y > 0], x), "where"),
        (lambda x: sg.gather(x, 1, [0]), "must have 2 axes"),
        (lambda x: sg.gather(x, 1, [[0]] * 3), "only axis 1 may be longer"),
        (lambda x: sg.gather(x, 1, x), "the index is f32"),
        (lambda x: sg.gather(x, [[0]]), "an axis and an index"),
    ],
)
def test_bad_arguments(call, problem):
    with pytest.raises(sg.Error, match=problem):
        call(sg.ones((2, 3)))
