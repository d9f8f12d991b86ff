"""Checked access to the keys of a JSON file or a GGUF header."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from shadegrad.core.errors import ModelError

MAX_SIZE = 1 << 24


class Values:
    """Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], file: object, prefix: str = "") -> None:
        self.values, self.file, self.prefix = values, file, prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = self.values.get(key)
        came = "missing" if value is None else reprlib.repr(value)
        raise ModelError(f"{self.file}: {self.prefix}{key} is {came}; {reason}")

    def whole(self, key: str, default: int | None = None, most: int = MAX_SIZE, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            self.refuse(key, f"it must be a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, least: float = 1e-30) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= 1e30:
            self.refuse(key, f"it must be a number from {least:g} to 1e30")
        return float(value)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in list(allowed):
            self.refuse(key, f"shadegrad supports only {', '.join(map(str, allowed))}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def section(self, key: str) -> "Values":
        values = self.get(key) or {}
        if not isinstance(values, dict):
            self.refuse(key, "it must be a JSON object")
        return Values(values, self.file, f"{self.prefix}{key}.")

    def refuse_set(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "shadegrad does not implement that, and would be wrong without it")

    def refuse_unread(self, harmless: Collection[str] = ()) -> None:
        self.refuse_set(key for key in self.values if key not in self._read and key not in harmless)
