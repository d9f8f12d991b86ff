import pytest
from converted_files import assert_opens_as, convert
from family_checks import TOKENS, FamilyChecks, load
from model_fixtures import YARN, assert_refused, save_family, save_tiny
from model_judges import their_logits, transformers_model

import shadegrad as sg
from shadegrad.models import write_gguf
from shadegrad.testing.compare import nmse


class TestSmolLM3(FamilyChecks):
    model_type = "smollm3"
    config = {
        "num_hidden_layers": 4,
        "rope_parameters": YARN,
        "use_sliding_window": True,
        "sliding_window": 8,
    }
    for_llama_cpp = {"use_sliding_window": False}


@pytest.mark.heavy
def test_listed_layers_agree_with_transformers(tmp_path):
    config = {"no_rope_layers": [0, 1], "layer_types": ["full_attention", "sliding_attention"]}
    config |= {"sliding_window": 8, "use_sliding_window": True, "attention_bias": True, "mlp_bias": True}
    folder = save_tiny(tmp_path, "smollm3", **config)
    assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


def test_the_converters_file(tmp_path):
    config = {
        "num_hidden_layers": 5,
        "no_rope_layers": [1, 1, 1, 0, 1],
        "layer_types": ["full_attention"] * 5,
    }
    config |= {"rope_theta": 5e6, "rope_scaling": None, "sliding_window": None, "pretraining_tp": 2}
    folder = save_family(tmp_path, "smollm3", **config)
    assert_opens_as(convert(folder, "smollm3", {"rope.freq_base": 5e6, "rope.dimension_count": 32}), folder)


def test_other_layers_without_rope_cannot_be_written(tmp_path):
    folder = save_family(tmp_path, "smollm3", no_rope_layer_interval=2)
    with pytest.raises(sg.ModelError, match="every fourth layer"):
        write_gguf(folder, tmp_path / "model.gguf")


@pytest.mark.parametrize("listed", [[1], [1, 2], "11"])
def test_a_bad_list_of_layers_is_refused(changed_model, listed):
    assert_refused(changed_model(model_type="smollm3", no_rope_layers=listed), "0 or 1 for each of the 2")
