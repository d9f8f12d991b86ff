"""A step's gradients under the default precision, on each kind of GPU's schedules."""

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.testing.compare import nmse
from shadegrad.train.rows.packing import Example, pack
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps


def gradients(model, spec, **options):
    source, device, rng = open_model(model, progress=False), sg.device(spec), np.random.default_rng(0)
    start = initial_weights(source, ["all"], 4, 8, 0)
    for _, b in start.matrices.values():
        b[...] = rng.normal(0, 0.02, b.shape)
    rows = pack([Example(rng.integers(0, source.description.vocabulary, 65), np.ones(65, bool))], 64)
    weights = upload_weights(source, device, quantize="q8_0", progress=False)
    steps = Steps(
        Decoder(source.description, weights),
        Lora(start, device, trainable=True),
        Settings(context=64, **options),
    )
    steps.train(rows, 0.0)
    # After one step, AdamW's first moment is a fixed share of the gradient.
    moment = np.asarray(steps.optimiser.state_dict()["exp_avg.0"])
    return [matrix for pair in steps.lora.weights(moment).matrices.values() for matrix in pair]


@pytest.mark.heavy
@pytest.mark.needs("matrices", "packed_dots")
@pytest.mark.parametrize("profile", ["apple-m", "nvidia"])
def test_default_gradients_are_within_one_percent_of_exact_ones(plain_model, profile):
    exact = gradients(plain_model, "vulkan", precision="exact")
    for got, want in zip(gradients(plain_model, f"vulkan@{profile}"), exact, strict=True):
        assert want.any()
        assert nmse(got, want) ** 0.5 < 0.01
