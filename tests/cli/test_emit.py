import json
import re
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from chromium import run_page

from shadegrad.cli import main
from shadegrad.runtime.registry import OPS
from shadegrad.shaders.glslang import compile_glsl
from shadegrad.testing.arguments import Arguments
from shadegrad.testing.case_text import parse_case
from shadegrad.testing.compare import nmse

HEADS_OF_128 = "q=f32[1,4,45,128],k=f16[1,2,70,128],v=f16[1,2,70,128],causal=True"
USERS_OP = """
from shadegrad.custom import Kernel, Op, Tiling, read, register, write

class Scale(Op):
    name = "users_scale"

    def plan(self, planner, x, label=""):
        y = planner.new(x.shape)
        body = "fn compute(lane: u32, tile: Tile) {\\n store_y(tile.n, load_x(tile.n) * FACTOR);\\n}"
        planner.add(Kernel(body, Tiling(1, {"n": 1}), {"x": read(x, "n"), "y": write(y, "n")}))
        return y

    def reference(self, x, label=""):
        return 2 * x

register(Scale())
"""
WHOLE_SHADERS = {
    "wgsl": """@group(0) @binding(0) var<storage> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        struct Sizes { n: u32 }
        @group(0) @binding(2) var<uniform> sizes: Sizes;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
            if (id.x < sizes.n) { y[id.x] = 2.0 * x[id.x]; }
        }""",
    "glsl": """#version 450
        layout(local_size_x = 64) in;
        layout(binding = 0) readonly buffer X { float x[]; };
        layout(binding = 1) writeonly buffer Y { float y[]; };
        layout(push_constant) uniform Sizes { uint n; };
        void main() { uint i = gl_GlobalInvocationID.x; if (i < n) y[i] = 2.0 * x[i]; }""",
}


def op_with_a_whole_shader(folder, language):
    text = USERS_OP.replace("import Kernel,", "import Shader,")
    text = text.replace(
        "\nclass", f"scale = Shader(source={WHOLE_SHADERS[language]!r}, language={language!r})\nclass"
    )
    dispatch = "planner.add(scale.dispatch(x, y, groups=(x.size + 63) // 64, n=x.size))"
    (folder / "op.py").write_text(re.sub(r"planner\.add.*", dispatch, text))
    return ["users_scale", "--load", folder / "op.py", "--case", "x=f32[130]"]


@pytest.fixture
def emit(capsysbinary, monkeypatch):
    """Gives the status, the output as bytes, and the errors."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        status = main(["emit", *map(str, arguments)])
        out, err = capsysbinary.readouterr()
        OPS.pop("users_scale", None)
        return status, out, err.decode()

    return run


def split(code):
    """The opening comment as one line, and the rest."""
    lines = code.decode().split("\n")
    note = [line[3:] for line in takewhile(lambda line: line.startswith("// "), lines)]
    return " ".join(note), "\n".join(lines[len(note) :])


@pytest.mark.parametrize(("language", "start"), [("glsl", "#version 450"), ("wgsl", "struct Params")])
def test_each_variant_names_a_case_that_it_was_made_for(emit, tmp_path, language, start):
    status, out, _ = emit("GEGLU_BACK", "--lang", language, "-o", tmp_path / "new folder")
    assert status == 0
    assert out
    cases = [f" {case} " for op in OPS.values() if "GEGLU_BACK" in op.aliases for case in op.cases()]
    for path in out.decode().splitlines():
        note, code = split(Path(path).read_bytes())
        assert code.startswith(start)
        assert any(case in note for case in cases)


def test_the_main_shader_is_printed(emit):
    assert split(emit("SOFT_MAX", "--schedule", "subgroup")[1])[1].startswith("enable subgroups;")


def test_a_case_decides_the_shader_and_its_note(emit):
    (default, usual), (note, code) = (split(emit("attention", *a)[1]) for a in ([], ["--case", HEADS_OF_128]))
    assert code != usual
    assert "dk=64" in default
    assert all(part in note for part in (HEADS_OF_128, "dk=128", "k is f16", "Fixed constants"))


@pytest.mark.parametrize("language", ["wgsl", "glsl", "spirv"])
def test_a_case_comes_with_its_manifest(emit, tmp_path, language):
    status, out, _ = emit("add", "--case", "a=f32[3,5],b=f16[5]", "--lang", language, "-o", tmp_path)
    assert status == 0
    assert {Path(line) for line in out.decode().splitlines()} == set(tmp_path.iterdir())
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["language"], manifest["about"]["case"]) == (language, "a=f32[3,5],b=f16[5]")
    ports = [(each["dtype"], each["shape"]) for each in manifest["inputs"] + manifest["outputs"]]
    assert ports == [("f32", [3, 5]), ("f16", [5]), ("f32", [3, 5])]
    code = (tmp_path / manifest["shaders"][0]["file"]).read_bytes()
    assert code.startswith(b"\x03\x02\x23\x07" if language == "spirv" else b"// ")
    assert b"a=f32[3,5],b=f16[5]" in code
    assert (tmp_path / "shadegrad.js").exists() == (language == "wgsl")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["attention", "--case", "q=f32[1,4,8,64]"], "--case for attention"),
        (["add", "--case", "a=f32[3],b=f32[4]"], "add: "),
        (["add", "--case", "a=f32[0],b=f32[0]"], "runs no shader"),
    ],
)
def test_a_case_that_gives_no_shader_is_explained(emit, arguments, problem):
    status, out, err = emit(*arguments)
    assert status
    assert not out
    assert problem in err


@pytest.mark.parametrize("language", ["wgsl", "glsl"])
def test_a_type_error_is_never_emitted(emit, tmp_path, language):
    (tmp_path / "op.py").write_text(USERS_OP.replace("FACTOR", "tile.n"))
    for output in ([], ["-o", tmp_path / "out"]):
        options = ["--load", tmp_path / "op.py", "--lang", language, "--case", "x=f32[4]", *output]
        status, out, err = emit("users_scale", *options)
        assert status
        assert not out
        assert re.search(r":2: .*write f32\(tile\.n\)", err)
    assert not (tmp_path / "out").exists()


def test_text_in_a_case_stays_in_the_comment(emit, tmp_path):
    (tmp_path / "op.py").write_text(USERS_OP.replace("FACTOR", "2.0"))
    label = "*/\nvoid oops(\r\u2028 " + "x" * 120 + "\\"
    case = f"x=f32[4],label={label!r}"
    code = emit("users_scale", "--load", tmp_path / "op.py", "--lang", "glsl", "--case", case)[1]
    note, rest = split(code)
    assert "oops" in note
    assert rest.startswith("#version 450")
    assert compile_glsl(code.decode())


@pytest.mark.parametrize(("written", "emitted"), [("wgsl", "wgsl"), ("glsl", "spirv")])
def test_a_whole_shader_is_emitted_as_it_runs(emit, tmp_path, written, emitted):
    arguments = op_with_a_whole_shader(tmp_path, written)
    assert f"give --lang {emitted}" in emit(*arguments, "--lang", "glsl")[2]
    assert b"x=f32[130]" in emit(*arguments, "--lang", emitted)[1]
    assert emit(*arguments, "--lang", emitted, "-o", tmp_path / "out")[0] == 0
    (launch,) = json.loads((tmp_path / "out" / "manifest.json").read_text())["launches"][-1:]
    assert (launch["groups"], launch["params"]) == ([3, 1, 1], {"n": 130})


@pytest.mark.heavy
def test_the_player_runs_emitted_cases_in_chromium(emit, tmp_path):
    cases = {
        "attention": HEADS_OF_128,
        "add": "a=f32[3,5]:transposed,b=f32[5]:strided",
        "softmax": "x=f32[3,5000]:padded",
        "sum": "x=f32[300,700]",
    }
    job, expected = {}, {}
    for name, text in cases.items():
        assert emit(name, "--case", text, "-o", tmp_path / name)[0] == 0
        arguments = Arguments(OPS[name], parse_case(OPS[name], text))
        job[name] = [("Float32Array", array.ravel().tolist()) for array in arguments.arrays.values()]
        expected[name] = arguments.expected()[0]
    assert emit(*op_with_a_whole_shader(tmp_path, "wgsl"), "-o", tmp_path / "own")[0] == 0
    job["own"], expected["own"] = [("Float32Array", list(range(130)))], 2.0 * np.arange(130)
    outputs = run_page(tmp_path, "player.html", job)
    for name, want in expected.items():
        assert nmse(np.reshape(outputs[name][0], want.shape), want) <= 1e-7, name
