"""A token costs one read-back, and on a GPU the next step is queued before the host waits for it."""

from types import SimpleNamespace

import numpy as np
import pytest
from model_fixtures import load_small

import shadegrad as sg
from shadegrad.models import decoding
from shadegrad.models.plans import InferencePlans
from shadegrad.models.sampling import Picking
from shadegrad.runtime.readback import overlaps_host

PROMPT = np.random.default_rng(0).integers(3, 250, 5).tolist()
SAMPLED = {"temperature": 2, "seed": 1}


@pytest.fixture(scope="module")
def model(plain_model):
    return load_small(plain_model, device="vulkan")


@pytest.fixture
def ahead(monkeypatch):
    """Sets whether steps are queued ahead, so that any device tests both ways with the same shaders."""
    return lambda on: monkeypatch.setattr(InferencePlans, "can_queue_ahead", lambda *_: on)


@pytest.fixture
def calls(model, monkeypatch):
    backend, made = model.device._connection.queue.backend, []

    def noting(name, real):
        def call(*given):
            # A wait that runs out is repeated.
            if (result := real(*given)) is not False:
                made.append(name)
            return result

        return call

    for name in ("submit", "replay", "write", "start_read", "finish_read"):
        monkeypatch.setattr(backend, name, noting(name, getattr(backend, name)))
    return made


def finished(model, most, prompt=PROMPT, **options):
    answer = model.generate(prompt, most, **SAMPLED | options)
    answer.text()
    return answer


def after_the_first_token(calls):
    return " ".join(calls[calls.index("finish_read") + 1 :]).replace("replay start_read", "step")


@pytest.mark.parametrize(
    ("on", "order"),
    [
        (False, "step finish_read step finish_read step finish_read"),
        (True, "step step finish_read step finish_read finish_read"),
    ],
)
@pytest.mark.parametrize(("most", "prompt", "reason"), [(4, PROMPT, "length"), (None, [5] * 61, "context")])
def test_a_token_is_one_replay_and_one_read_back_and_none_is_queued_past_the_end(
    model, ahead, calls, on, order, most, prompt, reason
):
    ahead(on)
    finished(model, most, prompt, temperature=0)
    calls.clear()
    answer = finished(model, most, prompt, temperature=0)
    assert after_the_first_token(calls) == order
    assert (answer.reason, len(answer.tokens), answer.steps) == (reason, 4, 3)


def test_a_step_in_vain_changes_nothing(model, ahead):
    ahead(False)
    expected = finished(model, 12).tokens
    stop = next(token for at, token in enumerate(expected) if at > 2 and token not in expected[:at])
    ahead(True)
    stopped = finished(model, 12, stop=stop)
    assert (stopped.tokens, stopped.steps) == (expected[: expected.index(stop)], expected.index(stop))
    assert finished(model, 12).tokens == expected
    abandoned = model.generate(PROMPT, 12, **SAMPLED)
    while len(abandoned.tokens) < 2:
        next(abandoned)
    assert finished(model, 12).tokens == expected
    with pytest.raises(sg.ArgumentError, match="later call"):
        abandoned.text()


def test_only_a_gpu_that_takes_a_whole_step_at_once_gets_it_ahead(model):
    gpu = sg.device("vulkan@nvidia")
    assert [overlaps_host(gpu, submissions) for submissions in (1, 3, 4)] == [True, True, False]
    with sg.precision("fast"):
        assert model._plans.can_queue_ahead(Picking(40)) == (model.device.kind != "software")


class Simulated:
    """Plans whose every step takes a second, and their clock."""

    def __init__(self, ahead):
        self.now = self.busy_until = 0.0
        self.can_queue_ahead, self.perf_counter = lambda _: ahead, lambda: self.now

    def next_token(self, picking):
        self.busy_until = end = max(self.now, self.busy_until) + 1
        return SimpleNamespace(wait=lambda: [setattr(self, "now", max(self.now, end))])


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize("pause", [0, 0.5, 30])
def test_a_steps_time_does_not_depend_on_the_callers_loop(monkeypatch, on, pause):
    gpu = Simulated(on)
    monkeypatch.setattr(decoding, "time", gpu)
    seconds = []
    for each in decoding.decode(gpu, 0, 5):
        seconds.append(each.seconds)
        gpu.now += pause
    assert seconds == [1] * 5
