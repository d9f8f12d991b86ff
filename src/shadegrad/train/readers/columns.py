"""Which of a record's columns stands for which field."""

import reprlib
from collections.abc import Mapping
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError

Columns = str | Mapping[str, str] | None
_OPTIONAL = ("system", "input", "context", "tools", "chat_template_kwargs", "weight", "label")
FIELDS = (
    *("question", "answer", "prompt", "completion", "response", "instruction", "output", "text"),
    *("messages", "conversations", "chosen", "rejected", *_OPTIONAL),
)
_EXAMPLE = "question=Title,answer=Body"


def checked_columns(columns: Any) -> dict[str, str]:
    """The column of each field, from a dictionary or from `field=column,field=column`.

    An optional field with an empty name is not read.
    """
    if columns is None:
        return {}
    if isinstance(columns, str):
        pairs = _pairs(columns)
    elif isinstance(columns, Mapping) and all(isinstance(x, str) for pair in columns.items() for x in pair):
        pairs = list(columns.items())
    else:
        raise ArgumentTypeError(
            f"columns is {reprlib.repr(columns)}; give a dictionary of names, or a string such as {_EXAMPLE}"
        )
    found: dict[str, str] = {}
    for given, column in pairs:
        field = given.strip().lower()
        if field not in FIELDS:
            swapped = column.strip().lower() in FIELDS
            cure = f"the field comes first, as in {column.strip().lower()}={given.strip()}"
            raise ArgumentError(
                f"columns: there is no field {given.strip()!r}; "
                + (cure if swapped else f"the fields are {', '.join(FIELDS)}")
            )
        if field in found:
            raise ArgumentError(f"columns names the field {field} twice; give it one column")
        if not column.strip() and field not in _OPTIONAL:
            raise ArgumentError(f"columns gives no column for {field}; write {field}=COLUMN")
        found[field] = column.strip()
    return found


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs: list[tuple[str, str]] = []
    for part in filter(str.strip, text.split(",")):
        field, equals, column = part.partition("=")
        if equals:
            pairs.append((field, column))
        elif pairs:
            # A column's name may hold a comma.
            pairs[-1] = pairs[-1][0], f"{pairs[-1][1]},{part}"
        else:
            raise ArgumentError(f"columns is {text!r}; give field=column pairs, such as {_EXAMPLE}")
    return pairs
