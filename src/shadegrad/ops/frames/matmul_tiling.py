"""The sizes of a matmul, and the description of one way to tile it."""

from collections.abc import Mapping
from typing import NamedTuple

from shadegrad.core.kernel import Constant, Tiling


class Sizes(NamedTuple):
    batch: int
    rows: int
    cols: int
    inner: int


class Schedule(NamedTuple):
    template: str
    tiling: Tiling
    constants: Mapping[str, Constant]
    depth: int
    """How far one iteration of the main loop goes along the inner axis."""
    loops: int = 1
    """Inner-loop iterations in each of those."""
    closing: int = 0
    """Loop iterations outside the main loop."""
    terms: int = 1
    """Products that are summed before they join a lane's running sum."""
    subgroups: bool = False
    runs: int = 0
    """The elements of the right operand that one raw load brings, if it makes such loads."""
    weight: int = 1
    """How many usual workgroups one of these stands for, in occupying the device."""
    packs: bool = False
    """It takes the left operand rounded to 8 bits."""
    shortest: int = 256
    """Split-K gives no workgroup a shorter share of inner."""

    @property
    def name(self) -> str:
        tile = self.tiling.tile
        words = (self.template, "packed" * self.packs, "subgroup" * self.subgroups)
        return "-".join([*filter(None, words), f"{tile['rows']}x{tile['cols']}x{self.tiling.workgroup}"])
