"""A model's loss and perplexity on data of any length."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

import shadegrad as sg
from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ArgumentTypeError, ModelError
from shadegrad.core.integers import round_up
from shadegrad.core.streams import lossy_stderr
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.lora import Lora
from shadegrad.models.decoder import Decoder
from shadegrad.models.model import Model, parts_of
from shadegrad.models.sources.opening import open_model
from shadegrad.models.turn_end import with_turn_end
from shadegrad.models.weights import quantized_type, upload_weights
from shadegrad.train.inputs import Data, Inputs, PathLike
from shadegrad.train.objectives import objective_for
from shadegrad.train.readers.reading import count
from shadegrad.train.reporting import stderr_console
from shadegrad.train.rows.data import evaluation_rows
from shadegrad.train.rows.packing import counted, is_packed, pair_count
from shadegrad.train.settings import MAX_BATCH, Settings
from shadegrad.train.steps import MeanLoss

_OPTIONS = ("columns", "template_options", "context", "micro_batch", "precision", "loss", "dpo_beta")
_WIDTH_STEP = 64


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """The mean over the scored tokens, in nats, or over the pairs."""
    perplexity: float | None
    """exp(loss). None for a loss other than `sft`."""
    tokens: int
    """Those that were scored."""
    extra: Mapping[str, float]
    """The loss's own figures."""


def evaluate(
    model: PathLike | Model,
    data: Data,
    *,
    lora: PathLike | None = None,
    assistant_loss_only: bool = False,
    device: sg.Device | str | None = None,
    quantize: str | None = None,
    chat_template: PathLike | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Scores data as `finetune` scores what it holds out, but splits long examples instead of cutting them.

    A loaded model keeps its adapter, which applies unless `lora` names another. `options` are the other flags
    of `shadegrad eval`, with underscores.
    """
    if unknown := options.keys() - _OPTIONS:
        raise ArgumentTypeError(f"evaluate: there is no option {min(unknown)!r}")
    settings = Settings(batch=MAX_BATCH, assistant_loss_only=assistant_loss_only, **options)
    inputs, quantize = Inputs.given("", data, chat_template, lora, None), quantized_type(quantize)
    with lossy_stderr():
        console, decoder = stderr_console(progress), None
        if isinstance(model, Model):
            if quantize or (device is not None and sg.device(device) is not model.device):
                raise ArgumentError("evaluate: the model is loaded already; give device and quantize to load")
            (source, decoder), target, tokenizer = parts_of(model), model.device, model.tokenizer
        else:
            target, source = sg.device(device), open_model(model, progress=progress)
            tokenizer = source.load_tokenizer()
        # Bad files fail before the weights are uploaded.
        adapter, described = inputs.lora and read_adapter(inputs.lora, source), source.description
        tokenizer = with_turn_end(tokenizer, inputs.chat_template)
        given = inputs.data, tokenizer, settings, inputs.chat_template, stderr_console().print
        rows = _narrowed(evaluation_rows(*given, described.vocabulary, described.context))
        if decoder is None:
            decoder = Decoder(described, upload_weights(source, target, quantize=quantize, progress=progress))
        if adapter:
            decoder = decoder.without_adapter()
            decoder.adapter = Lora(adapter, target)
        size = min(settings.micro_batch, len(rows))
        return _scored(decoder, rows, replace(settings, context=rows.shape[-1], micro_batch=size), console)


def _narrowed(rows: Array) -> Array:
    """Without the padding that all rows have, so that a short text takes little time."""
    longest = int(np.count_nonzero(rows[:, 3], axis=1).max())
    return np.ascontiguousarray(rows[..., : round_up(longest, _WIDTH_STEP)])


def _scored(decoder: Decoder, rows: Array, settings: Settings, console: Console) -> Evaluation:
    """The device holds one micro-batch at a time, and the host adds them up in float64."""
    device, size, tokens = decoder.device, settings.micro_batch, counted(rows)
    console.print(
        f"scoring {count(tokens, 'token')} in {count(len(rows), 'row')} of {settings.context:,} "
        f"on {device.spec}, {device.name}"
    )
    try:
        mean_loss = MeanLoss(decoder, settings, is_packed(rows))
    except (sg.OutOfMemoryError, sg.LimitError) as error:
        raise type(error)(
            f"rows of {settings.context:,} tokens do not fit {device.name}; give "
            f"{'a smaller --micro-batch, or ' * (size > 1)}a shorter context (-c). The cause: {error}"
        ) from None
    weight = pair_count if objective_for(settings.loss, settings.dpo_beta).pairs else counted
    means, total = defaultdict[str, float](float), weight(rows)
    for first in track(range(0, len(rows), size), "", console=console, disable=not console.is_terminal):
        part = rows[first : first + size]
        if not math.isfinite(loss := mean_loss(part)):
            advice = "; try --precision exact" * (settings.precision == "fast")
            raise ModelError(f"the loss of row {first + 1:,} is {loss:g}{advice}")
        for name, value in ({"loss": loss} | mean_loss.figures).items():
            means[name] += value * (weight(part) / total)
    loss = means.pop("loss")
    with np.errstate(over="ignore"):
        return Evaluation(loss, float(np.exp(loss)) if settings.loss == "sft" else None, tokens, dict(means))
