"""What a profile counts and writes. No test looks at how long anything took."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shadegrad as sg
from shadegrad.cli import main, selection
from shadegrad.runtime.backends.statistics import normalised
from shadegrad.runtime.backends.vulkan.backend import VulkanBackend
from shadegrad.runtime.device import Device

X = np.arange(1.0, 25.0, dtype=np.float32).reshape(3, 8)


@pytest.mark.parametrize("clock", ["device", "host"])
def test_eager_calls_and_replays_are_counted_per_kernel(device, clock, monkeypatch, tmp_path):
    monkeypatch.setattr(device._connection.queue, "clock", clock)
    x = sg.tensor(X, device=device)
    plan, before = sg.capture(lambda: x * x + x), x + x
    with sg.profile() as outer:
        with sg.profile() as inner:
            result = plan()
        result = result + before
    assert_array_equal(result + x, X * X + 4 * X)
    assert {row.op: row.calls for row in inner.rows} == {"add": 1, "mul": 1}
    assert {row.op: row.calls for row in outer.rows} == {"add": 2, "mul": 1}
    for row in outer.rows:
        assert row.clock == clock and row.device.startswith(device.spec)
        assert row.gbps * row.seconds * 1e9 == pytest.approx(row.calls * 3 * X.nbytes)
        assert f"{row.op}    {row.kernel}" in str(outer)
    assert f"{clock} {'timestamps' if clock == 'device' else 'clock'}" in outer.table()

    outer.export_chrome_trace(path := tmp_path / "trace.json")
    events = [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]
    assert [each["cat"] for each in events] == ["mul", "add", "add"]
    assert sum(each["dur"] for each in events) == pytest.approx(1e6 * sum(r.seconds for r in outer.rows))


def test_a_kernels_flops_are_shared_between_its_launches(held):
    x = sg.tensor(np.ones((64, 64)), device=held(sg.device(), work=200_000))
    with sg.profile() as p:
        sg.softmax(x)
    (row,) = p.rows
    assert row.calls > 1
    assert row.gflops * row.seconds * 1e9 == pytest.approx(5 * x.size)


def test_an_empty_or_failed_block():
    with pytest.raises(sg.ArgumentError, match="already running"), sg.profile() as p, p:
        pass
    sg.ones(3)
    assert (p.rows, str(p)) == ([], "no kernel ran")


@pytest.mark.parametrize(
    "reported",
    [
        {"VGPRs": 96, "Spilled VGPRs": 3, "Subgroups per SIMD": 16},
        {"Number of GPRs": 96, "Spills to memory": 3, "Max warps/SM": 16},
    ],
)
def test_a_compilers_figures_show_where_the_driver_gives_them(monkeypatch, capsys, reported):
    device = Device("vulkan:0", sg.device("vulkan")._adapter)
    monkeypatch.setattr(VulkanBackend, "statistics", lambda self, pipeline: normalised(reported, 32))
    with sg.profile() as p:
        sg.zeros(4, device=device)
    assert [(row.registers, row.spills, row.occupancy) for row in p.rows] == [(96, 3, 16)]
    heading, row = p.table().splitlines()[1:3]
    assert heading.split()[-3:] == ["registers", "spills", "occupancy"] and row.split()[-3:] == [
        "96",
        "3",
        "16",
    ]
    kernel = device.compiled_kernels()[-1]
    assert (kernel.template, kernel.statistics.reported) == (p.rows[0].kernel, reported)

    monkeypatch.setenv("SHADEGRAD_COMPILE_ONLY", "1")
    monkeypatch.setattr(selection, "devices", lambda *_: [Device("vulkan:0", device._adapter)])
    assert main(["test-ops", "perf", "-o", "swiglu"]) == 0
    assert "    gated: registers 96, spills 3, occupancy 16\n" in capsys.readouterr().out
