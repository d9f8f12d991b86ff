"""A tensor as text. It reads back only what it shows, and runs no kernel."""

import math

import numpy as np

from shadegrad.core.dtypes import BF16, Array
from shadegrad.core.errors import CaptureError, DeviceError
from shadegrad.runtime import host
from shadegrad.runtime.readback import PendingRead
from shadegrad.runtime.tensor_base import TensorBase, describe

_MOST_SHOWN = 2000
"""Elements in a summary. A tensor of many axes gets narrower edges than NumPy would give it."""
_SMALL_BYTES = 1 << 16
"""One copy of this much is cheaper than a copy for each element."""


def show(tensor: TensorBase) -> str:
    """It follows NumPy's print options. Under capture, in a dry run or with no device there are no values."""
    heading, options = describe(tensor), np.get_printoptions()
    edge = None
    if tensor.size > options["threshold"]:
        for edge in range(options["edgeitems"], 0, -1):
            if math.prod(min(length, 2 * edge) for length in tensor.shape) <= _MOST_SHOWN:
                break
        else:
            return heading
    try:
        values = _read(tensor, edge)
    except (CaptureError, DeviceError):
        return heading
    values = values.astype(np.float32) if tensor.dtype == BF16 else values
    text = np.array2string(values, separator=", ", edgeitems=edge, threshold=0 if edge else None)
    return heading[:-1] + (":\n" if "\n" in text else ": ") + text + ">"


def _read(tensor: TensorBase, edge: int | None) -> Array:
    """All values or, with `edge`, that many from both ends of each axis and one for those between."""
    view, storage = tensor._view, tensor._storage
    start, end = host.byte_range(view) if view.size else (0, 0)
    if not edge and end - start <= max(_SMALL_BYTES, 4 * view.dtype.nbytes(view.size)):
        return PendingRead(tensor.device, (storage, view)).finish()[0]
    picks = [
        [*range(edge), 0, *range(n - edge, n)] if edge and n > 2 * edge else range(n) for n in view.shape
    ]
    steps = np.ix_(*(np.array(each) * stride for each, stride in zip(picks, view.strides, strict=True)))
    addresses, places = np.unique(view.offset + sum(steps), return_inverse=True)
    elements = [(storage, view.restride((), ())._replace(offset=at)) for at in addresses.tolist()]
    values: Array = np.array(PendingRead(tensor.device, *elements).finish())[places]
    return values.reshape([len(each) for each in picks])
