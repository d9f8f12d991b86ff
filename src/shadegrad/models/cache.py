"""The KV cache. Its length is on the device, so one plan serves every step of decoding."""

from typing import Any

import shadegrad as sg
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.view import Shape
from shadegrad.models.decoder import Attend
from shadegrad.models.decoder_description import Description, Layer

CACHE_TYPES = ("f16", "q8_0", "f32")
MAX_CONTEXT = 1 << 23
"""Rings keep their positions as f32."""


def _rows(layer: Layer, context: int, chunk: int) -> int:
    """A chunk's last token is written before its first is read, and a padded chunk may pass the context."""
    return min(layer.window or context, context) + chunk - 1


def _shapes(description: Description, context: int, chunk: int) -> list[Shape]:
    heads, size = description.kv_heads, description.head_size
    return [(1, heads, _rows(layer, context, chunk), size) for layer in description.layers]


def cache_bytes(description: Description, context: int, chunk: int, dtype: str) -> int:
    return sum(
        2 * as_dtype(dtype).nbytes(h * rows * size)
        for _, h, rows, size in _shapes(description, context, chunk)
    )


class KVCache:
    """A layer whose window is shorter than the context keeps a ring, with token p in row p % rows."""

    def __init__(
        self, description: Description, device: sg.Device, context: int, chunk: int, dtype: str
    ) -> None:
        self._layers = description.layers
        self._stored = [
            (sg.zeros(shape, dtype, device), sg.zeros(shape, dtype, device))
            for shape in _shapes(description, context, chunk)
        ]
        self.length = sg.zeros((1,), "i32", device)
        self._rings = {
            layer.window: sg.zeros((1, 1, _rows(layer, context, chunk), 1), device=device)
            for layer in self._layers
            if layer.window and layer.window < context
        }
        """By window, the position that each row of its rings holds."""
        self.clear()

    def clear(self) -> None:
        self.length.zero_()
        for window, held in self._rings.items():
            held.fill_(-window)
        for layer, stored in zip(self._layers, self._stored, strict=True):
            if layer.window in self._rings:
                # A hidden row beside visible ones is multiplied by 0, which an earlier NaN would survive.
                for each in stored:
                    each.zero_()

    def attend(self, positions: sg.Tensor, end: sg.Tensor) -> Attend:
        """For a chunk at `positions`, which stop before `end`. Later tokens overwrite its padding."""
        masks: dict[int | None, sg.Tensor] = {}
        for window, held in self._rings.items():
            own = positions.astype("f32")[:, None]
            sg.write_cache(held, own[None, None], self.length, wrap=True)
            age = own - held[0, 0].mT
            masks[window] = (age >= 0) * (age < window)

        def attend(index: int, q: sg.Tensor, k: sg.Tensor, v: sg.Tensor, **options: Any) -> sg.Tensor:
            layer, (keys, values) = self._layers[index], self._stored[index]
            ring = layer.window in masks
            sg.write_cache(keys, k, self.length, wrap=ring)
            sg.write_cache(values, v, self.length, wrap=ring)
            if ring:
                options["mask"] = masks[layer.window]
            else:
                options |= {"causal": True, "kv_length": end}
            mixed: sg.Tensor = sg.attention(q, keys, values, **options)
            return mixed

        return attend
