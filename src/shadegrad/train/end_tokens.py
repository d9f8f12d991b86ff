"""Finds end tokens that no adapter can teach a model to choose."""

from collections.abc import Iterator, Sequence

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import Source
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.runtime import host

_NEAR = 0.1
"""Of the median row's length. `<|im_end|>` is 0.015 from spare tokens in SmolLM2-135M, and 0.145 in its
Instruct model, which stops well. Quantising moves such rows further apart."""
_PIECE = 1 << 20
"""Elements of the head that are converted at once."""


def unlearnable_ends(source: Source, tokenizer: Tokenizer, rows: Array) -> Iterator[str]:
    """A warning for each end token among the targets whose row in the head other tokens share.

    The head is frozen, so tokens with equal rows get equal logits whatever the adapter learns.
    """
    ends = [token for token in sorted(tokenizer.stop_tokens) if (rows[:, 1] == token).any()]
    if not ends:
        return
    head = source.tensors.get("output.weight") or source.tensors["token_embd.weight"]
    for token, near in zip(ends, _near_rows(head, ends), strict=True):
        # Another end token would stop the answer just as well.
        if spare := [int(each) for each in np.flatnonzero(near) if each not in tokenizer.stop_tokens]:
            sharing, example = int(near.sum()), f"{tokenizer.decode(spare[:1])!r} (id {spare[0]})"
            yield (
                f"warning: the end token {tokenizer.decode([token])} (id {token}) has the same row in the "
                f"frozen head, or nearly, as {sharing - 1:,} other token{'s' * (sharing > 2)}, such as "
                f"{example}. Its probability can hardly pass 1/{sharing}, so the adapter may never stop. "
                "Train a model that has learned this token, such as the instruct one, or give a chat "
                "template that ends turns with a token that this model knows"
            )


def _near_rows(head: Stored, tokens: Sequence[int]) -> Array:
    """[tokens, vocabulary]: which rows are close to each token's, its own included."""
    stored, (vocabulary, width) = head.read(), head.shape

    def floats(piece: Array) -> Array:
        values = host.dequantize(piece, head.dtype) if head.dtype.quantized else piece
        return values.astype(np.float32).reshape(-1, width)

    own, step = floats(stored[list(tokens)]), max(_PIECE // width, 1)
    lengths, distances = np.empty(vocabulary), np.empty((len(tokens), vocabulary), np.float32)
    for first in range(0, vocabulary, step):
        piece = floats(stored[first : first + step])
        lengths[first : first + step] = np.linalg.norm(piece, axis=1)
        for distance, row in zip(distances, own, strict=True):
            distance[first : first + step] = np.linalg.norm(piece - row, axis=1)
    near: Array = distances <= _NEAR * np.median(lengths)
    return near
