"""GGUF files laid out as llama.cpp's converter does it, made without our writer or our tables of names."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

from shadegrad.models.description import settings
from shadegrad.models.sources.opening import open_model


def size_keys(config):
    """What the converter writes for every decoder."""
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }


def llama_tensors(weights):
    """The halves of each head of q and k are interleaved."""
    for name, weight in weights.items():
        if ".q_proj." in name or ".k_proj." in name:
            heads = weight.reshape(-1, 32, *weight.shape[1:])
            weight = np.stack([heads[:, :16], heads[:, 16:]], 2).reshape(weight.shape)
        yield name, weight


def convert(folder, architecture, keys, tensors=llama_tensors):
    """`tensors` goes from the folder's weights to pairs of a name, in either format's style, and a tensor."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "converted.gguf"
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (size_keys(config) | keys).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, weight in tensors(safetensors.numpy.load_file(folder / "model.safetensors")):
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(weight))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_opens_as(path, folder):
    """GGUF rounds the settings to f32, so those are compared to that precision."""
    ours, theirs = open_model(path), open_model(folder)
    got, wanted = (settings(each.description) for each in (ours, theirs))
    assert got.keys() == wanted.keys()
    for key in wanted.keys() - {"architecture"}:
        assert got[key] == wanted[key] or got[key] == pytest.approx(wanted[key], rel=1e-6), key
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, stored in theirs.tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].read(), stored.read(), name)
        # So that an adapter in PEFT's format fits both.
        assert ours.hparams.transformers_name(name) == theirs.hparams.transformers_name(name)
