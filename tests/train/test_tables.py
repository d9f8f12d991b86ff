"""CSV, TSV and Parquet files, and folders of them."""

import csv
import datetime
import io
import json
import re
import shutil
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shadegrad.core.errors import ArgumentError, DataError
from shadegrad.train.inputs import Inputs
from shadegrad.train.readers import data_files
from shadegrad.train.readers.data_folders import files_in
from shadegrad.train.readers.reading import read
from shadegrad.train.results import history
from shadegrad.train.results.outputs import Outputs

PAIRS = [('Say "hi", twice', "hi;\thi\n\nhi"), ("007", "1.50"), ("NA", "null"), ("Grüße\u2028世界", "TRUE")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHAT = [{"role": "user", "content": 'It\'s\n"Q"'}, {"role": "assistant", "content": "A"}]


def records(data, columns=None, said=None, **options):
    say = str if said is None else said.append
    return [record for each in read(data, say, columns, **options) for _, record in each.records]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def save(tmp_path):
    def write(content, name, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(
                pa.Table.from_pylist(content) if isinstance(content, list) else content, path, **options
            )
        return path

    return write


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_tables_as_they_are_saved(name, delimiter, save):
    head = ["prompt", "completion"]
    plain = table([head, *PAIRS], delimiter=delimiter)
    shapes = [
        [[" Prompt ", "COMPLETION "], *PAIRS],
        [[], head, ["", ""], *PAIRS[:2], [" "], *PAIRS[2:], ["", "", ""]],
        [[*each, "", ""] for each in (head, *PAIRS)],
        [head, *([*each, ""] for each in PAIRS)],
        [[*head, "notes"], *PAIRS],
        [["", *head], *([at, *each] for at, each in enumerate(PAIRS))],
        [["Our questions, 2024", ""], ["Exported", "today"], ["", ""], head, *PAIRS],
        [head, *PAIRS[:2], head, *PAIRS[2:]],
    ]
    for text in (
        f"\ufeff{plain}",
        plain.replace("\r\n", "\r").rstrip(),
        f"sep={delimiter}\r\n{plain}",
        table([head, *PAIRS], delimiter=delimiter, quoting=csv.QUOTE_ALL),
        *(table(each, delimiter=delimiter) for each in shapes),
    ):
        assert records(save(text, name)) == PAIRS, text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a.csv"])
def test_excels_unicode_text(name, encoding, save):
    text = "\ufeff" + table([["prompt", "completion"], *PAIRS], delimiter="\t")
    assert records(save(text.encode(encoding), name)) == PAIRS


def test_spaces_in_cells(save):
    assert records(save("prompt,completion\nQ: , A\n", "a.csv")) == [("Q: ", " A")]
    assert records(save('prompt, completion\nQ, "A, B"\n', "a.csv")) == [("Q", "A, B")]


def test_one_column_and_long_cells(save):
    limit, long = csv.field_size_limit(), "x" * 200_000
    assert records(save(f'Text\na, b; c\n"d\ne"\n{long}', "a.csv")) == ["a, b; c", "d\ne", long]
    assert csv.field_size_limit() == limit
    assert records(save("id,text\n1,a\n2,\n", "a.csv")) == ["a", ""]


@pytest.mark.parametrize(
    "answers",
    [['"open', "b"], ['"Hi," she said', "b"], ['"Hi"', "b"], ['5" nail', '"a, b"'], ['"a', '"b']],
)
def test_a_tsv_file_may_have_no_quoting(answers, save):
    text = "prompt\tcompletion\n" + "".join(f"q\t{each}\n" for each in answers)
    for name in ("a.tsv", "a.txt"):
        assert records(save(text, name)) == [("q", each) for each in answers]


@pytest.mark.parametrize("answer", ["a\nb", "a\tb", "if a:\n\tb", '"a"', "a\n"])
def test_a_tsv_file_may_have_quoting(answer, save):
    for row in (("q", answer), (answer, "a")):
        rows = [("prompt", "completion"), row, ("q", "a")]
        assert records(save(table(rows, delimiter="\t"), "a.tsv")) == rows[1:]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda x: repr(x).replace("}, {", "}\n {")])
def test_messages_in_a_cell(spell, save):
    for row in ({"messages": CHAT, "tools": [{"name": "f"}]}, {"prompt": CHAT[:1], "completion": CHAT[1:]}):
        assert records(save(table([row, map(spell, row.values())]), "a.csv")) == records([row])
    assert records(save(table([ROWS[0], ["Q", spell(CHAT)]]), "a.csv")) == [("Q", spell(CHAT))]


def test_arrays_in_a_cell_as_pandas_writes_them(save):
    parts = np.array([{"type": "text", "text": "} {'array(\", dtype=object)", "image": None}])
    short = [{"role": "user", "content": "Q"}, {"role": "bot", "content": "A"}]
    rows = [{"messages": np.array(each)} for each in (short, [{"role": "user", "content": parts}, CHAT[1]])]
    assert records(save(table([rows[0], *(each.values() for each in rows)]), "a.csv")) == records(rows)


def test_a_part_of_a_column_in_each_format(save):
    pairs = [{"en": prompt, "fr": [completion]} for prompt, completion in PAIRS]
    for path in (
        save([{"both": each, "id": 1} for each in pairs], "a.parquet"),
        save(table([("id", "both"), *enumerate(pairs)]), "a.csv"),
    ):
        assert records(path, "prompt=both.en,completion=both.fr.0") == PAIRS


@pytest.mark.parametrize("text", ["user\tassistant\nprose follows", "name\tage\na\t1", "input,output\na,b"])
def test_a_text_file_that_is_no_known_table_stays_text(text, save):
    assert [each.text for each in read(save(text, "a.txt"), str)] == [text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('question,answer\n"a\nb",c\n\nq,\n', "row 4 (line 5): answer is missing"),
        ("question,answer\nq\n", "row 2: answer is missing"),
        ("question,answer\nWell,why,a\n", "row 2: the row has 3 cells, but the header has 2"),
        ("question,answer,notes\nWell, why,a,\n", "row 2: the row has 4 cells"),
        ('question,answer\nq,"open\nq,a\n', "row 2: a cell that opens with a quote"),
        ('question\tanswer\nq\t"open\nq\t5"\n', "line 3: this is either a row or part of a quoted cell"),
        ("question,answer,answer\nq,a,b\n", "row 1: the columns ['answer', 'answer']"),
        (
            "Frage;Antwort;Art\nWas, bitte;a;text\n",
            "row 1: the record has the fields ['Frage', 'Antwort', 'Art']",
        ),
        ("Titel\nFrage,Antwort\nq,a\n", "row 2: the record has the fields ['Frage', 'Antwort']"),
        ("messages\n[{\n", "row 2: messages is '[{', which is not valid JSON"),
        ("question,answer\ncafé,a\n".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(content, cause, save):
    with pytest.raises(DataError, match=re.escape(f"a.csv, {cause}")):
        records(save(content, "a.csv"))


def test_a_header_is_asked_for_only_where_there_may_be_none(save):
    for content, end in (("Why?,Because\n", "must name its columns"), ("chosen,rejected\n", "--loss dpo")):
        with pytest.raises(DataError, match=f"{end}$"):
            records(save(content, "a.csv"))


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet_loads_only_the_columns_in_use(kind, save, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_BYTES", 1000)
    columns = {
        name: pa.array([each[at] for each in PAIRS], kind) for at, name in enumerate(("Q.1", "Completion"))
    }
    images = [{"bytes": bytes([at]) * 2000} for at in range(4)]
    path = save(
        pa.table({"image": images, **columns, "__index_level_0__": range(4)}), "a.parquet", row_group_size=3
    )
    said = []
    assert records(path, "prompt=Q.1", said) == PAIRS
    assert said[0] == "ignoring the fields 'image'"


def test_nested_parquet_is_as_its_json(save):
    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [call]}]}

    rows = [calling(a=1), {"messages": CHAT}, calling(b="x")]
    assert records(save(rows, "a.parquet", row_group_size=2)) == records(rows)
    lists = {"from": ["human", "gpt"], "value": [each["content"] for each in CHAT]}
    assert records(save([{"conversations": lists}], "a.parquet")) == records(rows[1:2])
    maps = pa.array([[list(each.items()) for each in CHAT]], pa.large_list(pa.map_(pa.string(), pa.string())))
    assert records(save(pa.table({"messages": maps}), "a.parquet")) == records(rows[1:2])
    stamped = [{"messages": [CHAT[0] | {"at": datetime.datetime(2024, 2, 3, 4, 5)}]}]
    assert records(save(stamped, "a.parquet"))[0].conversation.messages[0]["at"] == "2024-02-03 04:05:00"


def test_numbers_in_parquet(save):
    for text, column in {
        "0": [0],
        "0.1": pa.array([0.1], pa.float32()),
        "1.50": [Decimal("1.50")],
        "2024-02-03": [datetime.date(2024, 2, 3)],
    }.items():
        assert records(save(pa.table({"text": column}), "a.parquet")) == [text]


def test_bad_parquet_is_named(save):
    whole = save(ROWS, "a.parquet").read_bytes()
    for content, cause in (
        ([*ROWS, {"prompt": "q"}], ", row 5: completion is missing"),
        (pa.table({"text": [1.0, float("nan")]}), ", row 2: text is missing"),
        (pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), ", row 2: text cannot be read"),
        ([{"a": "q", "b": "a"}], r": .*\['a', 'b'\].*--columns"),
        (whole[:-9], " is damaged"),
        (whole[:4] + bytes(40) + whole[44:], " is damaged"),
        ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
    ):
        with pytest.raises(DataError, match=rf"a\.parquet{cause}"):
            records(save(content, "a.parquet"))


def test_a_small_parquet_file_that_unpacks_past_the_limits(save, monkeypatch):
    repeated = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 1_000_000])
    messages = pa.ListArray.from_arrays([0, 100_000], pa.StructArray.from_arrays([repeated], ["content"]))
    for columns in ({"text": repeated}, {"messages": messages}):
        with pytest.raises(DataError, match="larger than the limit"):
            records(save(pa.table(columns), "a.parquet", store_schema=False, write_statistics=False))
    monkeypatch.setattr(data_files, "MAX_BYTES", 50_000)
    for kind in (pa.string(), pa.large_string()):
        column = pa.table({"text": pa.array(["x" * 1000] * 100, kind)})
        for options in ({}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}):
            assert len(records(save(column[:10], "a.parquet", **options))) == 10
            with pytest.raises(DataError, match="larger than the limit"):
                records(save(column, "a.parquet", **options))
    monkeypatch.setattr(data_files, "MAX_RECORDS", 3)
    with pytest.raises(DataError, match=r"a\.parquet: the limit is 3 records"):
        records(save(ROWS, "a.parquet"))


def test_a_checkout_from_the_hub(save, tmp_path):
    save(ROWS[2:], "data/train-00001-of-00002.parquet")
    save(ROWS[:2], "data/train-00000-of-00002.parquet")
    save([{"text": "held out"}], "data/validation-00000-of-00001.parquet")
    save([{"text": "tested"}], "data/test-00000-of-00001.parquet")
    about = ("README.md", "LICENSE.txt", "dataset_infos.json", ".git/a.txt", "._a.csv")
    for name in (*about, "train.csv", "all.csv", "load.py"):
        save("not data", name)
    said = []
    assert records(tmp_path, said=said) == PAIRS
    assert [each.removeprefix(f"{tmp_path}: ") for each in said] == [
        "reading data/train-00000-of-00002.parquet, data/train-00001-of-00002.parquet",
        "leaving out all.csv, data/test-00000-of-00001.parquet, data/validation-00000-of-00001.parquet "
        "(not in the training split)",
        "leaving out train.csv (the same data in another format)",
        "leaving out load.py (not a known kind of data file)",
    ]
    assert records(tmp_path, held_out=True) == ["held out"]


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        (
            "a.csv b/a.jsonl contest.txt latest.json license_plates.json",
            "b/Test/a.csv devSet.tsv wiki.valid.txt",
        ),
        ("2023/train.csv 2024/train.jsonl more.csv", "2024/train.json ~$more.csv"),
        ("intro.md training.md", "testing.md README_zh.md"),
    ],
)
def test_which_files_a_folder_gives(taken, left, save, tmp_path):
    for name in (*left.split(), *reversed(taken.split())):
        save("x", name)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert files_in(tmp_path) == [tmp_path / each for each in taken.split()]


def test_a_pattern_is_expanded_as_a_shell_would(save, tmp_path):
    files = [save(ROWS[:2], "data/train/[0].parquet"), save(ROWS[2:], "data/train/[1].parquet")]
    assert records(files[0]) == PAIRS[:2]
    assert Inputs.given("", tmp_path / "data/**", None, None, None).paths == files
    said = []
    assert (records(tmp_path / "data/*/*.parquet", said=said), said) == (PAIRS, [])
    save(ROWS, "data/test/0.parquet")
    assert records(tmp_path / "data/*/*.parquet", said=said) == PAIRS * 2
    assert "training on test/0.parquet too" in said[0]
    with pytest.raises(DataError, match=r"\*\.csv cannot be read: no file"):
        records(tmp_path / "*.csv")


def test_a_folder_with_nothing_to_train_on(save, tmp_path):
    with pytest.raises(DataError, match="holds no Parquet, JSON, CSV, TSV or text file"):
        records(tmp_path)
    path = save(ROWS, "test/test.parquet")
    with pytest.raises(DataError, match=r"only test or validation data \(test/test.parquet\)"):
        records(tmp_path)
    assert records(path) == records(tmp_path, held_out=True) == PAIRS
    shutil.move(path, path.with_name("a.parquet"))
    assert records(path.parent) == PAIRS


def test_a_run_may_write_into_its_data_folder_but_not_over_its_data(save, tmp_path):
    outputs, data = Outputs.beside(tmp_path / "a.gguf"), save(json.dumps(ROWS), "data.json")
    history.History().write_csv(outputs.log)
    save("{}", "a-earlier-1/a-peft/adapter_config.json")
    paths = Inputs.given("model", tmp_path, None, None, None).paths
    outputs.check(paths)
    assert files_in(tmp_path) == [data]
    save("text\nmine\n", outputs.log.name)
    with pytest.raises(ArgumentError, match=r"a-loss\.csv is an input"):
        outputs.check(Inputs.given("model", tmp_path, None, None, None).paths)
