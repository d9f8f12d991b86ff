"""Runs a plan with its new storage poisoned and guarded, so that a missed or stray store shows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import Array, DType
from shadegrad.core.integers import round_up
from shadegrad.core.launch import Window
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import buffer_sizes
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.inspection import Inspector, PlanRunner
from shadegrad.runtime.tensor_base import value_of
from shadegrad.testing.arguments import Arguments, as_stored, widen
from shadegrad.testing.compare import Deviation, nmse

GUARD_BYTES = 1024
POISON = 0xFF
"""All ones is NaN in every float type."""


class Fault(Exception):
    """A check found a kernel or a plan to be wrong."""

    def __init__(self, problem: str, picture: str = "") -> None:
        super().__init__(problem)
        self.picture = picture


class Output(NamedTuple):
    values: Array
    dtype: DType


def poisoned(device: Device, sizes: list[int]) -> Storage:
    return Inspector(device).store(sizes, np.full(sum(sizes), POISON, np.uint8))


def run_guarded(device: Device, plan: OpPlan, arguments: Arguments) -> list[Output | None]:
    """The plan's results. Raises `Fault` if it stored anything outside them."""
    uploaded = [placed.upload(device) for placed in arguments.inputs.values()]
    inspector = Inspector(device)
    real = inspector.real_limits
    room = min(real.binding_bytes, real.buffer_bytes) - GUARD_BYTES - 16
    sizes = {slot.view.slot: buffer_sizes(slot.view) for slot in plan.slots if not slot.error_flag}
    guarded = {
        slot: [round_up(n, 16) + GUARD_BYTES * (n <= room) for n in each] for slot, each in sizes.items()
    }

    def reach_guard(window: Window) -> Window:
        # Drivers drop stores past a binding's end, and would so hide them.
        if window.slot not in guarded:
            return window
        left = guarded[window.slot][window.buffer] - window.offset
        return window._replace(size=min(window.size + GUARD_BYTES, left, max(room, window.size)) // 16 * 16)

    inputs = [value_of(parent).storage for parent, _ in uploaded]
    runner = PlanRunner(device, _map_windows(plan, reach_guard), inputs)
    storages = runner.run(lambda slot: poisoned(device, guarded[slot.view.slot]))
    device.synchronize()

    for slot, data_sizes in sizes.items():
        starts = np.cumsum([0, *guarded[slot]]).tolist()
        for start, size, end in zip(starts, data_sizes, starts[1:], strict=False):
            if (inspector.download(storages[slot], start + size, end) != POISON).any():
                raise Fault("the guard band after an output was overwritten")
        storages[slot].sizes = data_sizes
    for slot in runner.changed_inputs:
        name, placed = list(arguments.inputs.items())[slot]
        after = widen(uploaded[slot][0].numpy())
        placed.inside(after)[...] = placed.values
        if not np.array_equal(after, placed.parent, equal_nan=True):
            raise Fault(f"elements outside the view {name} were overwritten")
    return [None if each is None else Output(each.numpy(), each.dtype) for each in runner.results(storages)]


def run_beside_reference(
    device: Device, plan: OpPlan, arguments: Arguments
) -> list[tuple[int, Output, Array]]:
    """Each result with its position and what it should be."""
    outputs, expected = run_guarded(device, plan, arguments), arguments.expected()
    if [output is None for output in outputs] != [want is None for want in expected]:
        raise Fault(
            f"the op gives {len(outputs)} results and its reference {len(expected)}, or not the same ones"
        )
    pairs = []
    for index, (output, want) in enumerate(zip(outputs, expected, strict=True)):
        if output is not None:
            if output.values.shape != np.shape(want):
                raise Fault(
                    f"result {index} has shape {output.values.shape}, and the reference {np.shape(want)}"
                )
            pairs.append((index, output, as_stored(want, output.dtype) if output.dtype.quantized else want))
    return pairs


def deviations(device: Device, plan: OpPlan, arguments: Arguments, rounding: float) -> list[Deviation]:
    """Of each result. `rounding` is the NMSE that the schedule may add."""
    return [
        Deviation(f"result {index}", nmse(got.values, want), arguments.op.tolerance(got.dtype) + rounding)
        for index, got, want in run_beside_reference(device, plan, arguments)
    ]


def _map_windows(plan: OpPlan, change: Callable[[Window], Window]) -> OpPlan:
    """A whole shader keeps its windows, since it may ask for their lengths."""
    stages = [
        stage
        if stage.shader.module
        else stage._replace(
            launches=tuple(x._replace(windows=tuple(map(change, x.windows))) for x in stage.launches)
        )
        for stage in plan.stages
    ]
    return plan._replace(stages=tuple(stages))
