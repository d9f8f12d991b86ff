"""Finds, for each choice that an op's plan makes, the fastest option whose result is right."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from statistics import median
from typing import NamedTuple

from shadegrad.core.cases import Case
from shadegrad.core.errors import DeviceLostError, LimitError
from shadegrad.core.planner import OpPlan, Target
from shadegrad.runtime.device import Device
from shadegrad.runtime.execution.storage import Storage
from shadegrad.runtime.inspection import Inspector, PlanRunner
from shadegrad.runtime.op import Op
from shadegrad.runtime.settings import PRECISIONS
from shadegrad.runtime.tensor_base import value_of
from shadegrad.runtime.tuning import TuningFile
from shadegrad.testing.arguments import Arguments, plan_for
from shadegrad.testing.compare import ROUNDING_TOLERANCE, complaint
from shadegrad.testing.guarded import Fault, deviations
from shadegrad.testing.race import Timer, race, time_ratio


class Verdict(NamedTuple):
    """A choice that has been timed and stored."""

    key: str
    default: str
    before: str
    winner: str
    seconds: Mapping[str, float]
    """For a call, with each option that was right."""


class Rejection(NamedTuple):
    """An option, or a whole case, that could not be timed."""

    subject: str
    reason: str
    wrong: bool
    """False if it is only too much for this device."""


def _rejection(subject: str, error: Exception) -> Rejection:
    if isinstance(error, DeviceLostError):
        raise error
    too_much = isinstance(error, LimitError | MemoryError)
    return Rejection(subject, str(error) or type(error).__name__, not too_much)


def seconds_taken(device: Device, plan: OpPlan, inputs: list[Storage]) -> Timer:
    runner = PlanRunner(device, plan, inputs)

    def burst(calls: int) -> None:
        for _ in range(calls):
            runner.run()

    return lambda calls: Inspector(device).seconds(partial(burst, calls))


class _Call:
    """A case on a device. Its data is made only when a choice needs it."""

    def __init__(self, op: Op, case: Case, device: Device) -> None:
        self.op, self.case, self.device = op, case, device

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.op, self.case)

    @cached_property
    def inputs(self) -> list[Storage]:
        return [value_of(tensor).storage for tensor in self.arguments.tensors(self.device).values()]

    def plan(self, precision: str, tuning: Mapping[str, str]) -> OpPlan:
        return plan_for(self.op, self.case, Target(self.device.limits, precision, None, tuning))

    def check(self, plan: OpPlan, precision: str) -> None:
        own = [ROUNDING_TOLERANCE[name] for name in self.op.schedules if name in ROUNDING_TOLERANCE]
        rounding = max(own or ROUNDING_TOLERANCE.values()) if precision == "fast" else 0.0
        if problem := complaint(deviations(self.device, plan, self.arguments, rounding)):
            raise Fault(problem)


class Tuner:
    """Settles each choice once, with the first case that makes it, and stores it at once."""

    def __init__(self, device: Device, file: TuningFile, announce: Callable[[str], None]) -> None:
        self._device, self._file, self._announce = device, file, announce
        self._winners = file.read() or {}
        self._settled: set[tuple[str, frozenset[str], str]] = set()
        self._ratios: dict[str, dict[str, float]] = {}
        """By key, each option's worst showing: calls that share a key may differ in their options."""

    def tune(self, op: Op, case: Case) -> Iterator[Verdict | Rejection]:
        call = _Call(op, case, self._device)
        for precision in PRECISIONS:
            try:
                # A winner may bring choices of its own.
                while choice := self._next_choice(call, precision):
                    yield from self._settle(call, precision, *choice)
            except OSError:
                raise
            except Exception as error:
                yield _rejection(f"{op.name}({case}), {precision}", error)

    def _next_choice(self, call: _Call, precision: str) -> tuple[str, tuple[str, ...]] | None:
        for key, options in call.plan(precision, self._winners).choices.items():
            if (contest := (key, frozenset(options), options[0])) not in self._settled:
                self._settled.add(contest)
                return key, options
        return None

    def _settle(
        self, call: _Call, precision: str, key: str, options: tuple[str, ...]
    ) -> Iterator[Verdict | Rejection]:
        default, timers, ratios = options[0], {}, self._ratios.setdefault(key, {})
        self._announce(f"{key}: reference")
        call.arguments.expected()
        inputs = call.inputs
        for option in options:
            self._announce(f"{key}: checking {option}")
            try:
                plan = call.plan(precision, {**self._winners, key: option})
                call.check(plan, precision)
                timers[option] = seconds_taken(self._device, plan, inputs)
            except Exception as error:
                ratios[option] = math.inf
                yield _rejection(f"{key}: {option}, on {call.op.name}({call.case})", error)
        self._announce(f"{key}: timing")
        samples = race(timers) if timers else {}
        seconds = {option: median(each) for option, each in samples.items()}
        for option in samples.keys() - {default}:
            if default in samples:
                ratio = time_ratio(samples[option], samples[default])
            else:
                # Any option that works beats a default that does not.
                ratio = seconds[option] / sum(seconds.values()) / 2
            ratios[option] = max(ratios.get(option, 0.0), ratio)
        winner = min(
            (option for option in ratios if ratios[option] < 1), key=ratios.__getitem__, default=None
        )
        before = self._winners.pop(key, None)
        if winner is not None:
            self._winners[key] = winner
        self._file.store(key, winner)
        if seconds:
            was, now = (name if name in options else default for name in (before or "", winner or ""))
            yield Verdict(key, default, was, now, seconds)
