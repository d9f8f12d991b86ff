"""Makes a case's tensors, and the float64 arrays that hold exactly the same values."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shadegrad.core.cases import Case, Input
from shadegrad.core.dtypes import BOOL, I32, WRITABLE, Array, DType, as_dtype
from shadegrad.core.limits import Limits
from shadegrad.core.planner import ROUNDING_SCHEDULES, OpPlan, Target
from shadegrad.core.view import View, dense_strides
from shadegrad.runtime import host, nbits
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.runtime.tensor import Tensor, from_bytes
from shadegrad.runtime.tensor_base import viewed_as

_POOL_BLOCKS = 2048


def plan_for(op: Op, case: Case, target: Target) -> OpPlan:
    views = {name: each.view(target.limits) for name, each in case.inputs.items()}
    return op.make_plan(target, views, case.options)


def plan_case(op: Op, case: Case, limits: Limits, schedule: str | None) -> OpPlan:
    """Untuned, at the precision that the schedule needs."""
    return plan_for(op, case, Target(limits, precision_for(schedule), schedule))


def precision_for(schedule: str | None) -> str:
    return "fast" if schedule in ROUNDING_SCHEDULES else "exact"


def widen(values: Array) -> Array:
    return values if values.dtype.kind in "ib" else values.astype(np.float64)


def as_stored(values: Array, dtype: DType) -> Array:
    """What values become in a tensor of this type."""
    return _decode(host.encode(np.asarray(values), dtype, "a value")[1], values.shape, dtype)


def _decode(data: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    return (
        widen(host.decode(data, View(dtype, shape, dense_strides(shape))))
        if data.size
        else np.zeros(shape, dtype.numpy)
    )


def random_blocks(count: int, dtype: DType, rng: np.random.Generator) -> Array:
    """For the types that nothing here can quantise to: any codes, with scales that keep values near 1."""
    if not (dtype.scales or dtype.nbits):
        # Its scales cannot be set by themselves, so blocks are picked by their values.
        pool = rng.integers(0, 256, (_POOL_BLOCKS, dtype.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(host.dequantize(pool, dtype)).reshape(len(pool), -1).max(1)
        return np.asarray(rng.choice(pool[(peaks > 1 / 16) & (peaks < 16)], count)).reshape(-1)
    data = rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)
    for scales in host.scale_fields(data, dtype):
        scales[:] = rng.uniform(-2e-3, 2e-3, count)
    if layout := dtype.nbits:
        levels = 1 << layout.bits
        points = rng.uniform(0, levels, count)
        data = nbits.repack(
            data[:, : layout.code_bytes],
            rng.uniform(-4 / levels, 4 / levels, count).astype(as_dtype(layout.scale).numpy),
            points.astype(nbits.FIELD_TYPES[layout.zero]) if layout.zero else None,
            layout.block,
            layout.block,
            layout.bits,
        )[1]
    return data.reshape(-1)


class Placed:
    """An input inside its parent tensor, whose other elements would spoil any result that read them."""

    def __init__(self, spec: Input, rng: np.random.Generator) -> None:
        self.spec, self.dtype = spec, as_dtype(spec.dtype)
        self._shape, self._order, self._slices = spec.placement()
        if self.dtype.quantized and self.dtype not in WRITABLE:
            self._keep(random_blocks(math.prod(self._shape) // self.dtype.block, self.dtype, rng))
        else:
            self._store(spec.fill(rng, spec.shape))

    def inside(self, parent: Array) -> Array:
        key: Any = (*self._slices, ...)
        view: Array = parent.transpose(self._order)[key]
        return view

    def _store(self, values: Array) -> None:
        # A quantised block has one scale, so what shares it with real values has to be finite.
        outside = 0.5 if self.dtype.quantized else {I32: -(2**30), BOOL: 1}.get(self.dtype, np.nan)
        parent = np.full(self._shape, outside, np.float64)
        self.inside(parent)[...] = values
        self._keep(host.encode(parent, self.dtype, "a test input")[1])

    def _keep(self, data: Array) -> None:
        self._data = data
        self.parent = widen(_decode(data, self._shape, self.dtype))
        self.values = self.inside(self.parent)

    def replace(self, values: Array) -> None:
        """New values. Of a quantised input only the NaNs are taken, for the blocks that they fill."""
        if not self.dtype.quantized:
            self._store(values)
            return
        spoiled = np.ones(self._shape, bool)
        self.inside(spoiled)[...] = np.isnan(values)
        for scales in host.scale_fields(self._data, self.dtype):
            scales[spoiled.reshape(-1, self.dtype.block).all(1)] = np.nan
        self._keep(self._data)

    def upload(self, device: Device) -> tuple[Tensor, Tensor]:
        """The parent, and the input."""
        parent = from_bytes(device, self._shape, self.dtype, self._data)
        return parent, viewed_as(parent, self.spec.view(device.limits))


class Arguments:
    def __init__(self, op: Op, case: Case, seed: int = 0) -> None:
        self.op, self.options = op, case.options
        rng = np.random.default_rng(seed)
        self.inputs = {name: Placed(spec, rng) for name, spec in case.inputs.items()}
        if op.dependent_inputs:
            with np.errstate(all="ignore"):
                for name, values in op.dependent_inputs(**self.arrays, **self.options).items():
                    self.inputs[name].replace(values)

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: placed.values for name, placed in self.inputs.items()}

    def tensors(self, device: Device) -> dict[str, Tensor]:
        return {name: placed.upload(device)[1] for name, placed in self.inputs.items()}

    def expected(self, changed: Mapping[str, Array] | None = None) -> list[Any]:
        """The reference's results, with some inputs changed."""
        return self._reference(changed) if changed else self._expected

    @cached_property
    def _expected(self) -> list[Any]:
        return self._reference({})

    def _reference(self, changed: Mapping[str, Array]) -> list[Any]:
        with np.errstate(all="ignore"):
            results = self.op.reference(**{**self.arrays, **changed}, **self.options)
        return list(results) if isinstance(results, tuple | list) else [results]
