"""GGUF has no key for the tokens that swallow the spaces after them, so llama.cpp goes by a model's name."""

import re
from collections.abc import Iterable

NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
NEEDED = ("</s>", "<unk>", "<s>", "<|endoftext|>")
"""llama.cpp cannot load a model of that name whose vocabulary lacks one of these."""


def stripping(name: str, added: Iterable[str]) -> set[str]:
    """The added tokens after which llama.cpp drops spaces, in a model of this `general.name`."""
    return set(added).difference(NEEDED[1:]) if NAME.search(name) else set()
