"""Gemma 4. One tiny model is built as E2B and E4B are, and another as 26B-A4B and 31B are."""

import importlib
import json
import shutil

import gguf
import numpy as np
import pytest
from family_checks import TEXT, TOKENS, FamilyChecks, load, our_gradients, random_adapter
from model_fixtures import SIZES, assert_refused, assert_same_model, save_family, save_tiny, save_tokenizer
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file
from vocabularies import gguf_fields

from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import read_adapter, write_peft_adapter
from shadegrad.models.layers.step import Capacity
from shadegrad.models.session import state_bytes
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.testing.compare import nmse
from shadegrad.train.loss import Saving
from shadegrad.train.rows.packing import Example, pack

LOCAL, GLOBAL = "sliding_attention", "full_attention"
COMMON = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 5.0}
SMALL = COMMON | {
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
}
DENSE = COMMON | {
    "layer_types": [LOCAL, GLOBAL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
LARGE = DENSE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


def published(layers, period, width, hidden, heads, kv_heads, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "global_head_dim": 512}
    sizes["layer_types"] = ([LOCAL] * (period - 1) + [GLOBAL]) * (layers // period)
    return {"model_type": "gemma4", "text_config": sizes | {"num_global_key_value_heads": None} | others}


BIG = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
PUBLISHED = {
    "E2B": published(35, 5, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "E4B": published(42, 6, 2560, 10240, 8, 2, num_kv_shared_layers=18),
    "26B-A4B": published(30, 6, 2816, 2112, 16, 8, num_global_key_value_heads=2, **BIG, **EXPERTS),
    "31B": published(60, 6, 5376, 21504, 32, 16, num_global_key_value_heads=4, **BIG),
    "unified": published(48, 6, 3840, 15360, 16, 8, num_global_key_value_heads=1, **BIG)
    | {"model_type": "gemma4_unified"},
}


def hyperparameters(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder / "config.json")[0]


def unused_weights(config, prefix="model."):
    """Published checkpoints hold these for the layers that share keys and values."""
    weights, layers = {}, config["layer_types"]
    for index in range(len(layers) - config.get("num_kv_shared_layers", 0), len(layers)):
        size = 64 if layers[index] == GLOBAL else 32
        for part, shape in {"k_proj": (2 * size, 64), "v_proj": (2 * size, 64), "k_norm": (size,)}.items():
            weights[f"{prefix}layers.{index}.self_attn.{part}.weight"] = np.ones(shape, np.float32)
    return weights


def convert(folder, config, path, fused=True):
    """A file with the keys, names and layout that llama.cpp's converter gives it."""
    writer, local = gguf.GGUFWriter(path, "gemma4"), [each == LOCAL for each in config["layer_types"]]
    shared = config.get("num_kv_shared_layers", 0)
    writer.add_block_count(len(local))
    writer.add_context_length(512)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length([128] * (len(local) - shared) + [256] * shared if shared else 128)
    writer.add_head_count(4)
    writer.add_head_count_kv([2, 1] if "num_global_key_value_heads" in config else 2)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_final_logit_softcapping(5.0)
    writer.add_sliding_window(8)
    writer.add_sliding_window_pattern(local)
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}", 64)
        writer.add_uint32(f"gemma4.{key}_swa", 32)
    if "num_experts" in config:
        writer.add_expert_count(4)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(32)
    for key, field in gguf_fields(folder, 320).items():
        writer.add_key_value(key, *field)
    writer.add_tensor("rope_freqs.weight", np.array([1] * 8 + [1e30] * 24, np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(local))
    for name, values in (load_file(folder / "model.safetensors") | unused_weights(config)).items():
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        name = names.get_name(name, (".weight", ".scale"))
        name += "" if name.endswith((".weight", ".scale")) else ".weight"
        if "gate_up" in name and not fused:
            writer.add_tensor(name.replace("gate_up", "gate"), values[:, :32].copy())
            name, values = name.replace("gate_up", "up"), values[:, 32:].copy()
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Gemma4Checks(FamilyChecks):
    model_type = "gemma4_text"

    @classmethod
    def save(cls, folder, **changes):
        """Attention has no scale of its own, so published models keep that in their keys' norms."""
        path = super().save(folder, **changes) / "model.safetensors"
        weights = {name: x * 32**-0.5 if "k_norm" in name else x for name, x in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
        return folder

    @pytest.mark.heavy
    def test_a_file_from_llama_cpps_converter(self, folder, reference, llama_results, tmp_path):
        for fused in {True, "num_experts" not in self.config}:
            path = convert(folder, self.config, tmp_path / f"{fused}.gguf", fused)
            tokens, theirs = llama_results(path, TEXT)
            ours = load(path).logits(tokens)
            assert nmse(ours, theirs) <= 1e-5
            assert nmse(ours, their_logits(reference, tokens)) <= 1e-5


class TestSmall(Gemma4Checks):
    config = SMALL

    @pytest.mark.heavy
    def test_large_scores_are_right_with_an_f32_cache(self, tmp_path):
        folder = save_tiny(tmp_path, self.model_type, **self.config)
        theirs = their_logits(transformers_model(folder), TOKENS)
        assert nmse(load(folder, cache_type="f32").logits(TOKENS), theirs) <= 1e-9

    @pytest.mark.heavy
    def test_generation_after_a_prompt_that_skips_the_sharing_layers(self, folder, reference):
        model = load(folder)
        for prompt in (TOKENS, TOKENS[:-34:-1]):
            generation = model.generate(prompt, max_tokens=8, temperature=0)
            generation.text()
            theirs = their_logits(reference, prompt + generation.tokens)[len(prompt) - 1 : -1]
            assert generation.tokens == theirs.argmax(-1).tolist() and len(generation.tokens) == 8

    @pytest.mark.heavy
    def test_no_saving_changes_a_bit_of_the_gradients(self, folder, monkeypatch):
        monkeypatch.setattr("shadegrad.train.loss._STRETCH_TOKENS", 32)
        source = open_model(folder, progress=False)
        rows = pack([Example(np.array(x), np.ones(len(x), bool)) for x in (TOKENS[:38], TOKENS[:22])], 64)
        (loss, plain), (same, offloaded) = (
            our_gradients(source, random_adapter(source), rows, each) for each in (Saving.LAYERS, Saving.HOST)
        )
        assert loss == same
        np.testing.assert_equal(offloaded, plain)

    @pytest.mark.heavy
    def test_the_text_model_of_a_multimodal_checkpoint(self, folder, reference, tmp_path):
        transformers, peft = map(importlib.import_module, ("transformers", "peft"))
        tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = tower | {"intermediate_size": 16, "num_key_value_heads": 2, "position_embedding_size": 4}
        config = transformers.Gemma4Config(
            text_config=SIZES | SMALL, vision_config=vision, audio_config=tower | {"output_proj_dims": 16}
        )
        whole, saved = transformers.Gemma4ForConditionalGeneration(config), tmp_path / "whole"
        whole.model.language_model.load_state_dict(reference.model.state_dict())
        whole.save_pretrained(saved)
        save_tokenizer(saved)
        weights = load_file(saved / "model.safetensors") | unused_weights(SMALL, "model.language_model.")
        save_file(weights, saved / "model.safetensors", {"format": "pt"})
        source = open_model(saved, progress=False)
        assert_same_model(source, open_model(folder, progress=False))
        write_peft_adapter(random_adapter(source), source, tmp_path)
        adapted = peft.PeftModel.from_pretrained(transformers_model(saved), tmp_path)
        self.assert_adapted_alike(saved, reference, adapted, tmp_path)


class TestLarge(Gemma4Checks):
    config = LARGE


@pytest.mark.heavy
def test_the_unified_model_has_no_experts_or_per_layer_embeddings(tmp_path):
    class Unified(Gemma4Checks):
        model_type, config = "gemma4_unified_text", LARGE | {"hidden_size_per_layer_input": 32}

    folder = Unified.save(tmp_path)
    assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize("size", PUBLISHED)
def test_published_sizes_have_the_tensors_and_rotations_of_transformers(size, tmp_path):
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    ours = hyperparameters(tmp_path, PUBLISHED[size])
    config, described = transformers.AutoConfig.from_pretrained(tmp_path), ours.describe()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.text_config)
    wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    assert {ours.transformers_name(name): shape for name, shape in described.shapes(False).items()} == wanted
    rotary = type(model.model.rotary_emb)(config.text_config)
    for kind, block in ((LOCAL, described.blocks[0]), (GLOBAL, described.blocks[-1])):
        theirs = getattr(rotary, f"{kind}_inv_freq")
        np.testing.assert_allclose(block.mixer.rope.frequencies, theirs, rtol=1e-6, atol=1e-30)
    config.save_pretrained(tmp_path)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()
    assert read_config(tmp_path / "config.json")[0].describe() == described


def test_layers_that_share_keys_and_values_have_no_cache(tmp_path):
    described = hyperparameters(tmp_path, PUBLISHED["E2B"]).describe()
    caches, positions = 2 * 2 * (12 * 512 * 256 + 3 * 4096 * 512), 4 * 512
    assert state_bytes(described, Capacity(4096, 1, "f16")) == caches + positions


def test_what_nothing_reads_is_left_out_of_models_and_adapters(tmp_path_factory):
    clean = save_family(tmp_path_factory.mktemp("clean"), "gemma4_text", shrunk=False, **SMALL)
    folder, source = shutil.copytree(clean, clean.with_name("unread")), open_model(clean)
    weights, table = load_file(clean / "model.safetensors"), "model.embed_tokens_per_layer.weight"
    weights[table] = np.tile(weights[table], (2, 1))
    save_file(weights | unused_weights(SMALL), folder / "model.safetensors")
    assert_same_model(open_model(folder), source)

    adapter, trained = clean / "adapter", random_adapter(source)
    write_peft_adapter(trained, source, adapter)
    matrices = load_file(adapter / "adapter_model.safetensors")
    matrices |= {name.replace(".1.", ".4."): x for name, x in matrices.items() if ".1.self_attn.k" in name}
    save_file(matrices, adapter / "adapter_model.safetensors")
    np.testing.assert_equal(dict(read_adapter(adapter, source).matrices), trained.matrices)


def test_quantize_keeps_the_projection_and_says_what_llama_cpp_cannot_share(tmp_path):
    config = SMALL | {"layer_types": [GLOBAL, LOCAL, LOCAL, LOCAL, GLOBAL]}
    written = write_gguf(save_family(tmp_path, "gemma4_text", False, **config), tmp_path / "m.gguf", "q4_0")
    assert "llama.cpp does not" in written.notes[0]
    source = open_model(written.path)
    assert [block.mixer.reuses for block in source.description.blocks] == [None, None, 1, 1, 0]
    types = [source.tensors[f"per_layer_{part}.weight"].dtype for part in ("token_embd", "model_proj")]
    assert types == ["q4_0", "f32"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4; each kind of layer needs"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers is 5; each kind of layer needs"),
        ({"global_head_dim": 33}, "global_head_dim is 33"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "num_global_key_value_heads is 3"),
        ({"per_layer_config": {"5": {"head_dim": 64}}}, "its keys must number the 5 layers"),
        ({"per_layer_config": {"1": {"head_dim": 64}}}, "all layers of one type the same heads"),
        ({"per_layer_config": {"01": {"skip": ["mlp"]}}}, "per_layer_config.01.skip is ['mlp']"),
        ({"rope_parameters": {GLOBAL: {"rope_type": "dynamic", "rope_theta": 9}}}, "type is 'dynamic'"),
        ({"enable_moe_block": True}, "num_experts is missing"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(keys, cause, tmp_path):
    folder = save_family(tmp_path, "gemma4_text", shrunk=False, **SMALL)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    assert_refused(folder, cause)


def test_quantize_says_that_llama_cpp_needs_a_sliding_layer(tmp_path):
    keys = {"num_hidden_layers": 1, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    written = write_gguf(
        save_family(tmp_path, "gemma4_text", **keys), tmp_path / "m.gguf", "f32", progress=False
    )
    assert any("needs a layer with a sliding window" in note for note in written.notes)
