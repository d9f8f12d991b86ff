"""The known answers that a GPU must give, on a software driver that poses as one and loses some kernels."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime import discovery
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.connection import Connection
from shadegrad.shaders import cache

ON_MATRICES = [pytest.mark.heavy, pytest.mark.needs("matrices")]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Opens a GPU that does not run the kernels for whose shaders `broken` is true."""
    steps, load, store, remembered = Connection.steps, cache.load, cache.store, {}

    def is_spirv(key):
        return "#version" in key

    monkeypatch.setattr(cache, "load", lambda key: load(key) if is_spirv(key) else remembered.get(key))
    monkeypatch.setattr(
        cache,
        "store",
        lambda key, data: store(key, data) if is_spirv(key) else remembered.update({key: data}),
    )

    def open_gpu(broken=lambda shader: False, driver="1.0", backend="vulkan", matrices=False):
        def faulty(self, stage, labels):
            return (
                []
                if any(label.op for label in labels) and broken(stage.shader)
                else steps(self, stage, labels)
            )

        monkeypatch.setattr(Connection, "steps", faulty)
        real = sg.device(backend)._adapter
        # Lavapipe takes half a minute to compile the checks of matrix units.
        real = real if matrices else replace(real, limits=real.limits.without("matrices"))
        return Device(f"{backend}:0", replace(real, name="Posing GPU", kind="discrete", driver=driver))

    return open_gpu


def test_a_sound_gpu_keeps_its_features_and_is_checked_once_for_each_driver(gpu, device, capsys):
    first = gpu(backend=device.backend)
    with sg.profile() as profile:
        assert first.limits.features == device.limits.features - {"matrices"}
    assert first.compiled_kernels() and not profile.rows and first.memory().peak == 0
    assert len(gpu(backend=device.backend).compiled_kernels()) == 1
    assert len(gpu(backend=device.backend, driver="1.1").compiled_kernels()) > 1
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("broken", "feature", "lost"),
    [
        pytest.param(lambda shader: shader.matrices, "matrices", {"matrices"}, marks=ON_MATRICES),
        pytest.param(
            lambda shader: shader.matrices and "attention" in shader.template,
            "matrix_attention",
            set(),
            marks=ON_MATRICES,
        ),
        (lambda shader: shader.subgroups, "subgroups", {"subgroups"}),
        (lambda shader: any(each.wide for each in shader.bindings), "vector_loads", {"vector_loads"}),
    ],
)
def test_a_feature_that_gives_wrong_answers_is_turned_off_and_named_once(gpu, capsys, broken, feature, lost):
    on_matrices = feature.startswith("matri")
    absent = set() if on_matrices else sg.device("vulkan").limits.features & {"matrices"}
    for _ in range(2):
        device = gpu(broken, matrices=on_matrices)
        assert sg.device("vulkan").limits.features - device.limits.features == lost | absent
        assert device.limits.matrix_attention == (feature != "matrix_attention")
    (line,) = capsys.readouterr().err.splitlines()
    assert "Posing GPU is wrong" in line and f"with {feature}," in line
    x = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32)
    np.testing.assert_allclose(sg.linear(sg.tensor(x, device=device), x).numpy(), x @ x.T, atol=1e-3)


def test_a_gpu_that_is_wrong_without_any_feature_is_refused(gpu, monkeypatch):
    device = gpu(lambda shader: "softmax" in shader.template)
    for _ in range(2):
        with pytest.raises(sg.DeviceError, match=r"wrong on a softmax with masked rows.*SHADEGRAD_CHECKS=0"):
            sg.zeros(1, device=device)
    monkeypatch.setenv("SHADEGRAD_CHECKS", "0")
    assert sg.ones(1, device=device).item() == 1


def test_a_gpu_can_first_open_inside_a_capture(gpu):
    device = gpu()
    with sg.schedule("portable"), sg.precision("fast"):
        plan = sg.capture(lambda: sg.ones(4, device=device))
    assert plan().numpy().tolist() == [1] * 4


def test_a_software_driver_is_not_checked(device):
    software = Device(device.spec, replace(device._adapter, kind="software"))
    assert [each.template for each in software.compiled_kernels()] == ["subgroup_probe"]


@pytest.mark.needs("matrices")
@pytest.mark.parametrize(("backend", "version"), [("webgpu", None), ("vulkan", "12.0.0")])
def test_unused_matrix_units_are_pointed_out_once(gpu, monkeypatch, capsys, backend, version):
    monkeypatch.setenv("SHADEGRAD_CHECKS", "0")
    adapter = replace(gpu(backend=backend)._adapter, has_matrix_units=True)
    assert Device(f"{backend}:0", adapter).limits and capsys.readouterr().err == ""
    if version:
        monkeypatch.setattr("shadegrad.shaders.glslang._version", lambda path: version)
    else:
        monkeypatch.setenv("SHADEGRAD_GLSLANG", "/nonexistent")
    assert Device(f"{backend}:0", replace(adapter, has_matrix_units=False)).limits
    assert capsys.readouterr().err == ""
    for _ in range(2):
        assert "matrices" not in Device(f"{backend}:0", adapter).limits.features
    (line,) = capsys.readouterr().err.splitlines()
    assert "has matrix units" in line and "glslang 14" in line and (version or "none was found") in line


def test_the_default_device_is_the_best_gpu_that_opens(gpu, monkeypatch, capsys):
    def refuse(shader):
        raise sg.ShaderError("no barriers here")

    software, sound = sg.device("webgpu"), Device("webgpu:0", sg.device("webgpu")._adapter)
    sound.kind, broken = "integrated", gpu(refuse)
    monkeypatch.delenv("SHADEGRAD_DEVICE", raising=False)
    monkeypatch.setattr(discovery, "survey", lambda: ([broken, sound], {}))
    monkeypatch.setattr(discovery, "_best", functools.cache(discovery._best.__wrapped__))
    assert sg.device() is sg.device() is sound
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(
        r"trying webgpu:0 .* as vulkan:0 does not open: Posing GPU .* cannot compile.*barriers", line
    )
    discovery._best.cache_clear()
    monkeypatch.setattr(discovery, "survey", lambda: ([broken, software], {}))
    with pytest.raises(sg.DeviceError, match="cannot compile"):
        sg.zeros(1)
