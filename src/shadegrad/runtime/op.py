"""The base of every op: what it declares, and how its plan is made."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from shadegrad.core.cases import Case, Draw
from shadegrad.core.dtypes import Array, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.core.planner import OpPlan, Planner, Target
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import View
from shadegrad.runtime.call import call
from shadegrad.runtime.registry import BUILT_IN, OPS
from shadegrad.runtime.tensor import Tensor

TOLERANCE = {"f32": 1e-9, "f16": 1e-6, "bf16": 2e-5, "i32": 0.0, "bool": 0.0}
"""NMSE against the float64 reference, by the result's type."""
QUANTIZED_TOLERANCE = 1e-6

AnyOp = TypeVar("AnyOp", bound="Op")


class Op(ABC):
    """An operation: how to plan it, and how to check it."""

    name: str
    aliases: tuple[str, ...] = ()
    """Other names for `-o`, such as ggml's."""
    backward_of: tuple[str, ...] = ()
    """The ops whose gradient this is, and whose cases `test-ops grad` therefore runs for it."""
    schedules: tuple[str, ...] = ("portable",)
    numbers: tuple[str, ...] = ()
    """Inputs that may be plain numbers, which then reach `plan` as such."""

    plan: Callable[..., Any]
    """`plan(planner, **arguments)` checks the arguments, adds kernels and returns the results' views."""
    reference: Callable[..., Any]
    """`reference(**arguments)` computes the results from NumPy arrays, in float64."""
    gradient: Callable[..., Mapping[str, Tensor]] | None = None
    """`gradient(grad, **arguments)` gives, by input name, the gradients of the first result.

    Each may have any float type, and the shape that its input was broadcast to.
    """
    saves: Mapping[str, tuple[str, ...]] | None = None
    """For each input that has a gradient, what its rule reads: inputs, "result", or what `forward` keeps.

    Only what the wanted gradients read is kept. `gradient` then also gets `wanted`, the names to give, and a
    `View` in place of each other input. With None it gets every input, and nothing else.
    """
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
        return call(self, inputs, options)

    def _has_forward(self) -> bool:
        return type(self).forward is not Op.forward

    def make_plan(self, target: Target, views: Mapping[str, View], options: Mapping[str, Any]) -> OpPlan:
        """The plan for a call. Needs no device."""
        names: dict[int | None, str] = dict(enumerate(views))
        relaid: list[str] = []
        while True:
            planner = Planner(target, len(views))
            slotted = {name: view._replace(slot=slot) for slot, (name, view) in enumerate(views.items())}
            try:
                for name in relaid:
                    slotted[name] = BUILT_IN["copy"].plan(planner, source=slotted[name])
                outputs = self.plan(planner, **slotted, **options)
                if not outputs:
                    raise ShaderError(f"{self.name}: plan must return the views of its results")
                return planner.finish((outputs,) if isinstance(outputs, View) else tuple(outputs))
            except LimitError as error:
                # A view that spreads an axis which cannot be cut over too much memory is gathered first.
                culprit = names.get(error.slot) if isinstance(error, LayoutError) else None
                if culprit is None or culprit in relaid:
                    raise LimitError(f"{self.name}: {error}") from None
                relaid.append(culprit)
            except (ArgumentError, ArgumentTypeError) as error:
                raise type(error)(f"{self.name}: {error}") from None
            except TypeError:
                try:
                    inspect.signature(self.plan).bind(planner, **views, **options)
                except TypeError as error:
                    hint = "; a tensor cannot be None" if str(error).startswith("missing") else ""
                    raise ArgumentTypeError(f"{self.name}: {error}{hint}") from None
                raise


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
