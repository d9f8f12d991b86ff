"""The side of a loaded model that has gradients, for training loops that users write themselves."""

import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.files import as_path
from shadegrad.models.adapters.files import is_gguf_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.adapters.training_record import training_metadata
from shadegrad.models.decoder import Decoder
from shadegrad.models.formats.disk import writing
from shadegrad.models.layers.step import Step
from shadegrad.models.sources.opening import Source
from shadegrad.ops import checks


class Trainable(ABC):
    """A base of `Model`. Generation reads the same adapter as these methods do, but records nothing."""

    _source: Source
    _decoder: Decoder
    _quantize: str | None
    _chat_template: str | None

    @abstractmethod
    def _around(self, decoder: Decoder) -> Self:
        """A model like this one, with its own KV cache."""

    def with_new_adapter(
        self,
        *,
        lora_rank: int = 8,
        lora_alpha: float = 16.0,
        lora_modules: str | Sequence[str] = "attn_q,attn_k,attn_v,attn_o",
        lora_seed: int = 0,
    ) -> Self:
        """A model on the same weights whose only adapter is new, and changes nothing until it is trained."""
        names = [lora_modules] if isinstance(lora_modules, str) else lora_modules
        if not (isinstance(names, Sequence) and all(isinstance(each, str) for each in names)):
            raise ArgumentTypeError(f"lora_modules is {reprlib.repr(lora_modules)}; give names")
        start = initial_weights(
            self._source,
            " ".join(names).lower().replace(",", " ").split(),
            checks.whole("lora_rank", lora_rank, 1, 1024),
            checks.number("lora_alpha", lora_alpha, 1e-6, 1e6),
            checks.whole("lora_seed", lora_seed, 0, 2**64 - 1),
        )
        decoder = self._decoder.without_adapter()
        decoder.adapter = Lora(start, decoder.device)
        return self._around(decoder)

    def without_adapter(self) -> Self:
        """The base model, on the same weights."""
        return self._around(self._decoder.without_adapter())

    def parameters(self) -> list[sg.Tensor]:
        """For an optimiser: one tensor, of which all the adapter's matrices are views."""
        return [self._adapter("parameters").parameters]

    def hidden(self, tokens: Any, *, recompute: bool = False) -> sg.Tensor:
        """What the head reads, [..., tokens, width], for ids [tokens] or [batch, tokens] padded at the end.

        With `recompute`, only each layer's input is kept for the backward pass.
        """
        ids, described = self._ids("hidden: tokens", tokens), self._decoder.description
        if ids.ndim not in (1, 2) or not ids.size:
            raise ArgumentError(f"hidden: tokens has shape {ids.shape}; give [tokens] or [batch, tokens]")
        rows = ids if ids.ndim == 2 else ids[None]
        count, length = rows.shape
        positions = sg.arange(length, device=rows.device).broadcast_to(rows.shape)
        is_long = described.short_context is not None and length > described.short_context
        long = sg.ones((count, 1), "bool", device=rows.device) if is_long else None
        hidden = self._tracked.hidden(
            rows, Step(positions, length, long), checks.flag("recompute", recompute)
        )
        return hidden if ids.ndim == 2 else hidden[0]

    def head(self, hidden: sg.Tensor) -> sg.Tensor:
        """The logits of hidden states, [..., vocabulary]."""
        return self._tracked.logits(hidden)

    def log_probs(self, hidden: sg.Tensor, targets: Any) -> sg.Tensor:
        """Of the target at each hidden state, with no logits held. A target of -100 gives 0."""
        ids = self._ids("log_probs: targets", targets)
        return -self._tracked.cross_entropy(hidden, ids, reduction="none")

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """As a GGUF file if the name ends in `.gguf`, and otherwise as a PEFT folder."""
        weights, target = self._adapter("save_adapter").weights(), as_path("save_adapter: path", path)
        if not np.isfinite(weights.flat()).all():
            raise ArgumentError("save_adapter: the adapter is not finite; train at a lower learning rate")
        metadata = training_metadata(self._quantize, self._chat_template)
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        if target.suffix.lower() != ".gguf":
            if (target / "config.json").exists():
                raise ArgumentError(f"save_adapter: {target} holds a model; write somewhere else")
            write_peft_adapter(weights, self._source, target, metadata)
        elif target.is_file() and target.stat().st_size and not is_gguf_adapter(target):
            raise ArgumentError(f"save_adapter: the file {target} is not an adapter; write somewhere else")
        else:
            write_gguf_adapter(weights, self._source, target, metadata)

    @cached_property
    def _tracked(self) -> Decoder:
        decoder = copy(self._decoder)
        decoder.adapter = decoder.adapter and decoder.adapter.tracked()
        return decoder

    def _adapter(self, call: str) -> Lora:
        if self._tracked.adapter is None:
            raise ArgumentError(
                f"{call}: this model has no adapter; load it with lora=, or use the model that "
                "with_new_adapter() returns"
            )
        return self._tracked.adapter

    def _ids(self, what: str, given: Any) -> sg.Tensor:
        if isinstance(given, str):
            raise ArgumentTypeError(f"{what} is text; give the ids from model.tokenizer")
        ids = given if isinstance(given, sg.Tensor) else sg.tensor(given, device=self._decoder.device)
        if ids.size and ids.dtype != "i32":
            raise ArgumentTypeError(f"{what} has the type {ids.dtype}; give token ids")
        return ids
