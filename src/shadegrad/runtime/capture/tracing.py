"""Runs a function with its calls recorded. That needs no device memory, and compiles nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast
from weakref import WeakKeyDictionary

from shadegrad.core.dtypes import DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.executable import Executable
from shadegrad.core.view import Shape, View, fresh_view
from shadegrad.runtime import discovery, host
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.context import Context
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.base import BoundGraph
from shadegrad.runtime.executors.current import using
from shadegrad.runtime.executors.recording import Recorder, WrongGuess
from shadegrad.runtime.graph import Call, Graph
from shadegrad.runtime.lowering.lower import Lowered, lower
from shadegrad.runtime.passes.pipeline import optimise
from shadegrad.runtime.tape.journal import GradHistory, Journal
from shadegrad.runtime.tape.nodes import current_block
from shadegrad.runtime.tensor import Tensor, tensors_in

Bindings = Mapping[Storage, Storage]
"""For the virtual storage of a plan's inputs and results, where their values are."""


@dataclass(frozen=True)
class Made:
    """A tensor that the function made, without its graph."""

    storage: Storage
    view: View
    tracked: bool

    def at(self, device: Device, bindings: Bindings) -> Tensor:
        return Tensor(device, bindings.get(self.storage, self.storage), self.view)


@dataclass(frozen=True)
class Input(Made):
    index: int


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item) for item in tree]
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(items)
    return change(tree)


def as_input(value: Any, what: str) -> tuple[Any, Shape, DType]:
    """A tensor or an array, with its shape and type on a device."""
    if isinstance(value, Tensor):
        if value.dtype.quantized and value._view.raw() is None:
            raise ArgumentError(f"{what} cuts through blocks of {value.dtype}; let fn close over it")
        return value, value.shape, value.dtype
    if isinstance(value, tuple | list) and next(tensors_in(value), None) is not None:
        raise ArgumentTypeError(f"{what} is a {type(value).__name__} of tensors; give each as an input")
    array = host.as_array(value, what)
    return array, array.shape, as_dtype(array.dtype)


_unfused: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()
"""For each trace's graph, that graph before its passes."""


class _Tracer(Recorder):
    """Also keeps the calls that an inlined plan had before its passes."""

    def __init__(self, device: Context | None, guessing: bool = False) -> None:
        super().__init__(device, guessing)
        self.stands_for: dict[Call, list[Call]] = {}

    def replay(self, device: Context, bound: BoundGraph) -> None:
        start, other = len(self.calls), Recorder(device)
        super().replay(device, bound)
        other.replay(device, bound._replace(graph=_unfused[bound.graph]))
        for index, call in enumerate(self.calls[start:]):
            self.stands_for[call] = [] if index else other.calls


class Trace:
    """A function's graph, and what a replay must do on the host besides."""

    def __init__(
        self, recorder: _Tracer, inputs: Sequence[Input | None], given: Sequence[Tensor | None], result: Any
    ) -> None:
        """`given` has the tensors that the function got for `inputs`."""
        journal: Journal = recorder.journal
        self.device: Device = recorder.device
        self.inputs, self.ran_backward = inputs, journal.ran_backward
        self.present = [each for each in inputs if each]
        self.changed = [each for each in self.present if each.storage in recorder.versions]
        by_tensor = {tensor: each for tensor, each in zip(given, inputs, strict=True) if each}
        results = dict.fromkeys(each.storage for each in self.changed)

        def freeze(value: Any) -> Any:
            if not isinstance(value, Tensor):
                if not isinstance(value, int | float | str | None):
                    raise ArgumentTypeError(
                        f"capture: fn returned a {type(value).__name__}; return tensors, numbers, strings "
                        "or None, alone or in tuples, lists and dicts"
                    )
                return value
            if value._storage not in recorder.made:
                return value
            results[value._storage] = None
            return by_tensor.get(value) or Made(value._storage, value._view, value.requires_grad)

        self.result = map_leaves(freeze, result)
        self.grads: dict[Tensor | Input, GradHistory] = {}
        """Of the inputs, and of the tensors that the function closes over."""
        for tensor, history in journal.grads.items():
            if tensor not in journal.leaves and (tensor in by_tensor or tensor._storage not in recorder.made):
                frozen = GradHistory(history.before, freeze(history.after), history.uses)
                self.grads[by_tensor.get(tensor, tensor)] = frozen

        # What a replay refuses follows from the calls as they were made, whatever the passes do to them.
        self.first_writes: dict[Storage, int] = {}
        """For each storage that the function closes over and changes, the first call that does."""
        self.last_uses: dict[Storage, int] = {}
        """For those that it closes over and its inputs, the last call that takes it, or the end."""
        given_storages = {each.storage for each in self.present}
        for index, call in enumerate(recorder.calls):
            for value in call.writes:
                if value.storage not in recorder.made:
                    self.first_writes.setdefault(value.storage, index)
            for storage in call.storages.values():
                if storage in given_storages or storage not in recorder.made:
                    self.last_uses[storage] = index
        self.last_uses |= dict.fromkeys(given_storages & results.keys(), len(recorder.calls))

        self.graph = recorder.graph([each.storage for each in self.present], list(results))
        self.unfused = [each for call in self.graph.calls for each in recorder.stands_for.get(call, [call])]
        """The calls as they were made, from which an export plans for other limits."""
        _unfused[self.graph] = Graph(self.graph.limits, (), ())
        _unfused[self.graph].calls = self.unfused
        optimise(self.graph)

    @cached_property
    def lowered(self) -> Lowered:
        """The graph is lowered on first use, so further passes come before that."""
        return lower(self.graph)

    @property
    def executable(self) -> Executable:
        return self.lowered.executable


def _run(fn: Callable[..., Any], examples: Sequence[Any], recorder: _Tracer) -> Trace:
    inputs: list[Input | None] = [None] * len(examples)
    given: list[Tensor | None] = [None] * len(examples)
    for index, example in enumerate(examples):
        if example is not None:
            value, shape, dtype = as_input(example, f"capture: input {index}")
            view = fresh_view(shape, dtype, recorder.device.limits)
            on = value.device if isinstance(value, Tensor) else recorder.device
            storage, tracked = recorder.allocate(on, view), getattr(value, "requires_grad", False)
            inputs[index] = Input(storage, view, tracked, index)
            given[index] = Tensor(on, storage, view).requires_grad_(tracked)
    recorder.journal, token = Journal(), current_block.set(None)
    try:
        with using(recorder):
            result = fn(*given)
            recorder.device = recorder.device or discovery.device()
            return Trace(recorder, inputs, given, result)
    finally:
        current_block.reset(token)
        recorder.journal.roll_back()


def trace(fn: Callable[..., Any], *examples: Any) -> Trace:
    device = next((each.device for each in examples if isinstance(each, Tensor)), None)
    if device is None and any(each is not None for each in examples):
        try:
            return _run(fn, examples, _Tracer(discovery.device(), guessing=True))
        except WrongGuess as guess:
            device = cast(Device, guess.device)
    return _run(fn, examples, _Tracer(device))
