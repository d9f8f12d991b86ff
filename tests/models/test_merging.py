import importlib
import tracemalloc

import gguf
import numpy as np
import pytest
from expert_files import QWEN3_MOE, fused_gguf
from family_checks import TEXT, TOKENS, random_adapter
from model_fixtures import TEMPLATE, load_small, save_family
from model_judges import their_logits
from tiny_run import OPTIONS, RECORDS

from shadegrad import cli
from shadegrad.core.dtypes import F32, as_dtype
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.models import merge, write_gguf
from shadegrad.models.adapters.files import write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.training_record import training_metadata
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse
from shadegrad.train import finetune

Q = "blk.0.attn_q.weight"
ENDS = ("token_embd", "output")
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def values_in(path):
    """Decoded by the gguf library."""
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type).astype(np.float64) for each in tensors}


def types_in(path):
    return {name: each.dtype for name, each in read_gguf(path).tensors.items()}


def save_adapter(model, path, modules=("attn_q", "attn_v"), strength=1.0, metadata=None):
    """Gives what each tensor gains."""
    source = open_model(model)
    alpha, matrices = random_adapter(source, modules)
    write = write_gguf_adapter if path.suffix == ".gguf" else write_peft_adapter
    write(LoraWeights(alpha * strength, matrices), source, path, metadata)
    return {f"{name}.weight": alpha * strength / a.shape[-2] * b @ a for name, (a, b) in matrices.items()}


def assert_merged(path, base, changes, error=1e-12):
    """`error` is an NMSE against each change, so the base's larger values cannot hide it."""
    merged = values_in(path)
    assert merged.keys() == base.keys() >= changes.keys()
    for name, values in base.items():
        if name in changes:
            assert nmse(merged[name] - values, changes[name].reshape(values.shape)) <= error, name
        else:
            np.testing.assert_array_equal(merged[name], values, name)


def rewritten(path, output, tensors=None, **keys):
    file = read_gguf(path)
    tensors = file.tensors | {name: Stored(F32, x.shape, x.copy) for name, x in (tensors or {}).items()}
    fields = file.fields | {key: as_field(value) for key, value in keys.items()}
    types = {name: each.dtype for name, each in tensors.items()}
    write_file(output, file.values["general.architecture"], fields, tensors, types, model="the model")
    return output


@pytest.fixture(scope="module")
def q4(plain_model, tmp_path_factory):
    return write_gguf(plain_model, tmp_path_factory.mktemp("q4") / "q4.gguf", "q4_0").path


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "adapter.gguf"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "merged.gguf"


@pytest.mark.parametrize("name", ["adapter.gguf", "peft", "peft/adapter_config.json"])
def test_logits_are_those_of_base_plus_adapter(plain_model, tmp_path, out, name):
    save_adapter(plain_model, tmp_path / name.partition("/")[0])
    assert cli.main(["merge", str(plain_model), "--lora", str(tmp_path / name), "--output", str(out)]) == 0
    wanted = load_small(plain_model, lora=tmp_path / name, device="vulkan").logits(TOKENS)
    assert nmse(load_small(out, device="vulkan").logits(TOKENS), wanted) <= 1e-6
    assert nmse(load_small(plain_model, device="vulkan").logits(TOKENS), wanted) > 1e-3


def test_the_default_changes_only_what_the_adapter_does(q4, lora, out, tmp_path):
    base = rewritten(q4, tmp_path / "base.gguf", **{"general.license": "mit", "general.file_type": 15})
    changes = save_adapter(base, lora)
    written = merge(base, lora, out)
    assert (written.path, written.nbytes, written.notes) == (out, out.stat().st_size, ())
    before, after = read_gguf(base), read_gguf(out)
    assert after.fields.pop("shadegrad.merged") and after.fields == before.fields
    assert types_in(out) == types_in(base) | dict.fromkeys(changes, "f16")
    assert_merged(out, values_in(base), changes, 1e-6)
    save_adapter(base, lora, ["all"])
    assert "replaced the earlier merge" in merge(base, lora, out).notes[0]
    assert read_gguf(out).values["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16


def test_an_adapter_that_a_merge_already_holds_is_named(q4, lora, out, tmp_path):
    first, peft, second = save_adapter(q4, lora), tmp_path / "peft", tmp_path / "second.gguf"
    save_adapter(q4, peft)
    merge(q4, lora, out, "f32")
    other = save_adapter(out, lora, ["ffn_up"])
    assert not merge(out, lora, second).notes
    assert_merged(second, values_in(q4), first | other)
    (note,) = merge(second, peft, tmp_path / "third.gguf").notes
    assert f"already holds {peft}" in note


@pytest.mark.parametrize(("strength", "dtype"), [(1e-2, "f16"), (1e-4, "f32")])
def test_the_default_keeps_an_adapter_that_the_bases_type_erases(q4, lora, out, capsys, strength, dtype):
    changes = save_adapter(q4, lora, strength=strength)
    (note,) = merge(q4, lora, out, "q4_0").notes
    assert int(note.removeprefix("q4_0 keeps only ").partition("%")[0]) < 20
    assert note in capsys.readouterr().err
    assert nmse(values_in(out)[Q] - values_in(q4)[Q], changes[Q]) > 0.8
    merge(q4, lora, out)
    assert types_in(out)[Q] == dtype
    assert_merged(out, values_in(q4), changes, 0.02)


def test_a_type_that_drowns_the_adapter_gets_a_note(plain_model, lora, out):
    changes = save_adapter(plain_model, lora, strength=0.3)
    (note,) = merge(plain_model, lora, out, "q4_0").notes
    base, merged = open_model(plain_model).tensors, values_in(out)
    pairs = [((merged[name] - base[name].read()).ravel(), each.ravel()) for name, each in changes.items()]
    error = nmse(*map(np.concatenate, zip(*pairs, strict=True))) ** 0.5
    assert f"a rounding error {error:.1f} times as large" in note


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q5_1"])
def test_a_type_applies_to_every_matrix(plain_model, q4, lora, out, tmp_path, dtype):
    changes, base = save_adapter(q4, lora), values_in(q4)
    assert not merge(q4, lora=lora, output=out, type=dtype.upper()).notes
    alike = write_gguf(plain_model, tmp_path / "alike.gguf", dtype).path
    assert types_in(out) == types_in(alike)
    assert read_gguf(out).values["general.file_type"] == read_gguf(alike).values["general.file_type"]
    for name, values in values_in(out).items():
        assert nmse(values, base[name] + changes.get(name, 0)) <= (2e-3 if dtype == "q5_1" else 1e-4)


@pytest.mark.parametrize("name", ["adapter.gguf", "peft"])
def test_the_base_is_rounded_as_it_was_in_training(plain_model, q4, tmp_path, out, name):
    lora, floats = tmp_path / name, write_gguf(plain_model, tmp_path / "f32.gguf", "f32").path
    changes = save_adapter(q4, lora, metadata=training_metadata("q4_0", None))
    for model in (plain_model, floats):
        assert "rounded to q4_0 first" in merge(model, lora, out).notes[0]
        assert_merged(out, values_in(q4), changes, 1e-6)
    merge(plain_model, lora, out, "f32")
    assert_merged(out, values_in(q4), changes)
    assert "rounded to q4_0, and these are not" in merge(plain_model, lora, out, quantize="none").notes[0]
    assert_merged(out, values_in(floats), changes)
    assert not merge(q4, lora, tmp_path / "rounded.gguf").notes
    save_adapter(q4, lora)
    merge(plain_model, lora, out, quantize="q4_0")
    assert_merged(out, values_in(q4), changes, 1e-6)


def test_the_chat_template_is_given_or_that_of_training(q4, lora, out, tmp_path):
    base = rewritten(q4, tmp_path / "base.gguf", **{"tokenizer.chat_template.tool_use": TEMPLATE})
    trained, file = TEMPLATE + "trained", tmp_path / "given.jinja"
    file.write_bytes(("\ufeff" + TEMPLATE + "given").replace("\n", "\r\n").encode())
    save_adapter(base, lora, metadata=training_metadata(None, trained))
    for given, wanted in ((None, trained), (file, TEMPLATE + "given")):
        merge(base, lora, out, chat_template=given)
        assert [value for key, value in read_gguf(out).values.items() if "template" in key] == [wanted]
    with pytest.raises(ArgumentError, match="an input of this merge"):
        merge(base, lora, file, chat_template=file)
    with pytest.raises(ModelError, match="chat template"):
        merge(base, lora, out, chat_template="{% for each in messages %}")


def test_experts_fused_or_with_scales(tmp_path, lora, out):
    fused = fused_gguf(save_family(tmp_path, "qwen3_moe", **QWEN3_MOE), tmp_path)
    changes = save_adapter(fused, lora, ["all", "ffn_gate_inp"])
    merge(fused, lora, out)
    assert_merged(out, values_in(fused), changes)
    plain, rng = write_gguf(tmp_path, tmp_path / "q8.gguf").path, np.random.default_rng(0)
    base, scales = values_in(plain), {}
    for stem in ("blk.0.attn_q", "blk.0.attn_k", "blk.1.ffn_up_exps"):
        factors = rng.uniform(0.3, 2, base[f"{stem}.weight"].shape[:-2] or 1).astype(np.float32)
        scales |= {f"{stem}.scale": factors, f"{stem}.input_scale": factors}
        if stem.endswith("attn_k"):
            base |= {f"{stem}.scale": factors, f"{stem}.input_scale": factors}
        else:
            base[f"{stem}.weight"] *= factors[:, None, None] if len(factors) > 1 else factors
    changes = save_adapter(plain, lora, ["attn_q", "ffn_up"])
    merge(rewritten(plain, tmp_path / "scaled.gguf", scales), lora, out)
    assert_merged(out, base, changes, 1e-5)


@pytest.mark.parametrize("modules", [ENDS[:1], ENDS[1:], ENDS, ["attn_q"]])
def test_an_adapter_of_either_end_unties_the_head(changed_model, tmp_path, lora, out, modules):
    folder = changed_model({"lm_head.weight": None}, tie_word_embeddings=True)
    base = values_in(write_gguf(folder, tmp_path / "q4.gguf", "q4_0").path)
    changes = save_adapter(folder, lora, modules)
    merge(folder, lora, out, quantize="q4_0")
    untied = {} if modules == ["attn_q"] else {"output.weight": base["token_embd.weight"]}
    assert_merged(out, base | untied, changes, 1e-5)


def test_memory_stays_below_one_tensor(tmp_path, lora, out):
    folder = save_family(tmp_path, "qwen3_moe", shrunk=False, num_hidden_layers=1, **QWEN3_MOE)
    small = write_gguf(folder, tmp_path / "small.gguf", "f16").path
    shapes = {"gate": (4, 1 << 14, 64), "up": (4, 1 << 14, 64), "down": (4, 64, 1 << 14)}
    tensors = {f"blk.0.ffn_{x}_exps.weight": np.ones(shape, np.float32) for x, shape in shapes.items()}
    base = rewritten(
        small, tmp_path / "big.gguf", tensors, **{"qwen3moe.expert_feed_forward_length": 1 << 14}
    )
    save_adapter(base, lora, ["ffn_up"])
    tracemalloc.start()
    try:
        merge(base, lora, out)
        assert tracemalloc.get_traced_memory()[1] < tensors["blk.0.ffn_up_exps.weight"].nbytes / 2
    finally:
        tracemalloc.stop()


def test_no_infinity_is_written(q4, lora, out):
    changes = save_adapter(q4, lora, strength=1e8)
    with pytest.raises(ModelError, match=r"attn_q\.weight holds values too large for f16"):
        merge(q4, lora, out, "f16")
    assert list(out.parent.iterdir()) == [lora]
    merge(q4, lora, out)
    assert_merged(out, values_in(q4), changes)
    huge = np.full((4, 64), 1e30, np.float32), np.full((128, 4), 1e30, np.float32)
    write_gguf_adapter(LoraWeights(4, {"blk.0.attn_q": huge}), open_model(q4), lora)
    with pytest.raises(ModelError, match="not finite"):
        merge(q4, lora, out)
    assert_merged(out, values_in(q4), changes)


def test_nothing_but_an_earlier_merge_is_replaced(q4, lora, out, tmp_path):
    peft, link, text = tmp_path / "peft", tmp_path / "link.gguf", tmp_path / "notes.txt"
    for each in (lora, peft):
        save_adapter(q4, each)
    merge(q4, lora, out)
    link.symlink_to(out)
    text.write_text("mine")
    (tmp_path / "hard.gguf").hardlink_to(peft / "adapter_model.safetensors")
    before = {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}
    for model, adapter, output, dtype, cause in [
        (out, lora, link, None, "part of the model"),
        (q4, lora, lora, None, "is an adapter"),
        (q4, peft, tmp_path / "hard.gguf", None, "an input of this merge"),
        (q4, lora, text, None, "is no earlier merge"),
        (out, lora, q4, None, "is no earlier merge"),
        (q4, lora, peft, None, "is not a file"),
        (q4, lora, tmp_path / "k.gguf", "q4_k_m", "write f16, and run llama-quantize"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            merge(model, adapter, output, dtype)
    assert before == {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}


@pytest.mark.parametrize("dtype", ["q4_k", "q6_k", "iq4_nl", "tq1_0"])
def test_types_that_are_only_read(tmp_path, lora, out, dtype):
    folder = save_family(tmp_path, "llama", hidden_size=256, num_hidden_layers=1)
    file, dtype = read_gguf(write_gguf(folder, tmp_path / "f32.gguf", "f32").path), as_dtype(dtype)
    for name in (Q, "blk.0.attn_k.weight"):
        shape = file.tensors[name].shape
        # No f16 scale is large or infinite.
        blocks = np.random.default_rng(0).integers(0, 16, (shape[0], dtype.nbytes(shape[1])), np.uint8)
        file.tensors[name] = Stored(dtype, shape, blocks.copy)
    types, base = {name: each.dtype for name, each in file.tensors.items()}, tmp_path / "base.gguf"
    write_file(base, "llama", file.fields, file.tensors, types, model="the model")
    changes = save_adapter(base, lora, ["attn_q"])
    merge(base, lora, out)
    assert types_in(out) == types | {Q: "f16"}
    assert_merged(out, values_in(base), changes, 1e-4)


@pytest.mark.heavy
def test_every_file_of_a_run_merges_as_it_was_trained(plain_model, lora, out, tmp_path):
    template = TEMPLATE + "{# trained #}"
    run = finetune(plain_model, RECORDS[:4], lora, quantize="q8_0", chat_template=template, **OPTIONS)
    wanted = load_small(plain_model, quantize="q8_0", lora=lora, device="vulkan").logits(TOKENS)
    for adapter in (lora, run.peft_folder, max(tmp_path.glob("adapter-checkpoints/*"))):
        assert "rounded to q8_0 first" in merge(plain_model, adapter, out, "f32").notes[0]
        merged = load_small(out, device="vulkan")
        assert nmse(merged.logits(TOKENS), wanted) <= 1e-6
        assert merged.tokenizer.chat_template == (TEMPLATE if adapter.suffix == ".safetensors" else template)
    theirs = importlib.import_module("peft").AutoPeftModelForCausalLM.from_pretrained(run.peft_folder)
    merge(plain_model, lora, out, quantize="none")
    assert nmse(load_small(out, device="vulkan").logits(TOKENS), their_logits(theirs, TOKENS)) <= 1e-5


@pytest.mark.heavy
def test_a_split_base_and_the_route_to_other_types(q4, llama_cpp, llama_results, lora, out, tmp_path):
    save_adapter(q4, lora, ["all"])
    llama_cpp("llama-gguf-split", "--split-max-tensors", 9, q4, tmp_path / "part")
    merge(max(tmp_path.glob("part-*")), lora, out, "f16")
    assert out.read_bytes() == merge(q4, lora, tmp_path / "whole.gguf", "f16").path.read_bytes()
    llama_cpp("llama-quantize", out, tmp_path / "k.gguf", "q6_k", 1)
    assert (
        nmse(llama_results(tmp_path / "k.gguf", TEXT)[1], llama_results(q4, TEXT, "--lora", lora)[1]) < 0.01
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_moe", QWEN3_MOE),
        ("qwen3_5_text", DELTA_NET),
        ("qwen3_5_moe_text", DELTA_NET | QWEN3_MOE | {"shared_expert_intermediate_size": 32}),
        ("gemma3_text", WINDOWS),
        ("gemma4_text", WINDOWS | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}),
        ("gpt_oss", {"sliding_window": 8, "num_experts_per_tok": 2}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1}),
        ("granitemoe", {"num_experts_per_tok": 2, "attention_multiplier": 0.1}),
        ("smollm3", {"num_hidden_layers": 4}),
        ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("phi3", {}),
    ],
)
def test_llama_cpp_runs_each_family_with_its_head_untied(
    llama_results, tmp_path, lora, out, model_type, keys
):
    """The judge is llama.cpp's own adapter, on a base that has a copy of the embedding for its head."""
    folder = save_family(tmp_path, model_type, tie_word_embeddings=True, **keys)
    tied = write_gguf(folder, tmp_path / "tied.gguf", "f32").path
    head = {"output.weight": read_gguf(tied).tensors["token_embd.weight"].read()}
    base = rewritten(tied, tmp_path / "untied.gguf", head)
    save_adapter(base, lora, ["all", *ENDS])
    wanted = llama_results(base, TEXT, "--lora", lora)[1]
    assert nmse(llama_results(merge(folder, lora, out).path, TEXT)[1], wanted) <= 1e-7
    assert nmse(llama_results(tied, TEXT)[1], wanted) > 1e-2
