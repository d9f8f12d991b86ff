"""Qwen 3's mixture of experts, and the ways in which files store experts."""

import json
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from expert_files import DENSE_LAYER, QWEN3_MOE, fused_gguf, one_by_one
from family_checks import TOKENS, FamilyChecks, load
from model_fixtures import assert_refused, assert_same_model, save_family
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file

from shadegrad.models import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.testing.compare import nmse

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


class TestQwen3Moe(FamilyChecks):
    model_type = "qwen3_moe"
    config = QWEN3_MOE | DENSE_LAYER | {"norm_topk_prob": False}
    config |= {"use_sliding_window": True, "sliding_window": 8}
    for_llama_cpp = {"norm_topk_prob": True, "mlp_only_layers": [], "use_sliding_window": False}

    @pytest.mark.heavy
    def test_normalised_shares_in_every_second_layer(self, tmp_path):
        folder = self.save(tmp_path, **self.for_llama_cpp, decoder_sparse_step=2)
        assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


@pytest.fixture
def stacked(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("stacked"), "qwen3_moe", shrunk=False, **QWEN3_MOE)


def copy_one_by_one(stacked, folder, changes=None):
    shutil.copytree(stacked, folder, dirs_exist_ok=True)
    tensors = one_by_one(load_file(stacked / "model.safetensors")) | (changes or {})
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )
    return folder


def test_a_config_as_transformers_4_wrote_it(tmp_path):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "torch_dtype": "bfloat16"}
    config |= {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6}
    config |= {"num_experts": 128, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    config |= {"rope_scaling": None, "sliding_window": None, "use_sliding_window": False}
    config |= {"max_window_layers": 48, "output_router_logits": False, "router_aux_loss_coef": 0.001}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, tied = read_config(tmp_path / "config.json")
    # The 30B model's count of parameters.
    assert sum(map(np.prod, model.describe().shapes(tied).values())) == 30_532_122_624


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mlp_only_layers", "0"),
        ("decoder_sparse_step", 0),
        ("num_experts_per_tok", 5),
        ("hidden_act", "gelu"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(stacked, key, value):
    config = stacked / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    assert_refused(stacked, f"{key} is")


def test_experts_stored_one_by_one_are_the_same_model(stacked, tmp_path):
    assert_same_model(open_model(copy_one_by_one(stacked, tmp_path)), open_model(stacked))


def test_a_stack_is_all_that_reading_it_holds(tmp_path_factory):
    config = QWEN3_MOE | {"num_experts": 32, "num_hidden_layers": 1}
    stacked = save_family(tmp_path_factory.mktemp("many"), "qwen3_moe", shrunk=False, **config)
    source = open_model(copy_one_by_one(stacked, tmp_path_factory.mktemp("copy")))
    tracemalloc.start()
    size = source.tensors["blk.0.ffn_gate_exps.weight"].read().nbytes
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size <= peak < 1.25 * size


def test_an_expert_of_a_narrower_type_does_not_round_the_others(stacked, tmp_path):
    narrow = {EXPERT.replace(".2.", ".0."): np.ones((128, 64), ml_dtypes.bfloat16)}
    folders = copy_one_by_one(stacked, tmp_path, narrow), stacked
    mixed, plain = (open_model(each).tensors["blk.1.ffn_up_exps.weight"].read() for each in folders)
    assert (mixed[0] == 1).all() and np.array_equal(mixed[1:], plain[1:])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({EXPERT: None}, f"lacks the tensor {EXPERT}"),
        ({EXPERT: np.ones((1, 64), np.float32)}, f"{EXPERT} has shape (1, 64)"),
        ({EXPERT: np.ones((128, 64), np.uint8)}, f"{EXPERT} has the tensor type"),
        (
            {EXPERT.replace(".2.", ".4."): np.ones((128, 64), np.float32)},
            "experts.4.up_proj.weight, for which",
        ),
        ({"model.layers.1.mlp.experts.down_proj": np.ones((4, 64, 128), np.float32)}, "is stored both"),
    ],
)
def test_a_damaged_set_of_experts_is_refused(stacked, tmp_path, changes, cause):
    assert_refused(copy_one_by_one(stacked, tmp_path, changes), cause)


def test_a_gguf_file_with_gate_and_up_fused(stacked, tmp_path):
    path = fused_gguf(stacked, tmp_path)
    assert nmse(load(path).logits(TOKENS[:11]), load(stacked).logits(TOKENS[:11])) <= 1e-10
    copy = write_gguf(path, tmp_path / "copy.gguf", "f32", progress=False).path
    assert_same_model(open_model(copy), open_model(path))


def test_quantize_says_what_llama_cpp_cannot_follow(tmp_path, stacked):
    assert not write_gguf(stacked, tmp_path / "a.gguf", "f32", progress=False).notes
    folder = save_family(tmp_path, "qwen3_moe", shrunk=False, **TestQwen3Moe.config)
    notes = " ".join(write_gguf(folder, tmp_path / "a.gguf", "f32", progress=False).notes)
    assert all(each in notes for each in ("norm_topk_prob", "experts in every layer", "sliding windows"))
