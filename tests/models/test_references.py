"""Whole models against transformers and llama.cpp."""

import importlib

import pytest
from model_fixtures import TINY, load_small
from model_judges import their_logits, transformers_model

from shadegrad import models
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy
TEXT = "the rain in the north stays on the hills, and 12 sheep do not mind it at all"


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_through_safetensors(tiny, name, device):
    model = load_small(tiny(name), device=device)
    tokens = model.tokenizer.encode(TEXT)
    assert len(tokens) > 40
    assert nmse(model.logits(tokens), their_logits(transformers_model(tiny(name)), tokens)) <= 1e-5


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_through_gguf(tiny, name, llama_results, tmp_path):
    # llama.cpp has no windows for the llama architecture, and always rounds the ends of YaRN's ramp.
    rounded = TINY["gpt_oss"][1]["rope_parameters"] | {"truncate": True}
    changes = {"mistral": {"sliding_window": None}, "gpt_oss": {"rope_parameters": rounded}}
    folder = tiny(name, **changes.get(name, {}))
    path = models.write_gguf(folder, tmp_path / "model.gguf", "f32", progress=False).path
    model, (tokens, logits) = load_small(path), llama_results(path, TEXT)
    assert model.tokenizer.encode(TEXT) == tokens
    assert nmse(model.logits(TEXT), logits) <= 1e-5


def test_smollm2_against_transformers(smollm2, device):
    model, theirs = load_small(smollm2, device=device, context=128), transformers_model(smollm2)
    answer = model.generate("Name three planets.", 24, temperature=0)
    assert "Earth" in answer.text() or "Mercury" in model.tokenizer.decode(answer.tokens)
    prompt = importlib.import_module("torch").tensor([answer.prompt_tokens])
    greedy = theirs.generate(prompt, max_new_tokens=24, do_sample=False)
    tokens = answer.prompt_tokens + answer.tokens
    assert greedy[0, : len(tokens)].tolist() == tokens
    assert nmse(model.logits(tokens), their_logits(theirs, tokens)) <= 1e-5


def test_smollm2_perplexity(smollm2_gguf, perplexities):
    """Q8_0 and Q4_0 are compared in tests/train, under a trained adapter."""
    ours, theirs = perplexities(smollm2_gguf("q4_k_m"))
    assert ours == pytest.approx(theirs, rel=0.005)
