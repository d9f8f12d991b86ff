"""Optimisers."""

import difflib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from shadegrad.core.dtypes import F32, I32, Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import adamw, checks
from shadegrad.ops.fill import zeros
from shadegrad.ops.unary import sqrt
from shadegrad.runtime.creation import tensor
from shadegrad.runtime.device import Device
from shadegrad.runtime.tape.no_grad import no_grad
from shadegrad.runtime.tape.nodes import is_leaf
from shadegrad.runtime.tensor import Tensor
from shadegrad.runtime.tensor_base import value_of

__all__ = ["AdamW"]

_NOT_OF_A_GROUP = {
    "amsgrad": "leave it out, as there is no AMSGrad",
    "maximize": "negate the loss instead",
    "max_grad_norm": "give it to AdamW itself, which clips all groups together",
    "learning_rate": "write 'lr'",
}


class _Group(MutableMapping[str, Any]):
    """An item of `param_groups`. Assigning a setting also stores it on the device."""

    def __init__(
        self, name: str, params: tuple[Tensor, ...], given: Mapping[str, Any], device: Device
    ) -> None:
        self._name, self.params = name, params
        self._values = {key: _checked_setting(name, key, value) for key, value in given.items()}
        self._values["params"] = params
        packed = adamw.packed_settings(**{key: self._values[key] for key in adamw.SETTINGS})
        self.settings, self.steps = tensor(packed, F32, device), zeros(len(params), I32, device)
        self.moments = [(zeros(x.shape, F32, device), zeros(x.shape, F32, device)) for x in params]

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ArgumentError(f"{self._name}params cannot change; use add_param_group")
        self._values[key] = _checked_setting(self._name, key, value)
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


class AdamW:
    """Adam with decoupled weight decay, as PyTorch's. `step` neither uploads nor reads back.

    `params` lists tensors, or groups: dicts of "params" and any settings that differ from those given here.
    `max_grad_norm` scales the gradients down to that norm, taken over all of them. A step whose norm is not
    finite then changes nothing.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._defaults = {key: _checked_setting("AdamW: ", key, value) for key, value in defaults.items()}
        self._max_norm = _checked_max_norm(max_grad_norm)
        items = _listed("params", params)
        if any(isinstance(item, Mapping) for item in items):
            groups = {f"group {index}'s ": _checked_group(index, item) for index, item in enumerate(items)}
        else:
            groups = {"": (items, {})}
        self._named: dict[str, Tensor] = {}
        """All parameters, by what messages call them."""
        self._groups: list[_Group] = []
        self._add(groups)
        self._norm = zeros((), F32, self.params[0].device)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a group, as if it had been the last in `params`. Steps that are already captured lack it."""
        self._add({f"group {len(self._groups)}'s ": _checked_group(len(self._groups), param_group)})

    def _add(self, groups: Mapping[str, tuple[tuple[Any, ...], Mapping[str, Any]]]) -> None:
        named = self._named | {
            f"{name}params[{index}]": param
            for name, (params, _) in groups.items()
            for index, param in enumerate(params)
        }
        device = _checked_parameters(named)
        self._groups += [
            _Group(f"AdamW: {name}", params, {**self._defaults, **settings}, device)
            for name, (params, settings) in groups.items()
        ]
        self._named = named

    @property
    def params(self) -> tuple[Tensor, ...]:
        """The tensors that it updates, in the order given."""
        return tuple(self._named.values())

    @property
    def param_groups(self) -> Sequence[MutableMapping[str, Any]]:
        """Each has "params", "lr", "betas", "eps" and "weight_decay". A captured step sees them change."""
        return tuple(self._groups)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Assigning one sets every group's."""
        return float(self._groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self._groups:
            group["lr"] = value

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm before clipping, which each step overwrites; None without `max_grad_norm`."""
        return None if self._max_norm is None else self._norm

    def step(self) -> None:
        """Updates each parameter that has a gradient. The gradients themselves stay as they are."""
        with no_grad():
            if self._max_norm is not None:
                self._measure()
            for group in self._groups:
                grads = {i: grad for i, x in enumerate(group.params) if (grad := x.grad) is not None}
                for active, run in itertools.groupby(range(len(group.params)), grads.__contains__):
                    if active:
                        self._update(group, list(run), grads)

    def _measure(self) -> None:
        named = {f"the gradient of {name}": x.grad for name, x in self._named.items() if x.grad is not None}
        if named:
            self._norm.copy_(sqrt(adamw.SUM_OF_SQUARES.run(named)))
        else:
            self._norm.zero_()

    def _update(self, group: _Group, indices: list[int], grads: Mapping[int, Tensor]) -> None:
        """Neighbours in a group count their steps in one dispatch."""
        steps, shared = group.steps[indices[0] : indices[-1] + 1], {"settings": group.settings}
        rows, _ = adamw.ADVANCE.run(
            {"steps": steps, "norm": self.grad_norm} | shared, max_norm=self._max_norm
        )
        for index, row in zip(indices, rows, strict=True):
            m, v = group.moments[index]
            inputs = {"weight": group.params[index], "grad": grads[index], "m": m, "v": v}
            adamw.STEP.run(inputs | {"coefficients": row} | shared)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, or else fills them with zeros."""
        with no_grad():
            for param in self.params:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.zero_()

    def _moments(self) -> dict[str, Tensor]:
        named = {}
        for index, (m, v) in enumerate(pair for group in self._groups for pair in group.moments):
            named[f"exp_avg.{index}"], named[f"exp_avg_sq.{index}"] = m, v
        return named

    def _places(self) -> dict[str, tuple[_Group, str]]:
        """For each setting's name in a state, its group and its key there."""
        return {
            f"{key}.{index}" if index else key: (group, key)
            for index, group in enumerate(self._groups)
            for key in self._defaults
        }

    def _settings(self) -> dict[str, Array]:
        settings = {name: group[key] for name, (group, key) in self._places().items()}
        settings["max_grad_norm"] = self._max_norm or 0.0
        if len(self._groups) > 1:
            settings["group_sizes"] = [len(group.params) for group in self._groups]
        return {name: np.array(value) for name, value in settings.items()}

    def state_dict(self) -> dict[str, Array]:
        """The settings, step counts and moments, flat, as `numpy.savez` and `shadegrad.save` take them."""
        steps = np.concatenate([group.steps.numpy() for group in self._groups])
        return self._settings() | {"steps": steps} | {name: x.numpy() for name, x in self._moments().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, into the tensors that are there. A misfit changes nothing."""
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"load_state_dict: got {type(state).__name__}; give what state_dict gave")
        moments, places, sizes = self._moments(), self._places(), [len(each.params) for each in self._groups]
        shapes = {name: x.shape for name, x in moments.items()} | {"steps": (sum(sizes),)}
        shapes |= {name: x.shape for name, x in self._settings().items()}
        cure = f"give the state of an AdamW with {' + '.join(map(str, sizes))} parameters"
        if odd := sorted(shapes.keys() ^ state.keys(), key=str):
            raise ArgumentError(
                f"load_state_dict: {odd[0]!r} is {'missing' if odd[0] in shapes else 'unknown'}; {cure}"
            )
        arrays = {name: _checked_entry(name, state[name], shape) for name, shape in shapes.items()}
        if "group_sizes" in arrays and arrays["group_sizes"].tolist() != sizes:
            raise ArgumentError(
                f"load_state_dict: its groups have {arrays['group_sizes']} parameters; {cure}"
            )
        settings = {
            name: _checked_setting("load_state_dict: ", key, _plain(arrays[name]))
            for name, (_, key) in places.items()
        }
        self._max_norm = _checked_max_norm(_plain(arrays["max_grad_norm"]) or None)
        for name, (group, key) in places.items():
            group[key] = settings[name]
        for group, steps in zip(
            self._groups, np.split(arrays["steps"], np.cumsum(sizes[:-1], dtype=int)), strict=True
        ):
            group.steps.copy_(steps)
        for name, moment in moments.items():
            moment.copy_(arrays[name])


def _plain(array: Array) -> Any:
    """`shadegrad.load` rounds a setting to f32. Its shortest decimal is then what was set, such as 0.999."""
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


def _checked_setting(prefix: str, key: str, value: Any) -> Any:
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


def _checked_max_norm(value: Any) -> float | None:
    return None if value is None else checks.number("AdamW: max_grad_norm", value, 1e-30, math.inf)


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


def _listed(name: str, given: Any) -> tuple[Any, ...]:
    # A set has no order for a saved state to rely on.
    if isinstance(given, Tensor | set | Mapping) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"AdamW: {name} is a {type(given).__name__}; give a list of tensors")
    return tuple(given)


def _checked_group(index: int, given: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Its parameters, and its other keys."""
    if not isinstance(given, Mapping) or "params" not in given:
        found = "has no 'params'" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise ArgumentTypeError(f"AdamW: group {index} {found}; give each group as {{'params': [...], ...}}")
    settings = dict(given)
    params = settings.pop("params")
    return _listed(f"group {index}'s params", [params] if isinstance(params, Tensor) else params), settings


def _checked_parameters(named: Mapping[str, Any]) -> Device:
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
