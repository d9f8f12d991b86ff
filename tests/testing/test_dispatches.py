"""Whole shaders: planted mistakes are named and shrunk, and right shaders of many kinds pass."""

import math
import subprocess

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.custom import Case, Input, Op, Shader, integers
from shadegrad.runtime.registry import OPS
from shadegrad.shaders.reading.words import validate
from shadegrad.testing import runner
from shadegrad.testing.fuzz.choices import Chooser
from shadegrad.testing.fuzz.trials import Trial, campaign

GLSL = """#version 450
layout(local_size_x = LANES) in;
layout(binding = 0) readonly buffer X { TYPE x[]; };
layout(binding = 1) buffer Y { TYPE y[]; };
layout(push_constant) uniform Params { uint n; };
#define id gl_GlobalInvocationID
#define grid gl_NumWorkGroups
#define LENGTH uint(y.length())
#define ATOMIC_MAX(place, value) atomicMax(place, value)
#define ATOMIC_ADD(place, value) atomicAdd(place, value)
void main() { uint i = id.x; BODY }
"""
WGSL = """struct Params { n: u32 }
struct Y { items: array<ITEM> }
@group(0) @binding(0) var<storage, read> x: array<TYPE>;
@group(0) @binding(1) var<storage, read_write> y: Y;
@group(0) @binding(2) var<uniform> params: Params;
@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32> GRID) { let n = params.n; var i = id.x; BODY }
"""
GUARDED = "if (i < n) { y[i] = x[i] + x[i]; }"
FOLDED = "i += id.y * WIDTH * 8u; " + GUARDED
STRIDED = "for (; i < n; i += grid.x * 8u) { y[i] = x[i] + x[i]; }"
IN_PLACE = "if (i < n) { y[i] += x[i]; }"


def shader(language, body, integer, lanes):
    if language == "glsl":
        text = GLSL.replace("TYPE", "int" if integer else "float")
    else:
        text = WGSL.replace("ITEM", "atomic<i32>" if "ATOMIC" in body else "TYPE")
        text = text.replace("TYPE", "i32" if integer else "f32")
        text = text.replace("GRID", ", @builtin(num_workgroups) grid: vec3<u32>" * ("grid" in body))
        body = body.replace("y[", "y.items[").replace("LENGTH", "arrayLength(&y.items)")
        body = body.replace("ATOMIC_MAX(", "atomicMax(&").replace("ATOMIC_ADD(", "atomicAdd(&")
    return Shader(source=text.replace("BODY", body).replace("LANES", str(lanes)), language=language)


def enough(n):
    return (n + 7) // 8


class Doubling(Op):
    """Into a new tensor."""

    name, integer = "subject", False

    def __init__(self, language, body, groups=enough, lanes=8):
        self.shader, self.groups = shader(language, body, self.integer, lanes), groups

    def dispatch(self, planner, x, y):
        planner.add(self.shader.dispatch(x, y, groups=self.groups(x.size), n=x.size))
        return y

    def plan(self, planner, x):
        return self.dispatch(planner, x, planner.new(x.shape))

    def reference(self, x):
        return 2 * x

    def case(self, n):
        return Case(x=Input((n,)))

    def draw(self, draw):
        return self.case(draw.length("n", 100))


class OfZeros(Doubling):
    def case(self, n):
        return Case(x=Input((n,), fill=integers(0, 0)))


class Adding(Doubling):
    """In place."""

    def plan(self, planner, x, y):
        return self.dispatch(planner, x, y)

    def reference(self, x, y):
        return x + y

    def case(self, n):
        return Case(x=Input((n,)), y=Input((n,), layout="strided"))


class Raising(Adding):
    def reference(self, x, y):
        return np.maximum(x, y)


class Summing(Adding):
    integer = True

    def reference(self, x, y):
        return y + x.sum()

    def case(self, n):
        return Case(x=Input((n,), "i32", integers(1, 999)), y=Input((1,), "i32"))


class Greatest(Summing):
    def reference(self, x, y):
        return np.maximum(y, x.max(initial=-999))


class Counted(Summing):
    """The first element says how many take part, so the host launches for the worst case."""

    def reference(self, x, y):
        return y + x[: x[0] % 7].sum() if x.size else y


class Chained(Doubling):
    """A kernel, and then two dispatches."""

    def plan(self, planner, x):
        return super().plan(planner, super().plan(planner, OPS["add"].plan(planner, x, x)))

    def reference(self, x):
        return 8 * x


def in_both_languages(names):
    """Quick runs take them in turn."""
    return [
        pytest.param(language, name, marks=[pytest.mark.heavy] * ((index + turn) % 2))
        for index, name in enumerate(names)
        for turn, language in enumerate(("glsl", "wgsl"))
    ]


def fuzz(op, language, count=12):
    return campaign(Trial(op, "portable", sg.device({"glsl": "vulkan", "wgsl": "webgpu"}[language])), count)


SUM = "if (i < n) { ATOMIC_ADD(y[0], x[i]); }"
WRONG = {
    "no brackets": (Doubling, GUARDED, lambda n: n + 7 // 8, 2, "1 of 2 workgroups are surplus"),
    "one more": (Doubling, GUARDED, lambda n: n // 8 + 1, 8, "1 of 2 workgroups are surplus"),
    "repeated on y": (Doubling, GUARDED, lambda n: (enough(n), 2), 1, "surplus"),
    "idle on z": (Doubling, "i += id.z * n; " + GUARDED, lambda n: (enough(n), 1, 3), 1, "2 of 3 work"),
    "clamped": (Doubling, "i = min(i, n - 1u); " + GUARDED, lambda n: n, 2, "surplus"),
    "a spare row": (Doubling, FOLDED.replace("WIDTH", "grid.x"), lambda n: (2, enough(n)), 17, "surplus"),
    "surplus in place": (Adding, IN_PLACE, lambda n: n, 2, "surplus"),
    "added twice": (Summing, SUM, lambda n: (enough(n), 2), 1, "has surplus workgroups"),
    "denominator": (Doubling, GUARDED, lambda n: (n + 15) // 16, 9, "missed 1 of 9 elements"),
    "floor": (Doubling, GUARDED, lambda n: n // 8, 1, "missed 1 of 1 elements"),
    "zeros": (OfZeros, GUARDED, lambda n: (n + 15) // 16, 9, "missed 1 of 9 elements"),
    "missed in place": (Adding, IN_PLACE, lambda n: (n + 15) // 16, 9, "missed 1 of 9 elements"),
    "missed terms": (Summing, SUM, lambda n: (n + 15) // 16, 9, "missed some of the work"),
    "missed early": (Chained, GUARDED, lambda n: (n + 15) // 16, 9, "missed 1 of 9 elements"),
    "not zeroed": (Doubling, "if (i < n) { y[i] += 2.0 * x[i]; }", enough, 1, "read before it is stored"),
    "no guard": (Doubling, "y[i] = x[i] + x[i];", enough, 1, "out of range: index 1 in an array of 1"),
    "length": (Doubling, GUARDED.replace("< n", "<= LENGTH"), enough, 1, "out of range: index 1 in"),
    "far": (Doubling, GUARDED + " if (i == 20u) { y[90000000u] = 1.0; }", enough, 17, "index 90000000 "),
    "before": (Doubling, GUARDED + " if (i == 0u) { y[i - 1u] = 1.0; }", enough, 1, "which is -1"),
    "value": (Doubling, "if (i < n) { y[i] = 2.01 * x[i]; }", enough, 1, "result 0 has NMSE 2.5e-05"),
}


@pytest.mark.parametrize(("language", "mistake"), in_both_languages(WRONG))
def test_a_mistake_is_named_at_its_smallest_size(language, mistake):
    kind, body, groups, smallest, problem = WRONG[mistake]
    op = kind(language, body, groups)
    (failure,) = [each for each in fuzz(op, language, 40).others if each.status == "failed"]
    assert problem in failure.problem
    assert failure.case == str(op.case(smallest))
    for word, mark in (("missed", "_"), ("surplus", "+")):
        assert (word in failure.problem) == (mark in failure.picture.rpartition("\n")[0])


def square(n):
    width = math.isqrt(max(enough(n), 1) - 1) + 1
    return width, -(-enough(n) // width)


RIGHT = {
    "guarded": (Doubling, GUARDED, enough),
    "by length": (Doubling, GUARDED.replace("< n", "< LENGTH"), enough),
    "at least one": (Doubling, GUARDED, lambda n: max(1, enough(n))),
    "grid stride": (Doubling, STRIDED, lambda n: 6),
    "fixed stride": (Doubling, STRIDED.replace("grid.x", "6u"), lambda n: 6),
    "folded": (Doubling, FOLDED.replace("WIDTH", "4u"), lambda n: (4, -(-enough(n) // 4))),
    "folded by grid": (Doubling, FOLDED.replace("WIDTH", "grid.x"), lambda n: (4, -(-enough(n) // 4))),
    "square": (Doubling, FOLDED.replace("WIDTH", "grid.x"), square),
    "in place": (Adding, IN_PLACE, enough),
    "stores seldom": (Raising, "if (i < n && x[i] > y[i]) { y[i] = x[i]; }", enough),
    "sum": (Summing, SUM, enough),
    "maximum": (Greatest, SUM.replace("ADD", "MAX"), enough),
    "counted": (Counted, SUM.replace("i < n", "i < n && i < UNSIGNED(x[0]) % 7u"), enough),
    "chained": (Chained, GUARDED, enough),
}


@pytest.mark.parametrize(("language", "design"), in_both_languages(RIGHT))
def test_a_right_shader_passes(language, design):
    kind, body, groups = RIGHT[design]
    op = kind(language, body.replace("UNSIGNED", {"glsl": "uint", "wgsl": "u32"}[language]), groups)
    assert fuzz(op, language) == (12, [])


def test_a_local_that_hides_a_buffer_is_not_watched():
    body = "if (i < n) { y[i] = x[i] + x[i]; var x = array<f32, 999>(); x[998] = 1.0; }"
    assert fuzz(Doubling("wgsl", body), "wgsl", 3) == (3, [])


def test_an_op_may_declare_its_spare_workgroups():
    op = Doubling("glsl", GUARDED, lambda n: n)
    op.may_idle = True
    assert fuzz(op, "glsl", 3) == (3, [])


class Long(Doubling):
    def draw(self, draw):
        return self.case(draw.length("n", 100, huge=1 << 24))


def test_a_grid_past_a_limit_names_it_with_the_profile_and_the_smallest_size():
    failure = campaign(Trial(Long("glsl", GUARDED), "portable"), 100).others[-1]
    assert (failure.status, failure.case) == ("failed", f"x=f32[{65535 * 8 + 1}]")
    assert all(each in failure.problem for each in ("65536 workgroups", "65535", "adreno-750"))
    folded = Long("glsl", FOLDED.replace("WIDTH", "grid.x"), square)
    assert "failed" not in {each.status for each in campaign(Trial(folded, "portable"), 200).others}


@pytest.mark.parametrize(
    ("lanes", "limits", "fails"), [(256, None, 0), (256, "webgpu-compat", 1), (512, None, 1)]
)
def test_a_large_workgroup(lanes, limits, fails):
    trial = Trial(Doubling("glsl", GUARDED, lanes=lanes), "portable", None, PROFILES.get(limits))
    problems = [each.problem for each in campaign(trial, 100).others if each.status == "failed"]
    assert [f"{lanes} invocations" in each for each in problems] == [True] * fails


@pytest.mark.parametrize(("language", "profile"), [("glsl", "mali-g7"), ("wgsl", "webgpu-default")])
def test_a_limit_is_that_of_a_profile_on_which_the_language_runs(language, profile):
    failure = campaign(Trial(Doubling(language, GUARDED, lanes=512), "portable"), 100).others[-1]
    assert f"under the profile {profile}" in failure.problem


def test_a_limit_does_not_hide_a_surplus():
    op = Doubling("glsl", GUARDED, lambda n: n)
    op.draw = lambda draw: op.case(draw.length("n", 100_000))
    trial = Trial(op, "portable", sg.device("vulkan"))
    failure = trial.run(Chooser(given={"n": 70_000}))
    assert failure.layer == "limits"
    smallest = trial.shrunk(failure)
    assert smallest.case == "x=f32[2]" and "surplus" in smallest.problem


def test_a_grid_that_is_declared_and_never_read_makes_no_grid_stride_loop():
    op = Doubling("wgsl", GUARDED + " /* It does not read the grid. */", lambda n: n)
    assert "surplus" in Trial(op, "portable", sg.device("webgpu")).run(Chooser(given={"n": 2})).problem


def test_a_workgroup_too_large_for_some_profiles_is_still_run():
    trial = Trial(Doubling("glsl", GUARDED, lambda n: 2, lanes=1024), "portable", sg.device("vulkan"))
    for profile in range(8):
        assert "surplus" in trial.run(Chooser(given={"profile": profile, "n": 5})).problem


@pytest.mark.parametrize("mode", ["test", "perf"])
@pytest.mark.parametrize(
    ("groups", "problem"),
    [
        (enough, ""),
        (lambda n: n, "surplus"),
        (lambda n: 1, "missed 22 of 30"),
        (lambda n: (1, 1 << 20), "Y axis"),
    ],
)
def test_the_runner_judges_too(mode, groups, problem):
    op = Doubling("glsl", GUARDED, groups)
    result = runner.run(mode, runner.Job(op, op.case(30), None), sg.device("vulkan"))
    assert result.status == ("fail" if problem else "ok")
    assert problem in result.reason


HALVES = """#version 450
#extension GL_EXT_shader_explicit_arithmetic_types : require
layout(local_size_x = 4, local_size_y = 2) in;
layout(binding = 3) readonly buffer X { float16_t x[]; };
layout(binding = 5) writeonly buffer Y { f16vec2 pairs[]; } y;
layout(binding = 0) uniform Params { int rows; int cols; };
void put(int at, int part) { y.pairs[at][part] = x[2 * at + part] + x[2 * at + part]; }
void main() {
    ivec2 at = ivec2(gl_GlobalInvocationID);
    if (at.x < cols GUARD) { put(at.y * cols + at.x, 0); put(at.y * cols + at.x, 1); }
}"""


class Tiled(Doubling):
    def __init__(self, shader, spare):
        self.shader, self.spare = shader, spare

    def plan(self, planner, x):
        y, (rows, cols, _) = planner.new(x.shape, x.dtype), x.shape
        groups = (cols + 3) // 4 + self.spare, (rows + 1) // 2
        planner.add(self.shader.dispatch(x, y, groups=groups, rows=rows, cols=cols))
        return y

    def draw(self, draw):
        return Case(x=Input((draw.length("rows", 9), draw.length("cols", 20), 2), "f16"))


@pytest.mark.parametrize("target", ["vulkan1.0", pytest.param("vulkan1.3", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("guard", "spare", "problem"),
    [("&& at.y < rows", 0, ""), ("&& at.y < rows", 1, "2 of 6 workgroups are surplus"), ("", 0, "index 15 ")],
)
def test_spirv_with_two_axes_signed_indices_and_a_uniform_block(tmp_path, target, guard, spare, problem):
    (tmp_path / "a.comp").write_text(HALVES.replace("GUARD", guard))
    subprocess.run(
        ["glslang", "-V", "--target-env", target, "a.comp", "-o", "a.spv"], cwd=tmp_path, check=True
    )
    job = runner.Job(Tiled(Shader(tmp_path / "a.spv"), spare), Case(x=Input((3, 5, 2), "f16")), None)
    device = sg.device("vulkan")
    result = runner.run("test", job, device)
    assert (result.status, problem in result.reason) == ("fail" if problem else "ok", True), result.reason
    for kernel in device.compiled_kernels():
        if kernel.shader.module and kernel.shader.module.name == "a.spv":
            validate(kernel.shader.module.code)
