import pytest

from shadegrad.shaders.source import join
from shadegrad.shaders.translate import to_glsl


def glsl(text):
    source = join([(line, f"body.j2:{n}") for n, line in enumerate(text.splitlines(), 1)])
    return to_glsl(source).text.strip()


@pytest.mark.parametrize(
    ("wgsl", "expected"),
    [
        ("fn f(a: u32, b: vec4<f32>) -> i32 { return 1; }", "int f(uint a, vec4 b) { return 1; }"),
        ("fn f() {}", "void f() {}"),
        ("const N: u32 = 4u;", "const uint N = 4u;"),
        ("var<private> n: vec2<bool> = vec2<bool>(true);", "bvec2 n = bvec2(true);"),
        ("let a: array<f32, 2> = array<f32, 2>(1.0, 2e3);", "float[2] a = float[2](1.0, 2e3);"),
        ("struct S { a: u32, b: f32, }", "struct S { uint a; float b; };"),
        ("let out: vec4<u32> = bitcast<vec4<u32>>(x) >> y;", "uvec4 out_ = as_uint(x) >> y;"),
        ("x = select(a, round(b), c); // let it be", "x = mix(a, roundEven(b), c); // let it be"),
        ("atomicOr(&words[0], 1u);", "atomicOr(words[0], 1u);"),
        ("x = y % p.cols + y % 4u + y % u32(z);", "x = y % p.cols + y % 4u + y % uint(z);"),
    ],
)
def test_translation(wgsl, expected):
    assert glsl(wgsl) == expected


def test_lines_stay_where_they_are():
    assert glsl("fn f(\n    a: u32,\n) -> f32 {\n    return 1.0;\n}").splitlines()[3] == "    return 1.0;"
