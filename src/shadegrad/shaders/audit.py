"""The layout of the audit buffer, and the rewrite that lets it watch shared memory.

An audited launch binds one more buffer of zeroed words: the faults, a flag per workgroup that stored
something, a word per element of each output, and the shadows of the shared arrays. Byte n of an
element's word counts the stores of n + 1 neighbours that start at it: atomics are slow to compile.
"""

from collections.abc import Sequence

from shadegrad.shaders.source import Source
from shadegrad.shaders.tokens import Tokens

FAULTS = ("load", "store", "shared_range", "shared_race", "shared_unset")
"""A word each, with a bit per binding or per shared array."""
WATCHED_GROUPS = 16
"""Workgroups whose shared memory has a shadow. All run the same code, and shadows are large."""
SHADOW_WORDS = 2
HOOKS = ("audit_shared", "audit_barrier")
VARIABLES = {"faults": FAULTS, "watched_groups": WATCHED_GROUPS, "shadow_words": SHADOW_WORDS}


def instrument(source: Source, arrays: Sequence[str]) -> Source:
    """Sends each index into a shared array through `audit_shared`, and counts barriers."""
    tokens = Tokens(source)
    for at, word in enumerate(tokens.words):
        if word == "workgroupBarrier" and not tokens.origin(at).startswith("audit.wgsl.j2:"):
            tokens.output[at] = "audit_barrier"
        elif word == "for" and tokens[at + 5] == "u32":
            # A zero that compilers cannot see keeps them from unrolling the loop, and its checks with it.
            tokens.output[at + 6] = "= (p.resume >> 1u) + ("
            tokens.output[tokens.words.index(";", at)] = ");"
        elif word in arrays and tokens[at + 1] == "[":
            close = tokens.closing(at + 1)
            after = tokens[close + 3 if tokens[close + 1] == "." else close + 1]
            stores = after in ("++", "--") or (after.endswith("=") and after not in ("==", "!=", "<="))
            tokens.output[at + 1] = f"[audit_shared({arrays.index(word)}u, {str(stores).lower()}, u32("
            tokens.output[close] = "))]"
    return tokens.rewritten()
