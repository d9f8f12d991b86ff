"""Whether a run can teach its model to stop, and a start for the head's adapter that does so quickly."""

from collections.abc import Iterator, Sequence

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.models.adapters.lora import EMBEDDING, HEAD, LoraWeights
from shadegrad.models.adapters.token_rows import float_rows, is_tied, token_matrix
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.opening import Source
from shadegrad.models.tokenizer import Tokenizer, codec_of
from shadegrad.models.turn_end import markers

_NEAR = 0.1
"""Of the median row's length. `<|im_end|>` is 0.015 from spare tokens in SmolLM2-135M, and 0.145 in its
Instruct model, which stops well. Quantising moves such rows further apart."""
_SAMPLE, _STRETCHES = 2048, 16
_FIRST_VALUES = 256
"""A whole number of blocks in every quantised type."""
_GAIN = 16
"""Over the root of the width, a chat token's entry of b. At the default rate, a step then moves its logit by
some tenths."""


def _chat_tokens(tokenizer: Tokenizer, rows: Array) -> list[int]:
    """The special tokens and tags among the targets: those that stop first, then the most frequent."""
    tags = markers(tokenizer) | tokenizer.stop_tokens
    tokens, counts = (each.tolist() for each in np.unique(rows[:, 1], return_counts=True))
    ranked = sorted(
        (x not in tokenizer.stop_tokens, -count, x) for x, count in zip(tokens, counts, strict=True)
    )
    return [token for *_, token in ranked if token in tags]


def with_chat_ranks(start: LoraWeights, tokenizer: Tokenizer, rows: Array) -> LoraWeights:
    """A new adapter in whose head each chat token has a rank of its own, as far as half the ranks go.

    Such a rank starts with a zero row of a, and a column of b that holds only that token. The row then
    learns the token's whole row of the head. From the usual start, a step would move only `rank` small
    numbers for each token, and a larger a would as quickly push down every word that the data lacks.
    """
    if HEAD not in start.matrices:
        return start
    a, b = (each.copy() for each in start.matrices[HEAD])
    rank, width = a.shape
    for own, token in enumerate(_chat_tokens(tokenizer, rows)[: max(rank // 2, 1)]):
        a[own], b[token, own] = 0, _GAIN / width**0.5
    return start._replace(matrices={**start.matrices, HEAD: (a, b)})


def head_warnings(
    source: Source, tokenizer: Tokenizer, rows: Array, start: LoraWeights, given_template: bool = False
) -> Iterator[str]:
    """The markers of a `given_template` may be plain text to this tokenizer, so its turns do not show."""
    ends = [token for token in sorted(tokenizer.stop_tokens) if (rows[:, 1] == token).any()]
    if not ends and tokenizer.stop_tokens and (given_template or _has_turns(tokenizer, rows)):
        known = " or ".join(tokenizer.decode([each]) for each in sorted(tokenizer.stop_tokens)[:4])
        yield (
            "warning: no example teaches a token that stops generation, so the adapter may never stop. "
            f"Give a chat template that ends turns with {known}, and a context that holds whole examples"
        )
    elif ends and HEAD not in start.matrices:
        yield from _unlearnable(source, tokenizer, ends)
    adapted = [name for name in (HEAD, EMBEDDING) if name in start.matrices]
    if adapted and is_tied(source) and not source.hparams.gguf_needs_head:
        yield (
            f"note: the head of {source.name} is tied to its embedding, and on such a base llama.cpp's "
            f"--lora fails with an adapter of {' or '.join(adapted)}. shadegrad and PEFT load it; for "
            "llama.cpp and Ollama, write one file with `shadegrad merge`"
        )


def _has_turns(tokenizer: Tokenizer, rows: Array) -> bool:
    """Running text has no special tokens, and no end to learn."""
    special = [x for x, each in codec_of(tokenizer).added.items() if each.special]
    return bool(np.isin(rows[:, 1], special).any())


def _unlearnable(source: Source, tokenizer: Tokenizer, ends: Sequence[int]) -> Iterator[str]:
    """In a frozen head, tokens with equal rows get equal logits whatever the layers learn."""
    for token, near in zip(ends, _near_rows(token_matrix(source, HEAD), ends), strict=True):
        # Another end token would stop the answer just as well.
        if spare := [int(each) for each in np.flatnonzero(near) if each not in tokenizer.stop_tokens]:
            sharing, example = int(near.sum()), f"{tokenizer.decode(spare[:1])!r} (id {spare[0]})"
            yield (
                f"warning: the end token {tokenizer.decode([token])} (id {token}) has the same row in the "
                f"frozen head, or nearly, as {sharing - 1:,} other token{'s' * (sharing > 2)}, such as "
                f"{example}. Its probability can hardly pass 1/{sharing}, so the adapter may never stop. "
                f"Add {HEAD} to --lora-modules, as in --lora-modules all,{HEAD}, to train the head too"
            )


def _near_rows(head: Stored, tokens: Sequence[int]) -> Array:
    """[tokens, vocabulary]: which rows are close to each token's, its own included."""
    count, width = head.shape
    # The file is mapped anew for each stretch, so that only one stretch is in memory.
    stretches = np.array_split(np.arange(count), min(_STRETCHES, count))
    origin, step = np.zeros((1, width), np.float32), max(count // _SAMPLE, 1)
    limit = _NEAR * np.median(np.hstack([_distances(head, each[::step], origin) for each in stretches]))
    own, near = np.vstack(list(float_rows(_part(head, tokens, width)))), np.zeros((len(tokens), count), bool)
    for each in stretches:
        # Most rows are too far already in their first values, and need not be converted whole.
        rows = each[(_distances(head, each, own[:, :_FIRST_VALUES]) <= limit).any(0)]
        if len(rows):
            near[:, rows] = _distances(head, rows, own) <= limit
    return near


def _distances(head: Stored, rows: Array, points: Array) -> Array:
    """[points, rows], over as many values as the points have."""
    pieces = float_rows(_part(head, rows, points.shape[1]))
    return np.concatenate([[np.linalg.norm(piece - x, axis=1) for x in points] for piece in pieces], 1)


def _part(head: Stored, rows: Array | Sequence[int], width: int) -> Stored:
    """The first values of some rows."""
    stored = head.read()
    part = stored[np.asarray(rows), : stored.shape[1] * width // head.shape[1]]
    return Stored(head.dtype, (len(rows), width), lambda: part)
