"""Turns a trace into recordings: gives temporaries their buffers, places barriers, and cuts submissions."""

from collections.abc import Collection, Iterator, Sequence

from shadegrad.core.lifetimes import Room, Span, assign_rooms
from shadegrad.runtime.backends.base import Dispatch
from shadegrad.runtime.capture_trace import Place, Temporary, Trace, Traced
from shadegrad.runtime.storage import Storage, tick

_MOST_DISPATCHES = 8192
"""In one recording. The work budget leaves out what a dispatch takes to start."""
_SMALL_BYTES = 1 << 20
_LINGER = 8
"""A small temporary lives up to this many dispatches longer, if reusing it sooner would add a barrier."""


def _barriers(dispatches: Sequence[Traced]) -> list[bool]:
    """For each, whether it reads bytes written since the last barrier, or writes bytes used since."""
    used: dict[Place, tuple[int, int]] = {}
    written: dict[Place, tuple[int, int]] = {}
    flags = []
    for step, places in dispatches:
        accesses = [
            (place, window.offset, window.offset + window.size, writes)
            for place, window, writes in zip(places, step.windows, step.writable, strict=True)
        ]
        barrier = False
        for place, start, end, writes in accesses:
            low, high = (used if writes else written).get(place, (0, 0))
            barrier |= start < high and low < end
        if barrier:
            used.clear()
            written.clear()
        for place, start, end, writes in accesses:
            for ranges in (used, written) if writes else (used,):
                low, high = ranges.get(place, (start, end))
                ranges[place] = min(low, start), max(high, end)
        flags.append(barrier)
    return flags


def _spans(dispatches: Sequence[Traced]) -> dict[Temporary, Span]:
    spans: dict[Temporary, Span] = {}
    for index, (_, places) in enumerate(dispatches):
        for place in places:
            if type(place) is Temporary:
                spans[place] = Span(spans[place].first if place in spans else index, index, place.size)
    return spans


def _lingering(span: Span, barriers: Sequence[bool]) -> Span:
    if span.size > _SMALL_BYTES:
        return span
    ahead = [*barriers[span.last + 1 : span.last + 1 + _LINGER], True]
    return span._replace(last=span.last + ahead.index(True))


class Program:
    """Owns the memory and the recordings of a plan."""

    def __init__(self, trace: Trace, inputs: Collection[Storage], results: Collection[Storage]) -> None:
        """`inputs` are filled before a replay and `results` are read after it. Both are virtual."""
        assert trace.device
        self.trace, self._device = trace, trace.device
        self._connection = connection = trace.device._connection
        kept = {storage: trace.temporaries(storage) for storage in (*inputs, *results)}
        spans, end = _spans(trace.dispatches), len(trace.dispatches)
        self.last_uses = {
            storage: end if storage in results else max(spans[t].last if t in spans else -1 for t in own)
            for storage, own in kept.items()
        }
        barriers = _barriers(trace.dispatches)
        spans = {temporary: _lingering(span, barriers) for temporary, span in spans.items()}
        with connection.queue.lock:
            self.homes = {storage: Storage(connection.pool, storage.sizes) for storage in kept}
            buffers: dict[Place, Place] = {}
            # Before a result is written, and after an input is read, its memory serves as scratch.
            rooms: dict[Place, Room] = {}
            for storage, own in kept.items():
                for temporary, buffer in zip(own, self.homes[storage].buffers, strict=True):
                    first, last, size = spans.pop(temporary, Span(0, 0, temporary.size))
                    taken = range(
                        0 if storage in inputs else first, (end if storage in results else last) + 1
                    )
                    buffers[temporary], rooms[buffer] = buffer, Room(size, taken)
            self._scratch = self._place(spans, rooms, buffers)
        bound = [(step, [buffers.get(p, p) for p in places]) for step, places in trace.dispatches]
        self.dispatches = []
        for (step, places), barrier in zip(bound, _barriers(bound), strict=True):
            bindings = tuple([(p, w.offset, w.size) for p, w in zip(places, step.windows, strict=True)])
            self.dispatches.append(Dispatch(step.pipeline, bindings, step.params, step.groups, barrier))
        self.recordings = connection.queue.make_recordings(self, list(self._batches()))
        self.written = {*trace.first_writes, *self.homes.values()}

    def _place(
        self, spans: dict[Temporary, Span], rooms: dict[Place, Room], buffers: dict[Place, Place]
    ) -> set[Storage]:
        """Adds each temporary to `buffers`, and gives the scratch storage that this takes.

        Scratch holds nothing between replays, and the queue orders replays, so all plans can share it.
        """
        connection = self._connection
        shared = {storage.buffers[0]: storage for storage in list(connection.scratch)}
        rooms = rooms | {buffer: Room(storage.sizes[0], borrowed=True) for buffer, storage in shared.items()}
        scratch = set()
        for temporary, room in assign_rooms(spans, rooms).items():
            if room is temporary:
                storage = Storage(connection.pool, [temporary.size])
                connection.scratch[storage] = None
                shared[room := storage.buffers[0]] = storage
            buffer = buffers[temporary] = buffers.get(room, room)
            if buffer in shared:
                scratch.add(shared[buffer])
        return scratch

    def _batches(self) -> Iterator[list[Dispatch]]:
        start, work = 0, 0.0
        for index, (step, _) in enumerate(self.trace.dispatches):
            if index > start and (
                work + step.work > self._device.limits.work or index - start == _MOST_DISPATCHES
            ):
                yield self.dispatches[start:index]
                start, work = index, 0.0
            work += step.work
        if self.dispatches:
            yield self.dispatches[start:]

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
        for message, alarm in self.trace.alarms.values():
            self._device._watch(message, alarm)
        labels = (step.label for step, _ in self.trace.dispatches)
        self._connection.queue.replay(self.recordings, zip(self.dispatches, labels, strict=True))
