"""What is particular to the tokenizers, stop tokens and templates of single families."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import pytest
from data_rows import prepared
from model_fixtures import added_token
from vocabularies import (
    MARKS,
    assert_like_llama_cpp,
    assert_like_transformers,
    gguf_fields,
    save,
    texts,
    train,
    values,
)

from shadegrad.models.formats.gguf_writer import as_field
from shadegrad.models.tokenizer import from_folder, from_gguf
from shadegrad.models.vocabulary import own_keys, read_folder, write_gguf
from shadegrad.train.rows.packing import IGNORED
from shadegrad.train.settings import Settings

PHI = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"]
GEMMA = ["<|turn>", "<turn|>", "<|tool_call>", "<|tool_response>", "<tool_response|>"]
PHI_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
GEMMA_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<tool_response|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<|tool_call>{{ c.function.name }}<|tool_response>{% else %}<turn|>\n"
    "{% endfor %}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["the café", "0 the", "quick", "7"], strict=True)
]
CALL = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {}}]}
USING = [CHAT[0], CALL, {"role": "tool", "content": "low"}, CHAT[1]]


def with_special(kind, special):
    made = train(kind)
    first = len(made["model"]["vocab"]) + 1
    made["added_tokens"] += [added_token(first + at, each, special=True) for at, each in enumerate(special)]
    return made


@pytest.fixture
def phi3(tmp_path):
    made = with_special("prepend", PHI)
    for each in made["added_tokens"]:
        each["rstrip"] = each["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    ends = [each["id"] for each in made["added_tokens"] if each["content"] in PHI[2:]]
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": PHI_TEMPLATE}
    folder = save(tmp_path / "phi", made, eos_token=PHI[0], **settings)
    (folder / "config.json").write_text(json.dumps({"model_type": "phi3", "eos_token_id": ends}))
    return folder


@pytest.fixture
def gemma4(tmp_path):
    made = with_special("gemma4", GEMMA)
    made["added_tokens"] = [each for each in made["added_tokens"] if each["content"] != "</s>"]
    return save(tmp_path / "gemma", made, eos_token="<turn|>", chat_template=GEMMA_TEMPLATE)


def named_fields(folder, name):
    name = write_gguf.model_name(read_folder.read(folder), name)
    return gguf_fields(folder, 1300) | {"general.name": as_field(name)}


def stops(tokenizer):
    return {tokenizer.decode([each]) for each in tokenizer.stop_tokens}


def learned(tokenizer, messages):
    rows, _ = prepared([{"messages": messages}], tokenizer, Settings(assistant_loss_only=True), None, print)
    return tokenizer.decode(rows[0][1][rows[0][1] != IGNORED])


def test_phi_3_strips_spaces_under_any_name(phi3):
    source = from_folder(phi3)
    assert source.encode("<|user|>\n the<|end|>\n<|assistant|>") == source.encode(
        "<|user|>the<|end|><|assistant|>"
    )
    assert source.decode(source.encode("<|user|>\nthe")) == "<s><|user|> the"
    for name in ("Phi-3-mini", "tuned"):
        fields = named_fields(phi3, name)
        converted = from_gguf(values(fields), "x.gguf")
        assert converted.encode_chat(CHAT) == source.encode_chat(CHAT)
        assert "<|end|>" in stops(converted) and stops(converted) == stops(source)
        assert not write_gguf.notes(read_folder.read(phi3), fields)


def test_llama_cpp_is_not_told_to_strip_where_it_cannot(tmp_path):
    made = with_special("gpt-4o", PHI[1:])
    made["added_tokens"][-1]["rstrip"] = True
    fields = named_fields(save(tmp_path, made), "my-phi3")
    assert fields["general.name"][0] == "my-phi 3"
    assert write_gguf.notes(read_folder.read(tmp_path), fields)[0].endswith("beside tokens such as <|end|>")


def test_gemma_4_is_written_and_read_in_its_own_form(gemma4):
    fields = values(gguf_fields(gemma4, 1300))
    assert fields["tokenizer.ggml.model"] == "gemma4"
    call = fields["tokenizer.ggml.tokens"].index("<|tool_call>")
    assert fields["tokenizer.ggml.token_type"][call] == gguf.TokenType.USER_DEFINED
    del fields["tokenizer.ggml.pre"]
    source, converted = from_folder(gemma4), from_gguf(fields | {"tokenizer.ggml.add_bos_token": False}, "x")
    exact = from_gguf(fields | values(own_keys.fields(read_folder.read(gemma4), 1300)), "x")
    assert stops(source) == stops(converted) == stops(exact) >= {"<turn|>", "<|tool_response>"}
    for text in texts(1, 100, GEMMA):
        assert converted.encode(text) == exact.encode(text) == source.encode(text)
        assert converted.decode(converted.encode(text)[1:]) == text


def test_a_multimodal_checkpoint_has_its_stop_token_and_template_elsewhere(tmp_path):
    save(tmp_path, train("qwen35"))
    (tmp_path / "config.json").write_text('{"eos_token_id": null, "text_config": {"eos_token_id": 3}}')
    for name in ("processor_config.json", "chat_template.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert from_folder(tmp_path).chat_template == name
    assert from_folder(tmp_path).stop_tokens == {2, 3, 4}


def test_only_answers_are_learned(phi3, gemma4):
    tokenizer = from_folder(phi3)
    for word in ("0", "the", "é", "中", "😀"):
        answer = {"role": "assistant", "content": word}
        assert learned(tokenizer, [CHAT[0], answer] * 3) == " ".join([f"{word}<|end|>"] * 3)
    assert learned(from_folder(gemma4), USING) == "<|tool_call>tide<|tool_response>0 the<turn|>"


@pytest.mark.heavy
@pytest.mark.parametrize(("family", "special"), [("phi3", PHI), ("gemma4", GEMMA)])
def test_ids_equal_llama_cpps(request, llama_tokenize, family, special):
    folder = request.getfixturevalue(family)
    fields = named_fields(folder, "tuned")
    assert_like_llama_cpp(fields, llama_tokenize, [*MARKS, *special, "\n" * 7])
    source = from_folder(folder)
    assert llama_tokenize(fields, source.render_chat(CHAT)) == source.encode_chat(CHAT)


@pytest.mark.heavy
def test_phi_3_equals_transformers(phi3):
    assert_like_transformers(phi3, extra=PHI)


@pytest.mark.heavy
def test_granite_4s_own_tokenizer_and_template(llama_tokenize):
    wanted = [*read_folder.FILES, "config.json"]
    folder = Path(huggingface_hub.snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=wanted))
    theirs = assert_like_transformers(folder, extra=["<|end_of_role|>", "<tool_call>"])
    assert_like_llama_cpp(gguf_fields(folder, 100352), llama_tokenize, [*MARKS, "<|end_of_role|>"])
    ours, tools = from_folder(folder), [{"type": "function", "function": {"name": "tide"}}]
    for options in ({}, {"tools": tools, "add_generation_prompt": True}):
        assert ours.encode_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, **options)["input_ids"]
    assert "<|end_of_text|>" in stops(ours)
    call = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    assert learned(ours, USING) == f"{call}<|end_of_text|>0 the<|end_of_text|>"
