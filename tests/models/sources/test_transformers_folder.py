import importlib
import json
import shutil

import gguf
import numpy as np
import pytest
from model_fixtures import LFS_POINTER, TINY, YARN, assert_refused, assert_same_model
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file

from shadegrad.models.export import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config

Q = "model.layers.0.self_attn.q_proj.weight"


def test_a_folder_comes_in_the_layout_of_gguf(plain_model):
    source, saved = open_model(plain_model), load_file(plain_model / "model.safetensors")
    rows = source.tensors["blk.0.attn_q.weight"].read()
    np.testing.assert_array_equal(rows[[0, 1, 2, 3, 32, 33]], saved[Q][[0, 16, 1, 17, 32, 48]])
    for name, stored in source.tensors.items():
        values = stored.read()
        if ".attn_q." in name or ".attn_k." in name:
            values = values.reshape(-1, 16, 2, 64).swapaxes(1, 2).reshape(-1, 64)
        np.testing.assert_array_equal(values, saved.pop(source.hparams.transformers_name(name)))
    assert not saved


def test_sharded_folders(plain_model, changed_model):
    folder = changed_model()
    saved = load_file(plain_model / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(saved)}
    for file in set(places.values()):
        save_file({name: saved[name] for name in saved if places[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    assert_same_model(open_model(folder), open_model(plain_model))
    (folder / "part-1.safetensors").unlink()
    assert_refused(folder, "part-1.safetensors is missing")
    index.write_text(json.dumps({"weight_map": {Q: "../elsewhere.safetensors"}}))
    assert_refused(folder, "in the same folder")


def test_a_tied_head_is_kept_only_if_it_differs(plain_model, changed_model):
    table = load_file(plain_model / "model.safetensors")["model.embed_tokens.weight"]
    for head, kept in [(None, False), (table, False), (table * 2, True)]:
        folder = changed_model({"lm_head.weight": head}, tie_word_embeddings=True)
        assert ("output.weight" in open_model(folder).tensors) == kept


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'; shadegrad supports only llama"),
        ({"model_type": ["llama"]}, "model_type is ['llama']"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method is 'awq'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters.full_attention"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"is_causal": False}, "is_causal is False"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ({"hidden_size": 64.5}, "hidden_size is 64.5"),
        ({"tensors": {Q + "_scale": np.ones(1, np.float32)}}, "q_proj.weight_scale, for which"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({"head_dim": 2**40}, "head_dim is"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"num_key_value_heads": 3}, "must divide the 4 heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"vocab_size": 321}, "model.embed_tokens.weight has shape (320, 64)"),
        ({"tensors": {"lm_head.weight": None}}, "lacks the tensor lm_head.weight"),
        ({"tensors": {Q: np.zeros((128, 64), np.int8)}}, "tensor type I8"),
        ({"tensors": {Q: np.zeros((128, 64), np.uint8)}}, "tensor type u8"),
    ],
)
def test_bad_folders_are_refused(changed_model, keys, cause):
    assert_refused(changed_model(**keys), cause)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "is empty"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "its header claims"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[" * 10**5, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_files_in_a_folder_are_named(changed_model, file, change, cause):
    path = changed_model() / file
    path.write_bytes(change(path.read_bytes()))
    assert_refused(path.parent, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_an_editor(plain_model, changed_model, encoding):
    path = changed_model() / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert open_model(path.parent).description == open_model(plain_model).description


def with_unread_settings(config):
    """The config with every key that changes nothing for its kind of model."""
    kind, config = config["model_type"], json.loads(json.dumps(config))
    rope = config.setdefault("rope_parameters", {"rope_type": "default"})
    for each in rope.values() if kind == "gemma3_text" else [rope]:
        each |= {"attn_factor": 0.878, "extrapolation_factor": 1, "mrope_section": [4, 6, 6], "note": "x"}
    config |= {"rope_interleaved": True, "attention_chunk_size": 4, "attn_logit_softcapping": 0.5}
    config |= {"pretraining_tp": 2, "attention_dropout": 0.1, "auto_map": {"AutoConfig": "own.Config"}}
    if kind != "gemma3_text":
        config |= {"final_logit_softcapping": 0.5, "use_bidirectional_attention": True}
        config |= {"hidden_activation": "relu", "sliding_window_pattern": 3}
    config |= {"hidden_act": "relu"} if kind in ("gemma3_text", "gpt_oss") else {}
    config |= {"swiglu_alpha": 1.0} if kind != "gpt_oss" else {}
    return config | ({"sliding_window": 4} if kind in ("llama", "qwen2", "qwen3") else {})


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt_oss"])
def test_settings_that_change_nothing_are_ignored(changed_model, model_type):
    rope = {"full_attention": YARN} if model_type == "gemma3_text" else YARN
    path = changed_model(model_type=model_type, rope_parameters=rope) / "config.json"
    clean = read_config(path)
    path.write_text(json.dumps(with_unread_settings(json.loads(path.read_text())) | {"head_dim": 32.0}))
    assert read_config(path) == clean


@pytest.mark.heavy
@pytest.mark.parametrize("name", TINY)
def test_transformers_ignores_those_settings_too(tiny, tmp_path, name):
    path = shutil.copytree(tiny(name), tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(with_unread_settings(json.loads(path.read_text()))))
    assert open_model(path.parent).description == open_model(tiny(name)).description
    logits = [their_logits(transformers_model(each), list(range(40))) for each in (path.parent, tiny(name))]
    np.testing.assert_array_equal(*logits)


def test_tensors_outside_the_text_model_are_ignored(plain_model, changed_model):
    names = ["v_head.summary.weight", "score.weight", "mtp.fc.weight", "model.audio_tower.conv.weight"]
    names += ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.layers.0.self_attn.k_proj.k_scale"]
    folder = changed_model(dict.fromkeys(names, np.arange(4)))
    assert_same_model(open_model(folder), open_model(plain_model))


def test_old_and_new_spellings_agree(changed_model):
    def layers(**keys):
        return [x.mixer for x in read_config(changed_model(**keys) / "config.json")[0].describe().blocks]

    yarn = {"factor": 4.0, "original_max_position_embeddings": 128}
    old = layers(rope_theta=5e5, rope_scaling=yarn | {"type": "yarn"})
    assert old == layers(rope_parameters=yarn | {"rope_type": "yarn", "rope_theta": 5e5})
    assert old[0].rope.gain == pytest.approx(1 + 0.1 * np.log(4))

    gemma, linear = {"model_type": "gemma3_text", "sliding_window": 8}, {"rope_type": "linear", "factor": 8}
    old = layers(
        **gemma, rope_theta=1e5, rope_local_base_freq=1e3, rope_scaling=linear, sliding_window_pattern=2
    )
    ropes = {"full_attention": linear | {"rope_theta": 1e5}, "sliding_attention": {"rope_theta": 1e3}}
    assert old == layers(**gemma, rope_parameters=ropes, layer_types=["sliding_attention", "full_attention"])
    assert [(each.window, each.rope.frequencies[0]) for each in old] == [(8, 1), (None, 1 / 8)]

    qwen = {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}
    assert [each.window for each in layers(**qwen)] == [None, None]
    assert [each.window for each in layers(**qwen, use_sliding_window=True)] == [None, 8]
    assert [each.window for each in layers(model_type="mistral")] == [4096, 4096]
    assert [each.window for each in layers(model_type="mistral", sliding_window=None)] == [None, None]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "truncate": False, "beta_fast": 4.0, "beta_slow": 2.0},
        {"rope_type": "yarn", "attention_factor": 1.5},
        {"rope_type": "yarn", "attn_factor": 0.878, "beta_fast": 0, "beta_slow": 0},
        {"rope_type": "linear", "factor": 0.5},
        {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.4},
    ],
)
def test_rope_equals_that_of_transformers(changed_model, rope):
    transformers = importlib.import_module("transformers")
    folder = changed_model(rope_scaling={"factor": 4.0, "original_max_position_embeddings": 128} | rope)
    config = transformers.AutoConfig.from_pretrained(folder)
    frequencies, gain = transformers.ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    ours = open_model(folder).description.blocks[0].mixer.rope
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-6)
    assert ours.gain == pytest.approx(gain)


@pytest.mark.heavy
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma(tiny, tmp_path, prefix):
    text = json.loads((tiny("gemma3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    saved = load_file(tiny("gemma3") / "model.safetensors")
    saved = {name.replace("model.", prefix, 1): each for name, each in saved.items()}
    save_file(saved | {"vision_tower.position_ids": np.arange(4)}, tmp_path / "model.safetensors")
    assert_same_model(open_model(tmp_path), open_model(tiny("gemma3")))


@pytest.mark.heavy
def test_mxfp4_experts_are_repacked_exactly(tiny, tmp_path):
    torch = importlib.import_module("torch")
    unpack = importlib.import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    rng, packed = np.random.default_rng(0), load_file(tiny("gpt_oss") / "model.safetensors")
    plain = dict(packed)
    for name in [name for name in packed if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        scales = packed[name + "_scales"] = rng.integers(118, 126, (experts, outputs, inputs // 32), np.uint8)
        blocks = packed[name + "_blocks"] = rng.integers(0, 256, (*scales.shape, 16), np.uint8)
        plain[name] = unpack(torch.from_numpy(blocks), torch.from_numpy(scales)).float().numpy()
    for name, tensors in {"packed": packed, "plain": plain}.items():
        shutil.copytree(tiny("gpt_oss"), tmp_path / name)
        save_file(tensors, tmp_path / name / "model.safetensors")
    config = json.loads((tmp_path / "plain/config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "packed/config.json").write_text(json.dumps(config))
    wanted = open_model(tmp_path / "plain").tensors
    for model in (tmp_path / "packed", write_gguf(tmp_path / "packed", tmp_path / "q.gguf", "q8_0").path):
        for part in ("gate", "up", "down"):
            stored = open_model(model).tensors[name := f"blk.1.ffn_{part}_exps.weight"]
            assert stored.dtype == "mxfp4"
            values = gguf.dequantize(stored.read(), gguf.GGMLQuantizationType.MXFP4)
            np.testing.assert_array_equal(values, wanted[name].read())
