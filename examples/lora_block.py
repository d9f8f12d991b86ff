"""Trains a low-rank adapter on one transformer block whose weights stay in Q4_0.

    python examples/lora_block.py

The block learns to predict a fixed random text. Only the loss ever leaves the device.
"""

from collections.abc import Iterator

import numpy as np

import shadegrad as sg

VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 256, 128, 256, 4, 2, 32
TOKENS, RANK, ALPHA = 48, 8, 16
SHAPES = {
    "q": (HEADS * HEAD_SIZE, WIDTH),
    "k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "out": (WIDTH, HEADS * HEAD_SIZE),
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}


class Adapted:
    """A frozen weight, plus the trained low-rank update b @ a."""

    def __init__(self, rng: np.random.Generator, rows: int, cols: int) -> None:
        self.weight = sg.quantize(rng.normal(0, cols**-0.5, (rows, cols)), "q4_0")
        self.a = sg.tensor(rng.normal(0, cols**-0.5, (RANK, cols)), requires_grad=True)
        self.b = sg.zeros((rows, RANK), requires_grad=True)

    def __call__(self, x: sg.Tensor) -> sg.Tensor:
        return sg.linear(x, self.weight) + sg.linear(sg.linear(x, self.a) * (ALPHA / RANK), self.b)


class Block:
    def __init__(self, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.table = sg.quantize(rng.normal(0, 0.2, (VOCABULARY, WIDTH)), "q4_0")
        self.layers = {name: Adapted(rng, *shape) for name, shape in SHAPES.items()}
        self.text = sg.tensor(rng.integers(0, VOCABULARY, (1, TOKENS + 1)))
        self.positions = sg.tensor(np.arange(TOKENS))
        self.frequencies = sg.tensor(sg.rope_frequencies(HEAD_SIZE))

    def loss(self) -> sg.Tensor:
        layers = self.layers
        x = sg.embedding(self.text[:, :-1], self.table)

        normed = sg.rms_norm(x)
        q, k, v = (layers[name](normed).reshape(1, TOKENS, -1, HEAD_SIZE) for name in "qkv")
        q, k = (sg.rope(each, self.positions, self.frequencies) for each in (q, k))
        mixed = sg.attention(*(each.transpose(1, 2) for each in (q, k, v)), causal=True)
        x = x + layers["out"](mixed.transpose(1, 2).reshape(1, TOKENS, -1))

        normed = sg.rms_norm(x)
        x = x + layers["down"](sg.swiglu(layers["gate"](normed), layers["up"](normed)))
        return sg.linear_cross_entropy(sg.rms_norm(x), self.table, self.text[:, 1:])


def train(block: Block, steps: int = 20) -> Iterator[float]:
    adapters = [matrix for layer in block.layers.values() for matrix in (layer.a, layer.b)]
    optimiser = sg.optim.AdamW(adapters, lr=3e-3, max_grad_norm=1.0)
    for _ in range(steps):
        loss = block.loss()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    for step, value in enumerate(train(Block()), 1):
        print(f"step {step:2}  loss {value:.4f}")
