"""The base of every op, and the path of one call: arguments, a cached plan, the queue."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from shadegrad.core.cases import Array, Case, Draw
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, GradientError, LimitError, ShaderError
from shadegrad.core.planner import Plan, Planner, Target
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import View
from shadegrad.runtime import discovery
from shadegrad.runtime.capture_trace import capturing, set_version, version_of
from shadegrad.runtime.device import Device, Prepared
from shadegrad.runtime.in_place import check_writable
from shadegrad.runtime.registry import BUILT_IN, OPS
from shadegrad.runtime.settings import current_precision, current_schedule
from shadegrad.runtime.storage import Storage
from shadegrad.runtime.tape import current_block, record, recording
from shadegrad.runtime.tensor import Tensor, upload

TOLERANCE = {"f32": 1e-9, "f16": 1e-6, "bf16": 2e-5, "i32": 0.0, "bool": 0.0}
"""NMSE against the float64 reference, by the result's type."""
QUANTIZED_TOLERANCE = 1e-6

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)

AnyOp = TypeVar("AnyOp", bound="Op")


class Op(ABC):
    """An operation: how to plan it, and how to check it."""

    name: str
    aliases: tuple[str, ...] = ()
    """Other names for `-o`, such as ggml's."""
    backward_of: str = ""
    """The op whose gradient this is, and whose cases `test-ops grad` therefore runs for it."""
    schedules: tuple[str, ...] = ("portable",)
    numbers: tuple[str, ...] = ()
    """Inputs that may be plain numbers, which then reach `plan` as such."""

    plan: Callable[..., Any]
    """`plan(planner, **arguments)` checks the arguments, adds kernels and returns the results' views."""
    reference: Callable[..., Any]
    """`reference(**arguments)` computes the results from NumPy arrays, in float64."""
    gradient: Callable[..., Mapping[str, Tensor]] | None = None
    """`gradient(grad, **arguments)` gives, by input name, the gradients of the first result.

    Each may have any float type, and the shape that its input was broadcast to.
    """
    saves: Mapping[str, tuple[str, ...]] | None = None
    """For each input that has a gradient, what its rule reads: inputs, "result", or what `forward` keeps.

    Only what the wanted gradients read is kept. `gradient` then also gets `wanted`, the names to give, and a
    `View` in place of each other input. With None it gets every input, and nothing else.
    """
    dependent_inputs: Callable[..., Mapping[str, Array]] | None = None
    """`dependent_inputs(**arguments)` gives a case's inputs that follow from its others, such as `lse`."""

    @abstractmethod
    def cases(self) -> Iterable[Case]:
        """What `test-ops` checks."""

    @abstractmethod
    def draw(self, draw: Draw) -> Case:
        """A case for the fuzzer."""

    def grad_cases(self) -> Iterable[Case]:
        """Cases small enough for finite differences."""
        return ()

    def perf_cases(self) -> Iterable[Case]:
        return self.cases()

    def tuning_cases(self) -> Iterable[Case]:
        """Calls of a model's size that between them reach each choice that `plan` makes."""
        return ()

    def tolerance(self, dtype: str) -> float:
        return QUANTIZED_TOLERANCE if as_dtype(dtype).quantized else TOLERANCE[dtype]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        """The call when the inputs in `wanted` need gradients: its results, and more to keep by name."""
        return self.run(inputs, **options), {}

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Any:
        """Calls the op on tensors or arrays; an input may be None. Gives a tensor, or a tuple of them."""
        spelled = ""
        for name in self.numbers:
            if isinstance(inputs.get(name), _NUMBERS):
                options[name], inputs = inputs[name], {**inputs, name: None}
                spelled += repr(options[name])
        device, tensors, tracked = self._on_one_device(inputs)
        if not (tracked and recording.get()):
            return self._launch(device, tensors, options, spelled)
        return self._record(device, tensors, options, spelled)

    def _record(
        self, device: Device, tensors: dict[str, Tensor], options: dict[str, Any], spelled: str
    ) -> Any:
        def forward(wanted: frozenset[str]) -> tuple[Any, Mapping[str, Tensor]]:
            if type(self).forward is Op.forward:
                return self._launch(device, tensors, options, spelled, wanted), {}
            numbers = {name: options[name] for name in self.numbers if name in options}
            token = recording.set(False)
            try:
                rest = {name: value for name, value in options.items() if name not in numbers}
                results, kept = self.forward(wanted, tensors | numbers, **rest)
            finally:
                recording.reset(token)
            # They get nodes of their own, though they may be views or the inputs themselves.
            if isinstance(results, Tensor):
                return results.detach(), kept
            return tuple([None if each is None else each.detach() for each in results]), kept

        return record(self, tensors, options, forward)

    def _launch(
        self,
        device: Device,
        tensors: dict[str, Tensor],
        options: dict[str, Any],
        spelled: str,
        wanted: frozenset[str] | None = None,
    ) -> Any:
        precision, schedule = current_precision.get(), current_schedule.get()
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they make different plans.
        values, views = options.values(), [tensor._view for tensor in tensors.values()]
        key = (self, precision, schedule, spelled, *options, *values, *map(type, values), *tensors, *views)
        try:
            prepared = device._plans[key]
        except (KeyError, TypeError):
            prepared = None
        if prepared is None:
            plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()}
            target = Target(device.limits, precision, schedule, device._tuning)
            plan = self.make_plan(target, dict(zip(tensors, views, strict=True)), plain)
            for name, value in plain.items():
                if not isinstance(value, int | float | str | tuple | None):
                    raise ArgumentTypeError(
                        f"{self.name}: {name} is {type(value).__name__}; an option is a number, a string, "
                        "None or a tuple of those, and arrays are inputs"
                    )
            prepared = device._prepare(plan, len(tensors), key, self.name)
        storages = [tensor._storage for tensor in tensors.values()]
        for changed in prepared.changed_inputs:
            written = list(tensors)[changed]
            check_writable(self.name, written, tensors[written])
            if wanted:
                raise GradientError(
                    f"{self.name}: {min(wanted)} requires a gradient, but the op changes {written} in place "
                    "and has none; call it under no_grad(), or assign to a slice"
                )
            for slot, (name, tensor) in enumerate(tensors.items()):
                if slot != changed and tensor._storage is storages[changed]:
                    # Kernels would race on it, and WebGPU refuses to bind it twice.
                    return self._launch(device, {**tensors, name: tensor.clone()}, options, spelled)
        if (block := current_block.get()) is None:
            device._execute(prepared, storages)
        else:
            # Storage that nothing has written yet is the same in every run.
            versions = [0 if (v := version_of(s)) == s.born > block.start else v for s in storages]
            device._execute(prepared, storages)
            for slot in (*prepared.changed_inputs, *[s for s, _ in prepared.outputs if s >= len(tensors)]):
                set_version(storages[slot], hash((key, device, slot, *versions)))
        results = wrap_outputs(device, prepared, storages)
        return results[0] if len(results) == 1 else results

    def make_plan(self, target: Target, views: Mapping[str, View], options: Mapping[str, Any]) -> Plan:
        """The plan for a call. Needs no device."""
        names: dict[int | None, str] = dict(enumerate(views))
        relaid: list[str] = []
        while True:
            planner = Planner(target, len(views))
            slotted = {name: view._replace(slot=slot) for slot, (name, view) in enumerate(views.items())}
            try:
                for name in relaid:
                    slotted[name] = BUILT_IN["copy"].plan(planner, source=slotted[name])
                outputs = self.plan(planner, **slotted, **options)
                if not outputs:
                    raise ShaderError(f"{self.name}: plan must return the views of its results")
                return planner.finish((outputs,) if isinstance(outputs, View) else tuple(outputs))
            except LimitError as error:
                # A view that spreads an axis which cannot be cut over too much memory is gathered first.
                culprit = names.get(error.slot) if isinstance(error, LayoutError) else None
                if culprit is None or culprit in relaid:
                    raise LimitError(f"{self.name}: {error}") from None
                relaid.append(culprit)
            except (ArgumentError, ArgumentTypeError) as error:
                raise type(error)(f"{self.name}: {error}") from None
            except TypeError:
                try:
                    inspect.signature(self.plan).bind(planner, **views, **options)
                except TypeError as error:
                    raise ArgumentTypeError(f"{self.name}: {error}; a tensor cannot be None") from None
                raise

    def _on_one_device(self, inputs: Mapping[str, Any]) -> tuple[Device, dict[str, Tensor], bool]:
        """The device, the inputs as tensors on it, and whether any of them requires a gradient."""
        device, first, on_host, tracked = None, "", False, False
        tensors = {}
        for name, value in inputs.items():
            if value is None:
                continue
            tensors[name] = value
            if not isinstance(value, Tensor):
                on_host = True
                continue
            if (value if value._base is None else value._base)._node is not None:
                tracked = True
            if device is None:
                device, first = value._device, name
            elif value._device is not device:
                if trace := capturing.trace:
                    trace.stay_on(device)
                    trace.stay_on(value._device)
                raise ArgumentError(
                    f"{self.name}: {name} is on {value._device.spec} but {first} is on {device.spec}; "
                    f"move one with shadegrad.tensor({name}, device=...)"
                )
        device = device or (capturing.trace and capturing.trace.device) or discovery.device()
        if on_host:
            for name, value in tensors.items():
                if not isinstance(value, Tensor):
                    tensors[name] = upload(value, None, device, f"{self.name}: {name}")
        return device, tensors, tracked


def wrap_outputs(device: Device, prepared: Prepared, storages: list[Storage]) -> tuple[Tensor | None, ...]:
    return tuple([view and Tensor(device, storages[slot], view) for slot, view in prepared.outputs])


def register(op: AnyOp) -> AnyOp:
    """Makes an op known to `test-ops`, `fuzz` and `emit`, and returns it.

    It takes the place of an earlier op of its name there, so that no op we add later can clash with it.
    """
    if not (isinstance(op, Op) and all(hasattr(op, member) for member in ("name", "plan", "reference"))):
        raise ArgumentTypeError(f"register: got {op!r}; give an instance of Op with name, plan and reference")
    if not (op.name.isascii() and op.name.isidentifier()):
        raise ArgumentError(f"register: the name {op.name!r} must be letters, digits and '_'")
    BUILT_IN.setdefault(op.name, op)
    OPS[op.name] = op
    return op
