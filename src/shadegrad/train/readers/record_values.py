"""Checks the value of a record's field: a text, a mark or a list of messages."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np

from shadegrad.core.errors import DataError, Error
from shadegrad.models.conversation import Message, check_text, with_tool_calls

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai bing bard",
        "tool": "tool function ipython observation",
        "function_call": "function_call",
    }.items()
    for name in names.split()
}
_MESSAGE_KEYS = {"role", "from", "content", "value"}
_PYTHON_VALUE = re.compile(r"\s*(\[\s*)?\{'|\s*\[\s*'")
_NUMPY_MARKS = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?P<gap>(?<=\})\s++(?=\{))"""
    r"|array\(|,\s*+dtype=object\)"
)
"""NumPy writes no comma between the items of an array, and `array(..., dtype=object)` for one inside."""


class _Spelled(float):
    """A number that keeps the digits that its file has, such as 1.50."""

    text: str


def spelled(text: str) -> float:
    """For `parse_float`."""
    if repr(plain := float(text)) == text:
        return plain
    number = _Spelled(text)
    number.text = text
    return number


def is_absent(value: Any) -> bool:
    """Tables have null where a field is absent. pandas has NaN and NaT, which differ from themselves."""
    return value is None or (isinstance(value, float | np.floating | date) and bool(value != value))


def with_lists(value: Any) -> Any:
    """pandas has arrays where Parquet has lists, and None in an object for the fields of other rows."""
    return _listed(value) if isinstance(value, np.ndarray) else value


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _listed(value.tolist())
    if isinstance(value, dict):
        return {name: _listed(each) for name, each in value.items() if each is not None}
    return list(map(_listed, value)) if isinstance(value, list) else value


def part_of(value: Any, keys: Sequence[str]) -> Any:
    """What the names and indices lead to, or None."""
    for key in keys:
        if isinstance(value, Mapping):
            value = with_lists(value.get(key))
        elif isinstance(value, list | tuple) and re.fullmatch("-?[0-9]{1,9}", key):
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            return None
    return value


def first_part(value: Any) -> list[str]:
    """The keys of the first text or number in an object or a list."""
    if isinstance(value, Mapping | list | tuple) and value:
        key = next(iter(value)) if isinstance(value, Mapping) else 0
        return [str(key), *first_part(value[key])]
    return []


def wrong(what: str, value: Any, wanted: str) -> DataError:
    return DataError(f"{what} is {'missing' if is_absent(value) else reprlib.repr(value)}; give {wanted}")


def mark(value: Any, numbers: bool = True) -> bool | None:
    """Whether a `weight` or a `label` says to learn. None if it says neither."""
    if isinstance(value, str):
        # Spreadsheets export them as text.
        value = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}.get(value.strip().lower())
    return bool(value) if isinstance(value, bool) or (numbers and value in (0, 1)) else None


def text_of(value: Any, what: str, wanted: str = "text") -> str:
    """A number or a date stands for its text."""
    if isinstance(value, str):
        return check_text(value, what)
    if isinstance(value, _Spelled):
        return value.text
    if isinstance(value, bool | np.bool_):
        raise wrong(what, value, f'the word to learn as text, such as "{str(value).lower()}"')
    if isinstance(value, int | np.integer | date | time):
        return str(value)
    if isinstance(value, float | np.floating | Decimal) and math.isfinite(value):
        return f"{value:f}" if isinstance(value, Decimal) else str(value)
    raise wrong(what, value, wanted)


def named(value: Any, what: str) -> dict[str, Any]:
    """Without the fields that are null."""
    if not isinstance(value, Mapping):
        raise wrong(what, value, "an object with named fields")
    return {name: each for name, each in value.items() if each is not None}


def decoded(text: str, what: str) -> Any:
    """A list or an object in a table's cell: JSON, or Python's spelling, which pandas writes."""
    try:
        if _PYTHON_VALUE.match(text):
            return _listed(ast.literal_eval(_NUMPY_MARKS.sub(_as_python, text.strip())))
        return json.loads(text, parse_float=spelled)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise DataError(
            f"{what} is {reprlib.repr(text)}, which is not valid JSON ({error}); give a list"
        ) from None


def _as_python(found: re.Match[str]) -> str:
    return found["text"] or ("," if found["gap"] else "")


def holds_messages(value: Any) -> bool:
    """Whether it is meant as a message or as several, be they right or wrong."""
    if isinstance(value, list | tuple):
        return any(isinstance(each, Mapping) for each in value)
    return isinstance(value, Mapping) and any(str(each).lower() in ("role", "from") for each in value)


def messages_of(value: Any, what: str) -> list[Message]:
    """From a list, its JSON, one message, or an object with a list for each field of the messages."""
    items = decoded(value, what) if isinstance(value, str) else value
    if isinstance(items, Mapping) and holds_messages(items):
        lists = _listed(named(items, what))
        if not all(isinstance(each, list | tuple) for each in lists.values()):
            items = [items]
        elif len(set(map(len, lists.values()))) > 1:
            raise wrong(what, value, "lists of one length")
        else:
            items = [dict(zip(lists, each, strict=True)) for each in zip(*lists.values(), strict=True)]
    if not isinstance(items, list | tuple) or not items:
        raise wrong(what, value, "a list of one or more messages")
    try:
        return [_message(each, f"message {number}") for number, each in enumerate(items, 1)]
    except Error as error:
        raise DataError(f"in {what}, {error}") from None


def _message(value: Any, what: str) -> Message:
    """Other fields, such as the model's reasoning, go to the template as they are."""
    message = named(value, what)
    for name in list(message):
        if (key := str(name).strip().lower()) in _MESSAGE_KEYS and key not in message:
            message[key] = message.pop(name)
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise wrong(f"the role of {what}", role, "system, user, assistant or tool")
    if mark(message.get("weight", 1)) is None:
        raise wrong(f"the weight of {what}", message["weight"], "0 or 1")
    message = with_tool_calls({"role": _ROLES[role.strip().lower()], "content": content, **message}, what)
    content = message["content"]
    if message["role"] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | tuple):
        content = "".join(_part(each, f"a part of {what}") for each in content)
    return message | {"content": text_of(content, f"the content of {what}")}


def _is_data(result: Any) -> bool:
    """Whether a tool's result is a JSON value, and not text or parts of text."""
    if isinstance(result, list | tuple):
        return not all(
            isinstance(x, str) or (isinstance(x, Mapping) and x.keys() & {"type", "text"}) for x in result
        )
    return isinstance(result, Mapping | int | float)


def _part(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    part = named(value, what)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise wrong(f"the type of {what}", part["type"], "text only")
    return text_of(part.get("text"), f"the text of {what}")
