"""Min-p and the repetition penalty, as llama.cpp defines them."""

import numpy as np
import pytest
from model_fixtures import load_small
from stateful_models import finished

import shadegrad as sg

PROMPT = np.random.default_rng(0).integers(3, 250, 20).tolist()


@pytest.fixture(scope="module")
def model(plain_model):
    return load_small(plain_model, device="vulkan")


def test_min_p_comes_after_top_p_and_ignores_the_temperature():
    def drawn(**settings):
        logits = np.tile(np.log([0.5, 0.3, 0.15, 0.05]), (200, 1))
        return set(sg.sample(logits, (np.arange(200) + 0.5) / 200, **settings).numpy().tolist())

    assert drawn(min_p=0.2) == drawn(min_p=0.2, temperature=9) == {0, 1, 2}
    # Of what min-p leaves, the first two would have been enough.
    assert drawn(min_p=0.2, top_p=0.82) == {0, 1, 2}
    assert drawn(min_p=1) == {0}


def test_min_p_reaches_the_sampler(model):
    greedy, hot = finished(model, PROMPT).tokens, {"temperature": 9, "seed": 1}
    assert finished(model, PROMPT, min_p=1, **hot).tokens == greedy != finished(model, PROMPT, **hot).tokens


@pytest.mark.parametrize(("penalty", "last"), [(3.0, -1), (0.1, 3), (0.3, 64), (3.0, 0)])
def test_the_penalty_acts_on_the_last_tokens_of_prompt_and_answer(model, penalty, last):
    text = PROMPT + finished(model, PROMPT, 12, repeat_penalty=penalty, repeat_last_n=last).tokens
    for length, logits in list(enumerate(model.logits(text[:-1]), 1))[len(PROMPT) - 1 :]:
        recent = text[0 if last < 0 else max(0, length - last) : length]
        logits[recent] = np.where(logits > 0, logits / penalty, logits * penalty)[recent]
        assert logits.argmax() == text[length]
