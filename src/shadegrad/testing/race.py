"""Times rival options against each other, on a machine whose speed drifts and jumps."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

Timer = Callable[[int], float]
"""Runs an option this many times, and gives the seconds that took."""

CLEAR_WIN = 0.95
"""The share of the default's time that an option must stay under."""
BUDGET_SECONDS = 2.0
"""For one race, though it always gets the fewest rounds."""
FEWEST_ROUNDS, MOST_ROUNDS = 3, 15
_BURST_SECONDS = 5e-3
_LONGEST_BURST = 64
_HOPELESS_AT_ONCE, _HOPELESS = 3.0, 1.5
"""Times the leader's best time, after the first rounds and after later ones."""


def race(timers: Mapping[str, Timer]) -> dict[str, list[float]]:
    """Each option's seconds a call, round by round. The first is the default, which runs to the end."""
    default = next(iter(timers))
    # This also warms up the pool, the caches and the device's clock.
    estimates = {name: max(timer(1), 1e-7) for name, timer in timers.items()}
    calls = {
        name: min(max(round(_BURST_SECONDS / each), 1), _LONGEST_BURST) for name, each in estimates.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in timers}
    running, spent = list(timers), sum(estimates.values())
    for done in range(1, MOST_ROUNDS + 1):
        # Each round starts with another option, so that none always follows the same one.
        start = done % len(running)
        for name in running[start:] + running[:start]:
            seconds = max(timers[name](calls[name]), 1e-9)
            samples[name].append(seconds / calls[name])
            spent += seconds
        # A disturbance only ever adds time, so hope is judged by the best.
        best = {name: min(estimates[name], *samples[name]) for name in running}
        limit = min(best.values()) * (_HOPELESS if done >= FEWEST_ROUNDS else _HOPELESS_AT_ONCE)
        running = [name for name in running if name == default or best[name] <= limit]
        decided = len(running) == 2 and best[default] > limit
        if len(running) == 1 or (done >= FEWEST_ROUNDS and (decided or spent >= BUDGET_SECONDS)):
            break
    return samples


def time_ratio(option: Sequence[float], default: Sequence[float]) -> float:
    """An option's time as a share of the default's, but at least 1 unless it clearly won."""
    # Within a round both met the same machine.
    ratios = [mine / theirs for mine, theirs in zip(option, default, strict=False)]
    steady = len(ratios) >= FEWEST_ROUNDS and sum(ratio >= 1 for ratio in ratios) <= len(ratios) // 7
    ratio = median(ratios)
    return ratio if steady and ratio <= CLEAR_WIN else max(ratio, 1.0)
