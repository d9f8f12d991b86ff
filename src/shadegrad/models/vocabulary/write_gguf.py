"""Describes a folder's tokenizer in GGUF's keys."""

import json
from typing import Any, NoReturn

from gguf import GGUFValueType, TokenType

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.gguf_reader import Field
from shadegrad.models.vocabulary import common, stripping
from shadegrad.models.vocabulary.backend import steps
from shadegrad.models.vocabulary.common import SPACE, Vocabulary
from shadegrad.models.vocabulary.read_gguf import KEYS, TEMPLATE, TOOL_TEMPLATE

_SHOWN = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""llama.cpp finds Gemma 4's reasoning and calls in the printed text, and prints no control token."""


def fields(source: Vocabulary, size: int) -> dict[str, Field]:
    model = source.rules.model
    if model.get("type") != "BPE":
        _refuse(source, f"a {model.get('type', 'non-BPE')} tokenizer")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            _refuse(source, f"BPE with {option}")
    texts, kinds = _tokens(source, model, size)
    found: dict[str, Field] = {
        "model": ("gpt2" if source.rules.byte_level else "llama", GGUFValueType.STRING, None),
        "pre": (_pre(source, model) if source.rules.byte_level else "default", GGUFValueType.STRING, None),
        "tokens": (texts, GGUFValueType.ARRAY, GGUFValueType.STRING),
        "token_type": (kinds, GGUFValueType.ARRAY, GGUFValueType.INT32),
        "add_bos_token": (source.add_bos, GGUFValueType.BOOL, None),
        "add_eos_token": (False, GGUFValueType.BOOL, None),
    }
    if not source.rules.byte_level:
        prefix = _space_prefix(source, model)
        found["add_space_prefix"] = (prefix, GGUFValueType.BOOL, None)
        found["scores"] = (_scores(texts, model["merges"]), GGUFValueType.ARRAY, GGUFValueType.FLOAT32)
        if "<turn|>" in texts and source.add_bos and not prefix and _keeps_lines_apart(model["merges"]):
            found["model"] = found["pre"] = ("gemma4", GGUFValueType.STRING, None)
    if found["model"][0] != "llama":
        merges = [" ".join(pair) for pair in model["merges"]]
        found["merges"] = (merges, GGUFValueType.ARRAY, GGUFValueType.STRING)
    for key, token in _named(source, texts).items():
        found[f"{key}_token_id"] = (token, GGUFValueType.UINT32, None)
    result = {f"tokenizer.ggml.{key}": field for key, field in found.items()}
    if source.chat_template:
        result[TEMPLATE] = (source.chat_template, GGUFValueType.STRING, None)
    if source.tool_template:
        result[TOOL_TEMPLATE] = (source.tool_template, GGUFValueType.STRING, None)
        result["tokenizer.chat_templates"] = (["tool_use"], GGUFValueType.ARRAY, GGUFValueType.STRING)
    return result


def model_name(source: Vocabulary, name: str) -> str:
    """`name`, changed if need be so that llama.cpp strips spaces as nearly as it can as the model does."""
    plain = stripping.NAME.sub(r"\1 \2", name)
    marked = name if plain != name else f"{name} (phi3)"
    texts = {*source.rules.model["vocab"], *(each.content for each in source.rules.added.values())}
    if not texts.issuperset(stripping.NEEDED):
        return plain
    return min(plain, marked, key=lambda each: len(_stripped_otherwise(source, each)))


def _stripped_otherwise(source: Vocabulary, name: str) -> set[str]:
    added = source.rules.added.values()
    theirs = stripping.stripping(name, (each.content for each in added))
    return {each.content for each in added if each.lstrip or each.rstrip != (each.content in theirs)}


def notes(source: Vocabulary, written: dict[str, Field]) -> list[str]:
    """Where llama.cpp, given these keys, stops at other tokens than the model, or strips other spaces."""
    texts = written["tokenizer.ggml.tokens"][0]
    keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
    theirs = {texts[written[key][0]] for key in keys if key in written} | set(common.STOP_TEXTS).intersection(
        texts
    )
    if "<|tool_response>" in theirs:
        theirs.discard("</s>")
    ours = {texts[token] for token in source.ends if token < len(texts)}
    stripped = sorted(_stripped_otherwise(source, written["general.name"][0]))
    differences = {
        "also stops at {}, which is plain text in this model": theirs - ours,
        "does not stop at {}": ours - theirs,
        "differs in the spaces that it strips beside tokens such as {}": set(stripped[:3]),
    }
    return [f"llama.cpp {note.format(', '.join(sorted(each)))}" for note, each in differences.items() if each]


def _refuse(source: Vocabulary, what: str) -> NoReturn:
    raise ModelError(f"{source.name}: GGUF cannot describe {what}")


def _tokens(source: Vocabulary, model: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    texts, kinds = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for text, token in model["vocab"].items():
        if token >= size:
            raise ModelError(
                f"{source.name}: the tokenizer has the id {token}, but the model has {size} tokens"
            )
        is_byte = not source.rules.byte_level and text in common.BYTE_TOKENS
        texts[token], kinds[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token, added in source.rules.added.items():
        # Gemma 3's text models have no row for the image token.
        if token >= size:
            continue
        texts[token] = added.content
        if added.special and added.content not in _SHOWN:
            kinds[token] = TokenType.UNKNOWN if added.content == model.get("unk_token") else TokenType.CONTROL
        # llama.cpp would print the marks in a user-defined run of spaces; merges reach it as well.
        elif source.rules.byte_level or SPACE not in added.content or added.content not in model["vocab"]:
            kinds[token] = TokenType.USER_DEFINED
    return texts, [int(kind) for kind in kinds]


def _named(source: Vocabulary, texts: list[str]) -> dict[str, int]:
    named = {KEYS[role]: token for role, token in source.named.items() if token < len(texts)}
    # llama.cpp finds the others by their text.
    others = sorted(token for token in source.ends - {named.get("eos")} if token < len(texts))
    unknown = [token for token in others if texts[token] not in common.STOP_TEXTS]
    turn_ends = [token for token in others if texts[token] in ("<|eot_id|>", "<|im_end|>", "<end_of_turn>")]
    return named | dict(zip(("eot", "eom"), unknown or turn_ends[:1], strict=False))


def _pre(source: Vocabulary, model: dict[str, Any]) -> str:
    # Qwen composes accents first. llama.cpp does not, which matters only for text that is not composed.
    if others := [step["type"] for step in steps(source.rules.normalizer) if step["type"] != "NFC"]:
        _refuse(source, f"the normalizer {others[0]}")
    patterns, cutting = [], steps(source.rules.pre_tokenizer)
    for step in cutting:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(common.DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False} if step is cutting[-1]:
                patterns += [common.GPT2] * step["use_regex"]
            case _:
                _refuse(source, f"the pre-tokenizer {json.dumps(step)}")
    fitting = [each for each in common.SPLITTINGS if each.patterns == tuple(patterns)]
    if not fitting:
        _refuse(source, f"the pre-tokenizer that splits by {patterns}")
    return min(fitting, key=lambda each: each.whole_words != bool(model.get("ignore_merges"))).names[0]


def _space_prefix(source: Vocabulary, model: dict[str, Any]) -> bool:
    """Whether a space goes before the text. Also checks that llama.cpp's other steps match the folder's."""
    if not model.get("byte_fallback") or not common.BYTE_TOKENS.keys() <= model["vocab"].keys():
        _refuse(source, "a SentencePiece vocabulary without a token for every byte")
    prefix = False
    for step in steps(source.rules.normalizer) + steps(source.rules.pre_tokenizer):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefix = True
            case {"type": "Metaspace", "replacement": "\u2581"}:
                if step["split"] and any(right.startswith(SPACE) for _, right in model["merges"]):
                    _refuse(source, "a Metaspace pre-tokenizer that splits tokens apart")
                prefix |= step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                pass
            # Gemma splits at spaces when none is left.
            case {"type": "Split", "pattern": {"String": " "}} if source.rules.normalizer:
                pass
            case _:
                _refuse(source, f"the step {json.dumps(step)}")
    return prefix


def _keeps_lines_apart(merges: list[list[str]]) -> bool:
    """Whether no merge joins a line feed to anything else, and GGUF can spell each."""
    joined = (left + right for left, right in merges)
    return not any(" " in each or ("\n" in each and each.strip("\n")) for each in joined)


def _scores(texts: list[str], merges: list[list[str]]) -> list[float]:
    """The earlier a token's first merge, the higher its score."""
    first: dict[str, int] = {}
    for left, right in merges:
        first.setdefault(left + right, len(first))
    return [float(-first.get(text, len(first))) for text in texts]
