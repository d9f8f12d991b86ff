import importlib
import json
from copy import deepcopy

import pytest
from converted_files import assert_opens_as, convert
from family_checks import TEXT, TOKENS, FamilyChecks, load, random_adapter
from model_fixtures import SIZES, save_family, save_tiny
from model_judges import their_logits, transformers_model

from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse

# The texts pass the original length several times.
ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 12}
ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class TestMinistral3(FamilyChecks):
    model_type, config = "ministral3", {"rope_parameters": ROPE}

    @pytest.mark.heavy
    def test_other_mscales(self, tmp_path, llama_results):
        folder = self.save(tmp_path, rope_parameters=ROPE | {"mscale": 0.8, "mscale_all_dim": 0.3})
        tokens, logits = llama_results(write_gguf(folder, tmp_path / "m.gguf", "f32").path, TEXT)
        theirs = their_logits(transformers_model(folder), tokens)
        assert nmse(load(folder).logits(tokens), theirs) <= 1e-5
        assert nmse(logits, theirs) <= 1e-5


@pytest.mark.heavy
def test_the_first_ministral_has_windows_in_some_layers(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    folder = save_tiny(tmp_path, "ministral", sliding_window=8, layer_types=kinds)
    assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("text", "tied"),
    [({"model_type": "ministral3", "rope_parameters": ROPE}, True), ({"model_type": "mistral"}, False)],
)
def test_the_text_model_of_a_multimodal_checkpoint_and_its_adapter(tmp_path, text, tied):
    torch, transformers, peft = map(importlib.import_module, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    config = transformers.Mistral3Config(
        text_config=SIZES | deepcopy(text) | {"initializer_range": 0.15},
        vision_config=VISION | {"model_type": "pixtral"},
        tie_word_embeddings=tied,
    )
    model, folder = transformers.Mistral3ForConditionalGeneration(config), tmp_path / "model"
    model.save_pretrained(folder)
    # Published configs leave the key out.
    saved = json.loads((folder / "config.json").read_text())
    del saved["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(saved))
    assert nmse(load(folder).logits(TOKENS), their_logits(model, TOKENS)) <= 1e-5
    source = open_model(folder)
    write_peft_adapter(random_adapter(source), source, tmp_path / "adapter")
    theirs = their_logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), TOKENS)
    assert nmse(load(folder, lora=tmp_path / "adapter").logits(TOKENS), theirs) <= 1e-5


def test_the_converters_file(tmp_path):
    folder = save_family(tmp_path, "ministral3", rope_parameters=ROPE)
    keys = {"type": "yarn", "factor": 16.0, "original_context_length": 12, "yarn_log_multiplier": 1.0}
    keys = {f"rope.scaling.{key}": value for key, value in keys.items()}
    keys |= {"rope.freq_base": 1e6, "attention.temperature_scale": 0.3}
    assert_opens_as(convert(folder, "mistral3", keys), folder)


def test_the_converters_file_of_mistral_small(tmp_path):
    folder = save_family(tmp_path, "mistral", rope_theta=1e9, sliding_window=None)
    assert_opens_as(convert(folder, "mistral3", {"rope.freq_base": 1e9}), folder)
