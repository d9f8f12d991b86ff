"""Cuts a kernel's iteration space into launches that a device accepts. Every limit is applied here."""

import math
from typing import NamedTuple

from shadegrad.core.errors import LimitError
from shadegrad.core.integers import ceil_div, round_up
from shadegrad.core.kernel import LOOKED_UP, MAX_REACH
from shadegrad.core.launch import Box, Launch, Stage, Window, param_format, tables_bytes
from shadegrad.core.limits import Limits
from shadegrad.core.space import Space

MAX_INDEX = 1 << 30
"""Elements in a binding or along an axis of one launch; leaves kernels room to add in 32 bits."""
MAX_POSITION = (1 << 31) - 1
FLOPS_PER_BYTE = 8
"""What moving a byte adds to a launch's work."""
_MATRIX_SPEEDUP = 8
"""How many times faster a GPU's tensor cores are than the rate that its work budget assumes."""

Cut = tuple[int, int]
"""An axis, and the length of the first half."""


class LayoutError(LimitError):
    """No cut brings one operand's elements into a single binding."""

    def __init__(self, message: str, slot: int | None) -> None:
        super().__init__(message)
        self.slot = slot
        """The operand's storage if it is read-only, in which case a contiguous copy could replace it."""


class _Binding(NamedTuple):
    """A window, and the addresses in its storage of the first and the last element that it holds."""

    window: Window
    start: int
    high: int


class _Addressing:
    """How one operand's addresses follow from a box."""

    def __init__(self, space: Space, index: int, limits: Limits) -> None:
        binding, view = space.shader.bindings[index], space.views[index]
        self.name, self.view, self.empty = binding.name, view, 0 in view.shape
        axes = [space.shader.axes.index(axis) for axis in binding.batch + binding.axes]
        self.moving = [(axis, stride) for axis, stride in zip(axes, view.strides, strict=True) if stride]
        seams, strides = (
            space.shader.seams,
            dict(zip(binding.batch + binding.axes, view.strides, strict=True)),
        )
        halo = {axis: (before, after) for axis, before, after in binding.halo if seams.axes}
        if seams.entire and binding.access == "read":
            halo |= dict.fromkeys(strides.keys() & seams.global_axes, (MAX_POSITION, MAX_POSITION))
        self.halo = [
            (space.shader.axes.index(axis), space.length(axis), strides[axis], *reach)
            for axis, reach in halo.items()
        ]
        self.has_beyond = any(each.beyond == binding.name for each in space.shader.bindings)
        # Negative strides work as their unsigned complements.
        self.stride_words = [stride & 0xFFFFFFFF for stride in view.strides]
        self.read_slot = view.slot if binding.access == "read" else None
        self.looked_up = any(space.kernel.tiling.tile.get(axis) == LOOKED_UP for axis in binding.axes)
        self.last_axis, self.step = axes[-1] if axes else -1, binding.step
        # A binding starts where both the device's alignment and a block do.
        self.block, self.block_bytes = view.dtype.block, view.dtype.block_bytes
        self.grain = (
            math.lcm(max(16, limits.binding_alignment), self.block_bytes) // self.block_bytes * self.block
        )

    def locate(self, box: Box) -> tuple[int, int, int, int]:
        """The box's first, lowest and highest address, and how many elements it holds."""
        if self.empty:
            return 0, 0, 0, 0
        first, below, above, count = self.view.offset, 0, 0, 1
        for axis, stride in self.moving:
            start, length = box[axis]
            first += start * stride
            count *= length
            if stride > 0:
                above += (length - 1) * stride
            else:
                below += (length - 1) * stride
        return first, first + below, first + above, count

    def widen(self, box: Box, low: int, high: int) -> tuple[int, int]:
        """The box's lowest and highest address, with as much of its halo as the tensor has."""
        for axis, total, stride, before, after in () if self.empty else self.halo:
            start, length = box[axis]
            ends = -min(before, start) * stride, min(after, total - start - length) * stride
            low, high = low + min(ends), high + max(ends)
        return low, high

    def bind(self, buffer: int, low: int, high: int) -> _Binding:
        """Binds those addresses from `low` to `high` that lie in one buffer."""
        cut = self.view.cut
        base = buffer * cut
        if cut:
            low, high = max(low, base), min(high, base + cut - 1)
        start = low - (low - base) % self.grain
        size = round_up(ceil_div(high + 1 - start, self.block) * self.block_bytes, 16)
        offset = (start - base) // self.block * self.block_bytes
        return _Binding(Window(self.view.slot, buffer, offset, size), start, high)


class Splitter:
    def __init__(self, space: Space, limits: Limits) -> None:
        self.space, self.limits = space, limits
        self.kernel, self.shader = space.kernel, space.shader
        self.operands = [
            _Addressing(space, i, limits) for i, each in enumerate(self.shader.bindings) if not each.beyond
        ]
        accelerated = self.kernel.matrices and not limits.software
        self.flops = self.kernel.flops / (_MATRIX_SPEEDUP if accelerated else 1)
        self.parallel = len(self.shader.tile)
        reduction = self.kernel.reduction
        self.reduced = self.shader.axes.index(reduction.axis) if reduction else -1
        self.resumable = all(binding.access != "write" for binding in self.shader.bindings)
        self.steps = [1] * len(space.lengths)
        for operand in self.operands:
            if operand.step > 1:
                self.steps[operand.last_axis] = max(self.steps[operand.last_axis], operand.step)
        self.positions = [self.shader.axes.index(axis) for axis in self.shader.positions]
        self.pack = param_format(self.shader).pack
        self.whole: Box = tuple([(0, length) for length in space.lengths])

    def stage(self) -> Stage:
        launches: list[Launch] = []
        outputs = zip(self.operands, self.shader.bindings, strict=False)
        empty = [operand.empty for operand, binding in outputs if binding.access in ("write", "update")]
        if 0 not in self.space.lengths[: self.parallel] and not (empty and all(empty)):
            self._refuse_hopeless()
            # First halves go first, so a reduced axis is resumed in order.
            waiting = [self.whole]
            while waiting:
                box = waiting.pop()
                found = self._fit(box)
                if isinstance(found, Launch):
                    launches.append(found)
                    continue
                axis, at = found
                start, length = box[axis]
                waiting.append((*box[:axis], (start + at, length - at), *box[axis + 1 :]))
                waiting.append((*box[:axis], (start, at), *box[axis + 1 :]))
                if len(launches) + len(waiting) > self.limits.launches:
                    raise self._too_many("bindings")
        return Stage(self.kernel, self.shader, self.space.lengths, self.space.views, tuple(launches))

    def binds_at_once(self) -> bool:
        """Whether one launch could bind all of every operand, with room to spare for an error flag."""
        bound = [each.bind(0, *each.locate(self.whole)[1:3]) for each in self.operands if not each.view.cut]
        return (
            len(bound) == len(self.operands)
            and all(map(self._fits, bound))
            and sum(each.window.size for each in bound) + 16 <= self.limits.dispatch_bytes
        )

    def _fits(self, bound: _Binding) -> bool:
        return bound.window.size <= self.limits.binding_bytes and bound.high - bound.start < MAX_INDEX

    def _refuse_hopeless(self) -> None:
        limits, tiling = self.limits, self.kernel.tiling
        for need, have, what in (
            (tiling.workgroup, limits.invocations, "invocations in a workgroup"),
            (tiling.shared_bytes, limits.shared_bytes, "bytes of shared memory"),
            (len(self.shader.bindings), limits.storage_buffers, "storage buffers"),
        ):
            if need > have:
                raise LimitError(f"needs {need} {what}; the limit is {have}")
        for axis in self.shader.positions:
            if self.space.length(axis) > MAX_POSITION:
                raise LimitError(
                    f"has {self.space.length(axis)} {axis}; 32-bit indices end at {MAX_POSITION}"
                )
        largest = max(o.locate(self.whole)[3] // o.block * o.block_bytes for o in self.operands)
        for need_all, have, what in (
            (self.space.groups, limits.groups, "group count"),
            (self.flops, limits.work, "work budget"),
            (largest, min(limits.binding_bytes, limits.dispatch_bytes), "bindings"),
        ):
            if need_all > have * (limits.launches // 2):
                raise self._too_many(what)

    def _too_many(self, limit: str) -> LimitError:
        return LimitError(
            f"is too large for the device's {limit}: "
            f"one kernel makes at most {self.limits.launches} launches; call it on slices"
        )

    def _fit(self, box: Box) -> Launch | Cut:
        """The launch for a box, or where to cut it for the first limit that it exceeds."""
        limits, reduction = self.limits, self.kernel.reduction
        if limits.cuts_every_axis and box == self.whole and self._can_cut(box, self.reduced):
            # Before any other cut, since the parts of a split reduction share out each launch's elements.
            return self._halve(box, self.reduced)
        windows, addresses, moved = [], [], 0
        beyond: list[tuple[_Binding, _Binding]] = []
        for operand in self.operands:
            first, low, high, count = operand.locate(box)
            buffer, cut = 0, operand.view.cut
            if cut:
                buffer = low // cut
                if high // cut != buffer:
                    return self._cut_at_buffer(operand, box, (buffer + 1) * cut - low, high - low)
            if operand.halo:
                low, high = operand.widen(box, low, high)
            bound = second = operand.bind(buffer, low, high)
            if operand.has_beyond:
                if high // cut - low // cut > 1:
                    return self._shrink(operand, box, f"two buffers of {limits.buffer_bytes} bytes")
                other = low // cut + high // cut - buffer
                # Where the halo stays in the buffer, the second binding is a stand-in of one element.
                second = operand.bind(other, low, low if other == buffer else high)
                beyond.append((bound, second))
            if not (self._fits(bound) and self._fits(second)):
                return self._shrink(operand, box, f"the binding limit of {limits.binding_bytes} bytes")
            windows.append(bound.window)
            addresses.append(first - bound.start)
            if not operand.looked_up:
                moved += count * operand.block_bytes // operand.block

        windows += [second.window for _, second in beyond]
        if sum([window.size for window in windows]) > limits.dispatch_bytes:
            largest = max(range(len(self.operands)), key=lambda i: windows[i].size)
            limit = f"the limit of {limits.dispatch_bytes} bytes per dispatch"
            return self._shrink(self.operands[largest], box, limit)

        counts = [self.kernel.tiling.count(self.shader.axes[i], box[i][1]) for i in range(self.parallel)]
        groups = math.prod(counts)
        if groups > limits.groups:
            return self._halve_grid(box, counts)
        for axis, (_, length) in enumerate(box):
            if length > MAX_INDEX:
                return self._halve_or_refuse(box, axis, "32-bit indices")

        flops, reach = self.flops * self.kernel.unevenness, 0
        for axis in range(self.parallel):
            if self.shader.tile[axis] != LOOKED_UP:
                flops *= box[axis][1] / self.space.lengths[axis]
        if reduction:
            reach = min(box[self.reduced][1], reduction.reach)
            if reduction.steps(reach) > limits.loop_steps:
                limit = f"the driver's limit of {limits.loop_steps} loop iterations"
                return self._halve_or_refuse(box, self.reduced, limit)
            if reach > reduction.longest:
                return self._halve_or_refuse(box, self.reduced, f"sums of {reduction.longest} elements")
            flops *= reach / max(1, min(self.space.lengths[self.reduced], reduction.reach))
        work = flops + moved * FLOPS_PER_BYTE
        if work > limits.work:
            # Shorter loops keep the device occupied, where fewer groups would not.
            shorten = groups < 2 * limits.busy_groups and reach > 1024 and reach == box[self.reduced][1]
            if groups > 1 and not (shorten and self._can_cut(box, self.reduced)):
                return self._halve_grid(box, counts)
            return self._halve_or_refuse(box, self.reduced, f"the work budget of {limits.work} FLOPs")
        if limits.cuts_every_axis and not any(start for start, _ in box):
            # Only the first launch is cut again, so each axis adds one launch.
            for axis, extent in enumerate(box):
                if extent == self.whole[axis] and self._can_cut(box, axis):
                    return self._halve(box, axis)
        return Launch(box, groups, tuple(windows), self._params(box, counts, addresses, beyond), work)

    def _params(
        self, box: Box, counts: list[int], addresses: list[int], beyond: list[tuple[_Binding, _Binding]]
    ) -> bytes:
        values: list[float] = [*[length for _, length in box], *counts]
        # Indices that are the tensor's already need no base.
        based = self.shader.seams.global_axes
        values += [0 if self.shader.axes[axis] in based else box[axis][0] for axis in self.positions]
        values.append(self.reduced >= 0 and box[self.reduced][0] > 0)
        for operand, address in zip(self.operands, addresses, strict=True):
            values.append(address)
            values += operand.stride_words
        values += [(bound.start - second.start) & 0xFFFFFFFF for bound, second in beyond]
        values += self.kernel.params.values()
        surroundings = [self._surroundings(box, axis) for axis in self.shader.seams.axes]
        values += [start for start, _ in surroundings] + [total for _, total in surroundings]
        values += [bound.high + 1 - bound.start for bound, _ in beyond]
        return self.pack(*values) + tables_bytes(self.shader.tables)

    def _surroundings(self, box: Box, axis: str) -> tuple[int, int]:
        """Where a box starts on an axis, and the axis's length. A local axis is cropped to fit 32 bits."""
        (start, length), total = box[self.shader.axes.index(axis)], self.space.length(axis)
        if axis in self.shader.seams.global_axes:
            return start, total
        before = min(start, MAX_REACH)
        return before, before + min(total - start, length + MAX_REACH)

    def _can_cut(self, box: Box, axis: int) -> bool:
        allowed = 0 <= axis < self.parallel or (axis >= 0 and axis == self.reduced and self.resumable)
        return allowed and box[axis][1] > self.steps[axis]

    def _halve(self, box: Box, axis: int) -> Cut:
        length, step = box[axis][1], self.steps[axis]
        tile = math.lcm(self.shader.tile[axis] if axis < self.parallel else 64, step)
        unit = tile if length > tile else step
        return axis, ceil_div(length, unit) // 2 * unit

    def _halve_or_refuse(self, box: Box, axis: int, limit: str) -> Cut:
        if not self._can_cut(box, axis):
            raise LimitError(f"cannot be cut to fit {limit}")
        return self._halve(box, axis)

    def _halve_grid(self, box: Box, counts: list[int]) -> Cut:
        axis = next((axis for axis, count in enumerate(counts) if count > 1 and self._can_cut(box, axis)), -1)
        return self._halve_or_refuse(box, axis, f"the limit of {self.limits.groups} workgroups")

    def _shrink(self, operand: _Addressing, box: Box, limit: str) -> Cut:
        """Halves the axis that adds most to the size of an operand's binding."""
        spans = [
            (abs(s) * (box[axis][1] - 1), axis) for axis, s in operand.moving if self._can_cut(box, axis)
        ]
        if not spans:
            raise LayoutError(f"cannot cut {operand.name} to fit {limit}", operand.read_slot)
        return self._halve(box, max(spans)[1])

    def _cut_at_buffer(self, operand: _Addressing, box: Box, to_end: int, span: int) -> Cut:
        """Cuts before the first slice that reaches the buffer's end, `to_end` past the lowest address."""
        pitch, axis, stride = max((abs(s), axis, s) for axis, s in operand.moving if box[axis][1] > 1)
        if not self._can_cut(box, axis):
            raise LayoutError(
                f"cannot cut {operand.name} to fit the buffer limit of {self.limits.buffer_bytes} bytes",
                operand.read_slot,
            )
        length, step = box[axis][1], self.steps[axis]
        below = max(1, ceil_div(to_end - (span - pitch * (length - 1)), pitch))
        at = below if stride > 0 else length - below
        return axis, min(max(step, at // step * step), length - step)
