"""Exports a traced function: plans it for browsers, and writes it with the tensors that it closes over."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from shadegrad.core.errors import CaptureError, LimitError
from shadegrad.core.executable import Allocation
from shadegrad.runtime.capture.tracing import Input, Made, Trace
from shadegrad.runtime.export.folder import Reader, write_folder
from shadegrad.runtime.export.manifest import Frozen, Port
from shadegrad.runtime.export.replanning import Replanning, browser_limits
from shadegrad.runtime.graph import Value
from shadegrad.runtime.tape.journal import held_grad
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of


def export(traced: Trace, folder: str | os.PathLike[str], profile: str) -> None:
    # A run that met an index out of range may have left wrong values in the state.
    traced.device.synchronize()
    _check_grads(traced)
    limits = browser_limits(profile)
    if "fusion" not in traced.device.limits.features:
        limits = limits.without("fusion")
    arguments = {f"input{index}": _value(each) for index, each in enumerate(traced.inputs)}
    results = [] if traced.result is None else [(n, _value(v)) for n, v in _leaves("result", traced.result)]
    given, wanted = ([v for _, v in named if isinstance(v, Value)] for named in (arguments.items(), results))
    try:
        planned = Replanning(limits, traced.unfused, traced.graph.constants, given, wanted)
    except LimitError as error:
        raise LimitError(f"{error} (the export is planned for the limits of {profile})") from None

    executable, indices = planned.lowered.executable, dict(planned.lowered.indices)
    for storage, _ in planned.results:
        if storage not in indices:
            # The function returns a tensor that it closes over, and no kernel binds it.
            indices[storage] = len(executable.allocations)
            external = Allocation("external", tuple(storage.sizes))
            executable = executable._replace(allocations=(*executable.allocations, external))
    moved = (Port("", indices[storage], view) for storage, view in (*planned.inputs, *planned.results))
    inputs, outputs = (
        [next(moved)._replace(name=name) if isinstance(v, Value) else Frozen(name, v) for name, v in named]
        for named in (arguments.items(), results)
    )
    queue = traced.device._connection.queue
    contents: dict[int, Reader] = {
        indices[new]: partial(old.download, queue) for new, old in planned.externals.items() if new in indices
    }
    # No other thread's step may fall between two tensors.
    with queue.lock:
        write_folder(folder, executable, inputs, outputs, contents=contents, about={"profile": profile})


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict | tuple | list):
        yield name, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _leaves(f"{name}.{key}", item)


def _value(leaf: Any) -> Any:
    if isinstance(leaf, Made):
        return Value(leaf.storage, leaf.view)
    return value_of(leaf) if isinstance(leaf, Tensor) else leaf


def _check_grads(traced: Trace) -> None:
    """A player runs only dispatches, so each run must find every `.grad` where the one before left it."""
    for tensor, history in traced.grads.items():
        # A gradient that only backward adds to cannot change a result.
        if isinstance(tensor, Input) or history.uses[0] == "set" or history.uses == ["add"]:
            continue
        if history.after is not history.before or held_grad(tensor, "read") is not history.before:
            raise CaptureError(
                f"export: the function reads the .grad of a tensor of shape {tensor.shape}, which is not the "
                "same tensor before each run, and only Python can follow that; start the function with "
                "zero_grad() or `.grad = None`, and capture it again"
            )
