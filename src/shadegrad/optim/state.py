"""AdamW's state as a flat dictionary of arrays, and the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.ops import checks
from shadegrad.optim.groups import Group, checked_max_norm, checked_setting
from shadegrad.runtime.tensor import Tensor

_BITS = "setting_bits"
"""The settings again, each as two i32, because `shadegrad.load` rounds floats to f32. A state may lack it."""


def state_of(groups: Sequence[Group], max_norm: float | None) -> dict[str, Array]:
    steps = np.concatenate([group.steps.numpy() for group in groups])
    moments = {name: x.numpy() for name, x in _moments(groups).items()}
    return _on_host(groups, max_norm) | {"steps": steps} | moments


def restore(groups: Sequence[Group], state: Mapping[str, Any]) -> float | None:
    """Gives the state's `max_grad_norm`."""
    arrays, places = _checked_state(groups, state), _places(groups)
    values = _unrounded(arrays, [*places, "max_grad_norm"])
    settings = {
        name: checked_setting("load_state_dict: ", key, values[name]) for name, (_, key) in places.items()
    }
    max_norm = checked_max_norm(values["max_grad_norm"] or None)
    for name, (group, key) in places.items():
        group[key] = settings[name]
    ends = np.cumsum([len(group.params) for group in groups])
    for group, steps in zip(groups, np.split(arrays["steps"], ends[:-1]), strict=True):
        group.steps.copy_(steps)
    for name, moment in _moments(groups).items():
        moment.copy_(arrays[name])
    return max_norm


def _moments(groups: Sequence[Group]) -> dict[str, Tensor]:
    named = {}
    for index, (m, v) in enumerate(pair for group in groups for pair in group.moments):
        named[f"exp_avg.{index}"], named[f"exp_avg_sq.{index}"] = m, v
    return named


def _places(groups: Sequence[Group]) -> dict[str, tuple[Group, str]]:
    """For each setting's name in a state, its group and its key there."""
    return {
        f"{key}.{index}" if index else key: (group, key)
        for index, group in enumerate(groups)
        for key in ("lr", "betas", "eps", "weight_decay")
    }


def _on_host(groups: Sequence[Group], max_norm: float | None) -> dict[str, Array]:
    """The entries that need no read-back."""
    arrays = {name: np.array(group[key]) for name, (group, key) in _places(groups).items()}
    arrays["max_grad_norm"] = np.array(max_norm or 0.0)
    arrays[_BITS] = np.hstack([*arrays.values()]).astype("<f8").view("<i4")
    if len(groups) > 1:
        arrays["group_sizes"] = np.array([len(group.params) for group in groups])
    return arrays


def _unrounded(arrays: Mapping[str, Array], names: Sequence[str]) -> dict[str, Any]:
    """The settings as Python's numbers. One that the user has changed in the state stays changed."""
    values = {name: arrays[name].tolist() for name in names}
    if _BITS in arrays:
        ends = np.cumsum([arrays[name].size for name in names])
        for name, exact in zip(
            names, np.split(arrays[_BITS].astype("<i4").view("<f8"), ends[:-1]), strict=True
        ):
            if arrays[name].dtype == np.float32 and np.all(exact.astype(np.float32) == arrays[name]):
                values[name] = exact.reshape(arrays[name].shape).tolist()
    return values


def _checked_state(groups: Sequence[Group], state: Any) -> dict[str, Array]:
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"load_state_dict: got {type(state).__name__}; give what state_dict gave")
    sizes = [len(group.params) for group in groups]
    shapes = {name: x.shape for name, x in _moments(groups).items()} | {"steps": (sum(sizes),)}
    shapes |= {name: x.shape for name, x in _on_host(groups, None).items() if name != _BITS or name in state}
    cure = f"give the state of an AdamW with {' + '.join(map(str, sizes))} parameters"
    if odd := sorted(shapes.keys() ^ state.keys(), key=str):
        raise ArgumentError(
            f"load_state_dict: {odd[0]!r} is {'missing' if odd[0] in shapes else 'unknown'}; {cure}"
        )
    arrays = {name: _checked_entry(name, state[name], shape) for name, shape in shapes.items()}
    if "group_sizes" in arrays and arrays["group_sizes"].tolist() != sizes:
        raise ArgumentError(f"load_state_dict: its groups have {arrays['group_sizes']} parameters; {cure}")
    return arrays


def _checked_entry(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(value)
    whole = name in ("steps", _BITS)
    if array.shape != shape or array.dtype.kind not in ("iu" if whole else "fiu"):
        kind = "integers" if whole else "numbers"
        raise ArgumentError(
            f"load_state_dict: {name!r} is {array.dtype} of shape {array.shape}; give {kind} of shape {shape}"
        )
    if name == "steps":
        for count in (array.min(), array.max()):
            checks.whole("load_state_dict: a count in 'steps'", count, 0)
    return array
