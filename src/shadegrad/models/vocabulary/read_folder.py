"""Reads the tokenizer files that transformers saves."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.disk import read_json, read_text
from shadegrad.models.vocabulary.common import SPACE, STOP_TEXTS, Vocabulary, reading

_TEMPLATE = "chat_template.jinja"
_ESSENTIAL = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
FILES = (*_ESSENTIAL, _TEMPLATE, "special_tokens_map.json", "chat_template.json")
"""All that is read beside config.json."""
_ROLES = ("bos", "eos", "unk", "pad")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(f"{folder}: tokenizer.json is missing; transformers' `save_pretrained` writes one")
    with reading(path):
        backend = tokenizers.Tokenizer.from_str(read_text(path))
    backend.no_truncation()
    backend.no_padding()
    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    model, generation = _optional(folder / "config.json"), _optional(folder / "generation_config.json")
    sources = [generation, model, model.get("text_config") or {}]

    named = _add_tokens(backend, config)
    sample = backend.encode("a")
    add_bos = sample.sequence_ids[:1] == [None]
    if add_bos:
        named["bos"] = sample.ids[0]
    backend.post_processor = None
    for role in ("bos", "eos"):
        if listed := _listed(backend, sources, role):
            named.setdefault(role, listed[0])
    ends = {*_listed(backend, sources, "eos"), *([named["eos"]] if "eos" in named else [])}
    for token, added in backend.get_added_tokens_decoder().items():
        # Gemma has "</s>" as a tag of HTML.
        if added.content in STOP_TEXTS and (added.special or added.content != "</s>"):
            ends.add(token)

    decoders = steps(backend.decoder)
    byte_level = any(step["type"] == "ByteLevel" for step in decoders)
    if not byte_level and SPACE not in str(decoders):
        kinds = ", ".join(step["type"] for step in decoders) or "none"
        raise ModelError(f"{path}: its decoder ({kinds}) is neither byte-level nor SentencePiece's")
    space_prefix = any(
        step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never" for step in decoders
    )
    if not byte_level and str(config.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # transformers lets these two settings overrule tokenizer.json.
        space_prefix = config.get("add_prefix_space") is not False
        scheme = "never" if not space_prefix else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    return Vocabulary(
        name=str(folder),
        backend=backend,
        byte_level=byte_level,
        space_prefix=space_prefix,
        add_bos=add_bos,
        named=named,
        ends=frozenset(ends),
        chat_template=_chat_template(folder, config),
    )


def essential(folder: Path, absent: list[str]) -> list[str]:
    """Those of the `absent` files for which nothing in the folder stands in."""
    has_template = _chat_template(folder, _optional(folder / "tokenizer_config.json"))
    return [name for name in absent if name in _ESSENTIAL or (name == _TEMPLATE and not has_template)]


def steps(stage: Any) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or decoder as a flat list, in the words of tokenizer.json."""

    def flat(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        return [each for parts in step.values() if isinstance(parts, list) for p in parts for each in flat(p)]

    return [] if stage is None else flat(json.loads(stage.__getstate__()))


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _add_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, int]:
    """Adds the tokens that only the settings name, and gives the ids of those with a role."""
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens(
        [AddedToken(each["content"], **{f: each[f] for f in _FLAGS if f in each}) for _, each in listed]
    )

    def text(entry: Any) -> str:
        return str(entry["content"] if isinstance(entry, dict) else entry)

    roles = {role: text(config[f"{role}_token"]) for role in _ROLES if config.get(f"{role}_token")}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    wanted = [*roles.values(), *map(text, extra.values() if isinstance(extra, dict) else extra)]
    backend.add_special_tokens([each for each in wanted if each not in known])
    return {role: token for role, each in roles.items() if (token := backend.token_to_id(each)) is not None}


def _listed(backend: tokenizers.Tokenizer, sources: list[dict[str, Any]], role: str) -> list[int]:
    """The ids of a role in the first configuration that has any."""
    given: Any = next(
        (each for source in sources if (each := source.get(f"{role}_token_id")) is not None), []
    )
    tokens = given if isinstance(given, list) else [given]
    return [token for token in tokens if token >= 0 and backend.id_to_token(token) is not None]


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / _TEMPLATE).is_file():
        return read_text(path) or None
    template = config.get("chat_template") or _optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    return (template.get("default") if isinstance(template, dict) else template) or None
