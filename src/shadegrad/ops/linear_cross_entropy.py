"""The output head and its loss in one, a few rows of logits at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

from shadegrad.core.cases import Case, Draw, Input, uniform
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.core.planner import SCHEDULES, Planner
from shadegrad.core.view import View
from shadegrad.ops import cross_entropy as plain
from shadegrad.ops.linear_cross_entropy_cases import capped_logits, draw_head_case, head_case, head_gradients
from shadegrad.ops.linear_cross_entropy_chunks import ChunkedHead
from shadegrad.ops.select import where
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_KEPT_BYTES = {"f32": 96 << 20, "f16": 32 << 20, "bf16": 32 << 20}
"""By the type of x, the largest f32 gradient that the forward pass keeps, within 128 MiB of extra memory."""
_FLOAT_INPUTS = ("x", "weight", "low_x", "low_weight")
_EARLY = ("x", "low_x", "low_weight")
"""The inputs whose gradients the forward pass can give."""


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    low_rank: tuple[Any, Any] | None = None,
    softcap: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight), target)` without the logits in memory. Ignored rows cost nothing.

    `low_rank` is (low_x [..., rank], low_weight [classes, rank]), and adds `linear(low_x, low_weight)` to the
    logits, as an adapter of the head does. With `softcap`, a logit z becomes softcap * tanh(z / softcap).
    """
    if low_rank is not None and not (isinstance(low_rank, tuple | list) and len(low_rank) == 2):
        raise ArgumentTypeError("linear_cross_entropy: low_rank must be a pair, (low_x, low_weight)")
    low_x, low_weight = low_rank or (None, None)
    loss: Tensor = FORWARD.run(
        {"x": x, "weight": weight, "target": target, "low_x": low_x, "low_weight": low_weight},
        softcap=softcap,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss


class LinearCrossEntropy(Op):
    name = "linear_cross_entropy"
    schedules = (*SCHEDULES, "matrix")
    saves = {name: (f"d_{name}", *_FLOAT_INPUTS, "target") for name in _FLOAT_INPUTS}

    def plan(
        self,
        planner: Planner,
        x: View,
        weight: View,
        target: View,
        low_x: View | None = None,
        low_weight: View | None = None,
        with_gradient: bool | tuple[str, ...] = False,
        **options: Any,
    ) -> list[View]:
        """`with_gradient` adds gradients for an upstream gradient of 1, from the same logits.

        They are those of x and of the low-rank pair, or of the ones that it names.
        """
        wanted = _EARLY if with_gradient is True else with_gradient or ()
        head = ChunkedHead(planner, x, weight, target, low_x, low_weight, **options)
        return list(head.plan(("loss", *wanted)).values())

    def reference(
        self,
        x: Array,
        weight: Array,
        target: Array,
        low_x: Array | None = None,
        low_weight: Array | None = None,
        softcap: float | None = None,
        with_gradient: bool = False,
        **options: Any,
    ) -> list[Array]:
        loss = plain.CROSS_ENTROPY.reference(
            capped_logits(x, weight, low_x, low_weight, softcap)[0], target, **options
        )
        if not with_gradient:
            return [loss]
        d_x, _, *d_low_rank = head_gradients(1.0, x, weight, target, low_x, low_weight, softcap, **options)
        return [loss, d_x, *d_low_rank]

    def forward(
        self, wanted: frozenset[str], inputs: Mapping[str, Any], **options: Any
    ) -> tuple[Any, Mapping[str, Tensor]]:
        x = inputs["x"]
        # A matrix's gradient is a sum over the rows, which cannot get a factor each afterwards.
        possible = ("x", "low_x") if options.get("reduction") == "none" else _EARLY
        early = tuple(name for name in possible if name in wanted)
        if len(early) < len(wanted) or ("x" in wanted and 4 * x.size > _KEPT_BYTES[x.dtype]):
            return self.run(inputs, **options), {}
        loss, *gradients = self.run(inputs, **options | {"with_gradient": early})
        return loss, {f"d_{name}": each for name, each in zip(early, gradients, strict=True)}

    def gradient(
        self, grad: Tensor, wanted: frozenset[str], target: Tensor, **given: Any
    ) -> dict[str, Tensor]:
        if f"d_{min(wanted)}" in given:
            if given.get("reduction") == "none":
                if target.dtype == I32:
                    # An ignored row's factor may be infinite.
                    grad = where(target != given.get("ignore_index", -100), grad, 0.0)
                grad = grad[..., None]
            return {name: given[f"d_{name}"] * grad for name in sorted(wanted)}
        given.pop("with_gradient", None)
        inputs = {name: given.pop(name) for name in _FLOAT_INPUTS if name in given}
        found = BACKWARD.run(
            {"grad": grad, "target": target, **inputs}, wanted=tuple(sorted(wanted)), **given
        )
        return dict(zip(inputs, found, strict=True))

    def cases(self) -> Iterator[Case]:
        yield head_case((2, 50), Input((300, 64), "q4_0"), with_gradient=True)
        yield head_case((70,), Input((300, 64), "q4_0"), softcap=3.0, label_smoothing=0.1, reduction="none")
        yield head_case((8,), Input((300, 64), "q4_0"), ignored=1, with_gradient=True)
        yield head_case((2, 50), Input((300, 64), "q4_0"), rank=4, with_gradient=True)

    def grad_cases(self) -> Iterator[Case]:
        yield head_case((6,), Input((12, 8)), rank=4, softcap=1.5, reduction="none")
        yield head_case(
            (6,), Input((12, 8)), target=Input((6, 12), fill=uniform(0, 0.2)), label_smoothing=0.1
        )

    def perf_cases(self) -> Iterator[Case]:
        for ignored in (0, 0.75):
            yield head_case((256,), Input((32000, 256), "q8_0"), ignored, with_gradient=True)
        yield head_case((256,), Input((32000, 256), "q8_0"), 0, rank=16, with_gradient=True)

    def draw(self, draw: Draw) -> Case:
        case = draw_head_case(draw)
        return Case(**case.inputs, **case.options, with_gradient=draw.flag("with_gradient"))


class LinearCrossEntropyBackward(Op):
    """The gradients of x, of a float head and of a low-rank pair, from logits that are computed again."""

    name = "linear_cross_entropy_backward"
    backward_of = ("linear_cross_entropy",)
    schedules = (*SCHEDULES, "matrix")
    numbers = ("grad",)

    def plan(
        self,
        planner: Planner,
        grad: Any,
        x: View,
        weight: View,
        target: View,
        low_x: View | None = None,
        low_weight: View | None = None,
        wanted: tuple[str, ...] = _FLOAT_INPUTS,
        **options: Any,
    ) -> tuple[View | None, ...]:
        head = ChunkedHead(planner, x, weight, target, low_x, low_weight, **options)
        return tuple(map(head.plan(wanted, grad, x.dtype).get, head.inputs))

    def reference(self, grad: Any, x: Array, weight: Array, target: Array, **rest: Any) -> list[Array]:
        return head_gradients(grad, x, weight, target, **rest)

    def cases(self) -> Iterator[Case]:
        yield head_case((70,), Input((12, 8)), rank=4, grad=Input((70,)), softcap=1.5, reduction="none")

    def draw(self, draw: Draw) -> Case:
        case = draw_head_case(draw)
        rows = case.inputs["x"].shape[:-1] if case.options["reduction"] == "none" else ()
        return Case(
            grad=draw.tensor("grad", rows) if draw.flag("grad") else 1.5, **case.inputs, **case.options
        )


FORWARD = register(LinearCrossEntropy())
BACKWARD = register(LinearCrossEntropyBackward())
