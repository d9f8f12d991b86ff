"""The nodes that calls leave behind, and the tensors that it keeps for their gradient rules.

A view has no node of its own. It shares its base's, and an edge says which elements were read.
Tensors point to nodes and nodes to older nodes, never back, so reference counts free everything.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import GradientError
from shadegrad.core.view import View, repeats
from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.plannable import Plannable
from shadegrad.runtime.tape.fingerprints import fingerprint_of, version_of
from shadegrad.runtime.tensor_base import TensorBase, describe


class Differentiable(Plannable):
    """The part of an op that the tape uses."""

    gradient: Callable[..., Mapping[str, Any]] | None = None
    """`gradient(grad, **arguments)` gives, by input name, the gradients of the first result.

    Each may have any float type, and the shape that its input was broadcast to.
    """
    gradients: Callable[..., Mapping[str, Any]] | None = None
    """`gradients(grads, **arguments)` does so for all results. `grads` has None for one that nothing used."""
    saves: Mapping[str, tuple[str, ...]] | None = None
    """For each input that has a gradient, what its rule reads: inputs, results, or what `forward` keeps.

    The results are "result", "result1" and so on. Only what the wanted gradients read is kept. The rule then
    also gets `wanted`, the names to give, and a `View` in place of each other input. With None it gets every
    input, and nothing else.
    """


def rule_of(op: Differentiable) -> Callable[..., Mapping[str, Any]] | None:
    return op.gradients or op.gradient


class Block(Protocol):
    """A run of a function under `recompute`."""

    start: int

    def keep(self, saved: Saved) -> None: ...


current_block: ContextVar[Block | None] = ContextVar("block", default=None)


class Saved:
    """A tensor as it was when `op` read or made it."""

    __slots__ = ("__weakref__", "fingerprint", "name", "op", "restore", "tensor", "version", "view")

    def __init__(self, op: str, name: str, tensor: TensorBase) -> None:
        self.op, self.name, self.view = op, name, tensor._view
        self.hold(tensor.detach())
        if block := current_block.get():
            self.fingerprint = fingerprint_of(tensor._storage, block.start)
            block.keep(self)

    def hold(self, tensor: TensorBase) -> None:
        self.tensor: TensorBase | None = tensor
        self.restore: Callable[[], None] | None = None
        """Set while `tensor` is dropped, to be computed again."""
        storage = tensor._storage
        self.version = version_of(storage)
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

    def get(self) -> TensorBase:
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
        self, tensor: TensorBase, edges: Sequence[Edge] = (), saved: Sequence[Saved] = (), problem: str = ""
    ) -> None:
        self.view, self.edges, self.saved, self.problem = tensor._view, edges, saved, problem
        self.version, self.order = version_of(tensor._storage), tick()

    def gradients(self, grad: TensorBase) -> Sequence[TensorBase]:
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

    def __init__(self, tensor: TensorBase) -> None:
        super().__init__(tensor)
        self.tensor = weakref.ref(tensor)


def is_leaf(tensor: TensorBase) -> bool:
    return type(tensor._node) is Leaf


def edge(tensor: TensorBase) -> Edge | None:
    node = tensor._node if tensor._base is None else tensor._base._node
    if node is None:
        return None
    if type(node) is not Leaf and node.version != version_of(tensor._storage):
        node = Node(
            tensor,
            problem=f"{describe(tensor)} was overwritten in place under no_grad or through detach(), and "
            "then used, so its history no longer gives its values; change it with gradients on, or "
            "detach() it",
        )
    return node, tensor._view


class OpNode(Node):
    """A call of an op. It is the first result's node, or with `gradients` lies behind each result's."""

    __slots__ = ("arguments", "names", "op", "results")
    op: Differentiable
    names: list[str]
    """The input on each edge."""
    arguments: dict[str, Any]
    """What the rule gets besides the saved tensors."""
    results: int

    def gradients(self, grad: TensorBase | tuple[TensorBase | None, ...]) -> Sequence[TensorBase]:
        rule = rule_of(self.op)
        assert rule
        found = rule(grad, **self.arguments, **{each.name: each.get() for each in self.saved})
        for name in self.names:
            if found.get(name) is None:
                raise _no_gradient(self.op, name)
        return [found[name] for name in self.names]


class Result(Node):
    """One of several results that have gradients. Its one edge goes to their call, which gathers them."""

    __slots__ = ("index",)
    index: int


def _no_gradient(op: Differentiable, name: str) -> GradientError:
    return GradientError(
        f"{op.name}: {name} requires a gradient, but the op has none for it; give {name}.detach()"
    )


def record(
    op: Differentiable,
    tensors: Mapping[str, TensorBase],
    options: Mapping[str, Any],
    forward: Callable[[frozenset[str]], tuple[Any, Mapping[str, TensorBase]]],
) -> Any:
    """Makes a call of which some inputs require gradients, and links its results to them."""
    edges = {name: found for name, tensor in tensors.items() if (found := edge(tensor))}
    wanted, arguments, has_rule = frozenset(edges), dict(options), rule_of(op)
    reads: set[str] = set()
    if has_rule and op.saves is None:
        reads.update(tensors)
    elif has_rule and op.saves is not None:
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

    given, kept = forward(wanted)
    results, node = given if isinstance(given, tuple) else (given,), None
    for index, result in enumerate(results):
        if result is None:
            continue
        if result._view.dtype not in FLOATS:
            refuse_quantized(op.name, next(iter(edges)), result)
        elif not (op.gradients or (op.gradient and index == 0)) or repeats(result._view):
            which = f"result {index} of {op.name}" if has_rule else op.name
            result._node = Node(
                result, problem=f"{which} has no gradient; detach() it to use it as a constant"
            )
        else:
            if node is None:
                if len(saved) < len(reads):
                    made = {f"result{i or ''}": each for i, each in enumerate(results) if each is not None}
                    late = [
                        (n, each) for n, each in {**made, **kept}.items() if n in reads and n not in tensors
                    ]
                    saved += [Saved(op.name, name, each) for name, each in late]
                node = OpNode(result, list(edges.values()), saved)
                node.op, node.names, node.arguments, node.results = op, list(edges), arguments, len(results)
            result._node = node
            if op.gradients:
                result._node = Result(result, [(node, node.view)])
                result._node.index = index
    return given


def refuse_quantized(op: str, name: str, result: TensorBase) -> None:
    """Integers have no gradient to lose, but blocks stand for real numbers."""
    if result.dtype.quantized:
        raise GradientError(
            f"{op}: {name} requires a gradient, which {result.dtype} cannot carry; give {name}.detach()"
        )
