"""The steps that run a large model of random weights, beside llama-bench and beside PEFT in bf16.

One contender runs at a time, since few GPUs hold such a model twice.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import cases, random_gguf
from ..bench import MIB, Bench, Case, Found, pick
from ..model_formula import CHECKED_TOKENS, ModelFormula
from ..race import Measurement
from ..random_model import RandomModel
from ..results import Row
from ..worker import NoAnswerError, Worker
from .whole_models import (
    PEFT,
    TURNS,
    SkippedError,
    judge_losses,
    llama_bench_phases,
    rate_and_speed_up,
    skippable,
    speed_rows,
)

GENERATOR, TRAINER = "ours_models:RandomGenerator", "ours_models:Trainer"
LOADING_SHARE = 0.3
"""Of the deadline. Loading gigabytes and compiling every kernel of a model is one wait."""


@contextmanager
def _written(model: RandomModel) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        try:
            random_gguf.write(model, path)
        except OSError as error:
            raise SkippedError(f"it could not be written; set TMPDIR to a larger disk: {error}") from None
        yield path


def _alone(bench: Bench, name: str, contender: tuple[str, ...], work: Callable[[Worker], Any]) -> Any:
    """What `work` gets from a fresh process, or a `Measurement` that says why it got nothing."""
    bench.deadline.check()
    with Worker(name, bench.device, bench.deadline, contender=contender, share=LOADING_SHARE) as worker:
        try:
            return work(worker)
        except NoAnswerError as error:
            return Measurement(error.status, error.note)
        finally:
            if worker.version:
                bench.results.setting[name] = worker.version


def _note_failures(bench: Bench, model: RandomModel, found: Found) -> None:
    """A model too large for the device leaves its target open, and does not fail the run."""
    bench.noted(
        Case(model.name), {name: each for name, each in found.items() if each.status != "unsupported"}
    )


@skippable
def generation(model: RandomModel, bench: Bench) -> Iterator[Row]:
    counts = bench.sizes.prompt_and_generated
    prompt, formula = model.tokens(counts[0]).tolist(), ModelFormula(model)

    def measure(worker: Worker) -> list[Measurement]:
        worker.ask("call", "load", path)
        logits = worker.ask("call", "logits", prompt, CHECKED_TOKENS, formula.columns)
        _, *prefills = (worker.ask("call", "prefill", prompt) for _ in range(1 + TURNS))
        # From one token, as llama-bench generates.
        _, *texts = (worker.ask("call", "decode", prompt[0], counts[1]) for _ in range(1 + TURNS))
        seconds, tokens = zip(*texts, strict=True)
        if fault := formula.fault_in_logits(prompt, logits) or formula.fault_in_greedy_text(tokens[-1]):
            raise NoAnswerError("wrong", fault)
        return [Measurement("ok", turns=prefills), Measurement("ok", turns=list(seconds))]

    phases: list[Found] = [{}, {}]
    with _written(model) as path:
        for backend in bench.backends:
            found = _alone(bench, backend, (GENERATOR, backend), measure)
            phases[0][backend], phases[1][backend] = [found] * 2 if isinstance(found, Measurement) else found
        _note_failures(bench, model, phases[0])
        phases = llama_bench_phases(bench, phases, path, counts, TURNS)
    targets = dict.fromkeys(cases.OVER_LLAMA_BENCH, cases.GPU_OVER_LLAMA_BENCH)
    yield from speed_rows(model.name, targets, counts, phases)


@skippable
def training_step(model: RandomModel, bench: Bench) -> Iterator[Row]:
    count = bench.sizes.trained_tokens
    tokens, found, first_losses = model.tokens(count + 1), {}, {}

    def measure(worker: Worker, *loaded: Any) -> Measurement:
        worker.ask("call", "load", *loaded)
        seconds, losses = zip(*(worker.ask("timed", "step") for _ in range(1 + TURNS)), strict=True)
        judged = judge_losses(list(losses), first_losses.get(PEFT), cases.SAME_WEIGHTS_LOSS_TOLERANCE)
        if judged.status == "ok":
            judged.turns, judged.peak_bytes = list(seconds[1:]), worker.ask("call", "peak_bytes")
            first_losses[worker.name] = losses[0]
        return judged

    if "pytorch" in bench.workers:
        found[PEFT] = _alone(bench, PEFT, ("peft_lora:PeftBf16",), lambda each: measure(each, model, tokens))
    with _written(model) as path:
        found = {
            name: _alone(bench, name, (TRAINER, name), lambda each: measure(each, path, tokens, "auto"))
            for name in bench.backends
        } | found
    _note_failures(bench, model, found)
    yield from rate_and_speed_up(f"{model.name}, a step of {count} tokens", count, found, {})
    yield Row(f"{model.name}, peak memory", pick(found, "peak_bytes", 1 / MIB), "MiB")
