"""A function of `gate` times one of `up`, forward and backward: the Python side of gated.wgsl.j2."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal
from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.kernel import Constant
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.runtime.op import Op
from shadegrad.runtime.tensor import Tensor

Factor = tuple[Array, Any]
"""Values, and their derivatives."""
Settings = tuple[Mapping[str, Constant], Mapping[str, float]]
"""A template's constants and parameters."""


def logistic(x: Array) -> tuple[Array, Array]:
    """sigmoid(x) and its derivative, in a form that keeps both tails."""
    value, complement = np.exp(-np.logaddexp(0, -x)), np.exp(-np.logaddexp(0, x))
    return value, value * complement


class Unit(ABC):
    """What one gated unit adds to the frame."""

    name: str
    """Also that of its template in gates/."""
    forms: tuple[Mapping[str, Any], ...] = ({},)
    """The options to test with, the usual ones first."""

    @abstractmethod
    def settings(self, *args: Any, **options: Any) -> Settings:
        """Checks the options."""

    @abstractmethod
    def factors(self, gate: Array, up: Array, *args: Any, **options: Any) -> tuple[Factor, Factor]:
        """The two functions, in float64."""

    def gates(self) -> Iterable[tuple[Input, Mapping[str, Any]]]:
        """Each test case's gate and options."""
        for form in self.forms:
            yield Input((7, 1536), fill=normal(2)), form
            yield Input((4, 256), fill=normal(300), note="large"), form


class _Pass(Op):
    tensors: tuple[str, ...]
    results: tuple[str, ...]

    def __init__(self, unit: Unit, name: str, aliases: tuple[str, ...]) -> None:
        self.unit, self.name, self.aliases = unit, name, aliases

    def _plan(self, planner: Planner, inputs: dict[str, View], options: dict[str, Any]) -> list[View]:
        gate = inputs["gate"]
        for name, view in inputs.items():
            checks.typed(name, view)
            checks.shaped(name, view, gate.shape, "the shape of gate")
        constants, params = self.unit.settings(**options)
        results = {name: planner.new(gate.shape, gate.dtype) for name in self.results}
        constants, flops = {"unit": self.unit.name, **constants}, 12 * len(results)
        planner.add(elementwise("gated.wgsl.j2", planner.limits, inputs, results, constants, params, flops))
        return list(results.values())

    def _case(self, gate: Input, options: Mapping[str, Any]) -> Case:
        other = gate._replace(fill=normal(2), note="")
        return Case(**{name: gate if name == "gate" else other for name in self.tensors}, **options)

    def cases(self) -> Iterator[Case]:
        return (self._case(gate, options) for gate, options in self.unit.gates())

    def perf_cases(self) -> Iterator[Case]:
        return (self._case(Input((512, 4096)), form) for form in self.unit.forms)

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        inputs = {name: draw.tensor(name, shape, FLOATS, normal(2)) for name in self.tensors}
        return Case(**inputs, **draw.choice("form", self.unit.forms))


class GatedBackward(_Pass):
    tensors, results = ("grad", "gate", "up"), ("d_gate", "d_up")

    def __init__(self, unit: Unit, *aliases: str) -> None:
        super().__init__(unit, f"{unit.name}_backward", aliases)
        self.backward_of = (unit.name,)

    def plan(self, planner: Planner, grad: View, gate: View, up: View, **options: Any) -> list[View]:
        return self._plan(planner, {"grad": grad, "gate": gate, "up": up}, options)

    def reference(self, grad: Array, gate: Array, up: Array, **options: Any) -> tuple[Array, Array]:
        (left, left_slope), (right, right_slope) = self.unit.factors(gate, up, **options)
        return grad * left_slope * right, grad * left * right_slope


class Gated(_Pass):
    tensors, results = ("gate", "up"), ("result",)
    saves = {"gate": tensors, "up": tensors}

    def __init__(self, backward: GatedBackward, *aliases: str) -> None:
        super().__init__(backward.unit, backward.unit.name, aliases)
        self._backward = backward

    def plan(self, planner: Planner, gate: View, up: View, **options: Any) -> list[View]:
        return self._plan(planner, {"gate": gate, "up": up}, options)

    def reference(self, gate: Array, up: Array, **options: Any) -> Array:
        (left, _), (right, _) = self.unit.factors(gate, up, **options)
        return np.asarray(left * right)

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], gate: Tensor, up: Tensor, **options: Any
    ) -> dict[str, Tensor]:
        both = self._backward.run({"grad": grad, "gate": gate, "up": up}, **options)
        return dict(zip(self.tensors, both, strict=True))

    def grad_cases(self) -> Iterator[Case]:
        return (self._case(Input((3, 20), fill=normal(2)), form) for form in self.unit.forms)
