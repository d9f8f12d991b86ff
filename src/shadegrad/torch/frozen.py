"""Weights that stay on our device, and the handles by which PyTorch's ops name them."""

import secrets
import weakref
from typing import Any

import torch

from shadegrad.core.dtypes import Array, DType
from shadegrad.core.errors import ArgumentError, GradientError
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor, from_bytes
from shadegrad.runtime.tensor_base import value_of, viewed_as
from shadegrad.torch import rules
from shadegrad.torch.transfer import bridge_device

_weights: dict[int, Tensor] = {}


class Frozen:
    """A weight, and a handle for it: an int64 scalar that keeps it alive, in a graph too."""

    def __init__(self, weight: Tensor, op: str) -> None:
        if weight.requires_grad:
            raise GradientError(
                f"{op}: weight requires a gradient, but on our device it is frozen to PyTorch; detach it"
            )
        if weight.ndim != 2:
            raise ArgumentError(f"{op}: weight has shape {weight.shape}; it must be [outputs, inputs]")
        # At random, so that a graph saved by another process names none of this one's weights.
        key = secrets.randbits(62)
        with torch.inference_mode(False):
            self.handle = torch.tensor(key, device="cpu")
        self.weight = _weights[key] = weight.detach()
        weakref.finalize(self.handle.untyped_storage(), _weights.pop, key)

    def stored(self) -> Array:
        """Each row's bytes. MatMulNBits may leave the last block partly unused, and it is kept whole."""
        weight, (rows, columns) = self.weight, self.weight.shape
        if not weight.dtype.quantized:
            return weight.numpy().reshape(-1).view("uint8").reshape(rows, weight.dtype.nbytes(columns))
        view = value_of(weight).view._replace(shape=(rows, columns + -columns % weight.dtype.block))
        if view.raw() is None:
            raise ArgumentError(
                f"Linear: the weight {weight!r} cannot be saved, as its rows are not runs of blocks"
            )
        return viewed_as(weight, view).blocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.stored(), self.weight.dtype, self.weight.shape[1])

    def __deepcopy__(self, memo: Any) -> "Frozen":
        return restore(self.stored(), self.weight.dtype, self.weight.shape[1], self.weight.device)


def restore(stored: Array, dtype: DType, columns: int, device: Device | None = None) -> Frozen:
    shape = len(stored), columns + -columns % dtype.block
    return Frozen(from_bytes(bridge_device(device), shape, dtype, stored.reshape(-1))[:, :columns], "Linear")


def find(handle: torch.Tensor, op: str, stamp: torch.Tensor | None = None) -> Tensor:
    """The weight of a handle. With the stamp of a forward pass, it must not have changed since."""
    weight = _weights.get(int(handle))
    if weight is None:
        raise ArgumentError(f"{op}: the frozen weight is gone; keep its Linear, and use it in this process")
    if stamp is not None and int(stamp[1]) != value_of(weight).storage.version:
        raise GradientError(f"{op}: the frozen weight was overwritten after the forward pass")
    return weight


def stamp(weight: Tensor) -> torch.Tensor:
    return rules.stamp(value_of(weight).storage.version)
