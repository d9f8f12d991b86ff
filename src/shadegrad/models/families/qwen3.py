"""Qwen 3, which has a norm on each head's query and key."""

from shadegrad.models.families.qwen2 import QWEN, switchable_windows
from shadegrad.models.families.standard import Standard
from shadegrad.models.formats.values import Values


class Qwen3(Standard):
    architecture = "qwen3"
    model_types = {"qwen3": QWEN | {"head_dim": 128}}
    qk_norm = True

    @classmethod
    def read_windows(cls, config: Values, layers: int) -> tuple[int, ...]:
        return switchable_windows(config, layers)
