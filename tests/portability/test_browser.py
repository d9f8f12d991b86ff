"""The emitted WGSL in headless Chromium, which refuses much that wgpu accepts."""

import pytest
from chromium import run_page

from shadegrad.cli import main
from shadegrad.runtime.registry import OPS

pytestmark = pytest.mark.heavy


def complaints_of(folder, features=(), **job):
    return run_page(folder, "browser.html", {"features": features, **job})


@pytest.mark.parametrize(
    ("schedule", "features"), [("portable", []), ("subgroup", ["subgroups"]), ("packed", [])]
)
def test_all_emitted_wgsl_compiles(tmp_path, schedule, features):
    shaders = {}
    for op in [name for name in OPS if schedule in OPS[name].schedules]:
        assert main(["emit", op, "--lang", "wgsl", "--schedule", schedule, "-o", str(tmp_path / op)]) == 0
        emitted = {path.name: path.read_text() for path in (tmp_path / op).glob("*.wgsl")}
        assert emitted
        shaders |= emitted
    # Every variant is validated. SwiftShader is slow to make pipelines, so each kernel's first becomes one.
    linked = [name for name in shaders if name.endswith(".0.wgsl")]
    assert linked
    complaints = complaints_of(tmp_path, features, shaders=shaders, linked=linked)
    assert complaints.keys() == shaders.keys()
    refused = [f"{name}:{message}" for name, messages in complaints.items() for message in messages]
    assert not refused, "\n".join(refused)


def test_a_divergent_barrier_is_refused(tmp_path):
    """Shows that the browser's complaints do come back."""
    code = """@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) lane: u32) {
        if (lane == 0u) { workgroupBarrier(); }
    }"""
    complaints = complaints_of(tmp_path, shaders={"bad": code}, linked=[])
    assert "uniform control flow" in complaints["bad"][0]
