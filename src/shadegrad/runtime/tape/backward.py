"""Walks the tape from a result back to the leaves, youngest node first."""

import threading
from collections.abc import Sequence
from operator import attrgetter

from shadegrad.core.dtypes import F32
from shadegrad.core.errors import CaptureError, GradientError
from shadegrad.core.view import View, buffer_sizes, fresh_view, repeats
from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.settings import taping
from shadegrad.runtime.tape.gradient_sum import GradientSum, accumulate
from shadegrad.runtime.tape.journal import held_grad, open_journal, put_grad
from shadegrad.runtime.tape.nodes import Edge, Leaf, Node, OpNode, Result, current_block
from shadegrad.runtime.tensor_base import TensorBase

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


def _is_unshared(grad: TensorBase, since: int, others: Sequence[TensorBase]) -> bool:
    """Whether a gradient is all of a storage that the last rule made for it alone."""
    storage = grad._storage
    return (
        storage.born > since
        and sum(other._storage is storage for other in others) <= 1
        and grad._view == fresh_view(grad.shape, grad.dtype, grad.device.limits)
        and list(storage.sizes) == buffer_sizes(grad._view)
    )


def _add_to_slice(leaf: Leaf, view: View, grad: TensorBase) -> bool:
    """Adds straight to a part of an f32 `.grad`, so that the parts of one flat leaf are never joined."""
    tensor = leaf.tensor()
    if view.size >= leaf.view.size or grad.shape != view.shape or repeats(view) or view.dtype != F32:
        return False
    with _settling:
        held = held_grad(tensor, "add") if tensor is not None and type(tensor._node) is Leaf else None
        # A rule that is yet to run may have saved the `.grad`.
        if held is None or held._view != leaf.view or held._storage.savers:
            return False
        accumulate(held._with(view), grad)
    return True


class _Walk:
    def __init__(self, start: Node) -> None:
        self.uses = _survey(start)
        self.sums: dict[Node, GradientSum] = {}
        self.gathered: dict[Node, dict[int, TensorBase]] = {}
        """For a call with several results, the gradients of those that were used."""

    def visit(self, node: Node) -> Sequence[TensorBase]:
        """The gradient on each of its edges."""
        if type(node) is Result:
            self.gathered.setdefault(node.edges[0][0], {})[node.index] = self.sums.pop(node).total()
            return []
        if type(node) is OpNode and node in self.gathered:
            return node.gradients(tuple(map(self.gathered.pop(node).get, range(node.results))))
        return node.gradients(self.sums.pop(node).total())

    def deliver(self, edges: Sequence[Edge], gradients: Sequence[TensorBase], since: int) -> None:
        for (node, view), grad in zip(edges, gradients, strict=True):
            if not (type(node) is Leaf and _add_to_slice(node, view, grad)):
                if node not in self.sums:
                    self.sums[node] = GradientSum(node.view)
                self.sums[node].add(view, grad)
            if type(node) is Leaf:
                self.uses[node] -= 1
                if not self.uses[node]:
                    self._settle(node, gradients, since)

    def _settle(self, leaf: Leaf, others: Sequence[TensorBase], since: int) -> None:
        tensor, terms = leaf.tensor(), self.sums.pop(leaf, None)
        if terms is None or tensor is None or type(tensor._node) is not Leaf:
            return
        grad = terms.total()
        with _settling:
            if (held := held_grad(tensor, "add")) is not None:
                accumulate(held, grad)
            else:
                put_grad(tensor, grad.detach() if _is_unshared(grad, since, others) else grad.clone())


def run_backward(start: Edge, grad: TensorBase, retain_graph: bool) -> None:
    if current_block.get():
        raise GradientError("backward: called inside recompute, which would repeat it; call it outside")
    walk = _Walk(start[0])
    nodes = sorted([node for node in walk.uses if type(node) is not Leaf], key=attrgetter("order"))
    if journal := open_journal():
        if nodes and nodes[0].order < journal.start:
            raise CaptureError(
                "capture: backward reaches a result that was computed before the capture; compute it "
                "inside fn, or detach() it"
            )
        journal.ran_backward = True
    leaves = [node.tensor() for node in walk.uses if type(node) is Leaf]
    grads = [held_grad(leaf, "add") for leaf in leaves if leaf is not None and type(leaf._node) is Leaf]
    held = [each._storage for each in grads if each is not None]
    token = taping.set(False)
    try:
        # `y.backward(x.grad)` would change its own input on the way.
        walk.deliver([start], [grad.clone() if grad._storage in held else grad.detach()], tick())
        for node in reversed(nodes):
            since, edges = tick(), () if type(node) is Result else node.edges
            gradients = walk.visit(node)
            if not retain_graph:
                node.release()
            walk.deliver(edges, gradients, since)
            del gradients
    finally:
        taping.reset(token)
