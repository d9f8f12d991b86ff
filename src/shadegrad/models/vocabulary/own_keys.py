"""GGUF keys of our own, for the parts of a folder's tokenizer that llama.cpp's keys cannot hold.

llama.cpp's keys lack the normalizer and the flags of added tokens. They have scores in place of
SentencePiece's merges, and at most three stop tokens. Tokens, their roles and templates stay in the usual
keys, which other tools edit.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGUFValueType

from shadegrad.models.formats.gguf_reader import Field
from shadegrad.models.vocabulary.backend import Added
from shadegrad.models.vocabulary.common import Rules, Vocabulary

RULES = "shadegrad.tokenizer.rules"
_MERGES = "shadegrad.tokenizer.merges"
"""The ids of each merge's two parts in turn."""


def fields(source: Vocabulary, size: int) -> dict[str, Field]:
    rules, ids = source.rules, source.rules.model["vocab"]
    known = set(ids.values())
    kept = {
        "normalizer": rules.normalizer,
        "pre_tokenizer": rules.pre_tokenizer,
        "model": {key: value for key, value in rules.model.items() if key not in ("vocab", "merges")},
        "outside_model": [token for token in range(size) if token not in known],
        "added": [[token, *each] for token, each in rules.added.items()],
        "space_prefix": rules.space_prefix,
        "ends": sorted(source.ends),
    }
    found: dict[str, Field] = {RULES: (json.dumps(kept, separators=(",", ":")), GGUFValueType.STRING, None)}
    if not rules.byte_level:
        merges = [ids[part] for pair in rules.model["merges"] for part in pair]
        found[_MERGES] = (merges, GGUFValueType.ARRAY, GGUFValueType.UINT32)
    return found


def read(metadata: Mapping[str, Any], texts: Sequence[str]) -> tuple[Rules, set[int]]:
    """Also gives the tokens that end a turn."""
    kept, byte_level = json.loads(metadata[RULES]), _MERGES not in metadata
    outside = set(kept["outside_model"])
    ids = {text: token for token, text in enumerate(texts) if token not in outside}
    if byte_level:
        merges = [merge.partition(" ")[::2] for merge in metadata["tokenizer.ggml.merges"]]
    else:
        parts = [texts[token] for token in metadata[_MERGES]]
        merges = list(zip(parts[::2], parts[1::2], strict=True))
    rules = Rules(
        model=kept["model"] | {"vocab": ids, "merges": merges},
        added={token: Added(*each) for token, *each in kept["added"]},
        normalizer=kept["normalizer"],
        pre_tokenizer=kept["pre_tokenizer"],
        byte_level=byte_level,
        space_prefix=kept["space_prefix"],
    )
    return rules, set(kept["ends"])
