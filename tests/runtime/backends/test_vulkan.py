"""What is particular to the Vulkan backend: its loader, memory, error codes and validation."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from shadegrad.core.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError
from shadegrad.runtime.backends.base import MAX_IN_FLIGHT, Dispatch
from shadegrad.runtime.backends.vulkan import adapters, instance, memory, physical
from shadegrad.runtime.backends.vulkan.api import VK

CONTRACT = Path(__file__).with_name("test_contract.py")
_spec = importlib.util.spec_from_file_location("contract", CONTRACT)
contract = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(contract)

MIB = 1 << 20


@pytest.fixture
def rig():
    return contract.Rig("vulkan")


def fail(monkeypatch, rig, function, result):
    monkeypatch.setattr(rig.backend._device.vk, function, lambda *_: result)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def test_the_vulkan_package_is_not_asked_for_a_loader():
    code = (
        "import sys, shadegrad.runtime.backends.vulkan as v; v.adapters(); sys.exit('vulkan' in sys.modules)"
    )
    assert run_python(code).returncode == 0


def test_listing_adapters_is_silent(monkeypatch):
    # Mesa's device-selection layer complains outside a desktop session.
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    done = run_python("import shadegrad.runtime.backends.vulkan as v; v.adapters()")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("android", "libvulkan.so"),
        ("linux", "libvulkan.so.1"),
        ("win32", "vulkan-1.dll"),
        ("darwin", "/opt/homebrew/lib/libvulkan.1.dylib"),
        ("darwin", "/sdk/lib/libMoltenVK.dylib"),
    ],
)
def test_each_platform_has_its_loader(monkeypatch, platform, expected):
    monkeypatch.setenv("VULKAN_SDK", "/sdk")
    monkeypatch.setattr(sys, "platform", platform)
    assert expected in instance.loader_names()


def test_without_a_loader_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(instance, "loader_names", lambda: ["no-such-loader"])
    with pytest.raises(NoDeviceError, match="libvulkan1"):
        instance._loader.__wrapped__()


def test_devices_before_vulkan_1_1_are_left_out(monkeypatch):
    original = physical.PhysicalDevice.__init__

    def outdated(self, *arguments):
        original(self, *arguments)
        self.properties.apiVersion = 1 << 22 | 100

    monkeypatch.setattr(physical.PhysicalDevice, "__init__", outdated)
    with pytest.raises(NoDeviceError, match=r"1\.1"):
        adapters()


@pytest.mark.parametrize("invocations", [128, 1024])
def test_subgroups_have_the_reported_size(invocations):
    adapter = adapters()[0]
    # With few invocations, even a driver that allows few subgroups in a workgroup has the size pinned.
    backend = adapter.open(replace(adapter.limits, invocations=min(invocations, adapter.limits.invocations)))
    source = """#version 450
    #extension GL_KHR_shader_subgroup_arithmetic : require
    layout(local_size_x = 128) in;
    layout(binding = 0) writeonly buffer Out { uint lanes[]; };
    void main() { lanes[gl_LocalInvocationIndex] = subgroupAdd(1u); }"""
    pipeline, out = backend.compile(contract.spirv(source), [True], 16), backend.allocate(512)
    backend.submit([Dispatch(pipeline, ((out, 0, 512),), bytes(16), 1, False)])
    assert backend.wait(60)
    lanes = np.empty(128, np.uint32)
    backend.read(out, 0, lanes.data)
    assert set(lanes) == {adapter.limits.subgroup_size}


def test_a_block_hands_out_disjoint_ranges_and_merges_them_again():
    rng, block, taken = random.Random(0), memory.Block(None, 0, 4096), {}
    for _ in range(2000):
        nbytes, alignment = rng.randint(1, 300), rng.choice([1, 16, 256])
        offset = block.take(nbytes, alignment)
        if offset is None:
            block.give_back(start := rng.choice(list(taken)), taken.pop(start))
            continue
        assert offset % alignment == 0 and offset + nbytes <= 4096
        assert all(offset + nbytes <= start or start + size <= offset for start, size in taken.items())
        taken[offset] = nbytes
    for start, nbytes in taken.items():
        assert not block.empty
        block.give_back(start, nbytes)
    assert block.empty


def test_small_buffers_share_blocks_that_go_back_when_empty(rig):
    allocator = rig.backend._allocator
    before = allocator.allocations
    buffers = [rig.backend.allocate(MIB) for _ in range(200)]
    assert 0 < allocator.allocations - before <= 4
    for buffer in buffers:
        rig.backend.free(buffer)
    assert allocator.allocations == before


def test_a_small_buffer_fits_where_a_whole_block_does_not(rig, monkeypatch):
    vk = rig.backend._device.vk
    original = vk.AllocateMemory

    def nearly_full(device, info, *rest):
        full = info.allocationSize >= memory.BLOCK_BYTES
        return VK.ERROR_OUT_OF_DEVICE_MEMORY if full else original(device, info, *rest)

    monkeypatch.setattr(vk, "AllocateMemory", nearly_full)
    buffers = [rig.filled(value, 2 * MIB) for value in range(10)]
    assert [rig.download(buffer)[0] for buffer in buffers] == list(range(10))


@pytest.mark.parametrize("function", ["CreateBuffer", "AllocateMemory", "BindBufferMemory"])
@pytest.mark.parametrize("result", [VK.ERROR_OUT_OF_DEVICE_MEMORY, VK.ERROR_OUT_OF_HOST_MEMORY])
def test_a_failed_allocation_leaves_nothing_behind(rig, monkeypatch, function, result):
    before = dict(rig.backend._device._owned)
    fail(monkeypatch, rig, function, result)
    with pytest.raises(OutOfMemoryError):
        rig.backend.allocate(100 * MIB)
    assert rig.backend._device._owned == before


@pytest.mark.parametrize("function", ["AllocateDescriptorSets", "BeginCommandBuffer", "QueueSubmit"])
def test_a_submission_that_ran_out_of_memory_can_be_repeated(rig, monkeypatch, function):
    one, out = rig.filled(1), rig.filled(0)
    dispatch = rig.add(one, one, out)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        fail(patch, rig, function, VK.ERROR_OUT_OF_HOST_MEMORY)
        rig.submit(dispatch)
    rig.submit(dispatch)
    assert set(rig.download(out)) == {2}


@pytest.mark.parametrize("function", ["QueueSubmit", "WaitForFences"])
def test_a_lost_device_stays_lost(rig, monkeypatch, function):
    one, out = rig.filled(1), rig.filled(0)
    dispatch = rig.add(one, one, out)
    with monkeypatch.context() as patch, pytest.raises(DeviceLostError, match="restart"):
        fail(patch, rig, function, VK.ERROR_DEVICE_LOST)
        rig.submit(dispatch)
        rig.backend.wait(60)
    for call in contract.every_call(rig.backend, out, dispatch):
        with pytest.raises(DeviceLostError):
            call()


def test_other_results_are_named(rig, monkeypatch):
    fail(monkeypatch, rig, "CreateBuffer", VK.ERROR_UNKNOWN)
    with pytest.raises(DeviceError, match="VK_ERROR_UNKNOWN"):
        rig.backend.allocate(4)


def test_small_writes_neither_submit_nor_wait(rig, monkeypatch):
    one, out = rig.filled(1), rig.filled(0)
    for _ in range(MAX_IN_FLIGHT):
        rig.submit(rig.add(one, one, out))
    with monkeypatch.context() as patch:
        fail(patch, rig, "QueueSubmit", VK.ERROR_UNKNOWN)
        fail(patch, rig, "WaitForFences", VK.ERROR_UNKNOWN)
        buffers = [rig.filled(value) for value in range(1000)]
    assert set(rig.download(buffers[-1])) == {999}


def test_timestamps_wrap_at_their_valid_bits(rig, monkeypatch):
    one, out = rig.filled(1), rig.filled(0)
    rig.submit(rig.add(one, one, out), timed=True)
    assert rig.backend.wait(60)

    def wrapped(device, pool, first, count, size, ticks, stride, flags):
        ticks[0], ticks[1] = (1 << 36) - 10, 90
        return 0

    device = rig.backend._device
    monkeypatch.setattr(device.vk, "GetQueryPoolResults", wrapped)
    device.physical.timestamp_bits = 36
    device.physical.properties.limits.timestampPeriod = 40
    assert rig.backend.elapsed() == pytest.approx(4e-6)


@pytest.mark.parametrize("manifest", [False, True])
def test_a_missing_validation_layer_is_an_error(tmp_path, manifest):
    if manifest:
        layer = {
            "name": instance.VALIDATION_LAYER,
            "type": "GLOBAL",
            "library_path": "no-such-layer",
            "api_version": "1.3.0",
            "implementation_version": "1",
            "description": "",
        }
        (tmp_path / "layer.json").write_text(json.dumps({"file_format_version": "1.2.0", "layer": layer}))
    code = "import shadegrad.runtime.backends.vulkan as v; v.adapters()"
    done = run_python(code, SHADEGRAD_VALIDATE="1", VK_LAYER_PATH=str(tmp_path))
    assert "errors.DeviceError: SHADEGRAD_VALIDATE is set" in done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("hazard", ["READ-AFTER-WRITE", "WRITE-AFTER-READ"])
def test_validation_reports_a_missing_barrier(monkeypatch, hazard):
    """The layer does not report two dispatches that only write the same range."""
    monkeypatch.setenv("SHADEGRAD_VALIDATE", "1")
    rig = contract.Rig("vulkan")
    a, b, c = (rig.filled(0) for _ in range(3))
    second = {"READ-AFTER-WRITE": (b, b, c), "WRITE-AFTER-READ": (c, c, a)}
    rig.submit(rig.add(a, a, b), rig.add(*second[hazard], barrier=True))
    assert rig.backend.wait(60)
    with pytest.raises(DeviceError, match=hazard):
        rig.submit(rig.add(a, a, b), rig.add(*second[hazard], barrier=False))
    assert rig.backend.wait(60)


@pytest.mark.heavy
def test_everything_else_is_clean_under_validation():
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "vulkan", "-m", "not heavy", CONTRACT.parent]
    done = subprocess.run(
        command, env=os.environ | {"SHADEGRAD_VALIDATE": "1"}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout
