"""Builds from a GGUF file's metadata the tokenizer that llama.cpp would."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from shadegrad.core.errors import ModelError
from shadegrad.models.vocabulary import common
from shadegrad.models.vocabulary.common import SPACE, Splitting, Vocabulary

LONGEST_TOKEN = 1024
KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""GGUF's word for each named token."""
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)


class _Fields:
    """The `tokenizer.ggml.` keys, checked as they are read."""

    def __init__(self, fields: Mapping[str, Any], name: str) -> None:
        self._fields, self.name = fields, name

    def get(self, key: str, default: Any = None) -> Any:
        value = self._fields.get(f"tokenizer.ggml.{key}", default)
        if value is None:
            raise ModelError(f"{self.name}: tokenizer.ggml.{key} is missing, so text cannot be tokenized")
        return value

    def per_token(self, key: str, count: int, default: float) -> Sequence[Any]:
        values: Sequence[Any] = self.get(key, [default] * count)
        if len(values) < count:
            raise ModelError(
                f"{self.name}: tokenizer.ggml.{key} has {len(values)} entries for {count} tokens"
            )
        return values

    def token(self, key: str, count: int, default: int = -1) -> int | None:
        """Some converters write -1, as an unsigned number, for a token that does not exist."""
        given = int(self.get(f"{key}_token_id", default))
        return next((each for each in (given, default) if 0 <= each < count), None)


def read(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    fields = _Fields(metadata, name)
    family = fields.get("model")
    if family not in ("gpt2", "llama"):
        raise ModelError(f"{name}: the tokenizer model {family!r} is not supported; 'gpt2' and 'llama' are")
    ids = _ids(fields)
    count = len(ids)
    if family == "gpt2":
        splitting = _splitting(fields)
        backend = _byte_level(fields, ids, splitting)
        space_prefix, add_bos, defaults = False, splitting.whole_words, {}
    else:
        space_prefix, add_bos = bool(fields.get("add_space_prefix", True)), True
        defaults = {"unk": 0, "bos": 1, "eos": 2}
        backend = _sentence_piece(fields, ids, space_prefix)
    found = {role: fields.token(key, count, defaults.get(role, -1)) for role, key in KEYS.items()}
    named = {role: token for role, token in found.items() if token is not None}
    add_bos = bool(fields.get("add_bos_token", add_bos))
    if add_bos and "bos" not in named:
        raise ModelError(f"{name}: text must start with BOS, but tokenizer.ggml.bos_token_id names no token")

    stops = {ids[text] for text in common.STOP_TEXTS if text in ids}
    kinds = fields.per_token("token_type", count, TokenType.NORMAL)
    whole = {*_CONTROL, TokenType.USER_DEFINED}
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=kinds[token] in _CONTROL or token in stops)
            for text, token in ids.items()
            if kinds[token] in whole or token in stops
        ]
    )
    ends = {*stops, named.get("eos"), *(fields.token(key, count) for key in _END_KEYS)}
    template = metadata.get("tokenizer.chat_template") or None
    return Vocabulary(
        name=name,
        backend=backend,
        byte_level=family == "gpt2",
        space_prefix=space_prefix,
        add_bos=add_bos,
        named=named,
        ends=frozenset(token for token in ends if token is not None),
        chat_template=template,
    )


def _ids(fields: _Fields) -> dict[str, int]:
    texts = fields.get("tokens")
    ids = {text or f"[EMPTY_{token}]": token for token, text in enumerate(texts)}
    if len(ids) < len(texts):
        twice = next(text for token, text in enumerate(texts) if ids.get(text, token) != token)
        raise ModelError(f"{fields.name}: the vocabulary has the token {twice!r} twice")
    if (longest := max(map(len, ids))) > LONGEST_TOKEN:
        raise ModelError(f"{fields.name}: a token has {longest} characters; the limit is {LONGEST_TOKEN}")
    return ids


def _splitting(fields: _Fields) -> Splitting:
    pre = fields.get("pre")
    for splitting in common.SPLITTINGS:
        if pre in splitting.names:
            return splitting
    known = ", ".join(each.names[0] for each in common.SPLITTINGS)
    raise ModelError(f"{fields.name}: the pre-tokenizer {pre!r} is not supported; these are: {known}")


def _byte_level(fields: _Fields, ids: dict[str, int], splitting: Splitting) -> tokenizers.Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in fields.get("merges")]
    # The library panics, rather than raises, on some merges that make no token.
    if unknown := next((pair for pair in merges if pair[0] + pair[1] not in ids), None):
        raise ModelError(f"{fields.name}: the merge {' '.join(unknown)!r} makes no token of the vocabulary")
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    steps: list[Any] = [
        pre_tokenizers.Split(Regex(_ascii_case(each)), "isolated") for each in splitting.patterns
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    # A byte without a token is dropped, and its neighbours do not merge across it.
    if missing := "".join(each for each in pre_tokenizers.ByteLevel.alphabet() if each not in ids):
        steps.append(pre_tokenizers.Split(Regex(f"[{re.escape(missing)}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def _ascii_case(pattern: str) -> str:
    """To llama.cpp, a letter beyond ASCII has either case, and a combining mark is no part of a word."""
    contraction = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
    pattern = pattern.replace(common.CONTRACTION, contraction)
    return pattern.replace(common.UPPER, r"[\p{L}&&[^a-z]]").replace(common.LOWER, r"[\p{L}&&[^A-Z]]")


def _sentence_piece(fields: _Fields, ids: dict[str, int], space_prefix: bool) -> tokenizers.Tokenizer:
    """Any two pieces that spell a token may merge, in the order of its score."""
    if missing := next((each for each in common.BYTE_TOKENS if each not in ids), None):
        raise ModelError(f"{fields.name}: the vocabulary lacks the byte token {missing}")
    scores = fields.per_token("scores", len(ids), 0.0)
    # Equal scores, which runs of spaces have, merge from the left: there the longest piece has grown.
    ranked = sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
    merges = [
        (left, right)
        for text in ranked
        for cut in range(len(text) - 1, 0, -1)
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    ]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return backend
