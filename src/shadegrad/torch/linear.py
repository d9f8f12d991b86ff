"""A linear layer whose frozen, usually quantised, weight stays on our device."""

from typing import Any

import torch
from torch import Tensor

from shadegrad.core.dtypes import FLOATS
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops.matmul import linear, out_prod
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor as DeviceTensor
from shadegrad.torch import frozen, rules
from shadegrad.torch.transfer import from_torch, send, to_torch


class Linear(torch.nn.Module):
    """`x @ weight.mT + bias` for a shadegrad tensor `weight [out_features, in_features]`.

    The weight is not a parameter: optimisers and `.to()` leave it alone. `state_dict` has its bytes, under a
    key that names its type. The bias is a parameter, frozen unless it is given as a trainable one.
    """

    bias: Tensor | None

    def __init__(self, weight: DeviceTensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, DeviceTensor) or not (weight.dtype.quantized or weight.dtype in FLOATS):
            came = weight.dtype if isinstance(weight, DeviceTensor) else type(weight).__name__
            raise ArgumentTypeError(
                f"Linear: weight is {came}; give a float or quantised shadegrad tensor, or use from_linear"
            )
        self._frozen = frozen.Frozen(weight, "Linear")
        self.out_features, self.in_features = weight.shape
        rules.check("Linear", bias=bias)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ArgumentError(f"Linear: bias has shape {tuple(bias.shape)}; it must be {weight.shape[:1]}")
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, dtype: str, device: Device | str | None = None) -> "Linear":
        """A frozen copy of `layer`, with its weight in a type such as "q4_0", "q8_0" or "f16"."""
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentTypeError(f"from_linear: layer is {type(layer).__name__}; give a torch.nn.Linear")
        bias = None if layer.bias is None else layer.bias.detach().clone()
        return cls(from_torch(layer.weight, dtype, device), bias).train(layer.training)

    @property
    def weight(self) -> DeviceTensor:
        return self._frozen.weight.detach()

    def forward(self, x: Tensor) -> Tensor:
        rules.check("Linear", x=x, bias=self.bias)
        kind = x.device.type
        if kind != "meta" and x.is_floating_point() and torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        y: Tensor = torch.ops.shadegrad.linear(x, self._frozen.handle, self.out_features, self.bias)[0]
        return y

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype={self.weight.dtype}, device={self.weight.device.spec}"
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # The size alone would not tell the type: rows of q4_0 and q4_k are equally long.
        destination[f"{prefix}weight_{self.weight.dtype}"] = torch.from_numpy(self._frozen.stored())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        dtype, rest = self.weight.dtype, dict(state_dict)
        key, shape = f"{prefix}weight_{dtype}", (self.out_features, dtype.nbytes(self.in_features))
        stored = rest.pop(key, None)
        if stored is None:
            missing_keys.append(key)
        elif not isinstance(stored, Tensor) or stored.dtype != torch.uint8 or stored.shape != shape:
            error_msgs.append(f"{key} must be a uint8 tensor of shape {shape}")
        else:
            blocks = stored.contiguous().numpy(force=True)
            self._frozen = frozen.restore(blocks, dtype, self.in_features, self.weight.device)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


@rules.declare(
    "linear(Tensor x, Tensor handle, SymInt outputs, Tensor? bias=None) -> (Tensor, Tensor)",
    lambda x, handle, outputs, *_: (x.new_empty((*x.shape[:-1], outputs)), rules.blank_stamp()),
)
def _forward(x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weight = frozen.find(handle, "Linear")
    y = linear(weight=weight, **send(weight.device, x=x, bias=bias))
    return to_torch(y, x.device), frozen.stamp(weight)


@rules.declare(
    "linear_backward(Tensor grad, Tensor handle, SymInt inputs, Tensor stamp) -> Tensor",
    lambda grad, handle, inputs, stamp: grad.new_empty((grad.shape[0], inputs)),
)
def _backward(grad: Tensor, handle: Tensor, inputs: int, stamp: Tensor) -> Tensor:
    weight = frozen.find(handle, "Linear", stamp)
    with rules.precision_of(stamp):
        return to_torch(out_prod(weight, send(weight.device, grad=grad)["grad"].mT), grad.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, handle, _, bias = inputs
    ctx.shape = x.shape if x.requires_grad else None
    ctx.save_for_backward(handle, output[1], bias if bias is not None and bias.requires_grad else None)


def _gradient(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    handle, stamp, bias = ctx.saved_tensors
    rows = grad[None].flatten(0, -2)
    dx = None if ctx.shape is None else _backward(rows, handle, ctx.shape[-1], stamp).view(ctx.shape)
    return dx, None, None, None if bias is None else rows.sum(0, dtype=torch.float32).to(bias)


_forward.register_autograd(_gradient, setup_context=_save)
