"""What is particular to the WebGPU backend: adapter listing, wgpu's errors and its aborts."""

import os
import sys
from types import SimpleNamespace

import pytest
from backend_rig import LANES, ROW, WGSL, Rig, adapters, every_call, play

from shadegrad.core.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError, ShaderError
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.backends.webgpu import native
from shadegrad.runtime.backends.webgpu.discovery import Candidate, without_duplicates


@pytest.fixture
def rig():
    return Rig("webgpu")


def test_each_card_is_listed_once_on_its_best_api():
    def candidate(name, api, vendor_id, device_id):
        return Candidate(Adapter(name, "discrete", vendor_id, api, None, None), api, device_id)

    found = [
        candidate("Radeon (TM)", "D3D12", 1, 10),
        candidate("Radeon", "Vulkan", 1, 10),
        candidate("Radeon", "Vulkan", 1, 10),
        candidate("Iris", "D3D12", 2, 20),
        candidate("Iris", "OpenGL", 2, 0),
    ]
    listed = [(adapter.name, adapter.driver) for adapter in without_duplicates(found)]
    assert listed == [("Radeon", "Vulkan"), ("Radeon", "Vulkan"), ("Iris", "D3D12")]


def test_a_missing_library_is_no_device(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu.backends.wgpu_native._ffi", None)
    with pytest.raises(NoDeviceError, match="pip install wgpu"):
        native.load.__wrapped__()


def list_adapters():
    before = dict(os.environ)
    adapters("webgpu")
    assert os.environ == before


def test_listing_adapters_is_silent(monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    assert play(list_adapters).stderr == ""


def add_on_opengl():
    rig = Rig("webgpu")
    assert "subgroups" not in rig.adapter.limits.features
    one, out = rig.filled(1), rig.filled(0)
    rig.submit(rig.add(one, one, out, 5))
    assert set(rig.download(out)) == {7}


@pytest.mark.heavy
def test_opengl_serves_when_there_is_nothing_else():
    play(add_on_opengl, VK_DRIVER_FILES="missing.json", VK_ICD_FILENAMES="missing.json")


@pytest.mark.parametrize("without", [(), ("unbounded_loops",)])
def test_a_shader_error_gives_its_line(without):
    backend = Rig("webgpu", without).backend
    with pytest.raises(ShaderError, match=r"wgsl:2:13"):
        backend.compile("@compute @workgroup_size(1) fn main() {\n    let x = unknown;\n}", [True])


def test_a_shader_that_disagrees_with_its_layout_is_refused(rig):
    with pytest.raises(ShaderError):
        rig.backend.compile(WGSL.replace("VECTORS", "1"), [False, False, False])


def test_subgroups_are_on_only_when_asked_for(rig):
    source = """@group(0) @binding(0) var<storage, read_write> lanes: array<u32>;
    @compute @workgroup_size(64) fn main() { lanes[0] = subgroupAdd(1u); }"""
    rig.backend.compile(source, [True])
    with pytest.raises(ShaderError):
        Rig("webgpu", without=["subgroups"]).backend.compile(source, [True])


def test_unbounded_loops_keep_bounds_checks(rig):
    assert "unbounded_loops" in rig.adapter.limits.features
    one, out = rig.filled(1, 2 * LANES), rig.filled(0, 2 * LANES)
    rig.submit(rig.add(one, one, (out, 0, ROW), groups=2))
    assert set(rig.download(out, offset=ROW)) == {0}


def test_a_failed_allocation_is_out_of_memory_and_leaves_nothing_behind(rig, monkeypatch):
    device, ffi, lib = rig.backend._device, rig.backend._ffi, rig.backend._lib
    before, create = dict(device._owned), lib.wgpuDeviceCreateBuffer
    # What wgpu-native says when its driver is out of memory.
    said = b"Validation Error\n\nCaused by:\n  In wgpuDeviceCreateBuffer\n    Not enough memory left.\n"

    def full(*arguments):
        message = SimpleNamespace(data=ffi.new("char[]", said), length=len(said))
        device._on_error(None, lib.WGPUErrorType_Validation, message)
        return create(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setitem(vars(lib), "wgpuDeviceCreateBuffer", full)
        rig.backend.allocate(4)
    assert device._owned == before
    assert set(rig.download(rig.filled(3))) == {3}


def misuse():
    rig = Rig("webgpu")
    one, out = rig.filled(1), rig.filled(0)
    for call in [
        lambda: rig.submit(rig.add(out, one, out)),
        lambda: rig.submit(rig.add(one, one, out, groups=2)),
        lambda: rig.submit(rig.add(one, one, (out, 4, 4))),
        lambda: rig.submit(rig.add(one, one, out)._replace(groups=rig.adapter.limits.groups + 1)),
        lambda: rig.backend.write(out, ROW, memoryview(bytes(4))),
        lambda: rig.download(out, offset=4),
    ]:
        with pytest.raises(DeviceError):
            call()
        rig.submit(rig.add(one, one, out))
        assert set(rig.download(out)) == {2}


def test_work_that_wgpu_refuses_raises_and_does_not_abort():
    play(misuse)


def lose_the_device():
    for first in range(len(every_call(None, None, None))):
        rig = Rig("webgpu")
        one, out = rig.filled(1), rig.filled(0)
        dispatch = rig.add(one, one, out)
        rig.submit(dispatch)
        rig.backend.write(one, 0, memoryview(bytes(4)))
        rig.backend._lib.wgpuDeviceDestroy(rig.backend._device.handle)
        calls = every_call(rig.backend, out, dispatch)
        for call in calls[first:] + calls[:first]:
            with pytest.raises(DeviceLostError, match="restart"):
                call()
        rig.backend.free(out)


def test_any_call_on_a_lost_device_raises_and_does_not_abort():
    play(lose_the_device)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
