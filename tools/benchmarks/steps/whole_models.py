"""The steps that run a real model: generation beside llama-bench, and fine-tuning beside PEFT."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .. import cases
from ..bench import MIB, Bench, Case, Found, both, pick, ratios, speed_up
from ..contenders import llama_bench
from ..data import Array
from ..race import Measurement
from ..results import BACKENDS, Row, Values
from ..worker import NoAnswerError, Worker

TURNS = 3
LLAMA_BENCH_TURNS = 2
"""It runs everything in two ways, and is slow on a software driver."""
LLAMA_BENCH, PEFT = "llama-bench", "peft"
GENERATOR, TRAINER = "ours_models:Generator", "ours_models:Trainer"


class SkippedError(Exception):
    """The model cannot be had."""


class Entrants(ExitStack):
    """Contenders in fresh processes. One that fails is asked nothing more, and `found` says why."""

    def __init__(self, bench: Bench, case: Case, ours: str, peers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._bench, self._case = bench, case
        makers = {name: (ours, name) for name in bench.backends}
        makers |= {name: (path,) for name, path in (peers or {}).items()}
        self.found = {name: Measurement("ok") for name in makers}
        self._workers = {
            name: self.enter_context(Worker(name, bench.device, bench.deadline, contender=maker))
            for name, maker in makers.items()
        }

    def __exit__(self, *details: Any) -> None:
        self._bench.noted(self._case, self.found)
        self._bench.results.setting |= {
            name: each.version for name, each in self._workers.items() if each.version
        }
        super().__exit__(*details)

    def ask(self, method: str, *args: Any, only: list[str] | None = None) -> dict[str, Any]:
        """One after the other, so that none disturbs another's time."""
        answers = {}
        for name, worker in self._workers.items():
            if self.found[name].status == "ok" and (only is None or name in only):
                try:
                    answers[name] = worker.ask(method, *args)
                except NoAnswerError as error:
                    self.found[name] = Measurement(error.status, error.note)
        return answers

    def values(self, numbers: Mapping[str, float], scale: float = 1.0) -> Values:
        return {
            name: numbers[name] * scale if each.status == "ok" else each.status
            for name, each in self.found.items()
        }


def skippable(step: Callable[..., Iterator[Row]]) -> Callable[..., Iterator[Row]]:
    @functools.wraps(step)
    def run(case: Case, bench: Bench, **options: Any) -> Iterator[Row]:
        try:
            yield from step(case, bench, **options)
        except SkippedError as error:
            yield Row(case.name, dict.fromkeys(bench.backends, "skipped"), notes=[f"{case.name}: {error}"])

    return run


def fetched(bench: Bench, method: str, *args: str) -> Any:
    with Worker("model", bench.device, bench.deadline, contender=("model_files:ModelFiles",)) as worker:
        try:
            return worker.ask("call", method, *args)
        except NoAnswerError as error:
            if error.status != "missing":
                bench.results.failures.append(f"{cases.MODEL}: {error.status}: {error.note}")
            raise SkippedError(f"it needs the `models` extra and {cases.MODEL}: {error.note}") from None


def llama_bench_phases(
    bench: Bench, phases: list[Found], path: Path, counts: tuple[int, int], turns: int
) -> list[Found]:
    """Adds its times for the prompt and for generation to ours."""
    if "ggml" not in bench.workers:
        return phases
    try:
        version, *theirs = llama_bench.run(bench.device, bench.deadline, path, *counts, turns)
        bench.results.setting[LLAMA_BENCH] = version
    except NoAnswerError as error:
        theirs = [Measurement(error.status, error.note)] * 2
    return [found | {LLAMA_BENCH: each} for found, each in zip(phases, theirs, strict=True)]


def speed_rows(
    model: str, targets: Mapping[str, float], counts: tuple[int, int], phases: list[Found]
) -> Iterator[Row]:
    for (label, least), count, found in zip(targets.items(), counts, phases, strict=True):
        yield from rate_and_speed_up(f"{model}, {label} of {count} tokens", count, found, both(least))


def rate_and_speed_up(name: str, tokens: int, found: Found, least: dict[str, float]) -> Iterator[Row]:
    notes = [
        f"{who}: {each.note}" for who, each in found.items() if each.status in ("missing", "unsupported")
    ]
    yield Row(name, ratios(dict.fromkeys(found, tokens), pick(found)), "tokens/s", notes=notes)
    row = speed_up(Case(f"{name}, speed-up"), found, least)
    row.milliseconds = {}
    yield row


@skippable
def generation(case: Case, bench: Bench, dtype: str) -> Iterator[Row]:
    path = fetched(bench, "gguf", dtype)
    # A shorter prompt would not show the model what to repeat.
    counts = (
        max(cases.PROMPT_TOKENS // bench.sizes.scale, 32),
        max(cases.GENERATED_TOKENS // bench.sizes.scale, 2),
    )
    with Entrants(bench, case, GENERATOR) as ours:
        ours.ask("call", "load", path, *counts)
        _, *turns = (ours.ask("call", "generate") for _ in range(1 + TURNS))
        held = ours.ask("call", "device_bytes")
    phases = [dict(ours.found), dict(ours.found)]
    for index, found in enumerate(phases):
        found |= {name: Measurement("ok", turns=[turn[name][index] for turn in turns]) for name in held}
    phases = llama_bench_phases(bench, phases, path, counts, LLAMA_BENCH_TURNS)
    yield from speed_rows(case.name, cases.OVER_LLAMA_BENCH, counts, phases)
    yield from generation_memory(case, ours, held)


def generation_memory(case: Case, ours: Entrants, held: Mapping[str, tuple[int, ...]]) -> Iterator[Row]:
    peaks = ours.values({name: each[0] for name, each in held.items()}, 1 / MIB)
    allowed, notes = {}, []
    for name, (_, weights, cache, plan) in held.items():
        allowed[name] = (cases.WEIGHTS_SLACK * weights + cache + plan) / MIB
        parts = f"weights {weights / MIB:.1f}, cache {cache / MIB:.1f}, largest plan {plan / MIB:.1f}"
        notes.append(f"{name}, {case.name}, in MiB: {parts}")
    yield Row(f"{case.name}, peak device memory", peaks, "MiB", notes=notes)
    name = f"{case.name}, over {cases.WEIGHTS_SLACK} x weights + cache + plan"
    yield Row(name, ratios(peaks, ours.values(allowed)), "x", most=both(1))


def random_tokens(count: int) -> Array:
    """Random, so that the loss is large, and steady under quantisation. The last is only a target."""
    return np.random.default_rng(0).integers(100, 40_000, count + 1, np.int32)


def judge_losses(
    losses: list[float], peers_first: float | None, tolerance: float = cases.LOSS_TOLERANCE
) -> Measurement:
    """Every step sees the same row, and the first sees the base model alone."""
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        return Measurement("wrong", f"the loss does not fall: {losses}")
    if peers_first is not None and not math.isclose(losses[0], peers_first, rel_tol=tolerance):
        return Measurement("wrong", f"the first loss is {losses[0]:.4f}, and PEFT's {peers_first:.4f}")
    return Measurement("ok")


def over_peft(values: Values, scale: float = 1.0) -> Values:
    theirs, ours = values.get(PEFT), {name: each for name, each in values.items() if name in BACKENDS}
    return ratios(ours, dict.fromkeys(ours, theirs / scale if isinstance(theirs, float) else "no peer"))


@skippable
def training_step(case: Case, bench: Bench) -> Iterator[Row]:
    path, count = fetched(bench, "gguf", "q8_0"), max(cases.TRAINED_TOKENS[0] // bench.sizes.scale, 8)
    peers = {PEFT: "peft_lora:Peft"} if "pytorch" in bench.workers else {}
    folder = peers and fetched(bench, "folder")
    with Entrants(bench, case, TRAINER, peers) as entrants:
        entrants.ask("call", "load", path, random_tokens(count), only=bench.backends)
        entrants.ask("call", "load", folder, random_tokens(count), only=[PEFT])
        steps = [entrants.ask("timed", "step") for _ in range(1 + TURNS)]
        resident = entrants.ask("peak_resident_bytes")
        peers_first = steps[0][PEFT][1] if PEFT in resident else None
        for name in resident:
            seconds, losses = zip(*(step[name] for step in steps), strict=True)
            entrants.found[name] = judge_losses(list(losses), peers_first)
            entrants.found[name].turns = list(seconds[1:])
    seconds, memory = pick(entrants.found), entrants.values(resident, 1 / MIB)
    notes = [f"{PEFT}: {each.note}" for name, each in entrants.found.items() if name == PEFT and each.note]
    yield Row(f"a warm step of {count} tokens", seconds, "s", notes=notes)
    yield Row("a warm step, over PEFT's", over_peft(seconds), "x", most=both(cases.STEP_OVER_PEFT))
    yield Row("peak resident memory", memory, "MiB")
    yield Row(
        "peak resident memory, of PEFT's", over_peft(memory, 100), "%", most=both(cases.PERCENT_OF_PEFT)
    )


@skippable
def training_memory(case: Case, bench: Bench) -> Iterator[Row]:
    path, held = fetched(bench, "gguf", "q8_0"), {}
    for count in dict.fromkeys(max(each // bench.sizes.scale, 2) for each in cases.TRAINED_TOKENS):
        with Entrants(bench, case, TRAINER) as ours:
            held[count] = ours.values(ours.ask("call", "load", path, random_tokens(count)), 1 / MIB)
        yield Row(f"device memory beyond the base, {count} tokens", held[count], "MiB")
    for short, long in itertools.pairwise(held):
        growth = ratios(held[long], held[short])
        yield Row(
            f"device memory, {long} over {short}", growth, "x", most=both(long / short * cases.LINEAR_SLACK)
        )
