"""Switches that plans depend on: per thread or task for precision and schedule, per process for features."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from shadegrad.core.errors import ArgumentError
from shadegrad.core.limits import FEATURES
from shadegrad.core.planner import ALL_SCHEDULES

PRECISIONS = ("exact", "fast")

current_precision: ContextVar[str] = ContextVar("precision", default="exact")
current_schedule: ContextVar[str | None] = ContextVar("schedule", default=None)
taping: ContextVar[bool] = ContextVar("taping", default=True)
"""Whether calls are noted on the tape."""
may_train: ContextVar[bool] = ContextVar("may_train", default=True)
"""False under `no_grad`. Elsewhere a gradient may depend on any result, recorded or not."""


@contextmanager
def _set(variable: ContextVar[Any], value: str, allowed: tuple[str, ...]) -> Iterator[None]:
    if value not in allowed:
        raise ArgumentError(f"{variable.name}: got {value!r}; use {' or '.join(map(repr, allowed))}")
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def precision(mode: str) -> AbstractContextManager[None]:
    """Inside `with precision("fast"):` kernels may round f32 activations; "exact" never does."""
    return _set(current_precision, mode, PRECISIONS)


def schedule(name: str) -> AbstractContextManager[None]:
    """Inside `with schedule("portable"):`, "subgroup", "matrix" or "packed", calls that can take it do."""
    return _set(current_schedule, name, ALL_SCHEDULES)


def compile_only() -> bool:
    return os.environ.get("SHADEGRAD_COMPILE_ONLY", "").strip().lower() not in ("", "0", "off", "no", "false")


def disabled_features() -> list[str]:
    names = os.environ.get("SHADEGRAD_DISABLE", "").replace(",", " ").replace("-", "_").lower().split()
    if unknown := [name for name in names if name not in FEATURES]:
        raise ArgumentError(
            f"SHADEGRAD_DISABLE: there is no feature {unknown[0]!r}; use {', '.join(FEATURES)}"
        )
    return names
