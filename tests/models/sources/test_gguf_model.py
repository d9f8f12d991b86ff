import struct
from pathlib import Path

import numpy as np
import pytest
from model_fixtures import LFS_POINTER, assert_refused, assert_same_model, load_small

from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models.export import write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.sources.opening import open_model


@pytest.fixture(scope="module")
def plain_gguf(plain_model, tmp_path_factory):
    return write_gguf(plain_model, tmp_path_factory.mktemp("gguf") / "plain.gguf", "f32").path


def rewrite(original, path, keys=None, names=None, architecture="llama"):
    """A copy with further keys, and with tensors under the new names that `names` maps to old ones."""
    file = read_gguf(original)
    fields = file.fields | {key: as_field(value) for key, value in (keys or {}).items()}
    tensors = file.tensors if names is None else {new: file.tensors[old] for new, old in names.items()}
    types = {name: stored.dtype for name, stored in tensors.items()}
    write_file(path, architecture, fields, tensors, types, model="copy")
    return path


def test_split_gguf_files_open_from_any_shard(plain_gguf, tmp_path):
    names, shards = list(read_gguf(plain_gguf).tensors), []
    for index in range(2):
        shards.append(tmp_path / f"m-0000{index + 1}-of-00002.gguf")
        keys = {"spl1t.count": 2, "spl1t.no": index}
        rewrite(plain_gguf, shards[-1], keys, {name: name for name in names[index::2]})
        # The writer drops the keys of a split, as it makes whole files.
        shards[-1].write_bytes(shards[-1].read_bytes().replace(b"spl1t", b"split"))
    for shard in shards:
        assert_same_model(open_model(shard), open_model(plain_gguf))
    with pytest.raises(ArgumentError, match="part of the model"):
        write_gguf(shards[0], shards[1])
    shards[0].write_bytes(shards[1].read_bytes())
    assert_refused(shards[1], "is not shard 1")
    shards[0].unlink()
    assert_refused(shards[1], "m-00001-of-00002.gguf is missing")
    assert_refused(shards[1].rename(tmp_path / "m.gguf"), "is one of 2 shards")


UNREAD = {
    "llama.rope.scaling.yarn_attn_factor": 0.878,
    "llama.rope.scaling.yarn_ext_factor": 0.5,
    "llama.rope.scaling.yarn_log_multiplier": 0.1,
    "llama.rope.dimension_sections": [4, 6, 6, 0],
    "llama.attention.layer_norm_epsilon": 0.5,
    "llama.attention.sliding_window": 4,
    "llama.attention.head_count_kv": [2, 2],
    "llama.final_logit_softcapping": 0.5,
    "llama.expert_gating_func": 2,
    "llama.vision.block_count": 27,
    "general.description": "caf?",
}


def test_keys_that_change_nothing_are_ignored(plain_gguf, tmp_path):
    path = rewrite(plain_gguf, tmp_path / "m.gguf", UNREAD)
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1")))
    assert open_model(path).description == open_model(plain_gguf).description


@pytest.mark.heavy
def test_llama_cpp_ignores_those_keys_too(plain_gguf, tmp_path, llama_results):
    paths = plain_gguf, rewrite(plain_gguf, tmp_path / "m.gguf", UNREAD)
    np.testing.assert_array_equal(*(llama_results(path, "the rain in the north")[1] for path in paths))


@pytest.mark.parametrize(
    ("name", "logits"),
    [("mistral", [0.3053, 1.4567, 3.5906, -0.2251]), ("gpt-oss", [-0.4129, 1.5294, 0.2524, -1.6394])],
)
def test_files_that_the_first_release_wrote_give_what_they_gave(name, logits):
    model = load_small(Path(__file__).parents[1] / "fixtures" / f"{name}-v1.gguf")
    ids = model.tokenizer.encode("the rain in the north<|im_end|>")
    assert ids == [86, 291, 276, 67, 75, 80, 267, 80, 278, 291, 272, 81, 84, 86, 74, 2]
    assert model.tokenizer.stop_tokens == {0, 2}
    assert model.logits(ids)[-1, :4] == pytest.approx(logits, abs=5e-3)


def put(data, at, kind, value):
    return data[:at] + struct.pack(kind, value) + data[at + struct.calcsize(kind) :]


def after(data, name):
    return data.index(name) + len(name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:1000], "is truncated"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: put(data, 4, "<I", 9), "version 9"),
        (lambda data: put(data, 4, ">I", 3), "big-endian"),
        (lambda data: put(data, 8, "<Q", 2**60), "tensors, and the limit"),
        (lambda data: put(data, 16, "<Q", 2**60), "keys, and the limit"),
        (lambda data: put(data, 24, "<Q", 2**60), "bytes, and the limit"),
        (
            lambda data: put(data, after(data, b"ggml.tokens") + 8, "<Q", 2**40),
            "items in tokenizer.ggml.tokens",
        ),
        (lambda data: put(data, after(data, b"token_embd.weight") + 4, "<Q", 2**60), "claims the shape"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 15), "tensor type Q8_K"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 20, "<I", 999), "tensor type 999"),
        (lambda data: put(data, after(data, b"token_embd.weight") + 24, "<Q", 32), "does not start where"),
    ],
)
def test_damaged_gguf_files_are_named(plain_gguf, tmp_path, change, cause):
    (tmp_path / "bad.gguf").write_bytes(change(plain_gguf.read_bytes()))
    assert_refused(tmp_path / "bad.gguf", cause)


def test_any_damage_to_a_header_opens_or_is_a_model_error(plain_gguf, tmp_path):
    data, rng, refusals = plain_gguf.read_bytes(), np.random.default_rng(0), 0
    settings, tensors = data.index(b"tokenizer."), data.index(b"token_embd.weight")
    for at in [*rng.integers(0, settings, 150), *rng.integers(tensors, tensors + 1000, 50)]:
        (tmp_path / "bad.gguf").write_bytes(put(data, at, "B", rng.integers(256)))
        try:
            assert open_model(tmp_path / "bad.gguf").description.width == 64
        except ModelError:
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "mamba"}, "general.architecture is 'mamba'; shadegrad supports only llama"),
        ({"keys": {"general.type": "adapter"}}, "is an adapter"),
        ({"keys": {"llama.block_count": 2**31}}, "llama.block_count is 2147483648"),
        ({"keys": {"llama.expert_count": 8}}, "llama.expert_count is 8"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count is 16"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"keys": {"llama.feed_forward_length": 96}}, "blk.0.ffn_gate.weight has shape (128, 64)"),
        ({"keys": {"llama.block_count": 1}}, "has the tensor blk.1."),
        ({"names": {"token_embd.weight": "token_embd.weight"}}, "lacks the tensor blk.0.attn_norm.weight"),
    ],
)
def test_bad_gguf_models_are_refused(plain_gguf, tmp_path, change, cause):
    assert_refused(rewrite(plain_gguf, tmp_path / "bad.gguf", **change), cause)
