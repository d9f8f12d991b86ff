"""Kernels that read their neighbours, where they are cut into launches and their storage into buffers."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.profiles import KIB, PROFILES
from shadegrad.core.view import fresh_view
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, update, write
from shadegrad.runtime.registry import BUILT_IN, OPS
from shadegrad.testing.arguments import Arguments, plan_case
from shadegrad.testing.fuzz.audited import audit
from shadegrad.testing.fuzz.plans import check_plan
from shadegrad.testing.guarded import Fault

SCALAR = """
fn compute(lane: u32, tile: Tile) {
    let t: u32 = tile.time + lane;
    if (t < p.time) {
        var sum: f32 = load_x(tile.rows, t);
        if (t >= 3u || !GUARDS) { sum += 2.0 * load_x(tile.rows, t - 3u); }
        if (t + 2u < p.time || !GUARDS) { sum += 4.0 * load_x(tile.rows, t + 2u); }
        store_y(tile.rows, t, sum);
    }
}"""
ALONG = """
fn compute(lane: u32, tile: Tile) {
    let t: u32 = tile.time + 4u * lane;
    if (t < p.time) {
        let sides: vec4<f32> = 2.0 * load4_x(tile.rows, t - 3u) + 4.0 * load4_x(tile.rows, t + 2u);
        store4_y(tile.rows, t, load4_x(tile.rows, t) + sides);
    }
}"""
ACROSS = """
fn compute(lane: u32, tile: Tile) {
    let t: u32 = tile.time + lane;
    if (t < p.time) {
        let sides: vec4<f32> = 2.0 * load4_x(t - 3u, tile.rows) + 4.0 * load4_x(t + 2u, tile.rows);
        store4_y(t, tile.rows, load4_x(t, tile.rows) + sides);
    }
}"""
BODIES = {
    "scalar": (SCALAR, "rows time", {"rows": 1, "time": 16}),
    "along": (ALONG, "rows time", {"rows": 1, "time": 64}),
    "across": (ACROSS, "time rows", {"time": 16, "rows": 4}),
}


class Stencil(Op):
    """y[t] = x[t] + 2 x[t - 3] + 4 x[t + 2]. With `steps`, x is broadcast along time."""

    name = "stencil"

    def plan(self, planner, x, body="scalar", reach=(3, 2), guards=False, steps=0):
        text, axes, tile = BODIES[body]
        y, vector = planner.new((x.shape[0], steps) if steps else x.shape), body != "scalar"
        operands = {
            "x": read(x, axes, vector=vector, reach={"time": reach}),
            "y": write(y, axes, vector=vector),
        }
        planner.add(Kernel(text, Tiling(16, tile), operands, constants={"GUARDS": guards}))
        return y

    def reference(self, x, body="scalar", steps=0, **_):
        x = x.T if body == "across" else np.broadcast_to(x, (len(x), steps or x.shape[1]))
        padded = np.pad(x, ((0, 0), (3, 2)))
        y = x + 2 * padded[:, :-5] + 4 * padded[:, 5:]
        return y.T if body == "across" else y


STENCIL = Stencil()
CUTS = {"grid": {"groups": 7}, "bindings": {"binding_bytes": 2 * KIB}, "buffers": {"buffer_bytes": 2 * KIB}}


def planned(op, case, limits):
    plan = plan_case(op, case, limits, None)
    storages = [fresh_view(x.placement()[0], as_dtype(x.dtype), limits) for x in case.inputs.values()]
    check_plan(plan, storages, limits)
    return plan


def check(op, case, device):
    assert len(planned(op, case, device.limits).stages[-1].launches) > 1
    arguments = Arguments(op, case)
    result = op.run(arguments.tensors(device), **case.options).numpy()
    np.testing.assert_allclose(result, arguments.expected()[0], atol=1e-4)


@pytest.fixture(scope="module")
def example():
    before = dict(OPS), dict(BUILT_IN)
    names = runpy.run_path(Path(__file__).parents[2] / "examples/short_convolution.py")
    for registry, kept in zip((OPS, BUILT_IN), before, strict=True):
        registry.clear()
        registry.update(kept)
    return names


@pytest.mark.parametrize(
    "cut", ["buffers", *(pytest.param(each, marks=pytest.mark.heavy) for each in ("grid", "bindings"))]
)
@pytest.mark.parametrize(
    "case",
    [
        *(Case(x=Input((2, 1301), layout=each)) for each in ("dense", "reversed", "offset", "transposed")),
        Case(x=Input((2, 1301)), guards=True),
        Case(x=Input((2, 1)), steps=1301),
        Case(x=Input((2, 2400), "f16"), body="along"),
        Case(x=Input((2, 4096), "q8_0"), body="along"),
        *(Case(x=Input((301, 8), "f16", layout=each), body="across") for each in ("dense", "padded")),
        Case(x=Input((131, 32), "q4_0"), body="across"),
    ],
    ids=str,
)
def test_a_declared_reach_is_right_at_every_seam(case, cut, held):
    check(STENCIL, case, held(sg.device("vulkan"), **CUTS[cut]))


def test_the_audit_accepts_a_declared_reach(device, held):
    device, case = held(device, **CUTS["buffers"]), Case(x=Input((2, 1301), layout="offset"))
    audit(device, planned(STENCIL, case, device.limits), Arguments(STENCIL, case))
    check(STENCIL, case, device)


def test_an_undeclared_neighbour_is_right_while_the_tensor_fits_a_binding(device, held):
    check(STENCIL, Case(x=Input((2, 1301)), reach=(0, 0), guards=True), held(device, **CUTS["grid"]))


@pytest.mark.parametrize("reach", [(0, 0), (2, 2), (3, 1)])
def test_beyond_that_it_is_an_error(reach, held):
    device = held(sg.device("vulkan"), **CUTS["bindings"])
    with pytest.raises(
        sg.Error, match=r"cut into launches along .*time.*reach=\{'time': \(before, after\)\}"
    ):
        STENCIL(sg.ones((1, 1301), device=device), reach=reach, guards=True).numpy()


class Placed(Op):
    name = "placed"

    def plan(self, planner, x):
        y = planner.new(x.shape)
        operands = {"x": read(x, "rows time", reach={"time": (3, 2)}), "y": write(y, "rows time")}
        text = SCALAR.replace("t, sum)", "t, sum + f32(t + p.time_base))")
        tiling = Tiling(16, {"rows": 1, "time": 16})
        planner.add(Kernel(text, tiling, operands, constants={"GUARDS": True}, positions=("time",)))
        return y

    def reference(self, x):
        return STENCIL.reference(x) + np.arange(x.shape[1])


def test_a_guard_is_right_on_an_axis_in_positions(held):
    check(Placed(), Case(x=Input((2, 301))), held(sg.device("vulkan"), **CUTS["grid"]))


SUMMED = """
fn before(at: u32, lag: u32) -> bool { return at < lag; }
fn compute(lane: u32, tile: Tile) {
    var sum: f32 = 0.0;
    let lag: u32 = 2u;
    if (p.resume != 0u) { sum = load_y(); }
    %s
    store_y(sum);
}"""
EACH = "for (var t: u32 = 0u; t < p.time; t++) { %s }"


class Summed(Op):
    name = "summed"

    def plan(self, planner, x, loop):
        y = planner.new(())
        operands = {"x": read(x, "time", reach={"time": (2, 2)}), "y": update(y, "")}
        along = Reduction("time", lambda time: 4 * time + 9, longest=100)
        planner.add(Kernel(SUMMED % loop, Tiling(1, {}), operands, along, positions=("time",)))
        return y


@pytest.mark.parametrize(
    "loop",
    [
        EACH % "if (t >= lag) { sum += load_x(t - lag); }",
        EACH % "if (before(t, lag)) { continue; } sum += load_x(t - lag);",
        EACH % "let s: i32 = i32(t) - 2; sum += select(0.0, load_x(u32(s)), s >= 0);",
        EACH % "let s: u32 = t - lag; if (s < p.time) { sum += load_x(s); }",
        EACH % "if (t + lag < p.time) { sum += load_x(t + lag); }",
        EACH % "for (var k: u32 = lag; k <= min(t, lag); k++) { sum += load_x(t - k); }",
        EACH % "sum += load_x(min(t + 1u, p.time - 1u));",
        "for (var t: u32 = 2u; t < p.time; t++) { sum += load_x(t - lag); }",
        "for (var t: u32 = lag; t < p.time; t++) { sum += load_x(t - lag); }",
        "for (var t: u32 = 0u; t < p.time - lag; t++) { sum += load_x(t + lag); }",
    ],
)
def test_a_guard_on_a_reduced_axis_is_refused_once_that_is_cut(loop):
    with pytest.raises(sg.ShaderError, match=r"inline:[16]: this tests for an end of 'time'"):
        Summed()(sg.ones(300), loop=loop).item()


@pytest.mark.parametrize(
    ("loop", "length"),
    [
        (EACH % "if (t >= lag) { sum += load_x(t - lag); }", 100),
        (EACH % "if (t + p.time_base >= lag) { sum += load_x(t - lag); }", 300),
        (
            "for (var t: u32 = 0u; t < p.time; t += 8u) { for (var i: u32 = 0u; i < 8u; i++) {"
            "if (t + i < p.time && i < min(8u, p.time - t)) { sum += load_x(t + i - lag); } } }",
            300,
        ),
    ],
)
def test_other_tests_on_a_reduced_axis_are_right(loop, length):
    assert Summed()(np.arange(length, dtype=np.float32), loop=loop).item() == sum(range(length - 2))


def test_the_audit_gives_the_index_and_the_cure(held):
    device, case = held(sg.device("vulkan"), groups=1), Case(x=Input((1, 32)), reach=(2, 2), guards=True)
    with pytest.raises(Fault) as fault:
        audit(device, planned(STENCIL, case, device.limits), Arguments(STENCIL, case))
    assert "load_x(rows=0, time=13); time may be 14 to 33 in this launch, of 32" in str(fault.value)
    assert "reach={'time': (3, 2)}" in str(fault.value)


@pytest.mark.parametrize("limits", [{}, {"groups": 5, "buffer_bytes": 2 * KIB}], ids=["whole", "cut"])
def test_a_causal_convolution_both_ways(limits, example, held):
    device, rng = held(sg.device("vulkan"), **limits), np.random.default_rng(0)
    x, w, grad = (rng.normal(size=shape).astype(np.float32) for shape in ((500, 3), (4, 3), (500, 3)))
    leaves = [sg.tensor(each, device=device).requires_grad_() for each in (x, w)]
    y = example["convolve"](*leaves)
    y.backward(sg.tensor(grad, device=device))
    for c in range(3):
        np.testing.assert_allclose(y.numpy()[:, c], np.convolve(x[:, c], w[:, c])[:500], atol=1e-5)
        dx, dw = (np.correlate(grad[:, c], each[:, c], "full") for each in (w, x))
        np.testing.assert_allclose(leaves[0].grad.numpy()[:, c], dx[3:], atol=1e-5)
        np.testing.assert_allclose(leaves[1].grad.numpy()[:, c], dw[499:503], atol=1e-3)


@pytest.mark.parametrize("profile", ["webgpu-default", "adreno-830", "nvidia"])
@pytest.mark.parametrize("shape", [(4_200_000, 64), (300_000_000, 1)], ids=str)
def test_millions_of_steps_are_planned_on_real_devices(shape, profile, example):
    limits = replace(PROFILES[profile], groups=1 << 20)
    for ahead in (False, True):
        planned(example["convolve"], Case(x=Input(shape), w=Input((4, shape[1])), ahead=ahead), limits)


@pytest.mark.heavy
@pytest.mark.parametrize("reach", [(3, 2), (0, 0)])
def test_millions_of_steps_are_right(reach):
    device = sg.device("vulkan", limits="webgpu-default")
    check(STENCIL, Case(x=Input((1, 4_200_000)), reach=reach, guards=True), device)
