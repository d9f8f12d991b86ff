"""Cross-entropy, alone and fused with the output head, as PyTorch ops."""

from typing import Any

import torch
from torch import Tensor

from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops.cross_entropy import cross_entropy as device_cross_entropy
from shadegrad.ops.cross_entropy import cross_entropy_backward
from shadegrad.ops.linear_cross_entropy import FORWARD as FUSED
from shadegrad.runtime.tensor import Tensor as DeviceTensor
from shadegrad.torch import frozen, rules
from shadegrad.torch.linear import Linear
from shadegrad.torch.transfer import fetch_gradient, send, to_torch

_OPTIONS = 'str reduction="mean", int ignore_index=-100, float label_smoothing=0.0'
_FUSED = "linear_cross_entropy"


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`shadegrad.cross_entropy`, with the gradient of the logits. Classes lie on the last axis."""
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    rules.check("cross_entropy", logits=logits, target=target, **options)
    loss: Tensor = torch.ops.shadegrad.cross_entropy(logits, target, **options)
    return loss


def _loss_shape(rows: Tensor, *_: Any, reduction: str = "mean", **__: Any) -> Tensor:
    return rows.new_empty(rows.shape[:-1] if reduction == "none" else (), dtype=torch.float32)


@rules.declare(f"cross_entropy(Tensor logits, Tensor target, *, {_OPTIONS}) -> Tensor", _loss_shape)
def _plain(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return to_torch(device_cross_entropy(**send(logits=logits, target=target), **options), logits.device)


@rules.declare(
    f"cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, *, {_OPTIONS}) -> Tensor",
    lambda grad, logits, target, **_: rules.blank(logits),
)
def _plain_backward(grad: Tensor, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    inputs = send(grad=grad, logits=logits, target=target)
    return fetch_gradient(cross_entropy_backward(**inputs, **options), logits)


def _save_plain(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
    rules.refuse_gradient("cross_entropy", "target", inputs[1])
    rules.save_inputs(ctx, inputs, keyword_only_inputs, output)


_plain.register_autograd(
    lambda ctx, grad: (_plain_backward(grad, *ctx.saved_tensors, **ctx.options), None),
    setup_context=_save_plain,
)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | DeviceTensor | Linear,
    target: Tensor,
    *,
    softcap: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`shadegrad.linear_cross_entropy`. A shadegrad tensor or a `Linear` is a frozen LM head."""
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    rules.check(_FUSED, x=x, target=target, softcap=softcap, **options)
    head = _head(weight)
    # The gradient is computed with the loss and scaled in backward. That needs a scalar loss, because an
    # ignored row's own factor may be infinite.
    early = torch.is_grad_enabled() and x.requires_grad and not head.requires_grad and reduction != "none"
    results = torch.ops.shadegrad.linear_cross_entropy(
        x, head, target, softcap=softcap, with_gradient=early, **options
    )
    loss: Tensor = results[0]
    return loss


def _head(weight: Any) -> Tensor:
    """A float tensor, or the handle of a frozen one."""
    if isinstance(weight, Linear):
        if weight.bias is not None:
            raise ArgumentError(f"{_FUSED}: weight is a Linear with a bias; the fused head has none")
        return weight._frozen.handle
    if isinstance(weight, DeviceTensor):
        return _handle(weight)
    if not isinstance(weight, Tensor) or weight.dtype not in rules.FLOATS:
        came = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise ArgumentTypeError(
            f"{_FUSED}: weight is {came}; give a torch.Tensor of float32, float16 or bfloat16, "
            "a shadegrad tensor or a shadegrad.torch.Linear"
        )
    rules.check(_FUSED, weight=weight)
    return weight


@torch.compiler.disable
def _handle(weight: DeviceTensor) -> Tensor:
    return frozen.Frozen(weight, _FUSED).handle


def _send_with_head(weight: Tensor, stamp: Tensor | None = None, **tensors: Tensor) -> dict[str, Any]:
    if weight.is_floating_point():
        return send(None, weight=weight, **tensors)
    resident = frozen.find(weight, _FUSED, stamp)
    return send(resident.device, **tensors) | {"weight": resident}


def _fused_shapes(x: Tensor, *_: Any, with_gradient: bool = False, **options: Any) -> tuple[Tensor, ...]:
    d_x = x.new_empty(x.shape, dtype=torch.float32) if with_gradient else rules.absent(x)
    return _loss_shape(x, **options), d_x, rules.blank_stamp()


@rules.declare(
    f"{_FUSED}(Tensor x, Tensor weight, Tensor target, *, float? softcap=None, {_OPTIONS}, "
    "bool with_gradient=False) -> (Tensor, Tensor, Tensor)",
    _fused_shapes,
)
def _fused(
    x: Tensor, weight: Tensor, target: Tensor, with_gradient: bool = False, **options: Any
) -> tuple[Tensor, ...]:
    """`with_gradient` makes the second result the gradient of x, from the same logits."""
    inputs = _send_with_head(weight, x=x, target=target)
    results = FUSED.run(inputs, with_gradient=with_gradient, **options)
    loss, d_x = results if with_gradient else (results, None)
    stamp = rules.stamp() if weight.is_floating_point() else frozen.stamp(inputs["weight"])
    return to_torch(loss, x.device), rules.absent(x) if d_x is None else to_torch(d_x, x.device), stamp


def _fused_backward_shapes(
    grad: Tensor, x: Tensor, weight: Tensor, *_: Any, for_x: bool, for_weight: bool, **__: Any
) -> tuple[Tensor, Tensor]:
    return rules.blank(x) if for_x else rules.absent(x), rules.blank(weight) if for_weight else rules.absent(
        x
    )


@rules.declare(
    f"{_FUSED}_backward(Tensor grad, Tensor x, Tensor weight, Tensor target, Tensor stamp, "
    f"*, bool for_x, bool for_weight, float? softcap=None, {_OPTIONS}) -> (Tensor, Tensor)",
    _fused_backward_shapes,
)
def _fused_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    stamp: Tensor,
    for_x: bool,
    for_weight: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    wanted = frozenset(["x"] * for_x + ["weight"] * for_weight)
    inputs = _send_with_head(weight, stamp, grad=grad, x=x, target=target)
    with rules.precision_of(stamp):
        found = FUSED.gradient(wanted=wanted, **inputs, **options)
    like = {"x": x, "weight": weight}
    return tuple(
        fetch_gradient(found[name], of) if name in wanted else rules.absent(x) for name, of in like.items()
    )


def _save_fused(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
    x, weight, target = inputs
    rules.refuse_gradient(_FUSED, "target", target)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.options = dict(keyword_only_inputs, for_x=x.requires_grad, for_weight=weight.requires_grad)
    ctx.has_gradient = ctx.options.pop("with_gradient") and not weight.requires_grad


def _fused_gradient(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, weight, target, d_x, stamp = ctx.saved_tensors
    # Under `create_graph`, the saved gradient would be mistaken for a constant.
    if ctx.has_gradient and not torch.is_grad_enabled():
        return (d_x * grad).to(x.dtype), None, None
    d_x, d_weight = _fused_backward(grad, x, weight, target, stamp, **ctx.options)
    return d_x if ctx.options["for_x"] else None, d_weight if ctx.options["for_weight"] else None, None


_fused.register_autograd(_fused_gradient, setup_context=_save_fused)
