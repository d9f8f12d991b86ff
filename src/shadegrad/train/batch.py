"""What a loss is computed from: some rows on the device, and the model."""

from collections.abc import Callable
from functools import cached_property

import shadegrad as sg
from shadegrad.core.errors import ArgumentError
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.models.decoder import Decoder
from shadegrad.ops import embedding
from shadegrad.runtime.op import Op
from shadegrad.train.rows.packing import IGNORED


class _GroupSums(Op):
    """An embedding's gradient adds up rows by their ids, and has the embedding as its own gradient."""

    name = "group_sums"
    saves = {"values": ("ids",)}

    def plan(self, planner: Planner, values: View, ids: View, count: int) -> View:
        return embedding.BACKWARD.plan(planner, values, ids, count)

    def gradient(
        self, grad: sg.Tensor, wanted: frozenset[str], values: View, ids: sg.Tensor, count: int
    ) -> dict[str, sg.Tensor]:
        return {"values": sg.embedding(ids, grad)}


_GROUP_SUMS = _GroupSums()


class Batch:
    """A micro-batch. Its tensors are [rows, context], and a row may hold several examples and padding."""

    def __init__(
        self, decoder: Decoder, rows: sg.Tensor, run: Callable[[Decoder], sg.Tensor], pairs: bool
    ) -> None:
        self._decoder, self._rows, self._run, self._pairs = decoder, rows, run, pairs
        self.tokens, self.targets, _, self._numbers = rows.transpose(0, 1)

    @cached_property
    def base(self) -> "Batch":
        """The same rows in the model without its adapter. Nothing there has a gradient, or is kept."""
        return Batch(self._decoder.without_adapter(), self._rows, self._run, self._pairs)

    @cached_property
    def learned(self) -> sg.Tensor:
        """Whether each target counts."""
        flags: sg.Tensor = self.targets != IGNORED
        return flags

    @cached_property
    def hidden(self) -> sg.Tensor:
        """What the head reads, [rows, context, width]."""
        return self._run(self._decoder)

    def logits(self) -> sg.Tensor:
        """[rows, context, vocabulary], which is much memory."""
        return self._decoder.logits(self.hidden)

    def cross_entropy(self, reduction: str = "none") -> sg.Tensor:
        """Of each target, or their sum, with no logits held. It is 0 where nothing is learned."""
        return self._decoder.cross_entropy(
            self.hidden, self.targets, reduction=reduction, ignore_index=IGNORED
        )

    def log_probs(self) -> sg.Tensor:
        return -self.cross_entropy()

    def answers(self, values: sg.Tensor) -> tuple[sg.Tensor, sg.Tensor]:
        """The sums of a value for each token over the chosen and over the rejected answers.

        Each has an entry for every pair that the rows could hold. The trainer leaves out the spare ones.
        """
        if not self._pairs:
            raise ArgumentError("answers: these rows hold no pairs; make the Objective with pairs=True")
        if values.shape != self.tokens.shape:
            raise ArgumentError(f"answers: values has shape {values.shape}; give {self.tokens.shape}")
        count = self.tokens.shape[0] * self._per_row
        given = {"values": values.astype("f32")[..., None], "ids": self._groups}
        sums = _GROUP_SUMS.run(given, count=count + 1)[:count, 0]
        return sums[0::2], sums[1::2]

    @cached_property
    def paired(self) -> sg.Tensor:
        """Which entries of `answers` belong to a pair."""
        seconds = sg.arange(2, self._per_row + 1, 2, device=self.tokens.device)
        flags: sg.Tensor = seconds <= sg.max(self._numbers, 1, keepdims=True)
        return flags.reshape(-1)

    @property
    def _per_row(self) -> int:
        """The most answers, as each takes a place at least."""
        return self.tokens.shape[1] // 2 * 2

    @cached_property
    def _groups(self) -> sg.Tensor:
        """The answer of each learned token, counted over all rows. The others share one group after those."""
        count = self.tokens.shape[0] * self._per_row
        firsts = sg.arange(-1, count - 1, self._per_row, device=self.tokens.device)
        return sg.where(self.learned, self._numbers + firsts[:, None], count)
