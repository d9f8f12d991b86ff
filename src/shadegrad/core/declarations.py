"""Checks the types of what a kernel declares, so that a slip ends in a message that names its cure."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shadegrad.core.dtypes import F32_MAX
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import MAX_REACH, SHARED_TYPE_BYTES, Kernel, Operand, Reduction, Tiling
from shadegrad.core.view import MAX_AXES, View


def checked(kernel: Kernel) -> Kernel:
    """The kernel, with NumPy's numbers as Python's and lists as tuples."""
    if not isinstance(kernel.template, str | Path):
        raise ShaderError(f"a Kernel's template is {_kind(kernel.template)}; give its text, or its Path")
    try:
        operands = _mapping(kernel.operands, "operands", '{"x": read(x, "... cols")}')
        if all(getattr(each, "access", "") == "read" for each in operands.values()):
            raise ShaderError("no operand is an output; declare the result with write(...)")
        params, constants = _mapping(kernel.params, "params"), _mapping(kernel.constants, "constants")
        return replace(
            kernel,
            tiling=_tiling(kernel.tiling),
            operands={name: _operand(name, each) for name, each in operands.items()},
            reduction=_reduction(kernel.reduction),
            constants={name: _constant(name, value) for name, value in constants.items()},
            params={name: _param(name, value) for name, value in params.items()},
            positions=_positions(kernel.positions),
            flops=_number(kernel.flops, "flops"),
            unevenness=_number(kernel.unevenness, "unevenness"),
        )
    except ShaderError as error:
        raise ShaderError(f"{kernel.name}: {error}") from None


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _mapping(value: Any, what: str, example: str = '{"name": value}') -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ShaderError(f"{what} is {_kind(value)}; give a dict such as {example}")
    for name in value:
        _name(name, what)
    return value


def _name(name: Any, what: str) -> None:
    # Names are pasted into code, so they must not be code.
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and name[0] != "_"):
        raise ShaderError(f"{name!r} in {what} must be a plain name: letters, digits and '_'")


def _count(value: Any, what: str, least: int = 1) -> int:
    count = _plain(value)
    if not isinstance(count, int) or count < least:
        raise ShaderError(f"{what} is {value!r}; give an int from {least} on")
    return count


def _number(value: Any, what: str) -> Any:
    if not isinstance(value, numbers.Real):
        raise ShaderError(f"{what} is {_kind(value)}; give a number")
    return _plain(value)


def _tiling(tiling: Tiling) -> Tiling:
    if not isinstance(tiling, Tiling):
        raise ShaderError(f'the tiling is {_kind(tiling)}; give one such as Tiling(64, tile={{"cols": 64}})')
    shared = {}
    for name, array in _mapping(tiling.shared, "shared", '{"sums": ("f32", 64)}').items():
        if not (isinstance(array, tuple | list) and len(array) == 2):
            raise ShaderError(f'the shared array {name} is {array!r}; give a type and a length: ("f32", 64)')
        if not (isinstance(array[0], str) and array[0] in SHARED_TYPE_BYTES):
            raise ShaderError(f"the shared array {name} is {array[0]}; use {', '.join(SHARED_TYPE_BYTES)}")
        shared[name] = array[0], _count(array[1], f"the length of the shared array {name}")
    tile = _mapping(tiling.tile, "tile", '{"cols": 64}')
    for name, length in (("the workgroup", tiling.workgroup), *tile.items()):
        if not isinstance(_plain(length), int) or length < 1:
            raise ShaderError(f"the tiling has {length!r} for {name}; give an int from 1 on")
    return replace(
        tiling,
        workgroup=int(tiling.workgroup),
        tile={axis: int(length) for axis, length in tile.items()},
        shared=shared,
    )


def _operand(name: str, operand: Operand) -> Operand:
    if not isinstance(operand, Operand):
        raise ShaderError(f'{name} is {_kind(operand)}; wrap its view as read({name}, "AXES") or write(...)')
    if not isinstance(operand.view, View):
        raise ShaderError(
            f"{name} is {_kind(operand.view)}, not a View. Views are plan's tensor arguments and the results "
            "of planner.new: pass a tensor or array as an input of the op, and a number in params"
        )
    if not isinstance(operand.axes, str):
        raise ShaderError(f'the axes of {name} are {operand.axes!r}; give one string, as in "... rows cols"')
    axes = operand.axes.split()
    axes = axes[axes[:1] == ["..."] :]
    if not all(axis.isascii() and axis.isidentifier() and axis[0] != "_" for axis in axes):
        raise ShaderError(
            f"the axes of {name} are {operand.axes!r}; give plain names with spaces between them, "
            "and '...' only at the start"
        )
    if twice := [axis for axis in axes if axes.count(axis) > 1]:
        raise ShaderError(f"{name} has the axis {twice[0]!r} twice; give each axis its own name")
    if len(axes) > MAX_AXES:
        raise ShaderError(f"{name} has {len(axes)} axes; the limit is {MAX_AXES}")
    if operand.access != "read" and operand.view.dtype.quantized:
        raise ShaderError(f"{name} is {operand.view.dtype}, which kernels can only read; make it f32")
    reach = {}
    for axis, ends in _mapping(operand.reach, f"the reach of {name}", '{"time": (3, 0)}').items():
        what = f"the reach of {name} on {axis!r}"
        if axis not in axes:
            raise ShaderError(f"{name} has a reach on {axis!r}, but its axes are {operand.axes!r}")
        if not (isinstance(ends, tuple | list) and len(ends) == 2):
            raise ShaderError(f"{what} is {ends!r}; give a pair (before, after), such as (3, 0)")
        reach[axis] = _count(ends[0], what, least=0), _count(ends[1], what, least=0)
        if max(reach[axis]) > MAX_REACH:
            raise ShaderError(f"{what} is {ends!r}; the limit is {MAX_REACH}")
    return operand._replace(axes=" ".join(operand.axes.split()), reach=reach)


def _reduction(reduction: Reduction | None) -> Reduction | None:
    if reduction is None:
        return None
    if not (
        isinstance(reduction, Reduction) and isinstance(reduction.axis, str) and callable(reduction.steps)
    ):
        raise ShaderError(
            f"the reduction is {reduction!r}; give one axis, and a function from its length to a lane's "
            'loop iterations: Reduction("cols", steps=lambda cols: cols + 1)'
        )
    if not isinstance(steps := reduction.steps(1), numbers.Real):
        raise ShaderError(f"the Reduction's steps gives {steps!r}; it must give a number of loop iterations")
    _count(reduction.reach, "the Reduction's reach", least=0)
    _count(reduction.longest, "the Reduction's longest")
    return reduction


def _positions(positions: Any) -> tuple[str, ...]:
    axes = positions.split() if isinstance(positions, str) else positions
    if not (isinstance(axes, tuple | list) and all(isinstance(axis, str) for axis in axes)):
        raise ShaderError(f'positions is {positions!r}; give the names of axes, such as ("rows",)')
    return tuple(axes)


def _constant(name: str, given: Any) -> Any:
    value = _plain(given)
    if isinstance(value, int | float | str | None):
        return value
    # A lower-case one is only for Jinja, which can loop over it.
    if isinstance(value, tuple | list) and not isinstance(value, View) and not name.isupper():
        return tuple([_constant(name, each) for each in value]) if isinstance(value, list) else value
    raise ShaderError(f"the constant {name} is {_kind(given)}; give a bool, int, float or plain name")


def _param(name: str, given: Any) -> int | float:
    value = _plain(given)
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return value
    if isinstance(value, float) and not F32_MAX < abs(value) < math.inf:
        return value
    if isinstance(value, View):
        raise ShaderError(f"the parameter {name} is a tensor; make it an operand, or pass a Python number")
    raise ShaderError(f"the parameter {name} is {value!r}; give a 32-bit int or float")
