"""Which checkpoints a run goes on from. The files in fixtures/ are never made again."""

import json
import re
import shutil
import signal
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from model_fixtures import TINY, save_family
from tiny_run import OPTIONS, RECORDS

import shadegrad as sg
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.train import finetune
from shadegrad.train.identity import configuration_digest
from shadegrad.train.results import checkpoint

FIXTURES = Path(__file__).with_name("fixtures")


def rewritten(path, target, change):
    """A copy of a checkpoint whose state is changed in place by a function."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    change(state := json.loads(metadata["state"]))
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), target, metadata | {"state": json.dumps(state)}
    )
    return target


def planted(name, tmp_path):
    """A fixture, under the name and in the folder where its run left it."""
    saved, folder = checkpoint.load(FIXTURES / name), tmp_path / "adapter-checkpoints"
    folder.mkdir()
    shutil.copy(FIXTURES / name, folder / f"{checkpoint.run_id(saved.run)}-step-{saved.step:06}.safetensors")
    return saved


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
    with pytest.raises(sg.ModelError, match=r"precision fast \(now exact\)"):
        run(resume_from=folder, precision="exact")
    with pytest.raises(sg.ModelError, match=r"template_options None \(now {'brief': True}\)"):
        run(resume_from=folder, template_options={"brief": True})
    with pytest.raises(sg.ModelError, match="another data"):
        finetune(plain_model, RECORDS[1:], tmp_path / "a.gguf", **OPTIONS, resume_from=folder)
    with pytest.raises(sg.ArgumentError, match="no checkpoint at"):
        run(resume_from=tmp_path / "nowhere")


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 2e4},
        {"rms_norm_eps": 1e-6},
        {"model.embed_tokens.weight": np.s_[8:]},
        {"model.layers.1.mlp.up_proj.weight": np.s_[-1, -1]},
        {"model.norm.weight": np.s_[-1]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_model_is_not_resumed(changed_model, plain_model, unbroken, tmp_path, change):
    tensors = safetensors.numpy.load_file(plain_model / "model.safetensors")
    for name in change.keys() & tensors.keys():
        tensors[name][change[name]] *= -1
    other = changed_model(tensors, **{key: value for key, value in change.items() if key not in tensors})
    folder = unbroken.adapter.with_name("adapter-checkpoints")
    with pytest.raises(sg.ModelError, match="another model"):
        finetune(other, RECORDS, tmp_path / "a.gguf", **OPTIONS, resume_from=folder)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("llama3", "36e673d07b009fe4"),
        ("mistral", "b989f5ad2f6291db"),
        ("qwen2", "ed531292ae0b467d"),
        ("qwen3", "5f0dd7084e794b38"),
        ("gemma3", "654f977de1fdd503"),
        ("gpt_oss", "ab371e131a876059"),
    ],
)
def test_the_first_families_keep_the_digests_that_checkpoints_hold(tmp_path, name, digest):
    model_type, keys = TINY[name]
    assert (
        configuration_digest(open_model(save_family(tmp_path, model_type, **keys)).description)[:16] == digest
    )


def test_every_setting_of_a_model_is_in_its_digest(plain_model):
    def variants(value):
        if isinstance(value, frozenset):
            return []
        if isinstance(value, tuple) and value:
            return [(*value[:-1], each) for each in variants(value[-1])]
        if value == ():
            return [(1.0,)]
        if isinstance(value, str | int | float | None):
            return [value + "x" if isinstance(value, str) else (value or 0) + 1]
        return [
            replace(value, **{x.name: each})
            for x in fields(value)
            for each in variants(getattr(value, x.name))
        ]

    described = open_model(plain_model).description
    models = [described, *variants(described)]
    assert len(set(map(configuration_digest, models))) == len(models) > len(fields(described))


def test_a_starting_adapter_with_another_alpha_is_not_resumed(run, plain_model, unbroken, tmp_path):
    source, start = open_model(plain_model), shutil.copy(unbroken.adapter, tmp_path / "start.gguf")
    run(lora=start)
    write_gguf_adapter(read_adapter(start, source)._replace(alpha=4.0), source, start)
    with pytest.raises(sg.ModelError, match="another starting adapter"):
        run(lora=start, auto_resume=True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("change", [{"alpha": 32.0}, {"step": 2}, {"step": "3"}, {"run": {}}], ids=str)
def test_an_altered_state_is_refused(run, plain_model, tmp_path, version, change):
    fixture = FIXTURES / f"checkpoint-v{version}.safetensors"
    altered = rewritten(fixture, tmp_path / "altered.safetensors", lambda state: state.update(change))
    with pytest.raises(sg.ModelError, match="is damaged"):
        run(resume_from=altered)
    with pytest.raises(sg.ModelError, match="is damaged"):
        read_adapter(altered, open_model(plain_model))


def test_the_checksum_covers_the_settings(run, tmp_path):
    fixture, altered = FIXTURES / "checkpoint-v2.safetensors", tmp_path / "altered.safetensors"
    rewritten(fixture, altered, lambda state: state["run"].update(learning_rate=0.01))
    with pytest.raises(sg.ModelError, match="its checksum is wrong"):
        run(resume_from=altered, learning_rate=0.01)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_resumes(run, unbroken, tmp_path, version):
    saved = planted(f"checkpoint-v{version}.safetensors", tmp_path)
    losses = run(auto_resume=True).losses
    assert (saved.version, losses[:3]) == (version, list(saved.history.series("loss").values()))
    np.testing.assert_allclose(losses, unbroken.losses, rtol=1e-3)
    assert {checkpoint.load(path).version for path in (tmp_path / "adapter-checkpoints").iterdir()} == {2}
    assert not list(tmp_path.glob("*earlier*"))


def test_version_1_is_still_held_to_its_run(run, tmp_path):
    planted("checkpoint-v1.safetensors", tmp_path)
    with pytest.raises(sg.ModelError, match=r"a run with learning_rate 0.02 \(now 0.01\);"):
        run(auto_resume=True, learning_rate=0.01)
    with pytest.raises(sg.ModelError, match="another model"):
        run(auto_resume=True, quantize="q8_0")


LONG = {"messages": [RECORDS[0]["messages"][0], {"role": "assistant", "content": "the rain " * 120}]}


@pytest.mark.parametrize("length", [64, 1024])
def test_a_run_at_the_first_default_context_keeps_it(changed_model, at_step, tmp_path, capfd, length):
    """A new run on this data would take shorter or longer rows."""
    saved = planted("checkpoint-v1-default-context.safetensors", tmp_path)
    given = changed_model(max_position_embeddings=length), [*RECORDS[:4], LONG], tmp_path / "adapter.gguf"
    options = OPTIONS | {"context": None, "num_epochs": 3, "auto_resume": True, "progress": True}
    at_step(1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        finetune(*given, **options)
    losses, said = finetune(*given, **options).losses, capfd.readouterr().err
    assert re.findall(r"resuming after step (\d)", said) == ["1", "2"]
    assert said.count("truncated 1 example") == 2
    assert (len(losses), losses[0]) == (3, saved.history.series("loss")[1])


def test_another_runs_context_is_not_taken_over(changed_model, tmp_path, capfd):
    """The newest checkpoint in the folder has the context 512, and differs only in its data."""
    given = changed_model(max_position_embeddings=64), RECORDS, tmp_path / "b.gguf"
    options = OPTIONS | {"context": None, "num_epochs": 3, "checkpoint_save_dir": tmp_path / "all"}
    losses = finetune(*given, **options).losses
    other = checkpoint.load(FIXTURES / "checkpoint-v1-default-context.safetensors")
    own = checkpoint.load(checkpoint.listed(tmp_path / "all")[0].path)
    checkpoint.save(other._replace(run=own.run | {"context": 512, "data_digest": "0"}), tmp_path / "all")
    assert finetune(*given, **options | {"auto_resume": True, "progress": True}).losses == losses
    assert f"resuming after step {len(losses)}" in capfd.readouterr().err


def test_version_1_says_why_the_same_data_may_differ(plain_model, tmp_path):
    planted("checkpoint-v1.safetensors", tmp_path)
    records = [RECORDS[0] | {"weight": 0}, *RECORDS[1:]]
    with pytest.raises(sg.ModelError, match=r"another data \(or the same, .*weights.*--lora"):
        finetune(plain_model, records, tmp_path / "adapter.gguf", **OPTIONS, auto_resume=True)
