"""Models for the tests of models/ and train/."""

import importlib
import json
import re
import shutil
import string
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import safetensors.numpy

from shadegrad.core.errors import ModelError
from shadegrad.models import load
from shadegrad.models.export import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.vocabulary.common import ALPHABET

pytest_plugins = ["model_judges", "family_checks"]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e4}
TINY = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 8}),
    # llama.cpp takes Qwen 2 only with heads that add up to the width.
    "qwen2": (
        "qwen2",
        {"rope_parameters": YARN | {"rope_theta": 1e5}, "num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 8,
            "query_pre_attn_scalar": 48,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "sliding_window": 8,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": YARN | {"rope_theta": 1.5e5, "truncate": False},
        },
    ),
}


def added_token(token, content, **flags):
    plain = dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), False)
    return {"id": token, "content": content, **plain, **flags}


def tokenizer_json(tokens, merges, special, **stages):
    """Written by hand, as the versions of `tokenizers` share no other way to make one."""
    ids = {token: index for index, token in enumerate(tokens)}
    added = [added_token(ids[each], each, special=True) for each in special]
    empty = dict.fromkeys(
        ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    )
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return {"version": "1.0", "added_tokens": added, **empty, **stages, "model": model}


def save_tokenizer(folder):
    """Byte-level BPE as GPT-2's, with as many tokens as the tiny models have."""
    letters = string.ascii_lowercase
    merges = [("Ġ", each) for each in letters] + [(a, b) for a in "thnrsld" for b in "aeiou"]
    tokens = [*SPECIAL, *sorted(ALPHABET), *map("".join, merges)]
    saved = tokenizer_json(tokens, merges, SPECIAL, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    config = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def random_weight(rng, name, shape, norm_mean=1.0):
    """Activations stay near 1, so that attention is far from even and every bias and norm shows."""
    values = rng.standard_normal(shape, np.float32)
    if "norm" in name:
        return norm_mean + 0.3 * values
    if name.endswith("bias"):
        return 0.3 * values
    if len(shape) < 2:
        return 1 + values * (1 if name.endswith("sinks") else 0.3)
    return values * (3 if "gate_up_proj" in name else 1) / shape[1] ** 0.5


def save_family(folder, model_type, shrunk=True, **keys):
    """A model of any family with random weights, made without PyTorch. `shrunk` has three narrower layers."""
    config = SIZES | {"model_type": model_type}
    if shrunk:
        config |= {"num_hidden_layers": 3, "num_local_experts": 2, "intermediate_size": 32}
        config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config | keys))
    (hparams, tied), rng, weights = read_config(folder / "config.json"), np.random.default_rng(0), {}
    for ours, shape in hparams.describe().shapes(tied).items():
        for name, theirs in hparams.recipe(ours, shape, {}).inputs.items():
            weights[name] = random_weight(rng, name, theirs)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    save_tokenizer(folder)
    return folder


def save_tiny(folder, model_type, **keys):
    """A random f32 model that transformers saves."""
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    # The config keeps and changes the dictionaries that it is given.
    config = transformers.AutoConfig.for_model(model_type, **SIZES | deepcopy(keys))
    model, rng = transformers.AutoModelForCausalLM.from_config(config), np.random.default_rng(0)
    saved_buffers = [each for each in model.named_buffers() if each[0] in model.state_dict()]
    for name, weight in (*model.named_parameters(), *saved_buffers):
        # A norm starts as the identity, which is 0 in some families and 1 in others.
        values = random_weight(rng, name, tuple(weight.shape), norm_mean=float(weight.data.any()))
        weight.data = torch.from_numpy(values)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def plain_model(tmp_path_factory):
    """A tiny Llama folder, made without PyTorch. Copy it before changing it."""
    folder, rng = tmp_path_factory.mktemp("plain"), np.random.default_rng(0)
    layer = {
        "input_layernorm": (64,),
        "self_attn.q_proj": (128, 64),
        "self_attn.k_proj": (64, 64),
        "self_attn.v_proj": (64, 64),
        "self_attn.o_proj": (64, 128),
        "post_attention_layernorm": (64,),
        "mlp.gate_proj": (128, 64),
        "mlp.up_proj": (128, 64),
        "mlp.down_proj": (64, 128),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (320, 64), "model.norm": (64,), "lm_head": (320, 64)}
    weights = {f"{name}.weight": random_weight(rng, name, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_theta": 1e4}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


@pytest.fixture
def changed_model(plain_model, tmp_path_factory):
    """Gives a copy of the plain model with other keys in its config, and other tensors (None removes one)."""

    def change(tensors=None, **keys):
        folder = shutil.copytree(plain_model, tmp_path_factory.mktemp("changed"), dirs_exist_ok=True)
        config, weights = folder / "config.json", folder / "model.safetensors"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
        merged = safetensors.numpy.load_file(plain_model / weights.name) | (tensors or {})
        safetensors.numpy.save_file(
            {name: each for name, each in merged.items() if each is not None}, weights
        )
        return folder

    return change


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a random f32 model that transformers saved. Keywords change its config."""

    @cache
    def save(name, changes):
        model_type, options = TINY[name]
        return save_tiny(tmp_path_factory.mktemp(name), model_type, **options | json.loads(changes))

    return lambda name, **changes: save(name, json.dumps(changes))


@pytest.fixture(scope="session")
def smollm2():
    return open_model(SMOLLM2, progress=False).folder


@pytest.fixture(scope="session")
def smollm2_gguf(smollm2, llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")

    @cache
    def convert(dtype):
        path = folder / f"smollm2-{dtype}.gguf"
        if dtype == "q4_k_m":
            llama_cpp("llama-quantize", convert("f16"), path, dtype, 1)
        else:
            write_gguf(smollm2, path, dtype, progress=False)
        return path

    return convert


def assert_refused(model, cause):
    with pytest.raises(ModelError, match=re.escape(cause)):
        open_model(model)


def assert_same_model(a, b):
    assert a.description.blocks == b.description.blocks
    assert list(a.tensors) == list(b.tensors)
    for name, stored in a.tensors.items():
        np.testing.assert_array_equal(stored.read(), b.tensors[name].read(), name)


def load_small(model, **options):
    """Tests that keep these sizes share their shaders."""
    return load(model, **{"context": 64, "chunks": [16], "progress": False} | options)
