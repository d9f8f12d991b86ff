"""Turns a trace into recordings: gives temporaries their buffers, places barriers, and cuts submissions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from shadegrad.core.errors import OutOfMemoryError
from shadegrad.core.lifetimes import Room, Span, assign_rooms
from shadegrad.core.view import BUFFER_GRAIN
from shadegrad.runtime.backends.base import Buffer, Dispatch, Recording
from shadegrad.runtime.execution.queue import Queue, Step
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.trace import Place, Temporary, Trace, Traced

_MOST_DISPATCHES = 8192
"""In one recording. The work budget leaves out what a dispatch takes to start."""
_SMALL_BYTES = 1 << 20
_LINGER = 8
"""A small temporary lives up to this many dispatches longer, if reusing it sooner would add a barrier."""
_MOST_RANGES = 64
"""Of one buffer between two barriers. More count as one range that spans them all."""

Bindings = tuple[tuple[Place, int, int], ...]
Addresses = dict[Place, tuple[Buffer, int]]


def _barriers(steps: Sequence[Step], bindings: Sequence[Bindings]) -> list[bool]:
    """For each, whether it reads bytes written since the last barrier, or writes bytes used since."""
    recent: defaultdict[Place, list[tuple[int, int, bool]]] = defaultdict(list)
    flags = []
    for step, own in zip(steps, bindings, strict=True):
        accesses = list(zip(own, step.writable, strict=True))
        flags.append(
            any(
                (writes or wrote) and start < high and low < start + size
                for (place, start, size), writes in accesses
                for low, high, wrote in recent.get(place, ())
            )
        )
        if flags[-1]:
            recent.clear()
        for (place, start, size), writes in accesses:
            ranges = recent[place]
            ranges.append((start, start + size, writes))
            if len(ranges) > _MOST_RANGES:
                lows, highs, written = zip(*ranges, strict=True)
                ranges[:] = [(min(lows), max(highs), any(written))]
    return flags


def _bind(dispatches: Sequence[Traced], addresses: Addresses) -> list[Bindings]:
    bound = []
    for step, places in dispatches:
        pairs = zip([addresses.get(place, (place, 0)) for place in places], step.windows, strict=True)
        bound.append(tuple([(buffer, base + w.offset, w.size) for (buffer, base), w in pairs]))
    return bound


def _uses(dispatches: Sequence[Traced]) -> defaultdict[Temporary, list[int]]:
    uses = defaultdict(list)
    for index, (_, places) in enumerate(dispatches):
        for place in places:
            if type(place) is Temporary:
                uses[place].append(index)
    return uses


def _stretch(first: int, last: int) -> int:
    return (1 << last + 1) - (1 << first)


def _span(size: int, uses: Sequence[int], barriers: Sequence[bool]) -> Span:
    last = uses[-1]
    if size <= _SMALL_BYTES:
        last += [*barriers[last + 1 : last + 1 + _LINGER], True].index(True)
    return Span(size, _stretch(uses[0], last), sum(1 << index for index in set(uses)))


class _Recorded:
    """One grouping of dispatches into submissions. The queue discards the recordings after this is gone."""

    def __init__(self, queue: Queue, dispatches: Sequence[Dispatch], batches: dict[range, float]) -> None:
        self.batches = batches
        self.recordings = queue.make_recordings(
            self, [dispatches[each.start : each.stop] for each in batches]
        )


class Program:
    """Owns the memory and the recordings of a plan."""

    def __init__(self, trace: Trace, inputs: Collection[Storage], results: Collection[Storage]) -> None:
        """`inputs` are filled before a replay and `results` are read after it. Both are virtual."""
        assert trace.device
        self.trace, self._device = trace, trace.device
        self._connection = connection = trace.device._connection
        kept = {storage: trace.temporaries(storage) for storage in (*inputs, *results)}
        steps, uses = [step for step, _ in trace.dispatches], _uses(trace.dispatches)
        barriers = _barriers(steps, _bind(trace.dispatches, {}))
        spans = {temporary: _span(temporary.size, own, barriers) for temporary, own in uses.items()}
        self.last_uses: dict[Storage, int] = {}
        addresses: Addresses = {}
        rooms: dict[Room, Buffer] = {}
        with connection.queue.lock:
            self.homes = {storage: Storage(connection.pool, storage.sizes) for storage in kept}
            for storage, temporaries in kept.items():
                own = [index for temporary in temporaries for index in uses[temporary]]
                last = self.last_uses[storage] = len(steps) if storage in results else max(own, default=-1)
                # Before a result is written, and after an input is read, its memory serves as scratch.
                taken = _stretch(0 if storage in inputs else min(own, default=0), last)
                for temporary, buffer in zip(temporaries, self.homes[storage].buffers, strict=True):
                    alive = spans.pop(temporary).alive if temporary in spans else 0
                    addresses[temporary], rooms[Room(temporary.size, taken | alive)] = (buffer, 0), buffer
            self._scratch = self._place(spans, rooms, addresses)
        bound = _bind(trace.dispatches, addresses)
        self.dispatches = [
            Dispatch(step.pipeline, bindings, step.params, step.groups, barrier)
            for step, bindings, barrier in zip(steps, bound, _barriers(steps, bound), strict=True)
        ]
        self._budget = connection.queue.budget(self._device.limits.work)
        self._recorded = _Recorded(connection.queue, self.dispatches, self._batches(self._budget))
        self.written = {*trace.first_writes, *self.homes.values()}

    def _place(
        self, spans: dict[Temporary, Span], homes: dict[Room, Buffer], addresses: Addresses
    ) -> set[Storage]:
        """Adds each temporary to `addresses`, and gives the scratch storage that this takes.

        Scratch holds nothing between replays, and the queue orders replays, so all plans can share it.
        """
        connection, alignment = self._connection, max(BUFFER_GRAIN, self._device.limits.binding_alignment)
        scratch = {Room(storage.sizes[0], borrowed=True): storage for storage in list(connection.scratch)}
        chosen = assign_rooms(spans, [*homes, *scratch], alignment)
        for temporary, (room, offset) in chosen.items():
            if room not in homes and room not in scratch:
                scratch[room] = Storage(connection.pool, [room.size])
                connection.scratch[scratch[room]] = None
            addresses[temporary] = homes[room] if room in homes else scratch[room].buffers[0], offset
        return {scratch[room] for room, _ in chosen.values() if room in scratch}

    def _batches(self, budget: float) -> dict[range, float]:
        """The dispatches of each submission, and their work."""
        batches, start, work = {}, 0, 0.0
        for index, (step, _) in enumerate(self.trace.dispatches):
            if index > start and (work + step.work > budget or index - start == _MOST_DISPATCHES):
                batches[range(start, index)] = work
                start, work = index, 0.0
            work += step.work
        if self.dispatches:
            batches[range(start, len(self.dispatches))] = work
        return batches

    def _keep_pace(self) -> None:
        """Records again once the device has proved twice as fast, or as slow, as the recordings assume."""
        queue = self._connection.queue
        budget = queue.budget(self._device.limits.work)
        if self._budget / 2 < budget < self._budget * 2:
            return
        if (batches := self._batches(budget)) != self._recorded.batches:
            # With no room for new recordings, the old ones still serve.
            with suppress(OutOfMemoryError):
                self._recorded = _Recorded(queue, self.dispatches, batches)
        self._budget = budget

    @property
    def recordings(self) -> list[Recording]:
        return self._recorded.recordings

    @property
    def memory(self) -> int:
        held = (*self.homes.values(), *self._scratch, *self.trace.constants.values())
        return sum(sum(storage.sizes) for storage in held)

    def replay(self) -> None:
        """The caller holds the queue's lock."""
        for storage in self.written:
            storage.version = tick()
            if storage.derived:
                storage.derived.clear()
        for message, error_flag in self.trace.error_flags.values():
            self._device._error_flags.watch(message, error_flag)
        labels = (step.label for step, _ in self.trace.dispatches)
        self._keep_pace()
        recordings = zip(self.recordings, self._recorded.batches.values(), strict=True)
        self._connection.queue.replay(recordings, zip(self.dispatches, labels, strict=True))
