import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lora_block.py"))


def pytorch_losses(torch, block, steps):
    """The same block on the dequantised weights, from the same adapters."""
    functional, size = torch.nn.functional, EXAMPLE["HEAD_SIZE"]
    table, text = torch.tensor(block.table.numpy()), torch.tensor(block.text.numpy()).long()
    layers = {
        name: [torch.tensor(each.numpy(), requires_grad=each.requires_grad) for each in (x.weight, x.a, x.b)]
        for name, x in block.layers.items()
    }
    angles = torch.arange(EXAMPLE["TOKENS"])[:, None] * 10000.0 ** (-torch.arange(0, size, 2) / size)

    def project(name, x):
        weight, a, b = layers[name]
        return x @ (weight + EXAMPLE["ALPHA"] / EXAMPLE["RANK"] * b @ a).T

    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def turn(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    adapters = [each for _, *pair in layers.values() for each in pair]
    optimiser = torch.optim.AdamW(adapters, lr=3e-3)
    for _ in range(steps):
        x = table[text[:, :-1]]
        q, k, v = (project(name, norm(x)).unflatten(-1, (-1, size)).transpose(1, 2) for name in "qkv")
        mixed = functional.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)
        x = x + project("out", mixed.transpose(1, 2).flatten(2))
        x = x + project("down", functional.silu(project("gate", norm(x))) * project("up", norm(x)))
        loss = functional.cross_entropy(norm(x)[0] @ table.T, text[0, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


@pytest.mark.heavy
def test_it_follows_pytorch_step_for_step(device, monkeypatch):
    monkeypatch.setenv("SHADEGRAD_DEVICE", device.spec)
    block = EXAMPLE["Block"]()
    assert block.table.device is device
    theirs = list(pytorch_losses(__import__("torch"), block, 20))
    ours = list(EXAMPLE["train"](block))
    assert ours[-1] < ours[0] / 4
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
