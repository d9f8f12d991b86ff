"""The check against real compilers, on the built-in kernels and on seeded mutants of one valid body."""

import random
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import wgpu
from chromium import run_page

import shadegrad as sg
from shadegrad.core.profiles import profile
from shadegrad.custom import Kernel, Op, Tiling, read, write
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.shaders import assemble as assembly
from shadegrad.shaders.assemble import assemble
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.testing.arguments import plan_case

BODY = Path(__file__).with_name("mutated.wgsl.j2").read_text()
PIECES = re.findall(r"\s+|\d[\w.]*|\w+|[-+*/%&|^=!<>]+(?=[ ;])|->|.", BODY)
# A piece is replaced by another of its kind.
KINDS = [
    "0 1 2 4 8 32 -1 0u 1u 4u 8u 31u 32u 128u 0.0 0.5 1.0 2.0 1e3 1e8 1e30 1e39 3 5 7 3u 8u 24u 4000000000 "
    "2147483647 0xffu true false lane x n v word rounds COUNT HALF BITS calls table square span count value "
    "first pair p tile filter",
    "+ - * / % & | ^ << >> < > <= >= == != && ||",
    "= += -= *= /= %= ^= <<= >>= |=",
    "f32 u32 i32 bool",
    "vec2 vec3 vec4",
    "let var const",
    "return break continue",
    "x y w xy wzyx r low high cols scale shift",
    "abs sqrt exp log sign floor any all max min dot step clamp mix fma select transpose load_x load_y "
    "f32 u32 subgroupAdd subgroupShuffle subgroupShuffleXor subgroupBroadcast extractBits",
]
# What WGSL allows, and the subset does not.
LEFT_OUT = re.compile(
    "GLSL|subset|32 bits;|condition of select|on vectors|does not take (vec.<)?bool|leave the bitcast out|"
    "in a constant|(abs|dot) takes|takes vectors|give \\w+ (a type|an initial value)|"
    "\\(condition\\)|write numbers|assign one component"
)


def mutants(count, seed):
    generator, found = random.Random(seed), set()
    while len(found) < count:
        pieces, at = list(PIECES), generator.randrange(len(PIECES))
        kinds = [kind.split() for kind in KINDS if pieces[at] in kind.split()]
        if pieces[at].isspace():
            continue
        if kinds and generator.random() < 0.95:
            pieces[at] = generator.choice(generator.choice(kinds))
        elif generator.random() < 0.3:
            pieces[at] = ""
        found.add("".join(pieces))
    return [BODY, *sorted(found - {BODY})]


def change(text):
    return next(
        (new.strip() for old, new in zip(BODY.split("\n"), text.split("\n"), strict=True) if old != new), ""
    )


@pytest.fixture
def judged(shader_of, monkeypatch):
    """For each mutant: its changed line, our complaint or None, its unchecked WGSL, and its shader."""

    def judge(count, seed, browser):
        for text in mutants(count, seed):
            shader = shader_of(text)
            try:
                yield change(text), None, assemble(shader, "wgsl", browser=browser).text, shader
            except sg.ShaderError as error:
                if "never closed" not in str(error) and "must define" not in str(error):
                    with monkeypatch.context() as patch:
                        patch.setattr(assembly, "check", lambda *_, **__: None)
                        code = assemble(shader, "wgsl", browser=browser).text
                    yield change(text), str(error), code, shader

    return judge


def test_wgpu_compiles_every_mutant_that_passes(judged):
    device = wgpu.gpu.request_adapter_sync().request_device_sync(required_features=["subgroup"])
    passed = [(line, code) for line, complaint, code, _ in judged(150, 0, browser=False) if not complaint]
    assert len(passed) > 15
    refused = []
    for line, code in passed:
        try:
            device.create_shader_module(code=code)
        except wgpu.GPUError as error:
            refused.append(f"{line}\n{error}")
    assert not refused, "\n".join(refused)


@pytest.mark.heavy
def test_glslang_compiles_every_mutant_that_passes(judged):
    for _, complaint, _, shader in judged(150, 1, browser=False):
        assert complaint or compile_glsl(assemble(shader, "glsl").text)


@pytest.mark.heavy
def test_chromium_refuses_the_same_mutants(judged, tmp_path):
    ours = list(judged(600, 2, browser=True))
    assert 50 < sum(bool(complaint) for _, complaint, _, _ in ours) < len(ours) - 50
    shaders = {at: code for at, (_, _, code, _) in enumerate(ours)}
    theirs = run_page(tmp_path, "browser.html", {"features": ["subgroups"], "shaders": shaders, "linked": []})
    differences = [
        f"{line}\n  we: {complaint}\n  Chromium: {theirs[str(at)][:1]}"
        for at, (line, complaint, _, _) in enumerate(ours)
        if bool(complaint) != bool(theirs[str(at)]) and not LEFT_OUT.search(complaint or "")
    ]
    assert not differences, "\n".join(differences)


def built_in_variants():
    for op in [op for op in BUILT_IN.values() if type(op).__module__.startswith("shadegrad.")]:
        for schedule in op.schedules:
            limits = profile("nvidia" if schedule == "matrix" else "webgpu-default")
            limits = replace(limits, subgroup_size=4) if schedule == "subgroup" else limits
            for case in op.cases():
                yield from (stage.shader for stage in plan_case(op, case, limits, schedule).stages)


def test_built_in_kernels_pass():
    """Their first calls skip the check. This takes a variant of each; tests/portability emits them all."""
    shaders = {shader.template: shader for shader in built_in_variants()}
    assert len(shaders) > 50
    for shader in shaders.values():
        assert assemble(shader, "glsl" if shader.matrices else "wgsl", browser=True).text


def expression(generator, kind, depth):
    """Mostly of this type. Literals without a suffix meet values that are known only at run time."""
    leaves = {
        "u32": "lane 3u 0xfffffff0u 7 2147483648 4000000000",
        "i32": "i 7 (-7) 2147483647 1073741824",
        "f32": "f 0.5 7 (-3) 16777216 3000000000",
    }
    if not depth or generator.random() < 0.15:
        return generator.choice(leaves[kind].split())
    a, b = (expression(generator, kind, depth - 1) for _ in range(2))
    other = generator.choice(list(leaves))
    c, d = (expression(generator, other, depth - 1) for _ in range(2))
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} / 2)", f"min({a}, {b})", f"max({a}, {b})"]
    forms += [f"select({a}, {b}, ({c}) < ({d}))", f"{kind}({c})" if other != "f32" else a]
    if kind != "f32":
        forms += [f"({a} * {b})", f"({a} >> 3)", f"({a} << 1u)", f"({a} & {b})", f"(~{a})", f"({a} % 5)"]
    return generator.choice(forms)


def test_expressions_that_pass_have_one_value_on_both_backends(shader_of):
    start = "fn compute(lane: u32, tile: Tile) { let f: f32 = load_x(lane); let i: i32 = i32(f);\n"
    generator, passed = random.Random(0), []
    for _ in range(100):
        kind = generator.choice(["u32", "i32", "f32"])
        line = f"let value: {kind} = {expression(generator, kind, 3)};"
        with suppress(sg.ShaderError):
            assemble(shader_of(f"{start}{line} }}"), "wgsl")
            passed.append((line, "value" if kind == "i32" else "bitcast<i32>(value)"))
    assert len(passed) > 30
    stores = "".join(
        f"{{ {line} store_y({at}u, lane, {bits}); }}\n" for at, (line, bits) in enumerate(passed)
    )

    class Evaluate(Op):
        name = "evaluate"

        def plan(self, planner, x):
            y = planner.new((len(passed), x.size), "i32")
            operands = {"x": read(x, "cols"), "y": write(y, "rows cols")}
            planner.add(Kernel(f"{start}{stores}}}", Tiling(x.size, {}), operands))
            return y

    vulkan, webgpu = (
        Evaluate().run({"x": sg.tensor([-9.0, -1.0, 2.0, 5.0], device=name)}).numpy()
        for name in ("vulkan", "webgpu")
    )
    assert [line for (line, _), a, b in zip(passed, vulkan, webgpu, strict=True) if (a != b).any()] == []
