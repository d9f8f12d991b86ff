"""Which backend an op needs. Kernels run on any, and a whole shader only on that of its language."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice

from shadegrad.core.errors import Error
from shadegrad.core.limits import CEILINGS, UNLIMITED
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.op import Op
from shadegrad.testing.arguments import plan_case
from shadegrad.testing.fuzz.choices import Chooser

_BOUNDLESS = replace(PROFILES["nvidia"], **dict.fromkeys(CEILINGS, UNLIMITED))  # type: ignore[arg-type]
_MOST_CASES = 8


def is_built_in(op: Op) -> bool:
    return op.__module__.startswith("shadegrad.")


@cache
def shader_backends(op: Op) -> frozenset[str]:
    """Those of the whole shaders that its cases dispatch; none for an op of kernels."""
    if is_built_in(op):
        return frozenset()
    found: set[str] = set()
    for case in (*islice(op.cases(), _MOST_CASES), op.draw(Chooser(least=UNLIMITED))):
        # The runner or the fuzzer reports a case that cannot be planned.
        with suppress(Error):
            stages = plan_case(op, case, _BOUNDLESS, None).stages
            found.update(each.shader.module.backend for each in stages if each.shader.module)
    return frozenset(found)


def runs_on(op: Op, backend: str) -> bool:
    """An op that mixes languages runs nowhere. It is tried on both, and so gets the error that says why."""
    return backend in shader_backends(op) or not shader_backends(op)
