"""The held-out loss during a run, the best adapter, a run's length, and `on_step`."""

import csv
import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from tiny_run import FLAGS, OPTIONS, RECORDS

import shadegrad as sg
from shadegrad.cli import main
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.train import Objective, evaluate, finetune
from shadegrad.train.identity import differences
from shadegrad.train.results.best import best_among, verdict
from shadegrad.train.results.history import History
from shadegrad.train.settings import Settings

FEW = RECORDS[:8]
UNLIKE = [
    {"messages": [RECORDS[0]["messages"][0], {"role": "assistant", "content": "zebra quagga okapi 12345"}]}
] * 2
OVERFITS = {"val_file": UNLIKE, "lr_scheduler": "constant", "max_steps": 7, "eval_steps": 2}


@pytest.fixture
def run(plain_model, tmp_path):
    return lambda **changes: finetune(plain_model, FEW, tmp_path / "adapter.gguf", **OPTIONS | changes)


@pytest.fixture(scope="module")
def overfitted(plain_model, tmp_path_factory):
    """A run whose held-out loss falls and then rises, with a copy of its folder from after step 4."""
    folder, seen = tmp_path_factory.mktemp("overfitted"), []

    def on_step(figures):
        seen.append(figures)
        if figures.step == 4:
            shutil.copytree(folder / "run", folder / "after 4")

    result = finetune(plain_model, FEW, folder / "run/adapter.gguf", **OPTIONS | OVERFITS, on_step=on_step)
    return SimpleNamespace(result=result, seen=seen, folder=folder)


def test_the_best_adapter_is_kept_beside_the_last(plain_model, overfitted):
    result, source = overfitted.result, open_model(plain_model)
    losses = dict(zip(result.held_out_steps, result.held_out_losses, strict=True))
    assert list(losses) == [0, 2, 4, 6, 7]
    assert result.best_step == min(losses, key=losses.get) == 2
    assert (result.best_adapter.name, result.best_peft_folder.name) == (
        "adapter-best.gguf",
        "adapter-best-peft",
    )
    np.testing.assert_array_equal(
        *(read_adapter(x, source).flat() for x in (result.best_adapter, result.best_peft_folder))
    )
    options = {"assistant_loss_only": True, "context": 64, "device": "vulkan", "progress": False}
    for step, lora in ((2, result.best_adapter), (7, result.adapter)):
        assert evaluate(plain_model, UNLIKE, lora=lora, **options).loss == pytest.approx(
            losses[step], rel=1e-6
        )


def test_a_callback_gets_what_the_log_has(overfitted):
    result, seen = overfitted.result, overfitted.seen
    assert [(each.step, each.total) for each in seen] == [(step, 7) for step in range(1, 8)]
    assert [each.loss for each in seen] == result.losses
    assert [each.held_out_loss for each in seen if "held_out_loss" in each] == result.held_out_losses[1:]
    assert seen[-1].epoch > 1
    rows = list(csv.DictReader(result.adapter.with_name("adapter-loss.csv").read_text().splitlines()))
    for figures, row in zip(seen, rows[1:], strict=True):
        logged = {"total": 7} | {name: float(x) for name, x in row.items() if x}
        assert json.loads(json.dumps(figures)) == pytest.approx(logged)
    assert pickle.loads(pickle.dumps(seen)) == seen


def test_an_exception_in_the_callback_loses_nothing(run, overfitted, tmp_path):
    def on_step(figures):
        if figures.step == 3:
            raise SystemExit("enough")

    with pytest.raises(SystemExit, match=r"(?s)enough.*step-000003.*--auto-resume"):
        run(**OVERFITS, on_step=on_step)
    best = overfitted.result.best_adapter.read_bytes()
    assert (tmp_path / "adapter-best.gguf").read_bytes() == best

    # The checkpoint has the best adapter too, and the run may end where it stopped.
    (tmp_path / "adapter-best.gguf").unlink()
    ended = run(**OVERFITS | {"max_steps": 3}, auto_resume=True)
    assert (ended.held_out_steps, ended.losses) == ([0, 2, 3], overfitted.result.losses[:3])
    assert ended.best_adapter.read_bytes() == best

    extended = run(**OVERFITS, auto_resume=True)
    assert extended.adapter.read_bytes() == overfitted.result.adapter.read_bytes()
    assert (extended.best_step, extended.best_adapter.read_bytes()) == (2, best)
    assert not list(tmp_path.glob("*earlier*"))


def test_a_best_adapter_from_after_the_checkpoint_is_moved_aside(run, overfitted, tmp_path, capfd):
    shutil.copytree(overfitted.folder / "after 4", tmp_path, dirs_exist_ok=True)
    shutil.copy(overfitted.result.adapter, tmp_path / "adapter-best.gguf")
    result = run(**OVERFITS | {"max_steps": 4}, auto_resume=True)
    assert result.best_adapter.read_bytes() == overfitted.result.best_adapter.read_bytes()
    (moved,) = tmp_path.glob("adapter-earlier-*/*")
    assert moved.read_bytes() == overfitted.result.adapter.read_bytes()
    assert "a best adapter that is not the checkpoint's" in capfd.readouterr().err


def test_the_start_may_be_the_best(plain_model, overfitted, tmp_path, capfd):
    for name, records in (("a", FEW), ("b", UNLIKE[:1]), ("c", UNLIKE[1:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = [
        f"--{flag}={tmp_path / name}.jsonl"
        for flag, name in zip(["data", *["val-file"] * 2], "abc", strict=True)
    ]
    start = overfitted.result.best_adapter
    more = [
        f"--output-adapter={tmp_path / 'a.gguf'}",
        f"--lora={start}",
        "--max-steps=2",
        "--eval-steps=1",
        "--num-epochs=9",
    ]
    assert main(["finetune", str(plain_model), *files, *FLAGS, *more]) == 0
    said = capfd.readouterr().err
    assert f"step 0 has the best held-out loss, {min(overfitted.result.held_out_losses):.4f}" in said
    assert all(words in said for words in ("the last is worse", "max_steps sets the run's length"))
    assert (tmp_path / "a-best.gguf").read_bytes() == start.read_bytes()


def test_a_run_that_diverges_leaves_the_best_adapter(run, overfitted, at_step, tmp_path):
    at_step(3, lambda steps: steps.lora.parameters.detach().fill_(np.nan))
    with pytest.raises(sg.TrainingError, match="only the best adapter was written, that of step 2"):
        run(**OVERFITS, checkpoint_save_steps=0)
    assert (tmp_path / "adapter-best.gguf").read_bytes() == overfitted.result.best_adapter.read_bytes()


def test_a_best_adapter_that_cannot_be_written_does_not_end_the_run(run, overfitted, tmp_path, capfd):
    def on_step(figures):
        if figures.step == 1:
            (tmp_path / "adapter-best.gguf").mkdir()
        if figures.step == 3:
            (tmp_path / "adapter-best.gguf").rmdir()

    result = run(**OVERFITS | {"max_steps": 4}, on_step=on_step)
    assert capfd.readouterr().err.count("the best adapter must wait") == 1
    assert result.best_adapter.read_bytes() == overfitted.result.best_adapter.read_bytes()


def test_without_held_out_data_no_best_adapter_is_left(run, overfitted, tmp_path):
    shutil.copytree(overfitted.result.best_peft_folder, tmp_path / "adapter-best-peft")
    result = run(val_split=0, max_steps=1)
    assert (result.best_step, result.best_adapter, result.held_out_losses) == (None, None, [])
    assert [path.parent.name for path in tmp_path.rglob("adapter-best-peft")] == ["adapter-earlier-1"]


def test_a_run_goes_on_from_the_best_adapter_which_stays(run, overfitted, tmp_path, capfd):
    shutil.copytree(overfitted.folder / "run", tmp_path, dirs_exist_ok=True)
    start = tmp_path / "adapter-best.gguf"
    for steps in (1, 2):
        result = run(**OVERFITS | {"max_steps": steps}, lora=start, auto_resume=steps > 1)
        assert (len(result.losses), result.best_adapter.name) == (steps, "adapter-best-2.gguf")
    assert result.held_out_losses[0] == min(overfitted.result.held_out_losses)
    assert start.read_bytes() == overfitted.result.best_adapter.read_bytes()
    assert [path.name for path in tmp_path.glob("*earlier*")] == ["adapter-earlier-1"]
    assert "the name adapter-best.gguf is in use" in capfd.readouterr().err


def test_the_best_adapter_gives_way_to_files_of_other_kinds(run, tmp_path):
    taken = [tmp_path / "adapter-best.gguf", tmp_path / "adapter-best-2-peft"]
    for path in taken:
        path.write_text("notes")
    assert run(**OVERFITS | {"max_steps": 1}).best_adapter.name == "adapter-best-3.gguf"
    assert [path.read_text() for path in taken] == ["notes"] * 2


def test_no_output_lands_on_held_out_data(run, tmp_path):
    (tmp_path / "adapter-loss.csv").write_text("text\nthe rain")
    with pytest.raises(sg.ArgumentError, match="is an input"):
        run(val_file=tmp_path / "adapter-loss.csv")


def test_holding_out_the_training_data_is_said(tmp_path, plain_model, capfd):
    (data := tmp_path / "a.jsonl").write_text("{")
    (tmp_path / "b.jsonl").symlink_to(data)
    with pytest.raises(sg.DataError):
        finetune(plain_model, data, tmp_path / "a.gguf", val_file=[tmp_path / "b.jsonl"], **OPTIONS)
    assert "a.jsonl is also trained on" in capfd.readouterr().err


@pytest.mark.parametrize("data", [["."], ["*/*.jsonl"], ["a", "b"], ["a/1.jsonl", "b/2.jsonl"]], ids=str)
@pytest.mark.parametrize("val_file", ["b", "b/2.jsonl", "a/../b/*"])
def test_a_held_out_file_is_not_trained_on(tmp_path, plain_model, data, val_file):
    for name, records in (("a/1.jsonl", FEW), ("b/2.jsonl", UNLIKE)):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    paths = [tmp_path / each for each in data]
    found = finetune(plain_model, paths, val_file=tmp_path / val_file, dry_run=True, **OPTIONS)
    assert (found.examples, found.held_out) == (len(FEW), len(UNLIKE))
    assert any(x.startswith("not training on") and "2.jsonl" in x for x in found.notes)
    assert not any("reading" in x and "1.jsonl, b/2.jsonl" in x for x in found.notes)


@pytest.mark.parametrize(
    ("others", "val_file", "copy"),
    [
        ("a.jsonl", "b.csv", "b.jsonl"),
        ("a.jsonl", "b.jsonl", "b.csv"),
        ("a.jsonl", "b.csv", "data/B-00000-of-00001.jsonl"),
        ("b-00000-of-00002.jsonl", "b-00001-of-00002.jsonl", "b.csv"),
    ],
)
def test_a_copy_of_a_held_out_file_is_not_trained_on(tmp_path, plain_model, others, val_file, copy):
    (tmp_path / "data").mkdir()
    for name, records in ((others, FEW), (val_file, UNLIKE), (copy, UNLIKE)):
        with (tmp_path / name).open("w", newline="") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows([records[0], *(each.values() for each in records)])
            else:
                file.write("\n".join(map(json.dumps, records)))
    found = finetune(plain_model, tmp_path, val_file=tmp_path / val_file, dry_run=True, **OPTIONS)
    assert (found.examples, found.held_out) == (len(FEW), len(UNLIKE))


@pytest.mark.parametrize(
    ("first", "second", "refusal"),
    [
        ({}, {"max_steps": 5, "eval_steps": 2, "dpo_beta": 1}, ""),
        ({"lr_scheduler": "cosine", "max_steps": 5}, {"num_epochs": 2}, ""),
        ({"lr_scheduler": "cosine", "max_steps": 5}, {"max_steps": 6}, "max_steps 5 (now 6)"),
        ({"warmup_ratio": 0.1}, {"max_steps": 6}, "max_steps None (now 6), num_epochs 1 (now None)"),
        ({}, {"loss": "dpo"}, "loss sft (now dpo)"),
        ({"loss": "dpo"}, {"dpo_beta": 0.5}, "dpo_beta 0.1 (now 0.5)"),
    ],
)
def test_what_may_change_on_resuming(first, second, refusal):
    assert differences(Settings(**first).defining(), Settings(**first | second).defining(), "now") == refusal


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 0}, {"eval_steps": 1.5}, {"on_step": 3}, {"loss": Objective(print, figures=["tokens"])}],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_named(run, options):
    with pytest.raises(sg.Error, match=next(iter(options))):
        run(**options)


def test_a_checkpoint_that_lacks_the_best_adapter_is_owned_up_to():
    history = History()
    for step, loss in enumerate([10.66, 9.11, 10.35]):
        history.add(step, {"held_out_loss": loss})
    best = best_among({0: "start", 2: "last"}, history)
    assert best == (2, 10.35, "last")
    assert "step 1 had the best held-out loss, 9.1100, but" in verdict(best, history, 2)


def test_a_figure_that_comes_later_gets_a_column():
    history = History()
    history.add(1, {"loss": 2.0})
    history.add(2, {"loss": 1.0})
    history.add(2, {"margin": 0.5})
    restored = History(history.columns())
    assert (restored.series("loss"), restored.series("margin")) == ({1: 2.0, 2: 1.0}, {2: 0.5})
