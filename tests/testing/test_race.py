"""Races between made-up timers."""

from collections import Counter

import numpy as np
import pytest

from shadegrad.testing.race import BUDGET_SECONDS, FEWEST_ROUNDS, MOST_ROUNDS, race, time_ratio


def run(costs, disturbance=lambda: 1.0):
    """The ratios to the first option, and the seconds that each one was given."""
    spent = Counter()

    def timer(name):
        def seconds(calls):
            spent[name] += (taken := calls * costs[name] * disturbance())
            return taken

        return seconds

    samples = race({name: timer(name) for name in costs})
    return {name: time_ratio(each, samples["default"]) for name, each in samples.items()}, samples, spent


@pytest.mark.parametrize(("cost", "ratio"), [(0.5, 0.5), (0.9, 0.9), (0.97, 1.0), (1.0, 1.0), (1.2, 1.2)])
def test_only_a_clear_win_counts(cost, ratio):
    assert run({"default": 1e-4, "rival": cost * 1e-4})[0]["rival"] == pytest.approx(ratio)


def test_noise_rarely_passes_for_a_win_and_does_not_hide_one():
    rng = np.random.default_rng(0)
    costs = {"default": 1e-3, "same": 1e-3, "better": 7e-4}

    def noise():
        return rng.uniform(1, 1.3) * (4 if rng.random() < 0.03 else 1)

    results = [run(costs, noise)[0] for _ in range(100)]
    assert sum(each["same"] < 1 for each in results) <= 2
    assert sum(each["better"] < 1 for each in results) >= 95


def test_a_machine_that_speeds_up_favours_nobody():
    speeds = iter(0.9 ** np.arange(100))
    assert run({"default": 1e-3, "same": 1e-3}, lambda: next(speeds))[0]["same"] >= 1


def test_hopeless_options_leave_early():
    _, samples, _ = run({"default": 1e-3, "close": 1.1e-3, "slow": 2e-3, "hopeless": 1e-2})
    assert [len(each) for each in samples.values()] == [MOST_ROUNDS, MOST_ROUNDS, FEWEST_ROUNDS, 1]


def test_the_budget_bounds_a_race():
    assert run({"default": 0.1, "rival": 0.09})[2].total() < BUDGET_SECONDS + 0.2
    ratios, samples, _ = run({"default": 10.0, "rival": 9.0})
    assert (len(samples["rival"]), ratios["rival"]) == (FEWEST_ROUNDS, 0.9)
