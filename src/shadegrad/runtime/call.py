"""The path of one call: its arguments, a cached plan, the queue. Every op takes it, so each line counts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, GradientError
from shadegrad.core.planner import Target
from shadegrad.runtime import discovery
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.connection import Prepared
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.settings import current_precision, current_schedule, may_train
from shadegrad.runtime.tape.graph import current_block, record, recording
from shadegrad.runtime.tape.in_place import check_writable
from shadegrad.runtime.tensor import Tensor, upload_operand
from shadegrad.runtime.trace import capturing, set_version, version_of

if TYPE_CHECKING:
    from shadegrad.runtime.op import Op

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def call(op: Op, inputs: Mapping[str, Any], options: dict[str, Any]) -> Any:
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
        device = (capturing.trace and capturing.trace.device) or discovery.device()
    if on_host:
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                tensors[name] = upload_operand(value, None, device, f"{op.name}: {name}")
    if tracked and recording.get():
        return _record(op, device, tensors, options, spelled)
    return _launch(op, device, tensors, options, spelled)


def _on_two_devices(op: Op, tensors: Mapping[str, Any], name: str) -> ArgumentError:
    first = next(name for name, value in tensors.items() if isinstance(value, Tensor))
    if trace := capturing.trace:
        trace.stay_on(tensors[first].device)
        trace.stay_on(tensors[name].device)
    return ArgumentError(
        f"{op.name}: {name} is on {tensors[name].device.spec} but {first} is on "
        f"{tensors[first].device.spec}; move one with shadegrad.tensor({name}, device=...)"
    )


def _record(op: Op, device: Device, tensors: dict[str, Tensor], options: dict[str, Any], spelled: str) -> Any:
    def forward(wanted: frozenset[str]) -> tuple[Any, Mapping[str, Tensor]]:
        if not op._has_forward():
            return _launch(op, device, tensors, options, spelled, wanted), {}
        numbers = {name: options[name] for name in op.numbers if name in options}
        token = recording.set(False)
        try:
            rest = {name: value for name, value in options.items() if name not in numbers}
            results, kept = op.forward(wanted, tensors | numbers, **rest)
        finally:
            recording.reset(token)
        # They get nodes of their own, though they may be views or the inputs themselves.
        if isinstance(results, Tensor):
            return results.detach(), kept
        return tuple([None if each is None else each.detach() for each in results]), kept

    return record(op, tensors, options, forward)


def _launch(
    op: Op,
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
        prepared = device._plans.get(key)
    except TypeError:
        prepared = None
    if prepared is None:
        prepared = _prepare(op, device, tensors, options, key)
    for changed in prepared.changed_inputs:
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
                    return _launch(op, device, {**tensors, name: tensor.clone()}, options, spelled)
    if (block := current_block.get()) is None:
        device._execute(prepared, storages)
    else:
        _execute_in_block(device, prepared, storages, block.start)
    if len(prepared.outputs) > 1:
        return wrap_outputs(device, prepared, storages)
    slot, view = prepared.outputs[0]
    return view and Tensor(device, storages[slot], view)


def _prepare(
    op: Op, device: Device, tensors: Mapping[str, Tensor], options: Mapping[str, Any], key: tuple[Any, ...]
) -> Prepared:
    plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()}
    target = Target(
        device.limits, current_precision.get(), current_schedule.get(), device._tuning, may_train.get()
    )
    plan = op.make_plan(target, {name: tensor._view for name, tensor in tensors.items()}, plain)
    for name, value in plain.items():
        if not _is_option(value):
            raise ArgumentTypeError(
                f"{op.name}: {name} is {type(value).__name__}; an option is a number, a string, "
                "None or a tuple of those, and arrays are inputs"
            )
    prepared = device._connection.prepare(plan, len(tensors), op.name, hash(repr(key)))
    device._keep(key, prepared)
    return prepared


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_option, value))
    return isinstance(value, int | float | str | np.generic | None)


def _execute_in_block(device: Device, prepared: Prepared, storages: list[Storage], start: int) -> None:
    """Gives what it writes the versions that `recompute` goes by."""
    # Storage that nothing has written yet is the same in every run.
    versions = [0 if (version := version_of(each)) == each.born > start else version for each in storages]
    device._execute(prepared, storages)
    for slot in (*prepared.changed_inputs, *[s for s, _ in prepared.outputs if s >= len(versions)]):
        set_version(storages[slot], hash((prepared.fingerprint, device, slot, *versions)))


def wrap_outputs(device: Device, prepared: Prepared, storages: list[Storage]) -> tuple[Tensor | None, ...]:
    return tuple([view and Tensor(device, storages[slot], view) for slot, view in prepared.outputs])
