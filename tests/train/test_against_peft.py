"""Training against PEFT and PyTorch, and the result against llama.cpp."""

import importlib

import numpy as np
import pytest
from data_rows import prepared
from model_judges import PROSE, separate_loss, transformers_model

import shadegrad as sg
from shadegrad.models.adapters.files import write_peft_adapter
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.train.rows import packing
from shadegrad.train.settings import Settings

pytestmark = pytest.mark.heavy
TEXT = PROSE.read_text()


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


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
    while len(rows := prepared(records, source.load_tokenizer(), Settings(**options), None, str)[0]) > 10:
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
        layout = source.hparams.layout(name, weight.shape)
        base.get_parameter(layout.name).data.numpy()[layout.rows] = weight.numpy()
    write_peft_adapter(initial_weights(source, ["all"], 8, 16, 0), source, tmp_path / "start")
    model = importlib.import_module("peft").PeftModel.from_pretrained(
        base, tmp_path / "start", is_trainable=True
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, theirs = torch.optim.AdamW(trained, lr=1e-3), []
    for index in packing.shuffled(10, 0, 0):
        loss = separate_loss(model, rows[index][None])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        theirs.append(loss.item())
    np.testing.assert_allclose(list(map(float, ours.stdout.split())), theirs, rtol=0.01)

    adapted, judged = perplexities(smollm2_gguf(dtype), adapter)
    assert adapted == pytest.approx(judged, rel=0.005)
