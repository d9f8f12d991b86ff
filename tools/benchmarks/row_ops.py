"""The ops that treat each row on its own, as a table of float64 formulas.

A formula's parameters name its inputs, which each contender gets in the same order.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .data import Array, Blocks, Inputs, chosen_experts, normal, spread
from .workloads import Workload, softmax

EPS = 1e-6
HEAD = 128
ROPE_BASE = 10000
TOP = 8
LR, BETAS, DECAY = 0.1, (0.9, 0.999), 0.1
"""AdamW's; large, so that one step shows in the result."""
SHARED = ("weight", "bias", "table")
"""The inputs that have no row for each of the result's."""


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu_and_slope(x: Array) -> tuple[Array, Array]:
    gain, cubic = np.sqrt(2 / np.pi), 0.044715
    tanh = np.tanh(gain * x * (1 + cubic * x * x))
    return x * (1 + tanh) / 2, (1 + tanh + x * (1 - tanh * tanh) * gain * (1 + 3 * cubic * x * x)) / 2


def _geglu_backward(grad: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    gelu, slope = _gelu_and_slope(gate)
    return slope * grad * up, gelu * grad


def _swiglu_oai(gate: Array, up: Array) -> Array:
    gate = np.minimum(gate, 7)
    return gate * _sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


def _rms(x: Array) -> Array:
    return np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def _rope(heads: Array, positions: Array) -> Array:
    angles = positions[:, None, None] * float(ROPE_BASE) ** (-np.arange(0, HEAD, 2) / HEAD)
    turned = (heads[..., : HEAD // 2] + 1j * heads[..., HEAD // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


FORMULAS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "softmax": lambda x: softmax(x),
    "softmax_backward": lambda grad, shares: shares * (grad - (shares * grad).sum(-1, keepdims=True)),
    "cross_entropy": lambda logits, classes: -np.log(softmax(logits)[np.arange(len(logits)), classes]),
    "cross_entropy_backward": lambda logits, shares: softmax(logits) - shares,
    "rms_norm": lambda x, weight: x / _rms(x) * weight,
    "rms_norm_backward": lambda grad, x: (grad - x * (grad * x).mean(-1)[:, None] / _rms(x) ** 2) / _rms(x),
    "rope": _rope,
    "rope_backward": lambda heads, positions: _rope(heads, -positions),
    "geglu": lambda gate, up: _gelu_and_slope(gate)[0] * up,
    "geglu_erf": lambda gate, up: gate * (1 + np.vectorize(math.erf)(gate / np.sqrt(2))) / 2 * up,
    "geglu_quick": lambda gate, up: gate * _sigmoid(1.702 * gate) * up,
    "geglu_backward": _geglu_backward,
    "swiglu": lambda gate, up: gate * _sigmoid(gate) * up,
    "swiglu_oai": _swiglu_oai,
    "add_id": lambda slots, bias, experts: slots + bias[experts],
    "embedding": lambda ids, table: table[ids],
    "write_cache": lambda cache, x, places: x,
    # The first step, in which the moments cancel to the gradient's sign.
    "adamw": lambda x, grad: x * (1 - LR * DECAY) - LR * grad / (np.abs(grad) + EPS),
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "argmax": lambda x: x.argmax(-1),
    "top_k": lambda x: np.sort(x.argsort()[:, -TOP:]),
    "astype_f16": lambda x: x,
    "concatenate": lambda x, y: np.hstack([x, y]),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, positive: x / positive,
    "scale": lambda x: x * 2.5,
    "square": lambda x: x * x,
    "clip": lambda x: x.clip(-1, 1),
    "exp": lambda x: np.exp(x),
    "log": lambda positive: np.log(positive),
    "sqrt": lambda positive: np.sqrt(positive),
    "tanh": lambda x: np.tanh(x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: _gelu_and_slope(x)[0],
    "relu": lambda x: np.maximum(x, 0),
    "abs": lambda x: np.abs(x),
}


@dataclass(frozen=True)
class Rows(Workload):
    op: str
    rows: int
    columns: int
    dtype: str = "f32"
    """Of an embedding's table."""

    @property
    def name(self) -> str:
        return f"{self.op}{'' if self.dtype == 'f32' else ' ' + self.dtype} {self.rows}x{self.columns}"

    @property
    def inference(self) -> bool:
        return not (self.op.endswith("_backward") or self.op in ("cross_entropy", "adamw"))

    @property
    def _checked(self) -> Array:
        return spread(self.rows, 2 * self.columns)

    def draw(self, rng: np.random.Generator) -> Inputs:
        return {name: self._input(name, rng) for name in inspect.signature(FORMULAS[self.op]).parameters}

    def _input(self, name: str, rng: np.random.Generator) -> Array | Blocks:
        rows, columns = self.rows, self.columns
        match name:
            case "positive" | "shares":
                values = normal(rng, rows, columns)
                np.exp(values, out=values)
                if name == "shares":
                    values /= values.sum(-1, keepdims=True)
                return values
            case "classes" | "ids":
                return rng.integers(0, columns if name == "classes" else rows, rows, np.int32)
            case "positions":
                # Further on, an f32 angle is too coarse for the tolerance.
                return np.arange(rows, dtype=np.int32) % 512
            case "places":
                return np.arange(rows, dtype=np.int32)
            case "experts":
                return chosen_experts(rng, rows, 32, 4)
            case "table" | "cache":
                return normal(rng, rows, columns, dtype=self.dtype if name == "table" else "f16")
        shapes = {
            "weight": (columns,),
            "bias": (32, columns),
            "slots": (rows, 4, columns),
            "heads": (rows, columns // HEAD, HEAD),
        }
        return normal(rng, *shapes.get(name, (rows, columns)))

    def sample(self, result: Array) -> Array:
        rows = result.reshape(self.rows, -1)[self._checked]
        # ggml gives them in no particular order.
        return np.sort(rows) if self.op == "top_k" else rows

    def expected(self, inputs: Inputs) -> list[Array]:
        checked = self._checked

        def operand(name: str) -> Array | Blocks:
            if name in SHARED:
                return inputs[name]
            rows = inputs[name][checked]
            return rows.astype(np.float64) if rows.dtype.kind == "f" else rows

        results = FORMULAS[self.op](*map(operand, inputs))
        if self.op == "cross_entropy_backward":
            # The loss is a mean over all the rows, checked or not.
            results /= self.rows
        results = results if isinstance(results, tuple) else [results]
        return [result.reshape(len(checked), -1).astype(np.float64) for result in results]
