"""A user's loss: given to the trainer, or in a loop round a loaded model. The examples do one each."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from model_fixtures import load_small
from tiny_pairs import PAIRS
from tiny_run import OPTIONS

import shadegrad as sg
from shadegrad.models import write_gguf
from shadegrad.train import Objective, finetune

EXAMPLES = Path(__file__).parents[2] / "examples"
IDS = np.random.default_rng(0).integers(3, 320, 65)
ADAPTER = {name: OPTIONS[name] for name in ("lora_rank", "lora_modules")}


@pytest.fixture(scope="module")
def base(plain_model):
    return load_small(plain_model, device="vulkan")


def log_probs(model, ids):
    logits = model.logits(ids[:-1]).astype(np.float64)
    return logits[np.arange(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, -1)


def test_a_loss_for_each_token_trains_as_the_built_in_one_and_has_its_own_name(run, unbroken):
    def mine(batch):
        return -batch.log_probs()

    assert run(loss=mine).losses == pytest.approx(unbroken.losses, rel=1e-4)
    checkpoint = min(unbroken.adapter.with_name("adapter-checkpoints").iterdir())
    with pytest.raises(sg.Error, match="mine"):
        run(loss=mine, resume_from=checkpoint)


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (Objective(lambda batch: batch.tokens[:, :3]), r"\(1, 3\); return \(1, 64\)"),
        (Objective(lambda batch: 1.0), "return a tensor"),
        (Objective(lambda batch: batch.tokens, figures=["more"]), "each of loss, more"),
        (Objective(lambda batch: batch.answers(batch.learned)), "pairs=True"),
    ],
)
def test_a_loss_that_returns_the_wrong_thing_is_refused(run, objective, cause):
    with pytest.raises(sg.Error, match=cause):
        run(loss=objective)


@pytest.mark.heavy
def test_the_orpo_example_follows_its_formula_and_the_given_batches(plain_model, base, tmp_path):
    def mean_log_prob(record, side):
        ids = [*base.tokenizer.encode(record["prompt"] + record[side]), base.tokenizer.eos]
        return log_probs(base, ids)[len(base.tokenizer.encode(record["prompt"])) - 1 :].mean()

    chosen, rejected = (np.array([mean_log_prob(x, side) for x in PAIRS]) for side in ("chosen", "rejected"))
    ratio = chosen - np.log1p(-np.exp(chosen)) - rejected + np.log1p(-np.exp(rejected))
    orpo = runpy.run_path(str(EXAMPLES / "orpo.py"))["ORPO"]
    options = OPTIONS | {"val_split": 0, "batches": lambda rows, *_: [range(len(rows))] * 2}
    first, second = finetune(plain_model, PAIRS, tmp_path / "a.gguf", loss=orpo, **options).losses
    assert first == pytest.approx(np.mean(0.1 * np.logaddexp(0, -ratio) - chosen), rel=1e-3)
    assert second < first


def test_a_loop_round_a_loaded_model_gives_the_trainers_adapter(plain_model, base, tmp_path):
    options = OPTIONS | {"lr_scheduler": "constant", "num_epochs": 2, "assistant_loss_only": False}
    trained = finetune(plain_model, [{"text": "the rain " * 6}], tmp_path / "a.gguf", **options)
    ids = [*base.tokenizer.encode("the rain " * 6), base.tokenizer.eos]
    padding = [-100] * (65 - len(ids))
    model, before = base.with_new_adapter(**ADAPTER), log_probs(base, ids)
    optimiser = sg.optim.AdamW(model.parameters(), OPTIONS["learning_rate"], max_grad_norm=1.0)
    np.testing.assert_allclose(log_probs(model, ids), before, atol=1e-5)
    for wanted in trained.losses:
        hidden = model.hidden(np.maximum([ids[:-1] + padding], 0))
        loss = -sg.sum(model.log_probs(hidden, [ids[1:] + padding])) / (len(ids) - 1)
        assert loss.item() == pytest.approx(wanted, rel=1e-4)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    after = log_probs(load_small(plain_model, device="vulkan", lora=trained.adapter), ids)
    np.testing.assert_allclose(log_probs(model, ids), after, atol=5e-3)
    np.testing.assert_array_equal(log_probs(model.without_adapter(), ids), before)
    for name in ("new/own.gguf", "newer/own"):
        model.save_adapter(tmp_path / name)
        (saved,) = load_small(plain_model, device="vulkan", lora=tmp_path / name).parameters()
        assert saved.requires_grad
        np.testing.assert_array_equal(saved.numpy(), model.parameters()[0].numpy())


@pytest.mark.heavy
def test_generation_keeps_nothing_from_before_the_adapter_changed(base):
    stale, fresh = (base.with_new_adapter(**ADAPTER) for _ in range(2))
    (weights,), prompt = stale.parameters(), IDS[:30].tolist()
    stale.generate(prompt, 1, temperature=0).text()
    with sg.no_grad():
        for each in (weights, *fresh.parameters()):
            each += np.random.default_rng(0).normal(0, 0.3, weights.shape).astype(np.float32)
    first, second = (each.generate([*prompt, 5], 8, temperature=0) for each in (stale, fresh))
    assert first.text() == second.text()


@pytest.mark.heavy
def test_the_distillation_example_approaches_its_teacher(plain_model, base, unbroken):
    distill = runpy.run_path(str(EXAMPLES / "distill.py"))["distill"]
    teacher, text = load_small(plain_model, device="vulkan", lora=unbroken.adapter), "the rain " * 20
    divergences = list(distill(base.with_new_adapter(**ADAPTER), teacher, text[:90], steps=4))
    assert divergences == sorted(divergences, reverse=True)
    assert 0 < divergences[-1] < divergences[0]


def test_misuse_of_a_loaded_model_is_refused(plain_model, base, tmp_path):
    model, file = base.with_new_adapter(), write_gguf(plain_model, tmp_path / "m.gguf", progress=False).path
    for call, cause in (
        (base.parameters, "with_new_adapter"),
        (lambda: model.hidden("text"), "tokenizer"),
        (lambda: model.hidden([0.5]), "token ids"),
        (lambda: model.hidden([]), "shape"),
        (lambda: model.save_adapter(file), "not an adapter"),
        (lambda: model.save_adapter(shutil.copytree(plain_model, tmp_path / "copy")), "holds a model"),
    ):
        with pytest.raises(sg.Error, match=cause):
            call()
