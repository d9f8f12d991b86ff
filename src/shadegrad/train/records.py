"""Checks a record of any known format, and brings it to one of a few forms."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shadegrad.core.errors import DataError

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai bing bard",
        "tool": "tool function ipython observation",
    }.items()
    for name in names.split()
}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    answers: list[bool]
    """For each message of the assistant's, whether it is to be learned."""


class Completion(NamedTuple):
    prompt: str
    completion: str


class Instruction(NamedTuple):
    """Which form serves depends on whether the model has a chat template."""

    chat: Chat
    plain: Completion


Record = Chat | Completion | Instruction | str


def parse(value: Any) -> tuple[Record, list[str]]:
    """The record, and the names of the fields that it does not use."""
    fields = _fields(value, "the record")
    record: Record
    if name := next((each for each in ("messages", "conversations", "conversation") if each in fields), None):
        record = _chat(_system(fields), _messages(fields.pop(name), name))
    elif "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], str) and isinstance(fields["completion"], str):
            record = Completion(fields.pop("prompt"), fields.pop("completion"))
        else:
            prompt, completion = (_messages(fields.pop(each), each) for each in ("prompt", "completion"))
            record = _chat(_system(fields) + prompt, completion)
    elif "instruction" in fields and "output" in fields:
        record = _instruction(fields)
    elif "text" in fields:
        record = _string(fields.pop("text"), "text")
    else:
        raise DataError(
            f"the record has the fields {reprlib.repr(list(fields))}; give messages, conversations, "
            "prompt and completion, instruction and output, or text"
        )
    return record, [str(name) for name in fields]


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


def _system(fields: dict[str, Any]) -> list[dict[str, Any]]:
    text = _string(fields.pop("system", ""), "system")
    return [{"role": "system", "content": text}] if text else []


def _instruction(fields: dict[str, Any]) -> Instruction:
    task, given, output = (_string(fields.pop(each, ""), each) for each in ("instruction", "input", "output"))
    system = _system(fields)
    question = {"role": "user", "content": "\n\n".join(filter(None, (task, given)))}
    sections = [each["content"] for each in system] + [f"### Instruction:\n{task}"]
    sections += [f"### Input:\n{given}"] * bool(given) + ["### Response:\n"]
    return Instruction(
        _chat([*system, question], [{"role": "assistant", "content": output}]),
        Completion("\n\n".join(sections), output),
    )


def _chat(prompt: list[dict[str, Any]], rest: list[dict[str, Any]]) -> Chat:
    """Answers in the prompt are not learned, nor those that OpenAI's format gives the weight 0."""
    answers = [False for each in prompt if each["role"] == "assistant"]
    answers += [each.get("weight") != 0 for each in rest if each["role"] == "assistant"]
    return Chat(prompt + rest, answers)


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    items = _items(value, name, "a list of one or more messages")
    return [_message(each, f"message {number}") for number, each in enumerate(items, 1)]


def _message(value: Any, what: str) -> dict[str, Any]:
    """Other fields, such as the model's reasoning, go to the template as they are."""
    message = _fields(value, what)
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise _wrong(f"the role of {what}", role, "system, user, assistant or tool")
    if message.get("weight", 1) not in (0, 1):
        raise _wrong(f"the weight of {what}", message["weight"], "0 or 1")
    # Templates ask whether the field is there, not whether it is empty.
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _tool_call(each, f"a tool call in {what}")
            for each in _items(calls, f"tool_calls in {what}", "a list")
        ]
        content = "" if content is None else content
    if isinstance(content, list | tuple):
        content = "".join(_part(each, f"a part of {what}") for each in content)
    return {"role": _ROLES[role.lower()], "content": _string(content, f"the content of {what}"), **message}


def _part(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    part = _fields(value, what)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise _wrong(f"the type of {what}", part["type"], "text only")
    return _string(part.get("text"), f"the text of {what}")


def _tool_call(value: Any, what: str) -> dict[str, Any]:
    call = _fields(value, what)
    function = _fields(call.get("function", call), what)
    _string(function.get("name"), f"the name of {what}")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        # OpenAI's format has them as JSON in a string, which templates would quote a second time.
        try:
            arguments = json.loads(arguments or "{}")
        except ValueError as error:
            raise DataError(f"the arguments of {what} are not valid JSON: {error}") from None
    return {"type": "function", **call, "function": function | {"arguments": arguments}}
