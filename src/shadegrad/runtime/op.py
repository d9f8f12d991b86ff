"""The base of every op. It has `plan` from `Plannable`, and its gradient rule from `Differentiable`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.runtime.call import call
from shadegrad.runtime.registry import BUILT_IN, OPS
from shadegrad.runtime.tape.nodes import Differentiable
from shadegrad.runtime.tensor import Tensor

TOLERANCE = {"f32": 1e-9, "f16": 1e-6, "bf16": 2e-5, "i32": 0.0, "bool": 0.0}
"""NMSE against the float64 reference, by the result's type."""
QUANTIZED_TOLERANCE = 1e-6

AnyOp = TypeVar("AnyOp", bound="Op")


class Op(Differentiable, ABC):
    """An operation: how to plan it, and how to check it."""

    aliases: tuple[str, ...] = ()
    """Other names for `-o`, such as ggml's."""
    backward_of: tuple[str, ...] = ()
    """The ops whose gradient this is, and whose cases `test-ops grad` therefore runs for it."""
    schedules: tuple[str, ...] = ("portable",)

    reference: Callable[..., Any]
    """`reference(**arguments)` computes the results from NumPy arrays, in float64."""
    dependent_inputs: Callable[..., Mapping[str, Array]] | None = None
    """`dependent_inputs(**arguments)` gives a case's inputs that follow from its others, such as `lse`."""

    @abstractmethod
    def cases(self) -> Iterable[Case]:
        """What `test-ops` checks."""

    @abstractmethod
    def draw(self, draw: Draw) -> Case:
        """A case for the fuzzer."""

    def grad_cases(self) -> Iterable[Case]:
        """Cases small enough for finite differences."""
        return ()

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
