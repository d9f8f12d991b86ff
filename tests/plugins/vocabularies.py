"""Small trained vocabularies of each kind, and llama.cpp and transformers as their judges."""

import importlib
import json
import random
import re
from functools import cache

import tokenizers
from model_fixtures import BYTE_LEVEL as GPT2_STAGE
from model_fixtures import added_token, tokenizer_json

from shadegrad.models.tokenizer import from_folder, from_gguf
from shadegrad.models.vocabulary import backend, read_folder
from shadegrad.models.vocabulary import write_gguf as vocabulary_keys
from shadegrad.models.vocabulary.common import ALPHABET, BYTE_TOKENS, SPLITTINGS

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WORDS = (
    "the The THE quick camelCase it's WE'LL i'Re don't café CAFÉ Éa aÉ naïve Straße Привет мир "
    "中文 日本語 한국어 ǅ ʰ 0 7 42 1234567 3.14 ٣٤ ½ ² 😀 👍🏽 👨\u200d👩\u200d👧 € … — ¿ "
    "def f(x): {} [] == -> // /* */ ; ! !!! \\ \" ' _ < > | <| |> </ s> "
)
BITS = [
    *WORDS.split(),
    *[" "] * 25,
    *("  ", "    ", " " * 21, "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\u2028", "\x04", "\x85"),
    *("\ufdd0\ufdd1", "\ufdd0"),
]
MARKS = ["e\u0301", "हिन्दी", "❤\ufe0f"]
BYTE_LEVEL = {each.names[0]: each for each in SPLITTINGS}
PIECES = ["prepend", "metaspace", "gemma"]


def texts(seed, count, extra=()):
    rng, bits = random.Random(seed), [*BITS, *extra]
    return ["".join(rng.choices(bits, k=rng.randint(0, 14))) for _ in range(count)]


def learn_merges(corpus, tokens, count):
    """Joins frequent neighbours, also across words, so that a wrong split shows. One letter is one token."""
    rng, merges, letters = random.Random(0), [], {each: chr(0x100 + at) for at, each in enumerate(tokens)}
    text = "\0".join("".join(map(letters.get, each)) for each in corpus)
    while len(merges) < count:
        pair = max((text[at : at + 2] for at in rng.choices(range(len(text) - 1), k=4)), key=text.count)
        if "\0" not in pair:
            left, right = (tokens[ord(each) - 0x100] for each in pair)
            if left + right not in tokens:
                text = text.replace(pair, chr(0x100 + len(tokens)))
                merges.append([left, right])
                tokens.append(left + right)
    return merges


def train(family):
    return json.loads(trained_json(family))


@cache
def trained_json(family):
    """A small tokenizer.json with the structure that this family has."""
    # Without emoji, so that they fall back on bytes.
    corpus = [each for each in texts(0, 500, MARKS) if max(each + " ") < "😀"]
    if family in BYTE_LEVEL:
        corpus, letters = [[ALPHABET[byte] for byte in each.encode()] for each in corpus], sorted(ALPHABET)
        cutting = [{"type": "Digits", "individual_digits": True}] * (family == "smollm") + [GPT2_STAGE]
        if family not in ("gpt-2", "smollm"):
            cutting = [backend.splitting(BYTE_LEVEL[family].patterns[0]), backend.byte_level()]
        stages = {"pre_tokenizer": backend.pre_tokenizers(cutting), "decoder": GPT2_STAGE}
        options = {"ignore_merges": BYTE_LEVEL[family].whole_words}
    else:
        corpus = [each.replace(" ", "▁") for each in corpus]
        if family == "gemma4":
            corpus, family = [line for each in corpus for line in re.split("(\n+)", each)], "gemma"
        letters, stages = [*sorted(set("".join(corpus))), *BYTE_TOKENS], piece_stages(family)
        options = {"unk_token": "<unk>", "byte_fallback": True}
    tokens = [*SPECIAL, *letters]
    merges = learn_merges(corpus, tokens, 640)
    made = tokenizer_json(tokens, merges, SPECIAL, **stages)
    made["model"] |= options
    made["added_tokens"].append(added_token(len(tokens), "<think>"))
    return json.dumps(made)


def piece_stages(family):
    prefix = [{"type": "Prepend", "prepend": "▁"}] * (family == "prepend")
    stages = {"normalizer": backend.normalizers([*prefix, backend.replacing(" ", "▁")])}
    if family == "metaspace":
        stages = {"pre_tokenizer": backend.metaspace("▁", "first")}
    elif family == "gemma":
        stages["pre_tokenizer"] = backend.splitting("", "MergedWithPrevious") | {"pattern": {"String": " "}}
    steps = [backend.replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    steps += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (family != "gemma")
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    a, b = ({"Sequence": {"id": each, "type_id": 0}} for each in "AB")
    opening = {"type": "TemplateProcessing", "single": [bos, a], "pair": [bos, a, b]}
    opening["special_tokens"] = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    return stages | {"decoder": {"type": "Sequence", "decoders": steps}, "post_processor": opening}


def library_tokenizer(made):
    loaded = tokenizers.Tokenizer.from_str(json.dumps(made))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def gguf_fields(folder, size):
    """Only llama.cpp's keys, as in a file from another converter."""
    return vocabulary_keys.fields(read_folder.read(folder), size)


def save(folder, made, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(made))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def values(fields):
    return {key: field[0] for key, field in fields.items()}


def assert_like_llama_cpp(fields, llama_tokenize, extra):
    """One run takes many texts, since nothing merges across a special token."""
    tokenizer = from_gguf(values(fields), "x.gguf")
    text = "<|im_start|>".join(texts(3, 1500, [*extra, "<|im_end|>", "<s>", "</s>", "<think>"]))
    for parse, flags in ((True, []), (False, ["--no-parse-special"])):
        ours, theirs = tokenizer.encode(text, parse_special=parse), llama_tokenize(fields, text, *flags)
        at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        near = slice(max(at - 2, 0), at + 4)
        pieces = [[tokenizer.decode([x]) for x in each[near]] for each in (ours, theirs)]
        assert ours == theirs, pieces


def assert_like_transformers(folder, loader="AutoTokenizer", extra=()):
    ours = from_folder(folder)
    theirs = getattr(importlib.import_module("transformers"), loader).from_pretrained(folder)
    assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in texts(5, 500, [*MARKS, *SPECIAL, "<think>", *extra]):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids), text
    return theirs
