"""A long text gets the same tokens in windows as it does whole, and the tokenizer never sees all of it."""

import base64
import itertools
import random

import pytest

from shadegrad.models import long_text
from shadegrad.models.tokenizer import from_gguf
from shadegrad.models.vocabulary.common import BYTE_TOKENS

RANDOM, LENGTH = random.Random(0), 12_000
TEXTS = {
    "english": " ".join(RANDOM.choices(["a", "aab", "1212", "b.\n\n", " "], k=LENGTH // 3)),
    "chinese": "".join(RANDOM.choices("世界你好。", k=LENGTH)),
    "thai": "".join(RANDOM.choices("สวัสดีครับ", k=LENGTH)),
    "base64": base64.b64encode(RANDOM.randbytes(LENGTH)).decode(),
    "digits": "a" + "".join(RANDOM.choices("0123456789", k=LENGTH)),
    "one letter": "b" + "a" * LENGTH,
    "spaces": "b" + " " * LENGTH + "a",
    "special tokens": "a</s>" * (LENGTH // 5),
}
BYTE_LEVEL = [*map(chr, range(0x21, 0x7F)), *map(chr, range(0xA1, 0xAD)), *map(chr, range(0xAE, 0x144))]


def make(family):
    space = "Ġ" if family == "gpt2" else "▁"
    letters = BYTE_LEVEL if family == "gpt2" else [*BYTE_TOKENS, *"▁ab12世界"]
    pairs = [(space, "a"), ("1", "2"), ("a", "b"), ("\xb8", "ĸ") if family == "gpt2" else ("世", "界")]
    pairs += [(each * count,) * 2 for each, count in itertools.product(("a", space), (1, 2, 4, 8))]
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, pairs)]
    fields = {"model": family, "pre": "llama-bpe", "tokens": tokens, "merges": list(map(" ".join, pairs))}
    fields |= {"bos_token_id": 1, "scores": [-float(at) for at in range(len(tokens))]}
    return from_gguf({f"tokenizer.ggml.{key}": value for key, value in fields.items()}, "x.gguf")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(family, name, monkeypatch):
    tokenizer, text, lengths = make(family), TEXTS[name], []

    def encode(part):
        lengths.append(len(part))
        return tokenizer.encode(part, add_special=False)

    whole = tokenizer.encode(text, add_special=False)
    monkeypatch.setattr(long_text, "WINDOW", 1001)
    monkeypatch.setattr(long_text, "OVERLAP", 200)
    assert tokenizer.encode(text, add_special=False) == whole
    assert long_text.encode_in_windows(text, encode).tolist() == whole
    assert max(lengths) < 1300


def test_windows_that_never_agree_grow_to_the_whole_text(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 50)
    monkeypatch.setattr(long_text, "OVERLAP", 16)
    assert long_text.encode_in_windows("a" * 999, lambda part: [len(part)]).tolist() == [999]
