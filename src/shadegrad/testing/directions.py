"""Checks gradients of any size along a few random directions.

The dot product of a gradient with a direction is the slope of the reference that way, which two calls of it
give. Over random directions, the squared errors of those slopes estimate the gradient's NMSE.

At a kink or a tie several gradients are right. So a gradient that disagrees is judged a second time, with
directions that keep ties tied, and with no upstream gradient for the results that lie at a kink.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shadegrad.core.dtypes import FLOATS, Array
from shadegrad.core.planner import OpPlan
from shadegrad.runtime.device import Device
from shadegrad.testing.arguments import Arguments, as_stored
from shadegrad.testing.compare import HUGE, Deviation, complaint
from shadegrad.testing.gradients import (
    Upstream,
    gradient_tolerance,
    random_upstream,
    results_with_gradients,
    slopes,
    tape_gradients,
)

_DIRECTIONS = 3
_STEP = 1e-6
_SPREAD = 10
"""How far above its mean a mean of so few squares may lie."""
_ROUNDING = {"f32": 2.0**-19, "f16": 2.0**-10, "bf16": 2.0**-7}
"""The relative error that a sound kernel may give a term, when its narrowest type is this one."""


class _Probe(NamedTuple):
    direction: Array
    slopes: list[Array]
    """Of each result."""
    doubts: Mapping[int, Array]
    """How much those change when the inputs move by a rounding error."""


class DirectionalCheck:
    """For one case. `rounding` is the NMSE that the schedule may add."""

    def __init__(self, plan: OpPlan, arguments: Arguments, rounding: float) -> None:
        self._plan, self._arguments, self._rounding = plan, arguments, rounding
        self._results = results_with_gradients(arguments.op, plan)
        self._floats = {n: each.values for n, each in arguments.inputs.items() if each.dtype in FLOATS}
        dtypes = [x.dtype for x in arguments.inputs.values()] + [x.dtype for x in self._results.values()]
        self._unit = max(math.sqrt(rounding), *(_ROUNDING.get(dtype, 0.0) for dtype in dtypes), 0.0)
        self._rng = np.random.default_rng(2)
        self._probes: dict[str, list[_Probe]] = {}

    def deviations(self, device: Device) -> list[Deviation]:
        """One for each input that has a gradient in this case."""
        if not self._floats:
            return []
        upstream = random_upstream(self._arguments.op, self._plan)
        found = list(tape_gradients(device, self._plan, self._arguments, upstream))
        errors = []
        for name in found[0] if found else ():
            if name not in self._probes:
                self._probes[name] = [
                    self._probe(name, self._direction(name, keep_ties=False)) for _ in range(_DIRECTIONS)
                ]
            error = self._compare(name, [each[name] for each in found], self._probes[name], upstream)
            errors.append(self._away_from_kinks(device, name, upstream) if complaint([error]) else error)
        return errors

    def _signs(self, shape: tuple[int, ...]) -> Array:
        """Random, and never close to 0."""
        return np.asarray(self._rng.choice((-1, 1), shape) * self._rng.uniform(0.5, 1.5, shape))

    def _direction(self, name: str, keep_ties: bool) -> Array:
        values = self._floats[name]
        moves, signs = np.abs(values) < HUGE, self._signs(values.shape)
        sizes = np.where(moves, np.abs(values), 0)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        if keep_ties:
            signs = signs.flat[np.unique(values, return_inverse=True)[1].ravel()].reshape(values.shape)
            moves = moves & ~self._tied_with_others(name)
        return np.where(moves, signs * np.maximum(sizes, typical), 0)

    def _tied_with_others(self, name: str) -> Array:
        values, tied = self._floats[name], np.zeros(self._floats[name].shape, bool)
        for key, other in {**self._arguments.arrays, **self._arguments.options}.items():
            pairs = zip(values.shape[::-1], np.shape(other)[::-1], strict=False)
            if (
                key != name
                and isinstance(other, np.ndarray | int | float)
                and all(a == b or 1 in (a, b) for a, b in pairs)
            ):
                places = np.arange(values.size).reshape(values.shape)
                equal = np.asarray(values == other)
                tied.flat[np.broadcast_to(places, equal.shape)[equal]] = True
        return tied

    def _probe(self, name: str, direction: Array) -> _Probe:
        return _Probe(direction, slopes(self._arguments, self._floats, name, direction, _STEP), {})

    def _doubted(self, name: str, probe: _Probe) -> _Probe:
        nudges = {
            key: self._unit * self._signs(values.shape) * np.where(np.abs(values) < HUGE, values, 0)
            for key, values in self._floats.items()
        }
        nudges[name] = nudges[name] + self._unit * probe.direction * (self._floats[name] == 0)
        # Other steps also bring out what the differences themselves get wrong.
        around = [
            slopes(
                self._arguments,
                {key: values + sign * nudges[key] for key, values in self._floats.items()},
                name,
                probe.direction,
                step,
            )
            for sign, step in ((1, _STEP / 2), (-1, _STEP * 2))
        ]
        return probe._replace(
            doubts={
                i: np.maximum(*(np.abs(each[i] - probe.slopes[i]) for each in around)) for i in self._results
            }
        )

    def _unsteady(self, probes: list[_Probe]) -> Iterator[tuple[int, Array, bool]]:
        """For each result, the elements whose slopes cannot be trusted, and whether any is not finite."""
        # The lowest float, as a mask has it, swallows a step that is added to it.
        swallows = any((np.isfinite(v) & (np.abs(v) >= HUGE)).any() for v in self._floats.values())
        for index, view in self._results.items():
            broken = ~np.isfinite(as_stored(np.asarray(self._arguments.expected()[index]), view.dtype))
            unsteady = np.zeros(view.shape, bool)
            for probe in probes:
                slope, doubt = probe.slopes[index], probe.doubts[index]
                broken = broken | ~np.isfinite(doubt)
                typical = math.sqrt(
                    np.square(slope, where=~broken, out=np.zeros(view.shape)).sum() / max(1, view.size)
                )
                unsteady = unsteady | (doubt > math.sqrt(self._unit) * typical) | (swallows & (slope == 0))
            yield index, unsteady | broken, bool(broken.any())

    def _away_from_kinks(self, device: Device, name: str, upstream: Upstream) -> Deviation:
        with np.errstate(all="ignore"):
            directions = [self._direction(name, keep_ties=True) for _ in range(_DIRECTIONS)]
            probes = [self._doubted(name, self._probe(name, each)) for each in directions]
            unsteady = list(self._unsteady(probes))
        upstream = {index: np.where(left_out, 0, upstream[index]) for index, left_out, _ in unsteady}
        found = [each[name] for each in tape_gradients(device, self._plan, self._arguments, upstream)]
        # Where the op has a pole, a rule multiplies 0 by infinity. An f16 sum may simply overflow.
        pole, halves = any(broken for *_, broken in unsteady), self._arguments.inputs[name].dtype == "f16"
        lost = (np.isnan(found) & pole | np.isinf(found) & (pole or halves)).any(0)
        if lost.any():
            probes = [
                self._probe(name, np.where(lost, 0, each.direction))._replace(doubts=each.doubts)
                for each in probes
            ]
        return self._compare(name, [np.where(lost, 0, each) for each in found], probes, upstream)

    def _compare(self, name: str, found: list[Array], probes: list[_Probe], upstream: Upstream) -> Deviation:
        def weighted(arrays: Mapping[int, Array] | list[Array]) -> Array:
            terms = [np.where(grad == 0, 0, grad * arrays[i]).ravel() for i, grad in upstream.items()]
            return np.concatenate(terms)

        with np.errstate(all="ignore"):
            terms = [weighted(probe.slopes) for probe in probes]
            misses = [
                [
                    (each * probe.direction).sum() - part.sum()
                    for probe, part in zip(probes, terms, strict=True)
                ]
                for each in found
            ]
            error = float(np.square(misses).mean(1).max())
            signal = float(np.square(terms).sum(1).mean())
            unavoidable = 0.0
            if probes[0].doubts:
                # A gradient next to zero is a difference of terms that are about as large as the results.
                sizes = {i: 1 + np.abs(self._arguments.expected()[i]) for i in upstream}
                unavoidable = self._unit**2 * float(np.square(weighted(sizes)).sum())
                unavoidable += float(np.square([weighted(probe.doubts) for probe in probes]).sum(1).mean())
        tolerance = gradient_tolerance(self._arguments, self._plan, name) + self._rounding
        subject = f"the gradient of {name}"
        if not math.isfinite(error) or not signal:
            return Deviation(subject, 0.0 if error <= _SPREAD * unavoidable else math.inf, tolerance)
        return Deviation(subject, error / signal, _SPREAD * (tolerance + unavoidable / signal))
