"""What a Gemma 4 config.json says for each of its two kinds of layer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shadegrad.models.families.rope_settings import RopeSettings
from shadegrad.models.families.standard import read_heads
from shadegrad.models.families.windows import FULL
from shadegrad.models.formats.values import Values

_KV_HEADS, _HEAD_SIZE, _OVERRIDES = "num_key_value_heads", "head_dim", "per_layer_config"
_GLOBAL_HEAD_SIZE = 512
_NEVER = 1e30
"""GGUF divides the frequency of a pair that does not rotate by this."""


class Heads(NamedTuple):
    """Of a layer's keys and values."""

    number: int
    size: int


def _heads(config: Values, changes: Values, number: str = _KV_HEADS, size: str = _HEAD_SIZE) -> Heads:
    """The config's own, unless `changes` has others under these keys."""
    keys = {
        "heads": config.whole("num_attention_heads"),
        number: changes.get(number, config.get(_KV_HEADS)),
        size: changes.get(size, config.get(_HEAD_SIZE)),
    }
    return Heads(*read_heads(Values(keys, config.file, changes.prefix), 0, "heads", number, size)[1:])


def heads_by_layer(config: Values, kinds: tuple[str, ...]) -> list[Heads]:
    """Published configs have keys for the global layers. transformers now saves each layer's instead."""
    if _OVERRIDES not in config.values:
        given = {"global_head_dim": config.get("global_head_dim", _GLOBAL_HEAD_SIZE)}
        if config.flag("attention_k_eq_v"):
            given["num_global_key_value_heads"] = config.get("num_global_key_value_heads")
        changes = Values(given, config.file, config.prefix)
        full = _heads(config, changes, "num_global_key_value_heads", "global_head_dim")
        return [full if kind == FULL else _heads(config, config) for kind in kinds]
    found, overrides = [_heads(config, config)] * len(kinds), config.section(_OVERRIDES)
    for key in overrides.values:
        if not (key.isdecimal() and len(key) < 10 and int(key) < len(kinds)):
            config.refuse(_OVERRIDES, f"its keys must number the {len(kinds)} layers from 0")
        changes = overrides.section(key)
        found[int(key)] = _heads(config, changes)
        changes.refuse_unread()
    if len(set(zip(kinds, found, strict=True))) > len(set(kinds)):
        config.refuse(_OVERRIDES, "it must give all layers of one type the same heads")
    return found


def proportional_rope(section: Values, size: int) -> RopeSettings:
    """The frequencies are those of a whole head, but only the first pairs rotate."""
    share, factor = section.number("partial_rotary_factor", 1, 0), section.number("factor", 1)
    if share > 1:
        section.refuse("partial_rotary_factor", "it must be at most 1")
    divisors = np.where(np.arange(size // 2) < share * size // 2, factor, _NEVER).astype(np.float32)
    return with_divisors(RopeSettings(size, section.number("rope_theta", least=2)), tuple(divisors.tolist()))


def with_divisors(rope: RopeSettings, divisors: tuple[float, ...]) -> RopeSettings:
    """Ones are left out, so that equal rotations compare as equal."""
    return replace(rope, divisors=() if set(divisors) == {1} else divisors)
