from dataclasses import replace

import pytest

import shadegrad as sg
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.profiles import MIB, PROFILES
from shadegrad.runtime.backends.base import Adapter
from shadegrad.runtime.discovery import rank
from shadegrad.runtime.gpus import with_vulkan_facts
from shadegrad.runtime.quirks import surest_subgroup, with_known_faults
from shadegrad.runtime.settings import current_precision


def adapter(name, kind="software", driver="", vendor=0, **limits):
    return Adapter(name, kind, vendor, driver, replace(PROFILES["nvidia"], **limits), open=None)


def test_equal_specs_give_the_same_device(device):
    assert (
        sg.device(device.backend.upper()) is sg.device(f"{device.backend}:0") is sg.device(device) is device
    )
    assert device in sg.devices()
    held = sg.device(device.backend, limits="webgpu-default")
    assert held is sg.device(held.spec) is sg.device(device, limits="WebGPU-Default") is not device
    assert (held.limits.shared_bytes, held.limits.subgroup_size) == (16384, device.limits.subgroup_size)


def test_the_environment_names_the_default(monkeypatch):
    monkeypatch.setenv("SHADEGRAD_DEVICE", "webgpu")
    assert sg.tensor([1]).device is sg.device("webgpu")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"spec": "cuda"}, "use one of vulkan, webgpu"),
        ({"spec": "vulkan:99"}, "there is vulkan:0"),
        ({"spec": "vulkan:-1"}, "cannot read"),
        ({"spec": 0}, "give a Device"),
        ({"limits": "voodoo"}, "choose from webgpu-default"),
    ],
)
def test_bad_specs(arguments, problem):
    with pytest.raises(sg.Error, match=problem):
        sg.device(**arguments)


def test_a_real_gpu_comes_before_software_and_new_lavapipe_before_old():
    found = [adapter("swift"), adapter("old", driver="Mesa 22.3.6"), adapter("new", driver="Mesa 26.2.3")]
    found += [adapter("laptop", "integrated"), adapter("card", "discrete")]
    assert [each.name for each in rank(found)] == ["card", "laptop", "new", "old", "swift"]


def test_a_gpu_with_two_drivers_counts_once_and_two_of_a_model_twice():
    def radeon(driver, driver_rank, *ids):
        found = adapter("Radeon", "discrete", driver, 0x1002, cores=96)
        return replace(found, driver_rank=driver_rank, gpu_ids=frozenset(ids), heaps=lambda: ids)

    vulkan = [radeon("Dozen", 3, b"luid"), radeon("AMDVLK", 1, b"a"), radeon("RADV", 0, b"a", b"luid")]
    vulkan += [radeon("RADV", 0, b"b"), radeon("MoltenVK", 2), radeon("MoltenVK", 2)]
    assert rank(vulkan) == vulkan[2:]
    webgpu = [adapter("Radeon", "discrete", driver) for driver in ("RADV", "RADV", "AMDVLK")]
    found = rank(with_vulkan_facts([*webgpu, adapter("Other", "integrated")], vulkan))
    assert [(each.limits.cores, each.heaps()[0]) for each in found[:2]] == [(96, b"a"), (96, b"b")]
    assert [each.name for each in found[2:]] == ["Other"]


def test_a_device_under_the_floor_is_refused_by_name():
    with pytest.raises(sg.NoDeviceError, match=r"8 storage buffers.*Tiny GPU has 4"):
        rank([adapter("Tiny GPU", "integrated", storage_buffers=4)])


def test_known_faults_are_applied_without_a_profile():
    adreno = with_known_faults(adapter("Adreno (TM) 830", "integrated", "Qualcomm", 0x5143))
    assert (adreno.dispatch_bytes, "vector_loads" in adreno.features) == (128 * MIB, False)
    assert with_known_faults(adapter("llvmpipe", driver="Mesa 22.3.6")).loop_steps == 65535
    assert with_known_faults(adapter("llvmpipe", driver="Mesa 26.2.3")).loop_steps == UNLIMITED
    for vendor, kept in ((0x1002, False), (0x106B, True)):
        on_a_mac = with_known_faults(adapter("GPU", "discrete", "MoltenVK 1.4.0", vendor))
        assert ("subgroups" in on_a_mac.features) == kept
    assert surest_subgroup(adapter("Iris", "integrated", vendor=0x8086), 32) == 8
    assert surest_subgroup(adapter("Radeon", "discrete", vendor=0x1002), 64) == 32


@pytest.mark.parametrize(
    ("name", "vendor", "model", "reported", "cores"),
    [
        ("Radeon RX 7900 XTX", 0x1002, 0x744C, 96, 96),
        ("Intel(R) Arc(tm) B580 Graphics", 0x8086, 0xE20B, 0, 20),
        ("Apple M2 Max", 0, 0, 0, 40),
        ("Turnip Adreno (TM) 750", 0x5143, 0, 0, 6),
        ("Mystery", 1, 0, 0, 0),
    ],
)
def test_cores_are_reported_or_estimated(name, vendor, model, reported, cores):
    found = replace(adapter(name, "discrete", vendor=vendor, cores=reported), device_id=model)
    assert with_known_faults(found).cores == cores


def test_a_profile_lends_its_cores_to_a_software_driver_only():
    large, small = replace(PROFILES["nvidia"], cores=128), PROFILES["apple-m"]
    assert large.within(small).busy_groups == large.busy_groups == 512
    assert PROFILES["lavapipe"].within(small).busy_groups == small.busy_groups == 80


def test_a_device_that_only_compiles_plans_alike_and_refuses_read_backs(python, device):
    script = f"""
        device = sg.device("{device.spec}")
        table = sg.tensor(np.ones((4, 8), np.float32), device=device)
        rows = sg.embedding(sg.tensor(np.array([99], np.int32), device=device), table)
        sg.capture(sg.exp, table)(table)
        device.synchronize()
        print(sorted(device.limits.features))
        rows.numpy()
    """
    result = python(script, SHADEGRAD_COMPILE_ONLY="1")
    assert result.stdout == f"{sorted(device.limits.features)}\n", result.stderr
    assert "DeviceError: nothing can be read back" in result.stderr


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_plans_for_the_subgroups_that_its_device_would_be_trusted_with(name):
    assert surest_subgroup(adapter(name), PROFILES[name].subgroup_size) == PROFILES[name].subgroup_size


def test_precision_nests_and_checks_its_name():
    with sg.precision("fast"):
        with sg.precision("exact"):
            assert current_precision.get() == "exact"
        assert current_precision.get() == "fast"
    with pytest.raises(ValueError, match="'exact' or 'fast'"), sg.precision("turbo"):
        pass


def test_every_feature_can_be_switched_off(python, device):
    script = f"""
        device = sg.device("{device.spec}")
        print(sorted(device.limits.features), sg.softmax(sg.tensor(np.zeros(4), device=device)).numpy())
    """
    off = (
        "subgroups, vector_loads,f16_unpacking,MASK_SKIPPING timestamps,unbounded-loops matrices packed_dots"
        " fusion host_memory"
    )
    assert python(script, SHADEGRAD_DISABLE=off).stdout == "[] [0.25 0.25 0.25 0.25]\n"
    assert "there is no feature 'warp'" in python(script, SHADEGRAD_DISABLE="warp").stderr


def test_without_glslang_the_default_is_webgpu(python):
    result = python("print(sg.device().backend); sg.device('vulkan')", SHADEGRAD_GLSLANG="/nonexistent")
    assert result.stdout == "webgpu\n"
    assert "CompilerError" in result.stderr


def test_without_a_driver_the_error_says_what_to_install(python):
    hidden = dict.fromkeys(
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "/nonexistent"
    )
    result = python("print(sg.devices()); sg.tensor([1])", **hidden)
    assert (result.returncode, result.stdout) == (1, "[]\n")
    assert "NoDeviceError" in result.stderr
    assert "install" in result.stderr.lower()
