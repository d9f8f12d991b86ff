"""The audit's rewrite keeps the meaning of every form of loop, and sees every form of store."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

import shadegrad as sg
from shadegrad.core.limits import UNLIMITED
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, write
from shadegrad.runtime.execution import connection
from shadegrad.runtime.inspection import Inspector
from shadegrad.testing.arguments import Arguments, plan_case
from shadegrad.testing.fuzz.audited import audit
from shadegrad.testing.guarded import Fault


class Body(Op):
    name = "body"

    def plan(self, planner, x, text, steps):
        y = planner.new(x.shape)
        operands = {"x": read(x, "cols"), "y": write(y, "cols")}
        template = f"fn compute(lane: u32, tile: Tile) {{ {text} store_y(lane, load_x(lane)); }}"
        tiling = Tiling(4, {}, {"pairs": ("vec2<u32>", 4)})
        planner.add(Kernel(template, tiling, operands, Reduction("cols", lambda _: steps)))
        return y


def audited(text, steps=0, backend="vulkan"):
    op, device, case = Body(), sg.device(backend), Case(x=Input((4,)), text=text, steps=steps)
    audit(device, plan_case(op, case, device.limits, None), Arguments(op, case))


def test_loops_with_parts_left_out_are_counted():
    loops = """var i: u32 = 0u;
        for (;;) { i++; if (i == 3u) { break; } }
        for (; i < u32(5); i++) { }
        for (i = (u32(4)); i < 5u;) { i++; }"""
    with pytest.raises(Fault, match="a lane runs 8 loop iterations"):
        audited(loops)


@pytest.mark.parametrize("store", ["pairs[0][1] = lane;", "pairs[0].x >>= 1u;"])
def test_a_race_is_seen_in_any_assignment(store):
    with pytest.raises(Fault, match="lanes race on the shared array pairs"):
        audited(f"pairs[lane] = vec2<u32>(lane); workgroupBarrier(); {store}")


@pytest.mark.parametrize("loop_steps", [UNLIMITED, 65535])
@pytest.mark.parametrize(
    ("then", "problem"),
    [
        ("workgroupBarrier(); let a: u32 = pairs[3u - lane].x;", None),
        ("let a: u32 = pairs[3u - lane].x;", "lanes race"),
        ("workgroupBarrier(); let a: u32 = pairs[0].x; if (lane == 0u) { pairs[0].x = a; }", "lanes race"),
        ("workgroupBarrier(); let a: u32 = pairs[0].x; if (lane == 3u) { pairs[0].x = a; }", "lanes race"),
    ],
)
def test_shared_memory_is_judged_alike_where_loops_are_limited(monkeypatch, loop_steps, then, problem):
    limits = replace(sg.device("vulkan").limits, loop_steps=loop_steps)
    monkeypatch.setattr(Inspector, "real_limits", limits)
    with pytest.raises(Fault, match=problem) if problem else nullcontext():
        audited(f"pairs[lane] = vec2<u32>(lane); {then}")


def test_a_long_campaign_keeps_few_kernels_and_compiles_a_freed_one_again(device, monkeypatch):
    monkeypatch.setattr(connection, "AUDITED_KEPT", 1)
    for number in (1, 2, 3, 4, 1):
        audited(f"pairs[lane] = vec2<u32>({number}u);", backend=device.backend)
        assert sum(each.shader.audit for each in device.compiled_kernels()) <= 2
