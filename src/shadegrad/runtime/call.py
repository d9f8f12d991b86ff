"""The path of one call: its arguments, the tape, a cached plan, the executor. Each line's cost counts."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, GradientError
from shadegrad.core.overlap import overlap
from shadegrad.core.planner import Target
from shadegrad.runtime import discovery
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.slots import PlannedCall
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.executors.base import Slots
from shadegrad.runtime.executors.current import current
from shadegrad.runtime.plannable import PlannedOp
from shadegrad.runtime.settings import current_precision, current_schedule, may_train, taping
from shadegrad.runtime.tape.fingerprints import fingerprint_of, set_fingerprint
from shadegrad.runtime.tape.in_place import check_writable
from shadegrad.runtime.tape.nodes import Differentiable, current_block, record
from shadegrad.runtime.tensor import Tensor, upload_operand

Forward = Callable[..., tuple[Any, Mapping[str, Tensor]]]
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def call(
    op: Differentiable, inputs: Mapping[str, Any], options: dict[str, Any], own_forward: Forward | None
) -> Any:
    """`own_forward` is the op's `forward`, if it has one."""
    spelled = ""
    for name in op.numbers:
        value = inputs.get(name)
        if type(value) is not Tensor and isinstance(value, _NUMBERS):
            options[name], inputs = value, {**inputs, name: None}
            # 0.0 and -0.0 are equal, but as operands they give different results.
            spelled += repr(value)
    device, on_host, tracked = None, False, False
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
            device = value._device
        elif value._device is not device:
            raise _on_two_devices(op, tensors, name)
    if device is None:
        device = current.executor.device or discovery.device()
    if on_host:
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                tensors[name] = upload_operand(value, None, device, f"{op.name}: {name}")
    if tracked and taping.get():
        return _record(op, device, tensors, options, spelled, own_forward)
    return _launch(op, device, tensors, options, spelled)


def _on_two_devices(op: Differentiable, tensors: Mapping[str, Any], name: str) -> ArgumentError:
    first = next(name for name, value in tensors.items() if isinstance(value, Tensor))
    current.executor.stay_on(tensors[first].device)
    current.executor.stay_on(tensors[name].device)
    return ArgumentError(
        f"{op.name}: {name} is on {tensors[name].device.spec} but {first} is on "
        f"{tensors[first].device.spec}; move one with shadegrad.tensor({name}, device=...)"
    )


def _record(
    op: Differentiable,
    device: Device,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    spelled: str,
    own_forward: Forward | None,
) -> Any:
    def forward(wanted: frozenset[str]) -> tuple[Any, Mapping[str, Tensor]]:
        if own_forward is None:
            return _launch(op, device, tensors, options, spelled, wanted), {}
        numbers = {name: options[name] for name in op.numbers if name in options}
        token = taping.set(False)
        try:
            rest = {name: value for name, value in options.items() if name not in numbers}
            results, kept = own_forward(wanted, tensors | numbers, **rest)
        finally:
            taping.reset(token)
        # They get nodes of their own, though they may be views or the inputs themselves.
        if isinstance(results, Tensor):
            return results.detach(), kept
        return tuple([None if each is None else each.detach() for each in results]), kept

    return record(op, tensors, options, forward)


def _launch(
    op: Differentiable,
    device: Device,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    spelled: str,
    wanted: frozenset[str] | None = None,
) -> Any:
    parts, storages = [op, current_precision.get(), current_schedule.get(), may_train.get(), spelled], []
    for name, value in options.items():
        # 1, 1.0 and True are equal, but they make different plans.
        parts += name, value, type(value)
    for name, tensor in tensors.items():
        parts += name, tensor._view
        storages.append(tensor._storage)
    key = tuple(parts)
    try:
        planned = device._plans.get(key)
    except TypeError:
        planned = None
    if planned is None:
        planned = _plan(op, device, tensors, options)
        device._remember(key, planned)
    for changed in planned.changed_inputs:
        written = list(tensors)[changed]
        check_writable(op.name, written, tensors[written])
        if wanted:
            raise GradientError(
                f"{op.name}: {min(wanted)} requires a gradient, but the op changes {written} in place "
                "and has none; call it under no_grad(), or assign to a slice"
            )
        if storages.count(storages[changed]) > 1:
            # Kernels would race on it, and WebGPU refuses to bind it twice.
            for name, tensor in tensors.items():
                if name != written and tensor._storage is storages[changed]:
                    outputs = [list(tensors)[slot] for slot in sorted(planned.changed_inputs)]
                    _check_outputs(op, {each: tensors[each] for each in outputs})
                    copy = tensor.clone()
                    results = _launch(op, device, {**tensors, name: copy}, options, spelled)
                    return _copied_back(results, copy, tensor) if name in outputs else results
    if (block := current_block.get()) is None:
        slots = current.executor.run(device, planned, storages)
    else:
        slots = _run_in_block(device, planned, storages, block.start)
    if len(planned.outputs) > 1:
        return wrap_outputs(device, planned, slots)
    slot, view = planned.outputs[0]
    return view and Tensor(device, slots[slot], view)


def _check_outputs(op: Differentiable, outputs: Mapping[str, Tensor]) -> None:
    for name, tensor in outputs.items():
        check_writable(op.name, name, tensor)
    for (name, a), (other, b) in combinations(outputs.items(), 2):
        if a._storage is b._storage and overlap(a._view, b._view):
            raise ArgumentError(
                f"{op.name}: {name} and {other} are both written, and overlap; give each a tensor of its own"
            )


def _copied_back(results: Any, copy: Tensor, original: Tensor) -> Any:
    """Stores what an op wrote to `copy` in `original`, which also takes its place among the results."""

    def restored(result: Tensor | None) -> Tensor | None:
        is_copy = result is not None and result._storage is copy._storage and result._view == copy._view
        return original.detach() if is_copy else result

    original.copy_(copy)
    return tuple(map(restored, results)) if isinstance(results, tuple) else restored(results)


def _plan(
    op: Differentiable, device: Device, tensors: Mapping[str, Tensor], options: Mapping[str, Any]
) -> PlannedOp:
    plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()}
    target = Target(
        device.limits, current_precision.get(), current_schedule.get(), device._tuning, may_train.get()
    )
    planned = PlannedOp(op, target, {name: tensor._view for name, tensor in tensors.items()}, plain)
    for name, value in plain.items():
        if not _is_option(value):
            raise ArgumentTypeError(
                f"{op.name}: {name} is {type(value).__name__}; an option is a number, a string, "
                "None or a tuple of those, and arrays are inputs"
            )
    return planned


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_option, value))
    return isinstance(value, int | float | str | np.generic | None)


def _run_in_block(device: Device, planned: PlannedOp, inputs: list[Storage], start: int) -> Slots:
    """Gives what it writes the fingerprints that `recompute` goes by."""
    sources = [fingerprint_of(each, start) for each in inputs]
    storages = current.executor.run(device, planned, inputs)
    for slot in (*planned.changed_inputs, *[each.view.slot for each in planned.new_results]):
        set_fingerprint(storages[slot], hash((planned.fingerprint, device, slot, *sources)))
    return storages


def wrap_outputs(device: Device, planned: PlannedCall, storages: Slots) -> tuple[Tensor | None, ...]:
    return tuple([view and Tensor(device, storages[slot], view) for slot, view in planned.outputs])
