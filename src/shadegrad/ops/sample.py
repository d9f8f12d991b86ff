"""Draws a class from logits, with temperature, top-p and min-p, so that only the token is read back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Draw, Input, integers, normal, uniform
from shadegrad.core.dtypes import F32, FLOATS, I32, Array
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.runtime.op import Op, register
from shadegrad.runtime.tensor import Tensor

_WORKGROUP = 128
_BITS = 30
"""Weights are at most 1, whose bits are below 2^30."""


def sample(
    logits: Any, chance: Any, *, temperature: Any = 1.0, top_p: Any = 1.0, min_p: Any = 0.0, ids: Any = None
) -> Tensor:
    """For each row, the class at which the running sum of softmax(logits / temperature) passes `chance`.

    `chance` is a uniform sample in [0, 1). Only the likeliest classes that reach `top_p` together take part,
    and of those only the ones that before the temperature are at least `min_p` times as likely as the best.
    With `ids`, as `top_k` gives them, the result is the class's id.
    """
    settings = {"chance": chance, "temperature": temperature, "top_p": top_p, "min_p": min_p}
    result: Tensor = SAMPLE.run({"logits": logits, **settings, "ids": ids})
    return result


class Sample(Op):
    name = "sample"
    numbers = ("chance", "temperature", "top_p", "min_p")

    def plan(
        self,
        planner: Planner,
        logits: View,
        chance: Any,
        temperature: Any,
        top_p: Any,
        min_p: Any,
        ids: View | None = None,
    ) -> View:
        checks.typed("logits", logits)
        if not logits.shape or not logits.shape[-1]:
            raise ArgumentError(f"logits has shape {logits.shape}; its last axis must hold a class or more")
        result = planner.new(logits.shape[:-1], I32)
        operands = {"logits": read(logits, "... cols", vector=True), "result": write(result, "...")}
        if ids:
            checks.typed("ids", ids, [I32])
            checks.shaped("ids", ids, logits.shape, "one per logit")
            operands["ids"] = read(ids, "... cols")
        params = {}
        settings = {"chance": (chance, 0, 1), "temperature": (temperature, 1e-6, 1e6), "top_p": (top_p, 0, 1)}
        settings["min_p"] = (min_p, 0, 1)
        for name, (value, low, high) in settings.items():
            if isinstance(value, View):
                checks.typed(name, value)
                checks.broadcasts(name, value, result.shape, "the rows")
                operands[name] = read(value, "...")
            else:
                params[name] = checks.number(name, value, low, high)
        passes = _BITS + 4
        steps = Reduction("cols", lambda n: passes * (ceil_div(n, 4 * _WORKGROUP) + 10) + _WORKGROUP)
        tiling = Tiling(_WORKGROUP, {}, {"exchange": ("f32", _WORKGROUP), "shares": ("f32", _WORKGROUP)})
        planner.add(
            Kernel("sample.wgsl.j2", tiling, operands, steps, params=params, flops=4 * passes * logits.size)
        )
        return result

    def reference(
        self, logits: Array, chance: Any, temperature: Any, top_p: Any, min_p: Any, ids: Array | None = None
    ) -> Array:
        settings = (np.asarray(each)[..., None] for each in (chance, temperature, top_p, min_p))
        chance, temperature, top_p, min_p = settings
        behind = logits - logits.max(-1, keepdims=True)
        weights = np.exp(behind / temperature)
        falling = -np.sort(-weights, -1)
        needed = (falling.cumsum(-1) < top_p * weights.sum(-1, keepdims=True)).sum(-1, keepdims=True)
        least = np.take_along_axis(falling, np.minimum(needed, logits.shape[-1] - 1), -1)
        running = np.where((weights >= least) & (np.exp(behind) >= min_p), weights, 0).cumsum(-1)
        chosen = (running <= chance * running[..., -1:]).sum(-1, keepdims=True)
        return np.asarray((chosen if ids is None else np.take_along_axis(ids, chosen, -1))[..., 0])

    def cases(self) -> Iterator[Case]:
        chance = Input((50,), fill=uniform(0, 1))
        logits = Input((50, 5000), fill=normal(4))
        for min_p in (0.0, 0.2):
            yield Case(logits=logits, chance=chance, temperature=0.8, top_p=0.9, min_p=min_p)
        ids = Input((50, 40), "i32", integers(0, 9999))
        logits = Input((50, 40), fill=normal(2))
        for min_p in (0.0, 0.1):
            yield Case(logits=logits, chance=chance, temperature=1.5, top_p=1.0, min_p=min_p, ids=ids)

    def perf_cases(self) -> Iterator[Case]:
        logits = Input((1, 49152), fill=normal(4))
        for top_p in (1.0, 0.9):
            yield Case(logits=logits, chance=0.3, temperature=0.8, top_p=top_p, min_p=0.0)

    def draw(self, draw: Draw) -> Case:
        shape = (draw.length("rows", 5, huge=1 << 16), draw.length("cols", 3000, huge=1 << 18, least=1))
        return Case(
            # Peaked, as a sample within rounding of a boundary may fall on either side of it.
            logits=draw.tensor("logits", shape, FLOATS, normal(8)),
            chance=draw.tensor("chance", shape[:1], [F32], uniform(0, 1)),
            temperature=draw.choice("temperature", (1.0, 0.5)),
            top_p=draw.choice("top_p", (1.0, 0.7, 0.0)),
            min_p=draw.choice("min_p", (0.0, 0.05, 1.0)),
            ids=draw.tensor("ids", shape, [I32], integers(0, 9999)) if draw.flag("ids") else None,
        )


SAMPLE = register(Sample())
