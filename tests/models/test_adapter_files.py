"""Adapters as GGUF files and PEFT folders, with llama.cpp and PEFT as judges."""

import importlib
import json
import os
import re
import shutil
from contextlib import closing
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from model_fixtures import TINY, load_small
from model_judges import their_logits, transformers_model
from safetensors.numpy import load_file, save_file

from shadegrad import models
from shadegrad.core.errors import ModelError
from shadegrad.models.adapters.files import read_adapter, write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.peft_folder import CONFIG, WEIGHTS
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.address import Address
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse

ADAPTED = ["llama3", "qwen3", "gemma3", "gpt_oss"]
"""Mistral and Qwen 2 have the projections of Llama and Qwen 3."""
TEXT = "the rain in the north stays on the hills"
TOKENS = list(range(3, 250, 9))
Q, PEFT_Q = "blk.0.attn_q.weight.lora_", "base_model.model.model.layers.0.self_attn.q_proj.lora_"
A, B = np.ones((4, 64), np.float32), np.ones((128, 4), np.float32)


def random_adapter(source, modules=("all",)):
    """The first projection has a rank of its own."""
    rng, matrices = np.random.default_rng(1), {}
    for name, (a, b) in initial_weights(source, modules, 4, 6.0, 0).matrices.items():
        rank = 4 if matrices else 3
        matrices[name] = a[..., :rank, :], 0.2 * rng.standard_normal(b.shape, np.float32)[..., :rank]
    return LoraWeights(6.0, matrices)


def assert_same(found, wanted):
    assert (found.alpha, found.matrices.keys()) == (wanted.alpha, wanted.matrices.keys())
    for name, pair in wanted.matrices.items():
        for ours, theirs in zip(found.matrices[name], pair, strict=True):
            assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes()), name


def assert_refused(path, source, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        read_adapter(path, source)
    assert str(caught.value).startswith(f"the adapter {path} cannot be used with {source.name}: ")


@pytest.fixture(scope="module")
def source(plain_model):
    return open_model(plain_model)


@pytest.fixture
def gguf_adapter(tmp_path):
    """Written by the gguf package alone. None removes a key or a tensor."""

    def write(tensors=None, keys=None, dtype="F32"):
        usual = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
        keys, kind = usual | (keys or {}), gguf.GGMLQuantizationType[dtype]
        with closing(
            gguf.GGUFWriter(tmp_path / "a.gguf", keys.pop("general.architecture", "llama"))
        ) as writer:
            for key, value in keys.items():
                if value is not None:
                    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            for name, values in ({Q + "a": A, Q + "b": B} | (tensors or {})).items():
                if values is not None:
                    writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        return tmp_path / "a.gguf"

    return write


@pytest.fixture
def peft_adapter(tmp_path):
    def write(tensors=None, **keys):
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "k_proj"]}
        (tmp_path / CONFIG).write_text(json.dumps(config | keys))
        tensors = {PEFT_Q + "A.weight": A, PEFT_Q + "B.weight": B} | (tensors or {})
        save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / WEIGHTS)
        return tmp_path

    return write


def test_round_trips_keep_every_bit(source, tmp_path):
    weights, folder = random_adapter(source), tmp_path / "new" / "peft"
    write_gguf_adapter(weights, source, tmp_path / "a.gguf")
    write_peft_adapter(weights, source, folder)
    for path in (tmp_path / "a.gguf", folder, folder / CONFIG, folder / WEIGHTS):
        assert_same(read_adapter(path, source), weights)
    (folder / CONFIG).write_text("\ufeff" + (folder / CONFIG).read_text(), "utf-8", newline="\r\n")
    assert_same(read_adapter(folder, source), weights)


def test_the_files_have_the_layout_that_others_expect(source, tmp_path):
    rows = np.arange(128, dtype=np.float32)[:, None] * B
    weights = LoraWeights(6.0, {f"blk.{index}.attn_q": (A, rows) for index in range(2)})
    write_gguf_adapter(weights, source, tmp_path / "a.gguf")
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    assert reader.fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    assert {each.name: each.data for each in reader.tensors}[Q + "b"].tolist() == rows.tolist()
    from_hub = replace(source, address=Address("owner/model"))
    for base, named in ((source, str(source.folder.resolve())), (from_hub, "owner/model")):
        write_peft_adapter(weights, base, tmp_path)
        config = json.loads((tmp_path / CONFIG).read_text())
        assert (config["base_model_name_or_path"], config["target_modules"]) == (named, ["q_proj"])
    assert load_file(tmp_path / WEIGHTS)[PEFT_Q + "B.weight"][:32, 0].tolist() == [
        *range(0, 32, 2),
        *range(1, 32, 2),
    ]


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_narrower_gguf_types_are_widened(source, gguf_adapter, dtype):
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[dtype]
    a, b = rng.standard_normal((32, 64), np.float32), rng.standard_normal((128, 32), np.float32)
    rounded = tuple(gguf.dequantize(gguf.quantize(each, kind), kind) for each in (a, b))
    found = read_adapter(gguf_adapter({Q + "a": a, Q + "b": b}, dtype=dtype), source)
    assert_same(found, LoraWeights(6.0, {"blk.0.attn_q": rounded}))


def test_bf16_is_widened_and_an_image_encoder_left_out(source, peft_adapter):
    tensors = {
        PEFT_Q + "A.weight": A.astype(ml_dtypes.bfloat16),
        "base_model.model.vision_tower.q_proj.lora_A.weight": A,
    }
    assert_same(read_adapter(peft_adapter(tensors), source), LoraWeights(6.0, {"blk.0.attn_q": (A, B)}))


def scales(weights):
    """Of matrices that were all ones."""
    return [weights.alpha / b.shape[-1] * b.max() for _, (_, b) in sorted(weights.matrices.items())]


@pytest.mark.parametrize("alpha", [None, 0.0])
def test_without_an_alpha_every_rank_has_scale_1(source, gguf_adapter, alpha):
    other = {"blk.1.attn_q.weight.lora_a": A[:2], "blk.1.attn_q.weight.lora_b": B[:, :2].copy()}
    assert scales(read_adapter(gguf_adapter(other, {"adapter.lora.alpha": alpha}), source)) == [1, 1]


def test_patterns_and_rslora_are_folded_into_one_alpha(source, peft_adapter):
    other = PEFT_Q.replace(".0.", ".1.")
    tensors = {other + "A.weight": A[:1], other + "B.weight": B[:, :1].copy()}
    patterns = {
        "rank_pattern": {r"1\.self_attn.*": 1},
        "alpha_pattern": {"proj": 9, "^model.layers.1.*": 3, "q_proj": 8},
    }
    assert scales(read_adapter(peft_adapter(tensors, **patterns), source)) == [2, 3]
    assert scales(read_adapter(peft_adapter(tensors, use_rslora=True, **patterns), source)) == [4, 3]


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        ({}, {"general.architecture": "qwen3"}, "general.architecture is 'qwen3'; the base's is 'llama'"),
        ({}, {"general.type": None}, "a model, not an adapter"),
        ({}, {"general.type": "imatrix"}, "general.type is 'imatrix'"),
        ({}, {"adapter.type": "control_vector"}, "adapter.type"),
        ({}, {"adapter.lora.alpha": float("nan")}, "adapter.lora.alpha is nan"),
        ({}, {"adapter.alora.invocation_tokens": [5, 6]}, "alora"),
        ({Q + "a": None, Q + "b": None}, {}, "no tensors"),
        ({Q + "b": None}, {}, f"has {Q}a but lacks {Q}b"),
        ({Q + "a": None}, {}, f"has {Q}b but lacks {Q}a"),
        ({Q + "a": A[:, :32].copy()}, {}, rf"{Q}a has shape \(4, 32\), but the base needs \(4, 64\)"),
        ({Q + "a": A[0]}, {}, f"{Q}a has shape"),
        ({Q + "b": B[:, :2].copy()}, {}, f"{Q}b has shape"),
        ({Q + "b": B * np.inf}, {}, f"{Q}b holds values that are not finite"),
        ({"blk.2.attn_q.weight.lora_a": A}, {}, "blk.2.attn_q.weight.lora_a .* 2 layers"),
        ({"blk.0.attn_norm.weight": A[0]}, {}, "blk.0.attn_norm.weight is not"),
        ({"output.weight.lora_a": A}, {}, "has output.weight.lora_a but lacks output.weight.lora_b"),
    ],
)
def test_a_gguf_adapter_that_does_not_fit_is_refused(source, gguf_adapter, tensors, keys, cause):
    assert_refused(gguf_adapter(tensors, keys), source, cause)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["norm"]),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", "mlp.experts.down_proj"),
        ("fan_in_fan_out", True),
        ("layer_replication", [[0, 2]]),
        ("init_lora_weights", "pissa"),
        ("some_later_option", True),
        ("target_modules", ["v_proj"]),
        ("lora_alpha", "16"),
        ("alpha_pattern", {"q_proj[": 2}),
        ("alpha_pattern", {"(.*)*x": 2}),
        ("rank_pattern", {".*" * 12 + "x": 2}),
    ],
)
def test_a_peft_option_that_would_be_ignored_is_refused(source, peft_adapter, key, value):
    assert_refused(peft_adapter(**{key: value}), source, f"{CONFIG}: {key} is")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({PEFT_Q + "B.weight": None}, f"lacks {PEFT_Q}B.weight"),
        ({PEFT_Q + "B.weight": B[:100]}, f"{PEFT_Q}B.weight has shape"),
        ({PEFT_Q + "A.weight": A[:0], PEFT_Q + "B.weight": B[:, :0]}, f"{PEFT_Q}A.weight has shape"),
        (
            {PEFT_Q + "A.weight": A[:2], PEFT_Q + "B.weight": B[:, :2].copy()},
            "q_proj has rank 2, but .* says 4",
        ),
        ({PEFT_Q + "A.weight": A * np.nan}, "A.weight holds values that are not finite"),
        ({PEFT_Q + "A.weight": A.astype(np.uint8)}, "A.weight does not hold floating-point"),
        ({PEFT_Q + "magnitude_vector": B[:, 0].copy()}, "magnitude_vector is not"),
        ({PEFT_Q.replace(".0.", ".7.") + "A.weight": A}, "layers.7.* 2 layers"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": A}, "lacks .*lora_embedding_B"),
        ({"base_model.model.lm_head.lora_A.weight": A}, "lacks .*lm_head.lora_B"),
    ],
)
def test_peft_tensors_that_do_not_fit_are_refused(source, peft_adapter, tensors, cause):
    assert_refused(peft_adapter(tensors), source, cause)


def test_what_is_no_whole_adapter_is_refused(source, gguf_adapter, peft_adapter):
    file, folder = gguf_adapter(), peft_adapter()
    for path in (file, folder / WEIGHTS):
        path.write_bytes(path.read_bytes()[:-100])
        assert_refused(path, source, f"{re.escape(path.name)} is truncated")
    pickle = (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert_refused(folder, source, "is a pickle")
    assert_refused(pickle, source, "is a pickle")
    (folder / CONFIG).unlink()
    assert_refused(folder, source, f"has no {CONFIG}; give the path of a.gguf")
    assert_refused(folder / "absent.gguf", source, "is missing")
    assert_refused(source.folder, source, "a model, not an adapter")
    assert_refused(source.folder / "model.safetensors", source, "is not a checkpoint")
    assert_refused(source.folder / "config.json", source, "neither a GGUF file nor a PEFT folder")


@pytest.mark.parametrize("write", [write_gguf_adapter, write_peft_adapter])
def test_a_failed_write_keeps_the_old_adapter(source, tmp_path, monkeypatch, write):
    weights, path = random_adapter(source), tmp_path / "adapter"
    write(weights, source, path)
    before = sorted(tmp_path.rglob("*"))

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ModelError, match="adapter could not be written: No space left"):
        write(random_adapter(source, ["attn_v"])._replace(alpha=1.0), source, path)
    assert sorted(tmp_path.rglob("*")) == before
    assert_same(read_adapter(path, source), weights)


def our_logits(model, lora, tokens=TOKENS):
    return load_small(model, lora=lora).logits(tokens)


def assert_peft_agrees(folder, adapter):
    base = transformers_model(folder)
    plain = their_logits(base, TOKENS)
    theirs = their_logits(importlib.import_module("peft").PeftModel.from_pretrained(base, adapter), TOKENS)
    assert nmse(plain, theirs) > 1e-2
    assert nmse(our_logits(folder, adapter), theirs) <= 1e-5


@pytest.mark.heavy
@pytest.mark.parametrize("name", ADAPTED)
def test_peft_loads_our_folder(tiny, name, tmp_path):
    source = open_model(tiny(name))
    weights = random_adapter(source)
    if name == "qwen3":
        del weights.matrices["blk.1.attn_q"]
    write_peft_adapter(weights, source, tmp_path)
    assert_peft_agrees(tiny(name), tmp_path)


@pytest.fixture(scope="module")
def multimodal_gemma(tiny, tmp_path_factory):
    transformers, folder = importlib.import_module("transformers"), tmp_path_factory.mktemp("multimodal")
    text = transformers_model(tiny("gemma3"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder)
    shutil.copy(tiny("gemma3") / "tokenizer.json", folder)
    return folder


@pytest.mark.heavy
def test_peft_loads_our_folder_for_a_multimodal_gemma(multimodal_gemma, tmp_path):
    source = open_model(multimodal_gemma)
    write_peft_adapter(random_adapter(source), source, tmp_path)
    assert_peft_agrees(multimodal_gemma, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("multimodal", [False, True])
def test_we_load_what_peft_saves(tiny, multimodal_gemma, multimodal, tmp_path):
    peft, folder = importlib.import_module("peft"), multimodal_gemma if multimodal else tiny("llama3")
    importlib.import_module("torch").manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=1,
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={"k_proj": 2},
        alpha_pattern={r"layers\.1\..*": 0.5},
        init_lora_weights=False,
    )
    peft.get_peft_model(transformers_model(folder), config).save_pretrained(tmp_path)
    assert_peft_agrees(folder, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*ADAPTED, "no alpha"])
def test_llama_cpp_loads_our_file(tiny, name, llama_results, gguf_adapter, tmp_path):
    model, adapter = tmp_path / "model.gguf", tmp_path / "a.gguf"
    # llama.cpp always rounds the ends of YaRN's ramp.
    rounded = {"rope_parameters": TINY["gpt_oss"][1]["rope_parameters"] | {"truncate": True}}
    folder = tiny("llama3" if name == "no alpha" else name, **(rounded if name == "gpt_oss" else {}))
    source = open_model(models.write_gguf(folder, model, "f32", progress=False).path)
    weights = random_adapter(source)
    if name == "no alpha":
        pairs = weights.matrices.items()
        tensors = {
            f"{key}.weight.lora_{x}": each.copy()
            for key, pair in pairs
            for x, each in zip("ab", pair, strict=True)
        }
        gguf_adapter(tensors, {"adapter.lora.alpha": None})
    else:
        write_gguf_adapter(weights, source, adapter)
        assert_same(read_adapter(adapter, source), weights)
    _, theirs = llama_results(model, TEXT, "--lora", adapter)
    assert nmse(our_logits(model, None, TEXT), theirs) > 1e-2
    assert nmse(our_logits(model, adapter, TEXT), theirs) <= 1e-5
