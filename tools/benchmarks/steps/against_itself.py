"""The steps that time two uses of a real model in turns: a batch beside one text, and DPO beside plain."""

import math
from collections.abc import Iterator
from statistics import median

from .. import cases
from ..bench import Bench, Case, both, ratios
from ..race import Measurement
from ..results import Row, Values
from .whole_models import TURNS, Entrants, fetched, judge_losses, random_tokens, skippable


@skippable
def batch_over_one(case: Case, bench: Bench, dtype: str) -> Iterator[Row]:
    path, generated = fetched(bench, "gguf", dtype), max(cases.BATCH_GENERATED_TOKENS // bench.sizes.scale, 2)
    # A call that ends at its first token takes the time of the prompts.
    calls = [(count, tokens) for count in (1, cases.BATCH) for tokens in (1, 1 + generated)]
    with Entrants(bench, case, "ours_models:BatchGenerator") as ours:
        ours.ask("call", "load", path, cases.BATCH_PROMPT_TOKENS, generated)
        _, *turns = ({each: ours.ask("call", "generate", *each) for each in calls} for _ in range(1 + TURNS))

    def rate(count: int, with_prompts: bool) -> Values:
        def of(name: str) -> float:
            prompts, whole = (median(x[count, tokens][name] for x in turns) for tokens in (1, 1 + generated))
            return count * ((1 + generated) / whole if with_prompts else generated / (whole - prompts))

        return ours.values({name: of(name) for name in turns[-1][calls[-1]]})

    one, batch = rate(1, False), rate(cases.BATCH, False)
    yield Row(f"{case.name}, one text of {generated} tokens", one, "tokens/s")
    yield Row(f"{case.name}, {cases.BATCH} texts", batch, "tokens/s")
    name = f"{case.name}, {cases.BATCH} over one"
    yield Row(name, ratios(batch, one), "x", least=both(cases.BATCH_OVER_ONE))
    whole = ratios(rate(cases.BATCH, True), rate(1, True))
    yield Row(f"{name}, with prompts of {cases.BATCH_PROMPT_TOKENS} tokens", whole, "x")


def judge_dpo(losses: list[float]) -> Measurement:
    if not math.isclose(losses[0], math.log(2), rel_tol=1e-3):
        return Measurement("wrong", f"the first loss of DPO is {losses[0]:.4f}, and not ln 2")
    return judge_losses(losses, None)


@skippable
def dpo_over_plain(case: Case, bench: Bench) -> Iterator[Row]:
    path, count = fetched(bench, "gguf", "q8_0"), max(cases.TRAINED_TOKENS[0] // bench.sizes.scale, 8)
    seconds: dict[str, dict[str, float]] = {"plain": {}, "dpo": {}}
    with Entrants(bench, case, "ours_models:PairTrainer") as ours:
        ours.ask("call", "load", path, random_tokens(count))
        turns = [{kind: ours.ask("timed", kind) for kind in seconds} for _ in range(1 + TURNS)]
        for name in turns[-1]["dpo"]:
            plain, dpo = ([turn[kind][name][1] for turn in turns] for kind in seconds)
            judged = judge_losses(plain, None)
            ours.found[name] = judge_dpo(dpo) if judged.status == "ok" else judged
            for kind, medians in seconds.items():
                medians[name] = median(turn[kind][name][0] for turn in turns[1:])
    plain_seconds, dpo_seconds = map(ours.values, seconds.values())
    yield Row(f"a plain step of {count} tokens", plain_seconds, "s")
    yield Row("a DPO step on the same tokens", dpo_seconds, "s")
    yield Row("DPO over plain", ratios(dpo_seconds, plain_seconds), "x", most=both(cases.DPO_OVER_PLAIN))
