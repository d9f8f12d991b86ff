"""A loaded model: its logits, and generation."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.chat import template_text
from shadegrad.models.conversation import Tools, checked, checked_options, checked_tools
from shadegrad.models.decoder import Decoder
from shadegrad.models.decoding import TimedToken, continued
from shadegrad.models.generation import Generation
from shadegrad.models.layers.step import Capacity
from shadegrad.models.plans import GREEDY, InferencePlans
from shadegrad.models.session import CACHE_TYPES, MAX_CONTEXT, state_bytes, state_specs
from shadegrad.models.sources.opening import Source, open_model
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.ops import checks
from shadegrad.ops.routing import MOST_KEPT
from shadegrad.runtime.capture.plan import CapturedPlan
from shadegrad.runtime.settings import PRECISIONS

DEFAULT_CONTEXT = 4096
DEFAULT_CHUNKS = (16, 64, 256, 512)
_MAX_CHUNK = 1 << 14
_BYTES = bytes | bytearray
"""They are sequences of numbers, and would pass for token ids."""

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


@contextmanager
def _called(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{name}: {error}") from None


def load(
    model: str | os.PathLike[str],
    *,
    device: sg.Device | str | None = None,
    quantize: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    context: int | None = None,
    chunks: Sequence[int] = DEFAULT_CHUNKS,
    cache_type: str = "f16",
    progress: bool = True,
) -> "Model":
    """A GGUF file, a Hugging Face id or a local safetensors folder, on a device.

    `context` is how many tokens the KV cache holds, and `chunks` are the lengths of prefill steps.
    """
    with _called("load"):
        cache_type = checks.one_of("cache_type", str(cache_type).lower(), CACHE_TYPES)
        # Before a download, which may take an hour.
        quantized_type(quantize)
        if not isinstance(chunks, Sequence):
            raise ArgumentTypeError(f"chunks is {chunks!r}; give a list of lengths")
        lengths = [checks.whole("a chunk length", each, 1, _MAX_CHUNK) for each in chunks]
        if context is not None:
            context = checks.whole("context", context, 1, MAX_CONTEXT)
    target, source = sg.device(device), open_model(model, progress=progress)
    described = source.description
    if context and context > described.context:
        warnings.warn(
            f"{source.name} was trained for {described.context} tokens, not {context}", stacklevel=2
        )
    context = context or min(described.context, DEFAULT_CONTEXT)
    lengths = [min(each, context) for each in lengths]
    capacity = Capacity(context, max(lengths, default=1), cache_type)
    for spec in state_specs(described, capacity).values():
        if spec.dtype == "q8_0" and spec.shape[-1] % 32:
            raise ArgumentError(f"load: a q8_0 cache needs heads of a multiple of 32, not {spec.shape[-1]}")
    reserved = state_bytes(described, capacity)
    adapter = None if lora is None else read_adapter(lora, source)
    weights = upload_weights(source, target, quantize=quantize, reserved_bytes=reserved, progress=progress)
    decoder = Decoder(described, weights)
    decoder.adapter = adapter and Lora(adapter, target)
    return Model(source, decoder, context, lengths, cache_type)


class Model:
    """Get one from `load`. It holds one text at a time, so use it from one thread."""

    def __init__(
        self, source: Source, decoder: Decoder, context: int, chunks: Sequence[int], cache_type: str
    ):
        self.name, self.device, self.context = source.name, decoder.device, context
        self._description = source.description
        self._source, self._decoder, self._chunks, self._cache_type = source, decoder, chunks, cache_type
        self._owner: object = None
        """The call whose text the KV cache holds."""

    def __repr__(self) -> str:
        return f"<shadegrad model {self.name} ({self._description.architecture}) on {self.device.spec}>"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._source.load_tokenizer()

    @cached_property
    def _plans(self) -> InferencePlans:
        return InferencePlans(self._decoder, self.context, self._chunks, self._cache_type)

    def logits(self, text: str | Sequence[int]) -> Array:
        """[tokens, vocabulary] for plain text or token ids, under the precision in force."""
        with _called("logits"):
            tokens = self._checked(self.tokenizer.encode(text) if isinstance(text, str) else text)
            logits, done = np.empty((len(tokens), self._description.vocabulary), np.float32), 0
            self._owner = None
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
        seed: int | None = None,
        stop: str | int | Iterable[str | int] = (),
        raw: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        tools: Tools | None = None,
        template_options: Mapping[str, Any] | None = None,
        precision: str | None = None,
    ) -> Generation:
        """Continues a user's message, a list of chat messages, token ids or, with `raw`, plain text.

        Temperature 0 is greedy, and top-k 0 keeps all tokens. `stop` has further token ids or strings.
        `chat_template` is a Jinja file, or its text, to use in place of the model's. The template also gets
        `tools`, and `template_options` such as `{"enable_thinking": False}`. `precision` is by default
        "exact" for greedy generation on unquantised weights, and otherwise "fast".
        """
        with _called("generate"):
            template = None if chat_template is None else template_text(chat_template)
            tokens = self._checked(self._encode(prompt, raw, template, tools, template_options))
            most = self.context + 1 if max_tokens is None else checks.whole("max_tokens", max_tokens, 0)
            greedy = checks.number("temperature", temperature, 0, 1e6) < 1e-6
            top_k = min(checks.whole("top_k", top_k, 0, MOST_KEPT), self._description.vocabulary)
            top_p = checks.number("top_p", top_p, 0, 1)
            rng = np.random.default_rng(None if seed is None else checks.whole("seed", seed, 0, 2**64 - 1))
            stops = self._stops(stop)
            if precision is None:
                quantized = any(weight.dtype.quantized for weight in self._decoder.weights.values())
                precision = "exact" if greedy and not quantized else "fast"
            mode = checks.one_of("precision", precision, PRECISIONS)

        def picked() -> Iterator[TimedToken]:
            start, plans = time.perf_counter(), self._plans
            self._owner = owner = object()
            plans.set_sampling(temperature, top_p, rng.random(self.context + 1, np.float32))
            length = min(len(tokens) + most, self.context + 1)
            source = continued(plans, tokens, GREEDY if greedy else top_k, length, start)
            for _ in range(len(tokens), length):
                if self._owner is not owner:
                    raise ArgumentError(
                        "generate: a later call has taken the KV cache; finish one before the next"
                    )
                with sg.precision(mode):
                    timed = next(source)
                yield timed

        return Generation(picked(), self.tokenizer, tokens, most, stops)

    def _encode(self, prompt: Any, raw: bool, template: str | None, tools: Any, options: Any) -> Any:
        tokenizer, tools, options = self.tokenizer, checked_tools(tools), checked_options(options)
        if isinstance(prompt, str) and not raw and (template is not None or tokenizer.chat_template):
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
            if tools or options:
                raise ArgumentError(
                    "tools and template_options go to the chat template, which raw text, token ids and a "
                    "model without a template do not use"
                )
            return tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        renderer = tokenizer._template(template)
        if tools and not renderer.writes_tools(checked(prompt, tools, options)):
            raise ModelError(
                f"{self.name}: the chat template leaves out the tools; give a chat_template that writes "
                "them, or describe them in the system message"
            )
        if unused := [name for name in options if not renderer.mentions(name)]:
            warnings.warn(f"the chat template does not use {', '.join(map(repr, unused))}", stacklevel=3)
        return tokenizer.encode_chat(
            prompt, add_generation_prompt=True, chat_template=template, tools=tools, template_options=options
        )

    def _stops(self, stop: Any) -> list[str | int]:
        stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | _BYTES) else [stop]
        for each in stops:
            if not isinstance(each, str | int | np.integer) or each == "":
                raise ArgumentError(f"stop holds {each!r}; give token ids, or strings that are not empty")
        return [each if isinstance(each, str) else self._token(each) for each in stops]

    def _token(self, token: Any) -> int:
        return checks.whole("a token id", token, 0, self._description.vocabulary - 1)

    def _checked(self, tokens: Any) -> list[int]:
        tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
        if not isinstance(tokens, Sequence) or isinstance(tokens, _BYTES):
            raise ArgumentTypeError(
                f"the prompt is {type(tokens).__name__}; give text or a list of token ids"
            )
        if len(tokens) == 0:
            raise ArgumentError("the prompt has no tokens")
        if len(tokens) > self.context:
            raise ArgumentError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.context}; shorten it, or "
                f"load the model with a larger context (it was trained for {self._description.context})"
            )
        return [self._token(each) for each in tokens]
