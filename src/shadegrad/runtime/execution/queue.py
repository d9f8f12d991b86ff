"""Batches dispatches, places their barriers, and orders them with uploads and read-backs."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from shadegrad.core.errors import DeviceError
from shadegrad.core.launch import Label, Window
from shadegrad.runtime.backends.base import (
    MAX_BATCH,
    MAX_IN_FLIGHT,
    STAGING_BUFFERS,
    UPLOAD_BYTES,
    Backend,
    Buffer,
    Dispatch,
    Pipeline,
    Recording,
    Region,
)
from shadegrad.runtime.backends.statistics import Statistics
from shadegrad.runtime.execution.pace import Pace
from shadegrad.runtime.process import refuse_if_forked, uninterrupted

_WAIT_SLICE = 0.05
"""Seconds; Python handles Ctrl-C only between calls into the driver."""
_EAGER_WORK = 2e9
"""A batch this long may start at once, so that the device works while the host records the next."""


class Step(NamedTuple):
    """A launch with its pipeline."""

    pipeline: Pipeline
    windows: tuple[Window, ...]
    writable: tuple[bool, ...]
    params: bytes
    groups: int
    work: float
    label: Label = Label("", "", 0, 0)
    yz: tuple[int, int] = (1, 1)


class Timing(NamedTuple):
    label: Label
    device: str
    clock: str
    start: float
    """On the host's clock."""
    seconds: float
    statistics: Statistics | None = None


@dataclass(eq=False, slots=True)
class Transfer:
    """What goes to the host through one staging buffer."""

    regions: Sequence[Region]
    into: memoryview
    cleared: Sequence[Region] = ()
    started: bool = False
    staging: int = 0
    after: int = 0
    """The count of submissions before it."""


listeners: list[Callable[[Timing], None]] = []
"""While there are any, each dispatch of an op runs alone, and they are told how long it took."""


class Queue:
    def __init__(
        self, backend: Backend, name: str = "", timestamps: bool = False, pace: Pace | None = None
    ) -> None:
        """Without a `pace`, a submission takes as much work as a launch may."""
        self.backend, self._name, self._pace = backend, name, pace
        self.profiled = True
        """Whether `listeners` hear of its dispatches."""
        self._statistics: dict[Pipeline, Statistics | None] = {}
        self.clock = "device" if timestamps else "host"
        """The host's also counts recording, submitting and waiting."""
        self._lock = threading.RLock()
        self._batch: list[Dispatch] = []
        self._work = 0.0
        self._staged = 0
        self._in_batch: set[Buffer] = set()
        # Since the last barrier.
        self._used: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._recording = False
        """Stays set when Ctrl-C cuts into `record`, after which the sets above are not to be trusted."""
        self._seconds: float | None = None
        self._recordings: dict[weakref.ref[object], list[Recording]] = {}
        self._orphaned: deque[weakref.ref[object]] = deque()
        self._submissions = 0
        """Of batches and recordings, so far."""
        self._transfers: deque[Transfer] = deque()
        """Those that hold a staging buffer, the oldest first."""

    @property
    def lock(self) -> threading.RLock:
        refuse_if_forked()
        return self._lock

    def budget(self, work_limit: float) -> float:
        """The work that a submission should have at most, unless it is a single launch."""
        return self._pace.budget(work_limit) if self._pace else work_limit

    def takes_at_once(self, submissions: int) -> bool:
        """Whether this many, and a read-back after them, can be queued without waiting for any of them."""
        return self.backend.asynchronous and submissions < MAX_IN_FLIGHT

    def statistics(self, pipeline: Pipeline) -> Statistics | None:
        with self.lock:
            if pipeline not in self._statistics:
                self._statistics[pipeline] = self.backend.statistics(pipeline)
            return self._statistics[pipeline]

    def record(self, steps: Sequence[Step], buffers: Sequence[Sequence[Buffer]], work_limit: float) -> None:
        """Appends dispatches; `buffers` has those of each slot. The caller holds the lock."""
        if self._recording:
            self.flush()
        recent, changed, batch = self._used, self._written, self._batch
        pace = self._pace
        for pipeline, windows, writable, params, groups, work, label, yz in steps:
            if batch and self._work + work > (pace.budget(work_limit) if pace else work_limit):
                self.flush()
            used, bindings = [], []
            for slot, index, offset, size in windows:
                used.append(buffer := buffers[slot][index])
                bindings.append((buffer, offset, size))
            if listeners and label.op and self.profiled:
                self._time(Dispatch(pipeline, tuple(bindings), params, groups, False, yz), label)
                continue
            written = [*compress(used, writable)]
            barrier = not (changed.isdisjoint(used) and recent.isdisjoint(written))
            self._recording = True
            if barrier:
                recent.clear()
                changed.clear()
            recent.update(used)
            changed.update(written)
            self._in_batch.update(used)
            # Skips the constructor, which is Python code.
            batch.append(tuple.__new__(Dispatch, (pipeline, tuple(bindings), params, groups, barrier, yz)))
            self._work += work
            self._recording = len(batch) >= MAX_BATCH or (
                self._work >= _EAGER_WORK and (not pace or pace.should_start(self._work))
            )
            if self._recording:
                self.flush()

    def _time(self, dispatch: Dispatch, label: Label) -> None:
        self.finish()
        start, on_device = time.perf_counter(), self.clock == "device"
        uninterrupted(self.backend.submit, [dispatch], on_device)
        self._wait(0)
        seconds = self.backend.elapsed() if on_device else time.perf_counter() - start
        if self._seconds is not None:
            self._seconds += seconds
        if self.backend.compile_only:
            seconds = 0.0
        for listener in listeners[:]:
            listener(
                Timing(label, self._name, self.clock, start, seconds, self.statistics(dispatch.pipeline))
            )

    def make_recordings(self, owner: object, batches: Sequence[Sequence[Dispatch]]) -> list[Recording]:
        """They last while `owner` lives, which must keep their buffers."""
        with self.lock:
            made = self._recordings[weakref.ref(owner, self._orphaned.append)] = []
            for batch in batches:
                uninterrupted(lambda dispatches: made.append(self.backend.record(dispatches)), batch)
        return made

    def replay(
        self, recordings: Iterable[tuple[Recording, float]], singly: Iterable[tuple[Dispatch, Label]]
    ) -> None:
        """Starts recordings, given with their work, or for a profile `singly`. The caller holds the lock."""
        if listeners or self._seconds is not None:
            for dispatch, label in singly:
                self._time(dispatch, label)
            return
        self.flush()
        for recording, work in recordings:
            self._wait(MAX_IN_FLIGHT - 1)
            uninterrupted(self.backend.replay, recording)
            self._count_submission(work)

    def flush(self) -> None:
        with self.lock:
            if self._batch:
                self._wait(MAX_IN_FLIGHT - 1)
                uninterrupted(self._submit)
                if self._seconds is not None:
                    self._wait(0)
                    self._seconds += self.backend.elapsed()

    def _submit(self) -> None:
        self.backend.submit(self._batch, self._seconds is not None)
        self._count_submission(self._work)
        self._work, self._staged, self._recording = 0.0, 0, False
        self._batch.clear()
        self._in_batch.clear()
        self._used.clear()
        self._written.clear()

    def _count_submission(self, work: float) -> None:
        self._submissions += 1
        if self._pace:
            self._pace.submitted(work, time.perf_counter())

    def _wait(self, running: int) -> None:
        since = time.perf_counter()
        while not self.backend.wait(_WAIT_SLICE, running):
            pass
        if self._pace:
            self._pace.waited(running, since, time.perf_counter())

    def finish(self) -> None:
        with self.lock:
            self.flush()
            self._wait(0)
            self._staged = 0
            while self._orphaned:
                uninterrupted(self._discard)

    def _discard(self) -> None:
        for recording in self._recordings.pop(self._orphaned.popleft()):
            self.backend.discard(recording)

    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        """Uploads after the queued work on this buffer, and while the device does the rest."""
        data = data.cast("B")
        with self.lock:
            if buffer in self._in_batch or self._recording or len(data) >= UPLOAD_BYTES:
                self.flush()
            for start in range(0, len(data), UPLOAD_BYTES):
                piece = data[start : start + UPLOAD_BYTES]
                self._staged += len(piece)
                if self._staged > UPLOAD_BYTES:
                    # The backend would wait for staging space, and Ctrl-C could not reach it there.
                    self._wait(MAX_IN_FLIGHT - 1)
                uninterrupted(self.backend.write, buffer, offset + start, piece)

    def start_read(self, transfer: Transfer) -> None:
        """Queues a copy to the host behind all work so far. With no staging buffer free, it waits for one."""
        if self.backend.compile_only:
            raise DeviceError(
                "nothing can be read back, as no kernel runs while SHADEGRAD_COMPILE_ONLY is set"
            )
        with self.lock:
            self.flush()
            if len(self._transfers) == STAGING_BUFFERS:
                self.finish_read(self._transfers[0])
            self._wait(MAX_IN_FLIGHT - 1)
            uninterrupted(self._start_read, transfer)

    def _start_read(self, transfer: Transfer) -> None:
        transfer.staging = (self._transfers[-1].staging + 1) % STAGING_BUFFERS if self._transfers else 0
        self.backend.start_read(transfer.staging, transfer.regions, transfer.cleared)
        transfer.started, transfer.after, self._staged = True, self._submissions, 0
        self._transfers.append(transfer)

    def finish_read(self, transfer: Transfer) -> None:
        """Fills its memory, and that of the transfers before it. Work that was queued later runs on."""
        with self.lock:
            while transfer in self._transfers:
                oldest, since = self._transfers[0], time.perf_counter()
                while not self.backend.finish_read(oldest.staging, oldest.into, _WAIT_SLICE):
                    pass
                if self._pace:
                    self._pace.waited(self._submissions - oldest.after, since, time.perf_counter())
                self._transfers.popleft()
            if self._orphaned and transfer.after == self._submissions and not self._batch:
                # The device is idle, which is the only time when recordings can be discarded.
                self.finish()

    def seconds(self, action: Callable[[], object]) -> float:
        """How long what `action` queues takes, by `clock`."""
        with self.lock:
            self.finish()
            start, self._seconds = time.perf_counter(), 0.0 if self.clock == "device" else None
            try:
                action()
                self.finish()
                return time.perf_counter() - start if self._seconds is None else self._seconds
            finally:
                self._seconds = None
