"""Unchanged models through `attn_implementation="shadegrad"`, against "eager"."""

import importlib

import numpy as np
import pytest
from model_fixtures import SIZES, TINY, random_weight

import shadegrad as sg

pytestmark = pytest.mark.heavy
LENGTH = 12
MODELS = TINY | {
    "gemma2": ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 48}),
    "bert": ("bert", {"hidden_size": 128, "attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}),
    # It adds the mask to scores of its own, whatever the implementation.
    "bloom": ("bloom", {}),
    "t5": ("t5", {"d_ff": 32, "num_decoder_layers": 1, "dropout_rate": 0, "decoder_start_token_id": 0}),
}


@pytest.fixture(scope="module")
def build(torch, sgt):
    """Gives a random model twice: with eager attention, and with ours."""
    transformers = importlib.import_module("transformers")
    heads = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}

    def make(name, implementation, changes):
        model_type, options = MODELS[name]
        config = transformers.AutoConfig.for_model(model_type, **SIZES | options | changes)
        head = heads.get(name, transformers.AutoModelForCausalLM)
        model, rng = head.from_config(config, attn_implementation=implementation), np.random.default_rng(0)
        for key, weight in model.named_parameters():
            values = random_weight(
                rng, key.lower().replace("ln_f", "norm"), tuple(weight.shape), float("gemma" not in name)
            )
            weight.data = torch.from_numpy(values)
        return model.train()

    return lambda name, **changes: [make(name, each, changes) for each in ("eager", "shadegrad")]


@pytest.fixture
def batch(torch):
    """Gives a model's inputs. Labels cover the padding too, so rows with nothing visible count."""
    ids, at = (
        torch.randint(3, 320, (2, LENGTH), generator=torch.Generator().manual_seed(0)),
        torch.arange(LENGTH),
    )
    bias = -(at[:, None] - at).abs().expand(2, 1, -1, -1) / 4
    extras = {
        "plain": {},
        "right": {"attention_mask": (at < torch.tensor([[LENGTH], [7]])).long()},
        "long_right": {"attention_mask": (at < torch.tensor([[LENGTH], [2]])).long()},
        "left": {"attention_mask": (at >= torch.tensor([[0], [5]])).long()},
        "packed": {"position_ids": torch.stack([at % 9, at % 5]), "use_cache": False},
        "4d": {"attention_mask": bias.masked_fill(at == 4, torch.finfo().min)},
        "non_causal": {"is_causal": False},
    }
    return lambda kind="plain": {"input_ids": ids, "labels": ids} | extras[kind]


@pytest.fixture
def compare(distance):
    def check(models, inputs):
        eager, ours = (model(**inputs) for model in models)
        assert distance(ours.logits, eager.logits) < 1e-9
        (eager.loss + ours.loss).backward()
        for (name, want), got in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
            # BERT's key bias moves all of a row's scores alike, so its gradient is only rounding.
            if want.requires_grad and not name.endswith("key.bias"):
                assert distance(got.grad, want.grad) < 1e-6, name

    return check


@pytest.fixture
def calls(sgt, monkeypatch):
    """The mask's shape, `causal` and `window` of each call that models make of our attention."""
    seen = []

    def spy(*tensors, mask=None, causal=False, window=None, **options):
        seen.append((None if mask is None else tuple(mask.shape), causal, window))
        return sgt.attention(*tensors, mask=mask, causal=causal, window=window, **options)

    monkeypatch.setattr("shadegrad.torch.huggingface.attention", spy)
    return seen


KEYS, WHOLE = (2, 1, 1, LENGTH), ((2, 1, LENGTH, LENGTH), False, None)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("llama3", "plain", {(None, True, None)}),
        ("llama3", "right", {(KEYS, True, None)}),
        ("llama3", "left", {WHOLE}),
        ("llama3", "packed", {WHOLE}),
        ("llama3", "4d", {WHOLE}),
        ("llama3", "non_causal", {(None, False, None)}),
        ("mistral", "plain", {(None, True, 8)}),
        ("mistral", "long_right", {WHOLE}),
        ("mistral", "packed", {WHOLE}),
        ("gemma2", "right", {(KEYS, True, 8), (KEYS, True, None)}),
        ("gemma3", "left", {WHOLE}),
        ("gpt_oss", "right", {(KEYS, True, 8), (KEYS, True, None)}),
        ("gpt_oss", "left", {WHOLE}),
        ("bert", "left", {(KEYS, False, None)}),
        ("bloom", "right", set()),
    ],
)
def test_gradients_match_eager(build, batch, compare, calls, name, kind, expected):
    compare(build(name), batch(kind))
    assert set(calls) == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers(build, batch, compare, reentrant):
    models = build("mistral")
    models[1].activation_checkpointing_enable({"use_reentrant": reentrant})
    compare(models, batch())


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_models_and_layers(torch, build, batch, compare, whole):
    models = build("mistral", num_hidden_layers=1, use_cache=False)
    torch.compiler.reset()
    (models[1].model if whole else models[1].model.layers[0]).compile(backend="aot_eager", fullgraph=True)
    compare(models, batch("right"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(build, batch, distance, cache):
    inputs = {name: batch("left")[name] for name in ("input_ids", "attention_mask")}
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    eager, ours = (
        model.eval().generate(**inputs, **options, cache_implementation=cache) for model in build("gemma2")
    )
    assert len(ours.logits) == 3 and max(map(distance, ours.logits, eager.logits)) < 1e-9


def test_several_tokens_after_a_cache(build, batch, distance, calls):
    ids, logits = batch()["input_ids"], []
    for model in build("gemma2"):
        output = model(ids)
        logits.append(model(ids, cache=output.past_key_values).logits)
    assert distance(*logits) < 1e-9 and set(calls) == {(None, True, 8), (None, True, None)}


def test_a_position_bias_must_be_frozen(build, batch, compare):
    models = build("t5")
    with pytest.raises(sg.GradientError, match="position_bias"):
        models[1](**batch("right"))
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad_("relative_attention_bias" not in name)
    compare(models, batch("right"))


def test_dropout_is_for_training_and_survives_checkpointing(torch, build, batch, distance):
    eager, ours = build("llama3", attention_dropout=0.3)

    def step(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(ours(**batch(), use_cache=False).loss, list(ours.parameters()))

    first, other = step(0), step(1)
    ours.activation_checkpointing_enable()
    assert all(map(torch.equal, step(0), first)) and not any(map(torch.equal, other, first))
    assert distance(ours.eval()(**batch()).logits, eager.eval()(**batch()).logits) < 1e-9


def test_what_the_kernel_lacks_is_an_error(build, batch):
    _, ours = build("llama3")
    for name, value in {"output_attentions": True, "head_mask": batch()["labels"]}.items():
        with pytest.raises(sg.ArgumentError, match=name):
            ours(**batch(), **{name: value})


def test_a_mask_that_a_model_changes_is_read_again(torch, build, batch, distance):
    masking, logits = importlib.import_module("transformers.masking_utils"), []
    for model in build("llama3"):
        mask = masking.create_causal_mask(model.config, torch.empty(2, LENGTH, 64), None, None)
        mask[:, :, 5:, 2] = torch.finfo().min
        logits.append(model(batch()["input_ids"], attention_mask=mask).logits)
    assert distance(*logits) < 1e-9


def test_a_layer_that_gets_no_mask_says_whether_it_is_causal(torch, build, normal, calls):
    attend = importlib.import_module("transformers").AttentionInterface()["shadegrad"]
    layer = build("mistral")[1].model.layers[0].self_attn
    tensors = normal(2, 4, LENGTH, 32), normal(2, 2, LENGTH, 32), normal(2, 2, LENGTH, 32)
    for keywords in ({}, {"sliding_window": 8}, {"is_causal": False}):
        assert attend(layer, *tensors, None, **keywords)[0].shape == (2, LENGTH, 4, 32)
    assert calls == [(None, True, None), (None, True, 8), (None, False, None)]
