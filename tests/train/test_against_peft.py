"""Training against PEFT and PyTorch, and the result against llama.cpp."""

import importlib

import numpy as np
import pytest
from model_judges import PROSE, transformers_model
from shadegrad.models.architectures import deinterleave_rows, is_interleaved, transformers_name

import shadegrad as sg
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.testing.compare import nmse
from shadegrad.train import packing
from shadegrad.train.data import prepare
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

pytestmark = pytest.mark.heavy
TEXT = PROSE.read_text()


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


def separate_loss(torch, model, rows):
    """Each example goes through the model alone, which shows that packed ones do not see each other."""
    total = 0
    for tokens, targets, _, examples in torch.from_numpy(rows).long():
        for number in examples[targets != packing.IGNORED].unique():
            logits = model(tokens[examples == number][None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets[examples == number], reduction="sum")
    return total / packing.counted(rows)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_smollm2_follows_peft(torch, smollm2, smollm2_gguf, perplexities, python, dtype, tmp_path):
    source = open_model(smollm2_gguf(dtype), progress=False)
    records = [{"text": sentence} for sentence in TEXT.split(". ")]
    options = {
        "context": 64,
        "lora_modules": "all",
        "learning_rate": 1e-3,
        "val_split": 0,
        "checkpoint_save_steps": 0,
    }
    while len(rows := prepare(records, source.load_tokenizer(), Settings(**options), None, str)[0]) > 10:
        records.pop()
    adapter = tmp_path / "adapter.gguf"
    script = f"""
        from shadegrad.train import finetune
        print(*finetune({str(smollm2_gguf(dtype))!r}, {records!r}, {str(adapter)!r}, **{options!r}).losses)
    """
    # In a process of its own, as here lavapipe's optimiser is worth its time.
    ours = python(script, GALLIVM_PERF="")
    assert ours.returncode == 0, ours.stderr

    base = transformers_model(smollm2)
    for name, weight in upload_weights(source, sg.device(), progress=False).items():
        values = deinterleave_rows(weight.numpy(), 64) if is_interleaved("llama", name) else weight.numpy()
        base.get_parameter(transformers_name("llama", name)).data.copy_(torch.from_numpy(values))
    write_peft_adapter(initial_weights(source, ["all"], 8, 16, 0), source, tmp_path / "start")
    model = importlib.import_module("peft").PeftModel.from_pretrained(
        base, tmp_path / "start", is_trainable=True
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, theirs = torch.optim.AdamW(trained, lr=1e-3), []
    for index in packing.shuffled(10, 0, 0):
        loss = separate_loss(torch, model, rows[index][None])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        theirs.append(loss.item())
    np.testing.assert_allclose(list(map(float, ours.stdout.split())), theirs, rtol=0.01)

    adapted, judged = perplexities(smollm2_gguf(dtype), adapter)
    assert adapted == pytest.approx(judged, rel=0.005)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss"])
def test_gradients_of_a_tiny_model(torch, tiny, name):
    source, rng = open_model(tiny(name), progress=False), np.random.default_rng(0)
    start, settings = initial_weights(source, ["all"], 4, 8, 0), Settings(context=64, val_split=0)
    for _, b in start.matrices.values():
        b[...] = rng.normal(0, 0.1, b.shape)
    texts = [{"text": TEXT[:40]}, {"text": TEXT[40:65]}]
    rows, _ = prepare(texts, source.load_tokenizer(), settings, None, str)
    assert len(rows) == 1
    lora = Lora(start, sg.device(), trainable=True)
    steps = Steps(Decoder(source.description, upload_weights(source, sg.device())), lora, settings)
    steps._run(steps.plans.gradients, rows)
    ours = lora.weights(lora.parameters.grad.numpy()).matrices

    model = transformers_model(tiny(name))
    weights, leaves = {key: each.detach().clone() for key, each in model.named_parameters()}, {}
    for key, pair in start.matrices.items():
        a, b = leaves[key] = [torch.tensor(each, requires_grad=True) for each in pair]
        theirs = transformers_name(source.description.architecture, key)
        if a.ndim == 2:
            weights[theirs + ".weight"] += 2 * b @ a
        else:
            # transformers keeps experts transposed, with the gate's columns between those of up.
            columns = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}
            weights[theirs][..., columns[key.split("_")[1]]] += (2 * b @ a).mT
    separate_loss(torch, lambda ids: torch.func.functional_call(model, weights, ids), rows).backward()
    for key, pair in leaves.items():
        for got, leaf in zip(ours[key], pair, strict=True):
            assert nmse(got, leaf.grad.numpy()) <= 1e-8, key
