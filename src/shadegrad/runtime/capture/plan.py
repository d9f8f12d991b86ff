"""A traced function bound to its device, to be replayed without running any of its Python."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, CaptureError, GradientError
from shadegrad.runtime import host
from shadegrad.runtime.capture.exporting import export
from shadegrad.runtime.capture.grads import GradEffect, GradEffects
from shadegrad.runtime.capture.tracing import Input, Made, Trace, as_input, map_leaves, trace
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.replay import Replay
from shadegrad.runtime.executors.base import BoundGraph
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.settings import taping
from shadegrad.runtime.tape.in_place import check_writable
from shadegrad.runtime.tape.journal import open_journal
from shadegrad.runtime.tape.nodes import Leaf, Node, current_block
from shadegrad.runtime.tensor import Tensor, from_bytes
from shadegrad.runtime.tensor_base import value_of

_NO_GRADIENT = "a plan's result has no gradient; call backward inside the captured function, or detach() it"


class CapturedPlan:
    """Get one from `shadegrad.capture`, and call it like the function."""

    def __init__(self, traced: Trace) -> None:
        self._trace, self._device = traced, traced.device
        self._executable, indices = traced.lowered
        roles = {storage: self._executable.allocations[index].role for storage, index in indices.items()}
        externals = {indices[storage]: storage for storage, role in roles.items() if role == "external"}
        replay = Replay(self._device, self._executable, externals)
        own = {s: replay.storages[indices[s]] for s, role in roles.items() if role in ("kept", "constant")}
        self._bound = BoundGraph(traced.graph, own, replay)
        self._effects = self._grad_effects()
        self._input_grads = any(isinstance(owner, Input) for owner in traced.grads)

    def _grad_effects(self, inputs: Sequence[Any] | None = None) -> GradEffects:
        """Those on the tensors that the function closes over, or else those on `inputs`."""
        effects = []
        for owner, history in self._trace.grads.items():
            if isinstance(owner, Input) == (inputs is not None):
                tensor = inputs[owner.index] if inputs and isinstance(owner, Input) else owner
                after = history.after
                grad = after.at(self._device, self._bound.storages) if isinstance(after, Made) else after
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
        return self._executable.dispatches

    @property
    def barriers(self) -> int:
        """The dispatches that wait for earlier ones."""
        return self._executable.barriers

    @property
    def submissions(self) -> int:
        """Into how many the work budget cuts a replay."""
        return len(self._bound.replay.recordings)

    @property
    def memory(self) -> int:
        """Bytes of its inputs, results, constants and arenas. Other plans may share the arenas."""
        return self._executable.memory

    def export(self, folder: str | os.PathLike[str], *, limits: str = "webgpu-default") -> None:
        """Writes it for browsers and other WebGPU engines, with the values that its tensors have now.

        It is planned anew for the sizes of the profile `limits`, and needs no optional feature.
        """
        export(self._trace, folder, limits)

    def __repr__(self) -> str:
        size = f"{self.dispatches} dispatches and {self.memory:,} bytes"
        return f"<shadegrad plan of {size} on {self._device.spec}>"

    def __call__(self, *given: Any) -> Any:
        device, bound, executor = self._device, self._bound, current.executor
        executor.stay_on(device)
        inputs, tracking, bindings, effects = (
            self._checked(given),
            taping.get(),
            bound.storages,
            self._effects,
        )
        every = [effects, self._grad_effects(inputs)] if self._input_grads else [effects]
        token = taping.set(False)
        try:
            with device._connection.queue.lock:
                odd = [each.check() for each in every]
                self._fill(inputs)
                carried = [GradEffects.prepare(each, bound.replay.written) for each in odd]
                executor.replay(device, bound)
                if self._trace.ran_backward and (journal := open_journal()):
                    journal.ran_backward = True
                for each in self._trace.changed:
                    tensor = inputs[each.index]
                    if isinstance(tensor, Tensor) and tensor._storage not in bindings.values():
                        tensor.copy_(each.at(device, bindings))
                effects.publish(carried[0])
                if self._input_grads:
                    # Each input keeps a gradient of its own, which the next replay must not overwrite.
                    every[1].publish(carried[1], copies=True)
        finally:
            taping.reset(token)
        tracked = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)

        def thaw(value: Any) -> Any:
            if not isinstance(value, Made):
                return value
            tensor = value.at(device, bindings)
            if isinstance(value, Input) and isinstance(source := inputs[value.index], Tensor):
                if source._storage not in bindings.values():
                    return source
                # It was a result of this plan, which the replay has just overwritten.
                tensor = tensor.clone()
            if tracking and (tracked or value.tracked) and tensor.dtype in FLOATS:
                tensor._node = Node(tensor, problem=_NO_GRADIENT)
            return tensor

        return map_leaves(thaw, self._trace.result)

    def _fill(self, inputs: Sequence[Any]) -> None:
        device, bindings = self._device, self._bound.storages
        # A result that is passed back in may lie where an earlier input is about to go.
        targets = [bindings[each.storage] for each in self._trace.present]
        sources = [inputs[each.index] for each in self._trace.present]
        for index, source in enumerate(sources):
            if isinstance(source, Tensor):
                sources[index] = source.clone() if source._storage in targets[:index] else source
            else:
                sources[index] = host.encode(source, None, f"plan: input {self._trace.present[index].index}")[
                    1
                ]
        for each, target, source in zip(self._trace.present, targets, sources, strict=True):
            if isinstance(source, Tensor):
                each.at(device, bindings).copy_(source)
            elif not current.executor.overwrite(device, target, source):
                each.at(device, bindings).copy_(from_bytes(device, each.view.shape, each.view.dtype, source))

    def _checked(self, given: Sequence[Any]) -> list[Any]:
        if current_block.get():
            raise GradientError("plan: called inside recompute, which needs gradients of it; call it outside")
        if len(given) != len(self._trace.inputs):
            raise ArgumentTypeError(
                f"plan: got {len(given)} inputs; it was captured with {len(self._trace.inputs)}"
            )
        inputs = list(given)
        for index, expected in enumerate(self._trace.inputs):
            what = f"plan: input {index}"
            if expected is None or given[index] is None:
                if expected is not given[index]:
                    raise ArgumentTypeError(f"{what} must be None exactly if it was None at the capture")
                continue
            inputs[index], shape, dtype = as_input(given[index], what)
            if (shape, dtype) != (expected.view.shape, expected.view.dtype):
                raise (ArgumentError if shape != expected.view.shape else ArgumentTypeError)(
                    f"{what} is {dtype} of shape {shape}; give {expected.view.dtype} of shape "
                    f"{expected.view.shape} as at the capture, or capture another plan"
                )
            if isinstance(inputs[index], Tensor):
                self._check_tensor(what, expected, inputs[index], given)
        return inputs

    def _check_tensor(self, what: str, expected: Input, tensor: Tensor, given: Sequence[Any]) -> None:
        """The plan works on a copy, so it refuses where that could be told from the tensor itself."""
        traced = self._trace
        if tensor.device is not self._device:
            raise ArgumentError(f"{what} is on {tensor.device.spec}, but the plan is on {self._device.spec}")
        differs = tensor.requires_grad != expected.tracked
        if traced.ran_backward and (
            differs or (expected in self._trace.grads and type(tensor._node) is not Leaf)
        ):
            kind = "a leaf that requires a gradient" if expected.tracked else "a tensor that requires none"
            raise GradientError(f"{what} gets gradients from fn's backward; give {kind}, as at the capture")
        first_write = traced.first_writes.get(tensor._storage)
        shared = first_write is not None and first_write <= traced.last_uses.get(expected.storage, -1)
        if expected in self._trace.changed:
            check_writable("plan", f"input {expected.index}", tensor)
            others = [each for index, each in enumerate(given) if index != expected.index]
            shared |= tensor._storage in traced.last_uses
            shared |= any(
                isinstance(other, Tensor) and value_of(tensor).overlaps(value_of(other)) for other in others
            )
        if shared:
            raise CaptureError(
                f"{what} shares storage with another input or with a tensor that fn closes over, and fn "
                "changes one of them in place; give a clone()"
            )


def capture(fn: Callable[..., Any], *example_inputs: Any) -> CapturedPlan:
    """Records `fn(*example_inputs)` without running it on the device. Calling the plan replays it.

    Tensors that `fn` closes over are shared; Python numbers and arrays in it are frozen. The next replay
    overwrites a plan's results.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"capture: fn is {type(fn).__name__}; give a function, then its inputs")
    return CapturedPlan(trace(fn, *example_inputs))
