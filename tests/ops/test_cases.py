"""Every op's own cases, on both backends and with each schedule forced."""

import itertools

import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner
from shadegrad.testing.arguments import plan_case

ALL = list(OPS.values())


def name(job):
    return f"{job.op.name}({job.params})"


def check(mode, job, device):
    result = runner.run(mode, job, device)
    assert result.status == "ok", result.reason


def default_jobs():
    """The backends take turns here, as `.ci/run` ends with `test-ops`, which runs every case on both."""
    jobs = [job for job in runner.jobs("test", ALL) if job.schedule != "matrix"]
    return [
        pytest.param(backend, job, id=f"{backend}-{name(job)}")
        for job, backend in zip(jobs, itertools.cycle(["vulkan", "webgpu"]))
    ]


@pytest.mark.parametrize(("backend", "job"), default_jobs())
def test_as_the_device_would_run_it(backend, job):
    check("test", job, sg.device(backend))


def test_webgpu_has_no_matrix_schedule():
    job = next(runner.jobs("test", [OPS["linear"]], schedule="matrix"))
    assert "cooperative matrices" in runner.run("test", job, sg.device("webgpu")).reason


def gradient_jobs():
    """On matrix units the ops' own cases reach every kernel of a gradient, but for those of experts."""
    return [
        pytest.param(job, id=name(job), marks=[pytest.mark.heavy] * (job.schedule == "matrix"))
        for job in runner.jobs("grad", ALL)
        if job.schedule != "matrix" or job.op.name == "linear_id"
    ]


@pytest.mark.parametrize("job", gradient_jobs())
def test_gradient(job):
    check("grad", job, sg.device("vulkan"))


def forced(schedule, every):
    """The cases, on the backends in turn. All take long to compile, so quick runs take one in `every`."""
    jobs = [job for job in runner.jobs("test", ALL, schedule=schedule) if len(job.op.schedules) > 1]
    return [
        pytest.param(backend, job, id=f"{backend}-{name(job)}", marks=[pytest.mark.heavy] * (i % every != 0))
        for i, (job, backend) in enumerate(zip(jobs, itertools.cycle(["vulkan", "webgpu"])))
    ]


@pytest.mark.parametrize(("backend", "job"), forced("portable", every=9))
def test_portable_schedule_on_the_least_of_devices(backend, job):
    check("test", job, sg.device(backend, limits="webgpu-compat"))


@pytest.mark.parametrize(("backend", "job"), forced("subgroup", every=9))
def test_subgroup_schedule_with_a_gpus_tiles(backend, job):
    check("test", job, sg.device(backend, limits="nvidia"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("op", "index"), [("attention", 0), ("attention", -4), ("attention", -6), ("attention_backward", 0)]
)
def test_teams_wider_than_a_subgroup_with_few_registers(op, index):
    job = list(runner.jobs("test", [OPS[op]], schedule="subgroup"))[index]
    check("test", job, sg.device("vulkan", limits="intel-arc"))


@pytest.mark.parametrize(("backend", "job"), forced("packed", every=9))
def test_packed_schedule(backend, job):
    check("test", job, sg.device(backend, limits="nvidia"))


def uses_matrices(job):
    plan = plan_case(job.op, job.case, PROFILES["lavapipe"], "matrix")
    return any(stage.shader.matrices for stage in plan.stages)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "job", [job for job in runner.jobs("test", ALL, schedule="matrix") if uses_matrices(job)], ids=name
)
def test_matrix_schedule(job):
    check("test", job, sg.device("vulkan"))
