"""Softmax and GEGLU as PyTorch ops."""

from typing import Any

import torch
from torch import Tensor

from shadegrad.ops.geglu import geglu as device_geglu
from shadegrad.ops.geglu import geglu_backward
from shadegrad.ops.softmax import SOFTMAX
from shadegrad.torch import rules
from shadegrad.torch.transfer import fetch_gradient, send, to_torch

_SOFTMAX_OPTIONS = "int axis=-1, float scale=1.0, float alibi_max_bias=0.0"


def softmax(
    x: Tensor,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_max_bias: float = 0.0,
) -> Tensor:
    """`shadegrad.softmax`, with gradients for x, an additive mask and sinks."""
    options = {"axis": axis, "scale": scale, "alibi_max_bias": alibi_max_bias}
    rules.check("softmax", x=x, mask=mask, sinks=sinks, **options)
    y: Tensor = torch.ops.shadegrad.softmax(x, mask, sinks, **options)[0]
    return y


def _softmax_shapes(
    x: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None, axis: int = -1, **_: Any
) -> tuple[Tensor, Tensor]:
    if sinks is None:
        return rules.blank(x), rules.absent(x)
    rows = [1 if at == axis % x.ndim else length for at, length in enumerate(x.shape)]
    return rules.blank(x), x.new_empty(rows, dtype=torch.float32)


@rules.declare(
    f"softmax(Tensor x, Tensor? mask=None, Tensor? sinks=None, *, {_SOFTMAX_OPTIONS}) -> (Tensor, Tensor)",
    _softmax_shapes,
)
def _softmax(
    x: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The second result is the sink's weight in each row."""
    inputs = send(x=x, mask=mask, sinks=sinks)
    y, kept = SOFTMAX.forward(frozenset(inputs), inputs, **options)
    return to_torch(y, x.device), to_torch(kept["sink_weights"], x.device) if kept else rules.absent(x)


def _softmax_backward_shapes(
    grad: Tensor, y: Tensor, sink_weights: Tensor, mask: Tensor | None, sinks: Tensor | None, **_: Any
) -> tuple[Tensor, ...]:
    return tuple(rules.absent(y) if of is None else rules.blank(of) for of in (y, mask, sinks))


@rules.declare(
    "softmax_backward(Tensor grad, Tensor y, Tensor sink_weights, Tensor? mask, Tensor? sinks, "
    f"*, {_SOFTMAX_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _softmax_backward_shapes,
)
def _softmax_backward(
    grad: Tensor, y: Tensor, sink_weights: Tensor, mask: Tensor | None, sinks: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    """`mask` and `sinks` are given only if their gradients are wanted, and are not read."""
    like = {"x": y, "mask": mask, "sinks": sinks}
    inputs = send(grad=grad, result=y, sink_weights=None if sinks is None else sink_weights)
    wanted = frozenset(name for name, of in like.items() if of is not None)
    found = SOFTMAX.gradient(wanted=wanted, **inputs, **options)
    return tuple(
        rules.absent(y) if of is None else fetch_gradient(found[name], of) for name, of in like.items()
    )


def _save_softmax(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any
) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *[x if x is not None and x.requires_grad else None for x in inputs[1:]])
    ctx.options = keyword_only_inputs


def _softmax_gradient(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    y, sink_weights, mask, sinks = ctx.saved_tensors
    dx, d_mask, d_sinks = _softmax_backward(grad, y, sink_weights, mask, sinks, **ctx.options)
    return dx, None if mask is None else d_mask, None if sinks is None else d_sinks


_softmax.register_autograd(_softmax_gradient, setup_context=_save_softmax)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """`shadegrad.geglu`, with both gradients."""
    rules.check("geglu", gate=gate, up=up, approximate=approximate)
    y: Tensor = torch.ops.shadegrad.geglu(gate, up, approximate=approximate)
    return y


@rules.declare(
    'geglu(Tensor gate, Tensor up, *, str approximate="tanh") -> Tensor',
    lambda gate, up, **_: rules.blank(gate),
)
def _geglu(gate: Tensor, up: Tensor, **options: Any) -> Tensor:
    return to_torch(device_geglu(**send(gate=gate, up=up), **options), gate.device)


@rules.declare(
    'geglu_backward(Tensor grad, Tensor gate, Tensor up, *, str approximate="tanh") -> (Tensor, Tensor)',
    lambda grad, gate, up, **_: (rules.blank(gate), rules.blank(up)),
)
def _geglu_backward(grad: Tensor, gate: Tensor, up: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    d_gate, d_up = geglu_backward(**send(grad=grad, gate=gate, up=up), **options)
    return fetch_gradient(d_gate, gate), fetch_gradient(d_up, up)


_geglu.register_autograd(
    lambda ctx, grad: _geglu_backward(grad, *ctx.saved_tensors, **ctx.options),
    setup_context=rules.save_inputs,
)
