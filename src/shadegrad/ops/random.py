"""Random tensors and dropout. A value follows from the draw's key and the element's index in C order."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input
from shadegrad.core.dtypes import BF16, F16, F32, FLOATS, I32, Array, as_dtype
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.integers import ceil_div
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import add_copy, reshaped
from shadegrad.ops.fill import unwritten
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.ops.frames.threefry import KEY_INPUT, dropout_parameters, is_dropped, key_operand, random_bits
from shadegrad.runtime.device import Device
from shadegrad.runtime.generator import next_key
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor, as_tensor
from shadegrad.runtime.tensor_base import value_of

STRETCH = 1 << 30
"""A kernel counts this many elements in 32 bits. The stretch's number is the counter's second word."""
_BELOW_ONE = {F32: 1 - 2.0**-24, F16: 1 - 2.0**-11, BF16: 1 - 2.0**-8}


def rand(
    shape: Any, dtype: Any = "f32", device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """Uniform values in [0, 1), new on each call and each replay."""
    return RAND.sample(shape, dtype, device).requires_grad_(requires_grad)


def randn(
    shape: Any, dtype: Any = "f32", device: Device | str | None = None, requires_grad: bool = False
) -> Tensor:
    """Standard normal values, new on each call and each replay."""
    return RANDN.sample(shape, dtype, device).requires_grad_(requires_grad)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    If `p` is 0 or `training` is false, it draws nothing and gives `x` itself.
    """
    values = as_tensor(x, "dropout: x")
    # A call that is refused must not count as a draw.
    checks.typed("dropout: x", value_of(values).view)
    probability = checks.number("dropout: p", p, 0, 1)
    if not (checks.flag("dropout: training", training) and probability):
        return values
    result: Tensor = DROPOUT.run({"x": values, "key": next_key(values.device)}, p=probability)
    return result


def _add_draw(
    planner: Planner, kind: str, key: View, inputs: Mapping[str, View], result: View, **params: float
) -> None:
    """The views have one axis."""
    key_input = {"key": key_operand(key)}
    for stretch in range(ceil_div(result.size, STRETCH)):
        part = slice(stretch * STRETCH, (stretch + 1) * STRETCH)
        kernel = elementwise(
            "random.wgsl.j2",
            planner.limits,
            {name: view.index(part) for name, view in inputs.items()},
            {"result": result.index(part)},
            {"kind": kind},
            {"stretch": stretch, **params},
            flops=40,
        )
        planner.add(replace(kernel, operands={**kernel.operands, **key_input}, positions=("cols",)))


def _groups(key: Array, shape: Shape) -> Array:
    """The random words of enough groups of four elements."""
    stretch, group = np.divmod(np.arange(ceil_div(math.prod(shape), 4)), STRETCH // 4)
    return random_bits(key, group, stretch, 0, 0)


def _shaped(groups: Array, shape: Shape) -> Array:
    return groups.reshape(-1)[: math.prod(shape)].reshape(shape)


def _draw_key(draw: Draw) -> Input:
    return draw.tensor("key", (4,), [I32], KEY_INPUT.fill)


class _Distribution(Op):
    """Overwrites `into`, as `fill` does."""

    @abstractmethod
    def values(self, bits: Array) -> Array:
        """From groups of four words."""

    def sample(self, shape: Any, dtype: Any, device: Device | str | None) -> Tensor:
        if (stored := as_dtype(dtype, self.name)) not in FLOATS:
            raise ArgumentTypeError(f"{self.name}: the type is {stored}; use {' or '.join(FLOATS)}")
        result = unwritten(self.name, shape, stored, device)
        self.run({"into": result, "key": next_key(result.device)})
        return result

    def plan(self, planner: Planner, into: View, key: View) -> View:
        checks.typed("into", into)
        flat = into.reshape((into.size,))
        target = flat or planner.new((into.size,), into.dtype)
        # The cap keeps rand's values from rounding up to 1.
        _add_draw(planner, self.name, key, {}, target, highest=_BELOW_ONE[into.dtype])
        if not flat:
            add_copy(planner, reshaped(planner, target, into.shape), into)
        return into

    def reference(self, into: Array, key: Array) -> Array:
        return _shaped(self.values(_groups(key, into.shape)), into.shape)

    def cases(self) -> Iterator[Case]:
        yield Case(into=Input((5, 1024)), key=KEY_INPUT)
        yield Case(into=Input((9, 67), "bf16"), key=KEY_INPUT)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(into=Input((512, 4096)), key=KEY_INPUT)

    def draw(self, draw: Draw) -> Case:
        return Case(into=draw.tensor("into", draw.shape()), key=_draw_key(draw))


class Rand(_Distribution):
    name = "rand"

    def values(self, bits: Array) -> Array:
        return (bits >> 8) * 2.0**-24


class Randn(_Distribution):
    name = "randn"

    def values(self, bits: Array) -> Array:
        radii = np.sqrt(-2 * np.log((bits[:, ::2] + 0.5) * 2.0**-32))
        angles = bits[:, 1::2] * (2 * math.pi * 2.0**-32)
        return np.stack([radii * np.cos(angles), radii * np.sin(angles)], -1)


class Dropout(Op):
    """It is its own backward, so the tape keeps the key and no mask."""

    name = "dropout"
    saves = {"x": ("key",)}

    def plan(self, planner: Planner, x: View, key: View, p: float) -> View:
        checks.typed("x", x)
        threshold, factor = dropout_parameters("p", p)
        y = planner.new(x.shape, x.dtype)
        source, target = (reshaped(planner, view, (x.size,)) for view in (x, y))
        _add_draw(planner, self.name, key, {"x": source}, target, threshold=threshold, factor=factor)
        return y

    def reference(self, x: Array, key: Array, p: float) -> Array:
        threshold, factor = dropout_parameters("p", p)
        return np.where(is_dropped(_shaped(_groups(key, x.shape), x.shape), threshold), 0, x) * factor

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], x: View, key: Tensor, p: float
    ) -> dict[str, Tensor]:
        return {"x": self.run({"x": grad, "key": key}, p=p)}

    def cases(self) -> Iterator[Case]:
        yield Case(x=Input((5, 1024)), key=KEY_INPUT, p=0.1)
        yield Case(x=Input((5, 1024)), key=KEY_INPUT, p=1.0)
        yield Case(x=Input((9, 67), "f16", layout="transposed"), key=KEY_INPUT, p=0.5)

    def grad_cases(self) -> Iterator[Case]:
        yield Case(x=Input((3, 20)), key=KEY_INPUT, p=0.3)

    def perf_cases(self) -> Iterator[Case]:
        yield Case(x=Input((512, 4096)), key=KEY_INPUT, p=0.1)

    def draw(self, draw: Draw) -> Case:
        p = draw.choice("p", (0.5, 0.1, 0.9, 0.0, 1.0))
        return Case(x=draw.tensor("x", draw.shape()), key=_draw_key(draw), p=p)


RAND = register(Rand())
RANDN = register(Randn())
DROPOUT = register(Dropout())
