"""Checks messages, tools and template options, and brings their many spellings to transformers' one."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shadegrad.core.errors import ArgumentError, ArgumentTypeError

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | str
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_NOT_OPTIONS = ("messages", "tools", "add_generation_prompt")
_CALL_TAG = re.compile(r"</?tool_call>")


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given, as plain data, so that it reaches no object of the caller's."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)

    def rewritten(self, change: Callable[[str], str]) -> "Conversation":
        """With `change` applied to every text, except options such as `eos_token` that name a token."""
        options = {
            name: value if name.endswith("_token") else _copy(value, change, "an option")
            for name, value in self.options.items()
        }
        return Conversation(
            _copy(self.messages, change, "a message"), _copy(self.tools, change, "a tool"), options
        )


def check_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{what} is {type(text).__name__}; give a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{what} is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!r}; give it as UTF-8"
        ) from None
    return text


def checked(messages: Any, tools: Any = None, options: Any = None) -> Conversation:
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ArgumentTypeError(f"messages is {type(messages).__name__}; give a list of dictionaries")
    if not messages:
        raise ArgumentError("messages is empty; give at least one")
    result = []
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise ArgumentError(f"message {index} has no role; give {{'role': 'user', 'content': 'Hello'}}")
        message = with_tool_calls(_plain(given, "a message"), f"message {index}")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise ArgumentError(f"message {index} has the content {message.get('content')!r}; give text")
        result.append(message)
    return Conversation(result, checked_tools(tools), checked_options(options))


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    """From a list or its JSON. Each is `{"type": "function", "function": {...}}`, or just the function."""
    if isinstance(tools, str):
        tools = _json(tools, "tools is") if tools.strip() else None
    if tools is None:
        return None
    result = []
    for number, tool in enumerate(_listed(_plain(tools, "a tool"), "tools"), 1):
        tool = _object(tool, f"tool {number}")
        if "function" not in tool:
            tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        _named(tool["function"], f"tool {number}")
        result.append(tool)
    return result or None


def checked_options(options: Any, what: str = "template_options") -> dict[str, Any]:
    """From a dictionary or its JSON."""
    if isinstance(options, str):
        options = _json(options, f"{what} is") if options.strip() else None
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        example = '{"enable_thinking": false}'
        raise ArgumentTypeError(f"{what} is {reprlib.repr(options)}; give an object, such as {example}")
    if taken := [name for name in _NOT_OPTIONS if name in options]:
        raise ArgumentError(f"{what} holds {taken[0]!r}, which is not an option; remove it there")
    plain: dict[str, Any] = _plain(options, what)
    return plain


def with_tool_calls(message: Message, what: str) -> Message:
    """A copy whose calls are under `tool_calls`, or whose result has the role `tool`, from any spelling."""
    message = dict(message)
    # Templates ask whether the field is there, not whether it is empty.
    calls, older = message.pop("tool_calls", None), message.pop("function_call", None)
    calls = calls or older
    if message["role"] == "function_call":
        message["role"] = "assistant"
        message["content"], calls = _calls_in(message.get("content"))
    elif message["role"] in ("function", "observation"):
        message["role"] = "tool"
    if isinstance(calls, str):
        calls = _json(calls, f"the tool call in {what} is")
    if calls:
        listed = _listed(calls, f"tool_calls in {what}")
        message["tool_calls"] = [_tool_call(each, f"a tool call in {what}") for each in listed]
        message["content"] = message.get("content") or ""
    return message


def _calls_in(content: Any) -> tuple[str, Any]:
    """ShareGPT has the calls as the message's text, perhaps after reasoning and within tags."""
    if not isinstance(content, str):
        return "", content
    thought, closing, calls = content.partition("</think>")
    if not content.lstrip().startswith("<think>"):
        thought, closing, calls = "", "", content
    if calls.lstrip().startswith("<tool_call>"):
        calls = f"[{','.join(each for each in _CALL_TAG.split(calls) if each.strip())}]"
    return thought + closing, calls or " "


def _tool_call(value: Any, what: str) -> dict[str, Any]:
    call = _object(value, what)
    function = _named(call.get("function", call), what)
    function = {name: each for name, each in function.items() if each is not None}
    # Llama calls them parameters.
    arguments = function["arguments"] if "arguments" in function else function.pop("parameters", {})
    if isinstance(arguments, str):
        # OpenAI's format has them as JSON in a string, which templates would quote a second time.
        arguments = _json(arguments or "{}", f"the arguments of {what} are")
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{subject} not valid JSON: {error}") from None


def _listed(value: Any, what: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple | Mapping):
        raise ArgumentTypeError(f"{what} is {reprlib.repr(value)}; give a list")
    return [value] if isinstance(value, Mapping) else value


def _object(value: Any, what: str) -> dict[str, Any]:
    """Tables exported to JSON have null where a field is absent."""
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"{what} is {reprlib.repr(value)}; give an object with named fields")
    return {name: each for name, each in value.items() if each is not None}


def _named(function: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ArgumentError(f"{what} has no name: it is {reprlib.repr(function)}")
    return function


def _plain(value: Any, what: str) -> Any:
    return _copy(value, lambda text: check_text(text, what), what)


def _copy(value: Any, change: Callable[[str], str], what: str) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_copy(key, change, what): _copy(item, change, what) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, change, what) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise ArgumentTypeError(f"{what} holds {type(value).__name__}; give what JSON can hold")
