"""What a vocabulary is, wherever it came from, and the names that GGUF gives to its parts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from shadegrad.core.errors import ModelError
from shadegrad.models.vocabulary.backend import Added, Json

SPACE = "\u2581"
"""How SentencePiece writes a space."""
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
ALPHABET = "".join(chr(0x100 + _UNPRINTABLE.index(x) if x in _UNPRINTABLE else x) for x in range(256))
"""GPT-2's letter for each byte: Latin-1, with other letters in place of the unprintable ones."""

# llama.cpp ends generation at tokens with these texts, whatever the file says.
STOP_TEXTS = (
    *("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|return|>", "<|call|>", "<|eom_id|>", "<|end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "_<EOT>", "<end_of_utterance>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)


def is_stop(token: Added) -> bool:
    """Whether an added token ends a turn by its text alone. Gemma has "</s>" as a tag of HTML."""
    return token.content in STOP_TEXTS and (token.special or token.content != "</s>")


@dataclass(frozen=True)
class Rules:
    """How text becomes ids, in the terms of tokenizer.json."""

    model: Json
    added: Mapping[int, Added]
    normalizer: Json | None
    pre_tokenizer: Json | None
    byte_level: bool
    """Tokens spell bytes in GPT-2's alphabet; otherwise they are SentencePiece's."""
    space_prefix: bool
    """A space goes before the text, and decoding drops it."""
    strips_ascii_only: bool = False
    """Tokens that swallow spaces leave those beyond ASCII, as in llama.cpp."""

    def __post_init__(self) -> None:
        # The library panics, rather than raises, on some merges that make no token.
        ids, skipped = self.model["vocab"], len(self.model.get("continuing_subword_prefix") or "")
        for left, right in self.model.get("merges", ()):
            if left + right[skipped:] not in ids:
                raise ValueError(f"the merge {f'{left} {right}'!r} makes no token of the vocabulary")


@dataclass(frozen=True)
class Vocabulary:
    name: str
    rules: Rules
    add_bos: bool
    named: Mapping[str, int]
    """Ids by "bos", "eos", "unk" and "pad", for those that exist."""
    ends: frozenset[int]
    """The tokens that end a turn."""
    chat_template: str | None
    tool_template: str | None
    """For conversations with tools, where the model has a separate one."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the file in any failure: `tokenizers` raises plain `Exception`, and JSON may hold any shape."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{name}: the tokenizer is damaged ({type(error).__name__}: {error})") from error


@dataclass(frozen=True)
class Splitting:
    """How byte-level BPE cuts text into words before it merges."""

    names: tuple[str, ...]
    """Values of `tokenizer.ggml.pre`. The first is the one to write."""
    patterns: tuple[str, ...]
    """As tokenizer.json has them."""
    whole_words: bool = False
    """A word in the vocabulary is taken without merging, and BOS is added unless the file says not to."""


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, marks: str = "") -> tuple[str]:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return (rf"{CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}",)


def _cased_words(digits: str, ending: str) -> tuple[str]:
    words = f"{_LEAD}{UPPER}*{LOWER}+{ending}|{_LEAD}{UPPER}+{LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


SPLITTINGS = (
    Splitting(
        (
            "gpt-2",
            "phi-2",
            "mpt",
            "olmo",
            "jais",
            "gigachat",
            "mellum",
            "trillion",
            "exaone4",
            "granite-docling",
        ),
        (GPT2,),
    ),
    Splitting(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (DIGIT, GPT2)
    ),
    Splitting(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "pixtral"), _words(DIGIT + "{1,3}"), True
    ),
    Splitting(("dbrx", "smaug-bpe"), _words(DIGIT + "{1,3}")),
    Splitting(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "kormo"), _words(DIGIT)),
    Splitting(("qwen35",), _words(DIGIT, r"\p{M}")),
    Splitting(("gpt-4o", "llama4", "minimax-m2"), _cased_words(DIGIT + "{1,3}", CONTRACTION + "?")),
    Splitting(("tekken",), _cased_words(DIGIT, ""), True),
)
