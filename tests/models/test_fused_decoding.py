"""A decoded token with fusion: what a layer costs by its plan, and that the logits stay the same."""

import numpy as np
import pytest
from model_fixtures import load_small

import shadegrad as sg
from shadegrad.core.profiles import PROFILES
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import ROUNDING_TOLERANCE, nmse

NVIDIA = PROFILES["nvidia"]
LIMITS = {"nvidia": NVIDIA, "lavapipe as nvidia": PROFILES["lavapipe"].within(NVIDIA)}
SIZES = {"tiny": (256, 512, 4, 2), "135M": (576, 1536, 9, 3), "8B": (4096, 14336, 32, 8)}
TOKENS = [5, 17, 200, 41, 99]


def with_biases(llama):
    class Biased(llama):
        def decoder(self, device):
            decoder = super().decoder(device)
            for name, (rows, _) in self.projections().items():
                if name.endswith(("_q", "_k", "_v")):
                    decoder.weights[f"{name}.bias"] = sg.zeros((rows,), device=device)
            return decoder

    return Biased


@pytest.mark.parametrize(("precision", "biased"), [("fast", False), ("fast", True), ("exact", True)])
@pytest.mark.parametrize(
    ("limits", "size", "types"),
    [
        ("nvidia", "8B", ("q4_0",)),
        ("nvidia", "8B", ("f32",)),
        ("lavapipe as nvidia", "8B", ("q4_k", "q6_k")),
        ("nvidia", "135M", ("q5_0", "q8_0")),
        ("lavapipe as nvidia", "135M", ("f16",)),
        ("nvidia", "tiny", ("q8_0",)),
        ("lavapipe as nvidia", "tiny", ("f32",)),
    ],
)
def test_a_layer_takes_nine_dispatches_at_most(counts, limits, size, types, precision, biased):
    model = (with_biases(counts.Llama) if biased else counts.Llama)(*SIZES[size], 512, 2, *types)
    layer = counts.per_layer(counts.decode_step, model, LIMITS[limits], precision)
    assert 4 < layer.barriers <= layer.dispatches <= 9


def logits(folder, device, adapted):
    model = load_small(folder, device=device, quantize="q8_0", chunks=[1], cache_type="f32")
    if adapted:
        weights = initial_weights(open_model(folder, progress=False), ["all"], 4, 8, 0)
        for _, b in weights.matrices.values():
            b[...] = np.random.default_rng(0).normal(0, 0.1, b.shape)
        model._decoder.adapter = Lora(weights, device)
    return model.logits(TOKENS)


@pytest.mark.heavy
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(("profile", "schedule"), [("lavapipe", "subgroup"), ("nvidia", "packed")])
def test_logits_agree_with_fusion_off(plain_model, profile, schedule, adapted):
    limits, found = PROFILES[profile], []
    for each in (limits, limits.without("fusion")):
        with sg.precision("fast"), sg.schedule(schedule):
            found.append(logits(plain_model, sg.device("vulkan")._hold_to("test", each), adapted))
    assert nmse(*found) <= 1e-10 + ROUNDING_TOLERANCE.get(schedule, 0)
