"""Whole models against transformers and llama.cpp."""

import importlib

import gguf
import pytest
from model_fixtures import ON_CPU

from shadegrad import models
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy
TINY = ["llama3", "mistral", "qwen2", "qwen3", "gemma3", "gpt_oss"]
TEXT = "the rain in the north stays on the hills, and 12 sheep do not mind it at all"


def load(model, **options):
    return models.load(model, **{"context": 128, "chunks": [16], "progress": False} | options)


def transformers_model(folder):
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return torch, model.requires_grad_(False)


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_through_safetensors(tiny, name, device):
    model, (torch, theirs) = load(tiny(name), device=device), transformers_model(tiny(name))
    tokens = model.tokenizer.encode(TEXT)
    assert len(tokens) > 40
    assert nmse(model.logits(tokens), theirs(torch.tensor([tokens])).logits[0].numpy()) <= 1e-5


# llama.cpp has no windows for the llama architecture, and gpt-oss's layers are those of real files.
@pytest.mark.parametrize(
    ("name", "changes"), [(n, {"sliding_window": None} if n == "mistral" else {}) for n in TINY]
)
def test_a_tiny_model_through_gguf(tiny, name, changes, llama_cpp, tmp_path):
    path, results = tmp_path / "model.gguf", tmp_path / "results.gguf"
    models.write_gguf(tiny(name, **changes), path, "f32", progress=False)
    llama_cpp("llama-results", "-m", path, "-p", TEXT, "-o", results, "-c", 256, *ON_CPU)
    theirs = {each.name: each.data for each in gguf.GGUFReader(results).tensors}
    model = load(path)
    assert model.tokenizer.encode(TEXT) == theirs["tokens"].tolist()
    assert nmse(model.logits(TEXT), theirs["logits"].reshape(len(theirs["tokens"]), -1)) <= 1e-5


def test_smollm2_against_transformers(smollm2, device):
    model, (torch, theirs) = load(smollm2, device=device), transformers_model(smollm2)
    answer = model.generate("Name three planets.", 24, temperature=0)
    assert "Earth" in answer.text() or "Mercury" in model.tokenizer.decode(answer.tokens)
    greedy = theirs.generate(torch.tensor([answer.prompt_tokens]), max_new_tokens=24, do_sample=False)
    tokens = answer.prompt_tokens + answer.tokens
    assert greedy[0, : len(tokens)].tolist() == tokens
    assert nmse(model.logits(tokens), theirs(torch.tensor([tokens])).logits[0].numpy()) <= 1e-5


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "q4_k_m"])
def test_smollm2_perplexity(smollm2_gguf, dtype, perplexities):
    ours, theirs = perplexities(smollm2_gguf(dtype))
    assert ours == pytest.approx(theirs, rel=0.005)
