"""Optimisers."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shadegrad.core.dtypes import F32, I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import adamw, checks
from shadegrad.ops.fill import zeros
from shadegrad.ops.unary import sqrt
from shadegrad.runtime.tape.no_grad import no_grad
from shadegrad.runtime.tape.nodes import is_leaf
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of

__all__ = ["AdamW"]


class AdamW:
    """Adam with decoupled weight decay, as PyTorch's. `step` neither uploads nor reads back.

    `max_grad_norm` scales the gradients down to that norm, taken over all of them. A step whose norm is not
    finite then changes nothing.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        self._params = _checked_parameters(params)
        device = self._params[0].device
        self._device_lr, self._norm = zeros((), F32, device), zeros((), F32, device)
        self._configure(lr, betas, eps, weight_decay, max_grad_norm)
        self._steps = zeros(len(self._params), I32, device)
        self._moments = [(zeros(x.shape, F32, device), zeros(x.shape, F32, device)) for x in self._params]

    def _configure(self, lr: Any, betas: Any, eps: Any, weight_decay: Any, max_grad_norm: Any) -> None:
        """Changes nothing unless all are valid."""
        options = {
            "betas": adamw.checked_betas("AdamW: betas", betas),
            "eps": checks.number("AdamW: eps", eps, 0),
            "weight_decay": checks.number("AdamW: weight_decay", weight_decay, 0),
        }
        if max_grad_norm is not None:
            max_grad_norm = checks.number("AdamW: max_grad_norm", max_grad_norm, 1e-30, math.inf)
        self.lr = lr
        self._options, self._max_norm = options, max_grad_norm

    @property
    def params(self) -> tuple[Tensor, ...]:
        """The tensors that it updates, in the order given."""
        return self._params

    @property
    def lr(self) -> float:
        """The learning rate. Setting it stores into the device tensor that the steps read."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checks.number("AdamW: lr", value, 0)
        self._device_lr.copy_(self._lr)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm before clipping, which each step overwrites; None without `max_grad_norm`."""
        return None if self._max_norm is None else self._norm

    def step(self) -> None:
        """Updates each parameter that has a gradient. The gradients themselves stay as they are."""
        grads = {index: x.grad for index, x in enumerate(self._params) if x.grad is not None}
        with no_grad():
            if self._max_norm is not None:
                self._measure(grads)
            for active, run in itertools.groupby(range(len(self._params)), grads.__contains__):
                if active:
                    self._update(list(run), grads)

    def _measure(self, grads: Mapping[int, Tensor]) -> None:
        if grads:
            named = {f"the gradient of params[{index}]": grad for index, grad in grads.items()}
            self._norm.copy_(sqrt(adamw.SUM_OF_SQUARES.run(named)))
        else:
            self._norm.zero_()

    def _update(self, indices: list[int], grads: Mapping[int, Tensor]) -> None:
        """Neighbours in the list count their steps in one dispatch."""
        inputs = {
            "steps": self._steps[indices[0] : indices[-1] + 1],
            "lr": self._device_lr,
            "norm": self.grad_norm,
        }
        rows, _ = adamw.ADVANCE.run(inputs, betas=self._options["betas"], max_norm=self._max_norm)
        for index, row in zip(indices, rows, strict=True):
            m, v = self._moments[index]
            inputs = {
                "weight": self._params[index],
                "grad": grads[index],
                "m": m,
                "v": v,
                "coefficients": row,
            }
            adamw.STEP.run(inputs, **self._options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, or else fills them with zeros."""
        with no_grad():
            for param in self._params:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.zero_()

    def _state(self) -> dict[str, Tensor]:
        state = {"steps": self._steps}
        for index, (m, v) in enumerate(self._moments):
            state[f"exp_avg.{index}"], state[f"exp_avg_sq.{index}"] = m, v
        return state

    def _settings(self) -> dict[str, Array]:
        settings = {"lr": self._lr, **self._options, "max_grad_norm": self._max_norm or 0.0}
        return {name: np.array(value) for name, value in settings.items()}

    def state_dict(self) -> dict[str, Array]:
        """The settings, step counts and moments, flat, as `numpy.savez` takes them."""
        return self._settings() | {name: tensor.numpy() for name, tensor in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, into the tensors that are there. A misfit changes nothing."""
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"load_state_dict: got {type(state).__name__}; give what state_dict gave")
        tensors, settings = self._state(), self._settings()
        shapes = {name: x.shape for name, x in tensors.items()} | {k: x.shape for k, x in settings.items()}
        if odd := sorted(shapes.keys() ^ state.keys(), key=str):
            raise ArgumentError(
                f"load_state_dict: {odd[0]!r} is {'missing' if odd[0] in shapes else 'unknown'}; "
                f"give the state of an AdamW with {len(self._params)} parameters"
            )
        arrays = {name: _checked_entry(name, state[name], shape) for name, shape in shapes.items()}
        plain = {name: arrays[name].tolist() for name in settings}
        self._configure(**plain | {"max_grad_norm": plain["max_grad_norm"] or None})
        for name, tensor in tensors.items():
            tensor.copy_(arrays[name])


def _checked_entry(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in ("iu" if name == "steps" else "fiu"):
        kind = "integers" if name == "steps" else "numbers"
        raise ArgumentError(
            f"load_state_dict: {name!r} is {array.dtype} of shape {array.shape}; give {kind} of shape {shape}"
        )
    if name == "steps":
        for count in (array.min(), array.max()):
            checks.whole("load_state_dict: a count in 'steps'", count, 0)
    return array


def _checked_parameters(given: Any) -> tuple[Tensor, ...]:
    # A set has no order for a saved state to rely on.
    if isinstance(given, Tensor | set | Mapping) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"AdamW: params is a {type(given).__name__}; give a list of tensors")
    params = tuple(given)
    if not params:
        raise ArgumentError("AdamW: params is empty; give at least one tensor")
    seen: dict[Any, str] = {}
    for index, param in enumerate(params):
        name = f"params[{index}]"
        if not isinstance(param, Tensor):
            raise ArgumentTypeError(
                f"AdamW: {name} is a {type(param).__name__}; give shadegrad.tensor(..., requires_grad=True)"
            )
        checks.typed(f"AdamW: {name}", value_of(param).view)
        if not param.requires_grad:
            raise ArgumentError(f"AdamW: {name} needs no gradient; set requires_grad, or leave it out")
        if not is_leaf(param):
            raise ArgumentError(
                f"AdamW: {name} is a view or a result of another tensor, so it gets no .grad; "
                "give that tensor, or detach().requires_grad_()"
            )
        if param.device is not params[0].device:
            raise ArgumentError(
                f"AdamW: {name} is on {param.device.spec} but params[0] is on {params[0].device.spec}; "
                "make an optimiser for each device"
            )
        if (first := seen.setdefault(value_of(param), name)) != name:
            raise ArgumentError(f"AdamW: {name} is the same tensor as {first}; list each once")
    return params
