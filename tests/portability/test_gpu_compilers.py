"""Real GPU drivers' compilers take every shader, on Mesa's mock devices."""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
COMPILERS = {"radv": "vega,rdna2,rdna3", "nvk": "turing", "anv": "arc,xe2"}
WITH_MATRIX_UNITS = {"rdna3", "xe2"}


@pytest.fixture
def compilers(python, mesa, tmp_path):
    """Runs the tool, and gives what it printed and its results."""

    def run(*arguments, status=0, **variables):
        results = tmp_path / "results.json"
        options = ["--drivers", mesa, "-j", 1, "--json", results]
        tool = python.with_variables(PYTHONPATH=f"{ROOT / 'src'}:{ROOT}", **variables)
        done = tool.run("-Pm", "tools.gpu_compilers", *arguments, *options, status=status)
        return done.stdout, json.loads(results.read_text())

    return run


@pytest.mark.parametrize("compiler", COMPILERS)
def test_every_shader_compiles_with_no_crash_and_no_validation_message(compilers, compiler):
    options = ["--validate", "--deal", "--no-spills", "--modes", "test,support"]
    _, targets = compilers("check", "-t", COMPILERS[compiler], *options)
    used = {key for each in targets.values() for key in each["opening"]["shaders"]}
    assert len(used) > 300
    assert {key for each in targets.values() for key in each["results"]} == used
    for name, each in targets.items():
        on_matrices = {key for key, shader in each["opening"]["shaders"].items() if shader["matrices"]}
        assert on_matrices <= set(each["results"])
        assert on_matrices or name not in WITH_MATRIX_UNITS


def test_a_crash_and_a_validation_message_are_blamed_on_their_cases_and_the_rest_goes_on(compilers):
    faulty = Path(__file__).with_name("scripts") / "faulty_op.py"
    printed, _ = compilers("check", "-t", "rdna2", "--validate", "--load", faulty, status=1)
    assert "3 of 3 shaders, 1 failed, 1 with validation messages, 0 spill" in printed
    assert "l2_normalize in l2_normalize(x=bf16[2,8]): CRASH with SIGSEGV" in printed
    assert "l2_normalize in l2_normalize(x=f16[2,8]): VALIDATION: [VUID-" in printed


def test_the_table_counts_a_matmul_beside_ggmls(compilers):
    ggml = Path(os.environ["SHADEGRAD_TEST_LLAMA_BIN"]).with_name("lib")
    printed, targets = compilers(
        "table", "-t", "rdna3", "-p", "q4_0-512", "--markdown", GGML_LIBDIR=str(ggml)
    )
    ours, theirs = (targets["rdna3"][side]["results"]["linear-q4_0-512"] for side in ("shadegrad", "ggml"))
    for result in (ours, theirs):
        assert result["loop"]["matrix"] and result["loop"]["loads"] and not result["loop"]["whole_kernel"]
    assert f"| `linear-q4_0-512` | {ours['registers']} / {theirs['registers']} |" in printed


def test_the_table_takes_an_op_from_a_file(compilers):
    _, targets = compilers("table", "-t", "turing", "--load", ROOT / "examples/l2_normalize.py")
    result = targets["turing"]["shadegrad"]["results"]["l2_normalize(x=f32[5,1000])"]
    assert (result["kernel"], result["workgroups"]) == ("l2_normalize", 5)
    assert result["registers"] > 0 and result["loop"]["loads"]
