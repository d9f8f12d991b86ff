"""Appends each call to a graph. New storage has no memory, and no tensor changes."""

from collections.abc import Sequence

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import CaptureError
from shadegrad.core.planner import Target
from shadegrad.core.view import View, buffer_sizes
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.storage import Storage, tick
from shadegrad.runtime.executors.base import BoundGraph, Executor, Slots
from shadegrad.runtime.graph import Call, Graph, Value, Virtual, escaped
from shadegrad.runtime.plannable import PlannedOp
from shadegrad.runtime.registry import BUILT_IN


class WrongGuess(BaseException):
    """Ends a capture whose arrays went to the default device, though the function works on another."""

    def __init__(self, device: Context) -> None:
        self.device = device


class Recorder(Executor):
    def __init__(self, device: Context | None, guessing: bool = False) -> None:
        self.device, self._guessing = device, guessing
        self.calls: list[Call] = []
        self.made: set[Storage] = set()
        self.versions: dict[Storage, int] = {}
        """Of each storage that the calls change."""
        self._uploads: dict[Storage, tuple[View, bytes]] = {}
        self._distinct: dict[bytes, bytes] = {}
        self._scope = 0

    def stay_on(self, device: Context) -> None:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            if self._guessing:
                raise WrongGuess(device)
            raise CaptureError(
                f"capture: fn works on {self.device.spec} and on {device.spec}; a plan runs on one device"
            )

    def allocate(self, device: Context, view: View) -> Storage:
        self.stay_on(device)
        self.made.add(storage := Virtual(buffer_sizes(view)))
        return storage

    def upload(self, device: Context, view: View, data: Array) -> Storage:
        storage, values = self.allocate(device, view), data.tobytes()
        self._uploads[storage] = view, self._distinct.setdefault(values, values)
        return storage

    def run(self, device: Context, planned: PlannedOp, inputs: list[Storage]) -> Slots:
        self.stay_on(device)
        if any(type(storage) is Virtual and storage not in self.made for storage in inputs):
            raise escaped()
        self.calls.append(call := Call.on(planned, inputs, self._scope))
        self.made.update(value.storage for value in call.made)
        self.versions.update((inputs[slot], tick()) for slot in planned.changed_inputs)
        return call.storages

    def replay(self, device: Context, bound: BoundGraph) -> None:
        """Inlines the other graph, which still writes to its own results."""
        self.stay_on(device)
        names, first_scope = dict(bound.storages), self._scope + 1
        for call in bound.graph.calls:
            for storage in call.storages.values():
                if type(storage) is Virtual and storage not in names:
                    names[storage] = Virtual(storage.sizes, storage.host)
                    self.made.add(names[storage])
            self.calls.append(inlined := call.renamed(names))
            inlined.scope += first_scope
            self._scope = max(self._scope, inlined.scope + 1)
        self.versions.update((storage, tick()) for storage in bound.replay.written)

    def check_can_wait(self) -> None:
        raise CaptureError(
            "capture: fn reads a tensor back or waits for the device, which a plan cannot repeat; return "
            "the tensor and read it after the replay, and choose with where() in place of an if"
        )

    def version(self, storage: Storage) -> int:
        return self.versions.get(storage, storage.version)

    def new_scope(self) -> None:
        self._scope += 1

    def graph(self, inputs: Sequence[Storage], results: Sequence[Storage]) -> Graph:
        graph = Graph(self.device.limits, inputs, results)
        graph.splice(0, 0, self.calls)
        handed_out = set(results)
        for storage, (view, values) in self._uploads.items():
            if storage not in self.versions and storage not in handed_out:
                graph.constants[storage] = values
                continue
            # Each replay starts from the same values, so it works on a copy.
            graph.constants[source := Virtual(storage.sizes)] = values
            operands = {"source": Value(source, view), "into": Value(storage, view)}
            at = min(map(graph.position, graph.users(storage)), default=len(graph.calls))
            graph.splice(at, at, [graph.call(Target(graph.limits), BUILT_IN["copy"], operands)])
        return graph
