"""Copies tensors between PyTorch and our devices, through host memory."""

from typing import Any

import torch

from shadegrad.core.dtypes import DType, as_dtype
from shadegrad.core.errors import ArgumentTypeError
from shadegrad.runtime import discovery, dlpack
from shadegrad.runtime.device import Device
from shadegrad.runtime.tensor import Tensor, upload

_chosen: Device | None = None


def set_device(device: Device | str | None) -> None:
    """Picks the device that the bridge computes on, in every thread. None goes back to `sg.device()`."""
    global _chosen
    _chosen = None if device is None else discovery.device(device)


def bridge_device(device: Device | str | None = None) -> Device:
    return discovery.device(_chosen if device is None else device)


def _upload(tensor: torch.Tensor, dtype: DType | None, device: Device, what: str) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_complex():
        raise ArgumentTypeError(
            f"{what} is {tensor.dtype}, {tensor.layout}, on {tensor.device}; give a dense, real tensor"
        )
    return upload(dlpack.borrow(tensor.detach().cpu()), dtype, device, what)


def from_torch(tensor: torch.Tensor, dtype: Any = None, device: Device | str | None = None) -> Tensor:
    """A copy on one of our devices, with no history. float64 becomes f32, and other integers i32."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentTypeError(f"from_torch: tensor is {type(tensor).__name__}; give a torch.Tensor")
    stored = None if dtype is None else as_dtype(dtype, "from_torch")
    return _upload(tensor, stored, bridge_device(device), "from_torch: tensor")


def to_torch(tensor: Tensor, device: torch.device | str = "cpu") -> torch.Tensor:
    """A contiguous copy on one of PyTorch's devices, with no history; f32 for a quantised tensor."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"to_torch: tensor is {type(tensor).__name__}; give a shadegrad tensor")
    return torch.from_dlpack(tensor).to(device)


def send(device: Device | None = None, **tensors: torch.Tensor | None) -> dict[str, Any]:
    """An op's inputs on the device, by name, without those that are None."""
    device = bridge_device(device)
    return {name: _as_view(each, device, name) for name, each in tensors.items() if each is not None}


def _as_view(tensor: torch.Tensor, device: Device, name: str) -> Tensor:
    """Uploads rows in memory order, which spares the host a copy. Broadcast rows are uploaded once."""
    if tensor.is_contiguous():
        return _upload(tensor, None, device, name)
    strides, outer = tensor.stride(), range(tensor.ndim - 1)
    distinct = tensor[tuple([slice(None if strides[axis] else 1) for axis in outer])]
    order = [*sorted(outer, key=lambda axis: -strides[axis]), len(outer)]
    stored = _upload(distinct.permute(order), None, device, name)
    return stored.permute([order.index(axis) for axis in range(tensor.ndim)]).broadcast_to(*tensor.shape)


def fetch_gradient(gradient: Tensor, of: torch.Tensor) -> torch.Tensor:
    """A gradient in the shape and type of its input and on its device, summed where that was broadcast."""
    result = to_torch(gradient, of.device)
    if result.shape != of.shape:
        result = result.float().sum_to_size(of.shape)
    return result.to(of.dtype)
