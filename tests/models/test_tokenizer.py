import json

import gguf
import numpy as np
import pytest
import tokenizers
from model_fixtures import BYTE_LEVEL as GPT2_STAGE
from model_fixtures import tokenizer_json
from vocabularies import (
    BYTE_LEVEL,
    MARKS,
    PIECES,
    SPECIAL,
    assert_like_llama_cpp,
    assert_like_transformers,
    gguf_fields,
    library_tokenizer,
    save,
    texts,
    train,
    values,
)

import shadegrad as sg
from shadegrad.core.errors import ModelError
from shadegrad.models import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.models.tokenizer import from_folder, from_gguf
from shadegrad.models.vocabulary.common import ALPHABET, SPLITTINGS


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
    library = library_tokenizer(train(family))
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
    made = train("smollm")
    made["pre_tokenizer"] = GPT2_STAGE | {"add_prefix_space": True}
    with pytest.raises(ModelError, match=r"GGUF cannot describe the pre-tokenizer .*add_prefix_space"):
        gguf_fields(save(tmp_path, made), 1300)
    made["normalizer"] = {"type": "Lowercase"}
    with pytest.raises(ModelError, match="GGUF cannot describe the normalizer Lowercase"):
        gguf_fields(save(tmp_path, made), 1300)


def test_the_files_beside_tokenizer_json_are_read(trained, tmp_path):
    made = train("smollm")
    size, whole = len(made["model"]["vocab"]) + 1, library_tokenizer(made).encode("1234567").ids
    made["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    made["padding"] = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_id": 0, "pad_token": "<unk>"}
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    save(tmp_path, made, eos_token={"content": "<stop>"}, chat_template=templates)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}', "utf-8-sig")
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode("1234567<stop>") == [*whole, size]
    assert (tokenizer.eos, tokenizer.stop_tokens, tokenizer.chat_template) == (size, {2, 3, 4, size}, "D")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\nB")
    converted = from_gguf(values(gguf_fields(tmp_path, 1300)), "x.gguf")
    assert (converted.stop_tokens, converted.chat_template) == (tokenizer.stop_tokens, "A\nB")


@pytest.mark.parametrize("family", ["smollm", "qwen2", "prepend", "metaspace", "gemma"])
def test_a_tokenizer_as_the_installed_library_saves_it(trained, tmp_path, family):
    resaved = json.loads(tokenizers.Tokenizer.from_str(json.dumps(train(family))).to_str())
    folders = trained(family), save(tmp_path, resaved)
    assert gguf_fields(folders[0], 1300) == gguf_fields(folders[1], 1300)
    first, second = map(from_folder, folders)
    for text in texts(6, 50, SPECIAL):
        assert first.encode(text) == second.encode(text)


@pytest.fixture
def written(changed_model, tmp_path):
    """Gives the tokenizers of a folder and of the GGUF file made from it, and the notes on that."""

    def write(made, stops=(2,), **config):
        table = {"model.embed_tokens.weight": np.ones((1300, 64), np.float32), "lm_head.weight": None}
        folder = changed_model(table, vocab_size=1300, tie_word_embeddings=True, eos_token_id=list(stops))
        result = write_gguf(save(folder, made, **config), tmp_path / "m.gguf", "f16")
        return from_folder(folder), open_model(result.path).load_tokenizer(), result.notes

    return write


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in [*BYTE_LEVEL, *PIECES]),
        ("prepend", {"tokenizer_class": "LlamaTokenizer"}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_written_tokenizer_behaves_as_its_source(written, family, config):
    made = train(family)
    size = len(made["model"]["vocab"]) + 1
    flags = {"<l>": "lstrip", "<r>": "rstrip", "quick": "single_word", "<n>": "normalized", "▁▁x": "special"}
    listed = {size + at: {"content": x, "normalized": False, flags[x]: True} for at, x in enumerate(flags)}
    if family in BYTE_LEVEL:
        made["normalizer"] = {"type": "NFC"}
        made["model"]["ignore_merges"] ^= True
    template = "{{ [bos_token, eos_token, unk_token | d, pad_token | d] }}{{ messages[0].content }}"
    source, copy, _ = written(
        made, (2, 3, 20, 21, 22), added_tokens_decoder=listed, chat_template=template, **config
    )
    assert (copy.bos, copy.eos, copy.stop_tokens) == (source.bos, source.eos, {2, 3, 4, 20, 21, 22})
    assert copy.decode(range(1300)) == source.decode(range(1300))
    for text in texts(7, 200, [*MARKS, *SPECIAL, *flags, "<think>"]):
        for parse in (True, False):
            assert copy.encode(text, parse_special=parse) == source.encode(text, parse_special=parse), text
    chat = [{"role": "user", "content": "Hi"}]
    assert copy.encode_chat(chat) == source.encode_chat(chat)


def test_a_tokenizer_without_merges_is_written(written):
    made = tokenizer_json([*SPECIAL, *ALPHABET], [], SPECIAL, pre_tokenizer=GPT2_STAGE, decoder=GPT2_STAGE)
    assert written(made)[1].encode("ab") == [5 + 97, 5 + 98]


@pytest.mark.parametrize("added", [True, False])
@pytest.mark.parametrize("family", ["smollm", "gemma"])
def test_a_tag_of_html_does_not_stop_the_text(written, tmp_path, family, added):
    made = train(family)
    made["added_tokens"][2]["special"] = False
    made["added_tokens"] = [each for each in made["added_tokens"] if added or each["id"] != 2]
    source, copy, notes = written(made, (4, 20, 21, 22), eos_token="<|im_end|>")
    assert "also stops at </s>" in notes[0] and "does not stop at" in notes[1]
    foreign = from_gguf(values(gguf_fields(save(tmp_path, made, eos_token="<|im_end|>"), 1300)), "x.gguf")
    assert (source.stop_tokens, copy.stop_tokens, foreign.stop_tokens) == ({4, 20, 21, 22},) * 2 + ({4},)
    for tokenizer in (source, copy, foreign):
        ids = tokenizer.encode("<s>9</s>5", add_special=False, parse_special=False)
        assert tokenizer.decode(ids) == "<s>9</s>5"
        assert 2 in ids or not added


@pytest.mark.parametrize("ids", ["3", [2, "3"], [[3]]])
def test_a_stop_token_that_is_no_number_is_not_dropped(changed_model, ids):
    folder = changed_model()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    with pytest.raises(ModelError, match=r"generation_config.json: eos_token_id is .*without quotes"):
        from_folder(folder)


def test_a_stop_token_that_a_converter_left_untyped_still_stops(trained):
    fields = values(gguf_fields(trained("smollm"), 1300))
    fields |= {"tokenizer.ggml.token_type": [1] * 1300, "tokenizer.ggml.eos_token_id": 0}
    del fields["tokenizer.ggml.eot_token_id"]
    assert from_gguf(fields, "x.gguf").stop_tokens == {0, 4}
    assert from_gguf(fields | {"tokenizer.chat_template": "{{ messages }}</s>"}, "x").stop_tokens == {0, 2, 4}


def test_a_separate_template_for_tools_is_used_and_written(written):
    plain = "\n{% macro m() %}D{% endmacro %}{{ m() }}{{ messages | length }}\n  "
    tool_use = "  {% for t in tools %}T{% endfor %}{{ messages | length }}\n\n"
    templates = [{"name": "default", "template": plain}, {"name": "tool_use", "template": tool_use}]
    chat, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "f"}}]
    for tokenizer in written(train("smollm"), chat_template=templates)[:2]:
        assert tokenizer.chat_template == plain
        assert tokenizer.render_chat(chat) == tokenizer.render_chat(chat, chat_template=plain) == "\nD1\n  "
        assert tokenizer.render_chat(chat, tools=tools) == "T1\n"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_file_is_named(trained, tmp_path, name):
    with pytest.raises(ModelError, match=r"tokenizer\.json is missing"):
        from_folder(tmp_path)
    save(tmp_path, train("smollm"))
    (tmp_path / name).write_text('{"a": [')
    with pytest.raises(ModelError, match=f"{name}(: the tokenizer is damaged| is not valid JSON)"):
        from_folder(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer"):
        from_folder(tmp_path)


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
