"""What the plain and the fused cross-entropy share: their options, kernels and reductions."""

import math
from typing import Any, NamedTuple

from shadegrad.core.dtypes import FLOATS, I32
from shadegrad.core.errors import LimitError
from shadegrad.core.planner import Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.frames.rows import Rows
from shadegrad.ops.frames.sums import add_row_sums

REDUCTIONS = ("mean", "sum", "none")


class Upstream(NamedTuple):
    """What each row's gradient is multiplied by."""

    factor: float
    per_row: View | None
    """It broadcasts to the rows, with a last axis of length 1."""
    counted: View | None
    """The number of rows to divide by."""


class Loss:
    """Checks a loss's options against logits of some shape, and declares its kernels."""

    def __init__(
        self,
        planner: Planner,
        op: str,
        shape: Shape,
        target: View,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        checks.typed("target", target, (I32, *FLOATS))
        self.planner, self.shape, self.target, self.indexed = planner, shape, target, target.dtype == I32
        self.reduction = checks.one_of("reduction", reduction, REDUCTIONS)
        self.smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)
        if self.indexed:
            checks.shaped("target", target, shape[:-1], "a class index per row; dense weights must be floats")
        else:
            checks.shaped("target", target, shape, "a weight per logit; class indices must be integers")
        if shape[-1] > checks.I32_MAX:
            raise LimitError(f"has {shape[-1]} classes; 32-bit indices end at {checks.I32_MAX}")
        self.ignore_index, self.count = checks.whole("ignore_index", ignore_index), math.prod(shape[:-1])
        allowed = f"from 0 to {shape[-1] - 1}, or {ignore_index} to be ignored"
        self.error_flag = (
            planner.error_flag(f"{op}: target holds {{}}; it must be {allowed}") if self.indexed else None
        )

    def kernel(
        self,
        logits: View,
        target: View,
        losses: View | None = None,
        upstream: Upstream | None = None,
        softcap: float = 0.0,
    ) -> Rows:
        """For some or all of the rows. Class indices and `losses` have a last axis of length 1.

        With `upstream`, the caller adds where the gradient goes.
        """
        factor, per_row, counted = upstream or (0.0, None, None)
        row_inputs = {"targets": target if self.indexed else None, "upstream": per_row, "counted": counted}
        return Rows(
            "cross_entropy.wgsl.j2",
            logits.shape,
            {"logits": logits} | ({} if self.indexed else {"labels": target}),
            row_inputs={name: view for name, view in row_inputs.items() if view},
            row_outputs={"losses": losses} if losses else {},
            error_flag=self.error_flag,
            constants={"indexed": self.indexed, "forward": bool(losses), "capped": bool(softcap)},
            params={
                "confidence": 1.0 - self.smoothing,
                "spread": self.smoothing / max(1, self.shape[-1]),
                "ignore_index": self.ignore_index,
                "classes": self.shape[-1],
                "grad": factor,
                "softcap": softcap,
            },
            needs_column=self.indexed,
            flops=6,
        )

    def reduce(self, losses: View) -> View:
        if self.reduction == "none":
            return losses
        loss, mean = self.planner.new(()), self.reduction == "mean"
        if mean and self.indexed:
            self._add_count(loss, losses)
        else:
            add_row_sums(self.planner, self._flat(losses), loss, float(max(1, self.count) if mean else 1))
        return loss

    def upstream(self, grad: Any) -> Upstream:
        per_row = counted = None
        factor = 1.0 if isinstance(grad, View) else checks.number("grad", grad)
        if isinstance(grad, View):
            checks.typed("grad", grad)
            # ggml's losses have shape [1].
            grad = grad.restride((), ()) if grad.size == 1 else grad
            checks.broadcasts("grad", grad, self.shape[:-1] if self.reduction == "none" else (), "the loss")
            per_row = grad.insert(-1)
        if self.reduction == "mean" and self.indexed:
            counted = self.planner.new(())
            self._add_count(counted)
        elif self.reduction == "mean":
            factor /= max(1, self.count)
        return Upstream(factor, per_row, counted)

    def _add_count(self, result: View, losses: View | None = None) -> None:
        """The number of targets that are not ignored or, with `losses`, their sum over that number."""
        inputs = {"losses": self._flat(losses)} if losses else {}
        Rows(
            "count_targets.wgsl.j2",
            (self.count,),
            inputs | {"targets": self._flat(self.target)},
            row_outputs={"result": result.insert(-1)},
            params={"ignore_index": self.ignore_index},
        ).add_to(self.planner)

    def _flat(self, view: View) -> View:
        return reshaped(self.planner, view, (self.count,))
