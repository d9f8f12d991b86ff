"""Runs the `plan` of an op from outside the package, with the checks that tests do for built-in ones."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from shadegrad.core.errors import ShaderError
from shadegrad.core.planner import OpPlan, Planner, Target
from shadegrad.core.splitting import LayoutError
from shadegrad.core.view import NeedsCopy, View, copies_on_demand
from shadegrad.runtime.plannable import Plannable

_WRONG_CALL = re.compile(r"((View|Planner|Kernel|Tiling|Reduction)\.\w+|read|write|update|scatter)\(\)")
"""How Python starts to complain of the arguments of one of our functions."""


class UserPlan(Plannable):
    """For one call."""

    def __init__(self, name: str, plan: Callable[..., Any]) -> None:
        self.name = name
        self._copied: set[int] = set()
        """The inputs that are copied so that they can be reshaped."""

        @functools.wraps(plan)
        def checked(planner: Planner, /, **arguments: Any) -> Any:
            token = copies_on_demand.set(True)
            try:
                return self._results(plan(planner, **arguments))
            except NeedsCopy as error:
                self._copied.add(error.slot)
                raise LayoutError(str(error), error.slot) from None
            except AttributeError as error:
                if not isinstance(error.obj, View):
                    raise
                raise ShaderError(
                    f"{name}: a View has no {error.name}. In plan a tensor is only a View, with shape, "
                    "dtype, ndim, size, reshape, transpose, permute, insert and index. Kernels see its values"
                ) from error
            except TypeError as error:
                if not _WRONG_CALL.match(str(error)):
                    raise
                raise ShaderError(f"{name}: {error}; the kernel reference has its arguments") from error
            finally:
                copies_on_demand.reset(token)

        self.plan = checked

    def _results(self, results: Any) -> Any:
        each = results if isinstance(results, tuple | list) and not isinstance(results, View) else [results]
        if not (any(view is not None for view in each) and all(isinstance(v, View | None) for v in each)):
            kinds = ", ".join("None" if view is None else type(view).__name__ for view in each)
            raise ShaderError(
                f"{self.name}: plan must return the views of its results, such as that of planner.new, "
                f"but it returned {kinds or '()'}"
            )
        return results

    def make_plan(self, target: Target, views: Mapping[str, View], options: Mapping[str, Any]) -> OpPlan:
        plan = super().make_plan(target, views, options)
        stored: set[int] = set(range(len(views)))
        copies: dict[int, str] = {}
        for stage in plan.stages:
            for binding, view in zip(stage.shader.bindings, stage.views, strict=True):
                if binding.access == "read" and view.size and view.slot not in stored:
                    raise ShaderError(
                        f"{self.name}: {stage.kernel.name} reads {binding.name}, which no earlier kernel "
                        "stores; declare an output with write(...), and add kernels in the order of running"
                    )
                if binding.access != "read" and view.slot in copies:
                    raise ShaderError(
                        f"{self.name}: {copies[view.slot]} is changed in place, but its strides do not allow "
                        "the reshape; name its axes as they are, or pass a contiguous tensor"
                    )
            stored |= stage.written_slots
            if not stage.shader.guarded:
                for source in self._copied & {view.slot for view in stage.views} & set(range(len(views))):
                    copies |= dict.fromkeys(stage.written_slots, list(views)[source])
        for view in filter(None, plan.outputs):
            if view.size and view.slot not in stored:
                raise ShaderError(
                    f"{self.name}: no kernel stores the result {view.dtype}{list(view.shape)}; make it a "
                    "write(...) operand, and pass the Kernel to planner.add"
                )
        return plan
