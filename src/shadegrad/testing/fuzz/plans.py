"""Layer 1: checks a plan with no device, reading each launch's parameters as its shader would."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from shadegrad.core.launch import Launch, Stage, param_format
from shadegrad.core.limits import Limits
from shadegrad.core.planner import OpPlan
from shadegrad.core.view import View
from shadegrad.testing.fuzz.picture import coverage
from shadegrad.testing.guarded import Fault

_LARGEST_PICTURE = 1 << 22


def check_plan(plan: OpPlan, inputs: Sequence[View], limits: Limits) -> None:
    """`inputs` are the fresh views of the inputs' whole storages."""
    storages = dict(enumerate(inputs)) | {slot.view.slot: slot.view for slot in plan.slots}
    unwritten = {slot.view.slot: _nbytes(slot.view) for slot in plan.slots if not slot.error_flag}
    _check_empty_grids(plan, len(inputs))
    if any(stage.shader.module for stage in plan.stages):
        # Only running a whole shader shows what it stores, and its planning has checked the limits.
        unwritten.clear()
    for stage in plan.stages:
        if not stage.launches or stage.shader.module:
            continue
        name = stage.shader.template
        try:
            _check_shader(stage, limits)
            for launch in stage.launches:
                values = param_format(stage.shader).unpack_from(launch.params)
                _check_grid(stage, launch, values, limits)
                _check_bindings(stage, launch, values, storages, limits)
            _check_partition(stage)
        except Fault as fault:
            raise Fault(f"{name}: {fault}", fault.picture) from None
        for binding, view in zip(stage.shader.bindings, stage.views, strict=True):
            if view.slot in unwritten and view.size:
                if binding.access == "read" and unwritten[view.slot] > 0:
                    raise Fault(f"{name}: reads {binding.name} before all of it is stored")
                if binding.access == "write":
                    unwritten[view.slot] -= _nbytes(view)
                elif binding.access != "read":
                    unwritten[view.slot] -= min(_nbytes(view), unwritten[view.slot])
    for slot, left in unwritten.items():
        if left:
            storage = storages[slot]
            problem = f"{left} bytes never" if left > 0 else f"{-left} bytes twice"
            raise Fault(
                f"kernels store {problem} in a new {storage.dtype}{list(storage.shape)}",
                _stores(plan, storage),
            )


def _check_empty_grids(plan: OpPlan, inputs: int) -> None:
    """A new result that only a dispatch of no workgroups would store."""
    stored = {slot for stage in plan.stages if stage.launches for slot in stage.written_slots}
    for stage in plan.stages:
        for index, view in enumerate(plan.outputs if stage.shader.module else ()):
            if view and view.size and view.slot >= inputs and view.slot in stage.written_slots - stored:
                axes = [f"axis {axis}" for axis in range(view.ndim)]
                raise Fault(
                    f"{stage.shader.template}: a grid of 0 missed {view.size} of {view.size} elements of "
                    f"result {index}: they are never stored",
                    coverage(np.broadcast_to(np.int8(0), view.shape), axes, [1] * view.ndim)
                    if view.size <= _LARGEST_PICTURE
                    else "",
                )


def _nbytes(view: View) -> int:
    return view.dtype.nbytes(view.size)


def _stores(plan: OpPlan, storage: View) -> str:
    """A picture of how often kernels store each element of a storage."""
    if storage.size > _LARGEST_PICTURE or storage.dtype.quantized:
        return ""
    counts = np.zeros(storage.size, np.int32)
    for stage in plan.stages:
        for binding, view in zip(stage.shader.bindings, stage.views, strict=True):
            if view.slot == storage.slot and binding.access != "read":
                steps = np.ix_(*(np.arange(n) * s for n, s in zip(view.shape, view.strides, strict=True)))
                np.add.at(counts, view.offset + sum(steps), 1)
    return coverage(
        counts.reshape(storage.shape), [f"axis {i}" for i in range(storage.ndim)], [1] * storage.ndim
    )


def _within(need: float, limit: int, what: str) -> None:
    if need > limit:
        raise Fault(f"{need} {what}; the limit is {limit}")


def _check_shader(stage: Stage, limits: Limits) -> None:
    _within(stage.shader.workgroup, limits.invocations, "invocations")
    tables = sum(each.nbytes for each in stage.shader.staged_tables)
    _within(stage.kernel.tiling.shared_bytes + tables, limits.shared_bytes, "bytes of shared memory")
    _within(len(stage.shader.bindings), limits.storage_buffers, "storage buffers")


def _check_grid(stage: Stage, launch: Launch, values: Sequence[int], limits: Limits) -> None:
    shader = stage.shader
    lengths, counts = (
        values[: len(shader.axes)],
        values[len(shader.axes) : len(shader.axes) + len(shader.tile)],
    )
    needed = 1
    for axis, tile in enumerate(shader.tile):
        # Said without a division, so that it shares no mistake with the planner.
        if not (counts[axis] - 1) * tile < launch.box[axis][1] <= counts[axis] * tile:
            problem = f"{counts[axis]} tiles of {tile} for {launch.box[axis][1]} {shader.axes[axis]}"
            raise Fault(problem, _grid_picture(stage, launch, counts))
        needed *= counts[axis]
    if launch.groups != needed:
        raise Fault(f"{launch.groups} workgroups for {needed} tiles", _grid_picture(stage, launch, counts))
    if list(lengths) != [length for _, length in launch.box]:
        raise Fault(f"the shader is told {lengths} for the box {launch.box}")
    _within(max(lengths, default=0), 2**31 - 1, "elements on an axis")
    _within(launch.groups, limits.groups, "workgroups")
    _within(launch.work, limits.work, "FLOPs of work")
    if reduction := stage.kernel.reduction:
        reach = min(lengths[shader.axes.index(reduction.axis)], reduction.reach)
        _within(reduction.steps(reach), limits.loop_steps, "loop iterations")


def _check_bindings(
    stage: Stage, launch: Launch, values: Sequence[int], storages: Mapping[int, View], limits: Limits
) -> None:
    shader = stage.shader
    box = dict(zip(shader.axes, launch.box, strict=True))
    at = len(shader.axes) + len(shader.tile) + len(shader.positions) + 1
    _within(sum([window.size for window in launch.windows]), limits.dispatch_bytes, "bytes bound at once")
    for binding, view, window in zip(shader.bindings, stage.views, launch.windows, strict=True):
        block, block_bytes = view.dtype.block, view.dtype.block_bytes
        low = high = offset = values[at]
        wanted = view.offset
        for axis, true_stride in zip(binding.batch + binding.axes, view.strides, strict=True):
            at += 1
            start, length = box[axis]
            wanted += start * true_stride
            if length > 1 and true_stride:
                stride = values[at] - (values[at] >> 31 << 32)
                if stride != true_stride:
                    raise Fault(
                        f"the stride of {binding.name} along {axis} wraps: {true_stride} arrives as {stride}"
                    )
                low, high = (
                    (low, high + stride * (length - 1)) if stride > 0 else (low + stride * (length - 1), high)
                )
        at += 1
        if (
            window.size > limits.binding_bytes
            or window.size <= 0
            or window.size % 4
            or window.offset % limits.binding_alignment
        ):
            raise Fault(
                f"{binding.name} is bound as {window}; "
                f"the limit is {limits.binding_bytes}, aligned to {limits.binding_alignment}"
            )
        if 0 in view.shape or binding.beyond:
            continue
        storage = storages[view.slot]
        total, cut = _nbytes(storage), storage.dtype.nbytes(storage.cut)
        buffer = min(cut, total - window.buffer * cut) if cut else total
        if (
            window.offset % block_bytes
            or (window.buffer * cut + window.offset) // block_bytes * block + offset != wanted
        ):
            raise Fault(f"{binding.name} does not start at its element {wanted}")
        if low < 0 or (high // block + 1) * block_bytes > window.size or high >= 2**31:
            raise Fault(f"{binding.name} is reached from {low} to {high}, outside its binding or 32 bits")
        if window.offset + window.size > buffer + 15 or buffer > limits.buffer_bytes:
            raise Fault(f"{binding.name} is bound as {window} in a buffer of {buffer} bytes")


def _check_partition(stage: Stage) -> None:
    """Boxes tile a space exactly when their corners, counted with signs, cancel to its own corners."""
    whole = tuple([(0, length) for length in stage.lengths])
    boxes = [launch.box for launch in stage.launches]
    if boxes == [whole]:
        return
    cut = [axis for axis, extent in enumerate(whole) if any(box[axis] != extent for box in boxes)]
    signs = [math.prod(each) for each in itertools.product((1, -1), repeat=len(cut))]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
        ends = [(box[axis][0], box[axis][0] + box[axis][1]) for axis in cut]
        for corner, sign in zip(itertools.product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    if any(corners.values()):
        picture = ""
        if math.prod(stage.lengths[axis] for axis in cut) <= _LARGEST_PICTURE:
            counts = np.zeros([stage.lengths[axis] for axis in cut], np.int32)
            for box in boxes:
                counts[tuple(slice(box[axis][0], sum(box[axis])) for axis in cut)] += 1
            picture = coverage(counts, [stage.shader.axes[axis] for axis in cut], [1] * len(cut))
        raise Fault("its launches leave a gap or overlap", picture)


def _grid_picture(stage: Stage, launch: Launch, counts: Sequence[int]) -> str:
    """Plays the shader's prelude for every workgroup."""
    shader = stage.shader
    lengths = [length for _, length in launch.box[: len(shader.tile)]]
    tiles = [len(range(0, length, tile)) for length, tile in zip(lengths, shader.tile, strict=True)]
    if not tiles or max(launch.groups, math.prod(tiles)) > _LARGEST_PICTURE:
        return ""
    rest, places = np.arange(launch.groups), []
    for count in reversed(counts[1:]):
        rest, place = np.divmod(rest, max(1, count))
        places.append(place)
    coordinates = np.stack([rest, *reversed(places)])
    inside = (coordinates < np.array(tiles)[:, None]).all(0)
    stored = np.zeros(tiles, np.int32)
    np.add.at(stored, tuple(coordinates[:, inside]), 1)
    names = [f"tiles of {tile} {axis}" for axis, tile in zip(shader.axes, shader.tile, strict=False)]
    return coverage(stored, names, [1] * len(tiles), int((~inside).sum()))
