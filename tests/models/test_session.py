"""Several sequences over one set of weights. tests/models/families compares them with transformers."""

import numpy as np
import pytest
from model_fixtures import load_small, save_family

from shadegrad.models.plans import InferencePlans
from shadegrad.testing.compare import nmse

TOKENS = np.random.default_rng(0).integers(3, 250, 45).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer keeps a ring, which the texts outgrow, and the other a cache."""
    keys = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    return load_small(
        save_family(tmp_path_factory.mktemp("model"), "mistral", False, **keys), device="vulkan"
    )


def test_a_sequence_goes_on_from_where_it_stopped(model):
    plans = InferencePlans(model._decoder, 64, [16], "f16")
    list(plans.prefill(TOKENS[:11]))
    # The model's own session is another, and leaves this one alone.
    wanted = model.logits(TOKENS)
    later = [model._decoder.logits(each).numpy() for each in plans.prefill(TOKENS, resume=True)]
    assert nmse(np.concatenate(later), wanted[11:]) <= 1e-7
