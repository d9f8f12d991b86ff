"""The cases and draws of an op that does not state them: each from the other, or from what `plan` accepts."""

import inspect
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from shadegrad.core.cases import LAYOUTS, Case, Draw, Input, integers, uniform
from shadegrad.core.dtypes import I32, as_dtype
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, Error
from shadegrad.core.planner import OpPlan, Target
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.plannable import Plannable

T = TypeVar("T")
Reference = Callable[..., Any]

_TARGET = Target(PROFILES["nvidia"])
_MOST_ELEMENTS = 1 << 17
_MOST_GUESSES = 3000
_NUMBERS: Mapping[str, list[Any]] = {"float": [0.5], "int": [3, 1, 0], "bool": [True]}
_LENGTHS = (67, 5, 3, 7, 2, 11, 4, 6)
"""For different axes, innermost first. The first is just past the usual tile."""


class _Sampler(Draw):
    """Draws cases that are not empty."""

    def __init__(self, seed: int, longest: float) -> None:
        self._rng, self._longest = random.Random(seed), longest

    def choice(self, name: str, values: Sequence[T]) -> T:
        return self._rng.choice(values)

    def length(self, name: str, most: int, *, huge: int = 0, least: int = 0) -> int:
        most = int(min(most, self._longest))
        return max(least, self._rng.randint((most + 1) // 2, most))


def _elements(case: Case) -> int:
    return sum(math.prod(each.shape) for each in case.inputs.values())


def drawn_cases(draw: Callable[[Draw], Case]) -> list[Case]:
    """A few fixed draws. Two are small, for finite differences."""
    drawn = (draw(_Sampler(seed, longest)) for seed, longest in enumerate((*[math.inf] * 4, 7, 5)))
    return list({str(case): case for case in drawn}.values())


def _plan(op: Plannable, case: Case) -> OpPlan:
    views = {name: each.view(_TARGET.limits) for name, each in case.inputs.items()}
    return op.make_plan(_TARGET, views, case.options)


def _values(spec: Input) -> Any:
    values = np.broadcast_to(spec.fill(np.random.default_rng(0), spec.shape), spec.shape)
    return values.astype({"i32": np.int32, "bool": np.bool_}.get(as_dtype(spec.dtype), np.float64))


def _expected(reference: Reference, case: Case) -> list[Any]:
    with np.errstate(all="ignore"):
        results = reference(**{name: _values(each) for name, each in case.inputs.items()}, **case.options)
    return list(results) if isinstance(results, tuple | list) else [results]


def _objection(op: Plannable, reference: Reference, case: Case) -> str:
    """Why a made-up case is not one of the op's, or "". A user's code may raise anything on it."""
    where = "plan"
    try:
        shapes = [view.shape for view in _plan(op, case).outputs if view]
        where = "reference"
        expected = [np.shape(each) for each in _expected(reference, case) if each is not None]
    except Exception as error:
        return f"{where} says: {error if isinstance(error, Error) else repr(error)}"
    return "" if shapes == expected else f"reference gives the shapes {expected}, but plan {shapes}"


def _with(case: Case, inputs: Mapping[str, Input]) -> Case:
    return Case(**{**case.inputs, **inputs, **case.options})


def _resized(case: Case, lengths: Mapping[int, int]) -> Case:
    """Axes that were equally long stay so."""
    shapes = {name: tuple(lengths.get(n, n) for n in each.shape) for name, each in case.inputs.items()}
    return _with(case, {name: case.inputs[name]._replace(shape=shape) for name, shape in shapes.items()})


class Variations:
    """Draws from a list of cases."""

    def __init__(self, op: Plannable, reference: Reference, cases: Sequence[Case]) -> None:
        if not cases:
            raise ArgumentError(f"{op.name}: cases() gives nothing to draw from; yield a Case, or add draw()")
        self._op = op
        self._bases = [(case, dict(self._free_lengths(case, reference))) for case in cases]

    def _free_lengths(self, case: Case, reference: Reference) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each length that may change, with what it must be a multiple of, and its least value."""
        # Integers may be indices, which a shorter axis would not hold.
        ids = [_values(each) for each in case.inputs.values() if as_dtype(each.dtype) == I32]
        tops = [int(each.max(initial=0)) for each in ids]
        for length in dict.fromkeys(n for each in case.inputs.values() for n in each.shape if n > 1):
            for unit in (unit for unit in (1, 2, 4, 8, 16, 32, 64, 256) if length % unit == 0):
                if not _objection(self._op, reference, _resized(case, {length: length + unit})):
                    yield length, (unit, length if any(0 < top < length for top in tops) else unit)
                    break

    def draw(self, draw: Draw) -> Case:
        base, free = draw.choice("case", self._bases)
        lengths: dict[int, int] = {}
        # The innermost axes choose first, as long rows find more than large batches do.
        for at, (length, (unit, least)) in enumerate(sorted(free.items(), reverse=True)):
            rest = _elements(_resized(base, dict.fromkeys(free, 1) | lengths))
            power = max(each.shape.count(length) for each in base.inputs.values())
            room = int((_MOST_ELEMENTS / max(1, rest)) ** (1 / power))
            most = min(max(2 * length, 600 if at == 0 else 300 if at == 1 else 8), room)
            lengths[length] = unit * draw.length(f"length{at}", max(1, most // unit), least=least // unit)
        layouts = {
            name: draw.choice(f"{name}_layout", (each.layout, each.layout, *LAYOUTS))
            for name, each in base.inputs.items()
        }
        resized = _resized(base, lengths)
        varied = _with(resized, {n: each._replace(layout=layouts[n]) for n, each in resized.inputs.items()})
        return next((case for case in (varied, resized) if self._accepts(case)), base)

    def _accepts(self, case: Case) -> bool:
        """Only a deliberate refusal counts: any other error is for the fuzzer to report."""
        try:
            _plan(self._op, case)
        except Error as error:
            return not isinstance(error, ArgumentError | ArgumentTypeError)
        return True


def guessed_cases(op: Plannable, reference: Reference) -> list[Case]:
    """The first arguments that both `plan` and `reference` accept, with and without the optional tensors."""
    parameters = list(inspect.signature(op.plan).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each for each in named if each.default is each.empty]
    optional = [each for each in named if each.default is None]
    found, objections = _search(op, reference, required)
    if found is None:
        example = ", ".join(f"{each.name}=Input((5, 67))" for each in required)
        # What the reference says comes from a guess that got further.
        objection = max(objections, key=lambda text: (text.startswith("reference"), objections[text]))
        raise ArgumentError(
            f"{op.name}: found no arguments that both plan and reference accept; {objection}\n"
            f"If that is no mistake of the op's, give it a case, with your own shapes and options:\n"
            f"    def cases(self):\n        yield Case({example})"
        )
    fuller = _search(op, reference, required + optional)[0] if optional else None
    cases = [each for case in (found, fuller) if case for each in _spread(op, reference, case)]
    return list({str(case): case for case in cases}.values())


def _guesses(parameter: inspect.Parameter) -> list[Any]:
    """What an argument may be, the likeliest first."""
    annotation = str(getattr(parameter.annotation, "__name__", parameter.annotation)).split(" |")[0]
    if annotation in _NUMBERS:
        return _NUMBERS[annotation]
    floats = [Input((8,) * ndim) for ndim in (2, 1, 3, 4)]
    ids = [Input((8,) * ndim, I32, integers(0, 1)) for ndim in (1, 2)]
    return [*floats[:3], 0.5, 3, floats[3], *ids]


def _search(
    op: Plannable, reference: Reference, parameters: Sequence[inspect.Parameter]
) -> tuple[Case | None, Counter[str]]:
    guesses = [_guesses(each) for each in parameters]
    objections: Counter[str] = Counter()
    costs = range(sum(map(len, guesses)) + 1)
    ordered = itertools.chain.from_iterable(_picks(guesses, cost) for cost in costs)
    for values in itertools.islice(ordered, _MOST_GUESSES):
        case = Case(**{each.name: value for each, value in zip(parameters, values, strict=True)})
        if not (objection := _objection(op, reference, case)):
            return case, objections
        if case.inputs or not objections:
            objections[objection] += 1
    return None, objections


def _picks(guesses: Sequence[Sequence[Any]], cost: int) -> Iterator[tuple[Any, ...]]:
    """One guess from each list, such that their places in the lists add up to `cost`."""
    if not guesses:
        yield from [()] * (cost == 0)
        return
    for place, guess in enumerate(guesses[0][: cost + 1]):
        yield from ((guess, *rest) for rest in _picks(guesses[1:], cost - place))


def _spread(op: Plannable, reference: Reference, case: Case) -> list[Case]:
    """From a case whose axes are all equally long, cases in which those that may differ do."""
    if not all(np.isfinite(each).all() for each in _expected(reference, case) if each is not None):
        floats = {name: each for name, each in case.inputs.items() if each.dtype != I32}
        case = _with(case, {name: each._replace(fill=uniform(0.1, 0.9)) for name, each in floats.items()})
    by_place = {name: [f"{-at}" for at in range(len(x.shape), 0, -1)] for name, x in case.inputs.items()}
    by_name = dict(by_place)
    for stage in _plan(op, case).stages:
        for operand in stage.kernel.operands.values():
            name = dict(enumerate(case.inputs)).get(operand.view.slot)
            if name and operand.view.shape == case.inputs[name].shape:
                axes = operand.axes.removeprefix("...").split()
                by_name[name] = by_place[name][: operand.view.ndim - len(axes)] + axes
    for labels, unit in itertools.product((by_name, by_place), (1, 4, 32)):
        order = dict.fromkeys(label for each in labels.values() for label in reversed(each))
        lengths = {label: unit * n for label, n in zip(order, itertools.cycle(_LENGTHS), strict=False)}
        inputs = {
            n: x._replace(shape=tuple(map(lengths.__getitem__, labels[n]))) for n, x in case.inputs.items()
        }
        spread = _with(case, inputs)
        if _elements(spread) <= 8 * _MOST_ELEMENTS and not _objection(op, reference, spread):
            case = spread
            break
    # The first input with a batch axis, and then all of them.
    batched = {name: each._replace(shape=(9, *each.shape)) for name, each in case.inputs.items()}
    more = (_with(case, dict(list(batched.items())[:count])) for count in (1, len(batched)))
    cases = [case, *itertools.islice((each for each in more if not _objection(op, reference, each)), 1)]
    # Axes that span several tiles, one at a time.
    for length in sorted({n for each in case.inputs.values() for n in each.shape}, reverse=True)[:2]:
        longer = _resized(case, {length: length * (1000 // length + 1)})
        if _elements(longer) <= 2 * _MOST_ELEMENTS and not _objection(op, reference, longer):
            cases.append(longer)
    return cases
