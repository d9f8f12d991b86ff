"""A dry run: what it shows, that it spends nothing, and that a real run then does as it said."""

import ast
import gc
import io
import json
import math
import re
import sys

import numpy as np
import pytest
from gguf import GGUFWriter
from tiny_run import FLAGS, OPTIONS, RECORDS

import shadegrad as sg
from shadegrad import cli
from shadegrad.models import write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.tensors import MappedFile
from shadegrad.models.sources.opening import open_model
from shadegrad.train import finetune
from shadegrad.train.dry_run.excerpts import Span, marked_lines


def chat(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": each} for at, each in enumerate(texts)]}


@pytest.fixture
def dry(plain_model):
    return lambda data=RECORDS, model=plain_model, **changes: finetune(
        model, data, dry_run=True, **OPTIONS | changes
    )


@pytest.fixture
def device():
    gc.collect()
    return sg.device("vulkan")


@pytest.fixture
def leave(device, monkeypatch):
    """Makes so many bytes free."""
    pool = device._connection.pool
    return lambda size: monkeypatch.setattr(pool, "capacity", device.memory().in_use + size)


@pytest.fixture(scope="module")
def shown(plain_model):
    data = [
        chat("hi \x1b[2J\u202e\\n 日本", "it's 'so'\n  learned  no"),
        chat("nothing to learn"),
        chat("go on", "the rain " * 30),
        chat("far " * 40, "too late"),
        chat("a", "b") | {"id": 7},
    ]
    return finetune(plain_model, data, dry_run=True, **OPTIONS | {"context": 96, "val_split": 0})


def test_learned_tokens_are_marked_and_text_stays_text(shown):
    given, answer, _ = shown.samples[0].spans
    assert given[:2] == (
        "<|im_start|>user\nhi \x1b[2J\u202e\\n 日本<|im_end|>\n<|im_start|>assistant\n",
        False,
    )
    assert answer[:2] == ("it's 'so'\n  learned  no<|im_end|>", True)
    lines = str(shown).split("\n")
    assert all(each.isprintable() for each in lines)
    marked = [each.split(maxsplit=1) for each in lines[1:4]]
    assert [(mark, ast.literal_eval(text)) for mark, text in marked] == [
        ("given", given.text),
        ("learned", answer.text),
        ("given", "\n"),
    ]


def test_it_prints_on_a_console_that_lacks_the_characters(shown, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    print(shown, flush=True)
    assert rb"\u65e5\u672c" in stream.buffer.getvalue()


def test_it_tells_lengths_before_cutting_and_what_is_left_out(shown, plain_model):
    whole = open_model(plain_model).load_tokenizer().encode_chat(chat("go on", "the rain " * 30)["messages"])
    assert shown.lengths.longest == len(whole) > 97
    assert (shown.examples, shown.truncated, shown.dropped) == (3, 2, 2)
    longest = shown.samples[1]
    assert "ends at the context" in longest.title
    assert sum(each.tokens for each in longest.spans) == 97
    assert shown.learned_tokens == sum(x.tokens for each in shown.samples for x in each.spans if x.learned)
    for note in ("ignoring the fields 'id'", "dropped 1 example with no answer", "truncated 2 examples"):
        assert note in str(shown)


@pytest.mark.parametrize("unit", ["word ", "\n", "語", "\x00", "x"])
def test_long_texts_and_conversations_lose_only_their_middle(unit):
    spans = [Span(f"<{at}>{unit * 5000}</{at}>", at % 2 == 1, 10) for at in range(40)]
    lines = list(marked_lines(spans))
    assert len(lines) == 16
    assert max(map(len, lines)) < 98
    assert lines[6] == "...      350 more tokens, 170 of them learned"
    for at, (first, second, last) in ((0, lines[:3]), (39, lines[-3:])):
        assert first.startswith(f"{'learned' if at else 'given':9}'<{at}>")
        left_out, end = re.fullmatch(r" +\.\.\. ([\d,]+) characters \.\.\. (.*)", last).groups()
        start, end = ast.literal_eval(first[9:] + second[9:]), ast.literal_eval(end)
        assert spans[at].text == start + spans[at].text[len(start) :][: int(left_out.replace(",", ""))] + end


def test_a_pair_is_shown_as_its_prompt_and_both_answers(dry):
    pair = {"prompt": [{"role": "user", "content": "which?"}], "chosen": "this", "rejected": "that"}
    report = str(dry([pair], loss="dpo"))
    assert report.count("which?") == 1
    assert "chosen   'this<|im_end|>'" in report
    assert "rejected 'that<|im_end|>'" in report
    assert "1 pair to train on" in report


def test_each_of_several_files_is_counted(dry, tmp_path):
    files = {"short.jsonl": RECORDS, "long.jsonl": [chat("go on", "the rain " * 30)]}
    for name, records in files.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    report = " ".join(str(dry(tmp_path / "short.jsonl", val_file=tmp_path / "long.jsonl")).split())
    assert "short.jsonl: 20 examples, 0 truncated" in report
    assert "long.jsonl: 1 example, 0 truncated" in report
    assert "split 1 example into windows" in report
    assert "20 examples to train on, 1 held out" in report


def test_a_real_run_takes_the_steps_and_the_memory_that_were_planned(dry, run, device):
    kernels, before = len(device.compiled_kernels()), device.memory().in_use
    device.reset_peak_memory()
    planned = dry()
    assert (len(device.compiled_kernels()), device.memory().peak) == (kernels, before)
    assert planned.fits
    result = run()
    assert len(result.losses) == planned.steps
    assert device.memory().peak - before == pytest.approx(planned.memory.total, rel=0.001)
    assert planned.parameters == sum(math.prod(x.shape) for x in read_gguf(result.adapter).tensors.values())


def test_it_takes_the_saving_that_a_run_must(dry, leave):
    plain = dry().memory
    leave(plain.total - 1)
    saving = dry().memory
    assert ("nothing" in plain.saving, "layers" in saving.saving) == (True, True)
    assert saving.total < plain.total == saving.free + 1
    assert "--recompute" in dry(recompute="off").problem


def test_the_command_reports_a_run_that_does_not_fit_and_fails(plain_model, tmp_path, leave, capsys):
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    command = ["finetune", str(plain_model), "-f", str(data), *FLAGS, "--dry-run", "--max-steps", "3"]
    assert cli.main([*command, "--output-adapter", str(tmp_path / "new" / "adapter.gguf")]) == 0
    assert "3 steps" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [data]
    leave(700_000)
    assert cli.main(command) == 1
    out, err = capsys.readouterr()
    assert "learned  'the rain" in out
    assert re.search(r"needs [\d.]+ .B, and 700.0 kB are free; .* shorter context", " ".join(out.split()))
    assert "does not fit" in err


def test_it_finds_the_checkpoint_and_refuses_what_a_run_would(dry, unbroken):
    def files():
        # A folder's own time changes when it is tried for writing.
        return {x: x.is_file() and x.stat().st_mtime_ns for x in unbroken.adapter.parent.rglob("*")}

    before, resuming = files(), {"output_adapter": unbroken.adapter, "auto_resume": True}
    assert dry(**resuming).resumes_after == len(unbroken.losses)
    with pytest.raises(sg.Error, match="lora_rank 4"):
        dry(**resuming, lora_rank=2)
    with pytest.raises(sg.Error, match="is an input"):
        dry(**resuming, lora=unbroken.adapter)
    assert files() == before


def sparse_model(small, path, sizes):
    """The small model, with each size that is a key of `sizes` changed, and a hole for its weights."""
    file, writer = read_gguf(small), GGUFWriter(path, "llama")
    for key, (value, kind, item) in file.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            value = sizes.get(value, value) if key.endswith("_length") else value
            writer.add_key_value(key, value, kind, item)
    total = 0
    for name, stored in file.tensors.items():
        shape = [sizes.get(each, each) for each in stored.shape]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size := 4 * math.prod(shape))
        total += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.fout[0].truncate(writer.fout[0].tell() + total + 32)
    writer.close()
    return path


def test_a_model_larger_than_the_device_is_planned_without_reading_it(
    changed_model, dry, leave, tmp_path, monkeypatch
):
    names = (f"model.layers.{at}.mlp.{x}_proj.weight" for at in range(2) for x in ("gate", "up", "down"))
    wide = {x: np.zeros((64, 96) if "down" in x else (96, 64), np.float32) for x in names}
    write_gguf(
        changed_model(wide, intermediate_size=96), small := tmp_path / "small.gguf", "f32", progress=False
    )
    large = sparse_model(small, tmp_path / "large.gguf", {96: 1 << 18})
    real = MappedFile.tensor

    def tensor(self, dtype, shape, offset):
        stored = real(self, dtype, shape, offset)
        return stored._replace(read=lambda: pytest.fail("it was read")) if 1 << 18 in shape else stored

    monkeypatch.setattr(MappedFile, "tensor", tensor)
    leave(300_000_000)
    floats, quantized = dry(model=large), dry(model=large, quantize="q4_0")
    values = 6 * 64 << 18
    assert floats.memory.weights == pytest.approx(values * 4, rel=0.02)
    assert quantized.memory.weights == pytest.approx(values * 18 / 32, rel=0.02)
    assert not floats.fits
    assert "--quantize q4_0" in floats.problem
    assert "--quantize" not in (quantized.problem or "")
