"""The plan of one decoding step, which exports take."""

import numpy as np
import pytest
from model_fixtures import save_family

import shadegrad as sg
from shadegrad.models import load
from shadegrad.testing.compare import nmse


def test_steps_give_the_logits_of_each_new_text(tmp_path):
    """The texts pass the window, so the second meets rings that are full of the first."""
    model = load(save_family(tmp_path, "mistral", sliding_window=4), context=8, chunks=[], progress=False)
    step = model.capture_step()
    for tokens in ([5, 9, 200, 31, 7, 7, 64], [300, 4, 18, 99, 6]):
        expected = model.logits(tokens)
        logits = [step([token], [position]).numpy() for position, token in enumerate(tokens)]
        assert nmse(np.array(logits), expected) < 1e-7
    with pytest.raises(sg.OutOfRangeError):
        step([320], [0]).numpy()
