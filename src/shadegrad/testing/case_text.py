"""Reads a case from text, as `test-ops` prints it: `x=f32[8,4096],weight=q4_0[512,4096]:padded,scale=0.5`."""

import ast
import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shadegrad.core.cases import LAYOUTS, Case, Input, integers, normal, uniform
from shadegrad.core.dtypes import I32, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.runtime.op import Op

# A comma or a space ends an argument only where the next one's name follows.
_SEPARATOR = re.compile(r"(?<!=)[,\s]+(?=\w+\s*=)")
_ARGUMENT = re.compile(r"([A-Za-z_]\w*)\s*=\s*(\S.*?)[,\s]*", re.DOTALL)
_TENSOR = re.compile(r"(\w*)\s*\[([^\]]*)\]((?::[^:]+)*)")
_RANGE = re.compile(r"(-?\d+(?:\.\d+)?)\.\.(-?\d+(?:\.\d+)?)")
_WORDS = {"True": True, "true": True, "False": False, "false": False, "None": None}
_MOST_SLACK = 0.6
"""The share of a length that its indices leave unused, on average. Smaller integers are just values."""


def parse_case(op: Op, text: str) -> Case:
    """The call of `op` that the text describes.

    A tensor takes its values as in the op's own cases, since those know what is valid, unless it has a range.
    """
    arguments: dict[str, Any] = {}
    own = [*op.perf_cases(), *op.cases()]
    try:
        for part in _SEPARATOR.split(text.strip()):
            if not (found := _ARGUMENT.fullmatch(part)):
                raise ArgumentError(f"cannot read {part!r}; write NAME=VALUE")
            name, value = found.groups()
            if name in arguments:
                raise ArgumentError(f"{name} is given twice")
            tensor = _TENSOR.fullmatch(value)
            arguments[name] = _input(own, name, *tensor.groups()) if tensor else _option(name, value)
            if not (tensor or arguments[name] is None or name in op.numbers) and _only_tensors(own, name):
                raise ArgumentError(f"{name} is a tensor, not {value}; write {name}=TYPE[SHAPE]")
        inspect.signature(op.plan).bind(None, **arguments)
    except (ArgumentError, ArgumentTypeError, TypeError) as error:
        example = next((f". One of its own is {case}" for case in op.cases()), "")
        raise ArgumentError(f"--case for {op.name}: {error}{example}") from None
    case = Case(**arguments)
    ids = [name for name, each in case.inputs.items() if each.dtype == I32 and not each.note]
    return Case(**arguments | {name: _within_reach(own, case, name) for name in ids})


def parse_for_any(ops: Sequence[Op], text: str) -> list[tuple[Op, Case]]:
    """The ops whose arguments the text gives, since one of ggml's names may stand for several."""
    found, errors = [], []
    for op in ops:
        try:
            found.append((op, parse_case(op, text)))
        except ArgumentError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def _only_tensors(cases: Sequence[Case], name: str) -> bool:
    return any(name in case.inputs for case in cases) and not any(name in case.options for case in cases)


def _lengths(case: Case) -> dict[tuple[str, int | None], int]:
    """What may bound an index: each integer option, and each axis, from either end or as `axis` names it."""
    found: dict[tuple[str, int | None], int] = {
        (name, None): value for name, value in case.options.items() if type(value) is int
    }
    for name, each in case.inputs.items():
        for axis in range(-len(each.shape), len(each.shape)):
            found[name, axis] = each.shape[axis]
            if case.options.get("axis") == axis:
                found[name, None] = each.shape[axis]
    return found


def _within_reach(own: Sequence[Case], case: Case, name: str) -> Input:
    """Integers that stay just within a length in all the op's own cases are indices, and wrap at it."""
    spec, given = case.inputs[name], _lengths(case)
    slack = {key: 0.0 for key, length in given.items() if key[0] != name and length > 0}
    samples = [each for each in own if name in each.inputs and each.inputs[name].dtype == I32]
    for each in samples:
        sample, lengths = each.inputs[name], _lengths(each)
        top = np.max(sample.fill(np.random.default_rng(0), sample.shape), initial=0)
        slack = {
            key: so_far + 1 - top / lengths[key]
            for key, so_far in slack.items()
            if lengths.get(key, 0) >= max(top, 1)
        }
    least, bound = min(((slack[key], given[key]) for key in slack), default=(len(samples), 0))
    if least >= _MOST_SLACK * len(samples):
        return spec
    return spec._replace(fill=lambda rng, shape: np.mod(spec.fill(rng, shape), bound))


def _input(cases: Sequence[Case], name: str, type_name: str, lengths: str, tags: str) -> Input:
    parts = re.findall(r"[^,x\s]+", lengths)
    if not all(part.isascii() and part.isdigit() for part in parts):
        raise ArgumentError(f"the shape of {name} must be whole numbers, not [{lengths}]")
    dtype = as_dtype(type_name or "f32", name)
    own = [case.inputs[name] for case in cases if name in case.inputs]
    own.sort(key=lambda each: each.dtype != dtype)
    fills = {each.note: each.fill for each in reversed(own)}
    default = fills.get("", own[0].fill if own else integers(0, 9) if dtype == I32 else normal())
    spec = Input(tuple(map(int, parts)), dtype, default)
    for tag in tags.split(":")[1:]:
        if tag in LAYOUTS:
            spec = spec._replace(layout=tag)
        elif tag in fills:
            spec = spec._replace(fill=fills[tag], note=tag)
        elif (ends := _RANGE.fullmatch(tag)) and (low := float(ends[1])) <= (high := float(ends[2])):
            fill = integers(int(low), int(high)) if dtype == I32 else uniform(low, high)
            spec = spec._replace(fill=fill, note=tag)
        else:
            known = ", ".join([*LAYOUTS, *filter(None, fills)])
            raise ArgumentError(f"{name} has the tag {tag!r}; use a range such as 0..99, or one of {known}")
    return spec


def _option(name: str, value: str) -> Any:
    if value in _WORDS:
        return _WORDS[value]
    for read in (int, float):
        with suppress(ValueError):
            return read(value)
    if value.isidentifier():
        return value
    with suppress(ValueError, SyntaxError):
        if isinstance(found := ast.literal_eval(value), tuple | str):
            return found
    raise ArgumentError(f"cannot read {name}={value}; give TYPE[SHAPE], a number, a word or a tuple")
