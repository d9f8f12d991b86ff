"""The executor that this thread's calls go to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shadegrad.runtime.executors.base import Executor
from shadegrad.runtime.executors.eager import EAGER


class _Current(threading.local):
    executor: Executor = EAGER


current = _Current()
"""Per thread and not per context, since `recompute` and thread pools carry contexts elsewhere."""


@contextmanager
def using(executor: Executor) -> Iterator[None]:
    outer, current.executor = current.executor, executor
    try:
        yield
    finally:
        current.executor = outer
