"""Whether two views of one storage share an element."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shadegrad.core.view import View


def overlap(a: View, b: View) -> bool:
    """Views that interleave, such as two columns, do not."""
    if not (a.size and b.size):
        return False
    # A byte stands for each element. Only addresses are compared, so the bytes need not exist.
    addresses = as_strided(np.empty(1, np.uint8), (max(a.offset, b.offset) + 1,), (1,))
    first, second = (as_strided(addresses[view.offset :], view.shape, view.strides) for view in (a, b))
    return a.dtype != b.dtype or bool(np.shares_memory(first, second))
