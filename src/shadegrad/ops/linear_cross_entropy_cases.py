"""The float64 references and the cases that the fused loss and its gradient share."""

from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, normal, uniform
from shadegrad.core.dtypes import FLOATS, I32, WEIGHTS, Array
from shadegrad.ops import cross_entropy as plain
from shadegrad.ops.loss import REDUCTIONS


def capped_logits(
    x: Array, weight: Array, low_x: Array | None, low_weight: Array | None, softcap: float | None
) -> tuple[Array, Any]:
    """The logits, and the slope of their cap."""
    z = x @ weight.T
    if low_x is not None and low_weight is not None:
        z = z + low_x @ low_weight.T
    return (softcap * np.tanh(z / softcap), np.cosh(z / softcap) ** -2.0) if softcap else (z, 1.0)


def head_gradients(
    grad: Any,
    x: Array,
    weight: Array,
    target: Array,
    low_x: Array | None = None,
    low_weight: Array | None = None,
    softcap: float | None = None,
    **options: Any,
) -> list[Array]:
    """Of the float inputs that are given, in their order."""
    logits, slope = capped_logits(x, weight, low_x, low_weight, softcap)
    d_logits = plain.BACKWARD.reference(grad, logits, target, **options) * slope
    axes, gradients = list(range(x.ndim - 1)), []
    for rows, matrix in ((x, weight), (low_x, low_weight)):
        if rows is not None:
            gradients += [d_logits @ matrix, np.tensordot(d_logits, rows, (axes, axes))]
    return gradients


def head_case(
    rows: tuple[int, ...], weight: Input, ignored: float = 0.4, rank: int = 0, **options: Any
) -> Case:
    classes, width = weight.shape
    target = options.pop("target", Input(rows, "i32", plain.class_indices(classes, ignored)))
    if rank:
        options |= {"low_x": Input((*rows, rank), fill=normal(0.3)), "low_weight": Input((classes, rank))}
    return Case(x=Input((*rows, width), fill=normal(0.3)), weight=weight, target=target, **options)


def draw_head_case(draw: Draw) -> Case:
    rows = (*draw.batch()[:1], draw.length("rows", 80, huge=1 << 10))
    classes, width = (
        draw.length("classes", 300, huge=1 << 17, least=1),
        draw.length("width", 70, huge=1 << 11),
    )
    if draw.flag("dense"):
        target = draw.tensor("target", (*rows, classes), FLOATS, uniform(0, 2 / classes))
    else:
        target = draw.tensor(
            "target", rows, [I32], plain.class_indices(classes, draw.choice("ignored", (0, 0.6, 1)))
        )
    low_rank: dict[str, Any] = {}
    if draw.flag("low_rank"):
        rank = draw.length("rank", 40, huge=1 << 10)
        low_rank["low_x"] = draw.tensor("low_x", (*rows, rank), FLOATS, normal(0.3))
        low_rank["low_weight"] = draw.tensor("low_weight", (classes, rank), FLOATS)
    return Case(
        x=draw.tensor("x", (*rows, width), FLOATS, normal(0.3)),
        weight=draw.tensor("weight", (classes, width), WEIGHTS),
        target=target,
        softcap=draw.choice("softcap", (None, 3.0)),
        reduction=draw.choice("reduction", REDUCTIONS),
        label_smoothing=draw.choice("label_smoothing", (0.0, 0.1)),
        **low_rank,
    )
