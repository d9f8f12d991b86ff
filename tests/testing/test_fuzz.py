import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.kernel import Tiling
from shadegrad.core.profiles import PROFILES
from shadegrad.core.splitting import Splitter
from shadegrad.runtime.registry import OPS
from shadegrad.testing.fuzz import checks
from shadegrad.testing.fuzz.choices import Chooser, from_text, shrink, to_text
from shadegrad.testing.fuzz.picture import coverage
from shadegrad.testing.fuzz.trials import Trial, campaign

VARIANTS = [(op.name, schedule) for op in OPS.values() for schedule in op.schedules]


def failures(tally):
    return [outcome for outcome in tally.others if outcome.status == "failed"]


@pytest.mark.parametrize(
    ("fault", "layer", "problem", "shape", "mark"),
    [
        ("wrong_output", "plan", "store 4 bytes never", "2,1", "_"),
        ("wrong_tensor", "audit", "1 are never stored", "2,1", "/"),
        ("load_guard", "audit", "a load from x and gains is out of range", "1,1", ""),
        ("store_guard", "audit", "a store to y is out of range", "1,1", ""),
        ("double_write", "audit", "1 more than once", "1,1", "2"),
        ("barrier", "audit", "a barrier is missing", "1,1", ""),
        ("barrier_before_reuse", "audit", "a barrier is missing", "1,1", ""),
        ("barrier_after_broadcast", "audit", "a barrier is missing", "1,1", ""),
        ("neighbours_state", "audit", "two lanes use one element of y", "1,1", ""),
        ("long_loop", "audit", "runs 10 loop iterations, but its Reduction declares 5", "1,1", ""),
        ("value", "values", "NMSE 1.0e-06", "1,1", ""),
    ],
)
def test_a_planted_fault_is_caught_shrunk_and_drawn(device, faulty, fault, layer, problem, shape, mark):
    trial = Trial(faulty[fault], "portable", None if layer == "plan" else device)
    (failure,) = failures(campaign(trial, 20))
    assert (failure.layer, failure.case.partition(",gains")[0]) == (layer, f"x=f32[{shape}]")
    assert problem in failure.problem
    assert mark in failure.picture.rpartition("\n")[0]
    assert trial.run(Chooser(given=from_text(to_text(failure.choices)))).problem == failure.problem


@pytest.mark.parametrize(
    ("tiles", "in_plan", "in_audit"),
    [
        (lambda n: (n + 7) // 8 + 1, "2 tiles of 8 for 1 ", "store nothing"),
        (lambda n: (n + 63) // 64, "1 tiles of 8 for 9 ", "never stored"),
    ],
)
def test_two_layers_each_catch_a_planner_that_miscounts(
    device, faulty, monkeypatch, tiles, in_plan, in_audit
):
    count = Tiling.count
    monkeypatch.setattr(
        Tiling, "count", lambda self, axis, n: tiles(n) if axis == "rows" else count(self, axis, n)
    )
    trial = Trial(faulty["none"], "portable", device, PROFILES["lavapipe"])
    assert in_plan in failures(campaign(trial, 20))[0].problem
    monkeypatch.setattr(checks, "check_plan", lambda *_: None)
    assert in_audit in failures(campaign(trial, 20))[0].problem


def test_the_sound_op_passes(device, faulty):
    assert campaign(Trial(faulty["none"], "portable", device), 20).passed == 20


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda found: found[:-1] or found, "gap or overlap"),
        (lambda found: found + found[:1], "gap or overlap"),
        (lambda found: [x._replace(groups=x.groups + 1) for x in found], "workgroups for"),
        (
            lambda found: [x._replace(windows=tuple(w._replace(offset=0) for w in x.windows)) for x in found],
            "does not start",
        ),
        (
            lambda found: [x._replace(windows=tuple(w._replace(size=16) for w in x.windows)) for x in found],
            "outside its binding",
        ),
    ],
)
def test_a_fault_in_the_planner_itself_is_caught(monkeypatch, spoil, problem):
    stage = Splitter.stage
    monkeypatch.setattr(
        Splitter, "stage", lambda self: (made := stage(self))._replace(launches=spoil(made.launches))
    )
    (failure,) = failures(campaign(Trial(OPS["geglu"], "portable"), 300))
    assert problem in failure.problem


@pytest.mark.parametrize(("seed", "count"), [(8, 45), pytest.param(7, 300, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("op", "schedule"), VARIANTS)
def test_plans(op, schedule, seed, count):
    tally = campaign(Trial(OPS[op], schedule, seed=seed), count)
    assert failures(tally) == []
    assert tally.passed > count * 2 // 3


def kernel_trials():
    """Each case compiles audited shaders, so quick runs take every ninth op. WebGPU has no matrices."""
    for index, (op, schedule) in enumerate(VARIANTS):
        quick = index % 9 == 0 and schedule != "matrix"
        yield pytest.param(op, schedule, "vulkan", 0, marks=[pytest.mark.heavy] * (not quick))
        if schedule != "matrix":
            yield pytest.param(op, schedule, "webgpu", 1, marks=pytest.mark.heavy)


@pytest.mark.parametrize(("op", "schedule", "backend", "seed"), list(kernel_trials()))
def test_kernels(op, schedule, backend, seed):
    # Made-up limits may refuse a case, so it goes on until one has run.
    tallies = (campaign(Trial(OPS[op], schedule, sg.device(backend), seed=seed + 2 * i), 1) for i in range(5))
    tally = next(each for each in tallies if each.passed or failures(each))
    assert failures(tally) == []
    assert tally.passed > 0


def test_shrinking_finds_the_boundary():
    assert shrink({"a": 1000, "b": 77, "c": 5}, lambda c: c["a"] > 64 and c["b"] > 2) == {"a": 65, "b": 3}


def test_shrinking_finds_the_first_edge_of_a_tile():
    assert shrink({"n": 832}, lambda c: c["n"] > 0 and c["n"] % 64 == 0) == {"n": 64}


def test_the_picture():
    counts = np.ones((4, 8), int)
    counts[:2, 2:4], counts[3, 0], counts[2, 7] = 0, 2, 0
    assert coverage(counts, ["rows", "cols"], [2, 2], surplus=1).splitlines()[:3] == [
        "# _ # #",
        "2 # # /",
        "+  (1 surplus)",
    ]
