"""The token with which a chat template ends an answer, where the model does not list it as a stop token."""

import os
from copy import copy
from dataclasses import replace

from shadegrad.core.errors import ModelError
from shadegrad.models.chat import PROBE, template_text
from shadegrad.models.tokenizer import Tokenizer, codec_of

_CHAT = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": PROBE}]


def markers(tokenizer: Tokenizer) -> set[int]:
    """The special tokens, and other added tokens that are tags, such as `<think>`."""
    added = codec_of(tokenizer).added
    return {token for token, each in added.items() if each.special or each.content.startswith(("<", "["))}


def turn_end(tokenizer: Tokenizer, template: str | None = None) -> int | None:
    """The first marker after an answer, unless a stop token follows too. `template` replaces the model's."""
    try:
        _, found, after = tokenizer.render_chat(_CHAT, chat_template=template).rpartition(PROBE)
    except ModelError:
        # There is no template, or it takes only other conversations.
        return None
    tokens = tokenizer.encode(after, add_special=False) if found else []
    if not tokenizer.stop_tokens.isdisjoint(tokens):
        return None
    return next(filter(markers(tokenizer).__contains__, tokens), None)


def with_turn_end(tokenizer: Tokenizer, template: str | os.PathLike[str] | None) -> Tokenizer:
    """A tokenizer that counts that token among its stop tokens. `template` may also be a file."""
    if (end := turn_end(tokenizer, None if template is None else template_text(template))) is None:
        return tokenizer
    twin = copy(tokenizer)
    twin._codec = codec = copy(codec_of(tokenizer))
    codec.vocabulary = replace(codec.vocabulary, ends=codec.vocabulary.ends | {end})
    twin.stop_tokens = codec.stop_tokens = codec.stop_tokens | {end}
    return twin
