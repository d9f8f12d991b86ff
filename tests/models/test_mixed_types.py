"""Files that llama-quantize made in many types at once, with llama.cpp as the judge."""

import itertools

import numpy as np
import pytest
from model_fixtures import load_small, save_family
from model_judges import ONE_CORE, PROSE

from shadegrad.core.dtypes import F32
from shadegrad.models import load, write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.gguf_writer import write_file
from shadegrad.models.formats.tensors import Stored
from shadegrad.testing.compare import nmse
from shadegrad.train import finetune

pytestmark = pytest.mark.heavy

PARTS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
LAYERS = [
    ["iq1_s", "iq2_xxs", "iq4_nl", "q3_k", "iq3_xxs", "nvfp4", "tq2_0"],
    ["iq1_m", "iq2_xs", "iq4_xs", "q2_k", "iq3_s", "iq2_s", "tq1_0"],
]
TYPES = {
    f"blk.{index}.{part}.weight": dtype
    for index, layer in enumerate(LAYERS)
    for part, dtype in zip(PARTS, layer, strict=True)
}
TEXT = PROSE.read_text()[:80]
# llama.cpp rounds activations to 8 bits.
ROUNDED = 1e-3


@pytest.fixture(scope="module")
def mixed(llama_cpp, tmp_path_factory):
    """A Llama whose rows are 256 long, as llama-quantize takes other types for those that are not."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
    floats, importance, path = (folder / f"{name}.gguf" for name in ("floats", "importance", "mixed"))
    write_gguf(save_family(folder, "llama", num_hidden_layers=2, **sizes), floats, "f32", progress=False)
    llama_cpp(
        "llama-imatrix", "-m", floats, "-f", PROSE, "-o", importance, "-c", 64, "--chunks", 4, *ONE_CORE
    )
    choices = itertools.chain(*(("--tensor-type", f"{name}={dtype}") for name, dtype in TYPES.items()))
    ends = ["--token-embedding-type", "q3_k", "--output-tensor-type", "iq4_xs"]
    llama_cpp("llama-quantize", "--imatrix", importance, *choices, *ends, floats, path, "q8_0", 1)
    tensors = read_gguf(path).tensors
    assert {name: tensors[name].dtype for name in TYPES} == TYPES
    return path


def test_a_file_of_fourteen_types_predicts_as_in_llama_cpp(mixed, perplexities, llama_results):
    ours, theirs = perplexities(mixed)
    assert ours == pytest.approx(theirs, rel=0.005)
    tokens, logits = llama_results(mixed, TEXT)
    assert logits.std(-1).min() > 0.8
    model = load(mixed, context=64, chunks=[64], progress=False)
    assert nmse(model.logits(tokens), logits) <= ROUNDED


def test_a_file_of_fourteen_types_is_fine_tuned(mixed, perplexities, tmp_path):
    options = {"context": 64, "batch": 1, "val_split": 0, "learning_rate": 0.01, "progress": False}
    options |= {"lora_modules": "attn_q,attn_v", "lora_rank": 4}
    result = finetune(mixed, [{"text": TEXT}] * 4, tmp_path / "adapter.gguf", **options)
    assert result.losses[-1] < 0.9 * result.losses[0]
    ours, theirs = perplexities(mixed, result.adapter)
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {}),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_the_scales_that_nvfp4_files_keep_for_each_matrix_are_applied(
    llama_results, tmp_path, model_type, keys
):
    plain, scaled = tmp_path / "plain.gguf", tmp_path / "scaled.gguf"
    write_gguf(save_family(tmp_path, model_type, norm_topk_prob=True, **keys), plain, progress=False)
    file, rng = read_gguf(plain), np.random.default_rng(0)
    tensors = dict(file.tensors)
    for name, stored in file.tensors.items():
        for ending in ("scale", "input_scale") if name.startswith("blk.") and stored.dtype.quantized else ():
            values = rng.uniform(0.3, 1.3, stored.shape[:-2] or 1).astype(np.float32)
            tensors[name.replace("weight", ending)] = Stored(F32, values.shape, values.copy)
    types = {name: stored.dtype for name, stored in tensors.items()}
    write_file(scaled, file.values["general.architecture"], file.fields, tensors, types, model="scaled")
    tokens, logits = llama_results(scaled, TEXT)
    assert nmse(load_small(scaled).logits(tokens), logits) <= ROUNDED
    assert nmse(llama_results(plain, TEXT)[1], logits) > 50 * ROUNDED
