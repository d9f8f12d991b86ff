import gc
import importlib
import importlib.util
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import hypothesis
import pytest

import shadegrad as sg
from shadegrad.core.planner import SCHEDULE_FEATURES
from shadegrad.core.profiles import PROFILES

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
# No result may depend on what `shadegrad tune` has stored on this machine.
os.environ["SHADEGRAD_TUNING"] = "0"
# The test processes share the cores, and PyTorch's threads would spin while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most shaders here run once, and lavapipe compiles them in half the time without LLVM's optimiser.
os.environ.setdefault("GALLIVM_PERF", "nopt")


def needed_features(item):
    """Those that its `needs` marks name, and that of a `schedule` or a `job` among its parameters."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    schedules = [parameters.get("schedule"), getattr(parameters.get("job"), "schedule", None)]
    marked = {feature for mark in item.iter_markers("needs") for feature in mark.args}
    return marked | {feature for name, feature in SCHEDULE_FEATURES.items() if name in schedules}


def pytest_collection_modifyitems(config, items):
    """Where the device lacks features, `tools/test` runs once without them, and once for them elsewhere."""
    without, only = (os.environ.get(f"SHADEGRAD_TEST_{part}", "").split() for part in ("WITHOUT", "ONLY"))
    kept, others = [], []
    for item in items:
        needed = needed_features(item)
        (kept if needed.isdisjoint(without) and (not only or needed & set(only)) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


def pytest_collection_finish():
    """Each full collection would walk the modules and the thousands of tests again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(params=["vulkan", "webgpu"])
def device(request):
    """Without a device this raises, and the test fails."""
    return sg.device(request.param)


@pytest.fixture(params=["portable", "subgroup"])
def schedule(request):
    with sg.schedule(request.param):
        yield request.param


@pytest.fixture
def held():
    """Gives a device under made-up limits."""

    def hold(device, *without, **limits):
        return device._hold_to("test", replace(PROFILES["lavapipe"], **limits).without(*without))

    return hold


@pytest.fixture(scope="session")
def import_tool():
    """Imports a module of tools/. With the checkout on the path, its link `ops` would be importable too."""
    path = Path(__file__).parents[1] / "tools" / "__init__.py"
    spec = importlib.util.spec_from_file_location("checkout_tools", path)
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return lambda name: importlib.import_module(f"{spec.name}.{name}")


@pytest.fixture(scope="session")
def counts(import_tool):
    return import_tool("benchmarks.counts")


@pytest.fixture
def python(monkeypatch):
    """Runs a script in a process of its own, with `sg` and `np` imported."""

    def run(script, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        source = "import numpy as np\nimport shadegrad as sg\n" + textwrap.dedent(script)
        return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=280)

    return run
