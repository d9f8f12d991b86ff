"""Times forward and backward through the PyTorch bridge, on resident tensors, and in PyTorch on the CPU."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import shadegrad as sg
import shadegrad.torch as sgt

Step = Callable[[], object]
Row = tuple[str, int, Step, Step, Step]
"""A name, the bytes that the bridge copies, and the three ways to do the work."""


def through_torch(function: Callable[..., Any], inputs: Sequence[torch.Tensor], grad: torch.Tensor) -> Step:
    leaves = [each.clone().requires_grad_() for each in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def resident(function: Callable[..., Any], inputs: Sequence[torch.Tensor], grad: torch.Tensor) -> Step:
    leaves, seed = [sgt.from_torch(each).requires_grad_() for each in inputs], sgt.from_torch(grad)

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        function(*leaves).backward(seed)
        seed.device.synchronize()

    return step


def attention(tokens: int, heads: int = 8, size: int = 64) -> Row:
    *inputs, grad = torch.randn(4, 1, heads, tokens, size)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return (
        f"causal attention, {heads} x {tokens} x {size}",
        12 * grad.nbytes + 2 * 4 * heads * tokens,
        through_torch(lambda *qkv: sgt.attention(*qkv, causal=True), inputs, grad),
        resident(lambda *qkv: sg.attention(*qkv, causal=True), inputs, grad),
        through_torch(lambda *qkv: sdpa(*qkv, is_causal=True), inputs, grad),
    )


def linear(tokens: int, width: int) -> Row:
    plain = torch.nn.Linear(width, width, bias=False).requires_grad_(False)
    layer, (x, grad) = sgt.Linear.from_linear(plain, "q4_0"), torch.randn(2, tokens, width)
    return (
        f"q4_0 Linear, {tokens} x {width} x {width}",
        4 * x.nbytes,
        through_torch(layer, [x], grad),
        resident(lambda x: sg.linear(x, layer.weight), [x], grad),
        through_torch(plain, [x], grad),
    )


def median_milliseconds(steps: Sequence[Step], rounds: int) -> list[float]:
    """The steps take turns, after one round that compiles."""
    times = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--width", type=int, default=2048)
    options = parser.parse_args()
    print(f"{sg.device().name}; PyTorch {torch.__version__} on {torch.get_num_threads()} threads\n")
    print("| Forward and backward | MB copied | Bridge, ms | Resident, ms | PyTorch CPU f32, ms |")
    print("| --- | --- | --- | --- | --- |")
    for make in (attention, lambda tokens: linear(tokens, options.width)):
        for name, copied, *steps in map(make, options.tokens):
            times = " | ".join(f"{each:.1f}" for each in median_milliseconds(steps, options.rounds))
            print(f"| {name} | {copied / 1e6:.1f} | {times} |")


if __name__ == "__main__":
    main()
