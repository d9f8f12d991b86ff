"""Records a function once, to replay it without running any of its Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shadegrad.core.dtypes import FLOATS, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, CaptureError, GradientError
from shadegrad.core.view import Shape, View, buffer_sizes, fresh_view
from shadegrad.runtime import discovery, host
from shadegrad.runtime.capture.grads import GradEffect, GradEffects
from shadegrad.runtime.capture.program import Program
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.tape.graph import Leaf, Node, current_block, recording
from shadegrad.runtime.tape.in_place import check_writable
from shadegrad.runtime.tensor import Tensor, from_bytes, tensors_in
from shadegrad.runtime.trace import GradHistory, Trace, WrongGuess, capturing

Homes = Mapping[Storage, Storage]
"""For the virtual storage of a plan's inputs and results, where their values are."""
_NO_GRADIENT = "a plan's result has no gradient; call backward inside the captured function, or detach() it"


@dataclass(frozen=True)
class _Made:
    """A tensor that the function made, without its graph."""

    storage: Storage
    view: View
    tracked: bool

    def at(self, device: Device, homes: Homes) -> Tensor:
        return Tensor(device, homes.get(self.storage, self.storage), self.view)


@dataclass(frozen=True)
class _Input(_Made):
    index: int


def _map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_leaves(change, item) for item in tree]
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(items)
    return change(tree)


def _as_input(value: Any, what: str) -> tuple[Any, Shape, DType]:
    """A tensor or an array, with its shape and type on a device."""
    if isinstance(value, Tensor):
        if value.dtype.quantized and value._view.raw() is None:
            raise ArgumentError(f"{what} cuts through blocks of {value.dtype}; let fn close over it")
        return value, value.shape, value.dtype
    if isinstance(value, tuple | list) and next(tensors_in(value), None) is not None:
        raise ArgumentTypeError(f"{what} is a {type(value).__name__} of tensors; give each as an input")
    array = host.as_array(value, what)
    return array, array.shape, as_dtype(array.dtype)


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a._storage is not b._storage or not (a.size and b.size):
        return False
    return a._view.span[0] < b._view.span[1] and b._view.span[0] < a._view.span[1]


class CapturedPlan:
    """Get one from `shadegrad.capture`, and call it like the function."""

    def __init__(
        self, trace: Trace, inputs: Sequence[_Input | None], given: Sequence[Tensor | None], result: Any
    ) -> None:
        """`given` has the tensors that the function got for `inputs`."""
        assert trace.device
        self._device, self._inputs = trace.device, inputs
        self._present = [each for each in inputs if each]
        self._changed = [each for each in self._present if each.storage in trace.changed]
        by_tensor = {tensor: each for tensor, each in zip(given, inputs, strict=True) if each}
        results = dict.fromkeys(each.storage for each in self._changed)

        def freeze(value: Any) -> Any:
            if not isinstance(value, Tensor):
                if not isinstance(value, int | float | str | None):
                    raise ArgumentTypeError(
                        f"capture: fn returned a {type(value).__name__}; return tensors, numbers, strings "
                        "or None, alone or in tuples, lists and dicts"
                    )
                return value
            if value._storage not in trace.places:
                return value
            results[value._storage] = None
            return by_tensor.get(value) or _Made(value._storage, value._view, value.requires_grad)

        self._result = _map_leaves(freeze, result)
        self._grads: dict[Tensor | _Input, tuple[GradHistory, Any]] = {}
        for tensor, history in trace.grads.items():
            owner = by_tensor.get(tensor, tensor)
            if tensor not in trace.leaves and (tensor in by_tensor or tensor._storage not in trace.places):
                self._grads[owner] = GradHistory(history.before, None, history.uses), freeze(history.after)
        trace.grads.clear()
        trace.leaves.clear()
        self._program = Program(trace, [each.storage for each in self._present], results)
        self._effects = self._grad_effects()
        self._input_grads = any(isinstance(owner, _Input) for owner in self._grads)

    def _grad_effects(self, inputs: Sequence[Any] | None = None) -> GradEffects:
        """Those on the tensors that the function closes over, or else those on `inputs`."""
        effects = []
        for owner, (history, after) in self._grads.items():
            if isinstance(owner, _Input) == (inputs is not None):
                tensor = inputs[owner.index] if inputs and isinstance(owner, _Input) else owner
                grad = after.at(self._device, self._program.homes) if isinstance(after, _Made) else after
                if isinstance(tensor, Tensor):
                    effects.append(GradEffect(tensor, history.uses, history.before, grad))
        return GradEffects(effects)

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._device

    @property
    def dispatches(self) -> int:
        """Kernel launches in one replay."""
        return len(self._program.dispatches)

    @property
    def barriers(self) -> int:
        """The dispatches that wait for earlier ones."""
        return sum(dispatch.barrier for dispatch in self._program.dispatches)

    @property
    def submissions(self) -> int:
        """Into how many the work budget cuts a replay."""
        return len(self._program.recordings)

    @property
    def memory(self) -> int:
        """Bytes of its inputs, results, constants and scratch. Other plans may share the scratch."""
        return self._program.memory

    def __repr__(self) -> str:
        size = f"{self.dispatches} dispatches and {self.memory:,} bytes"
        return f"<shadegrad plan of {size} on {self._device.spec}>"

    def __call__(self, *given: Any) -> Any:
        device, program, outer = self._device, self._program, capturing.trace
        if outer:
            outer.stay_on(device)
        inputs, tracking, homes, effects = self._checked(given), recording.get(), program.homes, self._effects
        every = [effects, self._grad_effects(inputs)] if self._input_grads else [effects]
        token = recording.set(False)
        try:
            with device._connection.queue.lock:
                odd = [each.check() for each in every]
                self._fill(inputs)
                carried = [GradEffects.prepare(each, program.written) for each in odd]
                outer.inline(program.trace, homes) if outer else program.replay()
                for each in self._changed:
                    tensor = inputs[each.index]
                    if isinstance(tensor, Tensor) and tensor._storage not in homes.values():
                        tensor.copy_(each.at(device, homes))
                effects.publish(carried[0])
                if self._input_grads:
                    # Each input keeps a gradient of its own, which the next replay must not overwrite.
                    every[1].publish(carried[1], copies=True)
        finally:
            recording.reset(token)
        tracked = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)

        def thaw(value: Any) -> Any:
            if not isinstance(value, _Made):
                return value
            tensor = value.at(device, homes)
            if isinstance(value, _Input) and isinstance(source := inputs[value.index], Tensor):
                if source._storage not in homes.values():
                    return source
                # It was a result of this plan, which the replay has just overwritten.
                tensor = tensor.clone()
            if tracking and (tracked or value.tracked) and tensor.dtype in FLOATS:
                tensor._node = Node(tensor, problem=_NO_GRADIENT)
            return tensor

        return _map_leaves(thaw, self._result)

    def _fill(self, inputs: Sequence[Any]) -> None:
        device, homes = self._device, self._program.homes
        # A result that is passed back in may lie where an earlier input is about to go.
        targets = [homes[each.storage] for each in self._present]
        sources = [inputs[each.index] for each in self._present]
        for index, source in enumerate(sources):
            if isinstance(source, Tensor):
                sources[index] = source.clone() if source._storage in targets[:index] else source
            else:
                sources[index] = host.encode(source, None, f"plan: input {self._present[index].index}")[1]
        for each, target, source in zip(self._present, targets, sources, strict=True):
            if isinstance(source, Tensor):
                each.at(device, homes).copy_(source)
            elif capturing.trace:
                each.at(device, homes).copy_(from_bytes(device, each.view.shape, each.view.dtype, source))
            else:
                target.upload(device._connection.queue, source)

    def _checked(self, given: Sequence[Any]) -> list[Any]:
        if current_block.get():
            raise GradientError("plan: called inside recompute, which needs gradients of it; call it outside")
        if len(given) != len(self._inputs):
            raise ArgumentTypeError(
                f"plan: got {len(given)} inputs; it was captured with {len(self._inputs)}"
            )
        inputs = list(given)
        for index, expected in enumerate(self._inputs):
            what = f"plan: input {index}"
            if expected is None or given[index] is None:
                if expected is not given[index]:
                    raise ArgumentTypeError(f"{what} must be None exactly if it was None at the capture")
                continue
            inputs[index], shape, dtype = _as_input(given[index], what)
            if (shape, dtype) != (expected.view.shape, expected.view.dtype):
                raise (ArgumentError if shape != expected.view.shape else ArgumentTypeError)(
                    f"{what} is {dtype} of shape {shape}; give {expected.view.dtype} of shape "
                    f"{expected.view.shape} as at the capture, or capture another plan"
                )
            if isinstance(inputs[index], Tensor):
                self._check_tensor(what, expected, inputs[index], given)
        return inputs

    def _check_tensor(self, what: str, expected: _Input, tensor: Tensor, given: Sequence[Any]) -> None:
        """The plan works on a copy, so it refuses where that could be told from the tensor itself."""
        program, trace = self._program, self._program.trace
        if tensor.device is not self._device:
            raise ArgumentError(f"{what} is on {tensor.device.spec}, but the plan is on {self._device.spec}")
        differs = tensor.requires_grad != expected.tracked
        if trace.ran_backward and (differs or (expected in self._grads and type(tensor._node) is not Leaf)):
            kind = "a leaf that requires a gradient" if expected.tracked else "a tensor that requires none"
            raise GradientError(f"{what} gets gradients from fn's backward; give {kind}, as at the capture")
        first_write = trace.first_writes.get(tensor._storage)
        shared = first_write is not None and first_write <= program.last_uses[expected.storage]
        if expected in self._changed:
            check_writable("plan", f"input {expected.index}", tensor)
            others = [each for index, each in enumerate(given) if index != expected.index]
            shared |= tensor._storage in trace.pinned
            shared |= any(isinstance(other, Tensor) and _overlap(tensor, other) for other in others)
        if shared:
            raise CaptureError(
                f"{what} shares storage with another input or with a tensor that fn closes over, and fn "
                "changes one of them in place; give a clone()"
            )


def _run(fn: Callable[..., Any], examples: Sequence[Any], trace: Trace) -> CapturedPlan:
    inputs: list[_Input | None] = [None] * len(examples)
    given: list[Tensor | None] = [None] * len(examples)
    for index, example in enumerate(examples):
        if example is not None:
            assert trace.device
            value, shape, dtype = _as_input(example, f"capture: input {index}")
            view = fresh_view(shape, dtype, trace.device.limits)
            on = value.device if isinstance(value, Tensor) else trace.device
            storage, tracked = trace.allocate(on, buffer_sizes(view)), getattr(value, "requires_grad", False)
            inputs[index] = _Input(storage, view, tracked, index)
            given[index] = Tensor(on, storage, view).requires_grad_(tracked)
    outer, token = capturing.trace, current_block.set(None)
    try:
        capturing.trace = trace
        result = fn(*given)
        trace.device = trace.device or discovery.device()
        return CapturedPlan(trace, inputs, given, result)
    finally:
        capturing.trace = outer
        current_block.reset(token)
        trace.finish()


def capture(fn: Callable[..., Any], *example_inputs: Any) -> CapturedPlan:
    """Records `fn(*example_inputs)` without running it on the device. Calling the plan replays it.

    Tensors that `fn` closes over are shared; Python numbers and arrays in it are frozen. The next replay
    overwrites a plan's results.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"capture: fn is {type(fn).__name__}; give a function, then its inputs")
    device = next((each.device for each in example_inputs if isinstance(each, Tensor)), None)
    if device is None and any(each is not None for each in example_inputs):
        try:
            return _run(fn, example_inputs, Trace(discovery.device(), guessing=True))
        except WrongGuess as guess:
            device = guess.device
    return _run(fn, example_inputs, Trace(device))
