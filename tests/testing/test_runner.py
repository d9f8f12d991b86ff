from dataclasses import replace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.cases import Case, Input
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.compare import nmse


def first(op, device, mode="test"):
    return runner.run(mode, next(runner.jobs(mode, [op])), device)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("value", "NMSE 1.0e-06"), ("wrong_tensor", "NMSE inf"), ("store_guard", "guard band")],
)
def test_wrong_values_missed_stores_and_stray_stores_fail(device, faulty, fault, problem):
    assert first(faulty["none"], device).status == "ok"
    result = first(faulty[fault], device)
    assert result.status == "fail"
    assert problem in result.reason


def test_an_unsupported_case_gives_its_reason(device, held):
    job = next(runner.jobs("test", [OPS["softmax"]], schedule="subgroup"))
    result = runner.run("test", job, held(device, "subgroups"))
    assert result.status == "unsupported"
    assert "needs subgroup" in result.reason


def test_a_wrong_gradient_fails(monkeypatch):
    monkeypatch.setattr(OPS["sub"], "gradient", OPS["add"].gradient)
    reason = first(OPS["sub"], sg.device(), "grad").reason
    assert reason.startswith("the gradient of b has NMSE 4.0e+00")


def test_a_rule_without_saves_is_checked_for_the_inputs_it_covers(monkeypatch):
    monkeypatch.setattr(OPS["mul"], "saves", None)
    monkeypatch.setattr(OPS["mul"], "gradient", lambda grad, a, b: {"a": grad * b})
    assert first(OPS["mul"], sg.device(), "grad").status == "ok"
    monkeypatch.setattr(OPS["mul"], "gradient", lambda grad, a, b: {"a": grad * a})
    assert "the gradient of a" in first(OPS["mul"], sg.device(), "grad").reason
    monkeypatch.setattr(OPS["mul"], "gradient", lambda grad, a, b: {})
    assert "no float input" in first(OPS["mul"], sg.device(), "grad").reason


@pytest.mark.parametrize("clock", ["device", "host"])
def test_perf_relates_its_figures(device, monkeypatch, clock):
    monkeypatch.setattr(device._connection.queue, "clock", clock)
    job = replace(next(runner.jobs("perf", [OPS["add"]])), case=Case(a=Input((4096,)), b=Input((4096,))))
    result = runner.run("perf", job, device)
    assert (result.status, result.clock) == ("ok", clock)
    assert result.gflops * result.microseconds == pytest.approx(4.096)
    assert result.gbps == pytest.approx(12 * result.gflops)


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([1, 2], [1, 1], 0.5),
        ([0], [0], 0),
        ([1e-30], [0], np.inf),
        ([np.nan], [1], np.inf),
        ([-np.inf, 1], [-np.inf, 1], 0),
        ([-3e38, 2], [-3e38, 1], 1),
        ([0, 1], [-np.inf, 1], np.inf),
    ],
)
def test_nmse(got, want, expected):
    assert nmse(np.array(got), np.array(want)) == expected


def test_a_case_with_no_work_has_no_rate():
    job = runner.Job(OPS["add"], Case(a=Input((0, 64)), b=Input((64,))), None)
    result = runner.run("perf", job, sg.device())
    assert (result.status, result.gflops, result.gbps) == ("ok", None, None)


def test_a_case_too_large_for_the_host_is_not_supported(monkeypatch):
    def exhaust(x):
        raise MemoryError

    monkeypatch.setattr(OPS["exp"], "reference", exhaust)
    result = first(OPS["exp"], sg.device())
    assert (result.status, "host's memory" in result.reason) == ("unsupported", True)
