"""Draws limits: a real device's, or made-up ones so small that every op has to be split."""

from dataclasses import replace
from functools import cache

from shadegrad.core.limits import FEW_REGISTERS, MANY_REGISTERS, UNLIMITED, Limits
from shadegrad.core.profiles import KIB, PROFILES
from shadegrad.testing.fuzz.choices import Chooser

_ROOMY = PROFILES["nvidia"]
_USUAL_WORKGROUP = 256
"""Nearly every device takes this many invocations, so only --limits holds a whole shader to fewer."""


@cache
def _profiles(backends: frozenset[str]) -> list[Limits]:
    """Kernels adapt to any. A whole shader cannot, and one for Vulkan never meets WebGPU's limits."""
    return [
        each
        for name, each in PROFILES.items()
        if not backends or each.invocations >= _USUAL_WORKGROUP
        if not ("vulkan" in backends and name.startswith("webgpu"))
    ]


def draw_limits(draw: Chooser, runs: bool, backends: frozenset[str]) -> tuple[Limits, bool]:
    """Limits, and whether they are made up. `backends` are those of the op's whole shaders.

    A case that `runs` is too small to reach a real limit, so it gets made-up ones more often.
    One whose lengths were raised gets none, as they might refuse it.
    """
    if draw.least or not draw.choice("tiny_limits", (False, True, True) if runs else (False, True, False)):
        return draw.choice("profile", _profiles(backends)), False
    features = _ROOMY.features
    for feature in ("vector_loads", "mask_skipping", "f16_unpacking"):
        if draw.choice(f"without_{feature}", (False, False, False, True)):
            features -= {feature}
    return replace(
        _ROOMY,
        invocations=draw.choice("max_invocations", (1024, 384, 128)),
        shared_bytes=draw.choice("max_shared", (32 * KIB, 16 * KIB)),
        groups=draw.choice("max_groups", (65535, 65535, 64, 7, 3)),
        binding_bytes=draw.choice("max_binding", (UNLIMITED, UNLIMITED, 100 * KIB + 4, 24 * KIB)),
        binding_alignment=draw.choice("alignment", (4, 64, 256)),
        buffer_bytes=draw.choice("max_buffer", (UNLIMITED, UNLIMITED, 130 * KIB + 4, 30 * KIB)),
        storage_buffers=8,
        dispatch_bytes=draw.choice("max_dispatch", (UNLIMITED, UNLIMITED, 96 * KIB)),
        loop_steps=draw.choice("max_loop", (UNLIMITED, UNLIMITED, 4000, 1500)),
        work=draw.choice("max_work", (UNLIMITED, UNLIMITED, 3_000_000)),
        features=features,
        software=draw.flag("software"),
        registers=draw.choice("registers", (MANY_REGISTERS, FEW_REGISTERS)),
        matrix_transposes=not draw.flag("paired"),
        cores=draw.choice("cores", (64, 8)),
    ), True
