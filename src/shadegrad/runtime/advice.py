"""Tells a user whose GPU has matrix units what to install in order to use them."""

import sys

from shadegrad.runtime.backends.base import Adapter
from shadegrad.shaders import cache, glslang


def unused_matrix_units(adapter: Adapter) -> str | None:
    if adapter.has_matrix_units and adapter.kind != "software" and (cure := glslang.needed_for("matrices")):
        return f"{adapter.name} has matrix units, which only the vulkan backend uses, and {cure}"
    return None


def give_once(adapter: Adapter) -> None:
    """The cache folder remembers that it was given. `shadegrad devices` repeats it."""
    if (advice := unused_matrix_units(adapter)) and cache.load(advice) is None:
        print(f"shadegrad: {advice}", file=sys.stderr)
        cache.store(advice, b"")
