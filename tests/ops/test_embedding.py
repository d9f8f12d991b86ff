"""embedding and add_id, which share one kernel, and their gradients."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.core.profiles import PROFILES
from shadegrad.ops.embedding import embedding_backward
from shadegrad.ops.frames.lookup import add_gather
from shadegrad.runtime.op import Op
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.guarded import run_guarded

TABLE = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_every_row_of_a_table_over_several_buffers(held, device, dtype):
    rng = np.random.default_rng(0)
    make = sg.tensor if dtype == "f16" else sg.quantize
    weight = make(rng.normal(size=(500, 256)), dtype, held(device, buffer_bytes=20_000))
    assert len(weight._storage.sizes) > 3
    ids = rng.permutation(500)
    np.testing.assert_array_equal(sg.embedding(ids, weight).numpy(), weight.numpy()[ids])
    with pytest.raises(sg.Error, match="ids holds 500"):
        sg.embedding([499, 500], weight).numpy()


class Gather(Op):
    name = "gather"
    cases = draw = None

    def plan(self, planner, table, ids):
        result = planner.new((*ids.shape, table.shape[1]))
        add_gather(planner, table, ids, result)
        return result


@pytest.mark.parametrize("entries", [0, 200])
def test_without_an_error_flag_a_bad_id_gives_zeros(held, entries):
    device, ids = (
        held(sg.device("vulkan"), binding_bytes=40_000),
        np.array([199, -1, 200, 0, -(2**31), 2**31 - 1]),
    )
    case = Case(table=Input((entries, 256)), ids=Input(ids.shape, "i32", lambda rng, shape: ids))
    arguments = runner.Arguments(Gather(), case)
    (result,) = run_guarded(device, plan_case(arguments.op, case, device.limits, None), arguments)
    padded = np.vstack([arguments.arrays["table"], np.zeros(256)])
    np.testing.assert_array_equal(result.values, padded[np.where((ids >= 0) & (ids < entries), ids, -1)])


@pytest.mark.parametrize("bad", [-1, 3, 2**31 - 1])
@pytest.mark.parametrize("width", [8, 0])
def test_an_id_out_of_range_is_an_error(device, bad, width):
    table, ids = sg.tensor(TABLE[:, :width], device=device), np.array([[0, 1], [bad, 2]])
    rows = sg.tensor(np.ones((2, 2, width)), device=device)
    calls = {
        "embedding": lambda: sg.embedding(ids, table),
        "add_id": lambda: sg.add_id(rows, table, ids),
        "embedding_backward": lambda: embedding_backward(rows, ids, 3),
    }
    for name, call in calls.items():
        with pytest.raises(sg.Error, match=f"{name}: ids holds {bad}; it must be at least 0 and below 3"):
            call().numpy()


def test_empty_tensors(device):
    table, none = sg.tensor(TABLE, device=device), np.zeros((2, 0), np.int32)
    assert sg.embedding(none, table).numpy().shape == (2, 0, 8)
    assert sg.embedding(none, table[:0]).numpy().shape == (2, 0, 8)
    grad = sg.tensor(np.zeros((2, 0, 8)), device=device)
    np.testing.assert_array_equal(embedding_backward(grad, none, 3).numpy(), np.zeros((3, 8)))
    with pytest.raises(sg.Error, match="ids holds 0"):
        sg.embedding([0], table[:0]).numpy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sg.embedding([0.0], TABLE), "embedding: ids is f32; use i32"),
        (lambda: sg.embedding([0], TABLE[0]), r"weight has shape \(8,\); it must be \[entries, width\]"),
        (lambda: sg.embedding([0], TABLE > 0), "weight is bool"),
        (lambda: sg.add_id(TABLE, TABLE[:, :4], [0, 1, 2]), r"bias has shape \(3, 4\); it must be \(3, 8\)"),
        (lambda: sg.add_id(TABLE, TABLE, [0]), r"ids has shape \(1,\); it must be \(3,\)"),
        (lambda: embedding_backward(TABLE, [0, 1, 2], -1), "entries is -1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sg.Error, match=message):
        call()


@pytest.mark.parametrize("op", ["embedding", "add_id"])
def test_one_dispatch(op):
    (stage,) = plan_case(OPS[op], next(OPS[op].cases()), PROFILES["webgpu-compat"], None).stages
    assert len(stage.launches) == 1


@pytest.mark.parametrize("wanted", ["x", "bias"])
def test_add_id_gives_either_gradient_alone(wanted):
    tensors = {
        name: sg.tensor(TABLE, device="vulkan", requires_grad=name == wanted) for name in ("x", "bias")
    }
    sg.add_id(**tensors, ids=[2, 0, 2]).backward(sg.tensor(TABLE, device="vulkan"))
    expected = {"x": TABLE, "bias": [TABLE[1], np.zeros(8), TABLE[0] + TABLE[2]]}
    np.testing.assert_array_equal(tensors[wanted].grad.numpy(), expected[wanted])
