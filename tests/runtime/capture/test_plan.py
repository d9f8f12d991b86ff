"""Captured plans give what eager calls give, or refuse."""

import gc
import threading
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.runtime.execution.queue import Queue

X = np.arange(1.0, 25.0, dtype=np.float32).reshape(3, 8)


def forbid_work(patch):
    for name in ("record", "replay", "start_read"):
        patch.setattr(Queue, name, lambda *_, name=name: pytest.fail(f"the capture called {name}"))


def test_a_replay_takes_any_view_or_array_and_leaves_the_example(device):
    w, example = sg.tensor(X, device=device), sg.tensor(X, device=device)
    plan = sg.capture(lambda x: x * w + x, example)
    first = plan(sg.tensor(2 * X, device=device))
    assert_array_equal(first, 2 * X * X + 2 * X)
    w.fill_(3)
    assert_array_equal(plan(sg.tensor(X[0], device=device).broadcast_to(3, 8)), [4 * X[0]] * 3)
    assert_array_equal(plan(plan(X.astype(np.float64))), 16 * X)
    assert_array_equal(first, 16 * X)
    assert_array_equal(example, X)


def test_arrays_go_to_the_device_that_fn_works_on(device):
    w = sg.tensor(X, device=device)
    plan = sg.capture(lambda x, nothing: x * w, X, None)
    assert plan.device is device
    assert_array_equal(plan(X + 1, None), (X + 1) * X)


@pytest.mark.parametrize("fails", [False, True])
def test_capturing_runs_nothing_and_changes_nothing(monkeypatch, fails):
    w, total = sg.tensor(X, requires_grad=True), sg.tensor(X)
    earlier = (w * total).sum()
    versions = w._storage.version, total._storage.version

    def fn():
        total.__imul__(w).sum().backward()
        sg.optim.AdamW([w]).step()
        if fails:
            raise KeyError

    with monkeypatch.context() as patch:
        forbid_work(patch)
        with pytest.raises(KeyError) if fails else nullcontext():
            sg.capture(fn)
    assert (w._storage.version, total._storage.version) == versions
    assert w.grad is None and not total.requires_grad
    earlier.backward()
    for tensor in (w, total, w.grad):
        assert_array_equal(tensor, X)


@pytest.mark.parametrize(
    ("fn", "kind", "problem"),
    [
        (lambda x: x.numpy(), sg.CaptureError, "reads a tensor back"),
        (lambda x: x if x[0, 0] else -x, sg.CaptureError, "reads a tensor back"),
        (lambda x: x.device.synchronize(), sg.CaptureError, "waits for the device"),
        (lambda x: sg.zeros(3, device="webgpu"), sg.CaptureError, "a plan runs on one device"),
        (lambda x: {x}, TypeError, "fn returned a set"),
        (3, TypeError, "give a function"),
    ],
)
def test_what_cannot_be_captured(fn, kind, problem):
    with pytest.raises(kind, match=problem) as caught:
        sg.capture(fn, sg.tensor(X, device="vulkan"))
    assert isinstance(caught.value, sg.Error)


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        (lambda: [X[:2]], r"shape \(2, 8\); give f32 of shape \(3, 8\)"),
        (lambda: [X.astype(np.float16)], "is f16"),
        (lambda: [X, X], "got 2 inputs"),
        (lambda: [None], "None"),
        (lambda: [list(sg.tensor(X))], "list of tensors"),
        (lambda: [sg.tensor(X, device="webgpu")], "is on webgpu"),
    ],
)
def test_other_inputs_are_refused(inputs, problem):
    plan = sg.capture(lambda x: x + x, sg.tensor(X, device="vulkan"))
    with pytest.raises(sg.Error, match=problem):
        plan(*inputs())


def test_a_temporary_that_escapes_has_no_values():
    escaped, outside = [], sg.tensor(X)
    sg.capture(lambda x: escaped.extend([x, x + x, sg.tensor(X)]), outside)(outside)
    for tensor in escaped:
        for use in (sg.Tensor.numpy, outside.copy_, lambda t: sg.capture(lambda: t + t)):
            with pytest.raises(sg.CaptureError, match="made inside a captured function"):
                use(tensor)
    assert_array_equal(outside, X)


def test_other_threads_stay_eager():
    w, seen = sg.tensor(X, requires_grad=True), []
    loss = (w * w).sum()

    def meanwhile():
        loss.backward()
        seen.append(w.grad.numpy())

    def fn():
        with sg.no_grad():
            w.fill_(0)
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()

    assert sg.capture(fn).dispatches == 1
    assert_array_equal(seen, [2 * X])


def test_arrays_in_fn_are_constants_on_every_replay(device):
    def fn(x):
        host = X.copy()
        changed, handed_out = sg.tensor(host, device=device), sg.tensor(host, device=device)
        before = changed * x
        changed += x
        host[:] = 0
        return before, changed + X, handed_out

    plan = sg.capture(fn, sg.tensor(X, device=device))
    for x in (X, -X):
        results = plan(x)
        assert_array_equal([each.numpy() for each in results], [X * x, 2 * X + x, X])
        results[2].zero_()


def test_results_keep_their_structure():
    pair, w, x = namedtuple("pair", "a b"), sg.tensor(X), sg.tensor(2 * X)
    plan = sg.capture(lambda x: {"same": [x, w, None], "new": (pair(x + w, 3), x[1:])}, sg.tensor(X))
    out = plan(x)
    assert out["same"][0] is x and out["same"][1] is w and out["same"][2] is None
    assert out["new"][0].b == 3
    assert_array_equal(out["new"][0].a, 3 * X)
    assert_array_equal(out["new"][1], 2 * X[1:])


def test_results_that_are_views_of_inputs_can_be_passed_back():
    plan = sg.capture(lambda a, b: (b[:], a[:]), X, X)
    assert_array_equal([each.numpy() for each in plan(*plan(X, -X))], [X, -X])


def test_a_result_that_is_passed_back_and_returned_keeps_its_values():
    plan, pair, seen = sg.capture(lambda a, b: (b, a + b), X, X), (sg.tensor(X), sg.tensor(X)), []
    for _ in range(4):
        pair = plan(*pair)
        seen.append([each.numpy() for each in pair])
    assert_array_equal(seen, [[a * X, b * X] for a, b in ((1, 2), (2, 3), (3, 5), (5, 8))])


def test_a_result_that_is_passed_back_and_changed_in_place():
    def fn(x):
        x += 1
        return x, x * 10

    plan = sg.capture(fn, X)
    first, second = plan(plan(sg.tensor(X))[1])
    assert_array_equal([first.numpy(), second.numpy()], [10 * X + 11, 100 * X + 110])


def test_an_input_changed_in_place():
    def fn(x, y):
        x += y
        return x * x

    example, x = sg.tensor(X), sg.tensor(X)
    plan = sg.capture(fn, example, X)
    plan(x, X)
    assert_array_equal(plan(plan(x, X), X), (9 * X * X + X) ** 2)
    assert_array_equal(x, 3 * X)
    assert_array_equal(example, X)
    with pytest.raises(sg.CaptureError, match="shares storage"):
        plan(x, x)
    with pytest.raises(sg.ArgumentError, match="broadcast"):
        plan(x[0].broadcast_to(3, 8), X)


def test_an_input_may_be_state_that_fn_writes_after_reading_it():
    state = sg.tensor(X)
    late, early = sg.capture(lambda x: state.copy_(x + x), X), sg.capture(lambda x: state.zero_() + x, X)
    assert_array_equal(late(late(state)), 4 * X)
    with pytest.raises(sg.CaptureError, match="shares storage"):
        early(state)


def test_a_plan_inside_a_capture_is_inlined(monkeypatch):
    count = sg.tensor(X)
    inner = sg.capture(lambda x: count.__iadd__(X) * x + x, X)
    kept = inner(X)
    with monkeypatch.context() as patch:
        forbid_work(patch)
        outer = sg.capture(lambda x: inner(x).clone() + inner(-X), X)
    inner = None
    assert_array_equal(kept, 2 * X * X + X)
    assert_array_equal(outer(2 * X), (3 * X + 1) * 2 * X - (4 * X + 1) * X)
    assert_array_equal(kept, -(4 * X + 1) * X)


def test_a_replay_is_a_write_to_the_tape():
    w, state = sg.tensor(X, requires_grad=True), sg.tensor(X)
    loss = (w * state).sum()
    sg.capture(state.zero_)()
    with pytest.raises(sg.GradientError, match="overwritten"):
        loss.backward()


def test_a_masks_classification_is_never_stale():
    q = sg.tensor(np.random.default_rng(0).normal(size=(1, 2, 200, 32)))
    k, mask = q[:, :1].clone(), sg.tensor(np.ones((200, 200), bool))
    attend = sg.capture(lambda: sg.attention(q, k, k, mask=mask))
    hide = sg.capture(lambda: mask.fill_(False))
    assert_array_equal(attend(), sg.attention(q, k, k, mask=mask))
    hide()
    assert not attend().numpy().any() and not sg.attention(q, k, k, mask=mask).numpy().any()


def test_an_index_out_of_range_raises_once_at_the_next_read_back(device):
    table = sg.tensor(X, device=device)
    plan = sg.capture(lambda ids: sg.embedding(ids, table), [0, 1])
    for each in (plan, sg.capture(lambda ids: plan(ids), [0, 1])):
        each([0, 7])
        with pytest.raises(sg.OutOfRangeError, match="7"):
            each([2, 0]).numpy()
        assert_array_equal(each([2, 0]), X[[2, 0]])


def test_barriers_come_only_between_dependent_dispatches():
    x, out = sg.tensor(X), sg.zeros((2, 4096))
    assert sg.capture(lambda: (x + x, x * x, out[0].zero_(), out[1].zero_())).barriers == 0
    assert sg.capture(lambda: (x + x) * (x * x) + x).barriers == 2


def test_recordings_keep_to_the_work_budget(device, held):
    def chain(x):
        for _ in range(100):
            x = x + x * 0.0
        return x

    assert sg.capture(chain, sg.tensor(X, device=device)).submissions == 1
    plan = sg.capture(chain, sg.tensor(X, device=held(device, work=100_000)))
    assert 1 < plan.submissions < plan.dispatches == 200
    assert_array_equal(plan(X), X)


def test_memory_is_reused_shared_and_freed(device):
    def fn(x):
        for _ in range(20):
            a, b, c = x + x, x * x, x + x
            x = a * b + c
        return x.sum()

    def in_use():
        gc.collect()
        device.synchronize()
        return device.memory().in_use

    size = 2 << 20
    x = sg.zeros(size // 4, device=device)
    before = in_use()
    device.reset_peak_memory()
    fn(x)
    eager = device.memory().peak - before
    device.reset_peak_memory()
    first = sg.capture(lambda: fn(x))
    assert first.memory <= in_use() - before == device.memory().peak - before <= eager
    second = sg.capture(lambda: fn(x[: x.size // 2]) + 1.0)
    assert in_use() - before < first.memory + size / 8
    assert (first().item(), second().item()) == (0, 1)
    recordings = len(device._connection.queue._recordings)
    del first, second
    assert in_use() == before
    assert len(device._connection.queue._recordings) == recordings - 2


def test_small_temporaries_lie_side_by_side_where_a_large_one_was(device):
    large, small = sg.ones(1 << 18, device=device), sg.ones(1 << 14, device=device)

    def fn():
        total = (large + large).sum()
        for part in [small + float(i) for i in range(16)]:
            total = total + part.sum()
        return total

    plan = sg.capture(fn)
    assert plan.memory < 1.2 * 4 * large.size
    assert plan().item() == fn().item()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("+*=c"), *[st.integers(0, 99)] * 2), max_size=24))
def test_any_program_replays_as_it_runs(program):
    def fn(state, x):
        values = [state, x]
        for kind, i, j in program:
            a, b = values[i % len(values)], values[j % len(values)]
            if kind == "=":
                a[j % 3] = b[i % 3]
            else:
                values.append(a + b if kind == "+" else a * b if kind == "*" else sg.tensor(X * j))
        return values[-1], values[len(values) // 2]

    eager, replayed = [sg.tensor(X / 24), sg.tensor(-X / 24)], [sg.tensor(X / 24), sg.tensor(-X / 24)]
    plan = sg.capture(lambda x: fn(replayed[0], x), X)
    for _ in range(2):
        for expected, got in zip((*fn(*eager), *eager), (*plan(replayed[1]), *replayed), strict=True):
            assert_array_equal(got, expected)
