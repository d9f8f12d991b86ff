import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shadegrad as sg
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.testing.compare import nmse

gpt = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt.py")))
ALPHABET, IDS = np.unique(list(gpt.made_up_text()), return_inverse=True)


def test_every_weight_gets_a_gradient():
    with dry_run():
        weights = gpt.initial_weights(len(ALPHABET))
        logits = gpt.logits(weights, sg.zeros((gpt.BATCH, gpt.CONTEXT), "i32"), dropout=0.1)
        logits.sum().backward()
        assert logits.shape == (gpt.BATCH, gpt.CONTEXT, len(ALPHABET))
        assert all(weight.grad.shape == weight.shape for weight in weights.values())


@pytest.mark.heavy
def test_it_learns_with_dropout_on_saves_and_writes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpt.py", "--steps", "10", "--output", str(tmp_path / "gpt")])
    gpt.main()
    report, written = capsys.readouterr().out.split("\n", 1)
    assert float(report.split()[-1]) < np.log(len(ALPHABET)) - 0.4
    assert written.startswith(gpt.made_up_text()[: gpt.CONTEXT])
    assert len(written) == gpt.CONTEXT + 101
    assert sg.load(tmp_path / "gpt")["tokens"].shape == (len(ALPHABET), gpt.WIDTH)


def pytorch_logits(functional, weights, ids):
    def apply(function, name, x, *shape):
        return function(x, *shape, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = weights["tokens"][ids] + weights["positions"]
    for layer in range(gpt.LAYERS):
        qkv = apply(
            functional.linear, f"{layer}.qkv", apply(functional.layer_norm, f"{layer}.norm1", x, [gpt.WIDTH])
        )
        heads = [each.unflatten(-1, (gpt.HEADS, -1)).transpose(1, 2) for each in qkv.chunk(3, -1)]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + apply(functional.linear, f"{layer}.out", mixed.transpose(1, 2).flatten(2))
        up = apply(
            functional.linear, f"{layer}.up", apply(functional.layer_norm, f"{layer}.norm2", x, [gpt.WIDTH])
        )
        x = x + apply(functional.linear, f"{layer}.down", functional.gelu(up, approximate="tanh"))
    return apply(functional.layer_norm, "norm", x, [gpt.WIDTH]) @ weights["tokens"].T


@pytest.mark.heavy
def test_it_follows_pytorch_step_for_step(device, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_DEVICE", device.spec)
    torch, steps = importlib.import_module("torch"), 15
    sg.seed(0)
    ours = gpt.initial_weights(len(ALPHABET))
    theirs = {
        name: torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True) for name, x in ours.items()
    }
    groups = [
        {"params": [x for x in theirs.values() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, gpt.DECAY), (1, 0))
    ]
    optimiser, functional = torch.optim.AdamW(groups, betas=(0.9, 0.95)), torch.nn.functional
    for got, (batch, rate) in zip(
        gpt.train(ours, IDS, steps, dropout=0), gpt.batches(IDS, steps), strict=True
    ):
        batch = torch.tensor(batch)
        loss = functional.cross_entropy(pytorch_logits(functional, theirs, batch[:, :-1]).mT, batch[:, 1:])
        assert got == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()
    assert ours["tokens"].device is device
    for name in ("tokens", "0.up.weight", "1.norm2.weight", "norm.bias"):
        assert nmse(ours[name].numpy(), theirs[name].detach().numpy()) <= 1e-7
