"""The built package, installed far from the checkout and used with no glslang."""

import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


def test_the_wheel_works_on_its_own(python, tmp_path):
    # With neither --sdist nor --wheel, `build` makes the wheel from the sdist.
    python.run("-m", "build", "--outdir", tmp_path / "dist", ROOT)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"shadegrad"}
    sources = [
        path for pattern in ("*.j2", "*.js", "*.py", "py.typed") for path in (ROOT / "src").rglob(pattern)
    ]
    assert any(path.suffix == ".j2" for path in sources)
    assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= names

    programs = tmp_path / "venv" / "bin"
    python.run("-m", "venv", "--without-pip", programs.parent)
    python.run("-m", "pip", "--python", programs / "python", "install", "--no-compile", wheel)
    environment = {
        k: v for k, v in python.environment.items() if k not in ("SHADEGRAD_GLSLANG", "PYTHONPATH")
    }
    installed = replace(python, executable=programs / "python", environment=environment)
    installed = installed.with_variables(PATH=str(programs)).on_driver("LAVAPIPE")
    for name in ("ops", "runtime", "shaders"):
        assert f"No module named '{name}'" in installed.run("-c", f"import {name}", status=1).stderr

    report = installed.script("default_device.py")
    assert Path(report["file"]).is_relative_to(programs.parent)
    assert report["backend"] == "webgpu"
    assert report["softmax"] == pytest.approx([1 / 8, 3 / 8, 4 / 8], rel=1e-6)

    command = replace(installed, executable=programs / "shadegrad")
    devices = command.run("devices").stdout
    assert devices.startswith("webgpu:0")
    assert "vulkan  not available: glslang was not found" in devices
    assert "@compute" in command.run("emit", "attention", "--lang", "wgsl").stdout
    assert "#version 450" in command.run("emit", "out_prod", "--lang", "glsl").stdout
    assert "the `models` extra" in command.run("generate", "a.gguf", "-p", "Hi", status=1).stderr
    assert "the `torch` extra" in installed.run("-c", "import shadegrad.torch", status=1).stderr
    assert "install glslang" in command.run("emit", "softmax", "--lang", "spirv", status=1).stderr
