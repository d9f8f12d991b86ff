"""Models with the shapes of real ones and random weights, which a host without a network can make.

All layers have the same matrices, each in memory of its own, so that a formula or a peer dequantises one
layer and not eight billion weights. The norms have random signs, which makes each layer another function.
"""

import math
import zlib
from dataclasses import dataclass

import gguf
import numpy as np

from .data import Array, Blocks, ggml_type

TABLE, HEAD = "token_embd", "output"
CONTROL_TOKENS = ("<unk>", "<s>", "</s>")
"""Their rows of the head are zero, so that greedy generation never stops early."""
LOGIT_DEVIATION = 2.0

F16_SCALES = {"q4_0": {0: 1.0}, "q8_0": {0: 1.0}, "q4_k": {0: 1.0, 2: 7.5}, "q6_k": {208: 1.0}}
"""Their offsets in a block, and their sizes in proportion. Q4_K's second one centres codes of 0 to 15."""
MEASURED_BLOCKS = 1024


def random_blocks(rng: np.random.Generator, rows: int, columns: int, dtype: str, deviation: float) -> Blocks:
    """Random codes under scales that give this standard deviation. No float is ever quantised."""
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]

    def draw(count: int, scale: float) -> Array:
        words = rng.bit_generator.random_raw(-(-count * size // 8))
        blocks = words.view(np.uint8)[: count * size].reshape(count, size)
        # Scales of both signs make the mean zero, whatever the mean of the codes.
        signs = rng.integers(0, 2, count, np.uint8)
        for offset, share in F16_SCALES[dtype].items():
            blocks.view(np.float16)[:, offset // 2] = np.float16([scale * share, -scale * share])[signs]
        return blocks

    at_scale_one = Blocks(draw(MEASURED_BLOCKS, 1), dtype)[:].std()
    return Blocks(draw(rows * columns // values, deviation / at_scale_one).reshape(rows, -1), dtype)


@dataclass(frozen=True)
class RandomModel:
    """Tensors have GGUF's names, less `.weight`, and its layout. They are the same in every process."""

    family: str
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    rope_base: float
    eps: float
    tied: bool
    head_size: int = 128
    dtype: str = "q4_0"

    @property
    def name(self) -> str:
        return f"{self.family} {self.dtype.upper()}"

    @property
    def head(self) -> str:
        return TABLE if self.tied else HEAD

    @property
    def interleaved(self) -> bool:
        """Whether RoPE rotates neighbours, and not the two halves of a head."""
        return self.architecture == "llama"

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.hidden, self.width),
            "ffn_up": (self.hidden, self.width),
            "ffn_down": (self.width, self.hidden),
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        layer = self.projections | dict.fromkeys(("attn_norm", "ffn_norm"), (self.width,))
        if self.architecture == "qwen3":
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
        return {
            **dict.fromkeys((TABLE, self.head), (self.vocabulary, self.width)),
            "output_norm": (self.width,),
            **{f"blk.{index}.{part}": shape for index in range(self.layers) for part, shape in layer.items()},
        }

    def type_of(self, part: str) -> str:
        """llama-quantize gives the head of a 4-bit model 6 bits."""
        return "q6_k" if part == self.head and self.dtype != "q8_0" else self.dtype

    def matrix(self, part: str) -> Blocks:
        """A projection of every layer, the embedding table or the head."""
        rows, columns = self.projections.get(part, (self.vocabulary, self.width))
        deviation = columns**-0.5 if part in self.projections else 1.0
        if part in ("attn_output", "ffn_down"):
            # All layers together add about as much as the embedding, so depth does not amplify rounding.
            deviation *= 2 / math.sqrt(self.layers)
        blocks = random_blocks(_seeded(part), rows, columns, self.type_of(part), deviation)
        if part == self.head:
            blocks.data[: len(CONTROL_TOKENS)] = 0
        return blocks

    def norm(self, name: str) -> Array:
        size = self.head_size if name.endswith(("q_norm", "k_norm")) else self.width
        gain = LOGIT_DEVIATION / math.sqrt(size) if name == "output_norm" else 1.0
        return _seeded(name).choice(np.float32([gain, -gain]), size)

    def tokens(self, count: int) -> Array:
        return _seeded("tokens").integers(len(CONTROL_TOKENS), self.vocabulary, count, np.int32)


def _seeded(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
