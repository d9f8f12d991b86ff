"""The lookup tables of quantised types, which come from the `gguf` package.

A launch's uniform block holds its tables after the parameters. That takes no storage buffer, and no compiler
can turn it into scratch memory, as some do with a constant array that is indexed at run time.
"""

from functools import cache
from typing import NamedTuple

import gguf
import numpy as np


class Table(NamedTuple):
    source: str
    """The class in `gguf.quants` that has its values."""
    nbytes: int
    bits: int
    """What a value takes: 32 in a list of `kvalues`, and 8 or 2 in a `grid`.

    Value k of a grid's quad is in byte k of a word. With 2 bits it is stored as its rank among the grid's
    three values, and a word holds four quads, from the low bits up.
    """

    @property
    def name(self) -> str:
        """Of its field in `p`."""
        return f"{self.source.lower()}_table"

    @property
    def staged_name(self) -> str:
        """Of its copy in shared memory."""
        return f"{self.name}_staged"


IQ4_VALUES = Table("IQ4_NL", 64, 32)
IQ3_S_GRID = Table("IQ3_S", 2048, 8)
IQ3_XXS_GRID = Table("IQ3_XXS", 1024, 8)
IQ2_S_GRID = Table("IQ2_S", 2048, 2)
IQ2_XS_GRID = Table("IQ2_XS", 1024, 2)
IQ2_XXS_GRID = Table("IQ2_XXS", 512, 2)
IQ1_GRID = Table("IQ1_S", 4096, 2)

MAX_TABLES_BYTES = 11 << 10
"""Room for all of them at once. With the parameters, it is within Vulkan's floor of 16 KiB."""


@cache
def table_bytes(table: Table) -> bytes:
    source = getattr(gguf.quants, table.source)
    if table.bits == 32:
        return np.array(source.kvalues, np.int8).view(np.uint8).astype("<u4").tobytes()
    source.init_grid()
    if table.bits == 8:
        return bytes(source.grid.astype(np.uint8).tobytes())
    ranks = np.searchsorted(np.unique(source.grid), source.grid).reshape(-1, 4, 4)
    return bytes((ranks << np.array([[0], [2], [4], [6]])).sum(1).astype(np.uint8).tobytes())
