"""Whole runs on a tiny Llama: what they write, and that nothing is lost."""

import csv
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tiny_run import OPTIONS, RECORDS

import shadegrad as sg
from shadegrad import models
from shadegrad.cli import main
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.train import checkpoint, finetune
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def run(plain_model, tmp_path):
    return lambda **changes: finetune(plain_model, RECORDS, tmp_path / "adapter.gguf", **OPTIONS | changes)


@pytest.fixture(scope="module")
def unbroken(plain_model, tmp_path_factory):
    return finetune(plain_model, RECORDS, tmp_path_factory.mktemp("run") / "new" / "adapter.gguf", **OPTIONS)


@pytest.fixture
def at_step(monkeypatch):
    """Runs an action during one step, once."""

    def arrange(number, action):
        real, calls = Steps.train, []

        def train(self, *given):
            calls.append(1)
            if len(calls) == number:
                action(self)
            return real(self, *given)

        monkeypatch.setattr(Steps, "train", train)

    return arrange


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
        from shadegrad.train import finetune, checkpoint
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


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, unbroken, tmp_path):
    folder = shutil.copytree(
        unbroken.adapter.with_name("adapter-checkpoints"), tmp_path / "adapter-checkpoints"
    )
    latest = max(folder.iterdir())
    latest.write_bytes(latest.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(sg.ModelError, match="damaged: its checksum"):
        run(resume_from=latest)
    assert run(auto_resume=True).adapter.read_bytes() == unbroken.adapter.read_bytes()


def test_another_run_is_not_resumed(run, unbroken, plain_model, tmp_path):
    folder = unbroken.adapter.with_name("adapter-checkpoints")
    with pytest.raises(sg.ModelError, match=r"a run with learning_rate 0.02 \(now 0.01\)"):
        run(resume_from=folder, learning_rate=0.01)
    with pytest.raises(sg.ModelError, match="another data"):
        finetune(plain_model, RECORDS[1:], tmp_path / "a.gguf", **OPTIONS, resume_from=folder)
    with pytest.raises(sg.ArgumentError, match="no checkpoint at"):
        run(resume_from=tmp_path / "nowhere")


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


def test_layers_are_recomputed_when_memory_is_short(run, unbroken, monkeypatch):
    real, attempts = sg.capture, []

    def capture(*given):
        attempts.append(1)
        if len(attempts) == 1:
            raise sg.OutOfMemoryError("no room")
        return real(*given)

    monkeypatch.setattr(sg, "capture", capture)
    monkeypatch.setattr(sg, "recompute", lambda *given, real=sg.recompute: attempts.append(0) or real(*given))
    assert run().adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert 0 in attempts


@pytest.mark.parametrize(
    ("output", "message"),
    [("file/adapter.gguf", "cannot write"), ("folder.gguf", "is a folder"), ("adapter.bin", "name a .gguf")],
)
def test_an_output_that_cannot_be_written_is_found_first(tmp_path, output, message):
    (tmp_path / "file").touch()
    (tmp_path / "folder.gguf").mkdir()
    with pytest.raises(sg.ArgumentError, match=message):
        finetune("never opened", RECORDS, tmp_path / output)


def test_the_model_is_not_overwritten(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(sg.ArgumentError, match="is an input"):
        finetune(tmp_path / "model.gguf", RECORDS, tmp_path / "model.gguf")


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


def test_a_request_to_end_saves_even_if_nobody_reads_the_progress(run, at_step, monkeypatch, tmp_path):
    def gone(*_):
        raise BrokenPipeError

    def end(_):
        monkeypatch.setattr("rich.console.Console.print", gone)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("shadegrad.train.loop._LINE_SECONDS", 0)
    at_step(3, end)
    with pytest.raises(BrokenPipeError):
        run()
    assert saved_steps(tmp_path) == [2, 3]


def test_a_model_with_other_matrices_is_not_resumed(changed_model, plain_model, unbroken, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    other = changed_model({name: -safetensors.numpy.load_file(plain_model / "model.safetensors")[name]})
    with pytest.raises(sg.ModelError, match="another model"):
        finetune(
            other,
            RECORDS,
            tmp_path / "a.gguf",
            **OPTIONS,
            resume_from=unbroken.adapter.with_name("adapter-checkpoints"),
        )


@pytest.mark.heavy
def test_a_gpus_schedules_learn_the_same(run):
    """Under a GPU's limits the products and attention go to the matrix units."""
    plain, rounded = (
        run(device=sg.device("vulkan", limits=limits), quantize="q8_0") for limits in (None, "nvidia")
    )
    assert plain.losses != rounded.losses
    np.testing.assert_allclose(rounded.losses, plain.losses, rtol=0.01)
