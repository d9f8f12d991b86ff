"""A dry run: it settles a run and plans its step as training would, and stops there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.models.sources.opening import Source
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.train.dry_run.budget import plan_budget, shortfall
from shadegrad.train.dry_run.excerpts import spans
from shadegrad.train.dry_run.preview import Lengths, Preview, Sample
from shadegrad.train.inputs import Inputs
from shadegrad.train.ranks import Ranks
from shadegrad.train.rows.cutting import length
from shadegrad.train.rows.data import Selection
from shadegrad.train.rows.packing import counted, used
from shadegrad.train.settings import Settings
from shadegrad.train.settling import check_same_run, find_checkpoint, say_overruled, settle


def preview(
    source: Source,
    inputs: Inputs,
    options: Mapping[str, Any],
    settings: Settings,
    quantize: str | None,
    place: Path | None,
    device: sg.Device,
    ranks: Ranks,
) -> Preview:
    notes: list[str] = []
    of_data: dict[str, Any] = {}

    def observe(selection: Selection, tokenizer: Tokenizer) -> None:
        of_data.update(_figures(selection), samples=_samples(selection, tokenizer))

    say_overruled(options, inputs, notes.append)
    identity = settle(
        source, inputs, settings, quantize, place, ranks, notes.append, str, False, observe=observe
    )
    check_same_run(identity, ranks)
    found = find_checkpoint(place, inputs, identity, notes.append) if place and ranks.leads else None
    done = found[1].step if found else None
    del found
    steps, rows, matrices = identity.steps(done or 0), identity.rows, identity.start.matrices
    budget = plan_budget(identity, device, ranks.local_count)
    # A rank that failed sooner would have torchrun end the one that reports.
    ranks.wait()
    return Preview(
        **of_data,
        notes=tuple(notes),
        rows=len(rows),
        context=rows.shape[-1],
        tokens=used(rows),
        learned_tokens=counted(rows),
        batch=identity.settings.batch,
        steps=steps,
        steps_per_epoch=identity.batches.per_epoch,
        resumes_after=done,
        rank=ranks.rank,
        ranks=ranks.count,
        parameters=sum(a.size + b.size for a, b in matrices.values()),
        matrices=len(matrices),
        device=f"{device.spec}, {device.name}",
        memory=budget,
        problem=shortfall(budget, identity, device),
    )


def _figures(selection: Selection) -> dict[str, Any]:
    tallies = selection.tallies
    lengths = np.concatenate([each.lengths for each in tallies])
    return {
        "files": tuple(tallies),
        "lengths": Lengths(*map(int, np.percentile(lengths, (0, 50, 90, 99, 100), method="inverted_cdf"))),
        "examples": len(selection.training),
        "held_out": selection.held_out_count,
        "truncated": sum(each.truncated for each in tallies),
        "dropped": sum(each.empty + each.lost + each.identical for each in tallies),
    }


def _samples(selection: Selection, tokenizer: Tokenizer) -> tuple[Sample, ...]:
    """The first, the last, which is of the last file, and the longest, which shows a cut."""
    items = selection.training
    longest = max(range(len(items)), key=lambda at: length(items[at]))
    samples = []
    for at, which in sorted(({len(items) - 1: "last", longest: "longest"} | {0: "first"}).items()):
        sides = [spans(each, tokenizer) for each in items[at].sequences]
        sizes = (
            f"{sum(x.tokens for x in side if x.learned):,} of {sum(x.tokens for x in side):,}"
            for side in sides
        )
        noun, full = "pair" if sides[1:] else "example", length(items[at]) > selection.context
        title = (
            f"The {which} {noun}: {' and '.join(sizes)} tokens are learned{'; it ends at the context' * full}"
        )
        samples.append(Sample(title, *sides))
    return tuple(samples)
