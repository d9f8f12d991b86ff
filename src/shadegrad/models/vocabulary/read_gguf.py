"""A GGUF file's tokenizer: the one that llama.cpp would build, or the source's if the file keeps that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gguf import TokenType

from shadegrad.core.errors import ModelError
from shadegrad.models.vocabulary import backend, common, own_keys
from shadegrad.models.vocabulary.backend import Added
from shadegrad.models.vocabulary.common import SPACE, Rules, Splitting, Vocabulary
from shadegrad.models.vocabulary.stripping import stripping

TEMPLATE, TOOL_TEMPLATE = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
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
    readers = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _merged_pieces}
    if family not in readers:
        known = ", ".join(readers)
        raise ModelError(f"{name}: the tokenizer model {family!r} is not supported; these are: {known}")
    texts, template = fields.get("tokens"), metadata.get(TEMPLATE) or None
    exact = own_keys.RULES in metadata
    defaults = {"unk": 0, "bos": 1, "eos": 2} if family == "llama" and not exact else {}
    found = {role: fields.token(key, len(texts), defaults.get(role, -1)) for role, key in KEYS.items()}
    named = {role: token for role, token in found.items() if token is not None}
    by_key = {named.get("eos"), *(fields.token(key, len(texts)) for key in _END_KEYS)}
    ends = {token for token in by_key if token is not None}
    if exact:
        rules, stops = own_keys.read(metadata, texts)
    else:
        ids = _ids(fields)
        added = _added(fields, ids, ends, template or "")
        stops = {token for token, each in added.items() if common.is_stop(each)}
        strips = stripping(str(metadata.get("general.name")), (each.content for each in added.values()))
        added = {token: each._replace(rstrip=each.content in strips) for token, each in added.items()}
        rules = replace(readers[family](fields, ids, added), strips_ascii_only=bool(strips))
    # Early files of Gemma 4 say that it has no BOS, and llama.cpp overrules them.
    add_bos = family == "gemma4" or bool(
        fields.get("add_bos_token", family == "llama" or _splitting(fields).whole_words)
    )
    if add_bos and "bos" not in named:
        raise ModelError(f"{name}: text must start with BOS, but tokenizer.ggml.bos_token_id names no token")
    return Vocabulary(
        name=name,
        rules=rules,
        add_bos=add_bos,
        named=named,
        ends=frozenset(ends | stops),
        chat_template=template,
        tool_template=metadata.get(TOOL_TEMPLATE) or None,
    )


def _added(fields: _Fields, ids: dict[str, int], ends: set[int], template: str) -> dict[int, Added]:
    """The added tokens, including stop tokens whose type an old converter lost.

    llama.cpp treats any token with a stop token's text as a control token. But "</s>" or "<EOT>" can be
    ordinary text, so we ask for further evidence.
    """
    kinds, added = fields.per_token("token_type", len(ids), TokenType.NORMAL), {}
    for text, token in ids.items():
        mistyped = text in common.STOP_TEXTS and (
            token in ends or text in template or text.startswith(("<|", "<\uff5c", "<end_of_"))
        )
        if mistyped or kinds[token] in _CONTROL:
            added[token] = Added(text, special=True)
        elif kinds[token] == TokenType.USER_DEFINED:
            added[token] = Added(text)
    return added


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


def _byte_level(fields: _Fields, ids: dict[str, int], added: dict[int, Added]) -> Rules:
    splitting, merges = _splitting(fields), [merge.partition(" ")[::2] for merge in fields.get("merges")]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": splitting.whole_words}
    steps = [backend.splitting(_ascii_case(each)) for each in splitting.patterns]
    # A byte without a token is dropped, and its neighbours do not merge across it.
    if missing := [byte for byte in range(0x80) if common.ALPHABET[byte] not in ids]:
        steps.append(backend.splitting("[{}]".format("".join(f"\\x{x:02x}" for x in missing)), "Removed"))
    return Rules(model, added, None, backend.pre_tokenizers([*steps, backend.byte_level()]), True, False)


def _ascii_case(pattern: str) -> str:
    """To llama.cpp, a letter beyond ASCII has either case, and a combining mark is no part of a word."""
    contraction = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
    pattern = pattern.replace(common.CONTRACTION, contraction)
    return pattern.replace(common.UPPER, r"[\p{L}&&[^a-z]]").replace(common.LOWER, r"[\p{L}&&[^A-Z]]")


def _require_bytes(fields: _Fields, ids: dict[str, int]) -> None:
    if missing := next((each for each in common.BYTE_TOKENS if each not in ids), None):
        raise ModelError(f"{fields.name}: the vocabulary lacks the byte token {missing}")


def _merged_pieces(fields: _Fields, ids: dict[str, int], added: dict[int, Added]) -> Rules:
    """SentencePiece's tokens with a list of merges, which join nothing across the end of a line."""
    _require_bytes(fields, ids)
    merges = [merge.partition(" ")[::2] for merge in fields.get("merges")]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}
    return Rules(model, added, backend.replacing(" ", SPACE), backend.splitting(r"\n+"), False, False)


def _sentence_piece(fields: _Fields, ids: dict[str, int], added: dict[int, Added]) -> Rules:
    """Any two pieces that spell a token may merge, in the order of its score."""
    _require_bytes(fields, ids)
    scores = fields.per_token("scores", len(ids), 0.0)
    # Runs of spaces have equal scores and merge from the left, which is the same as longest first.
    ranked = sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
    merges = [
        (left, right)
        for text in ranked
        for cut in range(len(text) - 1, 0, -1)
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    ]
    space_prefix = bool(fields.get("add_space_prefix", True))
    steps = [{"type": "Prepend", "prepend": SPACE}] * space_prefix + [backend.replacing(" ", SPACE)]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}
    return Rules(model, added, backend.normalizers(steps), None, False, space_prefix)
