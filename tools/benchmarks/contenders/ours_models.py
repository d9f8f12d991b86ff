"""shadegrad on a whole model. A process holds one model, so the device's peak is that model's."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import shadegrad as sg
from shadegrad import models
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.projections import initial_weights
from shadegrad.models.decoder import Decoder
from shadegrad.models.formats.conversion import byte_sizes
from shadegrad.models.layers.step import Capacity
from shadegrad.models.session import state_bytes
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import upload_weights
from shadegrad.train.rows.packing import Example, Pair, pack
from shadegrad.train.settings import Settings
from shadegrad.train.steps import Steps

from .. import cases
from ..contender import UnsupportedError, WrongError
from ..data import Array
from .ours import Shadegrad

REFRAIN = " one two three four five six seven eight"
SENTENCE = " The cat sat on the warm mat."
"""The 4-bit model keeps repeating this from any of its tokens, unlike the refrain."""
"""A model that works goes on repeating it, and so never stops early."""


@contextmanager
def _if_it_fits() -> Iterator[None]:
    try:
        yield
    except sg.OutOfMemoryError as error:
        raise UnsupportedError(str(error)) from None


class Generator(Shadegrad):
    def load(self, path: Path, prompt: int, generated: int) -> None:
        context = prompt + generated + 1
        self._model = models.load(path, device=self.device, context=context, chunks=[prompt], progress=False)
        tokens = list(itertools.islice(itertools.cycle(self._model.tokenizer.encode(REFRAIN)), context))
        self._prompt, self._expected = tokens[:prompt], tokens[prompt:]
        self._source = open_model(path)

    def generate(self) -> tuple[float, float]:
        """Seconds until the first token, and for all after it. Quantised weights run at fast precision."""
        answer = self._model.generate(self._prompt, len(self._expected), temperature=0)
        text = answer.text()
        if answer.tokens != self._expected:
            raise WrongError(f"it continued {REFRAIN!r} with {text!r}")
        return answer.prompt_seconds, answer.generation_seconds

    def device_bytes(self) -> tuple[int, int, int, int]:
        """The peak; then the weights as the file holds them, the cache, and the largest plan."""
        peak, tensors, chunk = self.device.memory().peak, self._source.tensors, len(self._prompt)
        weights = sum(byte_sizes(tensors, {name: each.dtype for name, each in tensors.items()}).values())
        cache = state_bytes(self._source.description, Capacity(self._model.context, chunk, "f16"))
        with sg.precision("fast"):
            return peak, weights, cache, self._model._plans.prefill_plan(chunk).memory


class BatchGenerator(Shadegrad):
    def load(self, path: Path, prompt: int, generated: int) -> None:
        """Each prompt starts at another token of the sentence."""
        context = prompt + generated + 1
        self._model = models.load(path, device=self.device, context=context, chunks=[prompt], progress=False)
        cycle = self._model.tokenizer.encode(SENTENCE)
        cycles = [itertools.islice(itertools.cycle(cycle), at, at + context) for at in range(cases.BATCH)]
        self._texts, self._prompt = list(map(list, cycles)), prompt

    def generate(self, count: int, tokens: int) -> float:
        """Seconds for so many texts. One goes through `generate`."""
        texts, model = self._texts[:count], self._model
        prompts, start = [each[: self._prompt] for each in texts], time.perf_counter()
        if count == 1:
            answers = [model.generate(prompts[0], tokens, temperature=0).text()]
        else:
            answers = model.generate_batch(prompts, tokens, temperature=0)
        seconds = time.perf_counter() - start
        if answers != [model.tokenizer.decode(each[self._prompt :][:tokens]) for each in texts]:
            raise WrongError(f"it continued {SENTENCE!r} with {answers!r}")
        return seconds


class RandomGenerator(Shadegrad):
    """With the default context and chunks. The caller checks what it gives against a formula."""

    @_if_it_fits()
    def load(self, path: Path) -> None:
        self._model = models.load(path, device=self.device, progress=False)

    @_if_it_fits()
    def logits(self, prompt: list[int], rows: int, columns: Array) -> Array:
        """The whole prompt is read, so that the kernels are those that are timed."""
        with sg.precision("fast"), sg.no_grad():
            return self._model.logits(prompt)[:rows, columns]

    def prefill(self, prompt: list[int]) -> float:
        answer = self._model.generate(prompt, 1, temperature=0)
        answer.text()
        return answer.prompt_seconds

    def decode(self, first: int, steps: int) -> tuple[float, list[int]]:
        answer = self._model.generate([first], 1 + steps, temperature=0)
        answer.text()
        if answer.steps != steps:
            raise WrongError(f"it ended after {answer.steps} of {steps} steps: {answer.reason}")
        return answer.generation_seconds, [first, *answer.tokens]


class Trainer(Shadegrad):
    @_if_it_fits()
    def load(self, path: Path, tokens: Array, recompute: str = "off") -> int:
        """Gives the device's peak beyond the base's weights. Capturing allocates all that a step needs."""
        source, context = open_model(path), len(tokens) - 1
        decoder = Decoder(source.description, upload_weights(source, self.device, progress=False))
        self.device.reset_peak_memory()
        weights = self.device.memory().in_use
        start = initial_weights(source, ["all"], cases.LORA_RANK, cases.LORA_ALPHA, 0)
        settings = Settings(context=context, recompute=recompute)
        self._steps = Steps(decoder, Lora(start, self.device, trainable=True), settings)
        self._rows = pack([Example(tokens, np.ones(len(tokens), bool))], context)
        return self.device.memory().peak - weights

    def step(self) -> float:
        return self._steps.train(self._rows, cases.LEARNING_RATE)[0]

    def peak_bytes(self) -> int:
        return self.device.memory().peak


class PairTrainer(Shadegrad):
    """Both losses on the same row, which holds one pair, with the same targets."""

    @_if_it_fits()
    def load(self, path: Path, tokens: Array) -> None:
        source, context = open_model(path), (len(tokens) - 1) // 2 * 2
        weights = upload_weights(source, self.device, progress=False)
        start = initial_weights(source, ["all"], cases.LORA_RANK, cases.LORA_ALPHA, 0)
        self._steps = {
            loss: Steps(
                Decoder(source.description, weights),
                Lora(start, self.device, trainable=True),
                Settings(context=context, loss=loss, recompute="off"),
            )
            for loss in ("sft", "dpo")
        }
        # A quarter of each side is the prompt.
        learned = np.arange(context // 2 + 1) > context // 8
        chosen = tokens[: len(learned)]
        rejected = np.where(learned, tokens[-len(learned) :], chosen)
        self._rows = pack([Pair(Example(chosen, learned), Example(rejected, learned))], context)

    def plain(self) -> float:
        return self._steps["sft"].train(self._rows, cases.LEARNING_RATE)[0]

    def dpo(self) -> float:
        return self._steps["dpo"].train(self._rows, cases.LEARNING_RATE)[0]
