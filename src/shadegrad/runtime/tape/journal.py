"""What a captured function would change on the host is kept aside, since capturing changes nothing."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.tensor_base import TensorBase

GradUse = Literal["read", "set", "add"]


@dataclass(slots=True)
class GradHistory:
    before: Any
    after: Any
    """Like `before`, a tensor or None."""
    uses: list[GradUse] = field(default_factory=list)
    """In the order of their first occurrence."""


class Journal:
    def __init__(self) -> None:
        self.start = tick()
        self.grads: dict[Any, GradHistory] = {}
        """By tensor."""
        self.leaves: set[TensorBase] = set()
        """Those that the function itself made require a gradient."""
        self.ran_backward = False
        self.changes: list[tuple[object, str, Any]] = []
        """An object, the name of an attribute, and what that was."""

    def roll_back(self) -> None:
        while self.changes:
            setattr(*self.changes.pop())
        self.grads.clear()
        self.leaves.clear()


def open_journal() -> Journal | None:
    """That of this thread's capture."""
    journal: Journal | None = current.executor.journal
    return journal


def held_grad(tensor: TensorBase, use: GradUse) -> Any:
    """A tensor's `.grad` as this thread sees it."""
    if (journal := open_journal()) is None:
        return tensor._grad
    history = journal.grads.setdefault(tensor, GradHistory(tensor._grad, tensor._grad))
    if use not in history.uses:
        history.uses.append(use)
    return history.after


def put_grad(tensor: TensorBase, grad: TensorBase | None) -> None:
    """Call `held_grad` first, which enters the tensor in the journal."""
    if journal := open_journal():
        journal.grads[tensor].after = grad
    else:
        tensor._grad = grad


def undo_after_capture(owner: object, *names: str) -> None:
    """Comes before a change to attributes of what may be older than the capture."""
    if journal := open_journal():
        journal.changes += [(owner, name, getattr(owner, name)) for name in names]
