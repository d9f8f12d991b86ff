"""Checks a record of any known format, and brings it to one of a few forms."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shadegrad.core.errors import DataError
from shadegrad.models.conversation import Conversation, Message, checked, checked_options, with_tool_calls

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


def parse(
    value: Any, columns: Mapping[str, str] | None = None, pairs: bool = False
) -> tuple[Record | Preference | None, list[str]]:
    """The record, or None if it is not to be learned, and the names of the fields that it does not use."""
    fields = _fields(value, "the record")
    fields |= {field: fields.pop(column) for field, column in (columns or {}).items() if column in fields}
    record: Record | Preference
    if pairs:
        record = _preference(fields)
    elif name := next(
        (each for each in ("messages", "conversations", "conversation") if each in fields), None
    ):
        record = _chat(_system(fields), _messages(fields.pop(name), name), fields)
    elif "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], str) and isinstance(fields["completion"], str):
            record = Completion(fields.pop("prompt"), fields.pop("completion"))
        else:
            prompt, completion = (_messages(fields.pop(each), each) for each in ("prompt", "completion"))
            record = _chat(_system(fields) + prompt, completion, fields)
    elif "instruction" in fields and "output" in fields:
        record = _instruction(fields)
    elif "text" in fields:
        record = _string(fields.pop("text"), "text")
    else:
        raise DataError(
            f"the record has the fields {reprlib.repr(list(fields))}; give messages, conversations, "
            "prompt and completion, instruction and output, or text"
        )
    # A record's label that is a number names a class.
    marks = {"weight": _mark(fields.get("weight")), "label": _mark(fields.get("label"), numbers=False)}
    unused = [str(name) for name in fields if marks.get(name) is None]
    return None if False in marks.values() else record, unused


def _mark(value: Any, numbers: bool = True) -> bool | None:
    """Whether a `weight` or a `label` says to learn. None if it says neither."""
    if isinstance(value, str):
        # Spreadsheets export them as text.
        value = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}.get(value.strip().lower())
    return bool(value) if isinstance(value, bool) or (numbers and value in (0, 1)) else None


def _wrong(what: str, value: Any, wanted: str) -> DataError:
    return DataError(f"{what} is {'missing' if value is None else reprlib.repr(value)}; give {wanted}")


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Tables exported to JSON have null where a field is absent."""
    if not isinstance(value, Mapping):
        raise _wrong(what, value, "an object with named fields")
    return {name: each for name, each in value.items() if each is not None}


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise _wrong(what, value, "a string")
    return value


def _items(value: Any, what: str, wanted: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise _wrong(what, value, wanted)
    return value


def _system(fields: dict[str, Any]) -> list[Message]:
    text = _string(fields.pop("system", ""), "system")
    return [{"role": "system", "content": text}] if text else []


def _instruction(fields: dict[str, Any]) -> Instruction:
    task, given, output = (_string(fields.pop(each, ""), each) for each in ("instruction", "input", "output"))
    system = _system(fields)
    question = {"role": "user", "content": "\n\n".join(filter(None, (task, given)))}
    sections = [each["content"] for each in system] + [f"### Instruction:\n{task}"]
    sections += [f"### Input:\n{given}"] * bool(given) + ["### Response:\n"]
    return Instruction(
        _chat([*system, question], [{"role": "assistant", "content": output}], fields),
        Completion("\n\n".join(sections), output),
    )


def _preference(fields: dict[str, Any]) -> Preference:
    names = ("chosen", "rejected")
    if missing := [name for name in names if name not in fields]:
        raise _wrong(missing[0], None, "prompt, chosen and rejected")
    prompt, sides = fields.pop("prompt", ""), [fields.pop(name) for name in names]
    if all(isinstance(each, str) for each in (prompt, *sides)):
        return Preference(*(Completion(prompt, each) for each in sides))
    asked = _messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, "prompt")
    chats = []
    for name, side in zip(names, sides, strict=True):
        said = _messages([{"role": "assistant", "content": side}] if isinstance(side, str) else side, name)
        whole = said if said[0]["role"] != "assistant" else asked + said
        chats.append(_chat(whole[:-1], whole[-1:], dict(fields)))
    return Preference(*chats)


def _chat(prompt: list[Message], rest: list[Message], fields: dict[str, Any]) -> Chat:
    messages = prompt + rest
    # OpenAI's older form calls the tools functions.
    tools = fields.pop("tools", None) or fields.pop("functions", None)
    options = checked_options(fields.pop("chat_template_kwargs", None), "chat_template_kwargs")
    muted = [
        at
        for at, each in enumerate(messages)
        if False in (_mark(each.get("weight")), _mark(each.get("label")))
    ]
    return Chat(checked(messages, tools, _fields(options, "the options")), len(prompt), frozenset(muted))


def _messages(value: Any, name: str) -> list[Message]:
    items = _items(value, name, "a list of one or more messages")
    return [_message(each, f"message {number}") for number, each in enumerate(items, 1)]


def _message(value: Any, what: str) -> Message:
    """Other fields, such as the model's reasoning, go to the template as they are."""
    message = _fields(value, what)
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise _wrong(f"the role of {what}", role, "system, user, assistant or tool")
    if _mark(message.get("weight", 1)) is None:
        raise _wrong(f"the weight of {what}", message["weight"], "0 or 1")
    message = with_tool_calls({"role": _ROLES[role.strip().lower()], "content": content, **message}, what)
    content = message["content"]
    if message["role"] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | tuple):
        content = "".join(_part(each, f"a part of {what}") for each in content)
    return message | {"content": _string(content, f"the content of {what}")}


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
    part = _fields(value, what)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise _wrong(f"the type of {what}", part["type"], "text only")
    return _string(part.get("text"), f"the text of {what}")
