"""The part of an op that makes plans. It knows views, but no tensor and no device."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError, LimitError, ShaderError
from shadegrad.core.planner import OpPlan, Planner, Target
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import View
from shadegrad.runtime.execution.slots import PlannedCall
from shadegrad.runtime.registry import BUILT_IN


class Plannable:
    name: str
    numbers: tuple[str, ...] = ()
    """Inputs that may be plain numbers, which then reach `plan` as such."""
    plan: Callable[..., Any]
    """`plan(planner, **arguments)` checks the arguments, adds kernels and returns the results' views."""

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
                    kind = LimitError if isinstance(error, LayoutError) else type(error)
                    raise kind(f"{self.name}: {error}") from None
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


class PlannedOp(PlannedCall):
    """A plan with the arguments that it was made for, which is all that a call has besides its storages."""

    def __init__(
        self, op: Plannable, target: Target, views: Mapping[str, View], options: Mapping[str, Any]
    ) -> None:
        super().__init__(op.make_plan(target, views, options), len(views), op.name)
        self.op, self.target, self.views, self.options = op, target, views, options
        self.fingerprint = hash(
            repr((op, target.precision, target.schedule, target.training, views, options))
        )
        """It hashes text, since Python gives -1 and -2 one hash."""
