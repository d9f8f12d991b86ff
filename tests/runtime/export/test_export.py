"""An export's manifest and its folder. tests/portability/test_exports.py runs exports in a browser."""

import json
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import profile
from shadegrad.custom import Shader
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.export.folder import write_folder
from shadegrad.runtime.export.replanning import Replanning, browser_limits
from shadegrad.runtime.graph import Value
from shadegrad.runtime.passes.offload import offload

MIB = 1 << 20
WEBGPU_DEFAULTS = {
    "maxBufferSize": 256 * MIB,
    "maxStorageBufferBindingSize": 128 * MIB,
    "maxStorageBuffersPerShaderStage": 8,
    "maxComputeWorkgroupStorageSize": 16384,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupsPerDimension": 65535,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupSizeY": 256,
    "maxComputeWorkgroupSizeZ": 64,
}


def manifest_of(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads((folder / "manifest.json").read_text(), parse_constant=refuse)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def first_values(folder):
    """The bytes that each buffer starts with."""
    manifest = manifest_of(folder)
    buffers = [bytearray(each["size"]) for each in manifest["buffers"]]
    for data in manifest["data"]:
        with (folder / data["file"]).open("rb") as file:
            for each in data["ranges"]:
                buffers[each["buffer"]][each["offset"] : each["offset"] + each["size"]] = file.read(
                    each["size"]
                )
            assert (file.tell(), file.read()) == (data["size"], b"")
    return buffers


def assert_fits_any_browser(folder):
    manifest = manifest_of(folder)
    assert manifest["features"] == []
    assert all(manifest["limits"][name] <= most for name, most in WEBGPU_DEFAULTS.items())
    for launch in manifest["launches"]:
        declared = manifest["shaders"][launch["shader"]]["bindings"]
        pairs = list(zip(launch["bindings"], declared, strict=True))
        read, written = (
            {at["buffer"] for at, each in pairs if each["access"] == how} for how in ("read", "read_write")
        )
        assert read.isdisjoint(written)
        for at, _ in pairs:
            assert at["offset"] % 256 == at["size"] % 4 == 0
            assert 0 < at["size"] <= manifest["buffers"][at["buffer"]]["size"] - at["offset"]
    for shader in manifest["shaders"]:
        assert not re.search(
            r"^enable |subgroup[A-Z]|dot4I8Packed", (folder / shader["file"]).read_text(), re.M
        )
    return manifest


@pytest.fixture
def plan():
    weight = sg.tensor(np.arange(6.0))
    return sg.capture(lambda x: x + weight, np.zeros(6))


def test_the_manifest_agrees_with_the_shaders_and_the_tensors(tmp_path):
    device = sg.device()
    table, total = sg.tensor(np.arange(12.0).reshape(3, 4), device=device), sg.zeros((2, 4), device=device)

    def function(ids, nothing):
        total.copy_(total + sg.embedding(ids, table))
        return {"total": total.mT, "low": sg.where(total > 0, total, -np.inf), "count": 2}

    plan = sg.capture(function, sg.zeros((2,), "i32", device), None)
    plan(np.array([2, 0]), None)
    plan.export(tmp_path)
    manifest, values = assert_fits_any_browser(tmp_path), first_values(tmp_path)

    assert (manifest["format"], manifest["version"], manifest["language"]) == ("shadegrad-plan", 1, "wgsl")
    (ids, nothing), (result, low, count) = manifest["inputs"], manifest["outputs"]
    assert (ids["dtype"], ids["shape"], nothing["value"], count["value"]) == ("i32", [2], None, 2)
    assert (result["name"], result["shape"], result["strides"]) == ("result.total", [4, 2], [1, 4])
    state = result["ranges"][0]["buffer"]
    assert manifest["buffers"][state]["role"] == "state"
    assert manifest["buffers"][low["ranges"][0]["buffer"]]["role"] == "io"
    assert np.frombuffer(values[state], np.float32)[:8].tolist() == [8, 9, 10, 11, 0, 1, 2, 3]
    assert "{}" in manifest["error_flags"][0]["message"]
    for launch in manifest["launches"]:
        shader, block = manifest["shaders"][launch["shader"]], bytes.fromhex(launch["param_bytes"])
        text, members = (tmp_path / shader["file"]).read_text(), shader["param_blocks"][0]["members"]
        declared = re.findall(r"@binding\((\d+)\) var<storage, (\w+)>", text)
        assert declared == [(str(each["binding"]), each["access"]) for each in shader["bindings"]]
        fields = re.findall(r"(\w+): (\w+),", re.search(r"struct Params \{(.*?)\}", text, re.S)[1])
        assert fields == [(each["name"], each["type"]) for each in members]
        assert len(block) == shader["param_blocks"][0]["size"]
        for each in members:
            (value,) = struct.unpack_from(
                {"u32": "<I", "i32": "<i", "f32": "<f"}[each["type"]], block, each["offset"]
            )
            assert value == float(launch["params"][each["name"]])


def block_with_a_large_head(device):
    head, *projections = (sg.zeros((n, 1024), "f16", device) for n in (150_000, 1024, 1024, 1024))
    adapter = sg.zeros((1024, 1024), device=device).requires_grad_()

    def step(x, target):
        adapter.grad = None
        h = sg.linear(sg.rms_norm(x), adapter)
        q, k, v = (sg.linear(h, each).reshape(1, -1, 8, 128).transpose(1, 2) for each in projections)
        mixed = sg.attention(q, k, v, causal=True).transpose(1, 2).reshape(-1, 1024)
        sg.cross_entropy(sg.linear(mixed, head), target).backward()
        return adapter.grad

    return step, sg.zeros((512, 1024), device=device), sg.zeros((512,), "i32", device)


@pytest.mark.parametrize("card", ["nvidia", "adreno-830"])
def test_a_step_for_a_large_card_is_planned_anew(tmp_path, card):
    """The head and the logits each pass a buffer, and the card's own plan rounds for its matrix units."""
    with dry_run(), sg.precision("fast"):
        traced = trace(*block_with_a_large_head(planning_device(profile(card))))

    def write(name):
        inputs = [Value(each.storage, each.view) for each in traced.inputs]
        result = Value(traced.result.storage, traced.result.view)
        planned = Replanning(browser_limits(name), traced.unfused, traced.graph.constants, inputs, [result])
        write_folder(tmp_path, planned.lowered.executable, [], [])
        return manifest_of(tmp_path)

    write("webgpu-default")
    assert_fits_any_browser(tmp_path)
    larger = write(card)
    assert larger["limits"]["maxBufferSize"] > 256 * MIB
    assert larger["features"] == []


def test_any_device_gives_the_same_export(tmp_path):
    def export_from(device, folder):
        weight = sg.quantize(np.linspace(-1, 1, 64 * 64).reshape(64, 64), "q4_0", device=device)
        with sg.precision("fast"):
            inner = sg.capture(lambda x: sg.linear(sg.rms_norm(x), weight), sg.zeros((1, 64), device=device))
            sg.capture(lambda x: inner(x) + x, sg.zeros((1, 64), device=device)).export(folder)
        return files_of(folder)

    here = export_from(sg.device("vulkan"), tmp_path / "here")
    assert here == export_from(sg.device("webgpu", limits="vulkan-minimum"), tmp_path / "there")
    assert_fits_any_browser(tmp_path / "here")


def test_what_is_offloaded_to_the_host_stays_on_a_browsers_device(tmp_path):
    def function(x):
        y = early = x + x
        for _ in range(70):
            y = y + x
        return y + early

    x = sg.ones((6,), device="vulkan@nvidia")
    sg.capture(function, x).export(tmp_path / "plain")
    traced = trace(function, x)
    offload(traced.graph, across=traced.graph.calls[35])
    assert sum(each.label.op == "transfer" for each in traced.executable.commands) == 2
    CapturedPlan(traced).export(tmp_path / "offloaded")
    assert files_of(tmp_path / "offloaded") == files_of(tmp_path / "plain")


def test_exporting_changes_neither_the_plan_nor_its_state(tmp_path):
    def run(exports):
        sg.seed(5)
        total, results = sg.zeros((6,)), []
        plan = sg.capture(lambda x: total.copy_(total + sg.dropout(x, 0.5)) + x, np.ones(6))
        for _ in range(3):
            result = plan(np.arange(6.0))
            for limits in exports:
                plan.export(tmp_path, limits=limits)
            results.append((result.tolist(), total.tolist(), repr(plan)))
        return results

    assert run(["webgpu-default", "apple-m"]) == run([])


def test_state_from_a_failed_run_is_not_exported_in_silence(tmp_path):
    table, total = sg.ones((3, 4)), sg.zeros((1, 4))
    plan = sg.capture(lambda ids: total.copy_(sg.embedding(ids, table)), np.array([0]))
    plan(np.array([7]))
    with pytest.raises(sg.OutOfRangeError, match="holds 7"):
        plan.export(tmp_path)
    assert not files_of(tmp_path)


def test_a_tensor_in_many_buffers_is_joined(tmp_path, held):
    device, values = (
        held(sg.device(), buffer_bytes=4096, binding_bytes=4096),
        np.arange(9000, dtype=np.float32),
    )
    table = sg.tensor(values.reshape(90, 100), device=device)
    sg.capture(lambda: table).export(tmp_path)
    (at,) = manifest_of(tmp_path)["outputs"][0]["ranges"]
    assert first_values(tmp_path)[at["buffer"]][: at["size"]] == values.tobytes()


def test_weights_are_streamed_into_files_of_a_bounded_size(tmp_path):
    weight = sg.ones((18 * MIB,))
    plan = sg.capture(lambda: weight)
    tracemalloc.start()
    plan.export(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MIB
    assert [each["size"] for each in manifest_of(tmp_path)["data"]] == [64 * MIB, 8 * MIB]


def test_a_second_export_replaces_the_first_and_nothing_else(plan, tmp_path):
    theirs = {"index.html": b"page", "mine.wgsl": b"code", "data.0123456789abcdef.bin": b"data"}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    other = sg.ones((3,))
    sg.capture(lambda: other.clone()).export(tmp_path)
    plan.export(tmp_path)
    plan.export(alone := tmp_path.with_name(f"{tmp_path.name}-alone"))
    assert files_of(tmp_path) == theirs | files_of(alone)


def test_a_manifest_cannot_have_other_files_deleted(plan, tmp_path):
    plan.export(folder := tmp_path / "plan")
    manifest, names = manifest_of(folder), ["../data.0123456789abcdef.bin", "notes.txt"]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"data": [{"file": name} for name in names]}))
    for name in names:
        (folder / name).write_text("mine")
    plan.export(folder)
    assert [(folder / name).read_text() for name in names] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("manifest.json", b'{"name": "an app"}'), ("manifest.json", b"\xff["), ("shadegrad.js", b"alert()")],
)
def test_a_users_file_of_the_same_name_is_kept(plan, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sg.ArgumentError, match=f"{name} is not from an export"):
        plan.export(tmp_path)
    assert files_of(tmp_path) == {name: content}


def test_a_failed_export_leaves_the_earlier_one(plan, tmp_path, monkeypatch):
    other = sg.ones((3,))
    sg.capture(lambda: other.clone()).export(tmp_path)
    before, rename = files_of(tmp_path), Path.replace

    def replace(draft, path):
        if path.name == "manifest.json":
            raise OSError(28, "No space left on device")
        return rename(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(sg.Error, match="No space left"):
        plan.export(tmp_path)
    assert files_of(tmp_path) == before


def test_paths(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plan.export("~/site/my plan")
    assert (tmp_path / "site" / "my plan" / "shadegrad.js").is_file()
    with pytest.raises(sg.ArgumentError, match="cannot write to"):
        plan.export("~/site/my plan/shadegrad.js")
    for wrong in (None, ""):
        with pytest.raises(sg.ArgumentTypeError, match="give a path"):
            plan.export(wrong)
    with pytest.raises(sg.ArgumentError, match="no profile"):
        plan.export(tmp_path, limits="firefox")


def test_a_gradient_that_python_carries_between_runs_is_refused(tmp_path):
    weight = sg.ones((6,)).requires_grad_()

    def step(x, clear=False):
        if clear:
            weight.grad = None
        (x + weight).backward(x)
        return weight.grad

    with pytest.raises(sg.CaptureError, match="start the function with zero_grad"):
        sg.capture(step, np.zeros(6)).export(tmp_path / "plan")
    assert not (tmp_path / "plan").exists()
    sg.capture(lambda x: step(x, clear=True), np.zeros(6)).export(tmp_path / "plan")
    assert manifest_of(tmp_path / "plan")["outputs"][0]["shape"] == [6]


def test_a_users_wgsl_keeps_its_grid_its_members_and_its_features(tmp_path):
    source = """struct P { n: u32, shift: vec2<f32> }
    @group(0) @binding(0) var<storage, read_write> y: array<f32>;
    @group(0) @binding(1) var<uniform> p: P;
    @compute @workgroup_size(4, 2) fn main() { y[p.n] = subgroupAdd(p.shift.y); }"""
    shader, y = Shader(source=source, language="wgsl"), sg.zeros((4,), device="webgpu")
    sg.capture(lambda: shader(y, groups=(1, 2, 3), n=3, shift=(0.5, np.inf))).export(tmp_path)
    manifest = manifest_of(tmp_path)
    (launch,), (described,) = manifest["launches"], manifest["shaders"]
    assert (launch["groups"], described["workgroup_size"]) == ([1, 2, 3], [4, 2, 1])
    assert launch["params"] == {"n": 3, "shift[0]": 0.5, "shift[1]": "Infinity"}
    assert [each["offset"] for each in described["param_blocks"][0]["members"]] == [0, 8, 12]
    assert manifest["features"] == ["subgroups"]


@pytest.mark.parametrize(
    ("lanes", "cause"), [(1, "browsers run only WGSL"), (512, "512 invocations.*export")]
)
def test_a_shader_that_browsers_cannot_run_is_refused(tmp_path, lanes, cause):
    source = f"""#version 450
    layout(local_size_x = {lanes}) in;
    layout(binding = 0) buffer Y {{ float y[]; }};
    void main() {{ y[0] = 1.0; }}"""
    shader, y = Shader(source=source, language="glsl"), sg.zeros((4,), device="vulkan")
    with pytest.raises(sg.Error, match=cause):
        sg.capture(lambda: shader(y, groups=1)).export(tmp_path / "plan")
    assert not (tmp_path / "plan").exists()
