"""The passes that every capture goes through."""

from shadegrad.runtime.graph import Graph
from shadegrad.runtime.passes import fusion
from shadegrad.runtime.passes.redundancy import drop_dead_calls, share_repeated_calls


def optimise(graph: Graph) -> None:
    if "fusion" not in graph.limits.features:
        return
    _tidy(graph)
    for phase in fusion.phases():
        if fusion.fuse(graph, phase):
            _tidy(graph)


def _tidy(graph: Graph) -> None:
    """Patterns count a value's readers, so those that are not needed go first."""
    drop_dead_calls(graph)
    share_repeated_calls(graph)
