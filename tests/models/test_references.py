"""A real model against transformers and llama.cpp."""

import importlib

import pytest
from model_fixtures import load_small
from model_judges import their_logits, transformers_model

from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy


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
