"""Which matmuls of a few rows are fused, and that captured code gives the same values either way."""

from collections import Counter

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.testing.compare import ROUNDING_TOLERANCE, nmse

WIDTH = 64


class Weights:
    def __init__(self, device):
        rng = np.random.default_rng(0)
        self.q, self.k, self.v, self.gate, self.up = (
            sg.quantize(rng.normal(size=(rows, WIDTH)) / 8, dtype, device)
            for rows, dtype in zip(
                (64, 16, 16, 40, 40), ("q4_0", "q4_0", "q8_0", "q4_0", "q4_0"), strict=True
            )
        )
        self.bias, self.norm = (sg.tensor(rng.normal(size=n), device=device) for n in (16, WIDTH))


def layer(w, x):
    y = sg.rms_norm(x, w.norm)
    q, k, v = sg.linear(y, w.q), sg.linear(y, w.k, w.bias), sg.linear(y, w.v)
    heads = q.reshape(-1, 4, 16).transpose(0, 1) * k * v
    z = sg.rms_norm(x, w.norm, eps=0.5)
    return heads, sg.swiglu(sg.linear(z[0], w.gate), sg.linear(z[0], w.up)), -z


def input_changes_between(w, x):
    x = -x
    k = sg.linear(x, w.k)
    x.copy_(x + 1)
    return (k * sg.linear(x, w.v),)


def result_changes_in_place(w, x):
    k, v = sg.linear(x, w.k), sg.linear(x, w.v)
    k.zero_()
    return (k - v,)


def bias_is_a_siblings_result(w, x):
    k = sg.linear(x, w.k)
    return (sg.linear(x, w.v, k[0, 0]) * k,)


def third_is_returned(w, x):
    return sg.linear(x, w.k) * sg.linear(x, w.v), sg.linear(x, w.q)


def gate_is_read_again(w, x):
    gate = sg.linear(x, w.gate)
    return (sg.swiglu(gate, sg.linear(x, w.up)) * gate,)


def gate_is_reversed(w, x):
    return (sg.swiglu(sg.linear(x, w.gate)[..., ::-1], sg.linear(x, w.up)),)


def inputs_differ(w, x):
    return (sg.swiglu(sg.linear(x[0, 0], w.gate), sg.linear(x[0, 1], w.up)),)


def norm_is_reversed(w, x):
    return (sg.linear(sg.rms_norm(x, w.norm)[:, ::-1], w.k),)


def norm_is_of_heads(w, x):
    return (sg.linear(sg.rms_norm(x.reshape(1, -1, 2, 32)).reshape(x.shape), w.k),)


def norms_input_changes(w, x):
    x = -x
    y = sg.rms_norm(x, w.norm)
    x.zero_()
    return sg.linear(y, w.k), x + 1


FUSED = {
    layer: {"linear_group": 1, "linear_gated": 1},
    input_changes_between: {"linear": 2},
    result_changes_in_place: {"linear": 2},
    bias_is_a_siblings_result: {"linear": 2},
    third_is_returned: {"linear_group": 1, "linear": 1},
    gate_is_read_again: {"linear_group": 1},
    gate_is_reversed: {"linear": 2},
    inputs_differ: {"linear": 2},
    norm_is_reversed: {"linear": 1, "rms_norm": 1},
    norm_is_of_heads: {"linear": 1, "rms_norm": 1},
    norms_input_changes: {"linear_group": 1},
}


def matmuls_and_norms(function, rows):
    with dry_run(), sg.precision("fast"), sg.schedule("packed"):
        device = planning_device(PROFILES["nvidia"])
        weights, x = Weights(device), sg.zeros((1, rows, WIDTH), device=device)
        calls = trace(lambda x: function(weights, x), x).graph.calls
    return Counter(call.op.name for call in calls if call.op.name.startswith(("linear", "rms_norm")))


@pytest.mark.parametrize("function", FUSED)
def test_what_is_fused(function):
    assert matmuls_and_norms(function, rows=3) == FUSED[function]


def test_many_rows_keep_their_tiles():
    assert matmuls_and_norms(layer, rows=9).keys().isdisjoint({"linear_group", "linear_gated"})


def agreement(function, device, held, rows):
    x, results = np.random.default_rng(1).normal(size=(1, rows, WIDTH)), []
    for each in (held(device), held(device, "fusion")):
        weights, given = Weights(each), sg.tensor(x, device=each)
        plan = sg.capture(lambda x, weights=weights: function(weights, x), given)
        results.append([result.numpy() for result in plan(given)])
    return max(nmse(fused, plain) for fused, plain in zip(*results, strict=True))


def test_a_layer_agrees_with_fusion_off(held):
    assert agreement(layer, sg.device("vulkan"), held, rows=1) <= 1e-12


@pytest.mark.heavy
@pytest.mark.needs("packed_dots")
@pytest.mark.parametrize("function", FUSED)
def test_packed_rows_agree_with_fusion_off(held, function):
    with sg.precision("fast"), sg.schedule("packed"):
        assert agreement(function, sg.device("vulkan"), held, rows=3) <= ROUNDING_TOLERANCE["packed"] / 100
