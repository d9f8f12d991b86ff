"""The op calls that a capture records, in their order, and the storages through which they depend."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from shadegrad.core.dtypes import DType
from shadegrad.core.errors import CaptureError
from shadegrad.core.limits import Limits
from shadegrad.core.planner import OpPlan, Target
from shadegrad.core.view import Shape, View
from shadegrad.runtime.backends.base import Buffer
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.plannable import Plannable, PlannedOp

_order = attrgetter("order")


class Virtual(Storage):
    """Storage that was made during a capture. It has no memory, and only its own graph can use it."""

    __slots__ = ()

    def __init__(self, sizes: Sequence[int], host: bool = False) -> None:
        self.sizes, self.host, self.derived, self.savers = sizes, host, {}, None
        self.born = self.version = tick()

    @property
    def buffers(self) -> list[Buffer]:  # type: ignore[override]
        raise escaped()


def escaped() -> CaptureError:
    return CaptureError(
        "this tensor was made inside a captured function and has no values outside it; return it from "
        "the function, or make it before the capture and copy_ into it"
    )


class Value(NamedTuple):
    storage: Storage
    view: View

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def overlaps(self, other: "Value") -> bool:
        """Whether the ranges of their addresses meet."""
        mine, theirs = self.view, other.view
        if self.storage is not other.storage or not (mine.size and theirs.size):
            return False
        return mine.dtype != theirs.dtype or (mine.span[0] < theirs.span[1] and theirs.span[0] < mine.span[1])


class Call:
    """One op call. What it changes in place is among its `writes`, so every dependence is explicit."""

    def __init__(self, planned: PlannedOp, storages: Mapping[int, Storage], scope: int = 0) -> None:
        """`storages` has those of the inputs and results, by slot."""
        self.planned, self.storages = planned, storages
        self.scope = scope
        """Calls of different scopes are never shared: `recompute` repeats its calls on purpose."""
        self.order = 0.0
        """Rises along the graph."""

    @classmethod
    def on(cls, planned: PlannedOp, inputs: Iterable[Storage], scope: int = 0) -> "Call":
        """With new storage for its results."""
        results = {slot.view.slot: Virtual(slot.sizes, slot.host) for slot in planned.new_results}
        return cls(planned, {**dict(enumerate(inputs)), **results}, scope)

    def renamed(self, names: Mapping[Storage, Storage]) -> "Call":
        return Call(self.planned, {slot: names.get(s, s) for slot, s in self.storages.items()}, self.scope)

    @property
    def op(self) -> Plannable:
        return self.planned.op

    @property
    def options(self) -> Mapping[str, Any]:
        return self.planned.options

    @property
    def target(self) -> Target:
        return self.planned.target

    @property
    def plan(self) -> OpPlan:
        return self.planned.plan

    @cached_property
    def inputs(self) -> dict[str, Value]:
        return {
            name: Value(self.storages[i], view) for i, (name, view) in enumerate(self.planned.views.items())
        }

    @cached_property
    def outputs(self) -> list[Any]:
        """A `Value` for each result, or None."""
        return [view and Value(self.storages[slot], view) for slot, view in self.planned.outputs]

    @cached_property
    def made(self) -> list[Value]:
        """All of each storage that it makes for its results."""
        return [Value(self.storages[s.view.slot], s.view._replace(slot=-1)) for s in self.planned.new_results]

    @cached_property
    def changed(self) -> list[Value]:
        """The inputs that it changes in place."""
        inputs = list(self.inputs.values())
        return [inputs[slot] for slot in self.planned.changed_inputs]

    @cached_property
    def writes(self) -> list[Value]:
        return self.made + self.changed

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(f'{n}={v.dtype}{list(v.shape)}' for n, v in self.inputs.items())})"


class Graph:
    def __init__(self, limits: Limits, inputs: Sequence[Storage], results: Sequence[Storage]) -> None:
        """The `inputs` are filled before a replay, and the `results` are read after it."""
        self.limits, self.inputs, self.results = limits, inputs, results
        self._kept = {*inputs, *results}
        self.calls: list[Call] = []
        self.changed_from = 0
        """`splice` lowers this to where it starts, so that a pass knows what to look at again."""
        self.constants: dict[Storage, bytes] = {}
        """No call changes them."""
        self._users: dict[Storage, list[Call]] = {}
        self._readers: dict[Storage, list[Call]] = {}
        self._writers: dict[Storage, list[Call]] = {}
        """All three are kept in order, since one storage may have thousands of calls."""
        self._planned: dict[Hashable, PlannedOp] = {}

    def is_temporary(self, storage: Storage) -> bool:
        """Whether only the graph's calls see it, so that a pass may do away with it."""
        return type(storage) is Virtual and storage not in self.constants and storage not in self._kept

    def users(self, storage: Storage, since: Call | None = None) -> list[Call]:
        """The calls that read or write it, in order. With `since`, only those from that call on."""
        return _from(self._users.get(storage, []), since)

    def writers(self, storage: Storage, since: Call | None = None) -> list[Call]:
        return _from(self._writers.get(storage, []), since)

    def readers(self, value: Value) -> list[Call]:
        """The calls that have any view of its storage among their inputs, in order."""
        return list(self._readers.get(value.storage, []))

    def producer(self, value: Value) -> Call | None:
        """The call that made its storage, unless another changes that. The value may be any view of it."""
        if type(value.storage) is not Virtual or len(writers := self._writers.get(value.storage, [])) != 1:
            return None
        return writers[0] if any(each.storage is value.storage for each in writers[0].made) else None

    def call(
        self, target: Target, op: Plannable, inputs: Mapping[str, Value | None], /, **options: Any
    ) -> Call:
        """A planned call with new storage for its results. It is not yet in the graph."""
        given = {name: value for name, value in inputs.items() if value is not None}
        views = {name: value.view for name, value in given.items()}
        key = op, target.precision, target.schedule, target.training, *views.items(), repr(options)
        if key not in self._planned:
            self._planned[key] = PlannedOp(op, target, views, options)
        return Call.on(self._planned[key], [value.storage for value in given.values()])

    def __contains__(self, call: Call) -> bool:
        at = self.position(call)
        return self.calls[at : at + 1] == [call]

    def splice(self, start: int, stop: int, calls: Sequence[Call]) -> None:
        """Puts `calls` in the place of `self.calls[start:stop]`, and checks nothing."""
        low = self.calls[start - 1].order if start else (self.calls[0].order if self.calls else 0.0) - 1
        high = self.calls[stop].order if stop < len(self.calls) else low + len(calls) + 1
        for call in reversed(self.calls[start:stop]):
            for listed in self._lists_of(call):
                del listed[bisect_left(listed, call.order, key=_order)]
        self.calls[start:stop] = calls
        self.changed_from = min(self.changed_from, start)
        gap = (high - low) / (len(calls) + 1)
        for index, call in enumerate(calls, 1):
            call.order = low + index * gap
        if gap < 1e-6:
            for index, call in enumerate(self.calls):
                call.order = index
        for call in calls:
            for listed in self._lists_of(call):
                insort(listed, call, key=_order)

    def _lists_of(self, call: Call) -> list[list[Call]]:
        reads, writes = ({each.storage for each in values} for values in (call.inputs.values(), call.writes))
        pairs = (self._users, reads | writes), (self._readers, reads), (self._writers, writes)
        return [index.setdefault(storage, []) for index, storages in pairs for storage in storages]

    def position(self, call: Call) -> int:
        return bisect_left(self.calls, call.order, key=_order)


def _from(calls: list[Call], since: Call | None) -> list[Call]:
    return calls[bisect_left(calls, since.order, key=_order) if since else 0 :]
