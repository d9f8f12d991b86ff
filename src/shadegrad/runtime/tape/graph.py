"""The graph that calls leave behind, and the tensors that it keeps for their gradient rules.

A view has no node of its own. It shares its base's, and an edge says which elements were read.
Tensors point to nodes and nodes to older nodes, never back, so reference counts free everything.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import GradientError
from shadegrad.core.view import View, repeats
from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.trace import version_of

if TYPE_CHECKING:
    from shadegrad.runtime.op import Op
    from shadegrad.runtime.tensor import Tensor


class Block(Protocol):
    """A run of a function under `recompute`.

    Inside one, a storage's version is a hash of how its bytes were computed. Two runs thus give equal
    versions to equal values, and only to those.
    """

    start: int

    def keep(self, saved: Saved) -> None: ...


recording: ContextVar[bool] = ContextVar("recording", default=True)
current_block: ContextVar[Block | None] = ContextVar("block", default=None)


class Saved:
    """A tensor as it was when `op` read or made it."""

    __slots__ = ("__weakref__", "name", "op", "restore", "tensor", "version", "view")

    def __init__(self, op: str, name: str, tensor: Tensor) -> None:
        self.op, self.name, self.view, self.version = op, name, tensor._view, version_of(tensor._storage)
        self.hold(tensor.detach())
        if block := current_block.get():
            block.keep(self)

    def hold(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.restore: Callable[[], None] | None = None
        """Set while `tensor` is dropped, to be computed again."""
        storage = tensor._storage
        if storage.savers is None:
            storage.savers = set()
        storage.savers.add(weakref.ref(self, storage.savers.discard))

    def drop(self, restore: Callable[[], None]) -> None:
        assert self.tensor is not None and self.tensor._storage.savers
        self.tensor._storage.savers.discard(weakref.ref(self))
        self.tensor, self.restore = None, restore

    def check(self) -> None:
        if self.tensor is not None and version_of(self.tensor._storage) != self.version:
            raise GradientError(
                f"backward: {self.name} of {self.op} is needed for a gradient, but it was overwritten in "
                f"place after the call; change a clone() instead, or change it after backward"
            )

    def get(self) -> Tensor:
        if self.restore:
            self.restore()
        self.check()
        if self.tensor is None:
            raise GradientError(
                f"recompute: {self.name} of {self.op} came out differently the second time: a tensor that fn "
                "reads was overwritten or rebound, or fn does not do the same on each call"
            )
        return self.tensor


class Node:
    """Where a tensor's values came from. This kind has no gradient, and `problem` says why."""

    __slots__ = ("edges", "order", "problem", "saved", "version", "view")

    def __init__(
        self, tensor: Tensor, edges: Sequence[Edge] = (), saved: Sequence[Saved] = (), problem: str = ""
    ) -> None:
        self.view, self.edges, self.saved, self.problem = tensor._view, edges, saved, problem
        self.version, self.order = version_of(tensor._storage), tick()

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        """One for each edge."""
        raise GradientError(f"backward: {self.problem}")

    def release(self) -> None:
        self.edges = self.saved = ()
        self.problem = (
            "an earlier backward has freed this graph; give that one retain_graph=True, or detach() what "
            "is carried over from it"
        )


Edge = tuple[Node, View]


class Leaf(Node):
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.tensor = weakref.ref(tensor)


def edge(tensor: Tensor) -> Edge | None:
    node = tensor._node if tensor._base is None else tensor._base._node
    if node is None:
        return None
    if type(node) is not Leaf and node.version != version_of(tensor._storage):
        node = Node(
            tensor,
            problem=f"{tensor!r} was overwritten in place under no_grad or through detach(), and then used, "
            "so its history no longer gives its values; change it with gradients on, or detach() it",
        )
    return node, tensor._view


class Call(Node):
    """The first result of an op."""

    __slots__ = ("arguments", "names", "op")
    op: Op
    names: list[str]
    """The input on each edge."""
    arguments: dict[str, Any]
    """What the rule gets besides the saved tensors."""

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        assert self.op.gradient
        found = self.op.gradient(grad, **self.arguments, **{each.name: each.get() for each in self.saved})
        for name in self.names:
            if found.get(name) is None:
                raise _no_gradient(self.op, name)
        return [found[name] for name in self.names]


def _no_gradient(op: Op, name: str) -> GradientError:
    return GradientError(
        f"{op.name}: {name} requires a gradient, but the op has none for it; give {name}.detach()"
    )


def record(
    op: Op,
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Any],
    forward: Callable[[frozenset[str]], tuple[Any, Mapping[str, Tensor]]],
) -> Any:
    """Makes a call of which some inputs require gradients, and links its results to them."""
    edges = {name: found for name, tensor in tensors.items() if (found := edge(tensor))}
    wanted, arguments = frozenset(edges), dict(options)
    reads: set[str] = set()
    if op.gradient and op.saves is None:
        reads.update(tensors)
    elif op.gradient and op.saves is not None:
        arguments["wanted"] = wanted
        for name in edges:
            if name not in op.saves:
                raise _no_gradient(op, name)
            reads.update(op.saves[name])
    saved = []
    for name, tensor in tensors.items():
        if name in reads:
            saved.append(Saved(op.name, name, tensor))
        else:
            arguments[name] = tensor._view

    results, kept = forward(wanted)
    for index, result in enumerate(results if isinstance(results, tuple) else (results,)):
        if result is None:
            continue
        if result._view.dtype not in FLOATS:
            refuse_quantized(op.name, next(iter(edges)), result)
            continue
        if index or not op.gradient or repeats(result._view):
            which = f"result {index} of {op.name}" if op.gradient else op.name
            result._node = Node(
                result, problem=f"{which} has no gradient; detach() it to use it as a constant"
            )
            continue
        if len(saved) < len(reads):
            made = {"result": result, **kept}
            saved += [Saved(op.name, n, each) for n, each in made.items() if n in reads and n not in tensors]
        result._node = call = Call(result, list(edges.values()), saved)
        call.op, call.names, call.arguments = op, list(edges), arguments
    return results


def refuse_quantized(op: str, name: str, result: Tensor) -> None:
    """Integers have no gradient to lose, but blocks stand for real numbers."""
    if result.dtype.quantized:
        raise GradientError(
            f"{op}: {name} requires a gradient, which {result.dtype} cannot carry; give {name}.detach()"
        )
