"""Argument checks. The op's name is put in front of their messages when it is planned."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shadegrad.core.arguments import integer
from shadegrad.core.dtypes import F32_MAX, FLOATS
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.view import Shape, View, broadcast_shapes

I32_MAX = 2**31 - 1


def typed(name: str, view: View, allowed: Sequence[str] = FLOATS) -> None:
    if view.dtype not in allowed:
        raise ArgumentTypeError(f"{name} is {view.dtype}; use {' or '.join(allowed)}")


def weights(name: str, view: View) -> None:
    if view.dtype not in FLOATS and not view.dtype.quantized:
        raise ArgumentTypeError(f"{name} is {view.dtype}; use {', '.join(FLOATS)} or a quantised type")


def shaped(name: str, view: View, shape: Shape, why: str) -> None:
    if view.shape != shape:
        raise ArgumentError(f"{name} has shape {view.shape}; it must be {shape}, {why}")


def with_axes(name: str, view: View, least: int, layout: str, most: int = 99) -> None:
    if not least <= view.ndim <= most:
        raise ArgumentError(f"{name} has shape {view.shape}; it must be {layout}")


def broadcasts(name: str, view: View, shape: Shape, target: str) -> None:
    if broadcast_shapes(view.shape, shape) != shape:
        raise ArgumentError(
            f"{name} has shape {view.shape}; it must broadcast to {shape}, the shape of {target}"
        )


def common_shape(**views: View) -> Shape:
    shape = broadcast_shapes(*(view.shape for view in views.values()))
    if shape is None:
        shapes = " and ".join(f"{name} has shape {view.shape}" for name, view in views.items())
        raise ArgumentError(f"{shapes}; they must be equal or broadcast together")
    return shape


def number(name: str, value: Any, low: float = -F32_MAX, high: float = F32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise ArgumentTypeError(f"{name} is {value!r}; give a number")
    plain = value.item() if isinstance(value, np.generic) else value
    if not low <= plain <= high:
        raise ArgumentError(f"{name} is {value}; it must be from {low:g} to {high:g}")
    return float(plain)


def whole(name: str, value: Any, low: int = -I32_MAX - 1, high: int = I32_MAX) -> int:
    if not low <= integer(value, name) <= high:
        raise ArgumentError(f"{name} is {value}; it must be from {low} to {high}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} is {value!r}; give True or False")
    return bool(value)


def one_of(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} is {value!r}; use {' or '.join(map(repr, allowed))}")
    return value


def softcap(value: Any) -> float:
    """0 stands for none."""
    return 0.0 if value is None or number("softcap", value) == 0 else number("softcap", value, 1e-6, 1e30)
