"""Test cases as data: an op lists or draws them, and the runner and the fuzzer make the arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shadegrad.core.dtypes import FLOATS, Array, as_dtype
from shadegrad.core.limits import Limits
from shadegrad.core.view import Shape, View, fresh_view

Fill = Callable[[np.random.Generator, Shape], Array]
T = TypeVar("T")

LAYOUTS = ("dense", "padded", "offset", "transposed", "strided", "reversed", "swapped")


def normal(scale: float = 1.0, mean: float = 0.0) -> Fill:
    return lambda rng, shape: rng.normal(mean, scale, shape)


def uniform(low: float, high: float) -> Fill:
    return lambda rng, shape: rng.uniform(low, high, shape)


def integers(low: int, high: int) -> Fill:
    """Both ends included."""
    return lambda rng, shape: rng.integers(low, high, shape, endpoint=True)


class Input(NamedTuple):
    shape: Shape
    dtype: str = "f32"
    fill: Fill = normal()
    layout: str = "dense"
    """One of `LAYOUTS`: how the tensor is cut out of a larger or permuted one."""
    note: str = ""

    def __str__(self) -> str:
        tags = [tag for tag in (self.layout, self.note) if tag not in ("dense", "")]
        return ":".join([f"{self.dtype}[{','.join(map(str, self.shape))}]", *tags])

    def placement(self) -> tuple[Shape, list[int], tuple[slice, ...]]:
        """The shape of the parent tensor, and the permutation and then slices that give this one."""
        order = list(range(len(self.shape)))
        if self.layout == "transposed":
            order[-2:] = order[-2:][::-1]
        elif self.layout == "swapped":
            order[-3:-1] = order[-3:-1][::-1]
        margin = {"padded": 4, "offset": 1}.get(self.layout, 0)
        step = 2 if self.layout == "strided" else 1
        parent, slices = [], []
        for axis, length in enumerate(self.shape):
            start, stride = (margin, step) if axis >= len(self.shape) - 2 else (0, 1)
            parent.append(length * stride + 2 * start)
            backwards = self.layout == "reversed" and length > 0
            slices.append(
                slice(length - 1, None, -1) if backwards else slice(start, start + length * stride, stride)
            )
        parent = [parent[axis] for axis in order]
        if parent:
            parent[-1] += -parent[-1] % as_dtype(self.dtype).block
        return tuple(parent), order, tuple(slices)

    def view(self, limits: Limits) -> View:
        parent, order, slices = self.placement()
        view = fresh_view(parent, as_dtype(self.dtype), limits)
        return view if self.layout == "dense" and parent == self.shape else view.permute(order).index(slices)


class Case:
    """The arguments of one call: an `Input` for each tensor, and options. Any None is left out."""

    def __init__(self, **arguments: Any) -> None:
        self.inputs: Mapping[str, Input] = {k: v for k, v in arguments.items() if isinstance(v, Input)}
        self.options = {k: v for k, v in arguments.items() if k not in self.inputs and v is not None}

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in {**self.inputs, **self.options}.items())


class Draw(ABC):
    """The fuzzer's choices for one case. Each has a unique name, and shrinks towards its first value."""

    @abstractmethod
    def length(self, name: str, most: int, *, huge: int = 0, least: int = 0) -> int:
        """A length near tile edges, a prime, 0 or 1. Plans that are never run may go up to `huge`."""

    @abstractmethod
    def choice(self, name: str, values: Sequence[T]) -> T: ...

    def flag(self, name: str) -> bool:
        return self.choice(name, (False, True))

    def batch(self, name: str = "batch") -> Shape:
        """Up to three leading axes."""
        axes = self.choice(f"{name}_axes", (0, 1, 2, 3))
        return tuple(self.length(f"{name}{axis}", 3, huge=40) for axis in range(axes))

    def shape(self) -> Shape:
        """For an elementwise op."""
        return (*self.batch(), self.length("rows", 40, huge=1 << 20), self.length("cols", 600, huge=1 << 20))

    def broadcast(self, name: str, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        kept = tuple(
            1 if self.choice(f"{name}_one{i}", (False, False, True)) else n for i, n in enumerate(shape)
        )
        return kept[self.choice(f"{name}_dropped", (0, 0, *range(len(shape) + 1))) :]

    def tensor(
        self, name: str, shape: Shape, dtypes: Sequence[str] = FLOATS, fill: Fill | None = None
    ) -> Input:
        """An input of any of these types, in any layout."""
        dtype = self.choice(f"{name}_type", [d for d in dtypes if shape or not as_dtype(d).quantized])
        layout = self.choice(f"{name}_layout", ("dense", "dense", *LAYOUTS))
        return Input(shape, str(dtype), fill or normal(), layout)
