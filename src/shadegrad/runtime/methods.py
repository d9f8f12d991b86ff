"""A tensor's methods from NumPy and PyTorch: views, reductions and functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any, Self

from shadegrad.core.arguments import axis_index, axis_indices, integer
from shadegrad.core.errors import ArgumentError
from shadegrad.core.integers import ceil_div
from shadegrad.runtime.protocols import HostProtocols
from shadegrad.runtime.registry import BUILT_IN
from shadegrad.runtime.tensor_base import TensorBase, Viewed


def _elementwise(name: str) -> Callable[[Viewed], Viewed]:
    def apply(self: Viewed) -> Viewed:
        result: Viewed = BUILT_IN[name].run({"x": self})
        return result

    apply.__doc__ = f"As `shadegrad.{name}`."
    return apply


class ArrayMethods(TensorBase, HostProtocols):
    """The base of `Tensor`."""

    __slots__ = ()

    @property
    def T(self) -> Self:
        """A view with the axes in reverse order."""
        return self._with(self._view.permute(range(self.ndim)[::-1]))

    def flatten(self, start: int = 0, end: int = -1) -> Self:
        """With the axes from `start` to `end`, both included, as one. A view where the strides allow one."""
        shape = self.shape or (1,)
        first, last = (axis_index(axis, len(shape), "flatten: an axis") for axis in (start, end))
        if first > last:
            raise ArgumentError(f"flatten: start is {start} and end is {end}; start cannot come after end")
        return self.reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])

    def squeeze(self, axis: Any = None) -> Self:
        """A view without these axes, which have length 1, or without all that have."""
        ones = [each for each, length in enumerate(self.shape) if length == 1]
        axes = ones if axis is None else axis_indices(axis, self.ndim, "squeeze: axis")
        if not set(axes) <= set(ones):
            raise ArgumentError(f"squeeze: axis is {axis} of {self.shape}; name only axes of length 1")
        return self[tuple([0 if each in axes else slice(None) for each in range(self.ndim)])]

    def unsqueeze(self, axis: int) -> Self:
        """A view with a new axis of length 1, which is `axis` of the result."""
        return self[(*[slice(None)] * axis_index(axis, self.ndim + 1, "unsqueeze: axis", "the result"), None)]

    def chunk(self, chunks: int, axis: int = 0) -> list[Self]:
        """PyTorch's: up to `chunks` views along an axis, of one length but for a shorter last one."""
        axis = axis_index(axis, self.ndim, "chunk: axis")
        if integer(chunks, "chunk: chunks") < 1:
            raise ArgumentError(f"chunk: chunks is {chunks}; give at least 1")
        step = ceil_div(self.shape[axis], chunks)
        starts = range(0, self.shape[axis], step) if step else [0] * chunks
        return [self[(*[slice(None)] * axis, slice(start, start + step))] for start in starts]

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers. Waits for the device."""
        return self.numpy().tolist()

    def _reduce(self, name: str, axis: Any, from_numpy: dict[str, Any], **options: Any) -> Self:
        if from_numpy:
            on_host: Self = self._reduce_on_host(name, {"axis": axis, **options}, from_numpy)
            return on_host
        axes = tuple(axis) if isinstance(axis, list) else axis
        result: Self = BUILT_IN[name].run({"x": self}, axis=axes, **options)
        return result

    def sum(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.sum`."""
        return self._reduce("sum", axis, from_numpy, keepdims=keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.mean`."""
        return self._reduce("mean", axis, from_numpy, keepdims=keepdims)

    def max(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.max`."""
        return self._reduce("max", axis, from_numpy, keepdims=keepdims)

    def min(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.min`."""
        return self._reduce("min", axis, from_numpy, keepdims=keepdims)

    def argmax(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.argmax`."""
        return self._reduce("argmax", axis, from_numpy, keepdims=keepdims)

    def argmin(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.argmin`."""
        return self._reduce("argmin", axis, from_numpy, keepdims=keepdims)

    def any(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.any`."""
        return self._reduce("any", axis, from_numpy, keepdims=keepdims)

    def all(self, axis: Any = None, keepdims: bool = False, **from_numpy: Any) -> Self:
        """As `shadegrad.all`."""
        return self._reduce("all", axis, from_numpy, keepdims=keepdims)

    def var(self, axis: Any = None, keepdims: bool = False, *, ddof: float = 0, **from_numpy: Any) -> Self:
        """As `shadegrad.var`."""
        return self._reduce("var", axis, from_numpy, keepdims=keepdims, ddof=ddof)

    def std(self, axis: Any = None, keepdims: bool = False, *, ddof: float = 0, **from_numpy: Any) -> Self:
        """As `shadegrad.std`."""
        return self._reduce("std", axis, from_numpy, keepdims=keepdims, ddof=ddof)

    def cumsum(self, axis: int | None = None, **from_numpy: Any) -> Self:
        """As `shadegrad.cumsum`."""
        return self._reduce("cumsum", axis, from_numpy)

    def logsumexp(self, axis: Any = None, keepdims: bool = False) -> Self:
        """As `shadegrad.logsumexp`."""
        return self._reduce("logsumexp", axis, {}, keepdims=keepdims)

    def log_softmax(self, axis: Any = -1) -> Self:
        """As `shadegrad.log_softmax`."""
        return self._reduce("log_softmax", axis, {})

    def softmax(self, axis: int = -1) -> Self:
        """As `shadegrad.softmax`."""
        return self._reduce("softmax", axis, {})

    def gather(self, axis: int, index: Any) -> Self:
        """As `shadegrad.gather`."""
        result: Self = BUILT_IN["gather"].function(self, axis, index)
        return result

    def tril(self, k: int = 0) -> Self:
        """As `shadegrad.tril`."""
        result: Self = BUILT_IN["tril"].run({"x": self}, k=k)
        return result

    def triu(self, k: int = 0) -> Self:
        """As `shadegrad.triu`."""
        result: Self = BUILT_IN["triu"].run({"x": self}, k=k)
        return result

    abs = __abs__ = _elementwise("abs")
    exp = _elementwise("exp")
    log = _elementwise("log")
    sqrt = _elementwise("sqrt")
    rsqrt = _elementwise("rsqrt")
    sin = _elementwise("sin")
    cos = _elementwise("cos")
    tanh = _elementwise("tanh")
    sigmoid = _elementwise("sigmoid")
    relu = _elementwise("relu")
    isnan = _elementwise("isnan")
    isinf = _elementwise("isinf")
    isfinite = _elementwise("isfinite")
