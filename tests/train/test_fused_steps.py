"""A LoRA step with fusion: what it costs by its plan, and that its gradients stay the same."""

from functools import partialmethod

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.step import Step
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.testing.compare import nmse


def test_an_8b_layer_takes_75_dispatches_and_moves_4_5_gb_at_most(counts):
    layer = counts.per_layer(counts.lora_step, counts.LLAMA_8B._replace(vocabulary=512))
    assert 14 < layer.dispatches <= 75
    assert 1e9 < layer.moved <= 4.5e9


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("profile", "model", "tokens"), [("lavapipe", "SMOLLM2", 128), ("nvidia", "LLAMA_8B", 2048)]
)
def test_fusion_saves_work_and_takes_no_more_memory(counts, monkeypatch, profile, model, tokens, recompute):
    monkeypatch.setattr(Decoder, "hidden", partialmethod(Decoder.hidden, recompute=recompute))
    shaped = getattr(counts, model)._replace(layers=3, vocabulary=512)
    fused, plain = (
        counts.lora_step(shaped, PROFILES[profile].without(*off), "fast", tokens) for off in ((), ("fusion",))
    )
    assert fused.dispatches < 0.7 * plain.dispatches
    assert fused.moved < 0.8 * plain.moved
    assert fused.memory <= plain.memory


def two_runs(model, device, precision):
    """The gradient of each of an adapter's matrices, from two replays of one captured step."""
    source, rng = open_model(model, progress=False), np.random.default_rng(0)
    start = initial_weights(source, ["all"], 4, 8, 0)
    for _, b in start.matrices.values():
        b[...] = rng.normal(0, 0.02, b.shape)
    decoder = Decoder(source.description, upload_weights(source, device, quantize="q8_0", progress=False))
    decoder.adapter = lora = Lora(start, device, trainable=True)
    lora.parameters.grad = sg.zeros(lora.parameters.shape, device=device)
    positions = sg.tensor(np.arange(64)[None], "i32", device)
    upstream = sg.tensor(rng.normal(0, 1e-7, (1, 64, source.description.width)), "f32", device)

    def step(tokens):
        decoder.hidden(tokens, Step(positions, 64)).backward(upstream)

    tokens = sg.tensor(rng.integers(0, source.description.vocabulary, (1, 64)), "i32", device)
    with sg.precision(precision):
        plan = sg.capture(step, tokens)
    for _ in range(2):
        lora.parameters.grad.zero_()
        plan(tokens)
        yield [each for pair in lora.weights(lora.parameters.grad.numpy()).matrices.values() for each in pair]


@pytest.fixture
def exact_attention(monkeypatch):
    monkeypatch.setattr(sg, "attention", sg.precision("exact")(sg.attention))


@pytest.mark.heavy
@pytest.mark.usefixtures("exact_attention")
@pytest.mark.needs("matrices")
@pytest.mark.parametrize(("profile", "most"), [("lavapipe", 1e-5), ("nvidia", 1e-2)])
def test_gradients_agree_with_fusion_off_and_keep_their_bits(plain_model, held, profile, most):
    first, second = two_runs(plain_model, sg.device("vulkan", limits=profile), "fast")
    exact = next(two_runs(plain_model, held(sg.device("vulkan"), "fusion"), "exact"))
    for got, again, want in zip(first, second, exact, strict=True):
        assert want.any()
        assert nmse(got, want) ** 0.5 < most
        np.testing.assert_array_equal(got, again)
