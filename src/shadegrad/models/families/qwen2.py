"""Qwen 2 and 2.5, which have biases on q, k and v."""

from collections.abc import Iterator
from typing import Self

from shadegrad.models.families import windows
from shadegrad.models.families.family import Departure, UnwritableError
from shadegrad.models.families.llama import LLAMA
from shadegrad.models.families.names import QKV
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.values import Values

QWEN = LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def switchable_windows(config: Values, layers: int) -> tuple[int, ...]:
    """With `use_sliding_window`, the layers from `max_window_layers` on have one."""
    window = windows.read_window(config) if config.flag("use_sliding_window") else 0
    if listed := windows.listed_windows(config, layers, window):
        return listed
    first = config.whole("max_window_layers", least=0) if window else 0
    return tuple(window if index >= first else 0 for index in range(layers))


class Qwen2(Standard):
    architecture = "qwen2"
    model_types = {"qwen2": QWEN}
    gguf_biases = QKV

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        return switchable_windows(config, layers)

    @classmethod
    def read_biases(cls, config: Values) -> tuple[str, ...]:
        return QKV

    def departures(self, kept: Self) -> Iterator[Departure]:
        if self.heads * self.head_size != self.width:
            raise UnwritableError("llama.cpp's qwen2 needs heads that fill the width")
        return super().departures(kept)
