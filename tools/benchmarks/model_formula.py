"""A random model's logits in NumPy, sharing no code with any contender, and the checks made with them."""

from collections.abc import Sequence

import numpy as np

from .data import Array, spread
from .random_model import LOGIT_DEVIATION, TABLE, RandomModel
from .workloads import softmax

CHECKED_TOKENS = 24
"""The start of a text depends on nothing after it, so it is checked without working out the rest."""
TOLERANCE = 1e-2
"""The NMSE of logits whose every matmul may round to 8 bits. An unrelated result has about 2."""
NEAR_TIE = LOGIT_DEVIATION / 2
"""How far below the best logit a greedy token may lie. One picked by chance is about 6 below."""


class ModelFormula:
    """In f32, since a layer of an 8B model takes 0.9 GB even so."""

    def __init__(self, model: RandomModel) -> None:
        self._model, self._table = model, model.matrix(TABLE)
        self._head = self._table if model.tied else model.matrix(model.head)
        self._layer = {part: model.matrix(part)[:] for part in model.projections}
        self.columns = spread(model.vocabulary, model.width)
        """The tokens whose logits are checked."""

    def logits(self, tokens: Sequence[int], columns: Array) -> Array:
        x = self._table[np.asarray(tokens)]
        for index in range(self._model.layers):
            block = f"blk.{index}."
            x = x + self._attention(block, self._norm(block + "attn_norm", x))
            normed = self._norm(block + "ffn_norm", x)
            gate, up = self._project("ffn_gate", normed), self._project("ffn_up", normed)
            x = x + self._project("ffn_down", gate / (1 + np.exp(-gate)) * up)
        return self._norm("output_norm", x) @ self._head[columns].T

    def fault_in_logits(self, tokens: Sequence[int], logits: Array) -> str:
        """What is wrong with these logits of `columns` for the first tokens, if anything."""
        wanted = self.logits(tokens[: len(logits)], self.columns)
        nmse = np.square(logits - wanted).sum() / np.square(wanted).sum()
        return "" if nmse <= TOLERANCE else f"the logits have an NMSE of {nmse:.1e}, above {TOLERANCE:.0e}"

    def fault_in_greedy_text(self, tokens: Sequence[int]) -> str:
        """Each token after the first should be the likeliest, or so close that rounding may prefer it."""
        tokens = tokens[: CHECKED_TOKENS + 1]
        logits = self.logits(tokens[:-1], np.concatenate([tokens[1:], self.columns]))
        behind = logits.max(-1) - logits.diagonal()
        if behind.max() <= NEAR_TIE:
            return ""
        return f"the logit of greedy token {behind.argmax() + 1} is {behind.max():.1f} below the best"

    def _attention(self, block: str, x: Array) -> Array:
        model, count = self._model, len(x)
        q, k, v = (
            self._project(f"attn_{name}", x).reshape(count, -1, model.head_size).swapaxes(0, 1)
            for name in "qkv"
        )
        if model.architecture == "qwen3":
            q, k = self._norm(block + "attn_q_norm", q), self._norm(block + "attn_k_norm", k)
        k, v = (each.repeat(model.heads // model.kv_heads, 0) for each in (k, v))
        scores = (self._rotated(q) @ self._rotated(k).conj().swapaxes(1, 2)).real * model.head_size**-0.5
        mixed = softmax(np.where(np.tri(count, dtype=bool), scores, -np.inf)) @ v
        return self._project("attn_output", mixed.swapaxes(0, 1).reshape(count, -1))

    def _rotated(self, heads: Array) -> Array:
        """RoPE, with each pair as one complex number."""
        model = self._model
        real, imaginary = (heads[..., ::2], heads[..., 1::2]) if model.interleaved else np.split(heads, 2, -1)
        frequencies = model.rope_base ** (-np.arange(0, model.head_size, 2) / model.head_size)
        return (real + 1j * imaginary) * np.exp(1j * np.outer(np.arange(heads.shape[1]), frequencies))

    def _project(self, part: str, x: Array) -> Array:
        return x.astype(np.float32) @ self._layer[part].T

    def _norm(self, name: str, x: Array) -> Array:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self._model.eps) * self._model.norm(name)
