"""Tells from the names of a record's columns which format it has."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from shadegrad.core.errors import DataError

Format = tuple[str, ...]
"""The fields that a record of some kind must have."""
CONVERSATIONS = ("messages", "conversations", "conversation")
_PARTNERS = {
    "instruction": "output",
    "question": "answer",
    "prompt": "completion",
    "query": "response",
    "problem": "solution",
    "input": "output",
    "inputs": "targets",
    "user": "assistant",
    "human": "assistant",
    "context": "response",
}
"""The names of a question, each with that of its usual answer."""
_ANSWERS = (
    "response",
    "output",
    "answer",
    "completion",
    "solution",
    "target",
    "targets",
    "outputs",
    "assistant",
)
_FIRST = (
    *((each,) for each in CONVERSATIONS),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
_SIDES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_MAIN = {*CONVERSATIONS, *_PARTNERS, *_ANSWERS, "text", "chosen", "rejected"} - {"input", "context"}
_ANYWHERE = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "weight", "label")
_MOST_LISTED = 30


@lru_cache(maxsize=1024, typed=True)
def _folded(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


class Layout:
    """Names of columns, read in any letter case and through the user's `columns`."""

    def __init__(self, names: Iterable[Any], columns: Mapping[str, str], pairs: bool) -> None:
        self.names, self._asked, self._pairs = list(names), columns, pairs
        self._spellings: dict[str, list[Any]] = {}
        for name in self.names:
            self._spellings.setdefault(_folded(name), []).append(name)
        paths = {field: path for field, name in columns.items() if name and (path := self._path(name))}
        self.mapped = {field: path[0] for field, path in paths.items()}
        """The part of `columns` that these names have."""
        self.keys = {field: path[1:] for field, path in paths.items() if path[1:]}
        """For a field that is a part of its column, the names and indices that lead to it."""
        # Where nothing is mapped, the file is one of several, and its own names serve.
        hidden = {field for field, name in columns.items() if self.mapped or not name}
        hidden |= set(map(_folded, self.mapped.values()))
        self.fields = {name: name for name in self._spellings if name not in hidden} | self.mapped
        self.formats = [each for each in self._formats() if self.fields.keys() >= set(each)]
        """Those that the names allow, the preferred one first."""

    def _path(self, name: str) -> list[str]:
        """A column and the keys within it, as in `answers.text.0`. The column's own name may have dots."""
        splits = (name.rsplit(".", keys) for keys in range(name.count(".") + 1))
        return next((each for each in splits if _folded(each[0]) in self._spellings), [])

    @property
    def has_known_name(self) -> bool:
        return not _MAIN.isdisjoint(self.fields)

    def column(self, field: str) -> Any:
        """The name of the field's column, as the record spells it."""
        found = self._spellings[_folded(name := self.fields[field])]
        if len(found) > 1 and found.count(name) != 1:
            raise DataError(f"the columns {_listed(found)} could each be {field}; rename all but one")
        return name if name in found else found[0]

    def needed(self) -> list[Any]:
        """The columns that a record may use."""
        fields = {*_ANYWHERE, *self.mapped, *(field for each in self.formats for field in each)}
        if any(field in _PARTNERS for each in self.formats for field in each):
            fields |= {"input", "context"}
        used = {self.column(field) for field in fields & self.fields.keys()}
        return [name for name in self.names if name in used]

    def unmet(self) -> DataError:
        """Why no format fits."""
        has = f"has the fields {_listed(self.names)}"
        if absent := [name for field, name in self._asked.items() if name and field not in self.mapped]:
            return no_column(absent, self.names)
        if self._pairs:
            return DataError(
                f"the record {has}; for --loss dpo, give prompt, chosen and rejected, or map yours with "
                "--columns prompt=NAME,chosen=NAME,rejected=NAME"
            )
        if any(self.fields.keys() >= set(each) for each in _SIDES) and not self.mapped:
            return DataError(f"the record {has}, which are a preference; train on it with --loss dpo")
        lone = [field for field in _PARTNERS if field in self.fields]
        lacks = f" but no {_PARTNERS[lone[0]]}" if lone and self.fields.keys().isdisjoint(_ANSWERS) else ""
        if not lone and (asked := [field for field, answer in _PARTNERS.items() if answer in self.fields]):
            lacks = f" but no {asked[0]}"
        return DataError(
            f"the record {has}{lacks}; give messages, question and answer, prompt and completion, "
            "instruction and output, or text, or map yours, as in --columns question=NAME,answer=NAME"
        )

    def _formats(self) -> Iterator[Format]:
        # The user's choice comes before the usual names. A mapped input alone is the question.
        chosen = self.mapped.keys() & _MAIN
        if "input" in self.mapped and chosen.isdisjoint(_PARTNERS) and "instruction" not in self.fields:
            chosen.add("input")
        formats = self._preferences() if self._pairs else self._examples()
        return (each for each in formats if chosen.issubset(each))

    def _questions(self) -> list[str]:
        found = [field for field in _PARTNERS if field in self.fields]
        return [field for field in found if field != "context"] or found

    def _examples(self) -> Iterator[Format]:
        # Beside `text`, a column `Conversation` is more likely to be a note on the record than the record.
        yield from sorted(_FIRST, key=lambda each: not all(x in self.names or x in self.mapped for x in each))
        for question in self._questions():
            # A row that lacks its usual answer is at fault, and does not get another column's.
            usual = _PARTNERS[question] in self.fields and self.mapped.keys().isdisjoint(_ANSWERS)
            yield from ((question, each) for each in ([_PARTNERS[question]] if usual else _ANSWERS))

    def _preferences(self) -> Iterator[Format]:
        for sides in _SIDES:
            yield from ((each, *sides) for each in ("prompt", *self._questions(), *CONVERSATIONS))
            yield sides


def layout(names: Iterable[Any], columns: Mapping[str, str], pairs: bool) -> Layout:
    return _cached(tuple(names), tuple(columns.items()), pairs)


@lru_cache(maxsize=64)
def _cached(names: tuple[Any, ...], columns: tuple[tuple[str, str], ...], pairs: bool) -> Layout:
    return Layout(names, dict(columns), pairs)


def no_column(absent: Collection[str], names: Collection[Any]) -> DataError:
    there = f"the columns are {_listed(names)}" if names else "the data has no columns"
    return DataError(f"--columns names {' and '.join(map(reprlib.repr, absent))}, but {there}")


def _listed(names: Collection[Any]) -> str:
    shown = [repr(str(each)[:60]) for each in list(names)[:_MOST_LISTED]]
    return f"[{', '.join(shown + ['...'] * (len(names) > _MOST_LISTED))}]"
