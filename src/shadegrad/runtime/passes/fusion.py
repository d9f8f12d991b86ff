"""Tries the patterns that replace several calls by one fused op. Each stands beside its op, in ops/fused."""

from collections import defaultdict
from collections.abc import Callable

from shadegrad.core.errors import LimitError
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.registry import BUILT_IN

Pattern = Callable[[Graph, Call], bool]
"""Looks at one call and its neighbours, and says whether it has replaced them."""

_patterns: defaultdict[int, defaultdict[str, list[Pattern]]] = defaultdict(lambda: defaultdict(list))


def fusion(*ops: str, phase: int = 0) -> Callable[[Pattern], Pattern]:
    """Has a pattern tried on each call of these ops. A phase goes through the whole graph before the next."""

    def register(pattern: Pattern) -> Pattern:
        for op in ops:
            _patterns[phase][op].append(pattern)
        return pattern

    return register


def phases() -> list[int]:
    return sorted(_patterns)


def fuse(graph: Graph, phase: int) -> bool:
    """Whether anything changed. The calls that patterns put in are tried too."""
    patterns, changed = _patterns[phase], False
    tried: set[Call] = set()
    index = 0
    while index < len(graph.calls):
        call = graph.calls[index]
        index += 1
        # A user's op may have taken the name of one of ours.
        if call in tried or BUILT_IN.get(call.op.name) is not call.op:
            continue
        tried.add(call)
        graph.changed_from = index - 1
        if any(_matches(pattern, graph, call) for pattern in patterns.get(call.op.name, ())):
            changed, index = True, graph.changed_from
    return changed


def _matches(pattern: Pattern, graph: Graph, call: Call) -> bool:
    try:
        return pattern(graph, call)
    except LimitError:
        # The fused op does not fit this device, but its parts do.
        return False
