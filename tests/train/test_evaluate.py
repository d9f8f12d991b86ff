"""Loss and perplexity, against the model's own logits and against transformers."""

import importlib
import json
import math

import numpy as np
import pytest
from model_fixtures import load_small
from model_judges import PROSE, transformers_model
from tiny_run import RECORDS

import shadegrad as sg
from shadegrad.cli import main
from shadegrad.train import evaluate

TEXT = PROSE.read_text()
OPTIONS = {"context": 64, "progress": False}


@pytest.fixture(scope="module")
def model(plain_model, unbroken):
    return load_small(plain_model, lora=unbroken.adapter, device="vulkan")


def windowed_loss(logits_of, tokens, context=64):
    """For a model without BOS."""
    losses = []
    for start in range(0, len(tokens) - 1, context):
        window = tokens[start : start + context + 1]
        logits = np.float64(logits_of(window[:-1]))
        losses.extend(np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), window[1:]])
    return np.mean(losses)


@pytest.mark.parametrize("length", [2, 65, 66, 200])
def test_every_token_but_the_first_is_scored_once(model, tmp_path, length):
    tokens = model.tokenizer.encode(TEXT)[:length]
    (tmp_path / "a.txt").write_text(model.tokenizer.decode(tokens))
    result = evaluate(model, tmp_path / "a.txt", **OPTIONS)
    assert result.tokens == length - 1
    assert result.loss == pytest.approx(windowed_loss(model.logits, tokens), rel=1e-3)
    assert result.perplexity == pytest.approx(math.exp(result.loss))


def test_a_long_record_is_split_and_not_cut(model, capfd):
    tokens = [*model.tokenizer.encode(TEXT[:400]), model.tokenizer.eos]
    result = evaluate(model, [{"text": TEXT[:400]}], **OPTIONS)
    assert result.tokens == len(tokens) - 1 > 128
    assert result.loss == pytest.approx(windowed_loss(model.logits, tokens), rel=1e-3)
    assert "split 1 example into windows" in capfd.readouterr().err


def test_the_command_agrees_with_a_loaded_model_which_keeps_its_adapter(
    model, plain_model, unbroken, tmp_path, capfd
):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    command = [
        "eval",
        str(plain_model),
        "-f",
        str(tmp_path / "a.jsonl"),
        "--assistant-loss-only",
        "-c64",
        "--device=vulkan",
    ]
    printed = []
    for more in ([], ["--lora", str(unbroken.peft_folder)]):
        assert main([*command, *more]) == 0
        printed.append(
            {name: float(x) for name, x in (line.split(": ") for line in capfd.readouterr().out.splitlines())}
        )
    base, adapted = printed
    assert adapted["loss"] < base["loss"] - 0.5

    other = evaluate(
        model,
        RECORDS,
        lora=min(unbroken.adapter.parent.glob("*/*-step-*")),
        assistant_loss_only=True,
        **OPTIONS,
    )
    own = evaluate(model, RECORDS, assistant_loss_only=True, **OPTIONS)
    assert adapted == pytest.approx({"loss": own.loss, "perplexity": own.perplexity, "tokens": own.tokens})
    assert own.loss != other.loss < base["loss"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RECORDS, {"learning_rate": 1}, "no option 'learning_rate'"),
        (RECORDS, {"quantize": "q8_0"}, "loaded already"),
        (RECORDS, {"context": 1}, "context"),
        ([{"text": "the rain"}], {"assistant_loss_only": True}, "no assistant"),
        ([{"text": " "}], {}, "too little text"),
    ],
)
def test_bad_input_is_named(model, data, options, message):
    with pytest.raises(sg.Error, match=message):
        evaluate(model, data, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gemma3", "gpt_oss"])
def test_the_loss_is_that_of_transformers(tiny, family):
    torch, folder = importlib.import_module("torch"), tiny(family)
    model, theirs = load_small(folder), transformers_model(folder)
    texts = [TEXT[at : at + length] for at, length in ((0, 60), (100, 9), (200, 30), (300, 50))]
    total = count = 0
    for text in texts:
        ids = torch.tensor([[*model.tokenizer.encode(text), model.tokenizer.eos]])
        total += theirs(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    result = evaluate(model, [{"text": text} for text in texts], micro_batch=2, precision="exact", **OPTIONS)
    assert (result.tokens, result.loss) == (count, pytest.approx(total / count, rel=1e-4))
