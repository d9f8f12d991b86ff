"""Runs one case again and again: with other grids, with other poison, or with a shader that is watched."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from shadegrad.core.dtypes import I32, Array
from shadegrad.core.launch import Binding, Shader, Stage, Window
from shadegrad.core.module import Buffer, Grid, Type
from shadegrad.core.planner import OpPlan, Slot
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.inspection import Inspector, PlanRunner
from shadegrad.runtime.tensor_base import value_of
from shadegrad.testing.arguments import Arguments
from shadegrad.testing.dispatches.record import HEADER_WORDS, Watch
from shadegrad.testing.dispatches.watch_spirv import watched_spirv
from shadegrad.testing.dispatches.watch_wgsl import watched_wgsl
from shadegrad.testing.guarded import POISON

_RECORD = "shadegrad_record"


def dispatches(plan: OpPlan) -> dict[int, Stage]:
    """The stages that run a user's whole shader, by their places in the plan."""
    return {at: stage for at, stage in enumerate(plan.stages) if stage.shader.module}


def with_stage(plan: OpPlan, at: int, stage: Stage) -> OpPlan:
    return plan._replace(stages=(*plan.stages[:at], stage, *plan.stages[at + 1 :]))


def with_count(plan: OpPlan, at: int, axis: int, count: int) -> OpPlan:
    """With another number of workgroups on one axis of one dispatch."""
    (launch,) = plan.stages[at].launches
    x, y, z = (count if each == axis else n for each, n in enumerate(launch.grid))
    return with_stage(plan, at, plan.stages[at]._replace(launches=(launch.with_grid((x, y, z)),)))


def grid_text(grid: Grid) -> str:
    return str(grid[0]) if grid[1:] == (1, 1) else " x ".join(map(str, grid[: 2 + (grid[2] > 1)]))


@lru_cache(maxsize=256)
def _watched(shader: Shader, watch: Watch) -> Shader:
    module = shader.module
    assert module
    code = watched_wgsl(module, watch) if isinstance(module.code, str) else watched_spirv(module, watch)
    record = Buffer(_RECORD, "update", (Type("array<u32>", 4, Type("u32", 4), 0, 4),), False)
    return shader._replace(
        module=module._replace(code=code, buffers=(*module.buffers, record)),
        bindings=(*shader.bindings, Binding(_RECORD, I32, "update", (), (), False)),
    )


class Runs:
    def __init__(self, device: Device, arguments: Arguments) -> None:
        self.device, self.arguments, self._inspector = device, arguments, Inspector(device)

    def values(self, plan: OpPlan, views: Sequence[View], poison: int = POISON) -> list[Array]:
        """What the views hold after the plan, whose new storage starts with `poison` in every byte."""
        return self._run(plan._replace(outputs=tuple(views)), poison, -1)

    def can_watch(self, stage: Stage) -> bool:
        return len(stage.shader.bindings) < self._inspector.real_limits.storage_buffers

    def record(self, plan: OpPlan, at: int, watch: Watch) -> tuple[Array, Array]:
        """What one dispatch notes: the first words of each of its buffers, and then all their bits."""
        stage = plan.stages[at]
        (launch,), buffers = stage.launches, len(stage.views)
        elements = [w.size // each.stride for w, each in zip(launch.windows, _buffers(stage), strict=True)]
        rows = HEADER_WORDS + (max(elements) // 32 + 1) * (watch == "touches")
        view = View(I32, (rows * buffers,), (1,), slot=len(self.arguments.inputs) + len(plan.slots))
        launch = launch._replace(windows=(*launch.windows, Window(view.slot, 0, 0, 4 * view.size)))
        stage = stage._replace(
            shader=_watched(stage.shader, watch), views=(*stage.views, view), launches=(launch,)
        )
        watched = OpPlan((*plan.slots, Slot(view, buffer_sizes(view))), (*plan.stages[:at], stage), (view,))
        words = self._run(watched, POISON, view.slot)[0].view(np.uint32)
        return words[: HEADER_WORDS * buffers].reshape(buffers, -1), words[HEADER_WORDS * buffers :]

    def _run(self, plan: OpPlan, poison: int, zeroed: int) -> list[Array]:
        def allocate(slot: Slot) -> Storage:
            sizes, fill = buffer_sizes(slot.view), 0 if slot.view.slot == zeroed else poison
            return self._inspector.store(sizes, np.full(sum(sizes), fill, np.uint8))

        inputs = [value_of(each).storage for each in self.arguments.tensors(self.device).values()]
        runner = PlanRunner(self.device, plan, inputs)
        return [each.numpy() for each in runner.results(runner.run(allocate)) if each is not None]


def _buffers(stage: Stage) -> tuple[Buffer, ...]:
    return stage.shader.module.buffers if stage.shader.module else ()


def same_bits(a: Array, b: Array) -> Array:
    """For each element. NaNs count as equal, and -0 as other than 0."""
    unsigned = f"u{a.dtype.itemsize}"
    return np.asarray(a.view(unsigned) == b.view(unsigned))
