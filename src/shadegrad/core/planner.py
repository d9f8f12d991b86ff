"""Collects an op's storages and kernels into a plan. Pure: the same call always gives the same plan."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeVar

from shadegrad.core.arenas import Arena, Lifetime, place
from shadegrad.core.arguments import as_shape
from shadegrad.core.dtypes import F32, I32, DType, as_dtype
from shadegrad.core.errors import ArgumentError, LimitError, ShaderError
from shadegrad.core.kernel import Kernel
from shadegrad.core.launch import Stage
from shadegrad.core.limits import FEATURES, Limits
from shadegrad.core.seams import split
from shadegrad.core.space import Space, resolve
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import Shape, View, buffer_sizes, fresh_view

SCHEDULES = ("portable", "subgroup")
ROUNDING_SCHEDULES = ("matrix", "packed")
"""They round f32 activations, to f16 and to 8 bits, and so take them only under fast precision."""
ALL_SCHEDULES = SCHEDULES + ROUNDING_SCHEDULES
SCHEDULE_FEATURES = {"subgroup": "subgroups", "matrix": "matrices", "packed": "packed_dots"}

Option = TypeVar("Option")


class Target(NamedTuple):
    """Everything besides its arguments that a plan depends on."""

    limits: Limits
    precision: str = "exact"
    schedule: str | None = None
    """Forces a schedule on the ops that have it."""
    tuning: Mapping[str, str] = MappingProxyType({})
    """By the key of a choice, the name of the option that was fastest on this device."""
    training: bool = False
    """Gradients may depend on the results, and 8-bit activations would put them off by several percent."""


class Slot(NamedTuple):
    """Storage that a plan needs besides its inputs."""

    view: View
    sizes: Sequence[int]
    """Of its buffers, which are large enough for the slots that share them."""
    host: bool = False
    derived_from: int = -1
    """The input with whose storage this is kept, under `key`, until that storage changes."""
    key: Hashable = None
    error_flag: str = ""
    """What to raise, with `{}` for the second word, if a kernel sets the first."""
    shares: int = -1
    """The slot, no longer in use by then, whose memory this one takes."""

    @property
    def cut_bytes(self) -> int:
        return self.sizes[0] if len(self.sizes) > 1 else 0


class OpPlan(NamedTuple):
    slots: tuple[Slot, ...]
    """They are numbered on from the inputs."""
    stages: tuple[Stage, ...]
    outputs: tuple[View | None, ...]
    choices: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """What tuning could change: the options of each choice that was made, the default first."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that it needs besides its inputs and results."""
        results = {view.slot for view in self.outputs if view}
        return sum(
            sum(slot.sizes) for slot in self.slots if slot.shares < 0 and slot.view.slot not in results
        )


class Addable(Protocol):
    """Work that is not a `Kernel`, such as a dispatch of a user's own shader."""

    def add_to(self, planner: "Planner") -> None: ...


class Planner:
    """What an op's `plan` method adds its storages and kernels to."""

    def __init__(self, target: Target, inputs: int) -> None:
        self.limits, self.precision, self._schedule, self._tuning, self._training = target
        self._choices: dict[str, tuple[str, ...]] = {}
        self._inputs = inputs
        self._slots: list[Slot] = []
        self._stages: list[Stage] = []

    def finish(self, outputs: tuple[View | None, ...]) -> OpPlan:
        # Only now, as a result that is too large to list the buffers of has been refused by its kernel.
        slots = {each.view.slot: each._replace(sizes=buffer_sizes(each.view)) for each in self._slots}
        kept = {view.slot for view in outputs if view}
        scratch = {at: each for at, each in slots.items() if not (each.error_flag or each.key or at in kept)}
        steps: defaultdict[int, list[int]] = defaultdict(list)
        for step, stage in enumerate(self._stages):
            for slot in scratch.keys() & {view.slot for view in stage.views}:
                steps[slot].append(step)
        # A slot takes a whole storage, as if one step bound them all. One that is cut needs the same cuts.
        lifetimes = {
            slot: Lifetime(sum(each.sizes), range(own[0], own[-1] + 1), [0], (each.host, each.cut_bytes))
            for slot, each in scratch.items()
            if (own := steps[slot])
        }
        tenants: defaultdict[Arena, list[int]] = defaultdict(list)
        for slot, (arena, _) in place(lifetimes).items():
            tenants[arena].append(slot)
        for group in tenants.values():
            first, *others = sorted(group)
            slots[first] = slots[first]._replace(sizes=scratch[group[0]].sizes)
            slots.update({slot: slots[slot]._replace(shares=first) for slot in others})
        return OpPlan(tuple(slots.values()), tuple(self._stages), outputs, self._choices)

    def new(self, shape: Sequence[int], dtype: str = F32, *, host: bool = False) -> View:
        """Contiguous storage, for a result or for scratch. `host` needs the feature "host_memory"."""
        lengths = as_shape(shape, "planner.new")
        if min(lengths, default=0) < 0:
            raise ArgumentError(f"planner.new: the shape is {lengths}; give every length")
        view = fresh_view(lengths, as_dtype(dtype), self.limits, self._inputs + len(self._slots))
        self._slots.append(Slot(view, (), host))
        return view

    def derived(self, source: View, label: str, shape: Shape, dtype: DType) -> View:
        """Storage computed from `source` alone. Later calls reuse it and skip the kernel that writes it."""
        view = self.new(shape, dtype)
        if source.slot < self._inputs:
            self._slots[-1] = self._slots[-1]._replace(
                derived_from=source.slot, key=(label, source._replace(slot=-1))
            )
        return view

    def error_flag(self, message: str) -> View:
        """Two i32 words for reporting bad data: a flag, and the value to put in place of `{}`."""
        view = self.new((2,), I32)
        self._slots[-1] = self._slots[-1]._replace(error_flag=message)
        return view

    def choose(self, key: str, options: Mapping[str, Option]) -> Option:
        """The option that tuning found fastest for calls like this one, else the first.

        All must be right. The key has what their speeds depend on, with sizes as a few classes.
        """
        if len(options) > 1:
            self._choices[key] = tuple(options)
        name = self._tuning.get(key, "")
        return options[name] if name in options else next(iter(options.values()))

    def schedules(self, *preferred: str) -> list[str]:
        """Those of an op's schedules that may be taken here, in its own order. One must be "portable"."""
        limits = self.limits
        usable = [
            name
            for name in preferred
            if name == "portable"
            or (
                SCHEDULE_FEATURES[name] in limits.features
                and (name != "subgroup" or limits.subgroup_size >= 4)
            )
        ]
        if self._schedule is None:
            return usable
        if self._schedule not in preferred:
            # Forcing one schedule does not bring in another's rounding.
            return [name for name in usable if name not in ROUNDING_SCHEDULES]
        if self._schedule not in usable:
            needs = FEATURES[SCHEDULE_FEATURES[self._schedule]]
            raise LimitError(f"the {self._schedule} schedule needs {needs}, which the device lacks")
        return [self._schedule]

    @property
    def may_round_to_bytes(self) -> bool:
        return self.precision == "fast" and (self._schedule == "packed" or not self._training)

    def use_subgroups(self) -> bool:
        """Whether the device has the subgroup schedule, and the portable one is not forced."""
        return self.schedules("subgroup", "portable")[0] == "subgroup"

    def add(self, *kernels: Kernel | Addable) -> None:
        """Runs kernels after those added before, each in as many launches as the limits call for."""
        for kernel in kernels:
            if isinstance(kernel, Kernel):
                self._stages.append(self._split(self._resolve(kernel)))
            elif hasattr(kernel, "add_to"):
                kernel.add_to(self)
            else:
                given = type(kernel).__name__
                raise ShaderError(f"planner.add: got a {given}; give a Kernel, or shader.dispatch(...)")

    def add_stage(self, stage: Stage) -> None:
        """Runs launches that are known to fit the limits."""
        self._stages.append(stage)

    def fills_its_storage(self, view: View) -> bool:
        """Whether it is all of what `new` made. An input may always be part of a larger tensor."""
        return view.slot >= self._inputs and view.size == self._slots[view.slot - self._inputs].view.size

    def add_reduction(
        self,
        whole: Kernel,
        in_parts: Callable[[int], Sequence[Kernel]],
        *,
        shortest: int,
        state_bytes: int,
        weight: int = 1,
    ) -> None:
        """Runs `whole` if its reduced axis can stay in one piece, else the kernels of `in_parts(n)`.

        Those keep `n` partial states, each over a share of at least `shortest` elements, and then merge
        them. `state_bytes` is what the merge reads of each part for one result. A workgroup occupies the
        device as much as `weight` usual ones.
        """
        if whole.reduction is None:
            raise ShaderError(f"{whole.name}: add_reduction needs a kernel that has a Reduction")
        space = self._resolve(whole)
        length = min(space.length(whole.reduction.axis), whole.reduction.reach)
        parts = self.parts(space.groups * weight, length, shortest, state_bytes)
        if parts == 1:
            with suppress(LimitError):
                stage = self._split(space, narrow_too=False)
                # Long loops in a few workgroups would leave the device idle, and could trip its watchdog.
                few = min(space.groups, self.limits.busy_groups) / 4
                if not any(x.groups < few and x.work > self.limits.work / 4 for x in stage.launches):
                    self._stages.append(stage)
                    return
        self.add(*in_parts(parts))

    def parts(self, groups: int, length: int, shortest: int, state_bytes: int) -> int:
        """Into how many shares to divide a reduced axis so that the device is occupied."""
        limits = self.limits
        wanted = min(limits.busy_groups // max(1, groups), length // shortest)
        # The merge takes all parts of a result in one launch.
        room = min(limits.binding_bytes, limits.storage_cut_bytes, limits.dispatch_bytes) // 4
        return max(1, min(wanted, room // max(1, state_bytes), limits.loop_steps // 64))

    def _resolve(self, kernel: Kernel) -> Space:
        return resolve(kernel, self.limits)

    def _split(self, space: Space, narrow_too: bool = True) -> Stage:
        try:
            return split(space, self.limits, self.error_flag)
        except LayoutError:
            if not narrow_too or not any(binding.wide for binding in space.shader.bindings):
                raise
        # Wide accesses allow cuts only between groups of four elements.
        narrow = resolve(space.kernel, self.limits.without("vector_loads"))
        return split(narrow, self.limits, self.error_flag)
