"""Repeats at each replay what a captured function did to `.grad` attributes."""

from collections.abc import Collection, Sequence
from operator import attrgetter, is_
from typing import NamedTuple

from shadegrad.core.errors import CaptureError
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.tape.gradient_sum import accumulate
from shadegrad.runtime.tape.journal import GradUse, held_grad, open_journal, put_grad
from shadegrad.runtime.tensor import Tensor

_grad = attrgetter("_grad")


class GradEffect(NamedTuple):
    tensor: Tensor
    uses: Sequence[GradUse]
    before: Tensor | None
    """What the dispatches were bound to."""
    after: Tensor | None


class GradEffects:
    """A replay is `check`, `prepare` and, after the dispatches, `publish`."""

    def __init__(self, effects: Sequence[GradEffect]) -> None:
        self._effects = effects
        relied_on = [effect for effect in effects if effect.uses[0] != "set"]
        self._tensors, self._expected = (
            [each.tensor for each in relied_on],
            [each.before for each in relied_on],
        )
        self._changes = [each for each in effects if each.after is not each.before or each.uses[0] == "set"]

    def check(self) -> list[tuple[GradEffect, Tensor | None]]:
        """Each effect whose `.grad` is not the one it was captured with, and the one that is there."""
        if open_journal() is None and all(map(is_, map(_grad, self._tensors), self._expected)):
            return []
        odd = []
        for effect in self._effects:
            tensor, uses, before, _ = effect
            *_, found = [held_grad(tensor, use) for use in uses]
            if found is before or uses[0] == "set":
                continue
            if (before is None and uses != ["add"]) or (found is None and uses[0] != "add"):
                was, now = ("None", "set") if before is None else ("set", "None")
                raise CaptureError(
                    f"plan: the .grad of {tensor!r} was {was} at the capture and is {now} now; capture in "
                    "the state that the plan is called in, or keep every .grad set throughout with "
                    "zero_grad(set_to_none=False)"
                )
            odd.append((effect, found))
        return odd

    @staticmethod
    def prepare(
        odd: Sequence[tuple[GradEffect, Tensor | None]], overwritten: Collection[Storage]
    ) -> list[tuple[GradEffect, Tensor]]:
        """Moves gradients to where the dispatches look. Gives those that have to be added to afterwards."""
        carried = []
        for effect, found in odd:
            if effect.before is not None:
                effect.before.zero_() if found is None else effect.before.copy_(found)
                put_grad(effect.tensor, effect.before)
            elif found is not None:
                carried.append((effect, found.clone() if found._storage in overwritten else found))
        return carried

    def publish(self, carried: Sequence[tuple[GradEffect, Tensor]], copies: bool = False) -> None:
        for tensor, _, _, after in self._changes:
            put_grad(tensor, after.clone() if copies and after is not None else after)
        for effect, total in carried:
            assert effect.after is not None
            accumulate(total, effect.after)
            put_grad(effect.tensor, total)
