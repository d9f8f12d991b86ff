"""Which layers have a sliding window. A layer's window is 0 where it has none."""

from collections.abc import Collection

from shadegrad.models.formats.values import Values

MAX_LENGTH = 2**31 - 1
FULL, SLIDING = "full_attention", "sliding_attention"


def periodic_windows(layers: int, window: int, period: int) -> tuple[int, ...]:
    """Every `period`-th layer has no window. With a period of 0, all have one."""
    return tuple(0 if period and (index + 1) % period == 0 else window for index in range(layers))


def read_window(config: Values) -> int:
    return config.whole("sliding_window", 0, MAX_LENGTH, 0)


def layer_types(config: Values, layers: int, allowed: Collection[str]) -> tuple[str, ...]:
    """Empty if the config lists none."""
    if (kinds := config.get("layer_types")) is None:
        return ()
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in list(allowed) for x in kinds):
        config.refuse("layer_types", f"it must give {' or '.join(allowed)} for each of the {layers} layers")
    return tuple(kinds)


def listed_windows(config: Values, layers: int, window: int) -> tuple[int, ...]:
    """By `layer_types`, and empty without that."""
    kinds = layer_types(config, layers, (FULL, SLIDING) if window else (FULL,))
    return tuple(window if kind == SLIDING else 0 for kind in kinds)


def per_layer(values: Values, key: str, layers: int) -> tuple[int, ...]:
    """An array in a GGUF file."""
    items = values.get(key)
    if not isinstance(items, list) or len(items) != layers:
        values.refuse(key, f"it must have an entry for each of the {layers} layers")
    if not all(isinstance(each, int) and 0 <= each <= MAX_LENGTH for each in items):
        values.refuse(key, f"its entries must be whole numbers from 0 to {MAX_LENGTH:,}")
    return tuple(items)


def windows_from_gguf(keys: Values, layers: int, period: int) -> tuple[int, ...]:
    """`period` counts unless the file has a pattern."""
    window, pattern = (
        keys.whole("attention.sliding_window", 0, MAX_LENGTH, 0),
        "attention.sliding_window_pattern",
    )
    if isinstance(keys.get(pattern), list):
        return tuple(window if each else 0 for each in per_layer(keys, pattern, layers))
    return periodic_windows(layers, window, keys.whole(pattern, period, least=0))
