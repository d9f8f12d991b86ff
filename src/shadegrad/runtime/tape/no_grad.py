"""Switches the tape off, for a block or for a function of any kind."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ParamSpec, TypeVar

from shadegrad.runtime.settings import may_train, taping

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class no_grad:
    """Inside `with no_grad():`, or a function under `@no_grad()`, this thread or task records nothing."""

    def __init__(self) -> None:
        self._tokens: list[tuple[contextvars.Token[bool], contextvars.Token[bool]]] = []

    def __enter__(self) -> None:
        self._tokens.append((taping.set(False), may_train.set(False)))

    def __exit__(self, *exception: object) -> None:
        for token in self._tokens.pop():
            token.var.reset(token)

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        body: Any = function

        def plain(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return body(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return await body(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # A generator shares its caller's context, which must go on recording between the steps.
            steps = body(*args, **kwargs)
            resume, value = steps.send, None
            while True:
                try:
                    with no_grad():
                        item = resume(value)
                except StopIteration as end:
                    return end.value
                try:
                    resume, value = steps.send, (yield item)
                except BaseException as thrown:
                    resume, value = steps.throw, thrown

        other = coroutine if inspect.iscoroutinefunction(body) else plain
        wrapper: Any = generator if inspect.isgeneratorfunction(body) else other
        return functools.wraps(function)(wrapper)
