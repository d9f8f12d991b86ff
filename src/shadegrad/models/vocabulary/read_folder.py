"""Reads the tokenizer files that transformers saves."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.disk import read_json, read_text
from shadegrad.models.formats.values import Values
from shadegrad.models.vocabulary import backend, tokenizer_json
from shadegrad.models.vocabulary.backend import Added, Json
from shadegrad.models.vocabulary.common import SPACE, Rules, Vocabulary, is_stop, reading

_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_ESSENTIAL = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
PROCESSOR = "processor_config.json"
"""The last place to look for a template. It holds nothing else for a text model."""
_WITH_TEMPLATE = ("chat_template.json", PROCESSOR)
FILES = (*_ESSENTIAL, *_TEMPLATES.values(), "special_tokens_map.json", *_WITH_TEMPLATE)
"""All that is read beside config.json."""
_ROLES = ("bos", "eos", "unk", "pad")


def read(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(f"{folder}: tokenizer.json is missing; transformers' `save_pretrained` writes one")
    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    paths = folder / "generation_config.json", folder / "config.json"
    generation, model = (Values(_optional(each), each) for each in paths)
    sources = [generation, model, model.section("text_config")]
    roles = {role: _text(config[f"{role}_token"]) for role in _ROLES if config.get(f"{role}_token")}
    with reading(path):
        saved = tokenizer_json.read(path)
        added, ids = _number(saved["model"]["vocab"], _added_tokens(saved, config, roles.values()))
        rules, first = _rules(saved, added, config, path), tokenizer_json.first_token(saved)

    named = {role: ids[text] for role, text in roles.items()} | ({} if first is None else {"bos": first})
    listed = {role: _listed(sources, role, set(ids.values())) for role in ("bos", "eos")}
    named = {role: tokens[0] for role, tokens in listed.items() if tokens} | named
    ends = {*listed["eos"], named.get("eos"), *(token for token, each in added.items() if is_stop(each))}
    templates = _templates(folder, config)
    return Vocabulary(
        name=str(folder),
        rules=rules,
        add_bos=first is not None,
        named=named,
        ends=frozenset(token for token in ends if token is not None),
        chat_template=templates.get("default") or None,
        tool_template=templates.get("tool_use") or None,
    )


def has_template(folder: Path) -> bool:
    return bool(_templates(folder, _optional(folder / "tokenizer_config.json")).get("default"))


def essential(folder: Path, absent: list[str]) -> list[str]:
    """The `absent` files that no other file in the folder can replace."""
    wanted = _ESSENTIAL if has_template(folder) else (*_ESSENTIAL, _TEMPLATES["default"])
    return [name for name in absent if name in wanted]


def _rules(saved: Json, added: Mapping[int, Added], config: Json, path: Path) -> Rules:
    normalizer, pre_tokenizer = saved.get("normalizer"), saved.get("pre_tokenizer")
    decoders = backend.steps(saved.get("decoder"))
    byte_level = any(step["type"] == "ByteLevel" for step in decoders)
    if not byte_level and SPACE not in str(decoders):
        kinds = ", ".join(step["type"] for step in decoders) or "none"
        raise ModelError(f"{path}: its decoder ({kinds}) is neither byte-level nor SentencePiece's")
    space_prefix = any(
        step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never" for step in decoders
    )
    # Phi 3 names Llama's class too, but its tokens strip a space that tokenizer.json then puts back.
    strips = any(each.special and each.rstrip for each in added.values())
    if not (byte_level or strips) and str(config.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # transformers lets these two settings overrule tokenizer.json.
        space_prefix = config.get("add_prefix_space") is not False
        scheme = "never" if not space_prefix else "always" if config.get("legacy") else "first"
        normalizer, pre_tokenizer = None, backend.metaspace(SPACE, scheme)
    return Rules(saved["model"], added, normalizer, pre_tokenizer, byte_level, space_prefix)


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _text(entry: Any) -> str:
    return str(entry["content"] if isinstance(entry, dict) else entry)


def _added_tokens(saved: Json, config: Json, roles: Iterable[str]) -> list[Added]:
    """Those of tokenizer.json, and then those that only the settings name."""
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    tokens = {}
    for entry in [*saved.get("added_tokens", ()), *(each for _, each in listed)]:
        flags = {"normalized": not entry.get("special")} | entry
        tokens[entry["content"]] = Added(**{key: flags[key] for key in Added._fields if key in flags})
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    for text in [*roles, *map(_text, filter(None, extra.values() if isinstance(extra, dict) else extra))]:
        tokens.setdefault(text, Added(text, special=True))
    return [each for each in tokens.values() if each.content]


def _number(vocab: Any, tokens: list[Added]) -> tuple[dict[int, Added], dict[str, int]]:
    """The added tokens by id, and every token's id. As in the library, a new token takes the next one."""
    ids = dict(vocab) if isinstance(vocab, dict) else {each[0]: token for token, each in enumerate(vocab)}
    added, following = {}, len(vocab)
    for each in tokens:
        token = ids.setdefault(each.content, following)
        added[token], following = each, max(following, token + 1)
    return added, ids


def _listed(sources: list[Values], role: str, known: set[int]) -> list[int]:
    """The ids of a role in the first configuration that has any."""
    key = f"{role}_token_id"
    for source in sources:
        if (given := source.get(key)) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(isinstance(token, int | float | None) for token in tokens):
                source.refuse(key, "it must be a token's number or a list of them, without quotes")
            return [int(token) for token in tokens if token in known]
    return []


def _templates(folder: Path, config: Json) -> dict[str, str]:
    """By name. Those in files of their own come first."""
    files = {name: read_text(folder / file) for name, file in _TEMPLATES.items() if (folder / file).is_file()}
    if "default" in files:
        return files
    given: Any = config.get("chat_template")
    for name in _WITH_TEMPLATE:
        given = given or _optional(folder / name).get("chat_template")
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    return (given if isinstance(given, dict) else {"default": given}) | files
