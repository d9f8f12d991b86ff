"""An op's plan made ready for calls, and the binding of its slots to storage."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from shadegrad.core.launch import Label, labels
from shadegrad.core.planner import OpPlan, Slot
from shadegrad.runtime.execution.queue import Step
from shadegrad.runtime.execution.storage import Storage

Derived = dict[Hashable, Storage]
"""What kernels have computed from one storage alone."""


class PlannedCall:
    """Its first slots are the inputs."""

    def __init__(self, plan: OpPlan, inputs: int, name: str = "") -> None:
        self.plan, self.name = plan, name
        self.written = [stage.written_slots for stage in plan.stages]
        self.changed_inputs = tuple({slot for each in self.written for slot in each if slot < inputs})
        self.outputs = tuple(
            (view.slot, view._replace(slot=-1)) if view else (-1, None) for view in plan.outputs
        )
        """Each result's slot, and its view as a tensor has it."""
        self.new_results = [plan.slots[s - inputs] for s in dict(self.outputs) if s >= inputs]
        """The slots of the results that lie in no input."""
        self.steps: list[list[Step]] | None = None
        """Those of each stage, once an eager call has compiled them."""

    @cached_property
    def labels(self) -> list[list[Label]]:
        return [labels(self.name, stage) for stage in self.plan.stages]


class Supply(NamedTuple):
    """Where the storage of a call's own slots comes from."""

    new: Callable[[Slot], Storage]
    error_flag: Callable[[str], Storage]
    derived: Callable[[Storage], Derived]
    shares: bool
    """Scratch slots take over each other's memory, as the plan says."""


def bind_slots(
    planned: PlannedCall, storages: list[Storage], supply: Supply
) -> tuple[Sequence[int], list[tuple[Derived, Hashable, Storage]]]:
    """Extends the inputs' `storages` to all slots.

    Gives the stages that must run, and what they derive, to be remembered once they have.
    """
    new, error_flag, derived, shares = supply
    reused, fresh = [], []
    for slot in planned.plan.slots:
        if slot.error_flag:
            storage = error_flag(slot.error_flag)
        elif slot.shares >= 0 and shares:
            storage = storages[slot.shares]
        elif not slot.key:
            storage = new(slot)
        elif slot.key in (known := derived(storages[slot.derived_from])):
            storage = known[slot.key]
            reused.append(slot.view.slot)
        else:
            storage = new(slot)
            fresh.append((known, slot.key, storage))
        storages.append(storage)
    for changed in planned.changed_inputs:
        derived(storages[changed]).clear()
    if not reused:
        return range(len(planned.written)), fresh
    return [index for index, written in enumerate(planned.written) if written.isdisjoint(reused)], fresh
