"""Whole runs on a tiny Llama: what they write, and that nothing is lost."""

import csv
import errno
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tiny_run import FLAGS, OPTIONS, RECORDS

import shadegrad as sg
from shadegrad import models
from shadegrad.cli import main, make_parser
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.runtime.settings import current_precision
from shadegrad.train import finetune
from shadegrad.train.results import checkpoint
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

FIXTURES = Path(__file__).with_name("fixtures")


def saved_steps(tmp_path):
    return sorted(int(path.stem[-6:]) for path in (tmp_path / "adapter-checkpoints").iterdir())


def test_a_run_learns_and_writes_its_files(plain_model, unbroken):
    before, after = unbroken.held_out_losses
    assert after < before - 0.5
    folder = unbroken.adapter.parent
    rows = list(csv.DictReader((folder / "adapter-loss.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows[1:]] == pytest.approx(unbroken.losses)
    assert (folder / "adapter-loss.png").read_bytes().startswith(b"\x89PNG")
    logits = [
        models.load(plain_model, lora=lora, device="vulkan", context=64, chunks=[16]).logits("the rain")
        for lora in (None, unbroken.adapter, unbroken.peft_folder)
    ]
    np.testing.assert_array_equal(logits[1], logits[2])
    assert np.abs(logits[1] - logits[0]).max() > 0.1


def test_without_progress_only_what_the_user_must_know_is_said(run, plain_model, tmp_path, capfd):
    run()
    assert capfd.readouterr() == ("", "")
    asked, answer = RECORDS[0]["messages"]
    odd = [
        {"messages": [asked, answer | {"thinking": "Hm"}]},
        {"messages": [asked, answer | {"content": "rain " * 40}]},
        RECORDS[0] | {"weight": 0},
    ]
    finetune(plain_model, RECORDS + odd, tmp_path / "b.gguf", **OPTIONS)
    said = capfd.readouterr().err.splitlines()
    for line, words in zip(said, ("weight 0", "leaves out the last answer's", "truncated 1"), strict=True):
        assert words in line


def test_ctrl_c_saves_and_resuming_gives_the_same_bits(run, unbroken, at_step, tmp_path):
    at_step(3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert saved_steps(tmp_path) == [2, 3]
    assert not (tmp_path / "adapter.gguf").exists()
    resumed = run(auto_resume=True, recompute="on")
    assert resumed.adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert (resumed.losses, resumed.held_out_losses) == (unbroken.losses, unbroken.held_out_losses)


def test_a_full_disk_keeps_the_last_checkpoint(run, unbroken, at_step, monkeypatch, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(3, lambda _: patch.setattr(os, "fsync", full))
        with pytest.raises(sg.TrainingError, match=r"cannot save step 4: .*No space.*step-000002"):
            run()
    assert saved_steps(tmp_path) == [2]
    assert (
        run(resume_from=tmp_path / "adapter-checkpoints").adapter.read_bytes()
        == unbroken.adapter.read_bytes()
    )


def test_a_kill_in_the_middle_of_a_save(plain_model, run, unbroken, python, tmp_path):
    script = f"""
        import os, signal
        from shadegrad.train import finetune
        from shadegrad.train.results import checkpoint
        real = checkpoint.save
        def save(state, folder):
            if state.step == 4:
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            return real(state, folder)
        checkpoint.save = save
        finetune({str(plain_model)!r}, {RECORDS!r}, {str(tmp_path / "adapter.gguf")!r}, **{OPTIONS!r})
    """
    assert python(script).returncode == -signal.SIGKILL
    assert run(auto_resume=True).adapter.read_bytes() == unbroken.adapter.read_bytes()


def test_a_loss_that_is_not_finite_writes_no_adapter(run, at_step, tmp_path):
    def spoil(steps):
        steps._decoder.weights["output_norm.weight"].fill_(np.nan)

    at_step(4, spoil)
    with pytest.raises(sg.TrainingError, match=r"at step 4 the loss is nan.*step-000002"):
        run()
    assert (saved_steps(tmp_path), (tmp_path / "adapter.gguf").exists()) == ([2], False)


def test_an_adapter_goes_on_learning(run, unbroken):
    assert run(lora=unbroken.adapter).held_out_losses[0] == unbroken.held_out_losses[1]


def test_a_step_is_the_same_however_it_is_divided(run, unbroken):
    with pytest.raises(sg.ArgumentError, match="more than the batch of 2"):
        run(micro_batch=3)
    np.testing.assert_allclose(run(micro_batch=2).losses, unbroken.losses, rtol=1e-4)


def test_rows_of_one_example_need_no_bounds(plain_model, tmp_path, monkeypatch):
    records = [
        {"messages": [RECORDS[0]["messages"][0], {"role": "assistant", "content": "the rain " * count}]}
        for count in (4, 5, 6, 7)
    ]
    real, bounds = sg.attention, []
    monkeypatch.setattr(sg, "attention", lambda *x, **more: bounds.append(more["bounds"]) or real(*x, **more))
    alone = finetune(plain_model, records, tmp_path / "a.gguf", **OPTIONS).losses
    assert {type(each) for each in bounds} == {type(None)}
    monkeypatch.setattr("shadegrad.train.finetuning.is_packed", lambda _: True)
    bounded = finetune(plain_model, records, tmp_path / "b.gguf", **OPTIONS).losses
    assert bounds[-1] is not None
    np.testing.assert_allclose(alone, bounded, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"lr_scheduler": "linear", "lr_min": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"lr_scheduler": "cosine", "warmup_ratio": 0.25}, [1, 1, 0.75, 0.25]),
    ],
)
def test_learning_rates(options, rates):
    assert [Settings(learning_rate=1, **options).rate(step, 4) for step in range(4)] == pytest.approx(rates)


def test_the_command(plain_model, tmp_path, capfd):
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(map(json.dumps, RECORDS)))
    command = ["finetune", str(plain_model), "-f", str(data), "--output-adapter", str(tmp_path / "a.gguf")]
    options = [
        "--device",
        "vulkan",
        "-c",
        "64",
        "-b",
        "8",
        "--lora-rank",
        "4",
        "--lora-modules",
        "attn_q,attn_v",
    ]
    assert main([*command, *options]) == 0
    printed = capfd.readouterr()
    assert not printed.out
    assert all(words in printed.err for words in ("tokens/s", "left", "held-out loss", "a-peft"))
    assert main([*command, "--lora-modules", "q_proj"]) == 1
    assert "'q_proj'; use attn_q" in capfd.readouterr().err


def test_what_the_first_release_stored_still_opens(plain_model, run, unbroken):
    """The files in fixtures/ are never made again."""
    source, saved = (
        open_model(plain_model, progress=False),
        checkpoint.load(FIXTURES / "checkpoint-v1.safetensors"),
    )
    assert (saved.step, sorted(saved.weights.matrices)[0], len(saved.history.series("loss"))) == (
        3,
        "blk.0.attn_q",
        3,
    )
    stored = read_adapter(FIXTURES / "adapter-v1.gguf", source)
    np.testing.assert_array_equal(read_adapter(FIXTURES / "adapter-v1-peft", source).flat(), stored.flat())
    resumed = run(resume_from=FIXTURES / "checkpoint-v1.safetensors")
    np.testing.assert_allclose(read_adapter(resumed.adapter, source).flat(), stored.flat(), atol=1e-3)


def test_a_checkpoint_serves_as_an_adapter(plain_model, unbroken):
    source, last = open_model(plain_model), max(unbroken.adapter.with_name("adapter-checkpoints").iterdir())
    np.testing.assert_array_equal(
        read_adapter(last, source).flat(), read_adapter(unbroken.adapter, source).flat()
    )


def test_a_request_to_end_saves(run, at_step, tmp_path):
    at_step(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert saved_steps(tmp_path) == [2, 3]


def test_a_run_outlives_the_reader_of_its_output(plain_model, unbroken, tmp_path):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    command = ["finetune", plain_model, "-f", "chats.jsonl", "--output-adapter", "a.gguf", *FLAGS]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "shadegrad", *command], cwd=tmp_path, stdout=pipe, stderr=pipe
        )
    assert done.returncode == 0
    assert (tmp_path / "a.gguf").read_bytes() == unbroken.adapter.read_bytes()


def test_a_run_outlives_a_full_disk_under_its_messages(run, unbroken, monkeypatch):
    class Full(io.StringIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stderr", full := Full())
    assert run(progress=True).losses == unbroken.losses
    assert sys.stderr is full


@pytest.mark.parametrize("every", [0, 100])
def test_no_ten_minutes_pass_without_a_checkpoint(run, monkeypatch, every):
    clock, saved, train, save = SimpleNamespace(now=0), [], Steps.train, checkpoint.save

    def four_minutes(*given):
        clock.now += 240
        return train(*given)

    monkeypatch.setattr(Steps, "train", four_minutes)
    monkeypatch.setattr(
        checkpoint, "save", lambda each, folder: saved.append(each.step) or save(each, folder)
    )
    monkeypatch.setattr(
        "shadegrad.train.loop.time",
        SimpleNamespace(monotonic=lambda: clock.now, perf_counter=time.perf_counter),
    )
    steps = len(run(checkpoint_save_steps=every).losses)
    assert saved == sorted({*range(2, steps + 1, 2), *[steps] * bool(every)})


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_run_has_its_own_precision(run, monkeypatch, precision):
    real, seen = sg.linear, set()
    monkeypatch.setattr(sg, "linear", lambda *given: seen.add(current_precision.get()) or real(*given))
    with sg.precision({"fast": "exact", "exact": "fast"}[precision]):
        run(precision=precision)
    assert seen == {precision}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "high"}, "precision"),
        ({"template_options": "enable_thinking"}, "give a dict of JSON values"),
        ({"template_options": {"when": object()}}, "give a dict of JSON values"),
    ],
)
def test_bad_options_are_named(run, options, message):
    with pytest.raises(sg.Error, match=message):
        run(**options)


def test_several_files_are_all_trained_on(plain_model, unbroken, tmp_path):
    for name, records in (("a.jsonl", RECORDS[:7]), ("b.jsonl", RECORDS[7:])):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    files = ["-f", str(tmp_path / "a.jsonl"), "-f", str(tmp_path / "b.jsonl")]
    assert (
        main(["finetune", str(plain_model), *files, "--output-adapter", str(tmp_path / "a.gguf"), *FLAGS])
        == 0
    )
    assert (tmp_path / "a.gguf").read_bytes() == unbroken.adapter.read_bytes()


@pytest.mark.parametrize(
    "line",
    [
        "finetune m -f d --output-adapter o.gguf --lora a --lora b",
        "finetune m -f d --output-adapter a --output-adapter b",
        "finetune m -f d --output-adapter o.gguf --resume-from a --resume-from=b",
        "finetune m -f d --output-adapter o.gguf --checkpoint-save-dir a --checkpoint-save-dir b",
        "generate m -p hi --lora a --lora b",
        "generate m -p hi --chat-template a --chat-template b",
        "quantize m -o a --output b",
        "emit add --lang wgsl -o a -o b",
    ],
)
def test_a_second_value_for_one_path_is_an_error(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "given twice (a and b)" in capsys.readouterr().err


def test_a_file_in_an_unknown_users_home_is_missing(run):
    with pytest.raises(sg.Error, match="cannot be read"):
        run(chat_template="~no such user/chat.jinja")
    for flag in ("--chat-template", "--tools"):
        assert main(["generate", "m", "-p", "hi", flag, "~no such user/file"]) == 1


@pytest.mark.parametrize("line", ["generate m -p hi", "finetune m -f d --output-adapter o.gguf"])
def test_second_template_options_are_an_error(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), "--template-options", '{"a": 1}', "--template-options", '{"b": 1}'])
    assert "given twice" in capsys.readouterr().err


def test_the_command_shows_a_warning_as_a_plain_line(plain_model, capfd):
    flags = ["-p", "hi", "-n", "1", "-c", "64", "--chunks", "16", "--template-options", '{"brief": true}']
    assert main(["generate", str(plain_model), *flags]) == 0
    assert "shadegrad: the chat template does not use 'brief'" in capfd.readouterr().err.splitlines()


def test_a_later_number_overrides_an_earlier_one():
    assert make_parser().parse_args(["generate", "m", "-p", "hi", "-c", "8", "-c", "16"]).context == 16


@pytest.mark.heavy
def test_a_gpus_schedules_learn_the_same(run):
    """Under a GPU's limits the products and attention go to the matrix units."""
    plain, rounded = (
        run(device=sg.device("vulkan", limits=limits), quantize="q8_0") for limits in (None, "nvidia")
    )
    assert plain.losses != rounded.losses
    np.testing.assert_allclose(rounded.losses, plain.losses, rtol=0.01)
