"""Checks a record of any known format, and brings it to one of a few forms."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shadegrad.core.errors import DataError
from shadegrad.models.conversation import Conversation, Message, checked, checked_options
from shadegrad.train.readers.columns import FIELDS
from shadegrad.train.readers.layouts import CONVERSATIONS, Format, layout
from shadegrad.train.readers.record_values import (
    decoded,
    first_part,
    holds_messages,
    is_absent,
    mark,
    messages_of,
    named,
    part_of,
    text_of,
    with_lists,
    wrong,
)

_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_OF_EXCHANGES = ("system", "input", "context", "tools", "chat_template_kwargs")
"""Joined strings have no place for these, so mapping one of them asks for an exchange."""
_Side = str | list[Message]


class Chat(NamedTuple):
    conversation: Conversation
    prompt: int
    """How many of its first messages are a prompt, whose answers are not the record's own."""
    muted: frozenset[int]
    """The messages that are not to be learned."""


class Completion(NamedTuple):
    prompt: str
    completion: str


class Instruction(NamedTuple):
    """Which form serves depends on whether the model has a chat template."""

    chat: Chat
    plain: Completion


Record = Chat | Completion | Instruction | str


class Preference(NamedTuple):
    """Two whole records of one type, with the same prompt. Only what follows the prompt is compared."""

    chosen: Chat | Completion | Instruction
    rejected: Chat | Completion | Instruction


class Cells(dict[str, str]):
    """A row of a CSV file, which has only text: a blank cell is absent, and a list is spelled out."""


class _Fields:
    """Gives a record's values by field, and notes which columns were used."""

    def __init__(self, record: Any, columns: Mapping[str, str], pairs: bool) -> None:
        if not isinstance(record, Mapping):
            raise wrong("the record", record, "an object with named fields")
        self._record, self.are_cells = record, isinstance(record, Cells)
        self.layout, self.used = layout(record, columns, pairs), set[str]()

    def format(self) -> Format:
        for each in self.layout.formats:
            if all(self.get(field) is not None for field in each):
                return each
        if not self.layout.formats:
            raise self.layout.unmet()
        nearest = max(self.layout.formats, key=lambda each: sum(self.get(x) is not None for x in each))
        # Tables of text have blank rows between documents.
        if nearest == ("text",) and self.are_cells:
            return nearest
        missing = next(field for field in reversed(nearest) if self.get(field) is None)
        if missing in self.layout.keys:
            whole = reprlib.repr(self._record[column := self.layout.column(missing)])
            raise DataError(f"--columns names {self.name(missing)}, but {column} is {whole}")
        raise wrong(self.name(missing), None, "it a value, or remove the record")

    def name(self, field: str) -> str:
        column = str(self.layout.column(field)).strip() if field in self.layout.fields else field
        return ".".join([column, *self.layout.keys.get(field, ())])

    def get(self, field: str) -> Any:
        value = self._record[self.layout.column(field)] if field in self.layout.fields else None
        if self._is_absent(value):
            return None
        if keys := self.layout.keys.get(field):
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                value = decoded(value, self.layout.column(field))
            value = part_of(with_lists(value), keys)
        return None if is_absent(value) else with_lists(value)

    def take(self, field: str) -> Any:
        self.used.add(field)
        return self.get(field)

    def text(self, field: str) -> str:
        return "" if (value := self.take(field)) is None else self._text(field, value, "text")

    def side(self, field: str, spelled: bool = True) -> _Side:
        """A question or an answer. With `spelled`, a cell that starts as messages do holds messages."""
        value, name = self.take(field), self.name(field)
        in_cell = spelled and self.are_cells and isinstance(value, str) and _OPENS_MESSAGES.match(value)
        if in_cell or holds_messages(value) or field in CONVERSATIONS:
            return messages_of(value, name)
        return self._text(field, value, "text or a list of messages")

    def _text(self, field: str, value: Any, wanted: str) -> str:
        name, keys = self.name(field), first_part(value)
        if keys[:1] == ["0"] and isinstance(value, Mapping):
            wanted += '; from pandas, save JSON with orient="records"'
        elif keys and field in FIELDS:
            wanted += f", or name a part of it, as in --columns {field}={'.'.join([name, *keys])[:80]}"
        return text_of(value, name, wanted)

    def unused(self) -> list[str]:
        used = {self.layout.column(field) for field in self.used & self.layout.fields.keys()}
        return [str(x) for x, value in self._record.items() if x not in used and not self._is_absent(value)]

    def _is_absent(self, value: Any) -> bool:
        return is_absent(value) or (self.are_cells and not value.strip())


def parse(
    value: Any, columns: Mapping[str, str] | None = None, pairs: bool = False
) -> tuple[Record | Preference | None, list[str]]:
    """The record, or None if it is not to be learned, and the names of the fields that it does not use."""
    fields = _Fields(value, columns or {}, pairs)
    record = (_preference if pairs else _example)(fields, fields.format())
    # A record's label that is a number names a class.
    marks = {"weight": mark(fields.get("weight")), "label": mark(fields.get("label"), numbers=False)}
    fields.used.update(name for name, each in marks.items() if each is not None)
    return None if False in marks.values() else record, fields.unused()


def parts_found(value: Any, columns: Mapping[str, str], pairs: bool) -> dict[str, bool]:
    """For each field that is mapped to a part of one of the record's columns, whether that part is there."""
    fields = _Fields(value, columns, pairs)
    return {field: fields.get(field) is not None for field in fields.layout.keys}


def _example(fields: _Fields, names: Format) -> Record:
    if names == ("text",):
        return fields.text("text")
    if len(names) == 1:
        return _chat(_system(fields), messages_of(fields.take(names[0]), fields.name(names[0])), fields)
    question = fields.side(names[0])
    answer = fields.side(names[1], spelled=not isinstance(question, str))
    if isinstance(question, str) and isinstance(answer, str):
        if names == ("prompt", "completion") and fields.layout.mapped.keys().isdisjoint(_OF_EXCHANGES):
            return Completion(question, answer)
        return _exchange(fields, names, question, answer)
    asked = _with_material(fields, names, question) if isinstance(question, str) else question
    return _chat(_system(fields) + _said("user", asked), _said("assistant", answer), fields)


def _said(role: str, side: _Side) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def _system(fields: _Fields, other: bool = False) -> list[Message]:
    """With `other`, the column may also be called system_prompt."""
    text = fields.text("system") or (other and fields.text("system_prompt"))
    return [{"role": "system", "content": text}] if text else []


def _material(fields: _Fields, names: Format) -> str:
    """What the question is about. Alpaca's format has only an input."""
    alpaca = names == ("instruction", "output") and "context" not in fields.layout.mapped
    parts = (fields.text(each) for each in ("input", "context")[: 1 if alpaca else 2] if each not in names)
    return "\n\n".join(filter(None, parts))


def _with_material(fields: _Fields, names: Format, question: str) -> str:
    return "\n\n".join(filter(None, (question, _material(fields, names))))


def _exchange(fields: _Fields, names: Format, question: str, answer: str) -> Instruction:
    system, asked = (
        _system(fields, names != ("instruction", "output")),
        _with_material(fields, names, question),
    )
    chat = _chat(system + _said("user", asked), _said("assistant", answer), fields)
    sections = [each["content"] for each in system]
    if names[0] == "instruction":
        given = _material(fields, names)
        sections += [
            f"### Instruction:\n{question}",
            *[f"### Input:\n{given}"] * bool(given),
            "### Response:\n",
        ]
        return Instruction(chat, Completion("\n\n".join(sections), answer))
    # A space joins the answer's first token, so the question has the tokens that it has as a prompt.
    gap = " " * bool(asked[-1:].strip() and answer[:1].strip())
    return Instruction(chat, Completion("\n\n".join([*sections, asked]), gap + answer))


def _chat(prompt: list[Message], rest: list[Message], fields: _Fields) -> Chat:
    messages = prompt + rest
    # OpenAI's older form calls the tools functions.
    tools = fields.take("tools") or fields.take("functions")
    if isinstance(tools, str) and fields.are_cells:
        tools = decoded(tools, fields.name("tools"))
    options = checked_options(fields.take("chat_template_kwargs"), fields.name("chat_template_kwargs"))
    muted = [
        at for at, each in enumerate(messages) if False in (mark(each.get("weight")), mark(each.get("label")))
    ]
    return Chat(checked(messages, tools, named(options, "the options")), len(prompt), frozenset(muted))


def _preference(fields: _Fields, names: Format) -> Preference:
    prompt = fields.side(names[0]) if len(names) == 3 else None
    chosen, rejected = map(fields.side, names[-2:])
    if not (isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list)):
        if isinstance(prompt, str):
            prompt = _with_material(fields, names, prompt)
        return _conversations(
            fields, names, prompt, [_said("assistant", each) for each in (chosen, rejected)]
        )
    if prompt is None:
        prompt = _common_words(chosen, rejected)
        if not prompt.strip():
            raise _no_prompt(fields, names)
        return Preference(*(Completion(prompt, each[len(prompt) :]) for each in (chosen, rejected)))
    of_chat = fields.layout.fields.keys() & {"system", "system_prompt", "tools", "chat_template_kwargs"}
    if names[0] == "prompt" and not of_chat and fields.layout.mapped.keys().isdisjoint(_OF_EXCHANGES):
        return Preference(Completion(prompt, chosen), Completion(prompt, rejected))
    return Preference(*(_exchange(fields, names, prompt, each) for each in (chosen, rejected)))


def _common_words(one: str, other: str) -> str:
    """Their common start, up to the space before the word in which they differ."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    shared = one[: next(differing, min(len(one), len(other)))]
    words = [shared] if shared[-1:].isspace() else shared.rsplit(maxsplit=1)
    return words[0].rstrip() if words else ""


def _conversations(
    fields: _Fields, names: Format, prompt: _Side | None, sides: list[list[Message]]
) -> Preference:
    """Each side is an answer, or a whole conversation that has the prompt in it."""
    whole = [each for each in sides if each[0]["role"] != "assistant"]
    if whole and not isinstance(prompt, list):
        asked = whole[0][:-1]
        if prompt and not any(prompt.strip() in each["content"] for each in asked):
            fields.used.discard(names[0])
        sides = [each if each in whole else asked + each for each in sides]
    else:
        asked = [] if prompt is None else _said("user", prompt)
        sides = [_after(asked, each) for each in sides]
    chosen, rejected = sides
    last = min(len(chosen), len(rejected)) - 1
    shared = next((at for at in range(last) if chosen[at] != rejected[at]), last)
    if not shared and not whole:
        raise _no_prompt(fields, names)
    if not shared or any(each[shared]["role"] != "assistant" for each in sides):
        raise DataError(
            f"{fields.name(names[-2])} and {fields.name(names[-1])} do not answer one prompt (see message "
            f"{shared + 1}); give both the same messages up to the assistant's answer"
        )
    system = [each for each in _system(fields, True) if chosen[0]["role"] != "system"]
    return Preference(*(_chat(system + each[:shared], each[shared:], fields) for each in sides))


def _after(prompt: list[Message], side: list[Message]) -> list[Message]:
    """The side may repeat the prompt, with or without its system message."""
    if side[0]["role"] == "system" or side[: len(prompt)] == prompt:
        return side
    if side[0]["role"] == "user" and side[0] in prompt[:2]:
        return prompt[: prompt.index(side[0])] + side
    return prompt + side


def _no_prompt(fields: _Fields, names: Format) -> DataError:
    return DataError(
        f"prompt is missing, and {fields.name(names[-2])} and {fields.name(names[-1])} do not start alike; "
        "give a prompt, or name its column with --columns prompt=NAME"
    )
