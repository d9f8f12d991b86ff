"""The layout of the audit buffer, and the rewrite that lets it watch shared memory and loops.

An audited launch binds one more buffer of zeroed words: a header, a flag per workgroup that stored
something, a record per element of each output, and the shadows of the shared arrays. Byte n of a record
counts the stores of n + 1 neighbours that start at the element. A vector store thus needs one
atomic, and atomics are slow to compile. The record of an `update` has a second word, for the lane that owns
the element.
"""

from collections.abc import Sequence

from shadegrad.core.view import MAX_AXES
from shadegrad.shaders.source import Source
from shadegrad.shaders.tokens import Tokens

FAULTS = ("load", "store", "owner", "shared_range", "shared_race", "shared_unset")
"""The first words of the header, each with a bit per binding or per shared array."""
GROUPS_WORD = len(FAULTS)
"""Set by the host: how many workgroups it launched."""
STEPS_WORD = GROUPS_WORD + 1
"""The most loop iterations that a lane ran."""
STRAY_WORD = STEPS_WORD + 1
"""Set if an access was out of range. The next word is twice its binding's number, counted from 1, plus 1
for a store. Its indices follow."""
HEADER_WORDS = STRAY_WORD + 2 + MAX_AXES
ELEMENT_WORDS = {"write": 1, "update": 2}
WATCHED_GROUPS = 16
"""Workgroups whose shared memory has a shadow. All run the same code, and shadows are large."""
SHADOW_WORDS = 3
HOOKS = ("audit_shared", "audit_barrier", "audit_step")
VARIABLES = {
    "faults": FAULTS,
    "groups_word": GROUPS_WORD,
    "steps_word": STEPS_WORD,
    "stray_word": STRAY_WORD,
    "header_words": HEADER_WORDS,
    "element_words": ELEMENT_WORDS,
    "watched_groups": WATCHED_GROUPS,
    "shadow_words": SHADOW_WORDS,
}


def instrument(source: Source, arrays: Sequence[str]) -> Source:
    """Sends each index into a shared array through `audit_shared`; counts barriers and loop iterations."""
    tokens = Tokens(source)
    for at, word in enumerate(tokens.words):
        if word in ("workgroupBarrier", "while") and tokens.origin(at).startswith("assembly/audit.wgsl.j2:"):
            continue
        if word == "workgroupBarrier":
            tokens.output[at] = "audit_barrier"
        elif word == "for":
            start = tokens.words.index(";", at)
            if (tokens[at + 2], tokens[at + 5]) == ("var", "u32"):
                # A zero that compilers cannot see keeps them from unrolling the loop, and its checks with it.
                tokens.output[at + 6], tokens.output[start] = "= (p.resume >> 1u) + (", ");"
            tokens.output[start] += " audit_step(true" if tokens[start + 1] == ";" else " audit_step("
            tokens.output[tokens.words.index(";", start + 1)] = ");"
        elif word == "while":
            tokens.output[at + 1], tokens.output[tokens.closing(at + 1)] = "(audit_step(", "))"
        elif word in arrays and tokens[at + 1] == "[":
            close = tokens.closing(at + 1)
            stores = str(_is_assigned(tokens, close + 1)).lower()
            tokens.output[at + 1] = f"[audit_shared({arrays.index(word)}u, {stores}, u32("
            tokens.output[close] = "))]"
    return tokens.rewritten()


def _is_assigned(tokens: Tokens, at: int) -> bool:
    """Whether an assignment follows at `at`, or after the choice of a component there."""
    if tokens[at] in (".", "["):
        at = at + 2 if tokens[at] == "." else tokens.closing(at) + 1
    operator = "".join(tokens.words[at : at + 3]) if tokens[at] == ">" else tokens[at]
    return operator in ("++", "--") or (operator.endswith("=") and operator not in ("==", "!=", "<="))
