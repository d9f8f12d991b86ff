"""Counts a Llama layer's dispatches, barriers and traffic from its plans, under a GPU's profile."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.executable import Executable
from shadegrad.core.limits import Limits
from shadegrad.core.profiles import PROFILES
from shadegrad.models.adapters.lora import Lora, LoraWeights
from shadegrad.models.decoder import Decoder
from shadegrad.models.description import Description
from shadegrad.models.layers.attention import Attention
from shadegrad.models.layers.block import Block
from shadegrad.models.layers.mlp import Mlp
from shadegrad.models.layers.rope import Rope
from shadegrad.models.layers.step import Capacity, Step
from shadegrad.models.session import Session
from shadegrad.runtime.capture.tracing import trace
from shadegrad.runtime.device import planning_device
from shadegrad.runtime.executors.dry import dry_run
from shadegrad.runtime.tensor import empty

NVIDIA = PROFILES["nvidia"]
UNFUSED = NVIDIA.without("fusion")


class Llama(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: int
    dtype: str = "q4_0"
    finer: str = ""
    """The type of v, down and the head, if it differs, as in Q4_K_M."""

    def projections(self) -> dict[str, tuple[int, int]]:
        width, hidden, kv = self.width, self.hidden, self.width // self.heads * self.kv_heads
        attention = {"q": width, "k": kv, "v": kv, "output": width}
        shapes = {f"attn_{name}": (rows, width) for name, rows in attention.items()}
        shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        return {f"blk.{index}.{name}": shapes[name] for index in range(self.layers) for name in shapes}

    def decoder(self, device: sg.Device) -> Decoder:
        """For a dry run: its weights are never written."""
        shapes = self.projections() | dict.fromkeys(("token_embd", "output"), (self.vocabulary, self.width))
        weights = {}
        for name, shape in shapes.items():
            finer = self.finer and name.rpartition(".")[2] in ("attn_v", "ffn_down", "output")
            weights[f"{name}.weight"] = empty(device, shape, as_dtype(self.finer if finer else self.dtype))
        norms = [f"blk.{index}.{name}" for index in range(self.layers) for name in ("attn", "ffn")]
        weights |= {
            f"{name}_norm.weight": sg.ones((self.width,), device=device) for name in (*norms, "output")
        }
        size = self.width // self.heads
        rope = Rope(tuple(sg.rope_frequencies(size)), interleaved=True)
        mixer = Attention(
            heads=self.heads, kv_heads=self.kv_heads, head_size=size, scale=size**-0.5, rope=rope
        )
        description = Description(
            architecture="llama",
            vocabulary=self.vocabulary,
            width=self.width,
            context=1 << 17,
            norm_eps=1e-5,
            blocks=(Block(mixer=mixer, feed_forward=Mlp(hidden=self.hidden)),) * self.layers,
        )
        return Decoder(description, weights)

    def lora(self, device: sg.Device, rank: int = 16) -> Lora:
        matrices = {
            name: (np.zeros((rank, cols), np.float32), np.zeros((rows, rank), np.float32))
            for name, (rows, cols) in self.projections().items()
        }
        return Lora(LoraWeights(2.0 * rank, matrices), device, trainable=True)


LLAMA_8B = Llama(4096, 14336, 32, 8, 128256, 32)
SMOLLM2 = Llama(576, 1536, 9, 3, 49152, 30)


class Counts(NamedTuple):
    dispatches: int
    barriers: int
    moved: float
    """Bytes."""


def decode_step(model: Llama, limits: Limits, precision: str = "fast", context: int = 4096) -> Executable:
    with dry_run(), sg.no_grad(), sg.precision(precision):
        decoder = model.decoder(device := planning_device(limits))
        session = Session(decoder, Capacity(context, 1, "f16"))

        def step(token: sg.Tensor) -> sg.Tensor:
            return decoder.logits(session.advance(token))

        return trace(step, sg.zeros((1, 1), "i32", device)).executable


def lora_step(model: Llama, limits: Limits, precision: str = "fast", tokens: int = 2048) -> Executable:
    """Forward and backward, with rank 16 on all modules and no recomputation."""
    with dry_run(), sg.precision(precision):
        decoder = model.decoder(device := planning_device(limits))
        decoder.adapter = lora = model.lora(device)
        lora.parameters.grad = sg.zeros(lora.parameters.shape, device=device)

        def step(rows: sg.Tensor) -> None:
            ids, targets, positions = rows
            hidden = decoder.hidden(ids, Step(positions, tokens))
            sg.linear_cross_entropy(hidden, decoder.head, targets).backward()

        return trace(step, sg.zeros((3, 1, tokens), "i32", device)).executable


Planned = Callable[[Llama, Limits, str], Executable]


def per_layer(step: Planned, model: Llama, limits: Limits = NVIDIA, precision: str = "fast") -> Counts:
    """What a third layer adds to two. The first needs no gradient of its input."""
    two, three = (step(model._replace(layers=layers), limits, precision) for layers in (2, 3))
    return Counts(three.dispatches - two.dispatches, three.barriers - two.barriers, three.moved - two.moved)


_ONE_TOKEN = Counts(10, 9, 0)
CASES: dict[str, tuple[Planned, Llama, Counts]] = {
    "Llama 8B Q4_0, one token": (decode_step, LLAMA_8B, _ONE_TOKEN),
    "Llama 8B Q4_K_M, one token": (decode_step, LLAMA_8B._replace(dtype="q4_k", finer="q6_k"), _ONE_TOKEN),
    "SmolLM2-135M Q8_0, one token": (decode_step, SMOLLM2._replace(dtype="q8_0"), _ONE_TOKEN),
    "Llama 8B Q4_0, LoRA on 2,048 tokens": (lora_step, LLAMA_8B, Counts(75, 0, 4.5e9)),
}
"""Each with its targets, where 0 stands for none."""


if __name__ == "__main__":
    for title, (each_step, shaped, _) in CASES.items():
        dispatches, barriers, moved = per_layer(each_step, shaped)
        print(f"{title}: {dispatches} dispatches, {barriers} barriers and {moved / 1e9:.3f} GB a layer")
        if "-v" in sys.argv:
            for command in each_step(shaped._replace(layers=2), NVIDIA, "fast").commands:
                op, kernel, _, traffic = command.label
                mark = "|" if command.barrier else " "
                print(f"  {mark} {op:28} {kernel:36} {command.groups:7} groups {traffic / 1e6:9.2f} MB")
