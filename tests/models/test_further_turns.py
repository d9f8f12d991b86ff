"""A prompt that continues the last one is read only from where it differs, and answered as if it were new."""

from itertools import pairwise

import numpy as np
import pytest
from family_checks import random_adapter
from model_fixtures import load_small
from stateful_models import KINDS, finished, load_kind

from shadegrad.models.adapters.lora import Lora
from shadegrad.models.plans import InferencePlans
from shadegrad.models.sources.opening import open_model
from shadegrad.runtime.capture.plan import CapturedPlan

TOKENS = np.random.default_rng(0).integers(3, 250, 60).tolist()
PLAIN = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}a:"
THINKING = PLAIN + "<think>"
"""Earlier answers lack what the prompt for an answer ends with."""
MOVING = PLAIN.replace("{{ m.content }}", "{{ 'Be brief. ' if loop.last }}{{ m.content }}")
"""The system message moves to the last question."""


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return load_kind(tmp_path_factory.mktemp("model"), request.param)


def assert_as_fresh(model, *answers):
    """Greedy tokens follow from the logits of the whole text."""
    for each in answers:
        logits = model.logits(each.prompt_tokens + each.tokens)[len(each.prompt_tokens) - 1 : -1]
        assert each.tokens and logits.argmax(-1).tolist() == each.tokens


@pytest.mark.parametrize("ahead", [False, True])
def test_only_new_tokens_are_read_after_a_stop_token(model, monkeypatch, ahead):
    monkeypatch.setattr(InferencePlans, "can_queue_ahead", lambda *_: ahead)
    whole = finished(model, TOKENS[:30]).tokens
    stop = next(token for at, token in enumerate(whole) if at > 1 and token not in whole[:at])
    first = finished(model, TOKENS[:30], stop=stop)
    second = finished(model, [*TOKENS[:30], *first.tokens, stop, *TOKENS[30:40]])
    assert (first.prompt_tokens_read, second.prompt_tokens_read) == (30, 11 - ahead)
    assert_as_fresh(model, second)


def test_a_turn_that_parts_from_a_long_answer_and_is_repeated(model):
    """The answer overwrites all of a ring."""
    assert len(finished(model, TOKENS[:30], 25).tokens) == 25
    turns = [finished(model, TOKENS[:45]) for _ in range(2)]
    edited = finished(model, TOKENS[:30] + TOKENS[50:])
    assert [each.prompt_tokens_read for each in (*turns, edited)] == [15, 15, 10]
    assert_as_fresh(model, *turns, edited)


@pytest.mark.parametrize("template", [PLAIN, THINKING, MOVING], ids=["plain", "thinking", "moving"])
def test_a_grown_list_of_messages(model, template):
    messages, answers = [], []
    for question in ("the rain stays", "on the hills", "with 12 sheep"):
        messages.append({"role": "user", "content": question})
        answers.append(finished(model, messages, 3, chat_template=template))
        messages.append({"role": "assistant", "content": "they do not mind it at all, or so it seems"})
    for earlier, later in pairwise(answers):
        pairs = zip(earlier.prompt_tokens, later.prompt_tokens, strict=False)
        kept = next((at for at, (a, b) in enumerate(pairs) if a != b), len(earlier.prompt_tokens))
        assert 0 < later.prompt_tokens_read <= len(later.prompt_tokens) - kept + 1
    assert_as_fresh(model, answers[-1])


def test_a_step_that_ctrl_c_cut_short_is_not_built_on(model, monkeypatch):
    first, replay = model.generate(TOKENS[:20], 9, temperature=0), CapturedPlan.__call__
    next(first)

    def interrupted(*given):
        replay(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CapturedPlan, "__call__", interrupted)
        first.text()
    second = finished(model, TOKENS[:20] + first.tokens + TOKENS[20:30])
    assert second.prompt_tokens_read <= len(first.tokens) + 10
    assert_as_fresh(model, second)


def test_what_is_read_afresh(plain_model):
    model = load_small(plain_model, device="vulkan")
    assert finished(model, TOKENS[:20], 1).prompt_tokens_read == 20
    # Sharing a start does not make it a further turn, so no earlier call changes what a seed gives.
    assert finished(model, TOKENS[:10] + TOKENS[30:45], 1).prompt_tokens_read == 25
    finished(model, TOKENS[:20], 1)
    model.logits(TOKENS[40:])
    assert finished(model, TOKENS[:25], 1).prompt_tokens_read == 25
    assert finished(model, TOKENS[:30], 1, precision="fast").prompt_tokens_read == 30


@pytest.mark.heavy
def test_a_changed_adapter_is_read_afresh(plain_model):
    model = load_small(plain_model, device="vulkan")
    finished(model, TOKENS[:20])
    model._decoder.adapter = Lora(random_adapter(open_model(plain_model)), model.device)
    assert finished(model, TOKENS[:25]).prompt_tokens_read == 25
    assert finished(model, TOKENS[:30]).prompt_tokens_read == 5
    model._decoder.adapter.parameters.fill_(0.01)
    last = finished(model, TOKENS[:35])
    assert last.prompt_tokens_read == 35
    assert_as_fresh(model, last)
