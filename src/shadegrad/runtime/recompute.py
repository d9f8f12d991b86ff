"""Keeps none of a function's intermediates, and computes them again when backward needs them."""

import contextvars
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

from shadegrad.core.errors import ArgumentTypeError, GradientError
from shadegrad.runtime.execution.storage import tick
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.settings import taping
from shadegrad.runtime.tape.nodes import Block, Node, Saved, current_block
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import TensorBase

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Restored(BaseException):
    """Ends a second run as soon as it has given all that was dropped."""


class _SecondRun:
    def __init__(self, dropped: dict[int, list[Saved]], outcomes: list[Any]) -> None:
        self.start, self._dropped, self._outcomes = tick(), dropped, outcomes[::-1]

    def once(self, action: Callable[[], Any]) -> Any:
        if not self._outcomes:
            raise GradientError("recompute: fn draws more the second time; it must do the same on each call")
        return self._outcomes.pop()

    def keep(self, saved: Saved) -> None:
        assert saved.tensor is not None
        for each in self._dropped.pop(saved.fingerprint, ()):
            each.hold(saved.tensor._with(each.view))
        if not self._dropped:
            raise _Restored


class _Argument:
    """A tensor that fn is called with. An enclosing block may drop it like any other saved tensor."""

    def __init__(self, name: int | str, tensor: Tensor) -> None:
        self._saved, self._tracked = Saved("recompute", f"argument {name}", tensor), tensor.requires_grad

    def get(self) -> TensorBase:
        tensor = self._saved.get().detach()
        # Nothing walks the second run's graph; it only has to save what the first did.
        tensor._node = Node(tensor, problem="a tensor left recompute's second run") if self._tracked else None
        return tensor


class _FirstRun:
    """Records the usual graph, less the saved tensors that fn itself has made."""

    def __init__(self, fn: Callable[..., Any], arguments: dict[int | str, Any]) -> None:
        self._fn, self._context, self._outer = fn, contextvars.copy_context(), current_block.get()
        self._arguments = {
            name: _Argument(name, value) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }
        self._dropped: list[weakref.ref[Saved]] = []
        self._outcomes: list[Any] = []
        self.start = tick()

    def once(self, action: Callable[[], Any]) -> Any:
        self._outcomes.append(_once_in(self._outer, action))
        return self._outcomes[-1]

    def keep(self, saved: Saved) -> None:
        assert saved.tensor is not None
        if saved.tensor._storage.born > self.start:
            saved.drop(self._restore)
            self._dropped.append(weakref.ref(saved))
        elif self._outer:
            self._outer.keep(saved)

    def _restore(self) -> None:
        given = {name: v.get() if isinstance(v, _Argument) else v for name, v in self._arguments.items()}
        args = [value for name, value in given.items() if isinstance(name, int)]
        kwargs = {name: value for name, value in given.items() if isinstance(name, str)}
        dropped: dict[int, list[Saved]] = {}
        for reference in self._dropped:
            if (saved := reference()) and saved.tensor is None:
                dropped.setdefault(saved.fingerprint, []).append(saved)
        context = self._context.copy()
        context.run(current_block.set, _SecondRun(dropped, self._outcomes))
        # Otherwise a capture would share these calls with the first run's, and so keep their results.
        current.executor.new_scope()
        with suppress(_Restored):
            context.run(self._fn, *args, **kwargs)


def once(action: Callable[[], Result]) -> Result:
    """`action()`, which a second run does not repeat: that gets the first's result. Random draws need it."""
    return _once_in(current_block.get(), action)


def _once_in(block: Block | None, action: Callable[[], Result]) -> Result:
    if isinstance(block, _FirstRun | _SecondRun):
        return cast(Result, block.once(action))
    # As it is not repeated, it may change tensors that fn has not made.
    token = current_block.set(None)
    try:
        return action()
    finally:
        current_block.reset(token)


def recompute(
    fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """`fn(*args, **kwargs)`, keeping none of its intermediates: backward calls it again to get them."""
    if not callable(fn):
        raise ArgumentTypeError(f"recompute: fn is {type(fn).__name__}; give a function, then its arguments")
    if not taping.get():
        return fn(*args, **kwargs)
    token = current_block.set(_FirstRun(fn, dict([*enumerate(args), *kwargs.items()])))
    try:
        return fn(*args, **kwargs)
    finally:
        current_block.reset(token)
