"""AdamW's parameter groups, and the checks of their parameters and settings."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from shadegrad.core.dtypes import F32, I32
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import adamw, checks
from shadegrad.ops.fill import zeros
from shadegrad.runtime.creation import tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.tape.nodes import is_leaf
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of

_NOT_OF_A_GROUP = {
    "amsgrad": "leave it out, as there is no AMSGrad",
    "maximize": "negate the loss instead",
    "max_grad_norm": "give it to AdamW itself, which clips all groups together",
    "learning_rate": "write 'lr'",
}


class Group(MutableMapping[str, Any]):
    """An item of `param_groups`. Assigning a setting also stores it on the device."""

    def __init__(
        self, name: str, params: tuple[Tensor, ...], given: Mapping[str, Any], device: Device
    ) -> None:
        self._name, self.params = name, params
        self._values = {key: checked_setting(name, key, value) for key, value in given.items()}
        self._values["params"] = params
        packed = adamw.packed_settings(**{key: self._values[key] for key in adamw.SETTINGS})
        self.settings, self.steps = tensor(packed, F32, device), zeros(len(params), I32, device)
        self.moments = [(zeros(x.shape, F32, device), zeros(x.shape, F32, device)) for x in params]

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ArgumentError(f"{self._name}params cannot change; use add_param_group")
        self._values[key] = checked_setting(self._name, key, value)
        if place := adamw.SETTINGS.get(key):
            self.settings[place] = adamw.packed_settings(**{key: self._values[key]})[place]

    def __delitem__(self, key: str) -> None:
        if key == "params" or key in adamw.SETTINGS:
            raise ArgumentError(f"{self._name}{key} cannot be removed from its group")
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        shown = {key: value for key, value in self._values.items() if key != "params"}
        return f"<group of {len(self.params)} parameters: {shown}>"


def checked_setting(prefix: str, key: str, value: Any) -> Any:
    """A group may have keys of the user's own, as in PyTorch, but none that is meant to change a step."""
    if key == "betas":
        return adamw.checked_betas(f"{prefix}betas", value)
    if key in adamw.SETTINGS:
        return checks.number(f"{prefix}{key}", value, 0)
    if key in _NOT_OF_A_GROUP and value:
        raise ArgumentError(f"{prefix}{key} would have no effect; {_NOT_OF_A_GROUP[key]}")
    if meant := difflib.get_close_matches(str(key), adamw.SETTINGS, 1, 0.85):
        raise ArgumentError(f"{prefix}{key} would have no effect; write {meant[0]!r}")
    return value


def checked_max_norm(value: Any) -> float | None:
    return None if value is None else checks.number("AdamW: max_grad_norm", value, 1e-30, math.inf)


def listed(name: str, given: Any) -> tuple[Any, ...]:
    # A set has no order for a saved state to rely on.
    if isinstance(given, Tensor | set | Mapping) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"AdamW: {name} is a {type(given).__name__}; give a list of tensors")
    return tuple(given)


def checked_group(index: int, given: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Its parameters, and its other keys."""
    if not isinstance(given, Mapping) or "params" not in given:
        found = "has no 'params'" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise ArgumentTypeError(f"AdamW: group {index} {found}; give each group as {{'params': [...], ...}}")
    settings = dict(given)
    params = settings.pop("params")
    return listed(f"group {index}'s params", [params] if isinstance(params, Tensor) else params), settings


def checked_parameters(named: Mapping[str, Any]) -> Device:
    """Gives the device that they share."""
    if not named:
        raise ArgumentError("AdamW: params is empty; give at least one tensor")
    first_name, first = next(iter(named.items()))
    seen: dict[Any, str] = {}
    for name, param in named.items():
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
        if param.device is not first.device:
            raise ArgumentError(
                f"AdamW: {name} is on {param.device.spec} but {first_name} is on {first.device.spec}; "
                "make an optimiser for each device"
            )
        if (earlier := seen.setdefault(value_of(param), name)) != name:
            raise ArgumentError(f"AdamW: {name} is the same tensor as {earlier}; list each once")
    device: Device = first.device
    return device
