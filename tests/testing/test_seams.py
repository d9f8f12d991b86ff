"""A kernel that reads its neighbours without saying so fails the first case of every seed."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, update, write
from shadegrad.testing.fuzz.trials import Trial, campaign

DELAY = """
fn compute(lane: u32, tile: Tile) {
    let t: u32 = tile.time + lane;
    if (t < p.time) {
        var value: f32 = 0.0;
        if ({{ "t >= 3u" if guarded else "true" }}) { value = load_x(t - 3u); }
        store_y(t, value);
    }
}"""

SUM_OF_DELAYED = """
fn compute(lane: u32, tile: Tile) {
    if (lane == 0u) {
        var sum: f32 = 0.0;
        if (p.resume != 0u) { sum = load_y(); }
        for (var t: u32 = {{ "3u" if guarded else "0u" }}; t < p.time; t++) { sum += load_x(t - 3u); }
        store_y(sum);
    }
}"""


class Delay(Op):
    name = "delay"

    def __init__(self, reduced, guarded, reach=None):
        self.reduced, self.guarded, self.reach = reduced, guarded, reach or {}

    def plan(self, planner, x):
        source, constants = read(x, "... time", reach=self.reach), {"guarded": self.guarded}
        y = planner.new(x.shape[:-1] if self.reduced else x.shape)
        if self.reduced:
            operands, over_time = {"x": source, "y": update(y, "...")}, Reduction("time", lambda n: n + 1)
            planner.add(Kernel(SUM_OF_DELAYED, Tiling(64, {}), operands, over_time, constants))
        else:
            operands = {"x": source, "y": write(y, "... time")}
            planner.add(Kernel(DELAY, Tiling(64, {"time": 64}), operands, constants=constants))
        return y

    def reference(self, x):
        delayed = np.pad(x, ((0, 0), (3, 0)))[:, : x.shape[1]]
        return delayed.sum(1) if self.reduced else delayed

    def draw(self, draw):
        return Case(x=Input((draw.length("batch", 3), draw.length("time", 300))))


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("guarded", [False, True])
def test_an_undeclared_reach_fails_with_one_case(monkeypatch, reduced, guarded):
    op, device = Delay(reduced, guarded), sg.device("vulkan")
    (failure,) = campaign(Trial(op, "portable", device), 1).others
    assert failure.status == "failed"
    assert "reach" in failure.problem
    monkeypatch.setattr(Trial, "shrunk", lambda self, failure: failure)
    for seed in range(1, 10):
        assert [each.status for each in campaign(Trial(op, "portable", device, seed=seed), 1).others] == [
            "failed"
        ]


@pytest.mark.parametrize("reduced", [False, True])
def test_a_declared_reach_passes(reduced):
    op = Delay(reduced, guarded=False, reach={"time": (3, 0)})
    assert campaign(Trial(op, "portable", sg.device("vulkan")), 6) == (6, [])
