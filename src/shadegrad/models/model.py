"""A loaded model: its logits, and generation."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models.batching import Batcher
from shadegrad.models.conversation import Tools
from shadegrad.models.decoder import Decoder
from shadegrad.models.decoding import TimedToken, continued
from shadegrad.models.generation import Generation
from shadegrad.models.plans import InferencePlans
from shadegrad.models.prompt_cache import PromptCache
from shadegrad.models.prompts import BYTES, EncodedPrompt, checked_tokens
from shadegrad.models.request import Request, called
from shadegrad.models.sources.opening import Source
from shadegrad.models.tokenizer import Tokenizer, use_template
from shadegrad.models.trainable import Trainable
from shadegrad.ops import checks
from shadegrad.runtime.capture.plan import CapturedPlan

_MAX_BATCH = 1024

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def parts_of(model: "Model") -> tuple[Source, Decoder]:
    """For the package's own use. As members they would be part of the public interface."""
    return model._source, model._decoder


class Model(Trainable):
    """Get one from `load`. It holds one text at a time, so use it from one thread."""

    def __init__(
        self,
        source: Source,
        decoder: Decoder,
        context: int,
        chunks: Sequence[int],
        cache_type: str,
        quantize: str | None,
        chat_template: str | None = None,
    ):
        self.name, self.device, self.context = source.name, decoder.device, context
        self._description, self._quantize = source.description, quantize
        self._source, self._decoder, self._chunks, self._cache_type = source, decoder, chunks, cache_type
        self._chat_template = chat_template
        """The one that its adapter was trained with, if that is not its own."""
        self._owner: object = None
        """The call whose text the KV cache holds."""

    def __repr__(self) -> str:
        return f"<shadegrad model {self.name} ({self._description.architecture}) on {self.device.spec}>"

    def _around(self, decoder: Decoder) -> Self:
        sizes = self.context, self._chunks, self._cache_type
        template = self._chat_template if decoder.adapter else None
        return type(self)(self._source, decoder, *sizes, self._quantize, template)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._source.load_tokenizer()
        if self._chat_template:
            use_template(tokenizer, self._chat_template)
        return tokenizer

    @cached_property
    def _plans(self) -> InferencePlans:
        return InferencePlans(self._decoder, self.context, self._chunks, self._cache_type)

    @cached_property
    def _cache(self) -> PromptCache:
        return PromptCache(self._plans)

    @cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self._cache)

    def logits(self, text: str | Sequence[int]) -> Array:
        """[tokens, vocabulary] for plain text or token ids, under the precision in force."""
        with called("logits"):
            given = self.tokenizer.encode(text) if isinstance(text, str) else text
            tokens = checked_tokens(given, self._description, self.context)
            logits, done = np.empty((len(tokens), self._description.vocabulary), np.float32), 0
            self._owner = None
            self._cache.forget()
            for hidden in self._plans.prefill(tokens):
                logits[done : done + len(hidden)] = self._decoder.logits(hidden).numpy()
                done += len(hidden)
        return logits

    def capture_step(self) -> CapturedPlan:
        """A plan from a token and its position, each as i32 [1], to the next logits [vocabulary].

        It has a KV cache of its own. Give it positions in order; position 0 starts a new text.
        """
        return InferencePlans(self._decoder, self.context, (), self._cache_type).step_plan()

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        repeat_last_n: int = 64,
        seed: int | None = None,
        stop: str | int | Iterable[str | int] = (),
        system: str | None = None,
        raw: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        tools: Tools | None = None,
        template_options: Mapping[str, Any] | None = None,
        precision: str | None = None,
    ) -> Generation:
        """Continues a user's message, a list of chat messages, token ids or, with `raw`, plain text.

        Temperature 0 is greedy, and top-k 0 keeps all tokens. `repeat_penalty` acts on the text's last
        `repeat_last_n` tokens, or with -1 on all. `stop` has further token ids or strings.
        `chat_template` is a Jinja file, or its text, to use in place of the model's. The template also gets
        a `system` message, `tools`, and `template_options` such as `{"enable_thinking": False}`. `precision`
        is by default "exact" for greedy generation on unquantised weights, and otherwise "fast".

        Of a prompt that continues the last one, such as a grown list of messages, only the new part is read.
        """
        with called("generate"):
            request = Request(
                self.tokenizer,
                self._decoder,
                self.context,
                max_tokens,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                repeat_penalty=repeat_penalty,
                repeat_last_n=repeat_last_n,
                seed=seed,
                stop=stop,
                system=system,
                raw=raw,
                chat_template=chat_template,
                tools=tools,
                template_options=template_options,
                precision=precision,
            )
            encoded = request.encode(prompt)
        return Generation(self._continued(encoded, request), request.answer(encoded))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = None,
        *,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[str]:
        """What `generate` gives for each prompt with these options, but decoded `batch_size` at a time.

        By default that is 32 on a GPU and 8 on a CPU. It is fewer if the device lacks the memory.
        """
        with called("generate_batch"):
            if not isinstance(prompts, Iterable) or isinstance(prompts, str | BYTES | Mapping):
                raise ArgumentTypeError(
                    f"prompts is {type(prompts).__name__}; give a list of prompts, or call generate for one"
                )
            defaults = Model.generate.__kwdefaults__ or {}
            if unknown := sorted(options.keys() - defaults.keys()):
                raise ArgumentTypeError(f"{unknown[0]} is not an option; there are {', '.join(defaults)}")
            if batch_size is not None:
                batch_size = checks.whole("batch_size", batch_size, 1, _MAX_BATCH)
            request = Request(self.tokenizer, self._decoder, self.context, max_tokens, **defaults | options)
        answers = []
        for index, prompt in enumerate(prompts):
            with called(f"generate_batch: prompts[{index}]", ModelError):
                answers.append(request.answer(request.encode(prompt)))
        if answers:
            self._owner = None
            with sg.precision(request.precision), sg.no_grad():
                self._batcher.run(answers, request.sampling, batch_size)
        return [each.take() for each in answers]

    def _continued(self, prompt: EncodedPrompt, request: Request) -> Iterator[TimedToken]:
        start, cache = time.perf_counter(), self._cache
        self._owner = owner = object()
        length = min(len(prompt.tokens) + request.most, self.context + 1)
        source = continued(cache, prompt, request.sampling, length, start)
        for _ in range(len(prompt.tokens), length):
            if self._owner is not owner:
                raise ArgumentError(
                    "generate: a later call has taken the KV cache; finish one before the next"
                )
            try:
                with sg.precision(request.precision):
                    timed = next(source)
            except Exception:
                # The states may hold NaN, or lack work that was queued.
                cache.forget()
                raise
            yield timed
