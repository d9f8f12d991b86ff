"""What Python, NumPy and DLPack ask of an array, answered from a copy on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.runtime import dlpack

_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "matmul": "__rmatmul__",
    "bitwise_and": "__rand__",
    "bitwise_or": "__ror__",
    "bitwise_xor": "__rxor__",
}


class HostProtocols:
    """A base of `Tensor`."""

    __slots__ = ()
    numpy: Callable[..., Array]
    item: Callable[..., Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a tensor lives on a device, so NumPy can only have a copy of it")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array + tensor` and its kin run on the device. The rest, `array += tensor` too, is NumPy's."""
        if method == "__call__" and not keywords and ufunc.__name__ in _REFLECTED and inputs[1] is self:
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])
        name, written = ("the target", inputs[:1]) if method == "at" else ("out", keywords.get("out", ()))
        if any(isinstance(each, HostProtocols) for each in written):
            raise ArgumentTypeError(
                f"{ufunc.__name__}: {name} is a tensor, which NumPy cannot write; use copy_"
            )

        def on_host(value: Any) -> Any:
            return value.numpy() if isinstance(value, HostProtocols) else value

        # NumPy would hand a tensor in `where` back to this method.
        return getattr(ufunc, method)(*map(on_host, inputs), **{k: on_host(v) for k, v in keywords.items()})

    def _reduce_on_host(self, name: str, own: dict[str, Any], others: dict[str, Any]) -> Any:
        """`np.sum(tensor)` calls the tensor's method, always with `out`, and means NumPy's own."""
        if "out" not in others:
            raise ArgumentTypeError(f"{name}: got the argument {min(others)}; it takes {' and '.join(own)}")
        return getattr(self.numpy(), name)(**own, **others)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A DLPack capsule of what `numpy()` gives."""
        dlpack.check_request(stream, dl_device, copy)
        return dlpack.export(self.numpy(), max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The host, where the capsule's memory lies."""
        return dlpack.HOST

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())
