"""Everything that `emit` writes as SPIR-V is valid for Vulkan 1.1."""

import shutil
import subprocess

import pytest

from shadegrad.cli import main
from shadegrad.runtime.registry import OPS

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("op", list(OPS))
def test_emitted_spirv_is_valid(tmp_path, op):
    validator = shutil.which("spirv-val")
    assert validator, "spirv-val is not on PATH; run `tools/test --all`, which provides it"
    complaints = {}
    for schedule in OPS[op].schedules:
        assert (
            main(["emit", op, "--lang", "spirv", "--schedule", schedule, "-o", str(tmp_path / schedule)]) == 0
        )
        modules = sorted((tmp_path / schedule).glob("*.spv"))
        assert modules
        for module in modules:
            command = [validator, "--target-env", "vulkan1.1", module]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            if done.returncode:
                complaints[f"{schedule}/{module.name}"] = done.stderr
    assert complaints == {}
