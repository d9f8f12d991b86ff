"""Cross-entropy over the last axis, against class indices or dense weights, and its backward."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shadegrad.core.cases import Array, Case, Draw, Fill, Input, normal, uniform
from shadegrad.core.dtypes import FLOATS, I32
from shadegrad.core.errors import LimitError
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.copy import reshaped
from shadegrad.ops.frames.rows import Rows, total
from shadegrad.ops.scores import normalise
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The f32 loss, as PyTorch defines it, except that it is 0 when every target is ignored."""
    loss: Tensor = CROSS_ENTROPY.run(
        {"logits": logits, "target": target},
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss


def cross_entropy_backward(
    grad: Any,
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The gradient of the logits. `grad` is a number, or a tensor that broadcasts to the loss."""
    d_logits: Tensor = BACKWARD.run(
        {"grad": grad, "logits": logits, "target": target},
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return d_logits


def _rows(
    planner: Planner, logits: View, target: View, reduction: str, ignore_index: int, smoothing: float
) -> Rows:
    """Checks the arguments, and declares what the forward and backward kernels have in common."""
    checks.typed("logits", logits)
    checks.typed("target", target, (I32, *FLOATS))
    checks.with_axes("logits", logits, 1, "[..., classes]")
    checks.one_of("reduction", reduction, REDUCTIONS)
    smoothing = checks.number("label_smoothing", smoothing, 0, 1)
    classes, indexed = logits.shape[-1], target.dtype == I32
    if indexed:
        checks.shaped(
            "target", target, logits.shape[:-1], "a class index per row; dense weights must be floats"
        )
    else:
        checks.shaped("target", target, logits.shape, "a weight per logit; class indices must be integers")
    if classes > checks.I32_MAX:
        raise LimitError(f"has {classes} classes; 32-bit indices end at {checks.I32_MAX}")
    ignore_index = checks.whole("ignore_index", ignore_index)
    allowed = f"from 0 to {classes - 1}, or {ignore_index} to be ignored"
    return Rows(
        "cross_entropy.wgsl.j2",
        logits.shape,
        {"logits": logits} | ({} if indexed else {"labels": target}),
        row_inputs={"targets": target.insert(-1)} if indexed else {},
        alarm=planner.alarm(f"cross_entropy: target holds {{}}; it must be {allowed}") if indexed else None,
        constants={"indexed": indexed, "backward": False},
        params={
            "confidence": 1.0 - smoothing,
            "spread": smoothing / max(1, classes),
            "ignore_index": ignore_index,
            "classes": classes,
        },
        needs_column=indexed,
        flops=6,
    )


def _weights(logits: Array, target: Array, reduction: str, ignore_index: int, smoothing: float) -> Array:
    """The weight of each log-probability in the loss."""
    classes = logits.shape[-1]
    indexed = target.dtype.kind == "i"
    counted = target != ignore_index if indexed else np.ones(logits.shape[:-1], bool)
    labels = target[..., None] == np.arange(classes) if indexed else target
    weights: Array = (labels * (1 - smoothing) + smoothing / max(1, classes)) * np.asarray(counted)[..., None]
    return weights / max(1, counted.sum()) if reduction == "mean" else weights


def _targets(classes: int, ignored: float) -> Fill:
    return lambda rng, shape: np.where(rng.random(shape) < ignored, -100, rng.integers(0, classes, shape))


class _Loss(Op):
    schedules = SCHEDULES

    def _case(self, logits: Input, target: Input | None = None, **options: Any) -> Case:
        target = target or Input(logits.shape[:-1], "i32", _targets(logits.shape[-1], 0.2))
        return Case(logits=logits, target=target, **options)

    def _dense(self, shape: Shape) -> Input:
        return Input(shape, fill=uniform(0, 2 / shape[-1]))

    def cases(self) -> Iterator[Case]:
        logits = Input((3, 11, 100), fill=normal(3))
        for reduction in REDUCTIONS:
            yield self._case(logits, reduction=reduction)
            yield self._case(logits, self._dense(logits.shape), reduction=reduction, label_smoothing=0.1)
        yield self._case(logits, Input((3, 11), "i32", _targets(100, 1), note="ignored"))
        yield self._case(Input((300, 4), fill=normal(3, 1e4), note="large"), label_smoothing=0.2)
        confident = Input(
            (8, 32000),
            fill=lambda rng, shape: rng.normal(size=shape) + 24 * np.eye(8, 32000),
            note="confident",
        )
        yield self._case(confident, Input((8,), "i32", lambda rng, shape: np.arange(8)))
        yield self._case(Input((5, 262144), fill=normal(3)), label_smoothing=0.1)
        yield self._case(Input((9, 1001), "f16", normal(3), "offset"), reduction="sum")

    def perf_cases(self) -> Iterator[Case]:
        yield self._case(Input((256, 32000)), self._dense((256, 32000)))
        yield self._case(Input((256, 32000)))
        yield self._case(Input((16, 262144), "f16"))

    def draw(self, draw: Draw) -> Case:
        if draw.flag("long"):
            shape: Shape = (
                draw.length("rows", 3, huge=1 << 16),
                draw.length("classes", 40000, huge=1 << 20, least=1),
            )
        else:
            shape = (
                *draw.batch(),
                draw.length("rows", 70, huge=1 << 20),
                draw.length("classes", 300, least=1),
            )
        if draw.flag("dense"):
            target = draw.tensor("target", shape, FLOATS, uniform(0, 2 / shape[-1]))
        else:
            target = draw.tensor(
                "target", shape[:-1], [I32], _targets(shape[-1], draw.choice("ignored", (0, 0.3, 1)))
            )
        return self._case(
            draw.tensor("logits", shape, FLOATS, normal(3)),
            target,
            reduction=draw.choice("reduction", REDUCTIONS),
            label_smoothing=draw.choice("label_smoothing", (0.0, 0.1)),
        )


class CrossEntropy(_Loss):
    name = "cross_entropy"
    aliases = ("CROSS_ENTROPY_LOSS",)
    saves = {"logits": ("logits", "target")}

    def plan(
        self,
        planner: Planner,
        logits: View,
        target: View,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> View:
        rows = _rows(planner, logits, target, reduction, ignore_index, label_smoothing)
        losses = planner.new(logits.shape[:-1])
        replace(rows, row_outputs={"losses": losses.insert(-1)}).add_to(planner)
        if reduction == "none":
            return losses
        loss, count, mean = planner.new(()), losses.size, reduction == "mean"
        targets = reshaped(planner, target, (count,)) if mean and target.dtype == I32 else None
        factor = 1 / max(1, count) if mean else 1.0
        total(
            planner,
            loss,
            reshaped(planner, losses, (count,)),
            targets,
            ignore_index=int(ignore_index),
            factor=factor,
        )
        return loss

    def reference(
        self,
        logits: Array,
        target: Array,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Array:
        weights = _weights(logits, target, reduction, ignore_index, label_smoothing)
        losses = (weights * np.where(weights == 0, 0, normalise(logits)[2] - logits)).sum(-1)
        return np.asarray(losses if reduction == "none" else losses.sum())

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], logits: Tensor, target: Tensor, **options: Any
    ) -> dict[str, Tensor]:
        return {"logits": cross_entropy_backward(grad, logits, target, **options)}

    def grad_cases(self) -> Iterator[Case]:
        for reduction in REDUCTIONS:
            yield self._case(Input((7, 12)), reduction=reduction, label_smoothing=0.1)
            yield self._case(Input((7, 12)), self._dense((7, 12)), reduction=reduction)


class CrossEntropyBackward(_Loss):
    name = "cross_entropy_backward"
    backward_of = "cross_entropy"
    aliases = ("CROSS_ENTROPY_LOSS_BACK",)
    numbers = ("grad",)

    def plan(
        self,
        planner: Planner,
        grad: Any,
        logits: View,
        target: View,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> View:
        rows = _rows(planner, logits, target, reduction, ignore_index, label_smoothing)
        row_inputs, count = dict(rows.row_inputs), math.prod(logits.shape[:-1])
        factor = 1.0 if isinstance(grad, View) else checks.number("grad", grad)
        if isinstance(grad, View):
            checks.typed("grad", grad)
            # ggml's losses have shape [1].
            upstream = grad.restride((), ()) if grad.size == 1 else grad
            checks.broadcasts("grad", upstream, logits.shape[:-1] if reduction == "none" else (), "the loss")
            row_inputs["upstream"] = upstream.insert(-1)
        if reduction == "mean" and target.dtype == I32:
            row_inputs["counted"] = counted = planner.new(())
            total(
                planner, counted, targets=reshaped(planner, target, (count,)), ignore_index=int(ignore_index)
            )
        elif reduction == "mean":
            factor /= max(1, count)
        d_logits = planner.new(logits.shape, logits.dtype)
        replace(
            rows,
            outputs={"d_logits": d_logits},
            row_inputs=row_inputs,
            constants={**rows.constants, "backward": True},
            params={**rows.params, "grad": factor},
        ).add_to(planner)
        return d_logits

    def reference(
        self,
        grad: Any,
        logits: Array,
        target: Array,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Array:
        weights = _weights(logits, target, reduction, ignore_index, label_smoothing)
        slopes = normalise(logits)[0] * weights.sum(-1, keepdims=True) - weights
        return np.asarray(slopes * np.asarray(grad)[..., None])

    def _case(self, logits: Input, target: Input | None = None, **options: Any) -> Case:
        forward = super()._case(logits, target, **options)
        per_row = Input(logits.shape[:-1], layout=logits.layout)
        grad = {"none": per_row, "sum": Input((), fill=uniform(1, 2)), "mean": 1.5}[
            options.get("reduction", "mean")
        ]
        return Case(grad=grad, **forward.inputs, **forward.options)


CROSS_ENTROPY = register(CrossEntropy())
BACKWARD = register(CrossEntropyBackward())
