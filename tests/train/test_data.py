import itertools
import json
import re

import numpy as np
import pytest
from data_rows import prepared

from shadegrad.core.errors import ArgumentTypeError, DataError, ModelError
from shadegrad.models.tokenizer import from_gguf
from shadegrad.models.vocabulary.common import ALPHABET, BYTE_TOKENS
from shadegrad.train.readers import data_files
from shadegrad.train.rows.packing import IGNORED
from shadegrad.train.settings import Settings

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no secrets') if m.content == 'secret' }}"
    "{{ '<s>' + m.role + ':' + m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}"
)
PROSE = "Grüße, 世界!\n\nOne  line\u2028and the next 😀\n" * 3


def make(family="gpt2", template=None, bos=False):
    letters = sorted(ALPHABET) if family == "gpt2" else [*BYTE_TOKENS, "▁"]
    tokens = ["<unk>", "<s>", "</s>", *letters, "Ġx"]
    fields = {"model": family, "pre": "llama-bpe", "tokens": tokens, "merges": ["Ġ x"], "add_bos_token": bos}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "token_type": [3] * 3 + [1] * (len(letters) + 1)}
    fields = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return from_gguf(fields | ({"tokenizer.chat_template": template} if template else {}), "x.gguf")


CHAT, BASE = make(template=TEMPLATE), make(bos=True)


def prepare(source, tokenizer=CHAT, template=None, **options):
    said = []
    return *prepared(source, tokenizer, Settings(**options), template, said.append), "\n".join(said)


def learned(source, tokenizer=CHAT, **options):
    """The text of the targets that count."""
    targets = prepare(source, tokenizer, **options)[0][:, 1]
    return tokenizer.decode(targets[targets != IGNORED])


def turns(*texts):
    return [{"role": r, "content": t} for r, t in zip(itertools.cycle(("user", "assistant")), texts)]


def call(arguments):
    function = {"name": "f", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}


@pytest.fixture
def save(tmp_path):
    def write(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "system", "content": "S"}, *turns("Q\n\nI", "A")], "text": "other"},
        {"system": "S", "messages": turns([{"type": "text", "text": "Q\n"}, "\nI"], [{"text": "A"}])},
        {
            "system": "S",
            "conversations": [{"from": "Human ", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}],
        },
        {"system": "S", "prompt": turns("Q\n\nI"), "completion": turns("", "A")[1:]},
        {"system": "S", "instruction": "Q", "input": "I", "output": "A", "messages": None},
        {"system": "S", "instruction": "Q\n\nI", "input": None, "output": "A"},
    ],
)
def test_forms_of_a_conversation(record):
    assert learned([record]) == "system:S</s><s>user:Q\n\nI</s><s>assistant:A</s>"
    assert learned([record], assistant_loss_only=True) == "A</s>"


def test_which_answers_count():
    talk = turns("q", "A", "q", "B", "q", "C")
    assert learned([{"messages": talk}], assistant_loss_only=True) == "A</s>B</s>C</s>"
    assert learned([{"prompt": talk[:3], "completion": talk[3:]}], assistant_loss_only=True) == "B</s>C</s>"


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"label": False}, {"label": "False"}])
def test_what_is_marked_is_not_learned(mark):
    talk = turns("p", "A", "q", "B")
    talk[1] |= mark
    assert learned([{"messages": talk}], assistant_loss_only=True) == "B</s>"
    assert learned([{"messages": talk}]) == "user:p</s><s>assistant:<s>user:q</s><s>assistant:B</s>"
    talk[2] |= mark
    assert learned([{"messages": talk}]) == "user:p</s><s>assistant:<s>user:</s><s>assistant:B</s>"
    good = {"prompt": "q", "completion": "A", "weight": 1, "label": True}
    bad = [each | mark for each in (good, {"messages": turns("q", "B")}, {"text": "C"})]
    for only in (False, True):
        assert learned([*bad, good], assistant_loss_only=only) == "A</s>"
    assert prepare([*bad, good])[2].startswith("dropped 3 records with the weight 0 or the label false\n")
    with pytest.raises(DataError, match="every record has the weight 0 or the label false"):
        prepare(bad)


def test_a_label_that_names_a_class_is_ignored_aloud():
    assert "ignoring the fields 'label', 'weight'" in prepare([{"text": "ab", "label": 0, "weight": 0.5}])[2]


@pytest.mark.parametrize(
    ("length", "longest", "context"),
    [
        (9, 4096, 512),
        (512, 4096, 512),
        (513, 4096, 640),
        (1500, 4096, 1536),
        (900, 700, 700),
        (600, 64, 64),
        (9, 64, 64),
    ],
)
def test_rows_are_long_enough_for_the_data(length, longest, context, save):
    said, records = [], [{"text": "a" * length}]
    rows, _ = prepared(records, CHAT, Settings(), None, said.append, longest=longest)
    assert rows.shape == (1, 4, context)
    assert (2 in rows[0, 1], "truncated" in str(said)) == (length <= context, length > context)
    assert "that the model was trained for" not in str(said)
    assert prepare(save("a" * length, "a.txt"))[0].shape[-1] == 512


def test_several_files(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(json.dumps({"text": "a" * 600}))
    rows, _, said = prepare(["~/data.jsonl", save("b" * 1000, "b.txt")])
    text = CHAT.decode(rows[:, 1][rows[:, 1] != IGNORED])
    assert (rows.shape[-1], text.count("a"), text.count("b")) == (640, 599, 999)
    assert "data.jsonl: 1 example" in said
    with pytest.raises(DataError, match=r"empty\.txt leaves nothing to learn"):
        prepare(["~/data.jsonl", save("", "empty.txt")])


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x":1}'])
def test_tool_calls(arguments):
    record = {"messages": [*turns("q"), call(arguments), {"role": "tool", "content": "2"}]}
    assert learned([record], assistant_loss_only=True) == 'f{"x": 1}</s>'
    with pytest.raises(DataError, match=r"data\[0\]: the chat template leaves out tool calls"):
        prepare([record], make(template=TEMPLATE.replace("m.tool_calls", "[]")))


@pytest.mark.parametrize(
    ("record", "whole", "answer"),
    [
        ({"prompt": "Q:", "completion": " A"}, "Q: A</s>", " A</s>"),
        ({"prompt": "Q: ", "completion": "x</s>"}, "Q: x</s>", " x</s>"),
        ({"prompt": "<s>Q", "completion": ""}, "Q</s>", "</s>"),
        ({"prompt": "", "completion": "A"}, "A</s>", "A</s>"),
        ({"instruction": "Q", "output": "A"}, "### Instruction:\nQ\n\n### Response:\nA</s>", "A</s>"),
    ],
)
def test_completions(record, whole, answer):
    assert learned([record], BASE) == whole
    assert learned([record], BASE, assistant_loss_only=True) == answer


def test_text_has_one_start_and_one_end():
    for text in ("Hi", "<s>Hi</s>"):
        assert learned([{"text": text}], BASE) == "Hi</s>"


@pytest.mark.parametrize("tokenizer", [CHAT, BASE, make("llama", bos=True)])
def test_plain_text_loses_nothing(tokenizer, save):
    path = save("\ufeff" + PROSE.replace("\n", "\r\n"), "book.txt")
    rows, _, said = prepare(path, tokenizer, context=16, val_split=0)
    ids = tokenizer.encode(PROSE)
    assert rows[:, 1][rows[:, 1] != IGNORED].tolist() == ids[1:]
    assert rows[:, 0, 0].tolist() == ([1] * len(rows) if tokenizer.encode("") else ids[:-1:16])
    assert "truncated" not in said


def test_files_as_people_save_them(save):
    records = [{"messages": turns(PROSE, f"\x85{index}")} for index in range(3)]
    lines = [json.dumps(each, ensure_ascii=False) for each in records]
    clean = prepare(iter(records))[0]
    for content in (
        "\n".join(lines),
        "\ufeff\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n",
        "".join(f"\ufeff{each}\r" for each in lines),
        json.dumps(records),
        json.dumps(records, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in records),
    ):
        for name in ("a.jsonl", "a.JSON", "a.txt", "a"):
            np.testing.assert_array_equal(prepare(save(content, name))[0], clean)


@pytest.mark.parametrize("text", ["[1] A note\n", "{braces} here", "42\n", '"Quoted," she said.'])
def test_prose_is_not_taken_for_json(text, save):
    assert learned(save(text, "a.txt"), BASE) == text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "open', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "a", "text": "b"}', "'text' comes twice"),
        pytest.param('{"text": ' + "[" * 100_000, "not valid JSON", id="deep"),
        (7, "the record is 7"),
        ({"question": "q"}, "has the fields ['question']"),
        ({"text": [5]}, "text is [5]"),
        ({"text": "\ud800"}, "lone surrogate"),
        ({"instruction": "q", "output": ["a"]}, "output is ['a']"),
        ({"prompt": turns("q"), "completion": ["a"]}, "completion is ['a']"),
        ({"messages": []}, "one or more messages"),
        ({"messages": ["hi"]}, "message 1 is 'hi'"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "role of message 1 is 'asistant'"),
        ({"messages": turns("q", None)}, "content of message 2 is missing"),
        ({"messages": turns([{"type": "image_url"}])}, "'image_url'; give text only"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "give 0 or 1"),
        ({"messages": [call("{")]}, "arguments of a tool call in message 1"),
        ({"messages": turns("\udc00")}, "lone surrogate"),
        ({"messages": turns("secret")}, "no secrets"),
    ],
)
def test_a_bad_record_is_named_by_line(record, cause, save):
    good, bad = '{"text": "a\u2028b"}', record if isinstance(record, str) else json.dumps(record)
    for content in (f"{good}\r\n\r\n{bad}\r\n{good}", f"[\n{good},\n{bad},\n{good}]"):
        with pytest.raises(DataError, match=rf"data\.jsonl, line 3: .*{re.escape(cause)}"):
            prepare(save(content))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", 'text": "a"}', "line 1: not valid JSON"),
        ("a.txt", 'text": "a"}\n{"text": "b"}', "line 1: not valid JSON"),
        ("a.txt", "{'text': 'a'}", "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: .*needs a comma"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .*closing bracket"),
        ("a.XLSX", "PK", "save it as CSV"),
        ("a.parquet", "PAR1", "Parquet"),
        ("a", b"PAR1\x15\0", "binary"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-32"), "binary"),
        ("a.txt", b"\0\1\2\3", "binary"),
        ("a.txt", "\ufeffa\r\nb\r\nc".encode("utf-16-le")[:-1], "line 3: "),
        ("a.txt", "\ufeffa\r\nb\r\nc".encode("utf-16-be")[:-1], "line 3: "),
        ("a.txt", b"\xef\xbb\xbfa\r\nb\r\n\xe9!", "line 3: byte 0xe9"),
        ("a.csv", "text\rcafé".encode("cp1252"), "line 2: .*CSV UTF-8"),
        ("a.txt", "one\ncafé au lait".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.txt", " \n\n", "nothing to learn"),
        ("a.json", "[]", "nothing to learn"),
        ("a.jsonl", '{"text": ""}', "nothing to learn"),
    ],
)
def test_a_bad_file_is_named(name, content, cause, save):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        prepare(save(content, name))


def test_what_is_not_data(tmp_path):
    with pytest.raises(DataError, match="cannot be read"):
        prepare(tmp_path / "missing.txt")
    with pytest.raises(ArgumentTypeError, match="data is dict"):
        prepare({"text": "a"})


def test_limits(save, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_BYTES", 10)
    monkeypatch.setattr(data_files, "MAX_RECORDS", 10)
    assert learned(save("a" * 10, "a.txt"), BASE) == "a" * 10
    for source in (save("a" * 11, "a.txt"), itertools.repeat({"text": "a"})):
        with pytest.raises(DataError, match="limit"):
            prepare(source)


def test_assistant_only_needs_an_answer(save):
    for source, cause in (
        (save("Prose", "a.txt"), "a.txt: plain text has no assistant"),
        ([{"text": "a"}], "plain text has no assistant"),
        ([{"messages": turns("q")}], "no example has an assistant's answer"),
        ([{"messages": turns("q" * 40, "a")}], "every answer starts past token 33"),
    ):
        with pytest.raises(DataError, match=cause):
            prepare(source, assistant_loss_only=True, context=32)


def test_a_template_from_a_file(save):
    records = [{"messages": turns("q", "a")}, {"instruction": "q", "output": "b"}]
    with pytest.raises(DataError, match="the model has no chat template"):
        prepare(records, BASE)
    path = save(f"\ufeff{TEMPLATE}\r\n", "chat.jinja")
    assert learned(records, BASE, template=path) == learned(records)
    with pytest.raises(ModelError, match="not a chat template"):
        prepare(records, template=save("", "empty.jinja"))


def test_everything_is_counted_aloud():
    talks = [turns("q", "a")] * 19 + [turns("q", "a" * 40), turns("q" * 40, "a"), turns("q")]
    records = [{"messages": each, "id": 1} for each in talks]
    rows, held_out, said = prepare(records, assistant_loss_only=True, context=32)
    assert (rows.shape, held_out.shape) == ((19, 4, 32), (1, 4, 32))
    assert said.splitlines() == [
        "ignoring the fields 'id'",
        "data: 22 examples",
        "dropped 1 example with no answer",
        "truncated 2 examples, and dropped 1 of them that had nothing left to learn; "
        "a context of 59 would hold them all",
        "training on 19 examples in 19 rows of 32: 392 tokens, 50 to learn",
        "holding out 1 example",
    ]


def test_the_seed_chooses_what_is_held_out():
    records = [{"text": letter} for letter in "abcdefghijklmnopqrst"]
    assert prepare(records[:19], context=8)[1].shape == (0, 4, 8)
    chosen = set()
    for seed in range(4):
        rows, held_out, _ = prepare(records, lora_seed=seed)
        assert held_out[0, 0, 0] not in rows[:, 0]
        chosen.add(held_out[0, 0, 0])
    assert len(chosen) > 1


def test_rows_do_not_depend_on_the_day():
    tokenizer = make(template="{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    assert "01 Jan 2025" in tokenizer.decode(prepare([{"messages": turns("a", "b")}], tokenizer)[0][0, 0])


def test_a_token_that_the_model_lacks_is_named_by_its_record():
    with pytest.raises(DataError, match=r"data\[1\]: token \d+ \(' x'\) is past the 259"):
        prepared([{"text": "ab"}, {"text": "a x"}], BASE, Settings(), None, str, 259)
