"""Qwen 3.5 and its mixture of experts."""

import importlib
import json
from functools import partial

import gguf
import numpy as np
import pytest
from family_checks import TEXT, TOKENS, FamilyChecks, load, random_adapter
from model_fixtures import SIZES, YARN, assert_refused, assert_same_model, save_family, save_tokenizer
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file

from shadegrad.core.dtypes import as_dtype
from shadegrad.core.errors import ModelError
from shadegrad.core.profiles import PROFILES
from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.decoder import Decoder
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.layers.step import Capacity
from shadegrad.models.session import state_bytes
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.runtime.tensor import empty
from shadegrad.testing.compare import nmse
from shadegrad.train.settings import Settings

LINEAR, FULL = "linear_attention", "full_attention"
ROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
}
# With three value heads to each of two key heads, the change of their order is not its own inverse.
DENSE = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_parameters": ROPE,
}
MOE = DENSE | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 96,
}
CONFIGS = {"qwen3_5_text": DENSE, "qwen3_5_moe_text": MOE}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
VISION |= {"num_position_embeddings": 4, "patch_size": 2}


def with_long_memory(folder):
    """Random weights would forget within a token or two, which hides a wrong state."""
    weights = load_file(folder / "model.safetensors")
    slow = {name: 4 * each - 8 for name, each in weights.items() if name.endswith("A_log")}
    save_file(weights | slow, folder / "model.safetensors", {"format": "pt"})
    return folder


def save(folder, model_type="qwen3_5_text", **changes):
    return with_long_memory(save_family(folder, model_type, shrunk=False, **CONFIGS[model_type] | changes))


def converted_tensors(weights, architecture):
    """What llama.cpp's converter makes of a text model with the heads of `DENSE`."""

    def tiled(values, axis=0):
        heads = np.split(values, 6, axis)
        return np.concatenate([heads[index] for index in (0, 3, 1, 4, 2, 5)], axis)

    def channels(values):
        return np.concatenate([values[:64], tiled(values[64:])])

    changes = dict.fromkeys(("in_proj_z", "in_proj_a", "in_proj_b", "dt_proj"), tiled) | {
        "in_proj_qkv": channels,
        "conv1d": lambda values: channels(values[:, 0]),
        "A_log": lambda values: tiled(-np.exp(values)),
        "out_proj": partial(tiled, axis=1),
    }
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, 3), {}
    for name, values in weights.items():
        name = name.replace("dt_bias", "dt_proj.bias")
        if "linear_attn" in name:
            values = changes.get(name.split(".")[4], np.asarray)(values)
        elif name.endswith("norm.weight"):
            values = values + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    return tensors


def stacked_experts(weights):
    """Under the names that the converter gives a stack, from either way of storing experts."""
    result = {name: each for name, each in weights.items() if ".experts." not in name}
    for stem in {name.partition(".experts.")[0] + ".experts" for name in weights.keys() - result.keys()}:
        if (both := weights.get(f"{stem}.gate_up_proj")) is not None:
            stacks = [*np.split(both, 2, 1), weights[f"{stem}.down_proj"]]
        else:
            stacks = [
                np.stack([weights[f"{stem}.{index}.{part}_proj.weight"] for index in range(4)])
                for part in ("gate", "up", "down")
            ]
        result |= {f"{stem}.{x}_proj.weight": y for x, y in zip(("gate", "up", "down"), stacks, strict=True)}
    return result


def convert(folder, path, keys=None, change=dict, drafts=1):
    """A file as the converter writes it, with a block that drafts tokens. Only the tokenizer is ours."""
    experts = "num_experts" in json.loads((folder / "config.json").read_text())
    architecture = "qwen35moe" if experts else "qwen35"
    tensors = converted_tensors(stacked_experts(load_file(folder / "model.safetensors")), architecture)
    own = {
        "block_count": 3 + drafts,
        "context_length": 512,
        "embedding_length": 64,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 8,
        "rope.dimension_sections": [2, 1, 1, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 16,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 6,
        "ssm.inner_size": 96,
        "full_attention_interval": 2,
    }
    if experts:
        own |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 128}
        own["expert_shared_feed_forward_length"] = 96
    else:
        own["feed_forward_length"] = 128
    if drafts:
        own["nextn_predict_layers"] = 1
        tensors |= {name.replace("blk.1.", "blk.3."): x for name, x in tensors.items() if "blk.1." in name}
        tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            tensors[f"blk.3.nextn.{norm}.weight"] = np.ones(64, np.float32)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (own | (keys or {})).items():
        add = {
            int: writer.add_uint32,
            float: writer.add_float32,
            bool: writer.add_bool,
            list: writer.add_array,
        }
        add[type(value)](f"{architecture}.{key}", value)
    ours = write_gguf(folder, path.with_name("ours.gguf"), "f32", progress=False).path
    for key, field in read_gguf(ours).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, *field)
    for name, values in change(tensors).items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Qwen35Checks(FamilyChecks):
    @classmethod
    def save(cls, folder, **changes):
        return with_long_memory(super().save(folder, **changes))

    @pytest.mark.heavy
    def test_the_converters_file(self, folder, reference, llama_cpp, llama_results, tmp_path):
        path = convert(folder, tmp_path / "converted.gguf")
        tokens, theirs = llama_results(path, TEXT)
        assert nmse(theirs, their_logits(reference, tokens)) <= 1e-5
        assert nmse(load(path).logits(tokens), theirs) <= 1e-5
        again = write_gguf(path, tmp_path / "again.gguf", "f32", progress=False).path
        assert nmse(llama_results(again, TEXT)[1], theirs) <= 1e-10
        llama_cpp("llama-quantize", path, tmp_path / "copy.gguf", "copy", 1)
        assert_same_model(open_model(tmp_path / "copy.gguf"), open_model(path))

    @pytest.mark.heavy
    def test_a_multimodal_checkpoint_and_its_adapters(self, tmp_path):
        transformers, peft = map(importlib.import_module, ("transformers", "peft"))
        folder, ours, theirs = (tmp_path / name for name in ("model", "ours", "theirs"))
        text = {"initializer_range": 0.1, "tie_word_embeddings": True}
        config = transformers.AutoConfig.for_model(
            self.model_type.removesuffix("_text"),
            text_config=json.loads(json.dumps(SIZES | self.config | text)),
            vision_config=dict(VISION),
            tie_word_embeddings=True,
        )
        importlib.import_module("torch").manual_seed(0)
        whole = transformers.AutoModelForImageTextToText.from_config(config)
        whole.save_pretrained(folder)
        save_tokenizer(folder)
        plain = their_logits(whole, TOKENS)
        assert nmse(load(folder).logits(TOKENS), plain) <= 1e-5

        source = open_model(folder, progress=False)
        ours.mkdir()
        write_peft_adapter(random_adapter(source), source, ours)
        adapted = load(folder, lora=ours).logits(TOKENS)
        assert nmse(plain, adapted) > 1e-3
        assert not any("language_model" in name for name in load_file(ours / "adapter_model.safetensors"))
        model = peft.PeftModel.from_pretrained(transformers_model(folder), ours)
        assert nmse(adapted, their_logits(model, TOKENS)) <= 1e-5
        # The multimodal class has other names, and must not run as if it had the adapter.
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(type(whole).from_pretrained(folder), ours)

        options = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(whole, options)
        model.save_pretrained(theirs)
        assert nmse(load(folder, lora=theirs).logits(TOKENS), their_logits(model, TOKENS)) <= 1e-5


class TestQwen35(Qwen35Checks):
    model_type = "qwen3_5_text"
    config = DENSE
    devices = ("vulkan", "webgpu")

    @pytest.mark.heavy
    def test_long_chunks_hand_on_their_state(self, folder, reference):
        """These go through the chunked form of the delta rule, and the second is padded."""
        model = load(folder, context=160, chunks=[80])
        answer = model.generate(TOKENS * 3, 8, temperature=0)
        answer.text()
        wanted = their_logits(reference, TOKENS * 3 + answer.tokens[:-1])
        assert answer.tokens == wanted[-8:].argmax(-1).tolist()
        assert nmse(model.logits(TOKENS * 3), wanted[:-7]) <= 1e-5

    @pytest.mark.heavy
    def test_generating_again_after_a_stop(self, folder, reference):
        """The first text stops with a step queued ahead, and the second prompt goes on from it."""
        model = load(folder)
        first = model.generate(TOKENS[:21], 6, temperature=0)
        first.text()
        stopped = model.generate(TOKENS[:21], 6, temperature=0, stop=first.tokens[3])
        stopped.text()
        prompt = [*TOKENS[:21], *stopped.tokens, *TOKENS[21:30]]
        second = model.generate(prompt, 6, temperature=0)
        second.text()
        wanted = their_logits(reference, prompt + second.tokens[:-1])[len(prompt) - 1 :]
        assert second.tokens == wanted.argmax(-1).tolist()

    @pytest.mark.heavy
    def test_yarn_and_heads_of_other_sizes(self, tmp_path):
        """YaRN is how its makers extend the context."""
        heads = {"linear_num_value_heads": 2, "linear_value_head_dim": 48, "linear_conv_kernel_dim": 3}
        folder = self.save(tmp_path, rope_parameters=ROPE | YARN, **heads)
        assert nmse(load(folder).logits(TOKENS), their_logits(transformers_model(folder), TOKENS)) <= 1e-5


class TestQwen35Moe(Qwen35Checks):
    model_type = "qwen3_5_moe_text"
    config = MOE


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_converters_file_holds_what_the_folder_does(model_type, tmp_path):
    folder = save(tmp_path, model_type)
    path = convert(folder, tmp_path / "converted.gguf")
    assert_same_model(open_model(path), open_model(folder))
    again = read_gguf(write_gguf(path, tmp_path / "again.gguf", "f32", progress=False).path)
    assert [value for key, value in again.values.items() if "block_count" in key or "nextn" in key] == [3]
    sections = next(field for key, field in again.fields.items() if key.endswith("dimension_sections"))
    assert sections == ([2, 1, 1, 0], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32)
    assert again.tensors.keys() == read_gguf(tmp_path / "ours.gguf").tensors.keys()


def test_ollamas_file(tmp_path):
    def change(tensors):
        others = dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones((4, 4), np.float32))
        return {name.replace("ssm_dt.bias", "ssm_dt"): each for name, each in tensors.items()} | others

    keys = {"attention.head_count_kv": [0, 2, 0], "rope.dimension_sections": [2, 1, 1]}
    keys |= {"ssm.v_head_reordered": True, "feed_forward_length": 0}
    folder = save(tmp_path, "qwen3_5_moe_text")
    path = convert(folder, tmp_path / "ollama.gguf", keys, change, drafts=0)
    assert_same_model(open_model(path), open_model(folder))


@pytest.mark.parametrize(
    ("keys", "dropped", "cause"),
    [
        ({"ssm.group_count": 4}, (), "ssm.group_count is 4; it must divide the 6 value heads"),
        ({"ssm.inner_size": 100}, (), "ssm.inner_size is 100; it must be a multiple"),
        ({"ssm.v_head_reordered": False}, (), "ssm.v_head_reordered is False"),
        ({"nextn_predict_layers": 4}, (), "nextn_predict_layers is 4"),
        ({}, ("blk.2.ssm_a",), "lacks the tensor blk.2.ssm_a"),
        ({}, ("blk.0.", "blk.1.", "blk.2."), "holds only the block that drafts tokens"),
    ],
)
def test_a_file_that_is_refused(keys, dropped, cause, tmp_path):
    def change(tensors):
        return {name: each for name, each in tensors.items() if not name.startswith(dropped)}

    assert_refused(convert(save(tmp_path), tmp_path / "bad.gguf", keys, change), cause)


def test_a_checkpoint_as_published(tmp_path):
    """The text model lies beside an image encoder and a drafting block, and only it says that it is tied."""
    plain, whole = tmp_path / "plain", tmp_path / "whole"
    for folder in (plain, whole):
        folder.mkdir()
        save(folder, tie_word_embeddings=True)
    weights = load_file(whole / "model.safetensors")
    weights = {name.replace("model.", "model.language_model.", 1): each for name, each in weights.items()}
    others = ("model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")
    save_file(weights | {name: np.ones((4, 4), np.float32) for name in others}, whole / "model.safetensors")
    text = json.loads((whole / "config.json").read_text()) | {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "layer_types": [LINEAR, FULL, LINEAR],
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": VISION, "image_token_id": 248056}
    (whole / "config.json").write_text(json.dumps(config))
    assert_same_model(open_model(whole), open_model(plain))


def test_only_attention_grows_with_the_context(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe"}))
    described = read_config(tmp_path / "config.json")[0].describe()
    assert 34.6e9 < sum(map(np.prod, described.shapes(tied=False).values())) < 34.7e9
    per_token, fixed = 10 * 2 * 2 * 256 * 2, 30 * (32 * 128 * 128 + 3 * 8192) * 4
    for context in (1024, 32768):
        assert state_bytes(described, Capacity(context, 1, "f16")) == fixed + context * per_token


@pytest.mark.heavy
def test_training_memory_is_linear_in_the_context(import_tool, tmp_path):
    """Planned for two delta nets of the 9B model, on a discrete GPU."""
    text = {"num_hidden_layers": 2, "vocab_size": 4096}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    described, tool = (
        read_config(tmp_path / "config.json")[0].describe(),
        import_tool("benchmarks.long_contexts"),
    )
    shapes = described.shapes(tied=False)
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and "conv" not in name}

    class Model(tool.Llama):
        def projections(self):
            return {name.removesuffix(".weight"): x for name, x in matrices.items() if "attn_qkv" in name}

        def decoder(self, device):
            types = {name: as_dtype("q4_0" if name in matrices else "f32") for name in shapes}
            return Decoder(described, {name: empty(device, shapes[name], types[name]) for name in shapes})

    for tokens in (8192, 32768):
        planned = tool.least_memory(Model(*tool.LLAMA_8B), PROFILES["nvidia"], "fast", tokens)
        assert planned.step <= (512 + 0.2 * tokens) * tool.MIB


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"linear_num_key_heads": 4},
        {"layer_types": [LINEAR, "sliding_attention", FULL]},
        {"full_attention_interval": 0},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_that_is_refused(changes, tmp_path):
    with pytest.raises(ModelError, match=f"{next(iter(changes))} is "):
        save(tmp_path, **changes)


def test_what_quantize_keeps_in_f32(tmp_path):
    """With 32 taps, the convolution's rows would fill a block."""
    folder = save(tmp_path, "qwen3_5_moe_text", linear_conv_kernel_dim=32)
    tensors = read_gguf(write_gguf(folder, tmp_path / "q.gguf", "q4_0", progress=False).path).tensors
    kept = {name.split(".")[2] for name, each in tensors.items() if "blk.0." in name and each.dtype == "f32"}
    norms, routers = {"attn_norm", "post_attention_norm", "ssm_norm"}, {"ffn_gate_inp", "ffn_gate_inp_shexp"}
    assert kept == {"ssm_conv1d", "ssm_a", "ssm_dt"} | norms | routers


def test_what_llama_cpp_cannot_express(tmp_path):
    folder = save(tmp_path, layer_types=[FULL, LINEAR, LINEAR])
    written = write_gguf(folder, tmp_path / "m.gguf", "f32", progress=False)
    assert any("recurrent_layers" in note for note in written.notes)
    assert read_gguf(written.path).values["qwen35.attention.recurrent_layers"] == [False, True, True]
    assert_same_model(open_model(written.path), open_model(folder))
    with pytest.raises(ModelError, match="needs keys and values of one size"):
        write_gguf(save(tmp_path, linear_value_head_dim=32), written.path, progress=False)


def test_the_projections_that_get_adapters(tmp_path):
    source = open_model(save(tmp_path))

    def adapted(modules):
        names = random_adapter(source, modules).matrices
        return {name.removeprefix("blk.0.") for name in names if name.startswith("blk.0.")}

    usual = {"attn_qkv", "attn_gate", "ssm_out"}
    assert adapted(Settings().modules) == usual
    assert adapted(["all"]) == usual | {"ssm_alpha", "ssm_beta", "ffn_gate", "ffn_up", "ffn_down"}


@pytest.mark.parametrize("kind", [LINEAR, FULL])
def test_quantize_says_that_llama_cpp_needs_both_kinds_of_layer(tmp_path, kind):
    folder = save_family(tmp_path, "qwen3_5_text", **DENSE | {"layer_types": [kind] * 3})
    written = write_gguf(folder, tmp_path / "m.gguf", "f32", progress=False)
    assert any("needs both linear and full attention" in note for note in written.notes)
    assert open_model(written.path).description.blocks == open_model(folder).description.blocks
