"""Evenly spaced values, made on the device."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import F32, FLOATS, I32, Array
from shadegrad.core.errors import ArgumentError, LimitError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.fill import unwritten
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`start`, `start + step` and so on, short of `stop`; with one argument, from 0. Integers give i32."""
    given = {"start": 0, "stop": start} if stop is None else {"start": start, "stop": stop}
    start, stop, step = (_plain(name, value) for name, value in {**given, "step": step}.items())
    if step == 0:
        raise ArgumentError("arange: step is 0; give another")
    whole = all(isinstance(each, int) for each in (start, stop, step))
    steps = Fraction(int(stop - start), int(step)) if whole else (stop - start) / step
    if steps > checks.I32_MAX:
        raise LimitError(f"arange: it would have more than {checks.I32_MAX} elements; make it in pieces")
    stored = (I32 if whole else F32) if dtype is None else dtype
    into = unwritten("arange", math.ceil(max(0, steps)), stored, device)
    ARANGE.run({"into": into}, start=start, step=step)
    return into.requires_grad_(requires_grad)


def _plain(name: str, value: Any) -> float:
    number = checks.number(f"arange: {name}", value)
    return int(value) if isinstance(value, int | np.integer) else number


def _word(value: int) -> int:
    """Its lowest 32 bits, as an i32."""
    return (value + 2**31) % 2**32 - 2**31


def _integers(start: float, step: float, count: int) -> dict[str, int | float]:
    if start != int(start) or step != int(step):
        raise ArgumentError(
            f"start is {start} and step is {step}; i32 needs whole numbers, so use a float type"
        )
    for value in (int(start), int(start) + int(step) * (count - 1)) if count else ():
        if value != _word(value):
            raise ArgumentError(f"it reaches {value}, which does not fit i32; use a float type")
    return {"start": _word(int(start)), "step": _word(int(step))}


def _fixed_point(start: float, step: float, count: int) -> dict[str, int | float]:
    """`start` and `step` as 64-bit multiples of `scale` / 2^61, where no value reaches twice `scale`."""
    exponent = math.frexp(max(abs(start), abs(start + step * max(0, count - 1))))[1]
    scale = 2.0 ** (max(-125, min(exponent, 128)) - 1)
    params: dict[str, int | float] = {"first": float(start), "scale": scale}
    for name, value in (("start", start), ("step", step)):
        units = round(Fraction(value) / Fraction(scale) * 2**61)
        params |= {f"{name}_low": _word(units), f"{name}_high": _word(units >> 32)}
    return params


class Arange(Op):
    name = "arange"

    def plan(self, planner: Planner, into: View, start: float, step: float) -> View:
        checks.typed("dtype", into, (*FLOATS, I32))
        params = (_integers if into.dtype == I32 else _fixed_point)(start, step, into.size)
        kernel = elementwise("arange.wgsl.j2", planner.limits, {}, {"result": into}, params=params, flops=16)
        planner.add(replace(kernel, positions=("cols",)))
        return into

    def reference(self, into: Array, start: float, step: float) -> Array:
        return np.asarray(start + step * np.arange(into.size))

    def cases(self) -> Iterator[Case]:
        yield Case(into=Input((5000,), "i32"), start=2**31 - 1, step=-800_001)
        yield Case(into=Input((5000,)), start=-100.0, step=0.1)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(into=Input((1 << 21,)), start=0, step=0.5)

    def draw(self, draw: Draw) -> Case:
        into = draw.tensor("into", (draw.length("length", 20000, huge=1 << 28),), (*FLOATS, I32))
        steps = (1, -3) if into.dtype == I32 else (1, -3, 0.1)
        return Case(into=into, start=draw.choice("start", (0, 7, -100)), step=draw.choice("step", steps))


ARANGE = register(Arange())
