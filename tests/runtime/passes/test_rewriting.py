"""What a rewrite may and may not do, on graphs that never run."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadegrad as sg
from shadegrad.core.dtypes import F32
from shadegrad.core.profiles import PROFILES
from shadegrad.core.view import View, dense_strides
from shadegrad.custom import Op
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.graph import Call
from shadegrad.runtime.passes.rewriting import rebased, replace
from shadegrad.runtime.registry import BUILT_IN

NVIDIA = PROFILES["nvidia"]


def traced(fn, *without, shape=(4, 8)):
    with dry_run():
        device = planning_device(NVIDIA.without(*without))
        state = sg.zeros(shape, device=device)
        return trace(lambda x: fn(x, state), sg.zeros(shape, device=device))


def names(fn, *without, shape=(4, 8)):
    return [call.op.name for call in traced(fn, *without, shape=shape).graph.calls]


def test_dead_calls_go_unless_they_change_a_tensor_or_check_an_index():
    def fn(x, state):
        sg.exp(sg.tanh(x)).zero_()
        state.copy_(x)
        sg.embedding(x.astype("i32"), state)

    assert names(fn) == ["copy", "copy", "embedding"]
    assert names(fn, "fusion") == ["tanh", "exp", "fill", "copy", "copy", "embedding"]


def test_a_repeated_call_is_shared_while_its_input_stays():
    assert names(lambda x, state: sg.tanh(state) - sg.tanh(state)) == ["tanh", "sub"]
    assert names(lambda x, state: sg.tanh(state) - sg.tanh(state.copy_(x))).count("tanh") == 2


def test_a_repeated_chain_is_shared_to_its_end():
    assert names(lambda x, state: sg.tanh(sg.exp(x)) - sg.tanh(sg.exp(x))) == ["exp", "tanh", "sub"]


def test_results_and_what_is_changed_later_are_not_shared():
    assert names(lambda x, state: (sg.tanh(x), sg.tanh(x))) == ["tanh", "tanh"]
    for index in (0, 1):

        def fn(x, state, index=index):
            pair = sg.tanh(x), sg.tanh(x)
            pair[index][0] = 1
            return pair[0] - pair[1]

        assert names(fn).count("tanh") == 2


def test_a_second_run_of_recompute_is_not_shared_with_the_first():
    def step():
        loss = sg.recompute(lambda h: sg.exp(sg.exp(h)), leaf).sum()
        loss.backward()
        return loss

    with dry_run():
        leaf = sg.zeros((4, 8), device=planning_device(NVIDIA)).requires_grad_()
        assert [call.op.name for call in trace(step).graph.calls].count("exp") == 3


def merges(fn):
    """Whether the first `tanh` and the first `exp` may become one call."""
    graph = traced(fn, "fusion").graph
    first, second = (next(call for call in graph.calls if call.op.name == name) for name in ("tanh", "exp"))
    new = graph.call(first.target, BUILT_IN["abs"], first.inputs)
    before = list(graph.calls)
    if not replace(graph, [first, second], [new], {second.outputs[0]: new.outputs[0]}):
        assert graph.calls == before
        return None
    return [call.op.name for call in graph.calls]


def test_calls_in_between_go_to_the_side_that_they_depend_on():
    def fn(x, state):
        hidden = sg.tanh(state)
        state.zero_()
        other = x + 1
        return sg.exp(hidden), other

    assert merges(fn) == ["add", "abs", "fill"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, state: (hidden := sg.tanh(x), sg.exp(hidden)),
        lambda x, state: sg.exp(hidden := sg.tanh(x)) - hidden,
        lambda x, state: sg.exp(sg.tanh(x).zero_()),
        lambda x, state: sg.exp(sg.tanh(x) + 1),
    ],
    ids=["returned", "read again", "overwritten", "with a call between"],
)
def test_a_result_that_something_else_needs_stays(fn):
    assert merges(fn) is None


def test_calls_are_not_merged_if_one_reads_the_other():
    def fn(x, state, chained):
        angles = state[0, :4].astype("i32"), state[1, :4]
        q, k = x.reshape(1, 4, 1, 8), state.reshape(1, 4, 1, 8)
        q = sg.rope(q, *angles)
        return q, sg.rope(q[:, ::-1] if chained else k, *angles)

    assert names(lambda x, state: fn(x, state, chained=False)) == ["copy", "rope_qk"]
    assert names(lambda x, state: fn(x, state, chained=True)) == ["copy", "rope", "rope"]


class Picky(Op):
    """It has the name of one of ours, and options with the names of `Graph.call`'s parameters."""

    name = "linear"
    cases = draw = None

    def plan(self, planner, x, op, target):
        if op == "dense" and x.strides != dense_strides(x.shape):
            raise ValueError("x must be contiguous")
        return BUILT_IN["tanh"].plan(planner, x=x)


@pytest.mark.parametrize(("takes", "grouped"), [("any", True), ("dense", False)])
def test_a_users_op_gets_a_strided_view_only_if_it_takes_one(takes, grouped):
    def fn(x, state):
        first, second = (sg.linear(x, sg.zeros((64, 64), "q8_0", x.device)) for _ in range(2))
        return first * Picky().run({"x": second}, op=takes, target=0)

    assert ("linear_group" in names(fn, shape=(2, 64))) == grouped


@pytest.mark.parametrize("in_place", [False, True])
def test_many_calls_on_one_storage_take_linear_work(monkeypatch, in_place):
    looks, writes = [], Call.writes.func
    monkeypatch.setattr(Call, "writes", property(lambda call: looks.append(call) or writes(call)))

    def fn(x, state):
        total = hub = x @ state.mT
        for _ in range(200):
            total = total.__iadd__(x[:, :4]) if in_place else total + hub
        return total

    assert len(names(fn)) * 20 > len(looks)


def addresses(view):
    steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(view.shape, view.strides, strict=True)))
    return view.offset + sum(steps)


@given(st.data())
def test_a_rebased_view_has_the_same_elements(data):
    shape = data.draw(st.tuples(*[st.integers(1, 4)] * 3))
    was = View(F32, shape, dense_strides(shape))
    wide = View(F32, (5, 5, 6), dense_strides((5, 5, 6))).permute(data.draw(st.permutations(range(3))))
    now = wide.index(tuple(slice(1, 1 + n) for n in shape))
    view = was.reshape(data.draw(st.sampled_from([shape, shape[::-1], (shape[0], shape[1] * shape[2])])))
    view = view.index(tuple(slice(data.draw(st.integers(0, n - 1)), None, 1 + n % 2) for n in view.shape))
    moved = rebased(view, was, now)
    if view.ndim == 3 and view.shape == shape:
        assert moved is not None
    if moved is not None:
        np.testing.assert_array_equal(addresses(moved), addresses(now).reshape(-1)[addresses(view)])


def test_independent_chains_share_their_barriers():
    def fn(x, state):
        return [sg.tanh(sg.exp(x - float(i))) for i in range(3)]

    assert [traced(fn, *without).executable.barriers for without in ([], ["fusion"])] == [2, 6]


def test_large_chains_are_not_run_side_by_side():
    def fn(x, state):
        return [sg.tanh(sg.exp(x - float(i))).sum() for i in range(8)]

    reordered, plain = (traced(fn, *without, shape=(1024, 1024)).executable for without in ([], ["fusion"]))
    assert reordered.memory <= 1.01 * plain.memory


def test_an_executable_is_plain_data_and_needs_no_memory():
    executable = traced(
        lambda x, state: sg.tanh(x @ state.mT) + np.ones(1), shape=(1 << 14, 1 << 16)
    ).executable
    assert pickle.loads(pickle.dumps(executable)) == executable
    assert executable.memory > 5 << 30
    assert {each.role for each in executable.allocations} >= {"external", "kept", "constant"}
