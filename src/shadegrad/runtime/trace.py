"""What a thread does while it captures: its calls are noted, and what they would change is kept aside."""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import CaptureError
from shadegrad.core.integers import ceil_div
from shadegrad.core.planner import Target
from shadegrad.core.view import View
from shadegrad.runtime.backends.base import Buffer
from shadegrad.runtime.execution.connection import Prepared
from shadegrad.runtime.execution.error_flags import new_error_flag
from shadegrad.runtime.execution.queue import Step
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.registry import BUILT_IN

if TYPE_CHECKING:
    from shadegrad.runtime.device import Device
    from shadegrad.runtime.tensor import Tensor


class WrongGuess(BaseException):
    """Ends a capture whose arrays went to the default device, though the function works on another."""

    def __init__(self, device: Device) -> None:
        self.device = device


class Virtual(Storage):
    """Storage that was made during a capture. It has no memory, and only its own trace can use it."""

    __slots__ = ()

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.derived, self.savers = sizes, {}, None
        self.born = self.version = tick()

    @property
    def buffers(self) -> list[Buffer]:  # type: ignore[override]
        raise CaptureError(
            "this tensor was made inside a captured function and has no values outside it; return it from "
            "the function, or make it before the capture and copy_ into it"
        )


@dataclass(eq=False, slots=True)
class Temporary:
    """Stands for a buffer until its lifetime is known."""

    size: int


Place = Buffer | Temporary
Traced = tuple[Step, list[Place]]
"""A dispatch, with what each of its windows looks at."""
GradUse = Literal["read", "set", "add"]


@dataclass(slots=True)
class GradHistory:
    before: Tensor | None
    after: Tensor | None
    uses: list[GradUse] = field(default_factory=list)
    """In the order of their first occurrence."""


class Trace:
    def __init__(self, device: Device | None, guessing: bool = False) -> None:
        self.device, self._guessing = device, guessing
        self.start = tick()
        self.dispatches: list[Traced] = []
        self.places: dict[Storage, list[Place]] = {}
        self.pinned: set[Storage] = set()
        """Real storage that the dispatches use."""
        self.first_writes: dict[Storage, int] = {}
        """For pinned storage that changes, how many dispatches come before."""
        self.changed: set[Storage] = set()
        self.constants: dict[Hashable, Storage] = {}
        self.error_flags: dict[Hashable, tuple[str, Storage]] = {}
        self.versions: dict[Storage, int] = {}
        self.grads: dict[Tensor, GradHistory] = {}
        self.leaves: set[Tensor] = set()
        """Those that the function itself made require a gradient."""
        self.undo: list[tuple[object, str, Any]] = []
        self.ran_backward = False
        self._derived: defaultdict[Storage, dict[Hashable, Storage]] = defaultdict(dict)

    def stay_on(self, device: Device) -> None:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            if self._guessing:
                raise WrongGuess(device)
            raise CaptureError(
                f"capture: fn works on {self.device.spec} and on {device.spec}; a plan runs on one device"
            )

    def allocate(self, device: Device, sizes: Sequence[int]) -> Storage:
        self.stay_on(device)
        self.places[storage := Virtual(sizes)] = [Temporary(size) for size in sizes]
        return storage

    def upload(self, device: Device, sizes: Sequence[int], data: Array) -> Storage:
        """Equal arrays share one constant."""
        self.stay_on(device)
        key = *sizes, hashlib.sha256(np.ascontiguousarray(data).data).digest()
        if key not in self.constants:
            self.constants[key] = device._connection.store(sizes, data)
        self.places[storage := Virtual(sizes)] = self._locate(self.constants[key])
        return storage

    def _locate(self, storage: Storage) -> list[Place]:
        if storage in self.places:
            return self.places[storage]
        buffers = storage.buffers
        self.pinned.add(storage)
        return buffers

    def temporaries(self, storage: Storage) -> list[Temporary]:
        """Those of virtual storage that is about to be written or handed out. A constant is copied first."""
        places = self.places[storage]
        if not isinstance(places[0], Temporary):
            assert self.device
            self.places[storage] = [Temporary(size) for size in storage.sizes]
            for source, copy in zip(places, self.places[storage], strict=True):
                words = View(I32, (ceil_div(copy.size, 16) * 4,), (1,))
                views = {"source": words, "into": words}
                plan = BUILT_IN["copy"].make_plan(Target(self.device.limits), views, {})
                self._append(self.device._connection.prepare(plan, 2, "copy").steps, [[source], [copy]])
        return self.places[storage]

    def change(self, storage: Storage) -> None:
        """Notes that the next dispatches write to it."""
        if storage in self.places:
            self.temporaries(storage)
        else:
            self._locate(storage)
            self.first_writes.setdefault(storage, len(self.dispatches))
        self.changed.add(storage)
        self.versions[storage] = tick()
        self._derived.pop(storage, None)

    def add(self, device: Device, prepared: Prepared, storages: list[Storage]) -> None:
        """As `Device._execute`. What is derived is computed once in each replay, so it is never stale."""
        self.stay_on(device)
        for storage in storages:
            self._locate(storage)
        reused = set()
        for slot, sizes in prepared.slots:
            if slot.error_flag:
                if slot.error_flag not in self.error_flags:
                    self.error_flags[slot.error_flag] = slot.error_flag, new_error_flag(device._connection)
                storages.append(self.error_flags[slot.error_flag][1])
                continue
            known = self._derived[storages[slot.derived_from]] if slot.key else {}
            if slot.key in known:
                reused.add(slot.view.slot)
            else:
                known[slot.key] = self.allocate(device, sizes)
            storages.append(known[slot.key])
        for changed in prepared.changed_inputs:
            self.change(storages[changed])
        self._append(prepared.steps_without(reused), [self._locate(storage) for storage in storages])

    def _append(self, steps: Iterable[Step], places: Sequence[Sequence[Place]]) -> None:
        self.dispatches += [(step, [places[w.slot][w.buffer] for w in step.windows]) for step in steps]

    def inline(self, inner: Trace, homes: Mapping[Storage, Storage]) -> None:
        """Adds another trace's dispatches, which keep their inputs and results in `homes`."""
        self.pinned |= inner.pinned
        self.error_flags |= {error_flag[1]: error_flag for error_flag in inner.error_flags.values()}
        self.ran_backward |= inner.ran_backward
        for storage in (*inner.first_writes, *homes.values()):
            self.change(storage)
        moved: dict[Place, Place] = {}
        for storage, home in homes.items():
            moved.update(zip(inner.places[storage], home.buffers, strict=True))
        for step, places in inner.dispatches:
            moved.update({p: Temporary(p.size) for p in places if type(p) is Temporary and p not in moved})
            self.dispatches.append((step, [moved.get(place, place) for place in places]))

    def finish(self) -> None:
        """Puts back what the function changed on the host, and lets go of its graph."""
        while self.undo:
            setattr(*self.undo.pop())
        self.versions.clear()
        self._derived.clear()


class _Capturing(threading.local):
    trace: Trace | None = None


capturing = _Capturing()
"""Per thread and not per context, since `recompute` and thread pools carry contexts elsewhere."""


def version_of(storage: Storage) -> int:
    trace = capturing.trace
    return storage.version if trace is None else trace.versions.get(storage, storage.version)


def set_version(storage: Storage, version: int) -> None:
    if trace := capturing.trace:
        trace.versions[storage] = version
    else:
        storage.version = version


def held_grad(tensor: Tensor, use: GradUse) -> Tensor | None:
    """A tensor's `.grad` as this thread sees it."""
    if (trace := capturing.trace) is None:
        return tensor._grad
    history = trace.grads.setdefault(tensor, GradHistory(tensor._grad, tensor._grad))
    if use not in history.uses:
        history.uses.append(use)
    return history.after


def put_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Follows `held_grad`."""
    if trace := capturing.trace:
        trace.grads[tensor].after = grad
    else:
        tensor._grad = grad


def undo_after_capture(owner: object, *names: str) -> None:
    """Comes before a change to attributes of what may be older than the capture."""
    if trace := capturing.trace:
        trace.undo += [(owner, name, getattr(owner, name)) for name in names]
