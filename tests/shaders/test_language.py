"""Each rule of the template language, with its message. No compiler is needed to refuse a body."""

import re

import pytest
from chromium import run_page

import shadegrad as sg
from shadegrad.shaders import assemble as assembly
from shadegrad.shaders.assemble import assemble

START = """fn wait() { workgroupBarrier(); } fn wait_for(n: u32) { if (n > 0u) { wait(); } }
fn twice(n: u32) -> u32 { return n * 2u; } fn keep() { wait_for(twice(0u)); }"""
LOCALS = (
    "let f: f32 = load_x(lane); let i: i32 = p.shift; var v: vec4<f32> = vec4<f32>(f); var u: u32 = lane;"
)
# In each pair, the first goes on line 4, and the second is part of the message.
INVALID = [
    ("v.x = f * lane;", "'*' cannot mix f32 and u32; write f32(lane)"),
    ("v.x = lane * f;", "write f32(lane)"),
    ("v.x = (lane + 1u) * 0.5;", "write f32(lane + 1u)"),
    ("u = lane + i;", "cannot mix u32 and i32"),
    ("v.x += lane;", "write f32(lane)"),
    ("u *= 0.5;", "cannot mix u32 and a float literal"),
    ("v = v * vec2<f32>(f);", "cannot mix vec4<f32> and vec2<f32>"),
    ("v = v + four_from(lane);", "write vec4<f32>(four_from(lane))"),
    ("if (i < p.cols) { }", "write i32(p.cols)"),
    ("let a: f32 = lane;", "the value of a must be f32, not u32; write f32(lane)"),
    ("let a: u32 = 1.0;", "must be u32, not a float literal"),
    ("let a: u32 = -1;", "-1 does not fit in u32"),
    ("let a: i32 = 2147483648;", "does not fit in i32"),
    ("let a: vec4<f32> = f;", "write vec4<f32>(f)"),
    ("let a: u32 = select(0, 1, f > 0.0);", "must be u32, not i32"),
    ("let a: u32 = 1 << lane;", "must be u32, not i32"),
    ("const a: u32 = lane;", "not constant"),
    ("f = 1.0;", "cannot assign to f: it is a let; declare it with var"),
    ("lane += 1u;", "it is a parameter"),
    ("p.scale = 1.0;", "read-only"),
    ("WORKGROUP = 1u;", "it is a const"),
    ("v.x++;", "++ takes u32 or i32"),
    ("u = u++;", "statement of its own"),
    ("store_y(lane);", "store_y takes 2 arguments"),
    ("store_y(i, f);", "write u32(i)"),
    ("store_y(lane, lane);", "the argument value of store_y must be f32, not u32; write f32(lane)"),
    ("u = wait();", "wait() returns no value"),
    ("abs(f);", "not used"),
    ("return f;", "compute returns no value"),
    ("break;", "outside any loop"),
    ("for (;;) { }", "never ends"),
    ("if (lane) { }", "a condition must be bool, not u32; compare it, as in (lane) != 0"),
    ("while (f) { }", "must be bool"),
    ("if (!lane) { }", "must be bool"),
    ("if (f > 0.0 && lane) { }", "must be bool"),
    ("u = lane << i;", "write u32(i)"),
    ("u = lane << 32u;", "31 at most"),
    ("u = (four_from(u) >> 1u).x;", "write vec4<u32>(1u)"),
    ("u = (four_from(u) & 1u).x;", "write vec4<u32>(1u)"),
    ("v.x = f >> 1u;", "takes integers"),
    ("u = -lane;", "write i32(lane)"),
    ("v.x = exchange[f];", "write u32(f)"),
    ("v.x = exchange[WORKGROUP];", "the index 8 is outside exchange, whose indices are 0 to 7"),
    ("v[2 - 3] = f;", "the index -1 is outside v"),
    ("v.x = f[0];", "takes no index"),
    ("v = f.xxxx;", "f is f32, which has no .xxxx"),
    ("v.x = v.xy.z;", "vec2<f32> has no .z"),
    ("v = v.xyba;", "has no .xyba"),
    ("u = p.colz;", "did you mean cols?"),
    ("v = vec4<f32>(lane);", "write f32(lane)"),
    ("v = vec4<f32>(f, f, f);", "one scalar or 4 components"),
    ("v.x = f32(v);", "f32 takes one scalar"),
    ("v.x = array<f32, 2>(f)[0];", "takes 2 arguments"),
    ("v.x = sqrt(lane);", "sqrt takes f32, not u32; write f32(lane)"),
    ("v = max(v, 0.0);", "write vec4<f32>(0.0)"),
    ("v.x = min(f, lane);", "write f32(lane)"),
    ("v.x = clamp(f, 1.0, 0.0);", "low bound"),
    ("v.x = select(f > 0.0, f, 1.0);", "select cannot mix"),
    ("v.x = subgroupBroadcast(f, lane);", "subgroupShuffle takes any"),
    ("u = extractBits(u, 16u, 17u);", "add up to 32"),
    ("u = bitcast<u32>(v);", "cannot bitcast"),
    ("u = lanes;", "did you mean lane?"),
    ("{ let a: u32 = 1u; } u = a;", "a is unknown"),
    ("v.x = float(lane);", "write f32(...)"),
    ("let f: f32 = 1.0;", "f is already declared, by body.j2:3"),
    ("let lane: u32 = 1u;", "already declared"),
    ("let max: f32 = f; v.x = max(f, f);", "hides it"),
    ("let filter: f32 = f;", "reserved word"),
    ("let __a: f32 = f;", "cannot be a name"),
    ("if (u & 1u == 0u) { }", "add brackets, as in (u & 1u) == ..."),
    ("u = u + 1u << 2u;", "add brackets"),
    ("u = u & 1u | 2u;", "add brackets"),
    ("if (u > 0u && u < 2u || u == 5u) { }", "add brackets"),
    ("if (0u < u < 2u) { }", "add brackets"),
    ("if (lane < u >> 1u) { }", "bracket one of the two"),
    ("if (all(vec2<bool>(lane < u, u > 1u))) { }", "bracket one of the two"),
    ("u = lane / (WORKGROUP - 8u);", "division by WORKGROUP - 8u, a constant zero"),
    ("u %= 0u;", "constant zero"),
    ("v.x = 1.0 / 0.0;", "not a finite f32"),
    ("v.x = LOWEST * 2.0;", "not a finite f32"),
    ("v.x = log(0.0);", "not a finite f32"),
    ("v.x = bitcast<f32>(0xff800000u);", "minus_infinity()"),
    ("u = 0xffu << 25u;", "does not fit in u32"),
    ("u = 4294967296u;", "does not fit in u32"),
    ("u = f > 0.0 ? 1u : 0u;", "write select("),
    ("u = 1u", "expected ';'"),
    ("if (f > 0.0) u = 1u;", "write if (condition) { ... }"),
    ("u = 010;", "write numbers"),
    (
        "if (lane > 3u) { return; } workgroupBarrier();",
        "reach workgroupBarrier() together, but here that depends on lane",
    ),
    ("if (f > 0.0) { wait(); }", "workgroupBarrier() in wait"),
    ("if (exchange[lane] > 0.0) { wait(); }", "depends on lane"),
    ("if (subgroupMax(f) > 0.0) { wait(); }", "the result of subgroupMax"),
    ("for (var k: u32 = lane; k < 12u; k += WORKGROUP) { wait(); }", "depends on lane"),
    ("for (var c: u32 = lane; c < p.cols; c += 8u) { wait(); }", "depends on lane"),
    ("for (var c: u32 = 0u; c < 4u; c++) { wait(); if (c == lane) { break; } }", "depends on lane"),
    ("for (var c: u32 = 0u; c < 4u; c++) { if (c == lane) { return; } } wait();", "depends on lane"),
    ("var n: u32 = 0u; if (lane == 0u) { n = 1u; } if (n == 0u) { wait(); }", "depends on lane"),
    ("var n: u32 = 0u; while (n < 4u) { wait(); n += twice(lane); }", "depends on lane"),
]
# WGSL has these, but GLSL would refuse them or compute something else.
LEFT_OUT = [
    ("var z: f32;", "give z an initial value"),
    ("let z = 1.0;", "give z a type"),
    ("let z: i32 = -7 % 3;", "signed"),
    ("let z: i32 = i % 3;", "signed"),
    ("v.x %= 2.0;", "floats"),
    ("v.x = tanh(f);", "use tanh4"),
    ("v.x = pow(f, 3.0);", "negative bases"),
    ("v.x = fract(f);", "cannot call fract"),
    ("if f > 0 { }", "if (condition)"),
    ("loop { break; }", "not in the subset"),
    ("v.x = 1f;", "write numbers"),
    ("v.x = x_data[0];", "load_ and store_"),
    ("let z: vec4<bool> = vec4<bool>(v == v.yxzw);", "use less4 or equal4"),
    ("let z: vec4<bool> = !is_nan4(v);", "write select("),
    ("if ((f > 0.0) & (lane > 0u)) { }", "use &&"),
    ("v = select(v, -v, f > 0.0);", "write vec4<bool>(f > 0.0)"),
    ("v = vec4<f32>();", "write out the zeros"),
    ("v.x = f * 3000000000;", "write 3000000000u or 3000000000.0"),
    ("u = 4000000000 / 2;", "negative i32 in GLSL"),
    ("u = 65536 * 65536 / 2;", "does not fit in 32 bits"),
    ("u = u32(-1.0);", "does not fit in u32"),
    ("v.x = subgroupShuffle(f, 1);", "write u32(1)"),
    ("u = abs(lane);", "abs takes f32 or i32"),
    ("u = dot(four_from(u), four_from(u));", "dot takes f32"),
    ("u = bitcast<u32>(lane);", "leave the bitcast out"),
    ("const z: u32 = bitcast<u32>(1.0);", "use let"),
    ("for (var c: u32 = 0u; c < 2u; c++) { let c: u32 = 1u; }", "already declared"),
    ("let größe: f32 = f;", "ASCII"),
    ("let gl_id: f32 = f;", "gl_"),
    ("/* a /* b */ c */", "end this comment in different places"),
    ("_ = twice(u);", "not in the subset"),
    ("v.xy = v.zw;", "assign one component"),
]
TOP_LEVEL = [
    ("fn g(a: f32) -> f32 { if (a > 0.0) { return a; } }", "g may reach its end without returning f32"),
    ("fn g(a: f32) -> f32 { while (true) { return a; } }", "may reach its end"),
    ("fn g(a: f32) -> f32 { for (;;) { return a; } }", "may reach its end"),
    ("const N: u32 = select(1u, 2u, WORKGROUP > 4u);", "use let, inside a function"),
    ("fn g(a: f32) -> f32 { return; }", "g must return f32"),
    ("fn g(a: f32) -> u32 { return a; }", "write u32(a)"),
    ("fn g(a: f32) -> f32 { return g(a); }", "neither defined above"),
    ("fn g(a: f32, a: f32) { }", "already declared"),
    ("fn g(a: f32) { } fn g(a: u32) { }", "already declared"),
    ("fn g(a: vec4f) { }", "not a type of the subset"),
    ("const exchange: u32 = 1u;", "already declared, by the Kernel"),
    ("const main: u32 = 1u;", "built in"),
    ("let a: u32 = 1u;", "write const or var<private>"),
    ("var<workgroup> s: f32 = 0.0;", "Tiling"),
    ("var<private> s: f32 = p.scale;", "not constant"),
    ("struct S { a: f32, a: u32 }", "already declared"),
    ("const A: array<f32, 0> = array<f32, 0>(1.0);", "above 0"),
]
VALID = [
    "if (p.cols > 4u) { wait(); } if (load_x(0u) > 0.0) { return; } wait_for(twice(p.cols));",
    "if (lane > 3u) { v.x = 1.0; } wait(); if (lane > 3u) { return; }",
    "for (var c: u32 = lane; c < 9u; c++) { if (f > 0.0) { break; } } wait();",
    "u = 2u; for (var c: u32 = 0u; c < u; c++) { wait(); }",
    "if (WORKGROUP > 8u && lane / (WORKGROUP - 8u) == 0u) { }",
    "u = lane % 4 + 7 % 3 + (0u - 1u) + 4294967295 + (1 << 31);",
    "if (lane < bitcast<u32>(f) && lane < (u >> 1u) && u >= 1u) { }",
    "v.x = " + " + ".join(["f"] * 100) + ";",
]


def body(statement):
    return f"{START}\nfn compute(lane: u32, tile: Tile) {{ keep(); {LOCALS}\n{statement}\n}}\n"


def refusal(shader, **options):
    """The message, which must be the same for both languages."""
    messages = set()
    for language in ("wgsl", "glsl"):
        with pytest.raises(sg.ShaderError) as caught:
            assemble(shader, language, **options)
        messages.add(str(caught.value))
    (message,) = messages
    return message


@pytest.mark.parametrize(("statement", "problem"), INVALID + LEFT_OUT)
def test_a_mistake_is_refused_with_its_line_and_its_cure(shader_of, statement, problem):
    assert re.match(f"body.j2:4: .*{re.escape(problem)}", refusal(shader_of(body(statement))))


@pytest.mark.parametrize(("declaration", "problem"), TOP_LEVEL)
def test_so_is_one_in_a_declaration(shader_of, declaration, problem):
    text = f"// first\n{declaration}\nfn compute(lane: u32, tile: Tile) {{ g(1.0); }}"
    assert re.match(f"body.j2:2: .*{re.escape(problem)}", refusal(shader_of(text)))


@pytest.mark.parametrize("statement", VALID)
def test_what_only_looks_wrong_passes(shader_of, statement):
    assert statement in assemble(shader_of(body(statement)), "wgsl", browser=True).text


def test_a_barrier_that_depends_on_an_argument_is_shown_where_it_stands(shader_of):
    assert refusal(shader_of(body("wait_for(lane);"))).startswith("body.j2:1: every lane must reach")


@pytest.mark.parametrize(
    "statement",
    [
        *(
            f"if ({value} > 0.0) {{ wait(); }}"
            for value in ("load_x(0u)", "load_y(0u)", "exchange[0]", "total(lane, f)", "kept")
        ),
        "for (var k: u32 = lane; k < 2u * WORKGROUP; k += WORKGROUP) { wait(); }",
        "if (subgroupMax(f) > 0.0) { v.x = subgroupAdd(f); }",
        "if (lane < 4u) { v.x = subgroupAdd(f); }",
        "if (lane < 4u && subgroupAdd(f) > 0.0) { }",
        "v.x = subgroupShuffleXor(f, subgroup_lane);",
    ],
)
def test_what_only_a_browser_refuses_runs_but_is_not_emitted(shader_of, statement):
    team = '{% from "include/team.wgsl.j2" import team_sum %}{{ team_sum("total", "f32", 8) }}'
    shader = shader_of(team + "var<private> kept: f32 = 1.0;" + body(statement), batch=(3,))
    assert assemble(shader, "wgsl").text
    with pytest.raises(sg.ShaderError, match=r"body\.j2:4: every lane must reach"):
        assemble(shader, "wgsl", browser=True)


def test_mistakes_in_what_surrounds_the_body(shader_of):
    assert "'filter' is a reserved word" in refusal(shader_of(body(""), params={"filter": 1, "shift": 1}))
    assert "subgroups=True" in refusal(shader_of(body("v.x = subgroupAdd(f);"), subgroups=False))
    assert "body.j2:1: write fn compute(lane: u32, tile: Tile)" in refusal(
        shader_of("fn compute(lane: i32) { }\n")
    )


def test_long_bodies_pass_and_deep_ones_are_refused(shader_of):
    assert assemble(shader_of(body(f"v.x = {' + '.join(['f'] * 3000)};")), "glsl").text
    assert "nested too deeply" in refusal(shader_of(body(f"v.x = {'(' * 2000}f{')' * 2000};")))


@pytest.mark.heavy
def test_chromium_agrees_on_which_of_these_are_wgsl(shader_of, monkeypatch, tmp_path):
    monkeypatch.setattr(assembly, "check", lambda *_, **__: None)
    invalid = {statement for statement, _ in INVALID}
    # Only newer releases can assign to a swizzle, and wgpu cannot.
    statements = {*invalid, *VALID, *(statement for statement, _ in LEFT_OUT)} - {"v.xy = v.zw;"}
    shaders = {each: assemble(shader_of(body(each)), "wgsl", browser=True).text for each in statements}
    complaints = run_page(
        tmp_path, "browser.html", {"features": ["subgroups"], "shaders": shaders, "linked": []}
    )
    assert {each: found for each, found in complaints.items() if bool(found) != (each in invalid)} == {}
