"""An end token that the frozen head cannot tell from others is named before training."""

import numpy as np
import pytest
import safetensors.numpy
from tiny_run import OPTIONS, RECORDS

from shadegrad.models import write_gguf
from shadegrad.train import finetune

END, SPARE = 2, slice(313, 320)


class Began(Exception):
    pass


@pytest.fixture
def said(at_step, tmp_path, capfd):
    """What a run says before its first step, even without progress."""

    def stop(_):
        raise Began

    def start(model):
        at_step(1, stop)
        with pytest.raises(Began):
            finetune(model, RECORDS, tmp_path / "a.gguf", **OPTIONS | {"val_split": 0})
        return capfd.readouterr().err

    return start


@pytest.fixture
def with_copies(plain_model, changed_model):
    """A model in which seven spare rows of a matrix are one token's, give or take a share of noise."""

    def make(name="lm_head.weight", token=END, noise=0.0, tied=False):
        rows = safetensors.numpy.load_file(plain_model / "model.safetensors")[name]
        rows[SPARE] = rows[token] + noise * rows.std() * np.random.default_rng(0).standard_normal((7, 64))
        return changed_model(
            {name: rows} | ({"lm_head.weight": None} if tied else {}), tie_word_embeddings=tied
        )

    return make


@pytest.mark.parametrize(
    "change", [{}, {"noise": 0.02}, {"name": "model.embed_tokens.weight", "tied": True}], ids=str
)
def test_it_is_named(said, with_copies, change):
    text = said(with_copies(**change))
    assert all(words in text for words in ("end token <|im_end|> (id 2)", "7 other tokens", "pass 1/8"))


def test_it_is_named_in_a_quantised_head(said, with_copies, tmp_path):
    write_gguf(with_copies(noise=0.01), tmp_path / "model.gguf", "q8_0", progress=False)
    assert "pass 1/8" in said(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "change", [{"noise": 0.3}, {"token": 0}, {"name": "model.embed_tokens.weight"}], ids=str
)
def test_rows_that_differ_or_do_not_matter_are_not(said, with_copies, change):
    assert "end token" not in said(with_copies(**change))
