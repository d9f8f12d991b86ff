"""Respells tool calls for the templates that cannot take them in transformers' usual form."""

import json
from collections import deque
from collections.abc import Callable

from shadegrad.models.conversation import Message

Style = Callable[[list[Message]], list[Message]]


def _with_ids(messages: list[Message], fits: Callable[[object], bool]) -> list[Message]:
    """Replaces unsuitable ids. A result without an id is matched to the earliest unanswered call."""
    result, count = [], 0
    renamed: dict[str, str] = {}
    waiting: deque[str] = deque()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                count += 1
                calls.append(call if fits(call.get("id")) else call | {"id": f"call{count:05}"})
                renamed[str(call.get("id"))] = calls[-1]["id"]
            message, waiting = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            earliest, given = waiting.popleft() if waiting else None, message.get("tool_call_id")
            message = message | {
                "tool_call_id": earliest if given is None else renamed.get(str(given), given)
            }
        result.append(message)
    return result


def _any_ids(messages: list[Message]) -> list[Message]:
    return _with_ids(messages, lambda given: given is not None)


def _short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates insist on nine characters."""
    return _with_ids(messages, lambda given: isinstance(given, str) and len(given) == 9)


def _as_text(call: Message) -> Message:
    function = call["function"]
    return call | {
        "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    }


def _text_arguments(messages: list[Message]) -> list[Message]:
    return [
        each | {"tool_calls": list(map(_as_text, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _no_content(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates write calls only for a message whose content is none."""
    return [each | {"content": None} if "tool_calls" in each else each for each in messages]


def _function_calls(messages: list[Message]) -> list[Message]:
    """OpenAI's older form."""
    return [
        each | {"function_call": _as_text(each["tool_calls"][0])["function"]}
        if "tool_calls" in each
        else each | {"role": "function"}
        if each["role"] == "tool"
        else each
        for each in messages
    ]


STYLES: tuple[Style, ...] = (
    list,
    _any_ids,
    _short_ids,
    _text_arguments,
    _no_content,
    lambda messages: _no_content(_text_arguments(messages)),
    _function_calls,
)
"""A template gets the first style with which it renders a tool call."""
