"""Remembers which text a session holds, so that a further turn reads only its new tokens.

A KV cache can go back to any token. A ring can go back only as far as its spare rows, and a recurrent state
not at all, so those are copied at the places where the next prompt is likely to part from this text.
"""

from collections.abc import Hashable
from typing import NamedTuple

import shadegrad as sg
from shadegrad.core.errors import OutOfMemoryError
from shadegrad.models.plans import Extent, InferencePlans
from shadegrad.models.prompts import EncodedPrompt, common_length
from shadegrad.models.session import Snapshot
from shadegrad.runtime.device import free_bytes
from shadegrad.runtime.settings import current_precision
from shadegrad.runtime.tensor_base import value_of


class _Place(NamedTuple):
    """A state from which a text can go on."""

    extent: Extent
    snapshot: Snapshot | None = None
    """None for the session as it is."""


class PromptCache:
    def __init__(self, plans: InferencePlans) -> None:
        self.plans = plans
        self.text: list[int] = []
        """The last prompt, to which the caller appends what it generates. The session holds a start of it."""
        self._turns: list[EncodedPrompt] = []
        """The last prompt, after the one that it continued."""
        self._start = 0
        """Where the reading of the last prompt began."""
        self._saved: list[_Place] = []
        self._conditions: Hashable = None

    def forget(self) -> None:
        self.text, self._turns, self._saved = [], [], []

    def read(self, prompt: EncodedPrompt, length: int) -> tuple[sg.Tensor, int]:
        """Gives the prompt's last hidden state, and how many tokens were read. The text may grow to `length`.

        Where a read begins changes its rounding. So that a seed always gives the same text, a repeated prompt
        begins where it did before, and one that continues no turn is read whole, whatever start it shares.
        """
        tokens = prompt.tokens
        self._check_conditions()
        if self._turns and tokens == self._turns[-1].tokens:
            earlier, most = self._turns[:-1], self._start
        else:
            earlier = [each for each in self._turns if prompt.continues(each)][-1:]
            most = len(tokens) if earlier else 0
        start = self._go_back(tokens, most)
        self._turns, self._start = [*earlier, prompt], start
        if not self._can_return(1, tokens, length):
            lasting = prompt.lasting()
            if prompt.source and self.plans.session.is_recurrent:
                # An answer's first characters may join the last token when the text is encoded again.
                lasting = min(lasting, len(tokens) - 1)
            return self._read_rest(tokens, start, lasting, length), len(tokens) - start
        return self.plans.last_hidden(tokens), len(tokens) - start

    def read_sharing(self, tokens: list[int], shared: int) -> sg.Tensor:
        """For one of many prompts, whose first `shared` tokens are the same."""
        self._check_conditions()
        start = self._go_back(tokens, len(tokens))
        return self._read_rest(tokens, start, shared, len(tokens), repeatable=False)

    def _check_conditions(self) -> None:
        """States from another precision or adapter, or from before a step of training, are of no use."""
        adapter = self.plans.decoder.adapter
        version = adapter and value_of(adapter.parameters).storage.version
        if (conditions := (current_precision.get(), adapter, version)) != self._conditions:
            self.forget()
            self._conditions = conditions

    def _go_back(self, tokens: list[int], most: int) -> int:
        """Leaves the session with the longest start of `tokens` that it can have, up to `most`."""
        plans = self.plans
        # The last token is always read, for its hidden state.
        common = min(common_length(self.text, tokens), most, len(tokens) - 1)
        is_long = plans.decoder.description.is_long(len(tokens))

        def kept(place: _Place) -> int:
            length = min(common, place.extent.length)
            return length if place.extent.is_long == is_long and self._reaches(place.extent, length) else 0

        best = max([_Place(plans.extents[0]), *self._saved], key=kept)
        start = kept(best)
        self._saved = [each for each in self._saved if each.extent.length <= start]
        if start:
            plans.go_back(best.extent._replace(length=start), best.snapshot)
        else:
            plans.clear(len(tokens))
        self.text = list(tokens)
        return start

    def _read_rest(
        self, tokens: list[int], start: int, lasting: int, length: int, repeatable: bool = True
    ) -> sg.Tensor:
        """Keeps the way back to `lasting` tokens, and if it is `repeatable`, to `start`."""
        plans = self.plans
        # A template may rewrite what was read before, as when it drops the reasoning between tool calls.
        self._saved = [each for each in self._saved if each.extent.length <= lasting <= start][-1:]
        if (repeatable or lasting == start) and not self._can_return(start, tokens, length):
            self._save()
        if lasting <= start or self._can_return(lasting, tokens, length):
            return plans.last_hidden(tokens)
        if lasting < len(tokens):
            plans.extend(tokens[:lasting])
            self._save()
        hidden = plans.last_hidden(tokens)
        if lasting == len(tokens):
            self._save()
        return hidden

    def _save(self) -> None:
        session, extent = self.plans.session, self.plans.extents[0]
        if any(each.extent.length == extent.length for each in self._saved):
            return
        # A snapshot only saves time, so it must not take the memory that the plans need.
        if 2 * session.snapshot_bytes <= free_bytes(self.plans.decoder.device):
            try:
                self._saved.append(_Place(extent, session.snapshot()))
            except OutOfMemoryError:
                return

    def _can_return(self, to: int, tokens: list[int], length: int) -> bool:
        """Whether the session can go back to so many tokens unaided, once the text has grown to `length`."""
        padded = len(tokens) + self.plans.chunks[-1] - 1
        reach = max(self.plans.extents[0].reach, padded, length)
        return to == 0 or self._reaches(Extent(length, reach, settled=False), to)

    def _reaches(self, extent: Extent, length: int) -> bool:
        session = self.plans.session
        if session.is_recurrent and not (extent.settled and extent.length == length):
            return False
        return session.rings_keep(length, extent.reach)
