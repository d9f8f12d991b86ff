"""Removes work that is not needed: calls whose results nothing reads, and calls that repeat another."""

from collections import Counter
from collections.abc import Hashable

from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.passes.rewriting import replace

_NEAR = 64
"""Sharing keeps the first call's result alive for longer, so the second follows within this many calls."""


def drop_dead_calls(graph: Graph) -> None:
    """A call that may report an index out of range always stays."""
    needed: set[Storage] = set()
    live = []
    for call in reversed(graph.calls):
        reports = any(slot.error_flag for slot in call.plan.slots)
        if reports or any(v.storage in needed or not graph.is_temporary(v.storage) for v in call.writes):
            needed.update(call.storages.values())
            live.append(call)
    if len(live) < len(graph.calls):
        graph.splice(0, len(graph.calls), live[::-1])


def share_repeated_calls(graph: Graph) -> None:
    writes: Counter[Storage] = Counter()
    seen: dict[Hashable, tuple[int, Call]] = {}
    index = 0
    while index < len(graph.calls):
        call = graph.calls[index]
        key = (
            call.planned,
            call.scope,
            *[(each.storage, writes[each.storage]) for each in call.inputs.values()],
        )
        at, first = seen.get(key, (0, None))
        if first and index - at <= _NEAR and first in graph:
            if replace(graph, [call], [], dict(zip(call.made, first.made, strict=True))):
                continue
        elif not call.changed and all(graph.producer(each) for each in call.made):
            seen[key] = index, call
        writes.update(each.storage for each in call.writes)
        index += 1
