"""When RoPE is fused with its sibling and with the KV cache's writes, and that no result changes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.testing.compare import nmse

SIZE, KV_HEADS, ROOM = 16, 2, 8
FUSED = ["rope_write_cache"]
PAIRED = ["rope_qk", "write_cache", "write_cache"]


class Layer:
    """The steps between a layer's one projection and its attention."""

    def __init__(self, device, heads=4, dtype="f16", size=SIZE, wrap=False):
        self.heads, self.size, self.wrap = heads, size, wrap
        self.keys, self.values = (sg.zeros((1, KV_HEADS, ROOM, size), dtype, device) for _ in range(2))
        self.frequencies = sg.tensor(sg.rope_frequencies(size), device=device)

    def examples(self, tokens=3, start=2):
        rng, device = np.random.default_rng(start + 1), self.keys.device
        projected = rng.normal(size=(1, tokens, self.heads + 2 * KV_HEADS, self.size))
        return [sg.tensor(each, device=device) for each in (projected, start + np.arange(tokens), [start])]

    def split(self, projected):
        return (
            projected[:, :, : self.heads],
            projected[:, :, self.heads : -KV_HEADS],
            projected[:, :, -KV_HEADS:],
        )

    def rope(self, x, positions, **options):
        return sg.rope(x, positions, self.frequencies, **options)

    def write(self, k, v, start, v_start=None):
        sg.write_cache(self.keys, k.transpose(1, 2), start, wrap=self.wrap)
        sg.write_cache(self.values, v.transpose(1, 2), start if v_start is None else v_start, wrap=self.wrap)

    def usual(self, projected, positions, start):
        q, k, v = self.split(projected)
        q, k = self.rope(q, positions), self.rope(k, positions)
        self.write(k, v, start)
        return q

    def k_first(self, projected, positions, start):
        q, k, v = self.split(projected)
        self.write(self.rope(k, positions), v, start)
        return self.rope(q, positions)

    def fixed_start(self, projected, positions, start):
        return self.usual(projected, positions, 5)

    def k_returned(self, projected, positions, start):
        q, k, v = self.split(projected)
        q, k = self.rope(q, positions), self.rope(k, positions)
        self.write(k, v, start)
        return q, k

    def k_reversed(self, projected, positions, start):
        q, k, v = self.split(projected)
        q, k = self.rope(q, positions), self.rope(k, positions)
        self.write(k[:, ::-1], v, start)
        return q

    def q_as_v(self, projected, positions, start):
        q, k, _ = self.split(projected)
        q, k = self.rope(q, positions), self.rope(k, positions)
        self.write(k, q[:, :, :KV_HEADS], start)
        return q

    def two_starts(self, projected, positions, start):
        q, k, v = self.split(projected)
        q, k = self.rope(q, positions), self.rope(k, positions)
        self.write(k, v, start, positions[1:2])
        return q

    def two_gains(self, projected, positions, start):
        q, k, _ = self.split(projected)
        return self.rope(q, positions), self.rope(k, positions, gain=2.0)


@pytest.mark.parametrize(
    ("step", "made", "expected"),
    [
        (Layer.usual, {}, FUSED),
        (Layer.usual, {"dtype": "f32", "wrap": True}, FUSED),
        (Layer.k_first, {"heads": KV_HEADS}, FUSED),
        (Layer.fixed_start, {}, FUSED),
        (Layer.usual, {"dtype": "q8_0", "size": 32}, PAIRED),
        (Layer.k_returned, {}, PAIRED),
        (Layer.k_reversed, {}, PAIRED),
        (Layer.q_as_v, {}, PAIRED),
        (Layer.two_starts, {}, PAIRED),
        (Layer.two_gains, {}, ["rope", "rope"]),
        (Layer.usual, {"heads": 3}, ["rope", "rope", "write_cache", "write_cache"]),
    ],
)
def test_what_is_fused(step, made, expected):
    with dry_run():
        layer = Layer(planning_device(PROFILES["nvidia"]), **made)
        traced = trace(lambda *inputs: step(layer, *inputs), *layer.examples())
    assert [call.op.name for call in traced.graph.calls] == expected


def test_the_caches_may_be_views_of_one_tensor(device):
    apart, joined = Layer(device), Layer(device)
    both = sg.zeros((2, *apart.keys.shape), "f16", device)
    joined.keys, joined.values = both
    apart.usual(*apart.examples())
    sg.capture(joined.usual, *joined.examples())(*joined.examples())
    assert nmse(both.numpy(), np.stack([apart.keys.numpy(), apart.values.numpy()])) < 1e-6


@pytest.mark.parametrize(("profile", "dispatches"), [("nvidia", 1), ("webgpu-default", 2)])
@pytest.mark.parametrize("tokens", [1, 5])
def test_dispatches_of_decoding_and_prefill(profile, dispatches, tokens):
    with dry_run():
        layer = Layer(planning_device(PROFILES[profile]))
        assert trace(layer.usual, *layer.examples(tokens)).executable.dispatches == dispatches


@pytest.mark.parametrize(
    ("step", "made", "limits"),
    [
        (Layer.usual, {}, {}),
        (Layer.usual, {"wrap": True}, {"storage_buffers": 8}),
        (Layer.k_first, {"heads": KV_HEADS}, {}),
    ],
)
def test_fusion_changes_no_result(device, held, step, made, limits):
    def run(on):
        layer = Layer(on, **made)
        plan = sg.capture(lambda *inputs: step(layer, *inputs), *layer.examples())
        rotated = [plan(*layer.examples(start=start)).numpy() for start in (0, 14 if layer.wrap else 5)]
        return *rotated, layer.keys.numpy(), layer.values.numpy()

    for got, want in zip(run(held(device, **limits)), run(held(device, "fusion")), strict=True):
        assert want.any()
        assert nmse(got, want) < 1e-12


@pytest.mark.parametrize("bad", [-1, ROOM - 2])
def test_a_bad_position_is_an_error_and_writes_nothing(device, bad):
    layer = Layer(device)
    plan = sg.capture(layer.usual, *layer.examples())
    with pytest.raises(sg.OutOfRangeError, match=f"position holds {bad}; it must be from 0 to {ROOM - 3}"):
        plan(*layer.examples(start=bad)).numpy()
    assert_array_equal([layer.keys.numpy(), layer.values.numpy()], 0)


def training_step(layer):
    def step(projected, positions):
        q, k, v = layer.split(projected)
        q, k, v = (each.transpose(1, 2) for each in (layer.rope(q, positions), layer.rope(k, positions), v))
        mixed = sg.attention(q, k, v, causal=True).transpose(1, 2).reshape(-1, layer.heads * SIZE)
        (mixed * mixed).sum().backward()

    return step


def test_training_rotates_in_one_dispatch_each_way_and_attention_needs_no_copy():
    with dry_run():
        layer = Layer(planning_device(PROFILES["nvidia"]))
        projected, positions, _ = layer.examples()
        ops = [
            c.op.name for c in trace(training_step(layer), projected.requires_grad_(), positions).graph.calls
        ]
    assert [name for name in ops if name.startswith("rope")] == ["rope_qk", "rope_qk"]
    assert "copy" not in ops[: ops.index("attention_backward")]


def test_fusion_changes_no_gradient(device, held):
    def run(on):
        layer = Layer(on)
        projected, positions, _ = layer.examples()
        projected.requires_grad_().grad = sg.zeros(projected.shape, device=on)
        step = training_step(layer)
        sg.capture(lambda positions: step(projected, positions), positions)(positions)
        return projected.grad.numpy()

    unfused = run(held(device, "fusion"))
    assert unfused.any()
    assert nmse(run(held(device)), unfused) < 1e-12
