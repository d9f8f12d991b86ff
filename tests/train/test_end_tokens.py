"""An end token that a frozen head cannot tell from others is named, and an adapted head learns it."""

import json

import numpy as np
import pytest
import safetensors.numpy
from model_fixtures import load_small
from tiny_run import OPTIONS, RECORDS

from shadegrad.models import write_gguf
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import open_model
from shadegrad.train import finetune
from shadegrad.train.rows.end_tokens import head_warnings, with_chat_ranks
from shadegrad.train.rows.packing import Example, pack

END, SPARE = 2, slice(313, 320)


class Began(Exception):
    pass


@pytest.fixture
def said(at_step, tmp_path, capfd):
    """What a run says before its first step, even without progress."""

    def stop(_):
        raise Began

    def start(model, **changes):
        at_step(1, stop)
        with pytest.raises(Began):
            finetune(model, RECORDS, tmp_path / "a.gguf", **OPTIONS | {"val_split": 0} | changes)
        return capfd.readouterr().err

    return start


@pytest.fixture
def with_copies(plain_model, changed_model):
    """A model in which seven spare rows of a matrix are one token's, give or take a share of noise."""

    def make(name="lm_head.weight", token=END, noise=0.0, tied=False, **keys):
        rows = safetensors.numpy.load_file(plain_model / "model.safetensors")[name]
        rows[SPARE] = rows[token] + noise * rows.std() * np.random.default_rng(0).standard_normal((7, 64))
        return changed_model(
            {name: rows} | ({"lm_head.weight": None} if tied else {}), tie_word_embeddings=tied, **keys
        )

    return make


@pytest.mark.parametrize(
    "change", [{}, {"noise": 0.02}, {"name": "model.embed_tokens.weight", "tied": True}], ids=str
)
def test_it_is_named(said, with_copies, change):
    text = said(with_copies(**change))
    assert all(words in text for words in ("end token <|im_end|> (id 2)", "7 other tokens", "pass 1/8"))
    assert "Add output to --lora-modules" in text


def test_it_is_named_in_a_quantised_head(said, with_copies, tmp_path):
    write_gguf(with_copies(noise=0.01), tmp_path / "model.gguf", "q8_0", progress=False)
    assert "pass 1/8" in said(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "change", [{"noise": 0.3}, {"token": 0}, {"name": "model.embed_tokens.weight"}], ids=str
)
def test_rows_that_differ_or_do_not_matter_are_not(said, with_copies, change):
    assert "end token" not in said(with_copies(**change))


def test_a_template_that_ends_turns_with_no_stop_token_is_named(said, plain_model):
    template = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}\n{% endfor %}"
    text = said(plain_model, chat_template=template, assistant_loss_only=False)
    assert "no example teaches a token that stops" in text and "<|im_end|>" in text


def test_running_text_needs_no_end(plain_model):
    source, rows = open_model(plain_model), pack([Example(np.arange(9, 15), np.ones(6, bool))], 8)
    assert not list(head_warnings(source, source.load_tokenizer(), rows, LoraWeights(8, {})))


def test_with_the_head_a_base_learns_to_stop(with_copies, tmp_path, capfd):
    """It is tied, and its own end token is not the one that its template writes."""
    folder = with_copies("model.embed_tokens.weight", tied=True, eos_token_id=0)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    chat = [{"role": "user", "content": "say 3"}, {"role": "assistant", "content": "the rain"}]
    options = OPTIONS | {"lora_modules": "attn_q,attn_v,output,token_embd", "checkpoint_save_steps": 100}
    options |= {"val_split": 0, "batch": 1, "lr_scheduler": "constant", "learning_rate": 0.01}
    result = finetune(folder, [{"messages": chat}] * 40, tmp_path / "a.gguf", **options)
    said = capfd.readouterr().err
    assert "end token" not in said and "adapter of output or token_embd" in said and "shadegrad merge" in said

    model = load_small(folder, lora=result.adapter)
    assert model.tokenizer.eos != END
    answer = model.generate("say 3", temperature=1, seed=0)
    assert (answer.text(), answer.reason) == ("the rain", "stop")
    logits = model.logits(model.tokenizer.encode_chat(chat)[:-2])[-1]
    assert logits[END] - np.logaddexp.reduce(logits) > np.log(0.99)
    source = open_model(folder)
    last = max((tmp_path / "a-checkpoints").iterdir(), key=lambda each: each.stat().st_mtime_ns)
    saved = [
        read_adapter(each, source).flat().tobytes() for each in (result.adapter, result.peft_folder, last)
    ]
    assert len(set(saved)) == 1


def test_chat_tokens_get_ranks_of_their_own_and_the_model_starts_unchanged(plain_model):
    source = open_model(plain_model)
    rows = pack([Example(np.array([9, 1, 9, 1, 9, END]), np.ones(6, bool))], 8)
    for rank, wanted in ((1, [END]), (2, [END]), (8, [END, 1])):
        start = with_chat_ranks(
            initial_weights(source, ["output"], rank, 8, 0), source.load_tokenizer(), rows
        )
        a, b = start.matrices["output"]
        assert np.nonzero(b.T)[1].tolist() == wanted and not (b @ a).any()
