"""`generate_batch` gives what `generate` gives one by one."""

import numpy as np
import pytest
from model_fixtures import load_small
from stateful_models import finished, load_kind

import shadegrad as sg
from shadegrad.models import batching
from shadegrad.models.plans import InferencePlans

TOKENS = np.random.default_rng(0).integers(3, 250, 64).tolist()
PROMPTS = [TOKENS[:21], TOKENS[:62], TOKENS[:3], TOKENS, TOKENS[:9] + TOKENS[30:45], TOKENS[40:50]]
"""Some outgrow a ring, and two fill the context."""
SAMPLED = {"temperature": 2, "seed": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_kind(tmp_path_factory.mktemp("model"), "ring", context=64)


def assert_as_one_by_one(model, prompts, most, batch_size=2, **options):
    alone = [finished(model, each, most, **options) for each in prompts]
    together = model.generate_batch(prompts, most, batch_size=batch_size, **{"temperature": 0} | options)
    assert together == [each.whole for each in alone]
    return alone


@pytest.mark.parametrize("ahead", [False, True])
def test_answers_that_end_in_every_way_share_two_slots(model, monkeypatch, ahead):
    monkeypatch.setattr(InferencePlans, "can_queue_ahead", lambda *_: ahead)
    token, text = (
        finished(model, PROMPTS[0], **SAMPLED).tokens[3],
        finished(model, PROMPTS[2], **SAMPLED).whole,
    )
    alone = assert_as_one_by_one(model, PROMPTS, 6, stop=[token, text[2:5]], **SAMPLED)
    assert {each.reason for each in alone} == {"stop", "context", "length"}


def test_texts_that_outgrow_their_slots_move_to_larger_ones(model, monkeypatch):
    monkeypatch.setattr(batching, "_HEADROOM", 2)
    monkeypatch.setattr(batching, "_SMALLEST_CONTEXT", 1)
    assert_as_one_by_one(model, [TOKENS[:12], TOKENS[20:30]], 12, **SAMPLED)


def test_without_room_for_slots_it_goes_one_by_one(model, monkeypatch):
    monkeypatch.setattr(batching, "free_bytes", lambda _: 0)
    monkeypatch.setattr(batching, "InferencePlans", None)
    assert_as_one_by_one(model, PROMPTS[:3], 4, **SAMPLED)


def test_without_a_seed_equal_prompts_get_their_own_samples(model):
    assert len(set(model.generate_batch([TOKENS[:5]] * 4, 8, temperature=5, batch_size=2))) > 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "options"),
    [("recurrent", {}), ("ring", {"cache_type": "q8_0"}), ("cache", {"device": "webgpu"})],
)
def test_other_states_with_penalties(tmp_path, kind, options):
    model = load_kind(tmp_path, kind, context=64, **options)
    assert_as_one_by_one(model, PROMPTS, 8, repeat_penalty=1.5, repeat_last_n=6)


def test_nothing_to_compute(model):
    assert model.generate_batch([]) == []
    assert model.generate_batch(iter(["a", "b"]), 0) == ["", ""]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "prompts is str; give a list"),
        (["a", [5] * 65], {}, r"prompts\[1\]: the prompt has 65 tokens"),
        (["a", "b", None], {}, r"prompts\[2\]: the prompt is NoneType"),
        ([{"role": "user", "content": "a"}], {}, r"prompts\[0\]: the prompt is dict"),
        (["a"], {"tools": [{"name": "tide"}]}, r"prompts\[0\]: .* leaves out the tools"),
        ([], {"temp": 0}, "temp is not an option"),
        ([], {"min_p": 2}, "min_p is 2"),
        (["a"], {"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_bad_arguments_are_named_before_any_work(plain_model, prompts, options, message):
    model = load_small(plain_model, device="vulkan")
    with sg.profile() as work, pytest.raises(sg.Error, match=f"generate_batch: {message}"):
        model.generate_batch(prompts, **options)
    assert not work.rows
