"""Plans, the KV cache and generation, on a tiny Llama."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from model_fixtures import load_small

import shadegrad as sg
from shadegrad import models
from shadegrad.cli import main
from shadegrad.models.layers.step import Capacity, Step
from shadegrad.models.session import state_bytes
from shadegrad.models.sources.opening import open_model
from shadegrad.testing.compare import nmse

TOKENS = np.random.default_rng(0).integers(3, 250, 45).tolist()


def load(folder, device="vulkan", **options):
    return load_small(folder, device=device, **options)


@pytest.fixture(scope="module")
def model(plain_model):
    return load(plain_model)


@pytest.fixture
def with_windows(plain_model, monkeypatch):
    """Loads the model with these windows on its layers in turn."""

    def reload(windows, **options):
        source = open_model(plain_model, progress=False)
        sizes = tuple(size or 0 for size, _ in zip(cycle(windows), source.hparams.windows))
        source = replace(source, hparams=replace(source.hparams, windows=sizes))
        monkeypatch.setattr("shadegrad.models.loading.open_model", lambda *_, **__: source)
        return load(plain_model, **options)

    return reload


def without_a_cache(model, tokens):
    ids, positions = (sg.tensor([each], device=model.device) for each in (tokens, list(range(len(tokens)))))
    return model._decoder.logits(model._decoder.hidden(ids, Step(positions, len(tokens)))).numpy()[0]


@pytest.mark.parametrize("chunks", [[1], [16], [16, 32], [64]])
def test_any_chunking_gives_the_same_logits(with_windows, chunks):
    model = with_windows([7, None], chunks=chunks)
    assert nmse(model.logits(TOKENS), without_a_cache(model, TOKENS)) <= 1e-5
    assert nmse(model.logits(TOKENS[:11]), without_a_cache(model, TOKENS)[:11]) <= 1e-5


def test_a_window_layer_keeps_only_what_it_can_see(with_windows):
    described = with_windows([7])._description
    layers, keys_and_values, position = 2, 2 * 2 * 32 * 2, 4
    wanted = (7 + 15) * (layers * keys_and_values + position)
    assert state_bytes(described, Capacity(100_000, 16, "f16")) == wanted


def test_a_further_plan_adds_no_weights(plain_model, settled_device):
    device = settled_device
    before = device.memory().in_use
    model = load(plain_model, chunks=[16, 32])
    weights = device.memory().in_use - before
    model._plans.prefill_plan(32)
    before = device.memory().in_use
    plan = model._plans.prefill_plan(16)
    result, given = 4 * 16 * model._description.width, 256
    assert result + given <= device.memory().in_use - before <= plan.memory < weights / 2


def test_greedy_text_follows_the_logits(plain_model, device):
    model = load(plain_model, device=device)
    answer = model.generate(TOKENS[:20], 12, temperature=0)
    assert answer.text() == model.tokenizer.decode(answer.tokens)
    assert (answer.reason, len(answer.tokens)) == ("length", 12)
    assert model.logits(TOKENS[:20] + answer.tokens)[19:-1].argmax(-1).tolist() == answer.tokens


def test_a_q8_0_cache(plain_model, model):
    assert 1e-9 < nmse(load(plain_model, cache_type="Q8_0").logits(TOKENS), model.logits(TOKENS)) < 2e-3


def tokens(model, **options):
    answer = model.generate(TOKENS[:5], 12, **options)
    answer.text()
    return answer.tokens


def test_sampling(model):
    greedy = tokens(model, temperature=0)
    assert tokens(model, temperature=2, seed=1) == tokens(model, temperature=2, seed=1)
    assert tokens(model, temperature=2, seed=1) not in (tokens(model, temperature=2, seed=2), greedy)
    assert tokens(model, temperature=2, top_k=1) == tokens(model, temperature=2, top_k=0, top_p=0) == greedy


def test_samples_follow_the_distribution():
    weights = np.array([0.05, 0.4, 0.3, 0.0, 0.15, 0.1])
    with np.errstate(divide="ignore"):
        logits = np.tile(2 * np.log(weights), (1700, 1))
    drawn = sg.sample(logits, (np.arange(1700) + 0.5) / 1700, temperature=2.0, top_p=0.8).numpy()
    assert np.bincount(drawn, minlength=6).tolist() == [0, 800, 600, 0, 300, 0]


def test_stops(model):
    whole = model.generate(TOKENS[:5], 12, temperature=0)
    text = whole.text()
    last = whole.tokens[-1]
    assert tokens(model, temperature=0, stop=last) == whole.tokens[: whole.tokens.index(last)]
    cut = model.generate(TOKENS[:5], 12, temperature=0, stop=["never said", text[3:6]])
    assert (cut.text(), cut.reason) == (text[: text.index(text[3:6])], "stop")


def test_the_context(plain_model, model):
    with pytest.raises(sg.ArgumentError, match="the prompt has 65 tokens, but the context holds 64"):
        model.generate([5] * 65)
    answer = model.generate([5] * 62, temperature=0)
    answer.text()
    assert (answer.reason, len(answer.tokens)) == ("context", 3)
    answer = load(plain_model, context=2, chunks=[1]).generate([5], temperature=0)
    answer.text()
    assert (answer.reason, len(answer.tokens)) == ("context", 2)


def test_an_overtaken_generation_does_not_go_on(model):
    first = model.generate(TOKENS[:5], 30, temperature=0)
    next(first)
    model.logits(TOKENS)
    with pytest.raises(sg.ArgumentError, match="later call"):
        first.text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "no tokens"),
        ({"prompt": [10**6]}, "a token id is 1000000"),
        ({"prompt": 5}, "give text"),
        ({"prompt": np.array(5)}, "give text"),
        ({"prompt": b"hello"}, "is bytes; give text"),
        ({"stop": b"."}, "stop holds b'.'"),
        ({"stop": {320}}, "a token id is 320"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"top_k": 10**4}, "top_k"),
        ({"stop": ""}, "not empty"),
        ({"precision": "high"}, "precision"),
        ({"tools": [print]}, "a tool holds builtin"),
        ({"tools": "tools.json"}, "tools is not valid JSON"),
        ({"template_options": ["a"]}, "give an object"),
        ({"template_options": {"messages": []}}, "not an option"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises(sg.Error, match=f"generate: .*{message}"):
        model.generate(**{"prompt": "hello"} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"quantize": "q4_k"}, "load: quantize is 'q4_k'"), ({"chunks": 8}, "load: chunks")],
)
def test_bad_options_are_refused_before_the_model_is_fetched(options, message):
    with pytest.raises(sg.Error, match=message):
        load("absent.gguf", **options)


def test_what_is_no_path_is_refused(plain_model):
    with pytest.raises(sg.ArgumentTypeError, match="the adapter is True; give a path"):
        load(plain_model, lora=True)
    with pytest.raises(sg.ArgumentTypeError, match="output is None; give a path"):
        models.write_gguf(plain_model, None)


def test_the_command_prints_only_the_continuation(plain_model, model, capfd):
    options = ["-n", "6", "--temp", "0", "-c", "64", "--chunks", "16", "--backend", "vulkan"]
    assert main(["generate", str(plain_model), "-p", "hé", "--raw", *options]) == 0
    printed = capfd.readouterr()
    assert printed.out == model.generate("hé", 6, temperature=0, raw=True).text()
    assert "tokens/s" in printed.err
    assert main(["generate", str(plain_model), "-p", "a b " * 200, *options]) == 1
    assert "the context holds 64" in capfd.readouterr().err


def test_nan_is_not_taken_for_an_answer(plain_model):
    model = load(plain_model)
    model._decoder.weights["blk.1.attn_v.weight"].fill_(np.nan)
    with pytest.raises(sg.ModelError, match="NaN"):
        model.generate(TOKENS[:5], 3, temperature=0).text()


def test_another_chat_template(model):
    answer = model.generate("hi", chat_template="<{{ messages[0].content }}>")
    assert answer.prompt_tokens == model.tokenizer.encode("<hi>")


OFFERING = "{{ tools[0].function.name if tools }}{{ '!' if loud }}<{{ messages[0].content }}>"


def test_tools_and_options_reach_the_template(model):
    given = {"tools": [{"name": "tide"}], "template_options": {"loud": True}}
    answer = model.generate("hi", chat_template=OFFERING, **given)
    assert answer.prompt_tokens == model.tokenizer.encode("tide!<hi>")
    with pytest.raises(sg.ModelError, match="leaves out the tools"):
        model.generate("hi", tools=given["tools"])
    with pytest.warns(UserWarning, match="does not use 'loud'"):
        model.generate("hi", template_options=given["template_options"])
    with pytest.raises(sg.ArgumentError, match="go to the chat template"):
        model.generate("hi", raw=True, **given)


def test_the_command_takes_tools_and_options(plain_model, model, tmp_path, capfd):
    (tmp_path / "chat.jinja").write_text(OFFERING)
    (tools := tmp_path / "tools.json").write_text('[{"name": "tide"}]\n', "utf-8-sig", newline="\r\n")
    command = ["generate", str(plain_model), "-p", "hi", "-n", "6", "--temp", "0", "-c", "64"]
    command += ["--chunks", "16", "--backend", "vulkan", "--chat-template", str(tmp_path / "chat.jinja")]
    command += ["--precision", "exact", "--tools", str(tools), "--template-options"]
    assert main([*command, '{"loud": true}']) == 0
    printed = capfd.readouterr()
    assert printed.out == model.generate("tide!<hi>", 6, temperature=0, raw=True).text()
    assert f"prompt: {len(model.tokenizer.encode('tide!<hi>'))} tokens" in printed.err
    assert main([*command, "loud=true"]) == 1
    assert "--template-options is not valid JSON" in capfd.readouterr().err
    tools.write_text("[{}]")
    assert main([*command, "{}"]) == 1
    assert "tools.json: tool 1 has no name" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, "exact"),
        ({}, "fast"),
        ({"precision": "exact"}, "exact"),
        ({"temperature": 0, "precision": "fast"}, "fast"),
    ],
)
def test_the_precision_of_generation(model, monkeypatch, options, expected):
    asked, real = [], sg.precision
    monkeypatch.setattr(sg, "precision", lambda mode: asked.append(mode) or real(mode))
    model.generate(TOKENS[:5], 2, **options).text()
    assert set(asked) == {expected}


@pytest.mark.heavy
@pytest.mark.parametrize("limits", ["nvidia", "intel-arc"])
def test_a_gpus_schedules_give_the_same_logits(plain_model, limits):
    """The first has matrix units, and the second only packed dot products."""
    with sg.precision("fast"):
        rounded = load(plain_model, device=sg.device("vulkan", limits=limits), quantize="q8_0").logits(
            TOKENS[:18]
        )
    assert 1e-9 < nmse(rounded, load(plain_model, quantize="q8_0").logits(TOKENS[:18])) < 2e-3
