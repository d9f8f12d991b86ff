"""Checks the sizes that a model is asked for, and puts it on a device."""

import os
import warnings
from collections.abc import Sequence

import shadegrad as sg
from shadegrad.core.errors import ArgumentError, ArgumentTypeError
from shadegrad.core.files import as_path
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.adapters.training_record import read_record
from shadegrad.models.decoder import Decoder
from shadegrad.models.layers.step import Capacity
from shadegrad.models.model import Model
from shadegrad.models.request import called
from shadegrad.models.session import CACHE_TYPES, MAX_CONTEXT, state_bytes, state_specs
from shadegrad.models.sources.opening import open_model
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.ops import checks

DEFAULT_CONTEXT = 4096
DEFAULT_CHUNKS = (16, 64, 256, 512)
_MAX_CHUNK = 1 << 14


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
) -> Model:
    """A GGUF file, a Hugging Face id or a local safetensors folder, on a device.

    `context` is how many tokens the KV cache holds, and `chunks` are the lengths of prefill steps.
    """
    with called("load"):
        cache_type = checks.one_of("cache_type", str(cache_type).lower(), CACHE_TYPES)
        # Before a download, which may take an hour.
        quantized = quantized_type(quantize)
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
    template = None if lora is None else read_record(as_path("the adapter", lora)).chat_template
    weights = upload_weights(source, target, quantize=quantize, reserved_bytes=reserved, progress=progress)
    decoder = Decoder(described, weights)
    decoder.adapter = adapter and Lora(adapter, target)
    return Model(source, decoder, context, lengths, cache_type, quantized, template)
