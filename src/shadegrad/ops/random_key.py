"""Takes the key of one random draw, and advances the generator's state."""

from collections.abc import Iterator

import numpy as np

from shadegrad.core.cases import Case, Draw, integers
from shadegrad.core.dtypes import I32, Array
from shadegrad.core.kernel import Kernel, Tiling, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops import checks
from shadegrad.ops.frames.threefry import KEY_INPUT
from shadegrad.runtime.op import Op, register


class RandomKey(Op):
    """As it changes `state` in place, no pass shares it with another call or drops it."""

    name = "random_key"

    def plan(self, planner: Planner, state: View) -> tuple[View, View]:
        checks.typed("state", state, [I32])
        checks.shaped("state", state, (4,), "a seed and a count of two words each")
        key = planner.new((4,), I32)
        operands = {"state": update(state, "words", vector=True), "key": write(key, "words", vector=True)}
        planner.add(Kernel("random_key.wgsl.j2", Tiling(1, {}), operands))
        return key, state

    def reference(self, state: Array) -> tuple[Array, Array]:
        words = state.astype("<i4").view("<u8") + np.array([0, 1], np.uint64)
        return state, words.view("<i4")

    def cases(self) -> Iterator[Case]:
        yield Case(state=KEY_INPUT)
        yield Case(state=KEY_INPUT._replace(fill=integers(-1, -1), note="carry"))

    def draw(self, draw: Draw) -> Case:
        return Case(state=draw.tensor("state", (4,), [I32], KEY_INPUT.fill))


register(RandomKey())
