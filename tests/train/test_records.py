"""Names of columns, values that stand for text, and the forms of a preference."""

import datetime
import json
import re
from decimal import Decimal

import numpy as np
import pytest

from shadegrad.core.errors import DataError, Error
from shadegrad.train.readers.columns import checked_columns
from shadegrad.train.readers.reading import read
from shadegrad.train.readers.records import Chat, Completion, Instruction

ROLES = {"s": "system", "q": "user", "a": "assistant"}


def talk(*texts):
    """The first letter of a text tells its role."""
    return [{"role": ROLES[each[0].lower()], "content": each} for each in texts]


def records(data, columns=None, said=None, **options):
    say = str if said is None else said.append
    return [record for each in read(data, say, columns, **options) for _, record in each.records]


def one(record, columns=None, **options):
    return records([record], columns, **options)[0]


def texts(record):
    """The prompt's messages, and the rest."""
    chat = record.chat if isinstance(record, Instruction) else record
    found = [each["content"] for each in chat.conversation.messages]
    return found[: chat.prompt], found[chat.prompt :]


@pytest.mark.parametrize(
    "names",
    [
        "question,answer",
        "Question,ANSWER",
        "prompt,response",
        "INPUT,Output",
        "instruction,response",
        "query,response",
        "problem,solution",
        "inputs,targets",
        "Context,Response",
        "user,assistant",
        "question,completion",
    ],
)
def test_a_usual_pair_is_an_exchange(names):
    record = one(dict(zip(names.split(","), "QA", strict=True)))
    assert record.chat.conversation.messages == talk("Q", "A")
    assert record.chat.prompt == 1
    if "instruction" not in names:
        assert record.plain == ("Q", " A")


def test_material_and_system_prompts():
    dolly = {"instruction": "Q", "context": "C", "response": "A", "category": "x"}
    assert one(dolly) == one({"Instruction": "Q", "Input": "C", "Output": "A"})
    assert texts(one({"System Prompt": "S", "question": "Q", "response": "A"})) == (["S", "Q"], ["A"])
    assert texts(one(dolly, "context=")) == (["Q"], ["A"])
    assert texts(one({"problem": "Q", "answer": "4", "solution": "A"})) == (["Q"], ["A"])


def test_the_first_formats_come_first_and_take_no_more_columns():
    assert one({"question": "Q", "answer": "A", "text": "T"}) == "T"
    assert one({"PROMPT": "Q", "Completion": "A", "system": "S", "context": "C"}) == Completion("Q", "A")
    assert texts(one({"instruction": "Q", "output": "A", "context": "C", "system_prompt": "S"}))[0] == ["Q"]


def test_columns_rename_and_come_before_usual_names():
    row = {"Title": "Q", "Body, full": "A", "text": "T", "answer": "other", "s": "S"}
    assert one(row, "prompt=title, completion = Body, full") == Completion("Q", "A")
    assert texts(one(row, {"question": "Title", "answer": "Body, full"})) == (["Q"], ["A"])
    assert texts(one(row, "prompt=Title,completion=answer,system=s")) == (["S", "Q"], ["other"])
    assert texts(one(row, "question=Title")) == (["Q"], ["other"])
    assert one({"messages": talk("Q"), "body": "B"}, "text=body") == "B"
    assert one({"prompt": "A", "completion": "Q"}, "prompt=completion,completion=prompt") == ("Q", "A")
    assert texts(one({"question": "Q", "answer": "4", "steps": "A"}, "completion=steps")) == (["Q"], ["A"])
    assert records([{"body": "B"}, {"text": "T"}], "text=body") == ["B", "T"]


def test_a_name_in_another_case_does_not_take_over_a_record():
    assert one({"text": "T", "Conversation": 17, "Prompt": "Q", "Completion": "A"}) == "T"
    assert one({"prompt": "Q", "completion": "A", "Messages": 2}) == ("Q", "A")
    assert one({"Text": "T", "Prompt": "Q", "Completion": "A"}) == ("Q", "A")


@pytest.mark.parametrize("names", ["prompt,completion", "question,answer", "instruction,input,output"])
def test_a_mapped_record_is_one_with_those_names(names):
    row = dict(zip(("question", "answer", "third"), "QAT", strict=True))
    columns = dict(zip(names.split(","), row, strict=False))
    assert one(row, columns) == one({field: row[name] for field, name in columns.items()})


def test_a_part_of_a_column_may_be_mapped():
    row = {"v1.2": {"en": "Q"}, "Answers": {"text": ["A", "B"]}, "meta": '{"system": "S"}'}
    columns = "question=v1.2.en,answer=answers.text.-2,system=meta.system"
    both = records([row, row | {"meta": {}}], columns)
    assert [texts(each) for each in both] == [(["S", "Q"], ["A"]), (["Q"], ["A"])]
    for old, new, cause in (
        (".text.-2", "", "as in --columns answer=Answers.text.0"),
        ("-2", "2", "data[0]: --columns names Answers.text.2, but Answers is {'text': ['A', 'B']}"),
        (".system", ".sytem", "--columns names 'meta.sytem'"),
    ):
        with pytest.raises(DataError, match=re.escape(cause)):
            one(row, columns.replace(old, new))


def test_a_column_that_is_not_there_is_an_error_unless_held_out():
    row, said = {"question": "Q", "answer": "A"}, []
    for columns in ("question=qestion", "system=qestion", "prompt=qestion,completion=answer"):
        with pytest.raises(DataError, match=r"names 'qestion', but the columns are \['question', 'answer'\]"):
            one(row, columns)
    assert one(row, "question=Title", said=said, held_out=True) == one(row)
    assert "'Title'" in said[0]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("prompt", "field=column pairs"),
        ("Title=prompt", "as in prompt=Title"),
        ("promt=a", "the fields are question"),
        ("text=a,TEXT=b", "text twice"),
        ("text=", "no column for text"),
        (["text"], "give a dictionary"),
    ],
)
def test_bad_columns(columns, cause):
    with pytest.raises(Error, match=cause):
        checked_columns(columns)


@pytest.mark.parametrize("number", ["4", "-0.0", "1.50", "1e3", "4.0", "12345678901234567890123", "1E999"])
def test_a_number_is_its_text_as_written(number, tmp_path):
    rows = [
        {"prompt": "N", "completion": "N"},
        {"text": "N"},
        {"messages": [{"role": "user", "content": "N"}]},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows).replace('"N"', number))
    pair, text, chat = records(tmp_path / "a.json")
    assert [*pair, text, *texts(chat)[1]] == [number] * 4


def test_values_from_python():
    values = [0, np.int64(7), np.float32(0.1), Decimal("1.50"), datetime.date(2024, 2, 3)]
    assert records({"text": each} for each in values) == ["0", "7", "0.1", "1.50", "2024-02-03"]
    assert texts(one({"instruction": "Q", "input": float("nan"), "output": 0})) == (["Q"], ["0"])
    parts = np.array([{"type": "text", "text": "Q", "image": None}])
    row = {"messages": np.array([{"role": "user", "content": parts}, *talk("A")]), "weight": np.ones(2)}
    tools = [{"name": "f"}, {"name": "g"}]
    assert one(row | {"tools": np.array(tools)}) == one({"messages": talk("Q", "A"), "tools": tools})


class NotATime(datetime.date):
    """As pandas's NaT."""

    def __ne__(self, other):
        return True


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (
            {"prompt": "Q", "completion": True},
            'completion is True; give the word to learn as text, such as "true"',
        ),
        ({"prompt": "Q", "completion": {"a": 1}}, "completion is {'a': 1}"),
        ({"prompt": ["Q"], "completion": "A"}, "prompt is ['Q']"),
        ({"prompt": "Q", "completion": None, "answer": "A"}, "completion is missing"),
        ({"Question": None, "context": "C", "Answer": "A"}, "Question is missing"),
        ({"question": "Q", "answer": float("nan")}, "answer is missing"),
        ({"question": "Q", "answer": NotATime(1, 1, 1)}, "answer is missing"),
        ({"completion": "A"}, "the record has the fields ['completion'] but no prompt"),
        ({"text": {"0": "T"}}, "text is {'0': 'T'}; give text; from pandas, save JSON with orient"),
        ({"question": "Q", "answer": float("inf")}, "answer is inf"),
        ({"question": "Q", "answer": "A", "context": ["C"]}, "context is ['C']"),
        ({"question": "Q", "answer": "\ud800"}, "answer is not valid Unicode"),
        (
            {"prompt": talk("Q"), "completion": [{"role": "assistant"}]},
            "in completion, the content of message 1",
        ),
        ({"Text": "a", "TEXT": "b"}, "the columns ['Text', 'TEXT'] could each be text"),
        ({"Frage": "Q", "Antwort": "A"}, "the record has the fields ['Frage', 'Antwort']"),
        (
            {"prompt": "Q", "chosen": "A", "rejected": "B"},
            "the record has the fields ['prompt', 'chosen', 'rej",
        ),
    ],
)
def test_the_field_at_fault_is_named(record, cause):
    with pytest.raises(DataError, match=re.escape(f"data[0]: {cause}")):
        one(record)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": talk("S", "Q"), "chosen": talk("A1"), "rejected": talk("A2")},
        {"prompt": talk("S", "Q"), "chosen": "A1", "rejected": talk("Q", "A2")},
        {"prompt": talk("S", "Q"), "chosen": talk("S", "Q", "A1"), "rejected": talk("S", "Q", "A2")},
        {"prompt": talk("S"), "chosen": talk("Q", "A1"), "rejected": talk("Q", "A2")},
        {"chosen": talk("S", "Q", "A1"), "rejected": talk("S", "Q", "A2")},
        {"chosen": "A1", "rejected": talk("S", "Q", "A2")},
        {
            "system": "S",
            "prompt": "Q",
            "chosen": talk("Q", "A1"),
            "rejected": talk("Q", "A2"),
            "messages": talk("Q"),
        },
        {"system": "S", "prompt": "Q", "chosen": talk("A1"), "rejected": "A2"},
        {"system": "S", "Question": "Q", "Chosen": "A1", "Rejected": "A2"},
        {"system": "S", "prompt": "Q", "chosen": "A1", "rejected": "A2"},
        {
            "conversations": talk("S", "Q"),
            "chosen": {"from": "gpt", "value": "A1"},
            "rejected": talk("A2")[0],
        },
    ],
)
def test_forms_of_a_preference(record):
    pair = one(record | {"tools": [{"name": "f"}], "chat_template_kwargs": {"x": 1}}, pairs=True)
    assert [texts(each) for each in pair] == [(["S", "Q"], ["A1"]), (["S", "Q"], ["A2"])]
    for each in pair:
        conversation = (each if isinstance(each, Chat) else each.chat).conversation
        assert (conversation.tools[0]["function"], conversation.options) == ({"name": "f"}, {"x": 1})


def test_preferences_as_strings_and_of_several_turns():
    assert one({"p": "2+2=", "chosen": 4, "rejected": 5}, "prompt=p", pairs=True) == (
        ("2+2=", "4"),
        ("2+2=", "5"),
    )
    for sides in ((" blue", " black"), (" blue", " red"), (" blue", " blue too")):
        pair = one({"chosen": f"It is{sides[0]}", "rejected": f"It is{sides[1]}"}, pairs=True)
        assert pair == tuple(("It is", each) for each in sides)
    pair = one(
        {"chosen": talk("Q", "A", "q", "A1"), "rejected": talk("Q", "A", "q", "A2", "q", "a")}, pairs=True
    )
    assert [texts(each) for each in pair] == [(["Q", "A", "q"], ["A1"]), (["Q", "A", "q"], ["A2", "q", "a"])]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "rejected is missing"),
        ({"prompt": None, "chosen": "yes", "rejected": "no"}, "prompt is missing"),
        ({"ask": "Q", "chosen": talk("A1"), "rejected": talk("A2")}, "--columns prompt=NAME"),
        ({"prompt": "Q", "chosen": "A", "rejected": [1]}, r"rejected is \[1\]"),
        ({"chosen": talk("Q1", "A"), "rejected": talk("Q2", "A")}, "do not answer one prompt"),
        ({"chosen": talk("S", "Q", "A"), "rejected": talk("S", "Q")}, "do not answer one prompt"),
        ({"prompt": "Q", "completion": "A"}, "give prompt, chosen and rejected"),
    ],
)
def test_bad_preferences(record, cause):
    with pytest.raises(DataError, match=cause):
        one(record, pairs=True)
