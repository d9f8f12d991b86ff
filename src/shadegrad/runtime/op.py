"""The base of every op. It has `plan` from `Plannable`, and its gradient rule from `Differentiable`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.planner import OpPlan, Target
from shadegrad.core.view import View
from shadegrad.runtime.call import call
from shadegrad.runtime.default_cases import Variations, drawn_cases, guessed_cases
from shadegrad.runtime.registry import BUILT_IN, OPS
from shadegrad.runtime.tape.nodes import Differentiable
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.user_plan import UserPlan

TOLERANCE = {"f32": 1e-9, "f16": 1e-6, "bf16": 2e-5, "i32": 0.0, "bool": 0.0}
"""NMSE against the float64 reference, by the result's type."""
QUANTIZED_TOLERANCE = 1e-6

AnyOp = TypeVar("AnyOp", bound="Op")


class Op(Differentiable):
    """An operation: how to plan it, and how to check it."""

    aliases: tuple[str, ...] = ()
    """Other names for `-o`, such as ggml's."""
    backward_of: tuple[str, ...] = ()
    """The ops whose gradient this is, and whose cases `test-ops grad` therefore runs for it."""
    schedules: tuple[str, ...] = ("portable",)
    may_idle: bool = False
    """Its Shaders launch spare workgroups on purpose, so `test-ops` and `fuzz` do not call those surplus."""

    reference: Callable[..., Any]
    """`reference(**arguments)` computes the results from NumPy arrays, in float64."""
    dependent_inputs: Callable[..., Mapping[str, Array]] | None = None
    """`dependent_inputs(**arguments)` gives a case's inputs that follow from its others, such as `lse`."""

    def cases(self) -> Iterable[Case]:
        """What `test-ops` checks. By default they come from `draw`, or else from what `plan` accepts."""
        if type(self).draw is Op.draw:
            return guessed_cases(self, self.reference)
        return drawn_cases(self.draw)

    def draw(self, draw: Draw) -> Case:
        """A case for the fuzzer. By default it is one of `cases`, with other lengths and layouts."""
        return self._variations.draw(draw)

    def grad_cases(self) -> Iterable[Case]:
        """Cases small enough for finite differences."""
        return ()

    @cached_property
    def _variations(self) -> Variations:
        return Variations(self, self.reference, list(self.cases()))

    @property
    def _is_users(self) -> bool:
        return not getattr(self.plan, "__module__", "").startswith("shadegrad.")

    def make_plan(self, target: Target, views: Mapping[str, View], options: Mapping[str, Any]) -> OpPlan:
        if not all(hasattr(self, member) for member in ("name", "plan")):
            raise ArgumentTypeError(f"{type(self).__name__} needs a name and a plan method")
        if self._is_users:
            return UserPlan(self.name, self.plan).make_plan(target, views, options)
        return super().make_plan(target, views, options)

    def perf_cases(self) -> Iterable[Case]:
        return self.cases()

    def tuning_cases(self) -> Iterable[Case]:
        """Calls of a model's size that between them reach each choice that `plan` makes."""
        return ()

    def tolerance(self, dtype: str) -> float:
        return QUANTIZED_TOLERANCE if as_dtype(dtype).quantized else TOLERANCE[dtype]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        """The call when the inputs in `wanted` need gradients: its results, and more to keep by name."""
        return self.run(inputs, **options), {}

    def run(self, inputs: Mapping[str, Any], **options: Any) -> Any:
        """Calls the op on tensors or arrays; an input may be None. Gives a tensor, or a tuple of them."""
        return call(self, inputs, options, None if type(self).forward is Op.forward else self.forward)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """`run`, with `plan`'s arguments after `planner`. Tensors and arrays are the inputs."""
        names = self._positional
        if len(arguments) > len(names) or named.keys() & names[: len(arguments)]:
            raise ArgumentTypeError(f"{self.name}: give each of its arguments once: {', '.join(names)}")
        given = dict(zip(names, arguments, strict=False)) | named
        inputs = {
            name: value
            for name, value in given.items()
            if isinstance(value, Tensor | list) or name in self.numbers or _is_array(value)
        }
        return self.run(inputs, **{name: value for name, value in given.items() if name not in inputs})

    @cached_property
    def _positional(self) -> list[str]:
        parameters = list(inspect.signature(self.plan).parameters.values())[1:]
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def register(op: AnyOp) -> AnyOp:
    """Makes an op known to `test-ops`, `fuzz` and `emit`, and returns it.

    It takes the place of an earlier op of its name there, so that no op we add later can clash with it.
    """
    if not (isinstance(op, Op) and all(hasattr(op, member) for member in ("name", "plan", "reference"))):
        raise ArgumentTypeError(f"register: got {op!r}; give an instance of Op with name, plan and reference")
    if not (op.name.isascii() and op.name.isidentifier()):
        raise ArgumentError(f"register: the name {op.name!r} must be letters, digits and '_'")
    BUILT_IN.setdefault(op.name, op)
    OPS[op.name] = op
    return op
