"""The Kompute backend, in the environment that has `kp` and NumPy 1."""

import pytest

from shadegrad.runtime.registry import OPS

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("half", [0, 1])
def test_every_case_passes(kompute_python, half):
    names = list(OPS)[half::2]
    results = kompute_python.check_ops("-b", "kompute", "-o", ",".join(names))
    assert {result["op"] for result in results if result["status"] == "ok"} == set(names)
    assert {result["schedule"] for result in results if result["status"] != "ok"} <= {
        "subgroup",
        "matrix",
        "packed",
    }


def test_a_short_fuzz_passes(kompute_python):
    # Few cases: each audited launch has a buffer of its own, which costs kp a pipeline.
    done = kompute_python.shadegrad(
        "fuzz", "-b", "kompute", "--cases", 8, "-o", "copy,geglu,softmax,out_prod"
    )
    assert "kompute:0, audit and values" in done.stdout


def test_it_comes_last(kompute_python):
    code = "import shadegrad as sg; print(*(each.backend for each in [sg.device(), *sg.devices()]))"
    assert kompute_python.run("-c", code).stdout.split() == ["vulkan", "vulkan", "webgpu", "kompute"]


def test_without_a_driver_the_error_says_what_to_install(kompute_python, tmp_path):
    driverless = kompute_python.with_variables(VK_DRIVER_FILES=str(tmp_path / "missing.json"))
    done = driverless.run("-c", "import shadegrad as sg; sg.device('kompute')", status=1)
    assert "NoDeviceError" in done.stderr
    assert "mesa-vulkan-drivers" in done.stderr


def test_without_kp_the_error_says_what_to_install(kompute_python):
    code = "import sys; sys.modules['kp'] = None; import shadegrad as sg; sg.device('kompute')"
    done = kompute_python.run("-c", code, status=1)
    assert "NoDeviceError" in done.stderr
    assert "pip install kp" in done.stderr


def test_exit_with_live_tensors_is_clean(kompute_python):
    code = """
import atexit, shadegrad as sg
x = sg.tensor([1.0, 2.0], device="kompute")
values = (x + x).numpy()
cycle = [x * 3.0]
cycle.append(cycle)
atexit.register(lambda: print(values.tolist()))
"""
    done = kompute_python.run("-c", code)
    assert (done.stdout, done.stderr) == ("[2.0, 4.0]\n", "")


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("staged", {"kind": "discrete", "values": [1, 0, 7, 10]}),
        ("many_buffers", {"values": list(range(21)), "kept": 4, "after_freeing": 0}),
        ("large_tensor", [-11.5, -9.5, -7.5, -5.5, -3.5, -1.5]),
        ("out_of_memory", 3),
    ],
)
def test_buffers(kompute_python, scenario, expected):
    assert kompute_python.script("kompute_scenarios.py", scenario) == expected
