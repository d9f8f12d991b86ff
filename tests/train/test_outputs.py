"""A run destroys neither its inputs, nor other files, nor an earlier run's results."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tiny_run import FLAGS, OPTIONS, RECORDS

import shadegrad as sg
from shadegrad.cli import main
from shadegrad.core import files, systems
from shadegrad.models import write_gguf
from shadegrad.train import finetune
from shadegrad.train.results import checkpoint

PNG = b"\x89PNG\r\n\x1a\n a picture"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder and `~`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def earlier(unbroken, tmp_path):
    """The files of a finished run, where `run` writes."""
    shutil.copytree(unbroken.adapter.parent, tmp_path, dirs_exist_ok=True)
    return contents(tmp_path)


def assert_refused(folder, message, output, model="never opened", data=RECORDS, **options):
    before = contents(folder)
    with pytest.raises(sg.ArgumentError, match=message):
        finetune(model, data, output, **OPTIONS | options)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "output",
    [
        "base.gguf",
        "~/base.gguf",
        "{}/base.gguf",
        "soft.gguf",
        "hard.gguf",
        "here/base.gguf",
        "new/../base.gguf",
    ],
)
def test_the_model_is_an_input_by_any_name(plain_model, home, output):
    write_gguf(plain_model, "base.gguf", "q8_0", progress=False)
    os.symlink("base.gguf", "soft.gguf")
    os.link("base.gguf", "hard.gguf")
    os.symlink(".", "here")
    assert_refused(home, "is an input", output.format(home), "~/base.gguf")


@pytest.mark.parametrize(
    "inputs",
    [
        {"lora": "~/adapter.gguf"},
        {"lora": "adapter-peft"},
        {"lora": "adapter-peft/adapter_config.json"},
        {"lora": "linked"},
        {"model": "adapter-peft"},
        {"model": "adapter-checkpoints"},
        {"data": "~/adapter-loss.csv"},
        {"data": iter([Path("other.jsonl"), Path("adapter-loss.csv")])},
        {"chat_template": "~/adapter-loss.csv"},
        {"resume_from": "adapter.gguf"},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_no_output_lands_on_an_input(earlier, home, inputs):
    shutil.copytree(home / "adapter-peft", "linked", copy_function=os.symlink)
    assert_refused(home, "is an input", home / "adapter.gguf", **inputs)


def test_a_model_does_not_replace_an_adapter(plain_model, earlier, tmp_path):
    with pytest.raises(sg.ArgumentError, match="is an adapter"):
        write_gguf(plain_model, tmp_path / "adapter.gguf", progress=False)
    assert contents(tmp_path) == earlier


def test_an_adapter_does_not_replace_a_model(plain_model, home):
    write_gguf(plain_model, "base-00002-of-00002.gguf", "q8_0", progress=False)
    assert_refused(home, "not a GGUF adapter", "base-00002-of-00002.gguf", "base-00001-of-00002.gguf")


@pytest.mark.parametrize(
    "name",
    ["a.gguf", "a-loss.csv", "a-loss.png", "a-peft/adapter_config.json", "a-peft/adapter_model.safetensors"],
)
@pytest.mark.parametrize("content", [b"notes", b"GGUF", b"{}", PNG])
def test_a_file_of_another_kind_is_not_replaced(home, name, content):
    (home / "a-peft").mkdir()
    (home / name).write_bytes(content)
    assert_refused(home, f"{name}: the file there is not", "a.gguf")


@pytest.mark.parametrize(
    ("output", "checkpoints", "message"),
    [
        ("adapter.bin", None, "name a .gguf"),
        ("~", None, "name a .gguf"),
        ("file/a.gguf", None, "cannot write"),
        ("x" * 300 + ".gguf", None, "cannot write"),
        ("folder.gguf", None, "is a folder"),
        ("a.gguf", "file", "is not a folder"),
        ("a.gguf", "a.gguf/inside", "the run writes a.gguf"),
        ("twice.gguf", None, "in the same place"),
        ("dangling.gguf", None, "dangling link to gone/a.gguf"),
        ("loop.gguf", None, "dangling link"),
        ("unmounted/a.gguf", None, "unmounted is a dangling link"),
        ("a.gguf", "unmounted", "dangling link"),
        ("a.gguf", "unmounted/run", "dangling link"),
        ("b.gguf", None, "b-checkpoints: it is a dangling link"),
        ("c.gguf", None, "c-peft: it is a dangling link"),
        ("models--a--b/snapshots/0/a.gguf", None, "Hugging Face's cache"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_output_that_cannot_be_written_is_found_first(home, output, checkpoints, message):
    (home / "file").touch()
    (home / "folder.gguf").mkdir()
    (home / "models--a--b/snapshots").mkdir(parents=True)
    links = {"dangling.gguf": "gone/a.gguf", "loop.gguf": "loop.gguf", "twice-loss.csv": "twice.gguf"}
    for name, target in (links | dict.fromkeys(["unmounted", "b-checkpoints", "c-peft"], "gone")).items():
        os.symlink(target, name)
    assert_refused(home, message, output, checkpoint_save_dir=checkpoints)


def test_every_path_may_start_with_a_tilde(plain_model, unbroken, home):
    shutil.copytree(plain_model, "model")
    (home / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (home / "chat.jinja").write_text(
        json.loads((plain_model / "tokenizer_config.json").read_text())["chat_template"]
    )
    shutil.copytree(unbroken.adapter.with_name("adapter-checkpoints"), "old")
    paths = {"chat_template": "~/chat.jinja", "checkpoint_save_dir": "~/saved"}
    result = finetune("~/model", "~/chats.jsonl", "~/out/a.gguf", **OPTIONS, **paths)
    assert result.adapter == home / "out/a.gguf"
    assert len(checkpoint.listed(home / "saved")) == 2
    assert (
        main(
            [
                "finetune",
                "~/model",
                "--data=~/chats.jsonl",
                "--output-adapter=~/b.gguf",
                "--resume-from=~/old",
                *FLAGS,
            ]
        )
        == 0
    )
    assert (home / "b.gguf").read_bytes() == result.adapter.read_bytes() == unbroken.adapter.read_bytes()
    assert not (home / "~").exists()


def test_a_repeated_command_moves_the_earlier_run_aside(run, earlier, tmp_path, capfd):
    (tmp_path / "adapter-peft/README.md").write_text("mine")
    second = run(learning_rate=0.01).adapter.read_bytes()
    assert f"aside, to {tmp_path / 'adapter-earlier-1'}" in capfd.readouterr().err
    assert contents(tmp_path / "adapter-earlier-1") == earlier
    assert (tmp_path / "adapter-peft/README.md").read_text() == "mine"
    saved = [checkpoint.load(path) for path in (tmp_path / "adapter-checkpoints").iterdir()]
    assert [each.run["learning_rate"] for each in saved] == [0.01, 0.01]
    run(checkpoint_save_steps=0)
    assert (tmp_path / "adapter-earlier-2/adapter.gguf").read_bytes() == second
    assert contents(tmp_path / "adapter-earlier-1") == earlier


def test_so_does_one_that_finds_no_checkpoint(run, earlier, tmp_path):
    shutil.rmtree(tmp_path / "adapter-checkpoints")
    run(learning_rate=0.01, auto_resume=True)
    assert contents(tmp_path / "adapter-earlier-1") == {k: v for k, v in earlier.items() if "-step-" not in k}


@pytest.mark.parametrize(("step", "kept_in"), [(1, "."), (3, "adapter-earlier-1")])
def test_a_run_that_fails_loses_nothing(run, earlier, at_step, tmp_path, step, kept_in):
    at_step(step, lambda steps: steps.lora.parameters.detach().fill_(np.nan))
    with pytest.raises(sg.TrainingError):
        run(learning_rate=0.01)
    assert contents(tmp_path / kept_in) == earlier


def test_a_run_that_goes_on_keeps_its_place(run, tmp_path):
    options = {"lr_scheduler": "constant", "auto_resume": True}
    steps = [len(run(**options, num_epochs=epochs).losses) for epochs in (1, 1, 2)]
    assert steps == [steps[0], steps[0], 2 * steps[0]]
    assert not list(tmp_path.glob("*earlier*"))


def test_resuming_does_not_replace_the_adapter_of_a_run_in_between(run, at_step, tmp_path):
    at_step(1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run()
    between = run(learning_rate=0.01, checkpoint_save_dir=tmp_path / "other").adapter.read_bytes()
    run(auto_resume=True)
    assert between in contents(tmp_path).values()


@pytest.mark.parametrize("given_as", ["lora", "resume_from"])
def test_a_checkpoint_that_a_run_starts_from_stays(run, earlier, tmp_path, given_as):
    start = checkpoint.listed(tmp_path / "adapter-checkpoints")[-1].path
    run(**{given_as: start}, checkpoint_save_steps=1)
    name = str(start.relative_to(tmp_path))
    assert contents(tmp_path / "adapter-earlier-1") | {name: start.read_bytes()} == earlier


def test_runs_with_other_outputs_may_share_a_checkpoint_folder(plain_model, home):
    for output, rate in (("a.gguf", 0.01), ("b.gguf", 0.02), ("a.gguf", 0.03)):
        finetune(plain_model, RECORDS, output, **OPTIONS | {"learning_rate": rate}, checkpoint_save_dir="all")
    folders = home / "all", home / "a-earlier-1/a-checkpoints"
    rates = [{checkpoint.load(path).run["learning_rate"] for path in each.iterdir()} for each in folders]
    assert rates == [{0.02, 0.03}, {0.01}]


def test_an_output_is_written_through_a_link(run, unbroken, tmp_path):
    (tmp_path / "disk").mkdir()
    shutil.copy(unbroken.adapter, tmp_path / "disk/kept.gguf")
    (tmp_path / "adapter.gguf").symlink_to("disk/kept.gguf")
    (tmp_path / "adapter-loss.csv").touch()
    assert run(learning_rate=0.01).adapter.samefile(tmp_path / "disk/kept.gguf")
    assert contents(tmp_path / "adapter-earlier-1") == {"adapter.gguf": unbroken.adapter.read_bytes()}


def test_a_run_may_write_into_the_models_folder_again_and_again(changed_model):
    model = changed_model()
    before = contents(model)
    for auto_resume in (False, True, False):
        finetune(model, RECORDS, model / "adapter.gguf", **OPTIONS, auto_resume=auto_resume)
    assert before.items() < contents(model).items()


@pytest.mark.parametrize(
    ("output", "checkpoints"), [("out/a:b.gguf", None), ("nul.gguf", None), ("a.gguf", "b?")]
)
def test_a_name_that_windows_reserves_is_found_first(home, monkeypatch, output, checkpoints):
    monkeypatch.setattr(systems, "CURRENT", "windows")
    assert_refused(home, "Windows does not allow", output, checkpoint_save_dir=checkpoints)


def test_a_log_that_is_open_on_windows_does_not_end_a_run(
    run, earlier, at_step, tmp_path, monkeypatch, capfd
):
    locked = {log := tmp_path / "adapter-loss.csv"}

    def refusing(function):
        def call(*paths, **options):
            if locked.intersection(map(Path, paths)):
                raise PermissionError(13, "used by another process")
            return function(*paths, **options)

        return call

    monkeypatch.setattr(systems, "CURRENT", "windows")
    monkeypatch.setattr(files, "_PAUSES", [0])
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    at_step(3, lambda _: locked.clear())
    result = run(learning_rate=0.01)
    assert capfd.readouterr().err.count("the log must wait") == 1
    assert (
        contents(tmp_path / "adapter-earlier-1") == earlier and not (tmp_path / "adapter-earlier-2").exists()
    )
    assert log.read_bytes() != earlier[log.name] and len(log.read_bytes().splitlines()) > len(result.losses)


def test_an_old_checkpoint_that_is_open_on_windows_goes_at_a_later_save(run, at_step, tmp_path, monkeypatch):
    folder, locked, unlink = tmp_path / "adapter-checkpoints", set(), Path.unlink

    def refusing(path, **options):
        if path in locked:
            locked.remove(path)
            raise PermissionError(13, "used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refusing)
    at_step(2, lambda _: locked.update(folder.iterdir()))
    run(checkpoint_save_steps=1, max_steps=4)
    assert not locked and [each.step for each in checkpoint.listed(folder)] == [4, 3]
