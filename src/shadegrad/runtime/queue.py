"""Batches dispatches, places their barriers, and orders them with uploads and read-backs."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from shadegrad.core.launch import Window
from shadegrad.runtime.backends.base import MAX_BATCH, MAX_IN_FLIGHT, Backend, Buffer, Dispatch, Pipeline
from shadegrad.runtime.process import refuse_if_forked, uninterrupted

_WAIT_SLICE = 0.05
"""Seconds between chances for Ctrl-C."""
_EAGER_WORK = 2e9
"""A batch this long starts at once, so that the device works while the host records the next."""
_LARGE_UPLOAD = 1 << 22


class Step(NamedTuple):
    """A launch with its pipeline."""

    pipeline: Pipeline
    windows: tuple[Window, ...]
    writable: tuple[bool, ...]
    params: bytes
    groups: int
    work: float


class Queue:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lock = threading.RLock()
        self._batch: list[Dispatch] = []
        self._work = 0.0
        self._in_batch: set[Buffer] = set()
        # Since the last barrier.
        self._used: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._recording = False
        """Stays set when Ctrl-C cuts into `record`, after which the sets above are not to be trusted."""
        self._seconds: float | None = None

    @property
    def lock(self) -> threading.RLock:
        refuse_if_forked()
        return self._lock

    def record(self, steps: Sequence[Step], buffers: Sequence[Sequence[Buffer]], work_limit: float) -> None:
        """Appends dispatches; `buffers` has those of each slot. The caller holds the lock."""
        if self._recording:
            self.flush()
        recent, changed, batch = self._used, self._written, self._batch
        for pipeline, windows, writable, params, groups, work in steps:
            if self._work + work > work_limit:
                self.flush()
            bindings = tuple([(buffers[slot][index], offset, size) for slot, index, offset, size in windows])
            used = next(zip(*bindings, strict=True))
            barrier = not (changed.isdisjoint(used) and recent.isdisjoint(compress(used, writable)))
            self._recording = True
            if barrier:
                recent.clear()
                changed.clear()
            recent.update(used)
            changed.update(compress(used, writable))
            self._in_batch.update(used)
            batch.append(Dispatch(pipeline, bindings, params, groups, barrier))
            self._work += work
            self._recording = len(batch) >= MAX_BATCH or self._work >= _EAGER_WORK
            if self._recording:
                self.flush()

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
        self._work, self._recording = 0.0, False
        self._batch.clear()
        self._in_batch.clear()
        self._used.clear()
        self._written.clear()

    def _wait(self, running: int) -> None:
        while not self.backend.wait(_WAIT_SLICE, running):
            pass

    def finish(self) -> None:
        with self.lock:
            self.flush()
            self._wait(0)

    def write(self, buffer: Buffer, offset: int, data: memoryview) -> None:
        with self.lock:
            if data.nbytes >= _LARGE_UPLOAD:
                # The backend may wait for staging space, and Ctrl-C could not reach it there.
                self.finish()
            elif buffer in self._in_batch or self._recording:
                self.flush()
            uninterrupted(self.backend.write, buffer, offset, data)

    def read(self, buffer: Buffer, offset: int, into: memoryview) -> None:
        with self.lock:
            self.finish()
            uninterrupted(self.backend.read, buffer, offset, into)

    def device_seconds(self, action: Callable[[], object]) -> float:
        """How long the device works on what `action` queues, by its own timestamps."""
        with self.lock:
            self.finish()
            self._seconds = 0.0
            try:
                action()
                self.finish()
                return self._seconds
            finally:
                self._seconds = None
