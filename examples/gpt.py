"""Trains a small GPT on the characters of a text, saves it, and lets it write.

    python examples/gpt.py [TEXT_FILE] [--steps N] [--output FILE]

Without a file it makes up some sums. A whole step, with its dropout masks, is one captured plan.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shadegrad as sg

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 2, 2, 64, 32, 8
RATE, DECAY = 3e-3, 0.1
LINEARS = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
"""Each block's matrices, with their outputs and inputs as multiples of WIDTH."""
Weights = dict[str, sg.Tensor]


def initial_weights(vocabulary: int) -> Weights:
    weights = {"tokens": sg.randn((vocabulary, WIDTH)) * 0.02, "positions": sg.randn((CONTEXT, WIDTH)) * 0.02}
    for layer in range(LAYERS):
        for name, (outputs, inputs) in LINEARS.items():
            weights[f"{layer}.{name}.weight"] = sg.randn((outputs * WIDTH, inputs * WIDTH)) * 0.02
            weights[f"{layer}.{name}.bias"] = sg.zeros(outputs * WIDTH)
    for name in [*(f"{layer}.norm{i}" for layer in range(LAYERS) for i in (1, 2)), "norm"]:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = sg.ones(WIDTH), sg.zeros(WIDTH)
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def logits(weights: Weights, ids: sg.Tensor, dropout: float = 0.0) -> sg.Tensor:
    def linear(name: str, x: sg.Tensor) -> sg.Tensor:
        return sg.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: sg.Tensor) -> sg.Tensor:
        return sg.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = sg.dropout(weights["tokens"][ids] + weights["positions"][: ids.shape[1]], dropout)
    for layer in range(LAYERS):
        qkv = linear(f"{layer}.qkv", norm(f"{layer}.norm1", x))
        q, k, v = (each.reshape(*ids.shape, HEADS, -1).transpose(1, 2) for each in sg.split(qkv, 3, axis=-1))
        mixed = sg.attention(q, k, v, causal=True, dropout=dropout).transpose(1, 2).flatten(2)
        x = x + sg.dropout(linear(f"{layer}.out", mixed), dropout)
        hidden = sg.gelu(linear(f"{layer}.up", norm(f"{layer}.norm2", x)))
        x = x + sg.dropout(linear(f"{layer}.down", hidden), dropout)
    return sg.linear(norm("norm", x), weights["tokens"])


def batches(ids: np.ndarray, steps: int) -> Iterator[tuple[np.ndarray, float]]:
    """Each step's windows of the text, and its learning rate."""
    starts = np.random.default_rng(0).integers(0, len(ids) - CONTEXT, (steps, BATCH, 1))
    for step in range(steps):
        yield ids[starts[step] + np.arange(CONTEXT + 1)], RATE * (1 + math.cos(math.pi * step / steps)) / 2


def train(weights: Weights, ids: np.ndarray, steps: int, dropout: float = 0.1) -> Iterator[float]:
    matrices, vectors = ([each for each in weights.values() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0.0}]
    optimiser = sg.optim.AdamW(groups, betas=(0.9, 0.95), max_grad_norm=1.0)

    def step(batch: sg.Tensor) -> sg.Tensor:
        loss = sg.cross_entropy(logits(weights, batch[:, :-1], dropout), batch[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    plan = sg.capture(step, sg.zeros((BATCH, CONTEXT + 1), "i32"))
    for batch, rate in batches(ids, steps):
        for group in optimiser.param_groups:
            group["lr"] = rate
        yield plan(batch).item()


@sg.no_grad()
def generate(weights: Weights, prompt: np.ndarray, count: int) -> list[int]:
    """`prompt` has CONTEXT tokens, and the window slides on from there."""
    plan = sg.capture(lambda window: sg.sample(logits(weights, window)[:, -1], sg.rand(1)), prompt[None])
    tokens = prompt.tolist()
    for _ in range(count):
        tokens.append(plan([tokens[-CONTEXT:]]).item())
    return tokens


def made_up_text() -> str:
    return "".join(f"{a} + {b} = {a + b}\n" for a, b in np.random.default_rng(0).integers(0, 5, (2000, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT on the characters of a text.")
    parser.add_argument("file", nargs="?", type=Path, help="a text in UTF-8")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", default="gpt.safetensors")
    args = parser.parse_args()
    text = args.file.read_text("utf-8-sig") if args.file else made_up_text()
    if len(text) <= CONTEXT:
        parser.error(f"the text must be longer than {CONTEXT} characters")
    alphabet, ids = np.unique([*map(ord, text)], return_inverse=True)

    sg.seed(0)
    weights = initial_weights(len(alphabet))
    for step, loss in enumerate(train(weights, ids, args.steps), 1):
        if step % 10 == 0:
            print(f"step {step:4}  loss {loss:.4f}")
    sg.save(args.output, weights, {"alphabet": "".join(map(chr, alphabet))})
    print("".join(map(chr, alphabet[generate(sg.load(args.output), ids[:CONTEXT], 100)])))


if __name__ == "__main__":
    main()
