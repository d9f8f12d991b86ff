"""The one place that calls `tokenizers`.

Its versions 0.23 and 1 share almost no classes, but both load a tokenizer.json of format 1.0. So tokenizers
are put together and changed as that JSON, and compiled last.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import tokenizers

Json = dict[str, Any]


class Added(NamedTuple):
    """A token that is looked for in the text before the rest is split and merged."""

    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Backend(Protocol):
    def encode(self, text: str, /, *, add_special_tokens: bool) -> Any: ...
    def id_to_token(self, token: int, /) -> str | None: ...
    def token_to_id(self, text: str, /) -> int | None: ...


def build(model: Json, added: Mapping[int, Added], **stages: Json | None) -> Backend:
    tokens = [{"id": token, **each._asdict()} for token, each in sorted(added.items())]
    whole = {"version": "1.0", "added_tokens": tokens, **stages, "model": model}
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
    backend: Backend = loaded if tokenizers.__version__.startswith("0.") else loaded.compile()
    return backend


def steps(stage: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer, post-processor or decoder as a flat list."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [each for parts in stage.values() if isinstance(parts, list) for p in parts for each in steps(p)]


def normalizers(parts: Iterable[Json]) -> Json:
    return {"type": "Sequence", "normalizers": list(parts)}


def pre_tokenizers(parts: Iterable[Json]) -> Json:
    return {"type": "Sequence", "pretokenizers": list(parts)}


def replacing(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def splitting(regex: str, behavior: str = "Isolated") -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}


def metaspace(replacement: str, scheme: str, split: bool = False) -> Json:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": scheme, "split": split}


def byte_level(use_regex: bool = False) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": use_regex,
    }
