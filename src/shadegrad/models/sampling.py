"""Picks tokens from logits on the device, so that the host reads back only the token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

import shadegrad as sg
from shadegrad.ops import checks
from shadegrad.ops.routing import MOST_KEPT

_NEVER = -1e30
"""The last position of a token that a text does not have."""


class Picking(NamedTuple):
    """The part of the settings that decides which kernels run. The rest are numbers on the device."""

    top_k: int | None
    """None is greedy, and 0 keeps all tokens."""
    penalizes: bool = False


@dataclass
class Sampling:
    """The settings of `Model.generate`, checked."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    seed: int | None

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0, 1e6)
        self.top_k = checks.whole("top_k", self.top_k, 0, MOST_KEPT)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.repeat_penalty = checks.number("repeat_penalty", self.repeat_penalty, 1e-6, 1e6)
        self.repeat_last_n = checks.whole("repeat_last_n", self.repeat_last_n, -1)
        self.seed = None if self.seed is None else checks.whole("seed", self.seed, 0, 2**64 - 1)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6

    @property
    def picking(self) -> Picking:
        return Picking(
            None if self.greedy else self.top_k, self.repeat_penalty != 1 and self.repeat_last_n != 0
        )


class Sampler:
    """For some sequences, which share their settings."""

    def __init__(self, vocabulary: int, context: int, sequences: int, device: sg.Device) -> None:
        self._vocabulary, self._context, self._device = vocabulary, context, device
        self.tokens = sg.zeros((sequences, 1), "i32", device)
        """Each sequence's last token, which the next step of decoding reads."""
        self._settings = sg.ones((5,), device=device)
        self._uniform_samples = sg.zeros((sequences, context + 1), device=device)
        """By position, so that a step needs nothing from the host."""

    @cached_property
    def _last_positions(self) -> sg.Tensor:
        """Where each token last stood in each text. A window of any length then costs one comparison."""
        return sg.zeros((len(self.tokens), self._vocabulary), device=self._device)

    def start(self, sampling: Sampling, text: Sequence[int], sequence: int = 0) -> None:
        """Prepares to pick the tokens that follow `text`."""
        window = self._context if sampling.repeat_last_n < 0 else sampling.repeat_last_n
        settings = sampling.temperature, sampling.top_p, sampling.min_p, sampling.repeat_penalty, window
        self._settings.copy_(np.array(settings))
        if not sampling.greedy:
            rng = np.random.default_rng(sampling.seed)
            self._uniform_samples[sequence].copy_(rng.random(self._context + 1, np.float32))
        if sampling.picking.penalizes:
            positions = np.full(self._vocabulary, _NEVER, np.float32)
            np.maximum.at(positions, np.array(text), np.arange(len(text), dtype=np.float32))
            self._last_positions[sequence].copy_(positions)

    def pick(self, picking: Picking, logits: sg.Tensor, lengths: sg.Tensor) -> None:
        """Sets `tokens`, from each sequence's logits and the length of its text."""
        temperature, top_p, min_p, penalty, window = self._settings
        if picking.penalizes:
            last, position = self._last_positions, lengths.astype("f32")[:, None]
            penalized = sg.where(logits > 0, logits / penalty, logits * penalty)
            logits = sg.where(last >= position - window, penalized, logits)
        if picking.top_k is None:
            token = sg.argmax(logits, -1)
        else:
            kept = min(picking.top_k, self._vocabulary)
            logits, ids = sg.top_k(logits, kept) if kept else (logits, None)
            uniform = sg.take_along_axis(self._uniform_samples, lengths[:, None])[:, 0]
            token = sg.sample(logits, uniform, temperature=temperature, top_p=top_p, min_p=min_p, ids=ids)
        self.tokens.copy_(token[:, None])
        if picking.penalizes:
            sg.write_cache(last[:, None, :, None], position[:, None, :, None], token)
