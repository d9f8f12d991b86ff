"""Keeps descriptor sets and bind groups, which cost more to make than a dispatch does to record."""

from collections import OrderedDict, defaultdict
from typing import Any, Protocol

from shadegrad.runtime.backends.base import Bindings, Buffer

CACHED_GROUPS = 16384
"""Far more than can be in flight, so the least recently used is never one that the device is reading."""

Group = Any


class Layout(Protocol):
    def bind(self, bindings: Bindings, params: Buffer) -> Group: ...

    def release(self, group: Group) -> None: ...


class BindingCache:
    """Groups that take their parameters from one buffer. A recording's are not `bounded`."""

    def __init__(self, params: Buffer, bounded: bool = True) -> None:
        self.params, self._bounded = params, bounded
        self._groups: OrderedDict[tuple[Layout, Bindings], Group] = OrderedDict()
        self._users: defaultdict[Buffer, set[tuple[Layout, Bindings]]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self._groups)

    def get(self, layout: Layout, bindings: Bindings) -> Group:
        key = layout, bindings
        group = self._groups.get(key)
        if group is not None:
            self._groups.move_to_end(key)
            return group
        if self._bounded and len(self._groups) >= CACHED_GROUPS:
            self._drop(next(iter(self._groups)))
        group = self._groups[key] = layout.bind(bindings, self.params)
        for buffer, _, _ in bindings:
            self._users[buffer].add(key)
        return group

    def forget(self, buffer: Buffer) -> None:
        for key in list(self._users[buffer]):
            self._drop(key)
        del self._users[buffer]

    def clear(self) -> None:
        for key in list(self._groups):
            self._drop(key)

    def _drop(self, key: tuple[Layout, Bindings]) -> None:
        layout, bindings = key
        for buffer, _, _ in bindings:
            self._users[buffer].discard(key)
        layout.release(self._groups.pop(key))
