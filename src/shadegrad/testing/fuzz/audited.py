"""Layer 2: runs the real kernels with accessors that check every index and count every store."""

import math
from collections.abc import Iterator

import numpy as np

from shadegrad.core.dtypes import I32, Array
from shadegrad.core.launch import Binding, Launch, Stage, Window
from shadegrad.core.limits import UNLIMITED
from shadegrad.core.planner import OpPlan, Slot
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.inspection import Inspector, PlanRunner
from shadegrad.runtime.tensor_base import value_of
from shadegrad.shaders.audit import (
    ELEMENT_WORDS,
    FAULTS,
    GROUPS_WORD,
    HEADER_WORDS,
    SHADOW_WORDS,
    STEPS_WORD,
    STRAY_WORD,
    WATCHED_GROUPS,
)
from shadegrad.testing.arguments import Arguments
from shadegrad.testing.fuzz.picture import coverage
from shadegrad.testing.guarded import Fault, poisoned

_LONGEST_GUESS = 1 << 16
_PROBLEMS = {
    "load": "a load from {} is out of range",
    "store": "a store to {} is out of range",
    "owner": "two lanes use one element of {}, and neither can wait for the other",
    "shared_range": "an index into the shared array {} is out of range",
    "shared_race": "lanes race on the shared array {}: a barrier is missing",
    "shared_unset": "the shared array {} is read before it is stored: a barrier or a store is missing",
}


def _counted(stage: Stage, launch: Launch) -> Iterator[tuple[Binding, tuple[int, ...]]]:
    """The outputs whose stores are counted, with their shapes in this launch."""
    lengths = {axis: length for axis, (_, length) in zip(stage.shader.axes, launch.box, strict=True)}
    for binding in stage.shader.bindings:
        if binding.access in ELEMENT_WORDS:
            yield binding, tuple(lengths[axis] for axis in binding.batch + binding.axes)


def _words(stage: Stage, launch: Launch) -> int:
    shadows = min(launch.groups, WATCHED_GROUPS) * SHADOW_WORDS * sum(n for _, (_, n) in stage.shader.shared)
    return (
        HEADER_WORDS
        + launch.groups
        + sum(math.prod(shape) * ELEMENT_WORDS[each.access] for each, shape in _counted(stage, launch))
        + shadows
    )


def audit(device: Device, plan: OpPlan, arguments: Arguments) -> None:
    inspector = Inspector(device)
    inspector.release_audited()
    storages = [value_of(tensor).storage for tensor in arguments.tensors(device).values()]
    inputs, slots, stages = len(storages), list(plan.slots), []
    records: dict[int, tuple[Stage, Launch]] = {}
    # Where a driver ends loops after so many iterations, the audit must not use up the kernel's.
    may_loop = "audit_may_loop", inspector.real_limits.loop_steps == UNLIMITED
    for stage in plan.stages:
        if stage.shader.module:
            stages.append(stage)
            continue
        launches = []
        for launch in stage.launches:
            view = View(I32, (_words(stage, launch),), (1,), slot=inputs + len(slots))
            slots.append(Slot(view, buffer_sizes(view)))
            records[view.slot] = stage, launch
            launches.append(
                launch._replace(windows=(*launch.windows, Window(view.slot, 0, 0, 4 * view.size)))
            )
        shader = stage.shader._replace(audit=True, constants=(*stage.shader.constants, may_loop))
        stages.append(stage._replace(shader=shader, launches=tuple(launches)))

    def allocate(slot: Slot) -> Storage:
        view = slot.view
        if view.slot not in records:
            return poisoned(device, buffer_sizes(view))
        words = np.zeros(view.size, np.uint32)
        words[GROUPS_WORD] = records[view.slot][1].groups
        return inspector.store([words.nbytes], words.view(np.uint8))

    storages = PlanRunner(device, OpPlan(tuple(slots), tuple(stages), plan.outputs), storages).run(allocate)
    device.synchronize()
    for slot, (stage, launch) in records.items():
        words = inspector.download(storages[slot], 0, storages[slot].sizes[0]).view(np.uint32)
        try:
            _inspect(stage, launch, words)
        except Fault as fault:
            raise Fault(f"{stage.shader.template}: {fault}", fault.picture) from None


def _store_counts(words: Array) -> Array:
    counts = np.zeros(len(words) + 3, np.uint32)
    for last in range(4):
        for step in range(last + 1):
            counts[step : step + len(words)] += words >> 8 * last & 0xFF
    return counts[: len(words)]


def _stray(stage: Stage, launch: Launch, words: Array) -> str:
    """Describes an access that is out of range, with indices counted from the start of the tensor."""
    shader = stage.shader
    number, stores = divmod(int(words[STRAY_WORD + 1]), 2)
    binding = shader.bindings[number - 1]
    halo = {axis: (before, after) for axis, before, after in binding.halo}
    indices, problems = [], []
    for axis, index in zip(binding.axes, words[STRAY_WORD + 2 :].view(np.int32).tolist(), strict=False):
        at = shader.axes.index(axis)
        (start, length), total = launch.box[at], stage.lengths[at]
        before, after = halo.get(axis, (0, 0))
        index += 0 if axis in shader.seams.global_axes else start
        indices.append(f"{axis}={index}")
        low, end = start - before, start + length + after
        if low <= index < end:
            continue
        valid = f"{low} to {end - 1}" if end > low else "nothing"
        problems.append(f"{axis} may be {valid}{f' in this launch, of {total}' if length < total else ''}")
        if index >= total:
            problems.append(f"guard the access with p.{axis}")
        elif binding.access != "read":
            problems.append("a workgroup may use only its own tile of an output")
        # A small negative index, or one in another launch, is how a stencil looks.
        if binding.access == "read" and -_LONGEST_GUESS < index < total:
            reach = max(before, start - index), max(after, index + 1 - start - length)
            problems.append(
                f"if the kernel reads neighbours, declare how far, here at least "
                f"read({binding.name}, ..., reach={{{axis!r}: {reach}}})"
            )
    problems = problems or [f"an access of four elements must start on a multiple of 4 in {binding.axes[-1]}"]
    return f"{'store' if stores else 'load'}_{binding.name}({', '.join(indices)}); {'; '.join(problems)}"


def _inspect(stage: Stage, launch: Launch, words: Array) -> None:
    shader = stage.shader
    for fault, bits in zip(FAULTS, words.tolist()[: len(FAULTS)], strict=True):
        if bits:
            names = (
                list(dict(shader.shared)) if fault.startswith("shared") else [b.name for b in shader.bindings]
            )
            problem = _PROBLEMS[fault].format(" and ".join(n for i, n in enumerate(names) if bits >> i & 1))
            raise Fault(f"{problem}: {_stray(stage, launch, words)}" if words[STRAY_WORD] else problem)
    if reduction := stage.kernel.reduction:
        declared = reduction.steps(min(launch.box[shader.axes.index(reduction.axis)][1], reduction.reach))
        if words[STEPS_WORD] > declared:
            raise Fault(
                f"a lane runs {words[STEPS_WORD]} loop iterations, but its Reduction declares {declared}"
            )
    at = HEADER_WORDS + launch.groups
    idle = 0 if stage.kernel.may_idle else int((words[HEADER_WORDS:at] == 0).sum())
    tiles = dict(zip(shader.axes, shader.tile, strict=False))
    picture = ""
    for binding, shape in _counted(stage, launch):
        step = ELEMENT_WORDS[binding.access]
        counts = _store_counts(words[at : at + math.prod(shape) * step : step]).reshape(shape)
        at += counts.size * step
        missed, doubled = int((counts == 0).sum()), int((counts > 1).sum())
        if counts.size and (missed or doubled or idle):
            axes = binding.batch + binding.axes
            picture = coverage(counts, axes, [tiles.get(axis, 1) for axis in axes], idle)
        if missed or doubled:
            raise Fault(
                f"of {counts.size} elements of {binding.name}, "
                f"{missed} are never stored and {doubled} more than once",
                picture,
            )
    if idle:
        raise Fault(f"{idle} of {launch.groups} workgroups store nothing", picture)
