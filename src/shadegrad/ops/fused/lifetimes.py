"""Keeps a fusion from costing memory. A fused call runs where the last of its parts did."""

from collections.abc import Iterable

from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.graph import Call, Graph


def _bytes(storages: Iterable[Storage]) -> int:
    return sum(sum(storage.sizes) for storage in set(storages))


def may_wait(graph: Graph, call: Call, until: Call) -> bool:
    """Whether `call` can run as late as `until`, which keeps its inputs alive in place of its results."""
    results = _bytes(each.storage for each in call.made)
    kept = _bytes(
        storage
        for storage, _ in call.inputs.values()
        if graph.is_temporary(storage) and graph.users(storage)[-1].order < until.order
    )
    if kept <= results:
        return True
    # Making the other operand of `until` is no harm, since the fused call needs that beside these inputs.
    between = graph.calls[graph.position(call) + 1 : graph.position(until)]
    return _bytes(value.storage for each in between for value in each.made) <= 2 * results
