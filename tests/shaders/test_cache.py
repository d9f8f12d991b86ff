from concurrent.futures import ThreadPoolExecutor

import pytest

import shadegrad as sg
from shadegrad.shaders import cache, glslang

SHADER = "#version 450\nlayout(local_size_x = 1) in;\nvoid main() {}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_compile_comes_from_disk(monkeypatch):
    spirv = glslang.compile_glsl(SHADER)
    monkeypatch.delattr(glslang, "with_library")
    monkeypatch.delattr(glslang, "with_program")
    assert glslang.compile_glsl(SHADER) == spirv
    assert spirv[:4] == b"\x03\x02\x23\x07"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-4], lambda b: b[:-1] + b"\x55", lambda b: bytes(len(b))]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    spirv = glslang.compile_glsl(SHADER)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert glslang.compile_glsl(SHADER) == spirv
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file where the folder should be")
    assert glslang.compile_glsl(SHADER)[:4] == b"\x03\x02\x23\x07"


def test_readers_never_see_half_an_entry_while_other_processes_write_it(folder, python):
    script = """
        from shadegrad.shaders import cache
        for _ in range(300):
            cache.store("key", b"x" * 200_000)
            assert cache.load("key") == b"x" * 200_000
    """
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(python, [script] * 3))
    assert [result.stderr for result in results] == [""] * 3
    assert cache.load("key") == b"x" * 200_000
    assert len(list(folder.iterdir())) == 1


def test_a_missing_glslang_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SHADEGRAD_GLSLANG", raising=False)
    with pytest.raises(sg.CompilerError, match=r"not found.*glslang-tools.*webgpu"):
        glslang.find()


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo 'Glslang Version: 8.13.3559'", "is version 8.13.3559: install glslang 11"),
        ("echo hello", "is not glslang"),
        ('[ "$1" = --version ] && echo "Glslang Version: 11:16.0.0" || kill -SEGV $$', "status -11"),
    ],
)
def test_an_old_or_broken_glslang_is_named(monkeypatch, tmp_path, script, problem):
    program = tmp_path / "glslang"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("SHADEGRAD_GLSLANG", str(program))
    with pytest.raises(sg.CompilerError, match=problem):
        glslang.compile_glsl(SHADER)
