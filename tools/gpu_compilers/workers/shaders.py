"""The worker of `check`. Its items are the distinct shaders of the four modes of `test-ops`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import shadegrad as sg
from shadegrad.core.errors import LimitError
from shadegrad.core.launch import Stage, labels
from shadegrad.runtime.backends.vulkan.instance import shared_instance
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.testing import runner
from shadegrad.testing.arguments import Arguments, plan_case, precision_for
from shadegrad.testing.gradients import results_with_gradients, run_both_ways

from ..children import Json
from .serving import Items, serve
from .stages import chosen_ops, compiled, launched, open_mock, stages_of


def start(request: Json) -> tuple[Json, Items]:
    device, opening = open_mock()
    shaders, items = {}, {}
    for job, stage in _uses(device, chosen_ops(request), request["modes"]):
        key = hashlib.sha256(repr(stage.shader).encode()).hexdigest()[:16]
        if key not in items:
            items[key] = partial(_compile, device, stage, request["spills"])
            shaders[key] = {
                "kernel": labels("", stage)[0].kernel,
                "case": f"{job.op.name}({job.params})",
                "matrices": bool(stage.shader.matrices),
            }
    device.synchronize()
    shared_instance().raise_complaints()
    return opening | {"shaders": shaders, "validated": request["validate"]}, items


def _uses(device: Device, ops: Sequence[Op], modes: Sequence[str]) -> Iterator[tuple[runner.Job, Stage]]:
    for mode in modes:
        for job in runner.jobs(mode, ops):
            # The target lacks the schedule, or the case is beyond its limits.
            with suppress(LimitError):
                stages = launched(plan_case(job.op, job.case, device.limits, job.schedule).stages)
                if mode == "grad":
                    stages += _gradient_stages(device, job)
                yield from ((job, stage) for stage in stages)


def _gradient_stages(device: Device, job: runner.Job) -> list[Stage]:
    """Only the tape knows which kernels a gradient takes."""
    plan = plan_case(job.op, job.case, device.limits, job.schedule)

    def both_ways() -> None:
        results = results_with_gradients(job.op, plan)
        grads = {index: sg.zeros(view.shape, view.dtype) for index, view in results.items()}
        run_both_ways(job.op, job.case.options, plan, Arguments(job.op, job.case).tensors(device), grads)

    forced = sg.schedule(job.schedule) if job.schedule else nullcontext()
    with forced, sg.precision(precision_for(job.schedule)):
        return stages_of(device, both_ways)


def _compile(device: Device, stage: Stage, spills: bool) -> Json:
    complaints = shared_instance().complaints
    complaints.clear()
    kernel = compiled(device, stage)
    statistics = kernel.statistics if spills else None
    return {"messages": list(dict.fromkeys(complaints)), "spills": statistics and statistics.spills}


if __name__ == "__main__":
    serve(start)
