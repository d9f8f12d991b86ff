"""Each kind of work to time: its inputs, and a float64 formula that shares no code with any contender."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Inputs = dict[str, Array]

ROUNDED_TOLERANCE = 5e-4
"""The NMSE allowed where operands may be rounded to f16 or 8 bits; ggml's own tests allow the same."""


def normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True).astype(np.float64))
    return weights / weights.sum(-1, keepdims=True)


def stored_as(values: Array, dtype: str) -> Array:
    """f32 as it is, and a quantised type as ggml's blocks, so that everyone gets the same weights."""
    return gguf.quantize(values, gguf.GGMLQuantizationType[dtype.upper()])


def values_of(stored: Array, dtype: str) -> Array:
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype.upper()]).astype(np.float64)


class Workload(ABC):
    tolerance: ClassVar[float] = 1e-6

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def inputs(self, rng: np.random.Generator) -> Inputs: ...

    @abstractmethod
    def expected(self, inputs: Inputs) -> list[Array]: ...


@dataclass(frozen=True)
class AttentionShape(Workload):
    """f32 queries on f16 keys and values."""

    tolerance = ROUNDED_TOLERANCE
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int = 64
    causal: bool = False
    window: int | None = None
    sinks: bool = False
    mask_tensor: bool = False
    """Give ours a boolean tensor in place of the `causal` and `window` options."""

    @property
    def shape_name(self) -> str:
        options = {
            "causal": self.causal,
            f"window {self.window}": self.window,
            "as a tensor": self.mask_tensor,
            "sinks": self.sinks,
        }
        size = f"{self.heads}/{self.kv_heads}x{self.head_size} {self.queries}x{self.keys}"
        return " ".join([size, *(label for label, used in options.items() if used)])

    def inputs(self, rng: np.random.Generator) -> Inputs:
        inputs = {"q": normal(rng, 1, self.heads, self.queries, self.head_size)}
        for name in "kv":
            inputs[name] = normal(rng, 1, self.kv_heads, self.keys, self.head_size).astype(np.float16)
        if self.sinks:
            # Large enough to take a real share of each row, so that ignoring them fails the check.
            inputs["sinks"] = normal(rng, self.heads) + 4
        return inputs

    def visible(self, rows: slice = slice(None)) -> Array:
        distance = np.arange(self.keys - self.queries, self.keys)[rows, None] - np.arange(self.keys)
        if self.causal or self.window:
            return (distance >= 0) & (distance < (self.window or self.keys))
        return np.ones(distance.shape, bool)

    def weights(self, inputs: Inputs) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], Array]]:
        """An index into q, one into k and v, and the weights between them; in blocks, to bound memory."""
        block = 256
        for start in range(0, self.queries, block):
            rows = slice(start, start + block)
            visible = self.visible(rows)
            seen = np.flatnonzero(visible.any(0))
            columns = slice(seen[0], seen[-1] + 1)
            for head in range(self.heads):
                at_q, at_kv = (0, head, rows), (0, head // (self.heads // self.kv_heads), columns)
                scores = inputs["q"][at_q] @ inputs["k"][at_kv].T.astype(np.float64) * self.head_size**-0.5
                sink = np.full((len(scores), 1), inputs["sinks"][head] if self.sinks else -np.inf)
                logits = np.hstack([np.where(visible[:, columns], scores, -np.inf), sink])
                yield at_q, at_kv, softmax(logits)[:, :-1]


class Attention(AttentionShape):
    @property
    def name(self) -> str:
        return f"attention {self.shape_name}"

    def expected(self, inputs: Inputs) -> list[Array]:
        out = np.zeros(inputs["q"].shape)
        for at_q, at_kv, weights in self.weights(inputs):
            out[at_q] = weights @ inputs["v"][at_kv]
        return [out]


class AttentionBackward(AttentionShape):
    """The gradients of q, k and v."""

    @property
    def name(self) -> str:
        return f"attention_backward {self.shape_name}"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return super().inputs(rng) | {"grad": normal(rng, 1, self.heads, self.queries, self.head_size)}

    def expected(self, inputs: Inputs) -> list[Array]:
        q, k, v, grad = (inputs[name].astype(np.float64) for name in ("q", "k", "v", "grad"))
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for at_q, at_kv, weights in self.weights(inputs):
            d_weights = grad[at_q] @ v[at_kv].T
            d_weights -= (weights * d_weights).sum(-1, keepdims=True)
            d_scores = weights * d_weights * self.head_size**-0.5
            dq[at_q] = d_scores @ k[at_kv]
            dk[at_kv] += d_scores.T @ q[at_q]
            dv[at_kv] += weights.T @ grad[at_q]
        return [dq, dk, dv]


@dataclass(frozen=True)
class RowWise(Workload):
    op: ClassVar[str]
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.op} {self.rows}x{self.columns}"

    def random(self, rng: np.random.Generator, *names: str) -> Inputs:
        return {name: normal(rng, self.rows, self.columns) for name in names}


class Softmax(RowWise):
    op = "softmax"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return self.random(rng, "x")

    def expected(self, inputs: Inputs) -> list[Array]:
        return [softmax(inputs["x"])]


class CrossEntropyBackward(RowWise):
    """The gradient of the mean loss, with dense labels."""

    op = "cross_entropy_backward"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        inputs = self.random(rng, "logits", "labels")
        return inputs | {"labels": softmax(inputs["labels"]).astype(np.float32)}

    def expected(self, inputs: Inputs) -> list[Array]:
        return [(softmax(inputs["logits"]) - inputs["labels"]) / self.rows]


def gelu_and_slope(gate: Array) -> tuple[Array, Array]:
    """The tanh form."""
    x = gate.astype(np.float64)
    gain, cubic = np.sqrt(2 / np.pi), 0.044715
    tanh = np.tanh(gain * x * (1 + cubic * x * x))
    return x * (1 + tanh) / 2, (1 + tanh + x * (1 - tanh * tanh) * gain * (1 + 3 * cubic * x * x)) / 2


class Geglu(RowWise):
    op = "geglu"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return self.random(rng, "gate", "up")

    def expected(self, inputs: Inputs) -> list[Array]:
        return [gelu_and_slope(inputs["gate"])[0] * inputs["up"]]


class GegluBackward(RowWise):
    op = "geglu_backward"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return self.random(rng, "grad", "gate", "up")

    def expected(self, inputs: Inputs) -> list[Array]:
        gelu, slope = gelu_and_slope(inputs["gate"])
        return [slope * inputs["grad"] * inputs["up"], gelu * inputs["grad"]]


@dataclass(frozen=True)
class Product(Workload):
    """An [n, m] result, summed over k, of a `weight` of type `dtype` and an f32 `x`."""

    tolerance = ROUNDED_TOLERANCE
    op: ClassVar[str]
    n: int
    m: int
    k: int
    dtype: str = "f32"

    @property
    def name(self) -> str:
        return f"{self.op} {self.dtype} n={self.n} m={self.m} k={self.k}"


class Matmul(Product):
    op = "matmul"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return {"x": normal(rng, self.n, self.k), "weight": normal(rng, self.k, self.m)}

    def expected(self, inputs: Inputs) -> list[Array]:
        return [inputs["x"] @ inputs["weight"].astype(np.float64)]


class OutProd(Product):
    op = "out_prod"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return {
            "x": normal(rng, self.k, self.n),
            "weight": stored_as(normal(rng, self.k, self.m), self.dtype),
        }

    def expected(self, inputs: Inputs) -> list[Array]:
        return [inputs["x"].T @ values_of(inputs["weight"], self.dtype)]


class Linear(Product):
    op = "linear"

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return {
            "x": normal(rng, self.n, self.k),
            "weight": stored_as(normal(rng, self.m, self.k), self.dtype),
        }

    def expected(self, inputs: Inputs) -> list[Array]:
        return [inputs["x"] @ values_of(inputs["weight"], self.dtype).T]
