"""RoPE's settings, as config.json and GGUF hold them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.core.errors import ModelError
from shadegrad.models.families.family import Departure, Header
from shadegrad.models.families.windows import FULL, MAX_LENGTH, SLIDING
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.formats.values import Values
from shadegrad.models.layers.rope import Rope
from shadegrad.ops.frequencies import llama3_frequencies, rope_frequencies, yarn_frequencies, yarn_gain

DIVISORS = "rope_freqs.weight"
_OWN_ROUNDING = "shadegrad.rope.yarn_truncate"
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeSettings:
    dims: int
    """How many elements of a head rotate."""
    base: float
    scaling: Literal["none", "linear", "yarn"] = "none"
    factor: float = 1.0
    original_context: int = 0
    betas: tuple[float, float] = (32.0, 1.0)
    round_ends: bool = True
    gain: float = 1.0
    """On top of YaRN's own."""
    divisors: tuple[float, ...] = ()
    """One for each frequency, which is how GGUF holds Llama 3's scaling."""

    def rope(self, interleaved: bool = False) -> Rope:
        frequencies, gain = rope_frequencies(self.dims, self.base) / self.factor, 1.0
        if self.scaling == "yarn":
            frequencies, gain = yarn_frequencies(
                self.dims,
                self.base,
                factor=self.factor,
                original_context=self.original_context,
                beta_fast=self.betas[0],
                beta_slow=self.betas[1],
                round_ends=self.round_ends,
            )
        divided = frequencies / np.array(self.divisors or 1.0)
        return Rope(tuple(divided.tolist()), gain * self.gain, interleaved)

    def gguf_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"rope.dimension_count": self.dims, "rope.freq_base": self.base}
        if self.scaling != "none":
            keys |= {"rope.scaling.type": self.scaling, "rope.scaling.factor": self.factor}
        if self.scaling == "yarn":
            keys["rope.scaling.original_context_length"] = self.original_context
            keys["rope.scaling.yarn_beta_fast"], keys["rope.scaling.yarn_beta_slow"] = self.betas
        if self.gain != 1:
            keys["rope.scaling.attn_factor"] = self.gain
        return keys

    def departures(self) -> Iterator[Departure]:
        if not self.round_ends:
            note = "shadegrad keeps the ends of this model's YaRN ramp, but llama.cpp rounds them"
            yield Departure(note, {_OWN_ROUNDING: False})
        if self.betas != RopeSettings.betas:
            yield Departure("llama.cpp needs --yarn-beta-fast {:g} --yarn-beta-slow {:g}".format(*self.betas))


def _betas(values: Values, fast: str, slow: str) -> tuple[float, float]:
    """Zero stands for the default."""
    least = values.number(slow, least=1e-6) if values.get(slow) else 1.0
    return (32.0 if values.get(fast) == 0 else values.number(fast, 32.0, least)), least


def rope_section(config: Values) -> Values:
    """The one section for all layers, under the name that transformers 4 or 5 gives it."""
    old = config.section("rope_scaling")
    given = old if old.values else config.section("rope_parameters")
    given.refuse_set((FULL, SLIDING))
    return given


def with_original_context(section: Values, config: Values) -> Values:
    """The key counts for more outside the section than inside it."""
    original = config.get(_ORIGINAL)
    return (
        Values({**section.values, _ORIGINAL: original}, section.file, section.prefix) if original else section
    )


def rope_from_config(section: Values, base: float, dims: int, context: int) -> RopeSettings:
    """`base` counts unless the section has its own."""
    key = "rope_type" if section.get("rope_type") else "type"
    kind = section.choice(key, ("default", "linear", "llama3", "yarn"), "default")
    plain = RopeSettings(dims, section.number("rope_theta", base, 2))
    if kind == "default" or (kind == "linear" and section.number("factor") == 1):
        return plain
    if kind == "linear":
        return replace(plain, scaling="linear", factor=section.number("factor"))
    original = section.whole(_ORIGINAL, context, MAX_LENGTH)
    return _yarn(section, plain, original, context) if kind == "yarn" else _llama3(section, plain, original)


def _yarn(section: Values, plain: RopeSettings, original: int, context: int) -> RopeSettings:
    factor = section.number("factor", context / original, 1)
    gain = partial(yarn_gain, factor)
    above, below = section.number("mscale", 0, 0), section.number("mscale_all_dim", 0, 0)
    wanted = section.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    return replace(
        plain,
        scaling="yarn",
        factor=factor,
        original_context=original,
        betas=_betas(section, "beta_fast", "beta_slow"),
        round_ends=section.flag("truncate", True),
        gain=wanted / gain(1),
    )


def _llama3(section: Values, plain: RopeSettings, original: int) -> RopeSettings:
    low = section.number("low_freq_factor")
    scaled = llama3_frequencies(
        plain.dims,
        plain.base,
        factor=section.number("factor", least=1),
        low_frequency_factor=low,
        high_frequency_factor=section.number("high_freq_factor", least=low),
        original_context=original,
    )
    return replace(plain, divisors=tuple((rope_frequencies(plain.dims, plain.base) / scaled).tolist()))


def rope_from_gguf(header: Header, dims: int, context: int) -> RopeSettings:
    keys = header.keys
    scaling = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor_key = "rope.scaling.factor" if keys.get("rope.scaling.factor") else "rope.scale_linear"
    factor = keys.number(factor_key) if keys.get(factor_key) and scaling != "none" else 1.0
    base, gain = keys.number("rope.freq_base", 1e4, 2), keys.number("rope.scaling.attn_factor", 1.0)
    rope = RopeSettings(dims, base, "linear" if factor != 1 else "none", factor, gain=gain)
    if scaling != "yarn":
        return rope
    if factor < 1:
        keys.refuse(factor_key, "YaRN needs at least 1")
    return replace(
        rope,
        scaling="yarn",
        original_context=keys.whole("rope.scaling.original_context_length", 0, MAX_LENGTH, 0) or context,
        betas=_betas(keys, "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
        round_ends=header.all_keys.flag(_OWN_ROUNDING, True),
    )


def read_divisors(header: Header, dims: int, name: str = DIVISORS) -> tuple[float, ...]:
    """None if the file has no such tensor."""
    if (stored := header.tensors.get(name)) is None:
        return ()
    if stored[:2] != (F32, (dims // 2,)) or not np.all((stored.read() > 0) & np.isfinite(stored.read())):
        raise ModelError(f"{header.keys.file}: {name} must hold {dims // 2} positive f32 numbers")
    return tuple(stored.read().tolist())


def stored_divisors(divisors: tuple[float, ...]) -> Stored:
    return Stored(F32, (len(divisors),), lambda: np.array(divisors, np.float32))
