"""The AdamW optimiser."""

import itertools
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from shadegrad.core.dtypes import F32, Array
from shadegrad.ops import adamw
from shadegrad.ops.fill import zeros
from shadegrad.ops.unary import sqrt
from shadegrad.optim.groups import (
    Group,
    checked_group,
    checked_max_norm,
    checked_parameters,
    checked_setting,
    listed,
)
from shadegrad.optim.state import restore, state_of
from shadegrad.runtime.tape.no_grad import no_grad
from shadegrad.runtime.tensor import Tensor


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
        self._defaults = {key: checked_setting("AdamW: ", key, value) for key, value in defaults.items()}
        self._max_norm = checked_max_norm(max_grad_norm)
        items = listed("params", params)
        if any(isinstance(item, Mapping) for item in items):
            groups = {f"group {index}'s ": checked_group(index, item) for index, item in enumerate(items)}
        else:
            groups = {"": (items, {})}
        self._named: dict[str, Tensor] = {}
        """All parameters, by what messages call them."""
        self._groups: list[Group] = []
        self._add(groups)
        self._norm = zeros((), F32, self.params[0].device)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a group, as if it had been the last in `params`. Steps that are already captured lack it."""
        self._add({f"group {len(self._groups)}'s ": checked_group(len(self._groups), param_group)})

    def _add(self, groups: Mapping[str, tuple[tuple[Any, ...], Mapping[str, Any]]]) -> None:
        named = self._named | {
            f"{name}params[{index}]": param
            for name, (params, _) in groups.items()
            for index, param in enumerate(params)
        }
        device = checked_parameters(named)
        self._groups += [
            Group(f"AdamW: {name}", params, {**self._defaults, **settings}, device)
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

    def _update(self, group: Group, indices: list[int], grads: Mapping[int, Tensor]) -> None:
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

    def state_dict(self) -> dict[str, Array]:
        """The settings, step counts and moments, flat, as `numpy.savez` and `shadegrad.save` take them."""
        return state_of(self._groups, self._max_norm)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, into the tensors that are there. A misfit changes nothing."""
        self._max_norm = restore(self._groups, state)
