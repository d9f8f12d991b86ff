"""Each kind of work to time: its inputs, and a float64 formula that shares no code with any contender."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .data import Array, Inputs, chosen_experts, normal, spread

ROUNDED_TOLERANCE = 5e-4
"""The NMSE allowed where operands may be rounded to f16 or 8 bits; ggml's own tests allow the same."""


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True).astype(np.float64))
    return weights / weights.sum(-1, keepdims=True)


class Workload(ABC):
    tolerance: ClassVar[float] = 1e-6
    inference: ClassVar[bool] = True
    """Whether generation runs it, and so under `no_grad`, where activations may be rounded to 8 bits."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Inputs: ...

    @abstractmethod
    def expected(self, inputs: Inputs) -> list[Array]:
        """What `sample` should give for each result."""

    def sample(self, result: Array) -> Array:
        """The part of a result that is checked."""
        return result

    def inputs(self) -> Inputs:
        """The same in every process."""
        return self.draw(np.random.default_rng(0))

    def least_bytes(self, inputs: Inputs) -> int:
        """At most what the inputs and the results take, and not far below."""
        return sum(array.nbytes for array in inputs.values())


@dataclass(frozen=True)
class AttentionShape(Workload):
    """On f16 keys and values."""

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
    activation: str = "f32"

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

    def draw(self, rng: np.random.Generator) -> Inputs:
        inputs = {"q": normal(rng, 1, self.heads, self.queries, self.head_size, dtype=self.activation)}
        for name in "kv":
            inputs[name] = normal(rng, 1, self.kv_heads, self.keys, self.head_size, dtype="f16")
        if self.sinks:
            # Large enough to take a real share of each row, so that ignoring them fails the check.
            inputs["sinks"] = normal(rng, self.heads) + 4
        return inputs

    def mask(self, visible: Any = True, hidden: Any = False) -> Array:
        """[queries, keys], as a view that takes no memory to speak of."""
        distance = np.arange(self.keys - 1, -self.queries, -1)
        seen = (distance >= 0) & (distance < (self.window or self.keys)) | (not (self.causal or self.window))
        return sliding_window_view(np.where(seen, visible, hidden), self.keys)[::-1]

    def weights(self, inputs: Inputs, queries: Array) -> Iterator[tuple[Any, Any, Array]]:
        """An index into q, one into k and v, and the weights between them; in blocks, to bound memory."""
        group = self.heads // self.kv_heads
        for rows in np.array_split(queries, -(-len(queries) // 256)):
            visible = self.mask()[rows]
            seen = np.flatnonzero(visible.any(0))
            columns = slice(seen[0], seen[-1] + 1)
            for head in range(self.heads):
                at_q, at_kv = (0, head, rows), (0, head // group, columns)
                if head % group == 0:
                    keys = inputs["k"][at_kv].T.astype(np.float64)
                scores = inputs["q"][at_q] @ keys * self.head_size**-0.5
                sink = np.full((len(scores), 1), inputs["sinks"][head] if self.sinks else -np.inf)
                logits = np.hstack([np.where(visible[:, columns], scores, -np.inf), sink])
                yield at_q, at_kv, softmax(logits)[:, :-1]


class Attention(AttentionShape):
    @property
    def name(self) -> str:
        return f"attention {self.shape_name}"

    @property
    def _checked(self) -> Array:
        return spread(self.queries, self.heads * self.keys)

    def heads_first(self, result: Array) -> Array:
        """From a peer's result, in which the heads of one query are neighbours."""
        return result.reshape(1, self.queries, self.heads, -1).swapaxes(1, 2)

    def sample(self, result: Array) -> Array:
        return result[:, :, self._checked]

    def expected(self, inputs: Inputs) -> list[Array]:
        checked = self._checked
        out = np.zeros((1, self.heads, len(checked), self.head_size))
        for (_, head, rows), at_kv, weights in self.weights(inputs, checked):
            out[0, head, checked.searchsorted(rows)] = weights @ inputs["v"][at_kv].astype(np.float64)
        return [out]


class AttentionBackward(AttentionShape):
    """The gradients of q, k and v."""

    inference = False

    @property
    def name(self) -> str:
        return f"attention_backward {self.shape_name}"

    def draw(self, rng: np.random.Generator) -> Inputs:
        return super().draw(rng) | {"grad": normal(rng, 1, self.heads, self.queries, self.head_size)}

    def expected(self, inputs: Inputs) -> list[Array]:
        q, k, v, grad = (inputs[name].astype(np.float64) for name in ("q", "k", "v", "grad"))
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for at_q, at_kv, weights in self.weights(inputs, np.arange(self.queries)):
            d_weights = grad[at_q] @ v[at_kv].T
            d_weights -= (weights * d_weights).sum(-1, keepdims=True)
            d_scores = weights * d_weights * self.head_size**-0.5
            dq[at_q] = d_scores @ k[at_kv]
            dk[at_kv] += d_scores.T @ q[at_q]
            dv[at_kv] += weights.T @ grad[at_q]
        return [dq, dk, dv]


@dataclass(frozen=True)
class Product(Workload):
    """An [n, m] result, summed over k, of an `x` and a `weight` of type `dtype`."""

    tolerance = ROUNDED_TOLERANCE
    op: ClassVar[str]
    n: int
    m: int
    k: int
    dtype: str = "f32"
    activation: str = "f32"

    @property
    def name(self) -> str:
        return f"{self.op} {self.dtype} n={self.n} m={self.m} k={self.k}"

    @property
    def _rows(self) -> Array:
        return spread(self.n, self.k)

    @property
    def _columns(self) -> Array:
        return spread(self.m, self.k)

    def sample(self, result: Array) -> Array:
        return result.reshape(self.n, -1, self.m)[self._rows][..., self._columns]

    def least_bytes(self, inputs: Inputs) -> int:
        return super().least_bytes(inputs) + self.n * self.m * inputs["x"].itemsize

    def _operands(self, rng: np.random.Generator, x: tuple[int, ...], weight: tuple[int, ...]) -> Inputs:
        return {"x": normal(rng, *x, dtype=self.activation), "weight": normal(rng, *weight, dtype=self.dtype)}

    def _product(self, x: Array, checked_weights: Array) -> list[Array]:
        return [(x[self._rows] @ checked_weights.astype(np.float64))[:, None]]


class Matmul(Product):
    op = "matmul"

    def draw(self, rng: np.random.Generator) -> Inputs:
        return self._operands(rng, (self.n, self.k), (self.k, self.m))

    def expected(self, inputs: Inputs) -> list[Array]:
        return self._product(inputs["x"], inputs["weight"][:, self._columns])


class OutProd(Product):
    op = "out_prod"
    inference = False

    def draw(self, rng: np.random.Generator) -> Inputs:
        return self._operands(rng, (self.k, self.n), (self.k, self.m))

    def expected(self, inputs: Inputs) -> list[Array]:
        return self._product(inputs["x"].T, inputs["weight"][:][:, self._columns])


class Linear(Product):
    op = "linear"

    def draw(self, rng: np.random.Generator) -> Inputs:
        return self._operands(rng, (self.n, self.k), (self.m, self.k))

    def expected(self, inputs: Inputs) -> list[Array]:
        return self._product(inputs["x"], inputs["weight"][self._columns].T)


class LinearId(Product):
    op = "linear_id"
    experts, used = 8, 2

    @property
    def name(self) -> str:
        return f"{super().name}, {self.used} of {self.experts} experts"

    @property
    def _columns(self) -> Array:
        return spread(self.m, self.k * self.experts)

    def draw(self, rng: np.random.Generator) -> Inputs:
        operands = self._operands(rng, (self.n, 1, self.k), (self.experts, self.m, self.k))
        return operands | {"ids": chosen_experts(rng, self.n, self.experts, self.used)}

    def expected(self, inputs: Inputs) -> list[Array]:
        weights = inputs["weight"][:, self._columns].astype(np.float64)
        by_expert = inputs["x"][self._rows, 0] @ weights.swapaxes(1, 2)
        return [by_expert[inputs["ids"][self._rows], np.arange(by_expert.shape[1])[:, None]]]


@dataclass(frozen=True)
class Chain(Workload):
    """A captured plan of tiny additions, one dispatch each, each waiting for the last."""

    length: int

    @property
    def name(self) -> str:
        return f"a chain of {self.length} additions"

    def draw(self, rng: np.random.Generator) -> Inputs:
        return {"x": normal(rng, 64), "step": normal(rng, 64)}

    def expected(self, inputs: Inputs) -> list[Array]:
        return [inputs["x"] + self.length * inputs["step"].astype(np.float64)]
