import numpy as np
import pytest
from converted_files import assert_opens_as, convert, llama_tensors
from family_checks import TOKENS, FamilyChecks, load
from model_fixtures import assert_refused, save_family, save_tiny
from model_judges import their_logits, transformers_model

from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse

MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 6,
    "residual_multiplier": 0.4,
    "logits_scaling": 3,
}
HYBRID = MULTIPLIERS | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 128,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
KEYS = {"attention.scale": 0.1, "embedding_scale": 6.0, "residual_scale": 0.4, "logit_scale": 3.0}
KEYS |= {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 32}
HYBRID_KEYS = KEYS | {
    "attention.head_count_kv": [2, 2],
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 128,
    "rope.scaling.finetuned": True,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 256,
}


class TestGranite4(FamilyChecks):
    model_type, config = "granitemoehybrid", HYBRID


class TestGraniteWithExpertsAndNoRope(FamilyChecks):
    model_type = "granitemoehybrid"
    config = HYBRID | EXPERTS | {"position_embedding_type": "nope", "shared_intermediate_size": 64}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
        ("granitemoe", MULTIPLIERS | EXPERTS | {"shared_intermediate_size": 64, "mlp_bias": True}),
        ("granitemoehybrid", HYBRID | {"intermediate_size": 32, "position_embedding_type": None}),
    ],
)
def test_other_kinds_agree_with_transformers(tmp_path, model_type, config):
    folder = save_tiny(tmp_path, model_type, **config)
    assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


def split_shared_mlp(weights):
    for name, weight in llama_tensors(weights):
        if "shared_mlp.input_linear" in name:
            for half, rows in zip(("gate", "up"), np.split(weight, 2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{half}_proj"), rows
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def test_the_converters_file_of_granite_3(tmp_path):
    folder = save_family(tmp_path, "granite", shrunk=False, **MULTIPLIERS)
    assert_opens_as(convert(folder, "granite", KEYS), folder)


@pytest.mark.parametrize("architecture", ["granite", "granitehybrid"])
def test_the_converters_file_of_granite_4(tmp_path, architecture):
    folder = save_family(tmp_path, "granitemoehybrid", shrunk=False, **HYBRID)
    assert_opens_as(convert(folder, architecture, HYBRID_KEYS, split_shared_mlp), folder)


@pytest.mark.parametrize("kinds", [None, ["mamba", "attention"], ["full_attention", "linear_attention"]])
def test_mamba_layers_are_refused_with_the_models_that_work(changed_model, kinds):
    folder = changed_model(model_type="granitemoehybrid", layer_types=kinds)
    for words in ("layer_types is", "no Mamba layers", "ibm-granite/granite-4.0-350m"):
        assert_refused(folder, words)


def test_a_gguf_file_with_mamba_layers_is_refused(tmp_path):
    def with_mamba(weights):
        return [*split_shared_mlp(weights), ("blk.0.ssm_in.weight", np.ones((8, 64), np.float32))]

    folder = save_family(tmp_path, "granitemoehybrid", shrunk=False, **HYBRID)
    keys = HYBRID_KEYS | {"attention.head_count_kv": [0, 2], "expert_count": 64}
    assert_refused(convert(folder, "granitehybrid", keys, with_mamba), "no Mamba layers")


@pytest.mark.heavy
def test_the_real_granite_4_agrees_with_transformers():
    folder = open_model("ibm-granite/granite-4.0-350m", progress=False).folder
    model = load(folder, chunks=[5])
    tokens = model.tokenizer.encode("The capital of France is")
    logits = model.logits(tokens)
    assert nmse(logits, their_logits(transformers_model(folder), tokens)) <= 1e-5
    assert model.tokenizer.decode([logits[-1].argmax()]) == " Paris"
