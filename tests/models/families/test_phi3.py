import math

import numpy as np
import pytest
from converted_files import assert_opens_as, convert
from family_checks import TEXT, TOKENS, FamilyChecks, load, our_gradients, random_adapter, their_gradients
from model_fixtures import assert_refused, save_family, save_tiny
from model_judges import their_logits, transformers_model

import shadegrad as sg
from shadegrad.models import write_gguf
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse
from shadegrad.train.loss import Saving
from shadegrad.train.rows.packing import Example, pack

ORIGINAL = "original_max_position_embeddings"
FACTORS = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(1.5, 30, 12).tolist()}
# llama.cpp takes Phi only with heads that add up to the width.
PHI = {"num_attention_heads": 2, "num_key_value_heads": 1, "partial_rotary_factor": 0.75}
PHI |= {"rope_parameters": {"rope_type": "longrope", **FACTORS}}
PUBLISHED = {
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "attention_bias": False,
    "full_attn_mod": 1,
    "lm_head_bias": False,
    "partial_rotary_factor": 0.75,
    "rope_theta": 1e4,
    "sliding_window": 262144,
    "tie_word_embeddings": True,
    ORIGINAL: 64,
}


class TestPhi3(FamilyChecks):
    """Every text that is compared with a judge's is long."""

    model_type, config = "phi3", PHI | {ORIGINAL: 16, "sliding_window": 8}
    for_llama_cpp = {"sliding_window": None}


@pytest.mark.heavy
class TestAroundTheOriginalLength:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return save_tiny(tmp_path_factory.mktemp("phi"), "phi3", **PHI | {ORIGINAL: 24})

    def test_a_texts_length_picks_the_factors(self, folder):
        model, reference = load(folder), transformers_model(folder)
        short, long = (their_logits(reference, TOKENS[:length]) for length in (24, 25))
        assert nmse(short, long[:-1]) > 1e-2
        for theirs in (long, short):
            assert nmse(model.logits(TOKENS[: len(theirs)]), theirs) <= 1e-5

    def test_a_generation_changes_factors_as_it_passes(self, folder):
        reference, text = transformers_model(folder), TOKENS[:20]
        for _ in range(10):
            text.append(int(their_logits(reference, text)[-1].argmax()))
        generation = load(folder).generate(TOKENS[:20], 10, temperature=0)
        generation.text()
        assert generation.tokens == text[20:]

    def test_packed_examples_have_their_own_factors(self, folder):
        source = open_model(folder)
        texts, weights = (TOKENS[:38], TOKENS[-22:]), random_adapter(source)
        rows = pack([Example(np.array(each), np.ones(len(each), bool)) for each in texts], 64)
        their_loss, theirs = their_gradients(transformers_model(folder), source, weights, rows)
        loss, ours = our_gradients(source, weights, rows, Saving.LAYERS)
        assert loss == pytest.approx(their_loss, rel=1e-5)
        for name, pair in theirs.items():
            assert max(map(nmse, ours[name], pair)) <= 1e-8, name


@pytest.mark.heavy
def test_llama_cpp_has_the_short_factors_in_the_context_that_the_note_gives(tmp_path, llama_results):
    folder = save_tiny(tmp_path, "phi3", **PHI | {ORIGINAL: 256})
    written = write_gguf(folder, tmp_path / "model.gguf", "f32")
    assert any("-c 256" in note for note in written.notes)
    tokens, logits = llama_results(written.path, TEXT)
    assert nmse(logits, their_logits(transformers_model(folder), tokens)) <= 1e-5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_the_converters_file_of_a_published_config(tmp_path, name):
    def tensors(weights):
        yield from weights.items()
        for length in ("short", "long"):
            yield f"rope_factors_{length}.weight", np.float32(FACTORS[f"{length}_factor"])

    folder = save_family(tmp_path, "phi3", rope_scaling={"type": name, **FACTORS}, **PUBLISHED)
    keys = {"rope.dimension_count": 24, "rope.freq_base": 1e4, "attention.sliding_window": 262144}
    keys["rope.scaling.original_context_length"] = 64
    keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(8) / math.log(64))
    assert_opens_as(convert(folder, "phi3", keys, tensors), folder)


@pytest.mark.parametrize("window", [None, 8])
def test_the_converters_file_without_longrope(tmp_path, window):
    folder = save_family(tmp_path, "phi3", sliding_window=window, rope_scaling=None)
    keys = {"attention.sliding_window": window or 0, "rope.scaling.original_context_length": 4096}
    assert_opens_as(convert(folder, "phi3", keys, dict.items), folder)
    notes = write_gguf(folder, tmp_path / "model.gguf").notes
    assert any("differ after 8 tokens" in note for note in notes) == bool(window)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type is 'linear'"),
        ({"rope_scaling": {"type": "longrope", **FACTORS}}, "each of the 16 pairs that rotate"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1] * 16}}, "long_factor is missing"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [0] * 16}}, "a positive number"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor is 0.1"),
    ],
)
def test_bad_settings_are_refused(changed_model, keys, cause):
    assert_refused(changed_model(model_type="phi3", **keys), cause)


def test_heads_that_do_not_fill_the_width_cannot_be_written(tmp_path):
    with pytest.raises(sg.ModelError, match="heads that fill the width"):
        write_gguf(save_family(tmp_path, "phi3", shrunk=False), tmp_path / "model.gguf")
