"""The sizing of submissions, against GPUs that exist only as a speed and a clock."""

from dataclasses import replace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import launch_work
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution import queue as queue_module
from shadegrad.runtime.execution.pace import FIRST_WORK, TARGET_SECONDS, Pace
from shadegrad.runtime.execution.queue import Queue, Step, Transfer


class Simulated:
    """A backend and its clock. A dispatch's `groups` stands for its work."""

    compile_only = False

    def __init__(self, speed):
        self.speed, self.now, self.ends, self.durations = speed, 0.0, [0.0] * 8, []
        self.read_ends = {}

    def perf_counter(self):
        return self.now

    def submit(self, dispatches, timed=False):
        self.durations.append(1e-4 + sum(each.groups for each in dispatches) / self.speed)
        self.ends.append(max(self.now, self.ends[-1]) + self.durations[-1])

    def start_read(self, staging, regions, cleared):
        self.ends.append(max(self.now, self.ends[-1]) + 1e-5)
        self.read_ends[staging] = self.ends[-1]

    def finish_read(self, staging, into, timeout):
        self.now = max(self.now, self.read_ends[staging])
        return True

    def wait(self, timeout, running=0):
        self.now = max(self.now, self.ends[-1 - running])
        return True


@pytest.fixture
def simulated(monkeypatch):
    def make(speed, cores):
        gpu, limit = Simulated(speed), launch_work(cores)
        monkeypatch.setattr(queue_module, "time", gpu)
        queue = Queue(gpu, pace=Pace(limit))

        def run(launches, work, pause=0.0):
            queue.record([Step(None, (), (), b"", work, work)] * launches, [], limit)
            queue.flush()
            gpu.now += pause
            queue.finish()
            return queue.budget(limit)

        return gpu, run

    return make


def test_a_small_gpu_never_nears_the_watchdog(simulated):
    gpu, run = simulated(20e9, cores=8)
    run(300, 2e8)
    run(10, launch_work(8))
    assert max(gpu.durations) < 0.5
    assert max(gpu.durations[20:40]) < 2 * TARGET_SECONDS


def test_a_fast_integrated_gpu_gets_long_submissions_until_it_slows_down(simulated):
    gpu, run = simulated(5e12, cores=40)
    run(2000, 5e9)
    assert min(gpu.durations[-10:-1]) > TARGET_SECONDS / 5
    gpu.speed /= 10
    run(2000, 5e9)
    assert max(gpu.durations[-100:]) < 2 * TARGET_SECONDS


def test_neither_latency_nor_a_busy_host_makes_a_gpu_look_slow(simulated):
    _, run = simulated(1e12, cores=20)
    assert run(1000, 1e3) == FIRST_WORK
    assert run(1, 1e6, pause=10) == FIRST_WORK


def test_kernels_that_skip_their_work_cannot_raise_the_budget_without_end(simulated):
    _, run = simulated(1e18, cores=8)
    assert max(run(100, 8e9) for _ in range(20)) == 8 * launch_work(8)


def test_a_plan_is_regrouped_as_the_pace_changes_and_gives_the_same_bits(device, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_CHECKS", "0")
    gpu = Device(device.spec, replace(device._adapter, kind="integrated"))

    def chain(x):
        for _ in range(6):
            x = sg.tanh(x)
        return x

    x = sg.tensor(np.linspace(-2, 2, 4096, dtype=np.float32), device=gpu)
    plan, seen = sg.capture(chain, x), {}
    for budget in (1, 1e9, 1):
        monkeypatch.setattr(Pace, "budget", lambda self, launch_work, budget=budget: budget)
        result = plan(x).numpy()
        assert result.tobytes() == chain(x).numpy().tobytes()
        seen[budget] = plan.submissions
    assert seen == {1: 6, 1e9: 1}


def test_reads_that_are_finished_a_step_late_still_measure_the_gpu(monkeypatch):
    gpu, limit = Simulated(5e12), launch_work(40)
    monkeypatch.setattr(queue_module, "time", gpu)
    queue, reads = Queue(gpu, pace=Pace(limit)), []
    for step in range(50):
        queue.record([Step(None, (), (), b"", 1e9, 1e9)] * 50, [], limit)
        reads.append(Transfer([], memoryview(b"")))
        queue.start_read(reads[-1])
        if step:
            queue.finish_read(reads[-2])
            assert gpu.now < gpu.ends[-1]
    assert queue.budget(limit) > 50e9
