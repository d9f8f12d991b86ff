"""The two wrong grids that docs/your-shaders.md opens with, and their corrections."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import shadegrad as sg
from shadegrad.cli import main, selection
from shadegrad.runtime.registry import OPS
from shadegrad.testing.fuzz.trials import Trial, campaign

ROOT = Path(__file__).parents[2]
EXAMPLE = "examples/grid_bugs/ops.py"


@pytest.fixture
def command(capsys, monkeypatch):
    before = dict(OPS)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("SHADEGRAD_DEVICE", raising=False)
    yield lambda line: (main(shlex.split(line)), *capsys.readouterr())
    OPS.clear()
    OPS.update(before)


def test_both_bugs_fail_as_the_guide_shows(command):
    status, out, _ = command(f"fuzz --load {EXAMPLE} -o scale_bug,row_sums_bug --cases 1")
    shown = re.findall(
        r"^FAIL (?:scale|row_sums)_bug.*\n(?:  .*\n)+", (ROOT / "docs/your-shaders.md").read_text(), re.M
    )
    assert (status, len(shown)) == (1, 2)
    for failure, word in zip(shown, ("surplus", "missed"), strict=True):
        assert failure in out
        assert word in failure.splitlines()[1]
        status, again, _ = command(failure.splitlines()[-1].removeprefix("  shadegrad "))
        assert (status, failure in again) == (1, True)


@pytest.mark.parametrize(("name", "backend"), [("scale", "vulkan"), ("row_sums", "webgpu")])
def test_the_corrections_pass_on_many_seeds(command, name, backend):
    (op,) = selection.ops([name], [Path(EXAMPLE)])
    for seed in range(10):
        assert campaign(Trial(op, "portable", sg.device(backend), seed=seed), 4) == (4, [])


def test_each_shader_is_judged_on_the_backend_of_its_language(command, monkeypatch):
    status, out, _ = command(f"test-ops --load {EXAMPLE} -o scale")
    assert (status, "webgpu" in out, out.splitlines()[-1]) == (0, False, "1/1 backends passed")
    status, _, err = command(f"test-ops --load {EXAMPLE} -o scale -b webgpu")
    assert (status, "give -b vulkan" in err) == (1, True)
    monkeypatch.setenv("SHADEGRAD_DEVICE", "vulkan")
    status, out, _ = command(f"test-ops perf --load {EXAMPLE} -o row_sums --case x=[70,300]")
    assert (status, "Backend 1/1: webgpu" in out) == (0, True)
