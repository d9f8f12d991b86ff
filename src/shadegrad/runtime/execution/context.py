"""What running a call needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from shadegrad.core.limits import Limits
from shadegrad.runtime.execution.connection import Connection
from shadegrad.runtime.execution.error_flags import ErrorFlags
from shadegrad.runtime.execution.slots import Supply

_CACHED_PLANS = 8192


class Context(ABC):
    """A connection under one set of limits. It is the base of `Device`, which opens it."""

    spec: str
    """What `shadegrad.device` takes to give this one, such as "vulkan:0"."""

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self._plans: dict[Hashable, Any] = {}
        """By the arguments of a call."""
        self._supply: Supply | None = None
        """Where eager calls get their storage."""

    @cached_property
    @abstractmethod
    def limits(self) -> Limits: ...

    @cached_property
    @abstractmethod
    def _connection(self) -> Connection: ...

    @cached_property
    def _error_flags(self) -> ErrorFlags:
        """Only under the queue's lock, so that there is never a second."""
        return ErrorFlags(self._connection)

    def _remember(self, key: Hashable, planned: object) -> None:
        if len(self._plans) >= _CACHED_PLANS:
            # Other threads may add plans meanwhile, so this goes through a copy.
            for old in list(self._plans)[: _CACHED_PLANS // 8]:
                self._plans.pop(old, None)
        self._plans[key] = planned
