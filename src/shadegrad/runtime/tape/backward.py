"""Walks the tape from a result back to the leaves, youngest node first."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from shadegrad.core.errors import CaptureError, GradientError
from shadegrad.core.view import buffer_sizes, fresh_view
from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.tape.gradient_sum import GradientSum, accumulate
from shadegrad.runtime.tape.graph import Edge, Leaf, Node, current_block, recording
from shadegrad.runtime.trace import capturing, held_grad, put_grad

if TYPE_CHECKING:
    from shadegrad.runtime.tensor import Tensor

_settling = threading.Lock()
"""Threads may each walk a graph of their own to the same leaves."""


def _survey(start: Node) -> dict[Node, int]:
    """The edges into each node. What can be known to fail does so here, before any `.grad` has changed."""
    uses, stack = {start: 1}, [start]
    while stack:
        node = stack.pop()
        if node.problem:
            raise GradientError(f"backward: {node.problem}")
        for saved in node.saved:
            saved.check()
        for source, _ in node.edges:
            if source in uses:
                uses[source] += 1
            else:
                uses[source] = 1
                stack.append(source)
    return uses


def _is_unshared(grad: Tensor, since: int, others: Sequence[Tensor]) -> bool:
    """Whether a gradient is all of a storage that the last rule made for it alone."""
    storage = grad._storage
    return (
        storage.born > since
        and sum(other._storage is storage for other in others) <= 1
        and grad._view == fresh_view(grad.shape, grad.dtype, grad.device.limits)
        and list(storage.sizes) == buffer_sizes(grad._view)
    )


class _Walk:
    def __init__(self, start: Node) -> None:
        self.uses = _survey(start)
        self.sums: dict[Node, GradientSum] = {}

    def deliver(self, edges: Sequence[Edge], gradients: Sequence[Tensor], since: int) -> None:
        for (node, view), grad in zip(edges, gradients, strict=True):
            if node not in self.sums:
                self.sums[node] = GradientSum(node.view)
            self.sums[node].add(view, grad)
            if type(node) is Leaf:
                self.uses[node] -= 1
                if not self.uses[node]:
                    self._settle(node, gradients, since)

    def _settle(self, leaf: Leaf, others: Sequence[Tensor], since: int) -> None:
        tensor, terms = leaf.tensor(), self.sums.pop(leaf)
        if tensor is None or type(tensor._node) is not Leaf:
            return
        grad = terms.total()
        with _settling:
            if (held := held_grad(tensor, "add")) is not None:
                accumulate(held, grad)
            else:
                put_grad(tensor, grad.detach() if _is_unshared(grad, since, others) else grad.clone())


def run_backward(start: Edge, grad: Tensor, retain_graph: bool) -> None:
    if current_block.get():
        raise GradientError("backward: called inside recompute, which would repeat it; call it outside")
    walk = _Walk(start[0])
    nodes = sorted([node for node in walk.uses if type(node) is not Leaf], key=attrgetter("order"))
    if trace := capturing.trace:
        if nodes and nodes[0].order < trace.start:
            raise CaptureError(
                "capture: backward reaches a result that was computed before the capture; compute it "
                "inside fn, or detach() it"
            )
        trace.ran_backward = True
    leaves = [node.tensor() for node in walk.uses if type(node) is Leaf]
    grads = [held_grad(leaf, "add") for leaf in leaves if leaf is not None and type(leaf._node) is Leaf]
    held = [each._storage for each in grads if each is not None]
    token = recording.set(False)
    try:
        # `y.backward(x.grad)` would change its own input on the way.
        walk.deliver([start], [grad.clone() if grad._storage in held else grad.detach()], tick())
        for node in reversed(nodes):
            since, edges = tick(), node.edges
            gradients = node.gradients(walk.sums.pop(node).total())
            if not retain_graph:
                node.release()
            walk.deliver(edges, gradients, since)
            del gradients
    finally:
        recording.reset(token)
