"""What the rest of shadegrad asks of a family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.core.view import Shape
from shadegrad.models.description import Description
from shadegrad.models.families.names import BLOCK_PARTS, OUTER_PARTS, Layout, Recipe, part_of, split_name
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.formats.values import Values

_BUFFER = re.compile(r"\.rotary_emb\.|\.(k|v|kv)_scale$|\._extra_state$")
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Header(NamedTuple):
    """A GGUF file, as a family reads it."""

    keys: Values
    """Those that start with the architecture's name, without it."""
    all_keys: Values
    tensors: Tensors
    """By the file's names."""


class Departure(NamedTuple):
    """Where llama.cpp's reading of a file that we write departs from the model."""

    note: str
    keys: Mapping[str, Any] = _NOTHING
    """Keys of our own, with which shadegrad still reads the model exactly."""


class UnwritableError(Exception):
    """Says why GGUF cannot hold a model."""


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """A subclass is a family, and an instance holds the hyperparameters of one model.

    Our tensors have GGUF's layout, and its names except for `gguf_parts`.
    """

    architecture: ClassVar[str]
    """As GGUF names it."""
    model_types: ClassVar[Mapping[str, Mapping[str, Any]]]
    """For each `model_type` in config.json, what transformers assumes for the keys that are left out."""
    wrappers: ClassVar[Mapping[str, tuple[str, ...]]] = _NOTHING
    """Multimodal model types, and the types that their `text_config` may have. The first is the default."""
    multimodal_prefix: ClassVar[str] = "model.language_model."
    """What comes before the layers when `AutoModelForCausalLM` loads a multimodal checkpoint."""
    quant_methods: ClassVar[tuple[str, ...]] = ()
    """Those of a `quantization_config` that `recipe` can read."""
    standard_code: ClassVar[str] = ""
    """The class that its makers name in `auto_map`, which computes what transformers' own class does."""

    parts: ClassVar[Mapping[str, str]] = BLOCK_PARTS
    """transformers' module for each part of a block. A key with its ending, such as `ssm_dt.bias`, gives
    the tensor's whole name instead."""
    outer_parts: ClassVar[Mapping[str, str]] = OUTER_PARTS
    gguf_parts: ClassVar[Mapping[str, str]] = _NOTHING
    """The parts that GGUF files call by another name."""
    norm_offset: ClassVar[float] = 0.0
    """transformers adds this to the weights of norms at run time. In GGUF files it is already added."""
    gguf_needs_head: ClassVar[bool] = False
    """Whether llama.cpp needs `output.weight` even where the head is tied."""
    gguf_recomputed: ClassVar[tuple[str, ...]] = ()
    """The keys that are not copied from one GGUF file to another, as they may not fit what `file_tensors`
    keeps. They come from `gguf_keys`, or are dropped."""

    @classmethod
    def variant(cls, config: Values) -> "type[Family]":
        """The family that reads this config, where one `model_type` covers several."""
        return cls

    @classmethod
    @abstractmethod
    def from_config(cls, config: Values) -> Self:
        """From the text model's config, with its `model_type` and its defaults filled in."""

    @classmethod
    @abstractmethod
    def from_gguf(cls, header: Header) -> Self:
        """As llama.cpp reads the file."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def gguf_keys(self) -> dict[str, Any]:
        """As many settings as llama.cpp has keys for, without the architecture's name in front."""

    def gguf_tensors(self) -> dict[str, Stored]:
        """The settings that GGUF holds as tensors. `from_gguf` reads them, and they are no weights."""
        return {}

    def for_gguf(self, tensors: Tensors) -> tuple[Self, Tensors]:
        """The same model, with a setting that GGUF lacks folded into the weights."""
        return self, tensors

    def departures(self, kept: Self) -> Iterator[Departure]:
        """`kept` is what `from_gguf` makes of our keys. Any difference that is left refuses the model."""
        return iter(())

    @classmethod
    def is_tied(cls, outer: Values, config: Values) -> bool:
        """`outer` is the whole config.json, which is also `config` unless the model is multimodal."""
        defaults = cls.model_types.get(config.get("model_type"), {})
        return outer.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False))

    @property
    def is_multimodal(self) -> bool:
        """Whether transformers has a model of these sizes inside a multimodal one, which no GGUF key says."""
        return False

    def gguf_name(self, name: str) -> str:
        part = part_of(name)
        return name.replace(part, self.gguf_parts.get(part, part), 1)

    def transformers_name(self, name: str) -> str:
        """ "model.layers.0.self_attn.q_proj" for "blk.0.attn_q". An ending such as ".weight" is kept."""
        index, part, ending = split_name(name)
        parts, prefix = (self.outer_parts, "") if index is None else (self.parts, f"model.layers.{index}.")
        return prefix + (parts.get(part + ending) or parts[part] + ending)

    def layout(self, name: str, shape: Shape) -> Layout:
        """Where transformers keeps our tensor of this name and shape. Adapters follow it too."""
        return Layout(self.transformers_name(name))

    def recipe(self, name: str, shape: Shape, found: Tensors) -> Recipe:
        """Override it only for a change of values, which no adapter could follow."""
        layout, matrix = self.layout(name, shape), len(shape) > 1 and not name.endswith(".bias")
        recipe = Recipe({layout.name: layout.their_shape(shape, matrix)}, partial(layout.ours, matrix=matrix))
        if self.norm_offset and "_norm" in part_of(name):
            return recipe.then(lambda weight: weight.astype(np.float32) + self.norm_offset, F32)
        return recipe

    def is_weight(self, name: str) -> bool:
        """For transformers' name in the text model. Other heads and towers, and its buffers, are not."""
        modules = ("model.layers", *self.outer_parts.values())
        return f"{name}.".startswith(tuple(f"{each}." for each in modules)) and not _BUFFER.search(name)

    def unused_tensors(self) -> set[str]:
        """Our names for weights that files may hold though nothing reads them. So may their adapters."""
        return set()

    def folder_tensors(self, found: Tensors) -> Tensors:
        """A folder's tensors as `recipe` expects them. Any that no recipe takes refuses the model."""
        return found

    def file_tensors(self, found: Tensors) -> Tensors:
        """A GGUF file's weights, by its names. Any that the description lacks refuses the model."""
        settings = self.gguf_tensors()
        return {name: stored for name, stored in found.items() if name not in settings}
