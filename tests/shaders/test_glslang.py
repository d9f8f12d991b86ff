"""glslang's library stands in for its program, so the two must not differ."""

import shutil
from pathlib import Path

import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.shaders import glslang
from shadegrad.shaders.assemble import assemble
from shadegrad.testing.arguments import plan_case

SHADER = "#version 450\nlayout(local_size_x = 1) in;\nvoid main() {}\n"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.heavy
@pytest.mark.parametrize("schedule", OPS["linear"].schedules)
def test_the_library_gives_the_programs_bytes(schedule):
    path, op = glslang.find()[0], OPS["linear"]
    for stage in plan_case(op, next(iter(op.cases())), PROFILES["nvidia"], schedule).stages:
        text = assemble(stage.shader, "glsl").text
        assert glslang.with_library(path, text) == glslang.with_program(path, text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SHADER.replace("{}", "{ x = 1; }"), "'x' : undeclared identifier"),
        (SHADER.replace("main", "other"), "Missing entry point"),
        (SHADER.replace("void", "void f(); void").replace("{}", "{ f(); }"), "No function definition"),
        (SHADER + "buffer B { float x[]; };", "binding"),
    ],
)
def test_an_error_has_the_programs_message_and_the_next_shader_compiles(text, problem):
    with pytest.raises(sg.ShaderError, match=problem):
        glslang.compile_glsl(text)
    assert glslang.compile_glsl(SHADER)[:4] == b"\x03\x02\x23\x07"


def test_a_library_that_does_not_load_leaves_the_work_to_the_program(tmp_path, monkeypatch, capfd):
    path, version = glslang.find()
    program = tmp_path / "bin/glslang"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{path}" "$@"\n')
    program.chmod(0o755)
    (tmp_path / "lib").mkdir()
    for name in ("libglslang", "libglslang-default-resource-limits"):
        shutil.copy(Path(__file__), tmp_path / f"lib/{name}.so.{version}")
    monkeypatch.setenv("SHADEGRAD_GLSLANG", str(program))
    assert glslang.compile_glsl(SHADER) == glslang.with_program(path, SHADER)
    assert capfd.readouterr().err == ""
