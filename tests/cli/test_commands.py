import argparse
import csv
import importlib.metadata
import io
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from shadegrad.cli import _COMMANDS, main
from shadegrad.runtime.registry import OPS

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "l2_normalize.py")
FAULTY = str(ROOT / "tests" / "testing" / "faulty.py")


@pytest.fixture
def command(capsys, monkeypatch):
    before = dict(OPS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("SHADEGRAD_DEVICE", raising=False)
    yield lambda line, *more: (main([*shlex.split(line), *more]), *capsys.readouterr())
    OPS.clear()
    OPS.update(before)


def test_devices(command):
    status, out, _ = command("devices")
    assert status == 0
    assert all(word in out for word in ("vulkan:0", "webgpu:0", "shared memory", "features"))


def test_the_version_and_no_command(command, capsys):
    status, out, err = command("")
    assert (status, out) == (2, "")
    assert "Stream a model's answer" in err
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"shadegrad {importlib.metadata.version('shadegrad')}\n"


@pytest.mark.parametrize("name", _COMMANDS)
def test_help_explains_every_argument(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: shadegrad {name}")
    _COMMANDS[name].configure(parser := argparse.ArgumentParser())
    assert [action.dest for action in parser._actions if not action.help] == []


def test_a_line_per_case_and_the_verdict_last(command):
    status, out, _ = command("test-ops -o geglu_BACK,Add -p '=f16'")
    assert (status, out.splitlines()[-1]) == (0, "2/2 backends passed")
    assert len(re.findall(r"^  (?:GEGLU_BACKWARD|ADD)\(.*f16\[.*\): NMSE \S+ OK$", out, re.MULTILINE)) == 4


def test_json_and_csv_are_whole_documents(command):
    _, out, err = command("test-ops -o add -b vulkan --output json")
    rows = json.loads(out)
    assert err.endswith("1/1 backends passed\n")
    table = list(csv.DictReader(io.StringIO(command("test-ops -o add -b vulkan --output csv")[1])))
    assert [(row["params"], row["status"]) for row in table] == [(row["params"], "ok") for row in rows]


def test_grad_of_a_backward_op_checks_it_through_its_forward(command):
    status, out, _ = command("test-ops grad -o GEGLU_BACK -b vulkan")
    assert (status, out.count("  GEGLU(")) == (0, 3)


def test_support_is_a_table(command):
    status, out, _ = command("test-ops support -o FLASH_ATTN_EXT --limits webgpu-compat")
    assert status == 0
    assert re.search(r"attention .* portable .* (\d+)/\1 .* \1/\1", out)


def test_a_backend_that_supports_nothing_does_not_pass(python):
    line = "test-ops -o softmax -b webgpu --schedule subgroup"
    script = f"from shadegrad.cli import _COMMANDS, main; exit(main({line.split()}))"
    result = python(script, SHADEGRAD_DISABLE="subgroups")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "0/1 backends passed")
    assert "not supported [softmax: the subgroup schedule needs" in result.stdout


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("test-ops -o NOPE", "no op named 'NOPE'"),
        ("test-ops -o ''", "no op named ''"),
        ("test-ops -p nothing-like-this", "matches the filters"),
        ("test-ops -p '('", "not a regular expression"),
        ("test-ops -b cuda", "no backend 'cuda'"),
        ("test-ops --limits voodoo", "no profile"),
        ("test-ops --load absent.py", "no file absent.py"),
        ("fuzz --cases 0", "nothing to run"),
        ("fuzz --replay rows", "cannot read"),
        ("emit nope --lang wgsl", "no op named"),
    ],
)
def test_a_command_that_did_nothing_fails(command, line, problem):
    status, _, err = command(line)
    assert status == 1
    assert problem in err


@pytest.mark.parametrize(
    ("text", "problem"),
    [("x = 1", "registers no op"), ("\n1 / 0", "op.py:2: ZeroDivision"), ("def", "SyntaxError")],
)
def test_a_bad_file_to_load_is_named(command, tmp_path, text, problem):
    (tmp_path / "op.py").write_text(text)
    assert problem in command("test-ops --load", str(tmp_path / "op.py"))[2]


def test_a_failure_prints_a_picture_and_a_command_that_reproduces_it(command):
    status, out, _ = command("fuzz -o fault_double_write -b webgpu --cases 5 --load", FAULTY)
    assert status == 1
    assert "2 doubled" in out
    (line,) = re.findall(r"^  shadegrad (fuzz .*)$", out, re.MULTILINE)
    status, again, _ = command(line)
    assert status == 1
    assert again.splitlines()[0] in out


@pytest.mark.heavy
def test_the_example_kernel(command, capsys):
    assert command("test-ops --load", EXAMPLE)[1].count("L2_NORMALIZE") == 4
    assert command("test-ops perf -p 1000 --load", EXAMPLE)[0] == 0
    status, out, _ = command("fuzz --cases 8 --load", EXAMPLE)
    assert (status, out.count(" 0 failed")) == (0, 3)
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out == "[[0.6 0.8]]\n"


def test_fuzz_leaves_out_a_schedule_that_the_profile_lacks(command):
    status, out, err = command("fuzz --seed 3311 --cases 1 --limits adreno-830 -o out_prod -b vulkan")
    assert status == 0, out
    assert err.count("adreno-830 has no matrices") == 1


def test_perf_prints_a_table_of_the_users_own_cases(command):
    status, out, _ = command("test-ops perf -b vulkan -o add --case a=[64,32],b=[32] --case a=[9,4],b=[9,4]")
    titles, *rows = (line.split() for line in out.splitlines()[1:4])
    assert (status, titles) == (0, ["op", "time", "(us)", "GFLOP/s", "GB/s", "NMSE", "clock", "case"])
    assert [(row[0], row[-1]) for row in rows] == [
        ("ADD", "a=f32[64,32],b=f32[32]"),
        ("ADD", "a=f32[9,4],b=f32[9,4]"),
    ]
    assert all(float(row[1]) > 0 and float(row[4]) < 1e-9 for row in rows)


def test_a_case_that_the_op_refuses_fails(command):
    status, out, _ = command("test-ops -b vulkan -o add --case a=[3],b=[4]")
    assert (status, "FAIL [add: " in out) == (1, True)
    assert "name it with -o" in command("test-ops --case a=[3],b=[3]")[2]
