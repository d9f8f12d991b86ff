"""Plans recorded calls again, for other limits than those of the device that they were recorded on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from shadegrad.core.dtypes import F32, RAW8
from shadegrad.core.errors import CaptureError, LimitError
from shadegrad.core.executable import Executable
from shadegrad.core.integers import ceil_div
from shadegrad.core.limits import Limits
from shadegrad.core.planner import Target
from shadegrad.core.profiles import profile
from shadegrad.core.view import BUFFER_GRAIN, View, buffer_sizes, dense_strides, fresh_view
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.dry import Placeholder
from shadegrad.runtime.graph import Call, Graph, Value, Virtual
from shadegrad.runtime.lowering.lower import Lowered, lower
from shadegrad.runtime.passes.pipeline import optimise
from shadegrad.runtime.registry import BUILT_IN

_FEATURES = frozenset({"vector_loads", "mask_skipping", "fusion"})
"""Those that need nothing of a device. A browser's driver cannot be probed for faults, as ours are."""


def browser_limits(name: str) -> Limits:
    """A profile's sizes, with none of its optional features."""
    limits = profile(name)
    return replace(
        limits,
        features=limits.features & _FEATURES,
        binding_alignment=BUFFER_GRAIN,
        subgroup_size=0,
        matrix_unit=None,
    )


class Replanning:
    """Tensors keep their bytes, and so their strides. Only where they are cut into buffers changes."""

    def __init__(
        self,
        limits: Limits,
        calls: Sequence[Call],
        constants: Mapping[Storage, bytes],
        inputs: Sequence[Value],
        results: Sequence[Value],
    ) -> None:
        """`calls` are not yet fused, since what can be fused depends on the limits."""
        self._limits = limits
        self._views: defaultdict[Storage, dict[View, None]] = defaultdict(dict)
        for value in (*inputs, *results, *(v for call in calls for v in (*call.made, *call.inputs.values()))):
            self._views[value.storage][value.view] = None
        self._homes: dict[Storage, tuple[Storage, int]] = {}
        """For each recorded storage, the new one and the bytes at which that is cut."""
        self._planner = Graph(limits, (), ())
        """Makes the calls, and shares a plan among equal ones."""
        self._calls: list[Call] = []
        self._overwritten: set[Storage] = set()
        """Each run writes all of them first. Those of an inlined plan may hold any old bytes now."""
        for value in inputs:
            self._settle(value.storage, value.view)
        for call in calls:
            self._add(call)
        self.inputs = [self._moved(each) for each in inputs]
        self.results = [self._readable(self._moved(each)) for each in results]

        kept = dict.fromkeys(each.storage for each in self.results if type(each.storage) is Virtual)
        graph = Graph(limits, [each.storage for each in self.inputs], list(kept))
        graph.constants = {self._homes[old][0]: data for old, data in constants.items() if old in self._homes}
        graph.splice(0, 0, self._calls)
        optimise(graph)
        self.lowered: Lowered = lower(graph)
        _check_bindings(self.lowered.executable)

    @property
    def externals(self) -> dict[Storage, Storage]:
        """For each new storage that starts with the values of a tensor on the device, that tensor's."""
        real = ((new, old) for old, (new, _) in self._homes.items() if type(old) is not Virtual)
        return {new: old for new, old in real if old not in self._overwritten}

    def _settle(self, storage: Storage, whole: View) -> None:
        """Gives it a new storage, which is cut as a fresh tensor of this shape would be."""
        if storage not in self._homes:
            cut = whole.dtype.nbytes(fresh_view(whole.shape, whole.dtype, self._limits).cut)
            sizes = buffer_sizes(View(RAW8, (sum(storage.sizes),), (1,), 0, cut))
            self._homes[storage] = (Virtual if type(storage) is Virtual else Placeholder)(sizes), cut

    def _moved(self, value: Value) -> Value:
        if value.storage not in self._homes:
            self._settle(value.storage, _whole(value.storage, self._views[value.storage]))
        (storage, cut), dtype = self._homes[value.storage], value.dtype
        return Value(storage, value.view._replace(cut=cut // dtype.block_bytes * dtype.block))

    def _add(self, call: Call) -> None:
        # Tuning and a forced schedule belong to the other device.
        modules = [stage.shader.module for stage in call.plan.stages if stage.shader.module]
        # A user's own shader cannot do without its features, so the player will ask for them.
        features = self._limits.features.union(*(module.features for module in modules))
        limits = replace(self._limits, features=features) if modules else self._limits
        target = Target(limits, call.target.precision, training=call.target.training)
        self._overwritten.update(each for each in _replaced_by(call) if each not in self._homes)
        inputs = {name: self._moved(value) for name, value in call.inputs.items()}
        again = self._planner.call(target, call.op, inputs, **call.options)
        again.scope = call.scope
        for value in call.made:
            self._settle(value.storage, value.view)
        made = {value.storage for value in call.made}
        pairs = [
            (now, self._moved(was))
            for was, now in zip(call.outputs, again.outputs, strict=True)
            if was and was.storage in made
        ]
        if any(not now or (now.shape, now.dtype) != (was.shape, was.dtype) for now, was in pairs):
            raise CaptureError(
                f"export: {call.op.name} gives other shapes or types under the export's limits"
            )
        names = {now.storage: was.storage for now, was in pairs}
        alike = all(now.view == was.view and names[now.storage] is was.storage for now, was in pairs)
        if alike and [(names.get(v.storage), v.view) for v in again.made] == [*map(self._moved, call.made)]:
            self._calls.append(again.renamed(names))
            return
        # Later calls have views of the layout that the op chose on the device.
        self._calls.append(again)
        for now, was in pairs:
            self._calls.append(self._planner.call(target, BUILT_IN["copy"], {"source": now, "into": was}))

    def _readable(self, value: Value) -> Value:
        """A quantised result comes as f32, as `numpy()` gives it."""
        if not value.dtype.quantized:
            return value
        call = self._planner.call(Target(self._limits), BUILT_IN["copy"], {"source": value}, dtype=str(F32))
        self._calls.append(call)
        return call.made[0]


def _replaced_by(call: Call) -> list[Storage]:
    """The storages of which it writes every byte and reads none."""
    into = call.inputs.get("into") if call.op is BUILT_IN["copy"] else None
    if into and into.view.strides == dense_strides(into.shape):
        whole = into.dtype.nbytes(into.view.size) == sum(into.storage.sizes)
        return [into.storage] if whole and into.storage is not call.inputs["source"].storage else []
    return [value.storage for value in call.made]


def _whole(storage: Storage, views: Iterable[View]) -> View:
    """A storage does not know its shape, so this takes the slices of the largest view of it."""
    view = max(views, key=lambda each: each.size)
    dtype = view.dtype
    length = sum(storage.sizes) // dtype.block_bytes * dtype.block
    shape = []
    steps = {abs(stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1}
    inner = 1
    for step in sorted(steps):
        if step > inner and step % inner == 0 and step % dtype.block == 0:
            shape.append(step // inner)
            inner = step
    return View(dtype, (ceil_div(length, inner), *reversed(shape)), ())


def _check_bindings(executable: Executable) -> None:
    """Browsers refuse a dispatch that binds a buffer both ways, or that may write the same bytes twice."""
    for command in executable.commands:
        bound = list(zip(command.windows, command.shader.writable, strict=True))
        for index, (a, a_writes) in enumerate(bound):
            for b, b_writes in bound[:index]:
                overlap = a.offset < b.offset + b.size and b.offset < a.offset + a.size
                same = (a.slot, a.buffer) == (b.slot, b.buffer)
                if same and (a_writes != b_writes or (a_writes and overlap)):
                    raise LimitError(
                        f"export: {command.label.op} writes a tensor that it also binds under another name, "
                        "which browsers refuse; give its kernel one operand with update(), or a second tensor"
                    )
