import json
from dataclasses import replace

import pytest
from family_checks import random_adapter

from shadegrad.models import merge, write_gguf
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.formats.gguf_writer import as_field
from shadegrad.models.sources.address import Address
from shadegrad.models.sources.opening import open_model

HUB = "https://huggingface.co/"


def named_base(source, folder):
    write_peft_adapter(random_adapter(source), source, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    return config["base_model_name_or_path"], config.get("revision")


@pytest.fixture(scope="module")
def file(plain_model, tmp_path_factory):
    return open_model(write_gguf(plain_model, tmp_path_factory.mktemp("origin") / "m.gguf").path)


@pytest.mark.parametrize("revision", [None, "v2", "refs/pr/1"])
def test_a_hub_model_is_named_through_quantize_but_not_through_merge(
    plain_model, tmp_path, monkeypatch, revision
):
    monkeypatch.setattr("shadegrad.models.sources.opening.fetch_model", lambda *_: plain_model)
    name, peft = str(Address("owner/model", revision)), tmp_path / "peft"
    path = write_gguf(name, tmp_path / "m.gguf").path
    for model in (name, path):
        assert named_base(open_model(model), peft) == ("owner/model", revision)
    for model in (name, path):
        merged = open_model(merge(model, peft, tmp_path / "merged.gguf").path)
        assert named_base(merged, tmp_path / "again") == (None, None)


def test_a_folder_is_named_from_anywhere(plain_model, file, tmp_path, monkeypatch):
    monkeypatch.chdir(plain_model)
    assert named_base(open_model("."), tmp_path) == (str(plain_model.resolve()), None)
    assert str(plain_model) not in str(file.fields)


@pytest.mark.parametrize(
    ("keys", "base"),
    [
        ({}, None),
        ({"source.url": HUB + "owner/model/"}, "owner/model"),
        ({"source.repo_url": HUB + "owner/model", "source.url": "https://example.org/a"}, "owner/model"),
        ({"source.huggingface.repository": "owner/model"}, "owner/model"),
        ({"source.repo_url": "https://github.com/owner/model"}, None),
        ({"source.url": HUB + "owner/model-GGUF"}, None),
        ({"source.url": HUB + "owner/model/blob/main/f16.gguf"}, None),
        ({"source.url": HUB + "papers/2502.02737"}, None),
        ({"source.url": HUB + "owner/one", "source.repo_url": HUB + "owner/other"}, None),
        ({"source.url": 7}, None),
        ({"base_model.count": 1, "base_model.0.repo_url": HUB + "owner/parent"}, None),
    ],
)
def test_a_gguf_file_names_only_a_certain_source(file, tmp_path, keys, base):
    fields = {**file.fields, **{f"general.{key}": as_field(value) for key, value in keys.items()}}
    source = replace(file, fields=fields, address=Address("someone/quantised", tag="Q8_0"))
    assert named_base(source, tmp_path) == (base, None)
