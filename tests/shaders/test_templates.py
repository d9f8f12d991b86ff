"""Templates from outside the package, through both backends."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.custom import Kernel, Op, Tiling, read, write

COPY = "fn compute(lane: u32, tile: Tile) {\n    store_y(lane, load_x(lane));\n}\n"


def run(device, path, text, x=(1.0, 2.0), encoding="utf-8", shared=None, **constants):
    class FromFile(Op):
        name = "from_file"
        cases = draw = None

        def plan(self, planner, x):
            y = planner.new(x.shape)
            operands = {"x": read(x, "items"), "y": write(y, "items")}
            planner.add(
                Kernel(
                    path,
                    Tiling(x.size, {}, shared or {}),
                    operands,
                    constants=constants,
                    subgroups="shuffled" in constants,
                )
            )
            return y

    if text is not None:
        path.write_bytes(text.encode(encoding))
    return FromFile().run({"x": sg.tensor(x, device=device)}).numpy().tolist()


@pytest.mark.parametrize(
    "fault",
    [
        "let wrong: f32 = missing;",
        "let wrong: vec4<f32> = vec2<u32>(1u);",
        "var wrong: f32;",
        "let wrong: f32 = {{ undefined_name }};",
        "{% fro i in range(2) %}",
        "let wrong: f32 = {{ 1 // 0 }};",
    ],
)
def test_an_error_names_the_template_and_its_line(device, tmp_path, fault):
    text = f"""{{# Loops and comments must
    not shift the count. #}}
fn compute(lane: u32, tile: Tile) {{
{{% for i in range(5) %}}
    let fine{{{{ i }}}}: f32 = 1.0;
{{% endfor %}}
    {fault}
    store_y(lane, load_x(lane));
}}
"""
    with pytest.raises(sg.ShaderError, match=r"^broken\.wgsl\.j2:7: "):
        run(device, tmp_path / "broken.wgsl.j2", text)


@pytest.mark.parametrize(
    "text",
    [
        COPY.replace("\n", "\r\n"),
        "\ufeff" + COPY,
        COPY.replace("    ", "\t").rstrip(),
        "// Größe – naïve {\n" + COPY,  # noqa: RUF001
        "/* a { comment\nfn compute( */\n" + COPY,
        COPY.replace("\n", " "),
        "fn same(v: f32) -> f32 { return v; } " + COPY.replace("load_x(lane)", "same(load_x(lane))"),
        "fn compute(\n    lane: u32,\n    tile: Tile,\n)\n{\n    store_y (lane, load_x\n(lane));\n}",
    ],
)
def test_templates_as_people_save_them(device, tmp_path, text):
    assert run(device, tmp_path / "saved.wgsl.j2", text) == [1, 2]


def test_unreadable_templates_are_named(device, tmp_path):
    with pytest.raises(sg.ShaderError, match=r"absent\.j2"):
        run(device, tmp_path / "absent.j2", None)
    with pytest.raises(sg.ShaderError, match="UTF-8"):
        run(device, tmp_path / "wide.j2", COPY, encoding="utf-16")
    with pytest.raises(sg.ShaderError, match=r"empty\.j2.*fn compute"):
        run(device, tmp_path / "empty.j2", "")


@pytest.mark.parametrize("spelling", ["{{ HIDDEN }}", "HIDDEN"])
def test_an_infinite_constant_compiles(device, tmp_path, spelling):
    text = f"""fn compute(lane: u32, tile: Tile) {{
    let weights: vec2<f32> = exp(vec2<f32>(load_x(0u), load_x(1u) + {spelling}));
    store_y(lane, weights[lane] / (weights.x + weights.y));
}}"""
    assert run(device, tmp_path / "hide.wgsl.j2", text, (0.0, 0.0), HIDDEN=-np.inf) == [1, 0]


def test_text_constants_cannot_become_code(device, tmp_path):
    with pytest.raises(sg.ShaderError, match="plain name"):
        run(device, tmp_path / "copy.wgsl.j2", COPY, label="1.0); store_y(0u, 9.0")


@pytest.mark.parametrize(
    "last", ["store_y(lane, lane); }", "{% if true %} store_y(lane, lane); }{% endif %}"]
)
def test_an_error_on_a_last_line_that_does_not_end_has_its_number(device, tmp_path, last):
    with pytest.raises(sg.ShaderError, match=r"last\.j2:3: "):
        run(device, tmp_path / "last.j2", f"fn compute(lane: u32, tile: Tile) {{\n\n{last}")


def test_an_output_cannot_be_loaded_back(device, tmp_path):
    with pytest.raises(sg.ShaderError, match="cannot call load_y: y is declared with write; update"):
        run(device, tmp_path / "back.wgsl.j2", COPY.replace("load_x", "load_y"))


TEAM_SUM = """{% from "include/team.wgsl.j2" import team_sum %}
{{ team_sum("total", "f32", team, shuffled | default(1)) }}
fn compute(lane: u32, tile: Tile) {
    store_y(lane, total(lane, load_x(lane)));
}"""


@pytest.mark.parametrize(
    ("lanes", "team", "shuffled"),
    [(48, 48, 1), (96, 96, 4), (384, 384, 1), (21, 7, 1), (96, 12, 4), (100, 48, 1), (8, 2, 4)],
)
def test_a_team_of_any_size_sums_all_its_lanes(tmp_path, lanes, team, shuffled):
    x, shared = np.arange(1.0, lanes + 1), {"exchange": ("f32", lanes // shuffled)}
    constants = {"team": team} | ({"shuffled": shuffled} if shuffled > 1 else {})
    got = run(sg.device("vulkan"), tmp_path / "team.wgsl.j2", TEAM_SUM, x, shared=shared, **constants)
    assert got == [x[lane // team * team :][:team].sum() for lane in range(lanes)]


def test_shuffles_that_would_cross_teams_are_refused(tmp_path):
    with pytest.raises(sg.ShaderError, match="power of two that divides the team of 48"):
        run(sg.device("vulkan"), tmp_path / "team.wgsl.j2", TEAM_SUM, team=48, shuffled=32)


def test_a_type_error_is_refused_on_every_backend(device, tmp_path):
    with pytest.raises(sg.ShaderError, match=r"^mixed\.wgsl\.j2:2: .* f32 and u32; write f32\(lane\)"):
        run(device, tmp_path / "mixed.wgsl.j2", COPY.replace("load_x(lane)", "load_x(lane) * lane"))


def test_what_the_languages_spell_differently_gives_the_same_values(device, tmp_path):
    text = """struct uvec2 { length: f32, sampler2D: u32 };
const int: u32 = 2u;
const fract: f32 = sign(-2.0) + step(1.0, 2.0) + round(2.5) + dot(vec2<f32>(1.0), vec2<f32>(2.0, 3.0));
const chosen: f32 = select(1.0, inverseSqrt(0.25), any(vec2<bool>(false, true))) + exp2(log2(4.0));
fn pow(a: f32, b: f32) -> f32 { return a - b; };
fn tanh(a: f32) -> u32 { return u32(a); }
fn compute(lane: u32, tile: Tile) {
    let out: f32 = load_x(lane);
    let out_: f32 = 3.0f;
    let mix: f32 = select(1, .5, lane == 0);
    let atomic_mask: u32 = 6u;
    let grid: array<array<f32, 3>, int> = array<array<f32, 3>, 2>(
        array<f32, 3>(1, 2, 3), array<f32, 3>(4, 5, 6),);
    var sum: f32 = 0.0;  // a backslash \\
    sum = pow(out, out_);
    let pair: uvec2 = uvec2(mix, (atomic_mask) & ((lane + tanh(5.0)) % 4));
    let all_at_once: array<f32, 8> = array<f32, 8>(
        sum, pair.length, f32(pair.sampler2D), grid[lane % 2][2],
        7 / 2, f32(4000000000 + lane >= 5), fract, chosen);
    store_y(lane, all_at_once[lane]);
}"""
    assert run(device, tmp_path / "spelled.wgsl.j2", text, [1.0] * 8) == [-2, 1, 2, 6, 3, 1, 7, 6]
