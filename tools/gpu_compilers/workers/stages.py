"""Opens the mock, finds the kernels that a call would launch, and compiles them one at a time."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import shadegrad as sg
from shadegrad.cli import selection
from shadegrad.core.launch import Stage
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.kernels import CompiledKernel
from shadegrad.runtime.executors.current import using
from shadegrad.runtime.executors.recording import Recorder
from shadegrad.runtime.inspection import Inspector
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
    with using(recorder := Recorder(device)):
        call()
    return launched(stage for each in recorder.calls for stage in each.plan.stages)


def compiled(device: Device, stage: Stage) -> CompiledKernel:
    return Inspector(device).compiled(stage)
