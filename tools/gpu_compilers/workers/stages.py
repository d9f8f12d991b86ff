"""Opens the mock, finds the kernels that a call would launch, and compiles them one at a time."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import shadegrad as sg
from shadegrad.cli import selection
from shadegrad.core.launch import Stage
from shadegrad.core.planner import OpPlan
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.op import Op

from ..children import Json


def open_mock() -> tuple[Device, Json]:
    device = sg.device()
    if device.kind == "software":
        sys.exit(f"{device.name} was opened in place of the mock")
    device.synchronize()
    return device, {"device": device.name.strip(), "driver": device.driver}


def chosen_ops(request: Json) -> list[Op]:
    return selection.ops(request["ops"], [Path(file) for file in request["load"]])


def launched(stages: Iterable[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.launches]


def stages_of(device: Device, call: Callable[[], object]) -> list[Stage]:
    """Nothing is compiled or queued meanwhile."""
    with mock.patch.object(device._connection, "_steps", return_value=[]) as steps:
        try:
            call()
        finally:
            # These plans have no steps, and would hide the kernels of a later call.
            device._plans.clear()
    return launched(each.args[0] for each in steps.call_args_list)


def compiled(device: Device, stage: Stage) -> CompiledKernel:
    device._connection.prepare(OpPlan((), (stage,), ()), 0)
    return device._connection.kernels[stage.shader]
