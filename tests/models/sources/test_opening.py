from pathlib import Path

import pytest
from model_fixtures import assert_refused

from shadegrad.core.errors import ModelError
from shadegrad.models.sources.opening import open_model


def test_a_model_opens_without_a_tokenizer(changed_model):
    folder = changed_model()
    (folder / "tokenizer.json").unlink()
    source = open_model(folder)
    with pytest.raises(ModelError, match="tokenizer"):
        source.load_tokenizer()


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ([], "", "has no config.json"),
        (["config.json"], "", "has no model.safetensors"),
        (["config.json", "pytorch_model.bin"], "", "pickle"),
        (["model.pt"], "model.pt", "pickle"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "is an adapter"),
        (["model.gguf"], "", "holds GGUF files"),
        (["model.safetensors"], "model.safetensors", "give its folder"),
        (["notes.txt"], "notes.txt", "is not a GGUF file"),
        ([], "absent", "no such file or folder"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, files, given, cause):
    for file in files:
        (tmp_path / file).write_text("{}")
    assert_refused(tmp_path / given, cause)


@pytest.mark.parametrize("name", ["models/smol.gguf", "./models/smol", "smol", "a/b/c", "~/absent-model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch, name):
    monkeypatch.setattr("shadegrad.models.sources.opening.fetch_model", pytest.fail)
    assert_refused(name, f"{name}: no such file or folder")


def test_a_file_that_changes_after_opening_is_not_read(changed_model):
    source = open_model(changed_model())
    (source.folder / "model.safetensors").write_bytes(b"gone")
    with pytest.raises(ModelError, match="has changed"):
        source.tensors["output.weight"].read()


def test_a_source_knows_the_files_that_it_is_read_from(changed_model, monkeypatch):
    folder = changed_model()
    for name in ("chat_template.jinja", "notes.txt", "model.gguf"):
        (folder / name).write_text("text")
    monkeypatch.chdir(folder.parent)
    names = "config.json model.safetensors tokenizer.json tokenizer_config.json chat_template.jinja"
    assert set(open_model(Path(folder.name)).files) == {folder / name for name in names.split()}
