"""The states of some sequences. Their lengths are on the device, so one plan serves every step."""

import math
from collections.abc import Iterable
from copy import copy

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import as_dtype
from shadegrad.models.decoder import Decoder
from shadegrad.models.description import Description
from shadegrad.models.layers.step import Capacity, StateSpec, Step

CACHE_TYPES = ("f16", "q8_0", "f32")
MAX_CONTEXT = 1 << 23
"""Rings keep their positions as f32."""

_Key = tuple[int | None, str]
"""A block, or None for a shared state, and the state's name."""
Snapshot = dict[_Key, sg.Tensor]
"""Copies of the states that later tokens overwrite."""


def _by_block(description: Description, capacity: Capacity) -> list[dict[_Key, StateSpec]]:
    return [
        {(None if spec.shared else index, name): spec for name, spec in block.mixer.state(capacity).items()}
        for index, block in enumerate(description.blocks)
    ]


def state_specs(description: Description, capacity: Capacity) -> dict[_Key, StateSpec]:
    return {key: spec for specs in _by_block(description, capacity) for key, spec in specs.items()}


def state_bytes(description: Description, capacity: Capacity) -> int:
    """Of one sequence."""
    return _bytes(state_specs(description, capacity).values())


def _bytes(specs: Iterable[StateSpec]) -> int:
    return sum(as_dtype(spec.dtype).nbytes(math.prod(spec.shape)) for spec in specs)


class Session:
    """Any number of sessions may share one decoder."""

    def __init__(self, decoder: Decoder, capacity: Capacity, sequences: int = 1) -> None:
        self.decoder, self.capacity, device = decoder, capacity, decoder.device
        self._blocks = _by_block(decoder.description, capacity)
        self._specs = state_specs(decoder.description, capacity)
        self._states = {
            key: sg.zeros((sequences, *spec.shape), spec.dtype, device) for key, spec in self._specs.items()
        }
        self.lengths = sg.zeros((sequences,), "i32", device)
        """How many tokens each sequence holds."""
        may_be_long = decoder.description.is_long(capacity.context)
        self._long = sg.zeros((sequences, 1), "bool", device) if may_be_long else None
        self._offsets = sg.tensor(np.arange(capacity.chunk), device=device)
        self._overwritten = {key: spec for key, spec in self._specs.items() if spec.kind != "cache"}
        self.is_recurrent = any(spec.kind == "recurrent" for spec in self._specs.values())
        self.snapshot_bytes = sequences * _bytes(self._overwritten.values())
        self.clear()

    def __getitem__(self, sequence: int) -> "Session":
        """A view of one sequence, which can be cleared or advanced while the others wait."""
        view, row = copy(self), slice(sequence, sequence + 1)
        view._states = {key: each[row] for key, each in self._states.items()}
        view.lengths, view._long = self.lengths[row], None if self._long is None else self._long[row]
        return view

    def clear(self, long: bool = False) -> None:
        """Starts new texts. `long` says whether they will pass the model's `short_context`."""
        self.lengths.zero_()
        if self._long is not None:
            self._long.fill_(long)
        for key, spec in self._specs.items():
            if spec.initial:
                self._states[key].fill_(spec.initial)
            elif spec.kind != "cache":
                self._states[key].zero_()

    def seek(self, positions: sg.Tensor) -> None:
        """Takes the lengths from the caller. Each is the one that the sequence has, or 0 for a new text."""
        self.lengths.copy_(positions)
        for key, spec in self._specs.items():
            if spec.kind == "recurrent":
                goes_on = (positions > 0).reshape(-1, *[1] * len(spec.shape))
                self._states[key].copy_(sg.where(goes_on, self._states[key], spec.initial))

    def snapshot(self) -> Snapshot:
        return {key: self._states[key].clone() for key in self._overwritten}

    def go_back(self, length: int, snapshot: Snapshot | None) -> None:
        """To a start of the text that it holds. Without a snapshot, its rings must still keep that place."""
        self.lengths.fill_(length)
        for key, saved in (snapshot or {}).items():
            self._states[key].copy_(saved)

    def rings_keep(self, length: int, reach: int) -> bool:
        """Whether each ring still has the window before position `length`, once `reach` rows were written."""
        rows = (spec.shape[1] for spec in self._overwritten.values() if spec.kind == "ring")
        return reach <= length + self.capacity.chunk or all(reach <= each for each in rows)

    def adopt(self, source: "Session", length: int) -> None:
        """After `clear`, takes the text of `length` tokens from a session with at least this capacity."""
        self.lengths.fill_(length)
        for key, spec in self._specs.items():
            mine, theirs = self._states[key], source._states[key]
            if spec.kind == "recurrent":
                mine.copy_(theirs)
                continue
            position = max(0, length - mine.shape[2])
            while position < length:
                # Rings of different sizes wrap round at different tokens.
                to, at = position % mine.shape[2], position % theirs.shape[2]
                count = min(length - position, mine.shape[2] - to, theirs.shape[2] - at)
                mine[:, :, to : to + count].copy_(theirs[:, :, at : at + count])
                position += count

    def advance(self, tokens: sg.Tensor, counts: sg.Tensor | None = None) -> sg.Tensor:
        """Appends [sequences, tokens], and gives their hidden states. Each sequence must have room.

        With `counts`, i32 [sequences], the tokens after so many are padding.
        """
        start, size = self.lengths, tokens.shape[1]
        step = Step(
            positions=start[:, None] + self._offsets[:size] if size > 1 else start[:, None],
            context=self.capacity.context,
            long=self._long,
            start=start,
            counts=counts,
            states=tuple({key[1]: self._states[key] for key in block} for block in self._blocks),
        )
        hidden = self.decoder.hidden(tokens, step)
        self.lengths.copy_(start + (size if counts is None else counts))
        return hidden
