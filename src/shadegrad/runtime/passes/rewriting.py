"""Replaces some calls of a graph by others, if no call can tell the difference.

A pattern vouches that the new calls compute what the old ones did. Everything else is checked here: other
readers of a result that goes away, writes in place, and the order of the calls in between.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from shadegrad.core.view import View, merge_axes
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Call, Graph, Value

_MOST_BETWEEN = 512
"""Calls between the first and the last that are replaced. The limit keeps a pass's time linear."""


def replace(graph: Graph, old: Iterable[Call], new: Sequence[Call], results: Mapping[Value, Value]) -> bool:
    """`results` says where each result of `old` that other calls read is now. False if nothing was done."""
    gone = set(old)
    if not all(call in graph for call in gone):
        return False
    start, last = (graph.position(end(gone, key=lambda call: call.order)) for end in (min, max))
    sides = _sides(graph.calls[start : last + 1], gone) if last - start <= _MOST_BETWEEN else None
    if sides is None:
        return False
    before, after = sides
    new, moved = _keep_storages(new, results)
    for call in new:
        call.scope = graph.calls[last].scope
    rewrite = _Rewrite(graph, gone, new, graph.calls[start], set(before))
    readers = rewrite.rebased_readers(moved) if rewrite.is_sound(moved) else None
    if readers is None:
        return False
    graph.splice(start, last + 1, [*before, *new, *after])
    for reader, again in readers.items():
        at = graph.position(reader)
        graph.splice(at, at + 1, [again])
    return True


class _Accesses:
    """What some calls read and write."""

    def __init__(self) -> None:
        self._all: defaultdict[Storage, list[tuple[Value, bool]]] = defaultdict(list)

    def add(self, call: Call) -> None:
        for value, writes in _accesses(call):
            self._all[value.storage].append((value, writes))

    def conflict_with(self, call: Call) -> bool:
        return any(
            (writes or wrote) and value.overlaps(other)
            for value, writes in _accesses(call)
            for other, wrote in self._all.get(value.storage, ())
        )


def _accesses(call: Call) -> list[tuple[Value, bool]]:
    return [(value, False) for value in call.inputs.values()] + [(value, True) for value in call.writes]


def _sides(stretch: Sequence[Call], gone: set[Call]) -> tuple[list[Call], list[Call]] | None:
    """The calls that go before the new ones, and after. None if one must come between two old calls."""
    before, after = [], []
    of_gone, of_after = _Accesses(), _Accesses()
    for call in stretch:
        if call in gone:
            if of_after.conflict_with(call):
                return None
            of_gone.add(call)
        elif of_gone.conflict_with(call) or of_after.conflict_with(call):
            after.append(call)
            of_after.add(call)
        else:
            before.append(call)
    return before, after


def _keep_storages(
    new: Sequence[Call], results: Mapping[Value, Value]
) -> tuple[list[Call], dict[Storage, tuple[View, Value]]]:
    """A new result that is laid out like the old one takes its storage. The others have moved."""
    made = {value.storage for call in new for value in call.made}
    uses = Counter(value.storage for value in results.values())
    names, moved = {}, {}
    for was, now in results.items():
        if was == now:
            continue
        alike = was.view == now.view and [*was.storage.sizes] == [*now.storage.sizes]
        if alike and now.storage in made and uses[now.storage] == 1 and was.storage.host == now.storage.host:
            names[now.storage] = was.storage
        else:
            moved[was.storage] = was.view, now
    return [call.renamed(names) if made and names else call for call in new], moved


class _Rewrite:
    def __init__(
        self, graph: Graph, gone: set[Call], new: Sequence[Call], start: Call, before: set[Call]
    ) -> None:
        self._graph, self._gone, self._new, self._start, self._before = graph, gone, new, start, before
        self._made = {value.storage for call in new for value in call.made}
        self._lost = {value.storage for call in gone for value in call.made} - self._made
        changed = {value.storage for call in gone for value in call.changed}
        self._overwritten = {value.storage for call in new for value in call.changed} - changed - self._made
        """Storages that the new calls reuse for their results."""

    def _later(self, find: Callable[[Storage, Call], list[Call]], *storages: Storage) -> Iterator[Call]:
        """The users or the writers of some storages that will come after the new calls."""
        calls = (call for storage in storages for call in find(storage, self._start))
        return (call for call in calls if call not in self._gone and call not in self._before)

    def is_sound(self, moved: Mapping[Storage, tuple[View, Value]]) -> bool:
        graph = self._graph
        read = {value.storage for call in self._new for value in call.inputs.values()}
        extra = read - self._made - {value.storage for call in self._gone for value in call.inputs.values()}
        unread = (self._lost - moved.keys()) | self._overwritten
        return (
            read.isdisjoint(self._lost)
            and not _reads_ahead(self._new)
            and moved.keys() <= self._lost
            and all(map(graph.is_temporary, self._lost | self._overwritten))
            and not any(self._later(graph.users, *unread))
            and not any(self._later(graph.writers, *extra))
            and not any(map(_races, self._new))
            and self._moves_are_sound(moved)
        )

    def _moves_are_sound(self, moved: Mapping[Storage, tuple[View, Value]]) -> bool:
        """A write to a result that has moved must reach nothing else, and no other write may reach it."""
        uses = Counter(now.storage for _, now in moved.values())
        for storage, (_, now) in moved.items():
            alone = uses[now.storage] == 1 and now.storage in self._made | self._overwritten
            if any(self._later(self._graph.writers, now.storage, *([] if alone else [storage]))):
                return False
        return True

    def rebased_readers(self, moved: Mapping[Storage, tuple[View, Value]]) -> dict[Call, Call] | None:
        """For each call that reads a moved result, the same call on its new place."""
        readers = {}
        for call in dict.fromkeys(self._later(self._graph.users, *moved)):
            inputs = dict(call.inputs)
            for name, (storage, view) in call.inputs.items():
                if storage in moved:
                    was, now = moved[storage]
                    if (place := rebased(view, was, now.view)) is None:
                        return None
                    inputs[name] = Value(now.storage, place)
            if (again := self._again(call, inputs)) is None or _races(again):
                return None
            readers[call] = again
        return readers

    def _again(self, call: Call, inputs: Mapping[str, Value]) -> Call | None:
        if all(inputs[name].view == each.view for name, each in call.inputs.items()):
            # It keeps its plan, so that it can in turn be shared with a call that it repeats.
            storages = dict(enumerate(each.storage for each in inputs.values()))
            return Call(call.planned, {**call.storages, **storages}, call.scope)
        try:
            again = self._graph.call(call.target, call.op, inputs, **call.options)
        except Exception:
            # A user's op may refuse a view in any way that it likes, and the user did not give this one.
            return None
        if [each.view for each in again.made] != [each.view for each in call.made]:
            return None
        for now, was in zip(again.outputs, call.outputs, strict=True):
            if was and any(was.storage is each.storage for each in call.made) and now.view != was.view:
                return None
        again = again.renamed(
            {now.storage: was.storage for now, was in zip(again.made, call.made, strict=True)}
        )
        again.scope = call.scope
        return again


def _reads_ahead(calls: Sequence[Call]) -> bool:
    """Whether one takes a storage that it makes itself, or that a later one makes.

    That happens when calls are merged as independent though one reads the other's result.
    """
    unmade: set[Storage] = set()
    for call in reversed(calls):
        unmade.update(value.storage for value in call.made)
        if any(value.storage in unmade for value in call.inputs.values()):
            return True
    return False


def _races(call: Call) -> bool:
    """Whether it changes a storage that it also takes under another name.

    WebGPU refuses to bind a buffer both ways in one dispatch, even in ranges that lie apart.
    """
    inputs = list(call.inputs.values())
    for a, b in permutations(range(len(inputs)), 2):
        if a in call.planned.changed_inputs and inputs[a].storage is inputs[b].storage:
            together = any({a, b} <= {view.slot for view in stage.views} for stage in call.plan.stages)
            if together or inputs[a].overlaps(inputs[b]):
                return True
    return False


def rebased(view: View, was: View, now: View) -> View | None:
    """A view of the elements of `was`, once those lie as in `now`. None if strides cannot express it."""
    if was == now:
        return view
    if (was.shape, was.dtype) != (now.shape, now.dtype) or view.dtype != was.dtype or not view.size:
        return None
    order = sorted(range(was.ndim), key=lambda axis: -was.strides[axis])
    was, now = merge_axes([was.permute(order), now.permute(order)])
    if min((*was.strides, 1)) < 1 or min((*view.strides, view.offset - was.offset)) < 0:
        return None
    # The highest index that the view reaches on each axis of `was`.
    reach = [0] * was.ndim

    def translate(distance: int, times: int) -> int | None:
        total = 0
        for axis, stride in enumerate(was.strides):
            steps, distance = divmod(distance, stride)
            reach[axis] += steps * times
            total += steps * now.strides[axis]
        return None if distance else total

    offset = translate(view.offset - was.offset, 1)
    strides = [translate(s, n - 1) if n > 1 else s for n, s in zip(view.shape, view.strides, strict=True)]
    if offset is None or None in strides or any(map(int.__ge__, reach, was.shape)):
        return None
    return now.restride(view.shape, [each or 0 for each in strides])._replace(offset=now.offset + offset)
