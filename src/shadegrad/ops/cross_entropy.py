"""Cross-entropy over the last axis, against class indices or dense weights, and its backward."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Fill, Input, normal, uniform
from shadegrad.core.dtypes import FLOATS, I32, Array
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import Shape, View
from shadegrad.ops import checks
from shadegrad.ops.loss import REDUCTIONS, Loss
from shadegrad.ops.scores import normalise
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The f32 loss of logits [..., classes] against class indices [...] or weights [..., classes].

    It is PyTorch's, except that it is 0 when every target is ignored. `reduction` is "mean", "sum" or "none".
    """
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


def _describe(planner: Planner, logits: View, target: View, options: dict[str, Any]) -> tuple[Loss, View]:
    """The loss, and the target as its kernel takes it."""
    checks.typed("logits", logits)
    checks.with_axes("logits", logits, 1, "[..., classes]")
    loss = Loss(planner, "cross_entropy", logits.shape, target, **options)
    return loss, target.insert(-1) if loss.indexed else target


def _weights(logits: Array, target: Array, reduction: str, ignore_index: int, smoothing: float) -> Array:
    """The weight of each log-probability in the loss."""
    classes = logits.shape[-1]
    indexed = target.dtype.kind == "i"
    counted = target != ignore_index if indexed else np.ones(logits.shape[:-1], bool)
    labels = target[..., None] == np.arange(classes) if indexed else target
    weights: Array = (labels * (1 - smoothing) + smoothing / max(1, classes)) * np.asarray(counted)[..., None]
    return weights / max(1, counted.sum()) if reduction == "mean" else weights


def class_indices(classes: int, ignored: float) -> Fill:
    return lambda rng, shape: np.where(rng.random(shape) < ignored, -100, rng.integers(0, classes, shape))


class _Pass(Op):
    schedules = SCHEDULES

    def _case(self, logits: Input, target: Input | None = None, **options: Any) -> Case:
        target = target or Input(logits.shape[:-1], "i32", class_indices(logits.shape[-1], 0.2))
        return Case(logits=logits, target=target, **options)

    def _dense(self, shape: Shape) -> Input:
        return Input(shape, fill=uniform(0, 2 / shape[-1]))

    def cases(self) -> Iterator[Case]:
        logits = Input((3, 11, 100), fill=normal(3))
        for reduction in REDUCTIONS:
            yield self._case(logits, reduction=reduction)
            yield self._case(logits, self._dense(logits.shape), reduction=reduction, label_smoothing=0.1)
        yield self._case(logits, Input((3, 11), "i32", class_indices(100, 1), note="ignored"))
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
                "target", shape[:-1], [I32], class_indices(shape[-1], draw.choice("ignored", (0, 0.3, 1)))
            )
        return self._case(
            draw.tensor("logits", shape, FLOATS, normal(3)),
            target,
            reduction=draw.choice("reduction", REDUCTIONS),
            label_smoothing=draw.choice("label_smoothing", (0.0, 0.1)),
        )


class CrossEntropy(_Pass):
    name = "cross_entropy"
    aliases = ("CROSS_ENTROPY_LOSS",)
    saves = {"logits": ("logits", "target")}

    def plan(self, planner: Planner, logits: View, target: View, **options: Any) -> View:
        loss, target = _describe(planner, logits, target, options)
        losses = planner.new(logits.shape[:-1])
        loss.kernel(logits, target, losses.insert(-1)).add_to(planner)
        return loss.reduce(losses)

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


class CrossEntropyBackward(_Pass):
    name = "cross_entropy_backward"
    backward_of = ("cross_entropy",)
    aliases = ("CROSS_ENTROPY_LOSS_BACK",)
    numbers = ("grad",)

    def plan(self, planner: Planner, grad: Any, logits: View, target: View, **options: Any) -> View:
        loss, target = _describe(planner, logits, target, options)
        kernel = loss.kernel(logits, target, upstream=loss.upstream(grad))
        d_logits = planner.new(logits.shape, logits.dtype)
        replace(kernel, outputs={"d_logits": d_logits}).add_to(planner)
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
