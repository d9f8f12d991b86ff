"""How a file finds its family, and what it is told if there is none."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter
from model_fixtures import assert_refused, save_family

from shadegrad.models.families.registry import ARCHITECTURES, FAMILIES, MODEL_TYPES, WRAPPERS
from shadegrad.models.sources.opening import open_model

MANUAL = (Path(__file__).parents[3] / "docs/models.md").read_text()


def test_no_two_families_claim_one_model_type():
    names = [name for family in FAMILIES for name in family.model_types]
    assert len(names) == len(set(names))
    assert MODEL_TYPES.keys().isdisjoint(WRAPPERS)
    assert {each for inner in WRAPPERS.values() for each in inner} <= MODEL_TYPES.keys()


def test_the_manual_lists_them_all():
    assert [name for name in (*MODEL_TYPES, *WRAPPERS, *ARCHITECTURES) if f"`{name}`" not in MANUAL] == []


@pytest.mark.parametrize(
    ("config", "way"),
    [
        ({"model_type": "gemma2"}, "Choose a model of one of these kinds, such as gemma"),
        ({"model_type": "mamba"}, "Choose a model of one of these kinds, or add a family"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "Its text model is one of these"),
    ],
)
def test_a_refused_config_is_told_what_would_work(changed_model, config, way):
    path = changed_model() / "config.json"
    path.write_text(json.dumps(config))
    assert_refused(path.parent, f"shadegrad supports only {', '.join([*MODEL_TYPES, *WRAPPERS])}. {way}")


@pytest.mark.parametrize(
    ("architecture", "way"),
    [("qwen2moe", "Choose a model of one of these kinds, such as qwen"), ("clip", "This file is only")],
)
def test_so_is_a_refused_gguf_file(tmp_path, architecture, way):
    writer = GGUFWriter(tmp_path / "m.gguf", architecture)
    writer.add_tensor("token_embd.weight", np.ones((4, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_refused(tmp_path / "m.gguf", f"shadegrad supports only {', '.join(ARCHITECTURES)}. {way}")


@pytest.mark.parametrize(
    ("model_type", "key", "code"),
    [
        ("llama", "AutoModelForCausalLM", "modeling_llama.LlamaForCausalLM"),
        ("llama", "AutoModelForImageTextToText", "own.Model"),
        ("phi3", "AutoModelForCausalLM", "own.Model"),
    ],
)
def test_a_model_with_code_of_its_own_is_refused(changed_model, model_type, key, code):
    folder = changed_model(model_type=model_type, auto_map={key: code})
    assert_refused(
        folder, f"its own Python code, which shadegrad never runs; if that computes a plain {model_type}"
    )


@pytest.mark.parametrize("repository", ["", "microsoft/Phi-3-mini-4k-instruct--"])
def test_phis_published_code_is_the_standard_model(tmp_path, repository):
    plain = open_model(save_family(tmp_path, "phi3")).description
    code = {"AutoModelForCausalLM": repository + "modeling_phi3.Phi3ForCausalLM"}
    assert open_model(save_family(tmp_path, "phi3", auto_map=code)).description == plain
