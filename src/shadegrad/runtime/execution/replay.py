"""Binds an executable to a device: gives it memory and pipelines, and records its submissions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.executable import Allocation, Executable
from shadegrad.runtime.backends.base import Dispatch, Recording
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.error_flags import new_error_flag
from shadegrad.runtime.execution.queue import Queue
from shadegrad.runtime.execution.storage import Storage, tick

_MOST_DISPATCHES = 8192
"""In one recording. The work budget leaves out what a dispatch takes to start."""
_MOST_WASTE = 16
"""Sharing keeps another plan's arena from being freed, which is not worth it for a small part of it."""


def _allocate(connection: Connection, wanted: Mapping[int, Allocation]) -> dict[int, Storage]:
    """An arena holds nothing between replays, and the queue orders replays, so all plans share arenas."""
    spare = sorted(connection.arenas, key=lambda storage: storage.sizes[0])
    made = {}
    for index, (role, sizes, host, data, _) in sorted(wanted.items(), key=lambda item: -sum(item[1].sizes)):
        if role == "error flag":
            made[index] = new_error_flag(connection)
        elif role == "constant":
            made[index] = connection.store(sizes, np.frombuffer(data, np.uint8))
        elif role == "kept":
            made[index] = Storage(connection.pool, sizes, host)
        elif fits := [
            s for s in spare if s.host == host and sizes[0] <= s.sizes[0] <= _MOST_WASTE * sizes[0]
        ]:
            spare.remove(made.setdefault(index, fits[0]))
        else:
            made[index] = Storage(connection.pool, sizes, host)
            connection.arenas.add(made[index])
    return made


class _Recorded:
    """One grouping of dispatches into submissions. The queue discards the recordings after this is gone."""

    def __init__(self, queue: Queue, dispatches: Sequence[Dispatch], batches: dict[range, float]) -> None:
        self.batches = batches
        self.recordings = queue.make_recordings(
            self, [dispatches[each.start : each.stop] for each in batches]
        )


class Replay:
    """Owns the memory and the recordings of a captured plan."""

    def __init__(self, device: Context, executable: Executable, externals: Mapping[int, Storage]) -> None:
        """`externals` has the storage of each external allocation, by its index."""
        self._device, self._commands = device, executable.commands
        connection, allocations = device._connection, dict(enumerate(executable.allocations))
        pipelines = [connection.kernel(command.shader).pipeline for command in self._commands]
        with connection.queue.lock:
            own = {index: each for index, each in allocations.items() if each.role != "external"}
            self.storages = {**externals, **_allocate(connection, own)}
        buffers = {index: storage.buffers for index, storage in self.storages.items()}
        self._dispatches = []
        written = {index for index, each in own.items() if each.role == "kept"}
        for pipeline, (shader, windows, params, groups, barrier, _, _, yz) in zip(
            pipelines, self._commands, strict=True
        ):
            bindings = tuple(
                [(buffers[slot][buffer], offset, size) for slot, buffer, offset, size in windows]
            )
            self._dispatches.append(Dispatch(pipeline, bindings, params, groups, barrier, yz))
            pairs = zip(windows, shader.writable, strict=True)
            written.update(window.slot for window, writes in pairs if writes and window.slot in externals)
        self.written = {self.storages[index] for index in written}
        """The tensors' storages that a replay changes."""
        self._error_flags = [(each.message, self.storages[i]) for i, each in own.items() if each.message]
        self._budget = connection.queue.budget(device.limits.work)
        self._recorded = _Recorded(connection.queue, self._dispatches, self._batches(self._budget))

    @property
    def recordings(self) -> list[Recording]:
        return self._recorded.recordings

    def run(self) -> None:
        """The caller holds the queue's lock."""
        for storage in self.written:
            storage.version = tick()
            if storage.derived:
                storage.derived.clear()
        for message, error_flag in self._error_flags:
            self._device._error_flags.watch(message, error_flag)
        labels = (command.label for command in self._commands)
        self._keep_pace()
        recordings = zip(self.recordings, self._recorded.batches.values(), strict=True)
        self._device._connection.queue.replay(recordings, zip(self._dispatches, labels, strict=True))

    def _batches(self, budget: float) -> dict[range, float]:
        """The dispatches of each submission, and their work."""
        batches, start, work = {}, 0, 0.0
        for index, command in enumerate(self._commands):
            if index > start and (work + command.work > budget or index - start == _MOST_DISPATCHES):
                batches[range(start, index)] = work
                start, work = index, 0.0
            work += command.work
        if self._commands:
            batches[range(start, len(self._commands))] = work
        return batches

    def _keep_pace(self) -> None:
        """Regroups the submissions if the device's measured speed has doubled or halved meanwhile."""
        queue = self._device._connection.queue
        budget = queue.budget(self._device.limits.work)
        if self._budget / 2 < budget < self._budget * 2:
            return
        if (batches := self._batches(budget)) != self._recorded.batches:
            # With no room for new recordings, the old ones still serve.
            with suppress(OutOfMemoryError):
                self._recorded = _Recorded(queue, self._dispatches, batches)
        self._budget = budget
