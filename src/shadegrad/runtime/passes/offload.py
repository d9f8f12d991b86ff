"""Offloads temporaries to host memory while they are idle, and overlaps the copies with other work."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shadegrad.core.dtypes import F32
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Call, Graph, Value
from shadegrad.runtime.registry import BUILT_IN

_MOST_LEAD = 32
"""A copy gets at most this many calls to overlap with, since its temporary takes device memory meanwhile."""
_MARGIN = 2
"""It gets this many times its own work, as some of that is in barrier groups too small to hide it."""


class _Idle(NamedTuple):
    """A temporary, and the positions of some calls that use it."""

    value: Value
    written: int
    last_use: int
    next_use: int


def offload(graph: Graph, across: Call) -> None:
    """Offloads the f32 temporaries that are idle for long around a call, such as a training step's loss.

    The calls around each copy leave it room to move. `lowering.overlap` picks its barrier group.
    """
    calls, transfer = graph.calls, BUILT_IN["transfer"]
    before: defaultdict[int, list[Call]] = defaultdict(list)
    fetched: dict[Storage, Storage] = {}
    middle = graph.position(across)
    idle = list(_idle_around(graph, middle))
    stores = {
        each: graph.call(across.target, transfer, {"source": each.value}, to_host=True) for each in idle
    }
    # There is one bus, so each copy overlaps with other calls than the one before it.
    busy = 0
    for each in sorted(idle, key=lambda each: each.written):
        start = max(each.written + 1, busy)
        busy = _hiding(calls, stores[each], start, min(each.last_use + _MOST_LEAD, middle))
        before[max(busy, each.last_use + 1)].append(stores[each])
    busy = len(calls)
    for each in sorted(idle, key=lambda each: -each.next_use):
        fetch = graph.call(across.target, transfer, {"source": stores[each].outputs[0]})
        start = min(each.next_use, busy) - 1
        busy = _hiding(calls, fetch, start, max(each.next_use - _MOST_LEAD, middle), -1) + 1
        before[busy].append(fetch)
        fetched[each.value.storage] = fetch.outputs[0].storage

    rewritten = []
    for index, call in enumerate(calls):
        moved = index > middle and not fetched.keys().isdisjoint(call.storages.values())
        rewritten += [*before.get(index, ()), call.renamed(fetched) if moved else call]
    graph.splice(0, len(calls), rewritten)


def _idle_around(graph: Graph, middle: int) -> Iterator[_Idle]:
    for call in graph.calls[:middle]:
        for value in call.made:
            if value.dtype != F32 or value.storage.host or not graph.is_temporary(value.storage):
                continue
            uses = [graph.position(user) for user in graph.users(value.storage)]
            if uses[-1] < middle or middle in uses:
                continue
            last_use, next_use = max(at for at in uses if at < middle), min(at for at in uses if at > middle)
            if next_use - last_use > 2 * _MOST_LEAD:
                written = max(at for at in map(graph.position, graph.writers(value.storage)) if at < middle)
                yield _Idle(value, written, last_use, next_use)


def _hiding(calls: list[Call], copy: Call, start: int, stop: int, step: int = 1) -> int:
    """The first position from `start` that has enough work before it to overlap the copy, or else `stop`."""
    wanted = _MARGIN * _work(copy)
    for index in range(start, stop, step):
        wanted -= _work(calls[index])
        if wanted <= 0:
            return index + step
    return stop


def _work(call: Call) -> float:
    return sum(stage.work for stage in call.plan.stages)
