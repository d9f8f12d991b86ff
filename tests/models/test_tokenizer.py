import importlib
import json
import random

import gguf
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

import shadegrad as sg
from shadegrad.core.errors import ModelError
from shadegrad.models.tokenizer import from_folder, from_gguf, gguf_fields
from shadegrad.models.vocabulary.common import BYTE_TOKENS, SPLITTINGS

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


def train(family):
    """A small tokenizer with the structure that tokenizer.json has in this family."""
    made = tokenizers.Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet() if family in BYTE_LEVEL else []
    if family in ("gpt-2", "smollm"):
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (family == "smollm")
        cutting = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    elif family in BYTE_LEVEL:
        split = pre_tokenizers.Split(Regex(BYTE_LEVEL[family].patterns[0]), "isolated")
        cutting = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif family == "metaspace":
        cutting = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix = [normalizers.Prepend("▁")] * (family == "prepend")
        made.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        cutting = pre_tokenizers.Split(" ", "merged_with_previous") if family == "gemma" else None
    made.pre_tokenizer = cutting
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    # Without emoji, so that they fall back on bytes.
    made.train_from_iterator([each for each in texts(0, 500, MARKS) if max(each + " ") < "😀"], trainer)
    model = json.loads(made.to_str())["model"]
    ids, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    if family in BYTE_LEVEL:
        made.model = models.BPE(ids, merges, ignore_merges=BYTE_LEVEL[family].whole_words)
        made.decoder = decoders.ByteLevel()
    else:
        for text in BYTE_TOKENS:
            ids.setdefault(text, len(ids))
        made.model = models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (family != "gemma"))
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.add_tokens([AddedToken("<think>", normalized=False)])
    return made


def save(folder, made, **config):
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def values(fields):
    return {key: field[0] for key, field in fields.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = save(tmp_path_factory.mktemp("tokenizer"), train(family))
        return folders[family]

    return folder


@pytest.mark.parametrize("family", ["smollm", "llama-bpe", "qwen2", "prepend", "gemma"])
def test_a_folder_and_its_gguf_give_the_same_ids_and_the_text_back(trained, family):
    folder = trained(family)
    fields = values(gguf_fields(folder, 1300))
    assert fields["tokenizer.ggml.pre"] == (family if family in BYTE_LEVEL else "default")
    assert len(fields["tokenizer.ggml.tokens"]) == 1300
    ours, converted = from_folder(folder), from_gguf(fields, "x.gguf")
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert (ours.bos, ours.eos, ours.stop_tokens) == (converted.bos, converted.eos, {2, 4}) == (1, 2, {2, 4})
    for text in texts(1, 100, [*SPECIAL, "<think>"]):
        assert ours.encode(text) == converted.encode(text) == library.encode(text).ids
    for text in texts(2, 100, SPECIAL[3:]):
        for tokenizer in (ours, converted):
            ids = tokenizer.encode(text, add_special=False, parse_special=False)
            assert not {3, 4} & set(ids)
            assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("family", ["smollm", "prepend"])
def test_a_stream_continues_the_prompt_wherever_it_is_cut(trained, family):
    tokenizer, text = from_folder(trained(family)), "the 👍🏽 quick café"
    ids = tokenizer.encode(text, add_special=False)
    for cut in range(len(ids) + 1):
        head = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
        assert head + "".join(tokenizer._stream(iter(ids[cut:]), after=ids[:cut])) == text


def test_a_stream_pulls_no_token_early_and_flushes_half_a_character(trained):
    tokenizer = from_folder(trained("gemma"))
    ids = tokenizer.encode("😀😀", add_special=False)
    source = iter(ids[:-1])
    stream = tokenizer._stream(source)
    assert next(stream) == "😀"
    assert source.__length_hint__() == 3
    assert list(stream) == ["\ufffd"]
    assert tokenizer.decode([5000]) == ""


def test_bad_arguments_are_named(trained):
    tokenizer = from_folder(trained("smollm"))
    with pytest.raises(sg.Error, match=r"not valid Unicode: character 3 .* '\\udce9'"):
        tokenizer.encode("caf\udce9")
    with pytest.raises(sg.Error, match="is bytes; give a string"):
        tokenizer.encode(b"a")
    with pytest.raises(sg.Error, match="-1 is not a token id"):
        tokenizer.decode([-1])


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("smollm", "model", "bert", "model 'bert' is not supported"),
        ("smollm", "pre", "falcon", "pre-tokenizer 'falcon' is not supported"),
        ("smollm", "pre", None, "tokenizer.ggml.pre is missing"),
        ("smollm", "merges", ["q zzz"], "merge 'q zzz' makes no token"),
        ("smollm", "tokens", ["a", "a"], "'a' twice"),
        ("smollm", "tokens", ["a" * 2000], "2000 characters"),
        ("smollm", "tokens", 7, "damaged"),
        ("smollm", "token_type", [1], "1 entries for 1300 tokens"),
        ("gemma", "tokens", ["a"], "lacks the byte token <0x00>"),
    ],
)
def test_a_gguf_vocabulary_that_cannot_be_used_is_refused(trained, family, key, value, message):
    fields = values(gguf_fields(trained(family), 1300)) | {f"tokenizer.ggml.{key}": value}
    with pytest.raises(ModelError, match=f"x.gguf: .*{message}"):
        from_gguf(fields, "x.gguf")


def test_what_gguf_cannot_name_is_refused(trained, tmp_path):
    with pytest.raises(ModelError, match="but the model has 300 tokens"):
        gguf_fields(trained("smollm"), 300)
    made = tokenizers.Tokenizer.from_file(str(trained("smollm") / "tokenizer.json"))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(ModelError, match=r"GGUF cannot describe the pre-tokenizer .*add_prefix_space"):
        gguf_fields(save(tmp_path, made), 1300)
    made.normalizer = normalizers.Lowercase()
    with pytest.raises(ModelError, match="GGUF cannot describe the normalizer Lowercase"):
        gguf_fields(save(tmp_path, made), 1300)


def test_the_files_beside_tokenizer_json_are_read(trained, tmp_path):
    made = tokenizers.Tokenizer.from_file(str(trained("smollm") / "tokenizer.json"))
    size, whole = made.get_vocab_size(), made.encode("1234567").ids
    made.enable_truncation(2)
    made.enable_padding(length=20)
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    save(tmp_path, made, eos_token={"content": "<stop>"}, chat_template=templates)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}', "utf-8-sig")
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode("1234567<stop>") == [*whole, size]
    assert (tokenizer.eos, tokenizer.stop_tokens, tokenizer.chat_template) == (size, {2, 3, 4, size}, "D")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\nB")
    converted = from_gguf(values(gguf_fields(tmp_path, 1300)), "x.gguf")
    assert (converted.stop_tokens, converted.chat_template) == (tokenizer.stop_tokens, "A\nB")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_file_is_named(trained, tmp_path, name):
    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):
        from_folder(tmp_path)
    save(tmp_path, tokenizers.Tokenizer.from_file(str(trained("smollm") / "tokenizer.json")))
    (tmp_path / name).write_text('{"a": [')
    with pytest.raises(ModelError, match=f"{name}(: the tokenizer is damaged| is not valid JSON)"):
        from_folder(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer"):
        from_folder(tmp_path)


@pytest.fixture
def llama_tokenize(llama_cpp, tmp_path):
    def run(fields, text, *flags):
        model, prompt = tmp_path / "vocabulary.gguf", tmp_path / "text"
        writer = gguf.GGUFWriter(model, "llama")
        for key, (value, kind, item) in fields.items():
            writer.add_key_value(key, value, kind, item)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        prompt.write_bytes(text.encode())
        flags = ("--ids", "--no-escape", "--log-disable", *flags)
        return json.loads(llama_cpp("llama-tokenize", "-m", model, "-f", prompt, *flags))

    return run


def assert_like_llama_cpp(fields, llama_tokenize, extra):
    """One run takes many texts, since nothing merges across a special token."""
    tokenizer = from_gguf(values(fields), "x.gguf")
    text = "<|im_start|>".join(texts(3, 1500, [*extra, "<|im_end|>", "<s>", "</s>", "<think>"]))
    for parse, flags in ((True, []), (False, ["--no-parse-special"])):
        ours, theirs = tokenizer.encode(text, parse_special=parse), llama_tokenize(fields, text, *flags)
        at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        near = slice(max(at - 2, 0), at + 4)
        assert [tokenizer.decode([x]) for x in ours[near]] == [tokenizer.decode([x]) for x in theirs[near]]
        assert ours == theirs


@pytest.mark.heavy
@pytest.mark.parametrize("family", [*BYTE_LEVEL, *PIECES])
def test_ids_equal_llama_cpps(trained, llama_tokenize, family):
    fields = gguf_fields(trained(family), 1300)
    assert fields["tokenizer.ggml.pre"][0] == (family if family in BYTE_LEVEL else "default")
    assert_like_llama_cpp(fields, llama_tokenize, MARKS)


@pytest.mark.heavy
@pytest.mark.parametrize("splitting", SPLITTINGS, ids=BYTE_LEVEL)
def test_every_other_name_of_a_pre_tokenizer_means_the_same_to_llama_cpp(trained, llama_tokenize, splitting):
    fields = gguf_fields(trained(splitting.names[0]), 1300)
    del fields["tokenizer.ggml.add_bos_token"]
    text = "".join(texts(4, 200))
    for name in splitting.names:
        fields["tokenizer.ggml.pre"] = (name, gguf.GGUFValueType.STRING, None)
        assert from_gguf(values(fields), name).encode(text) == llama_tokenize(fields, text), name


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED])
def test_runs_of_spaces_as_llama_2_and_gemma_store_them(trained, llama_tokenize, kind):
    """Llama 2 gives them all one score; Gemma's are user-defined, with real spaces."""
    fields = gguf_fields(trained("prepend"), 1300)
    tokens, scores, kinds = (fields[f"tokenizer.ggml.{key}"][0] for key in ("tokens", "scores", "token_type"))
    for length in range(2, 17):
        run = ("▁" if kind == gguf.TokenType.NORMAL else " ") * length
        token = tokens.index(run) if run in tokens else 1300 - length
        tokens[token], scores[token], kinds[token] = run, -1e9, int(kind)
    assert_like_llama_cpp(fields, llama_tokenize, [" " * 7, " " * 40])


@pytest.mark.heavy
def test_smollm2_equals_llama_cpp(smollm2, llama_tokenize):
    assert_like_llama_cpp(gguf_fields(smollm2, 49152), llama_tokenize, MARKS)


def assert_like_transformers(folder, loader="AutoTokenizer"):
    ours = from_folder(folder)
    theirs = getattr(importlib.import_module("transformers"), loader).from_pretrained(folder)
    assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in texts(5, 500, [*MARKS, *SPECIAL, "<think>"]):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids), text


@pytest.mark.heavy
def test_smollm2_equals_transformers(smollm2):
    """AutoTokenizer would drop the split at digits that tokenizer.json and llama.cpp have."""
    assert_like_transformers(smollm2, "PreTrainedTokenizerFast")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama-bpe", {}),
        ("metaspace", {}),
        ("prepend", {}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer"}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("prepend", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
        ("gemma", {"tokenizer_class": "GemmaTokenizer"}),
    ],
)
def test_ids_equal_transformers(tmp_path, family, config):
    assert_like_transformers(save(tmp_path, train(family), **config))
