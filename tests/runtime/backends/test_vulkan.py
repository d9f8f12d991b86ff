"""What is particular to the Vulkan backend: its loader, memory, error codes and validation."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from backend_rig import Rig, every_call

import shadegrad as sg
from shadegrad.core.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError, ShaderError
from shadegrad.core.kernel import Kernel, Tiling, write
from shadegrad.core.planner import Planner, Target
from shadegrad.runtime.backends.base import AMD, INTEL, MAX_IN_FLIGHT, Dispatch
from shadegrad.runtime.backends.vulkan import adapters, instance, memory, physical, spirv
from shadegrad.runtime.backends.vulkan.api import VK, ffi, struct
from shadegrad.runtime.backends.vulkan.discovery import physical_devices
from shadegrad.runtime.device import Device
from shadegrad.shaders.glslang import compile_glsl

MIB = 1 << 20


@pytest.fixture
def rig():
    return Rig("vulkan")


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


def counting_lanes(workgroup, count="subgroupAdd(1u)"):
    return compile_glsl(f"""#version 450
    #extension GL_KHR_shader_subgroup_arithmetic : require
    layout(local_size_x = {workgroup}) in;
    layout(binding = 0) writeonly buffer Out {{ uint lanes[]; }};
    void main() {{ lanes[gl_LocalInvocationIndex] = {count}; }}""")


def test_subgroups_have_the_reported_size(rig):
    pipeline, out = rig.backend.compile(counting_lanes(128), [True]), rig.filled(0, 128)
    rig.submit(Dispatch(pipeline, ((out, 0, 512),), bytes(16), 1, False))
    assert set(rig.download(out, 128)) == {rig.adapter.limits.subgroup_size}


def card(vendor, size, least, most_subgroups, stages=VK.SHADER_STAGE_COMPUTE_BIT):
    """A physical device that gives these answers about its subgroups."""
    answers = {
        "PhysicalDeviceSubgroupProperties": {"subgroupSize": size},
        "PhysicalDeviceSubgroupSizeControlProperties": {
            "minSubgroupSize": least,
            "maxSubgroupSize": size,
            "maxComputeWorkgroupSubgroups": most_subgroups,
            "requiredSubgroupSizeStages": stages,
        },
    }
    device = object.__new__(physical.PhysicalDevice)
    device.extensions = {physical.SIZE_CONTROL}
    device.properties = struct("PhysicalDeviceProperties", vendorID=vendor)
    device._query = lambda name: struct(name, **answers[name])
    device.features = lambda name: struct(
        f"PhysicalDevice{name}", subgroupSizeControl=1, computeFullSubgroups=1
    )
    return device


@pytest.mark.parametrize(
    ("device", "demands"),
    [
        pytest.param(card(AMD, 64, 32, 1 << 20), {32: (64, False), 128: (64, True)}, id="rdna"),
        pytest.param(card(INTEL, 32, 8, 64), {16: (8, True), 512: (8, True), 520: (0, False)}, id="xe"),
        pytest.param(card(INTEL, 32, 16, 64), {8: (16, False), 1024: (16, True)}, id="xe2"),
        pytest.param(card(0x106B, 32, 4, 256, stages=0), {16: (0, False), 128: (0, True)}, id="moltenvk"),
    ],
)
def test_a_pipeline_demands_of_subgroups_what_the_device_and_its_workgroup_allow(device, demands):
    assert {workgroup: device.subgroups().demands(workgroup) for workgroup in demands} == demands


@pytest.mark.parametrize(
    ("driver", "warps", "allowed"),
    [("NVIDIA_PROPRIETARY", 32, False), ("NVIDIA_PROPRIETARY", 48, True), ("MESA_NVK", 32, True)],
)
def test_attention_stays_off_the_matrix_units_of_turing_under_nvidias_compiler(driver, warps, allowed):
    device = physical_devices()[0]
    query, answers = device._query, {"shaderWarpsPerSM": warps, "shaderSMCount": 68}
    device.extensions.add("VK_NV_shader_sm_builtins")
    device._query = lambda name: struct(name, **answers) if "SMBuiltins" in name else query(name)
    device.driver_id = lambda: getattr(VK, f"DRIVER_ID_{driver}")
    assert (device.limits().matrix_attention, device.limits().cores) == (allowed, 68)


@pytest.mark.parametrize(
    ("kind", "modes"), [("float", {(4461, 32)}), ("float16_t", {(4461, 32), (4461, 16), (4459, 16)})]
)
def test_float_controls_are_declared_for_the_widths_that_a_shader_uses(kind, modes):
    code = compile_glsl(f"""#version 450
    #extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
    layout(local_size_x = 8) in;
    layout(binding = 0) buffer Out {{ float x[]; }};
    void main() {{ x[0] = float({kind}(x[1]) * {kind}(x[2])); }}""")
    everything = spirv.FloatControls(True, True, True)
    declared = spirv.with_float_controls(code, everything)
    words = memoryview(declared).cast("I")
    assert {tuple(words[at + 2 : at + 4]) for at, word in enumerate(words) if word == 4 << 16 | 16} == modes
    assert spirv.with_float_controls(declared, everything) == declared
    assert spirv.with_float_controls(code, spirv.FloatControls()) == code
    assert spirv.needs(declared).workgroup == spirv.needs(code).workgroup


def test_only_shaders_that_use_subgroups_are_held_to_a_size(rig, monkeypatch):
    device, seen = rig.backend._device, []

    def refuse(_, __, ___, info, *rest):
        pin = ffi.cast("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo *", info.stage.pNext)
        seen.append((pin.requiredSubgroupSize if pin else 0, bool(info.stage.flags)))
        return VK.ERROR_UNKNOWN

    monkeypatch.setattr(device.vk, "CreateComputePipelines", refuse)
    device.subgroups = physical.Subgroups(32, 1024, True)
    for code in (counting_lanes(128), counting_lanes(16), counting_lanes(128, "1u")):
        with pytest.raises(ShaderError, match="VK_ERROR_UNKNOWN"):
            rig.backend.compile(code, [True])
    assert seen == [(32, True), (32, False), (0, False)]


def test_only_built_in_kernels_go_without_robust_buffer_access(monkeypatch, tmp_path):
    device = Device("vulkan:0", sg.device("vulkan")._adapter)
    vulkan, robust = device._connection.queue.backend._device, []
    create = vulkan.vk.CreateComputePipelines

    def note(owner, cache, count, info, *rest):
        robust.append(not info.pNext)
        return create(owner, cache, count, info, *rest)

    (tmp_path / "fill.wgsl.j2").write_text("fn compute(lane: u32, tile: Tile) {\n    store_y(0u, 1.0);\n}\n")
    monkeypatch.setattr(vulkan.vk, "CreateComputePipelines", note)
    sg.zeros(1, device=device)
    planner = Planner(Target(device.limits), inputs=0)
    planner.add(Kernel(tmp_path / "fill.wgsl.j2", Tiling(1, {}), {"y": write(planner.new((1,)), "items")}))
    device._connection.kernel(planner.finish(()).stages[0].shader)
    assert robust == ["VK_EXT_pipeline_robustness" not in vulkan.physical.extensions, True]


@pytest.mark.parametrize("result", [VK.INCOMPLETE, VK.SUCCESS])
def test_a_driver_that_makes_no_pipeline_and_reports_no_error_is_caught(rig, monkeypatch, result):
    fail(monkeypatch, rig, "CreateComputePipelines", result)
    with pytest.raises(ShaderError, match="no pipeline"):
        rig.backend.compile(counting_lanes(128), [True])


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
    for call in every_call(rig.backend, out, dispatch):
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
    rig = Rig("vulkan")
    a, b, c = (rig.filled(0) for _ in range(3))
    second = {"READ-AFTER-WRITE": (b, b, c), "WRITE-AFTER-READ": (c, c, a)}
    rig.submit(rig.add(a, a, b), rig.add(*second[hazard], barrier=True))
    assert rig.backend.wait(60)
    with pytest.raises(DeviceError, match=hazard):
        rig.submit(rig.add(a, a, b), rig.add(*second[hazard], barrier=False))
    assert rig.backend.wait(60)


@pytest.mark.heavy
def test_everything_else_is_clean_under_validation():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-k",
        "vulkan",
        "-m",
        "not heavy",
        Path(__file__).parent,
    ]
    done = subprocess.run(
        command, env=os.environ | {"SHADEGRAD_VALIDATE": "1"}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout
