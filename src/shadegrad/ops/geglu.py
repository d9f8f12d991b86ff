"""GEGLU, gelu(gate) * up, and its backward."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Array, Case, Draw, Input, normal
from shadegrad.core.dtypes import FLOATS
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.elementwise import elementwise
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

FORMS = ("tanh", "none", "quick")


def geglu(gate: Any, up: Any, *, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. `approximate` is "tanh", "none" (erf) or "quick"."""
    result: Tensor = GEGLU.run({"gate": gate, "up": up}, approximate=approximate)
    return result


def geglu_backward(grad: Any, gate: Any, up: Any, *, approximate: str = "tanh") -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, from one kernel."""
    result: tuple[Tensor, Tensor] = BACKWARD.run(
        {"grad": grad, "gate": gate, "up": up}, approximate=approximate
    )
    return result


def _plan(
    planner: Planner, inputs: dict[str, View], outputs: tuple[str, ...], approximate: str
) -> list[View]:
    gate = inputs["gate"]
    for name, view in inputs.items():
        checks.typed(name, view)
        checks.shaped(name, view, gate.shape, "the shape of gate")
    constants = {"approximate": checks.one_of("approximate", approximate, FORMS)}
    results = {name: planner.new(gate.shape, gate.dtype) for name in outputs}
    planner.add(
        elementwise("geglu.wgsl.j2", planner.limits, inputs, results, constants, flops=12 * len(outputs))
    )
    return list(results.values())


def _curve(x: Array, approximate: str) -> tuple[Array, Array]:
    """The function that GELU multiplies x by, and its derivative."""
    if approximate == "none":
        cdf = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        return cdf, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if approximate == "quick":
        argument, slope = 0.851 * x, np.full_like(x, 0.851)
    else:
        root = math.sqrt(2 / math.pi)
        argument, slope = root * (x + 0.044715 * x**3), root * (1 + 3 * 0.044715 * x**2)
    # (1 + tanh) / 2, in a form that keeps its lower tail.
    cdf = np.exp(-np.logaddexp(0, -2 * argument))
    return cdf, 2 * slope * cdf * (1 - cdf)


class _Gated(Op):
    tensors: tuple[str, ...]

    def _case(self, gate: Input, approximate: str = "tanh") -> Case:
        inputs = {
            name: gate if name == "gate" else gate._replace(fill=normal(), note="") for name in self.tensors
        }
        return Case(**inputs, approximate=approximate)

    def cases(self) -> Iterator[Case]:
        for form in FORMS:
            yield self._case(Input((7, 1536), fill=normal(2)), form)
            yield self._case(Input((4, 256), fill=normal(300), note="large"), form)
        yield self._case(Input((3, 5, 67), fill=normal(2), layout="offset"))
        yield self._case(Input((9, 129), "f16", normal(2)))
        yield self._case(Input((8, 256), "bf16", normal(2)))

    def perf_cases(self) -> Iterator[Case]:
        for form in FORMS:
            yield self._case(Input((512, 4096)), form)

    def draw(self, draw: Draw) -> Case:
        shape = draw.shape()
        inputs = {name: draw.tensor(name, shape, FLOATS, normal(2)) for name in self.tensors}
        return Case(**inputs, approximate=draw.choice("approximate", FORMS))


class Geglu(_Gated):
    name = "geglu"
    aliases = ("GEGLU_ERF", "GEGLU_QUICK")
    tensors = ("gate", "up")

    def plan(self, planner: Planner, gate: View, up: View, approximate: str) -> list[View]:
        return _plan(planner, {"gate": gate, "up": up}, ("result",), approximate)

    def reference(self, gate: Array, up: Array, approximate: str) -> Array:
        return np.asarray(gate * _curve(gate, approximate)[0] * up)

    def gradient(self, grad: Tensor, gate: Tensor, up: Tensor, approximate: str) -> dict[str, Tensor]:
        return dict(zip(self.tensors, geglu_backward(grad, gate, up, approximate=approximate), strict=True))

    def grad_cases(self) -> Iterator[Case]:
        for form in FORMS:
            yield self._case(Input((3, 20), fill=normal(2)), form)


class GegluBackward(_Gated):
    name = "geglu_backward"
    backward_of = "geglu"
    aliases = ("GEGLU_BACK",)
    tensors = ("grad", "gate", "up")

    def plan(self, planner: Planner, grad: View, gate: View, up: View, approximate: str) -> list[View]:
        return _plan(planner, {"grad": grad, "gate": gate, "up": up}, ("d_gate", "d_up"), approximate)

    def reference(self, grad: Array, gate: Array, up: Array, approximate: str) -> tuple[Array, Array]:
        cdf, density = _curve(gate, approximate)
        return grad * up * (cdf + gate * density), grad * gate * cdf


GEGLU = register(Geglu())
BACKWARD = register(GegluBackward())
