"""What a dry run finds out about a run, and the report that it prints as."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.filesize import decimal

from shadegrad.train.dry_run.budget import Budget
from shadegrad.train.dry_run.excerpts import Span, marked_lines, printable
from shadegrad.train.readers.reading import count
from shadegrad.train.rows.cutting import Tally

_WIDTH, _LABEL = 100, 11
_MOST_FILES = 5
_WRAPPER = textwrap.TextWrapper(
    _WIDTH - _LABEL, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
)


class Sample(NamedTuple):
    """An example as the model would read it."""

    title: str
    spans: tuple[Span, ...]
    """For a pair, those of the prompt and the chosen answer."""
    rejected: tuple[Span, ...] = ()
    """For a pair, those of the prompt and the other answer."""


class Lengths(NamedTuple):
    """The tokens of all examples, held-out ones too, before cutting. Each answer of a pair has its prompt."""

    shortest: int
    median: int
    p90: int
    p99: int
    longest: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Preview:
    """What `finetune(..., dry_run=True)` gives. A pair counts as one example."""

    samples: tuple[Sample, ...]
    files: tuple[Tally, ...]
    lengths: Lengths
    examples: int
    """Those to train on."""
    held_out: int
    truncated: int
    dropped: int
    """For having nothing to learn, before or after they were cut. `notes` tells of other causes."""
    notes: tuple[str, ...]
    """All that the run would warn of, such as records and text that are left out."""
    rows: int
    context: int
    tokens: int
    """In the rows to train on."""
    learned_tokens: int
    batch: int
    """The rows of a step, over all ranks."""
    steps: int
    steps_per_epoch: int
    resumes_after: int | None
    """The step of the checkpoint that the run would go on from."""
    rank: int
    ranks: int
    parameters: int
    """The adapter's."""
    matrices: int
    """Those of the model that are adapted."""
    device: str
    memory: Budget
    problem: str | None
    """Why the run does not fit, and what would help."""

    @property
    def fits(self) -> bool:
        return self.problem is None

    def __repr__(self) -> str:
        lines = [line for each in self.samples for line in (*_shown(each), "")]
        for label, texts in self._sections():
            for number, line in enumerate(x for text in texts for x in _WRAPPER.wrap(printable(text))):
                lines.append(f"{'' if number else label:{_LABEL}}{line}")
        return "\n".join(lines)

    def _sections(self) -> Iterator[tuple[str, Sequence[str]]]:
        shortest, median, p90, p99, longest = self.lengths
        spread = f"shortest {shortest:,}, median {median:,}, 90% up to {p90:,}, 99% up to {p99:,}"
        yield "Data", list(self._data())
        yield "Lengths", [f"{spread}, longest {count(longest, 'token')}"]
        yield "Notes", self.notes or ["nothing is cut or left out"]
        yield "Steps", list(self._steps())
        yield "Adapter", [f"{self.parameters:,} trainable parameters, on {self.matrices:,} of the matrices"]
        yield "Device", [self.device]
        yield "Memory", list(self._memory())
        yield "Result", [self.problem or "the run fits. Nothing was trained or written."]

    def _data(self) -> Iterator[str]:
        noun = "pair" if self.samples[0].rejected else "example"
        if len(self.files) > 1:
            for each in self.files[:_MOST_FILES]:
                yield f"{each.name}: {count(each.examples, noun)}, {each.truncated:,} truncated"
            if rest := self.files[_MOST_FILES:]:
                yield f"and {count(len(rest), 'more file')}"
        kept = f"{count(self.examples, noun)} to train on, {self.held_out:,} held out"
        yield f"{kept}, {self.truncated:,} truncated"
        rows = f"{count(self.rows, 'row')} of {self.context:,} tokens"
        full = self.tokens / (self.rows * self.context)
        yield f"{rows}, {full:.0%} full: {count(self.tokens, 'token')}, {self.learned_tokens:,} to learn"

    def _steps(self) -> Iterator[str]:
        epochs = self.steps / self.steps_per_epoch
        length = count(int(epochs), "epoch") if epochs.is_integer() else f"{epochs:.3g} epochs"
        shared = f", shared by {self.ranks} ranks" * (self.ranks > 1)
        yield (
            f"{count(self.steps, 'step')}: {length} of {count(self.steps_per_epoch, 'step')}, "
            f"with a batch of {count(self.batch, 'row')}{shared}"
        )
        if self.resumes_after is not None:
            yield f"resuming after step {self.resumes_after:,}, with {self.steps - self.resumes_after:,} left"

    def _memory(self) -> Iterator[str]:
        memory, bound = self.memory, "at least " * self.memory.at_least
        yield f"{bound}{decimal(memory.total)}{_of(memory.free)}"
        parts = [
            (decimal(memory.weights), "weights"),
            (decimal(memory.adapter), "the adapter, its gradient and AdamW's state"),
            (decimal(memory.step), f"{'or more for ' * memory.at_least}a step, {memory.saving}"),
        ]
        for size, what in parts[:2] if memory.past_limit else parts:
            yield f"  {size:>{max(len(each) for each, _ in parts)}}  {what}"
        if memory.host:
            yield f"{bound}{decimal(memory.host)}{_of(memory.host_free)} on the host"


def _of(free: int | None) -> str:
    return " (what is free is unknown)" if free is None else f" of the {decimal(free)} that are free"


def _shown(sample: Sample) -> Iterator[str]:
    yield printable(sample.title)
    spans, rejected = sample.spans, sample.rejected
    if not rejected:
        lines = [*marked_lines(spans)]
    elif spans[0] == rejected[0]:
        lines = [*marked_lines(spans, "chosen"), *marked_lines(rejected[1:], "rejected")]
    else:
        lines = [*marked_lines(spans, "chosen"), *marked_lines(rejected, "rejected")]
    yield from (f"  {line}" for line in lines)
