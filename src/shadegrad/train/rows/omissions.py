"""Finds which texts of a conversation a chat template leaves out.

Every text is put between numbered marks and the conversation is rendered once more. A text is written if
its two marks come out with all of it between them. Searching for the text alone would be slower, and would
be misled by a word that the template or another message also has.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from shadegrad.core.errors import ModelError
from shadegrad.models.chat import Template
from shadegrad.models.conversation import REASONING_FIELDS, Conversation, Message
from shadegrad.train.rows.restoring import THOUGHT, marked


class Omission(NamedTuple):
    what: str
    remedy: str = ""
    """What would work. There is none where templates leave it out on purpose, at inference too."""


_OTHER = "give a chat_template that writes"
SYSTEM = Omission("the system message", f"move its text into the user's message, or {_OTHER} it")
QUESTION = Omission("text of the user's messages", f"{_OTHER} all of it")
ANSWER = Omission("text of the answers", f"{_OTHER} all of it")
REASONING = Omission(
    "the last answer's reasoning",
    "turn thinking on in template_options if the model has that, or put the reasoning into the answer's "
    f"content, or {_OTHER} reasoning_content",
)
TOOLS = Omission("the tools on offer", f"describe them in the system message, or {_OTHER} them")
CALLS = Omission("tool calls", f"{_OTHER} all of them")
ARGUMENTS = Omission("arguments of tool calls", f"{_OTHER} them")
RESULTS = Omission("results of tools", f"give them as the user's messages, or {_OTHER} them")
EARLIER_REASONING = Omission("earlier turns' reasoning")
BESIDE_CALLS = Omission("the text beside tool calls")
TOOL_DETAILS = Omission("descriptions or parameters of tools")
_BY_ROLE = {"system": SYSTEM, "user": QUESTION, "assistant": ANSWER, "tool": RESULTS}
_MOST_SEARCHES = 32
"""Of the whole text, for one conversation. It keeps the time linear."""


@lru_cache(maxsize=8)
def _switches(source: str) -> re.Pattern[str]:
    """Strings such as `</think>` and `/no_think`, which a template acts on and need not write."""
    found = set(re.findall(r"""(?<=['"])[<\[/][^'"\s\\]{3,40}(?=['"])""", source))
    return re.compile(f"({'|'.join(map(re.escape, sorted(found, key=len, reverse=True))) or '(?!)'})")


class _Marker:
    """Makes the marked copy. The text numbered n lies between the marks 2n and 2n + 1."""

    def __init__(self, source: str, rendered: str) -> None:
        # No filter changes these characters.
        self.prefix = next(each for number in count(7303) if (each := f"~{number}_") not in rendered)
        self._switches = _switches(source)
        self.texts: list[tuple[str, Omission]] = []

    def conversation(self, given: Conversation) -> Conversation:
        tools = given.tools and [each | {"function": self._tool(each["function"])} for each in given.tools]
        last = len(given.messages) - 1
        messages = [self._message(each, at == last) for at, each in enumerate(given.messages)]
        return Conversation(messages, tools, given.options)

    def _message(self, message: Message, last: bool) -> Message:
        role, content = message["role"], message["content"]
        reasoning = REASONING if last else EARLIER_REASONING
        fields = [name for name in (*REASONING_FIELDS, THOUGHT) if isinstance(message.get(name), str)]
        # A template reads one of the fields, so those that are equal count as one text.
        thoughts = {each: self._text(each, reasoning) for each in {message[name] for name in fields}}
        changed: Message = {name: thoughts[message[name]] for name in fields}
        thought, closing, said = content.rpartition("</think>") if role == "assistant" else ("", "", content)
        kind = BESIDE_CALLS if role == "assistant" and "tool_calls" in message else _BY_ROLE[role]
        changed["content"] = self._text(thought, reasoning) + closing + self._text(said, kind)
        if "tool_calls" in message:
            changed["tool_calls"] = [self._call(each) for each in message["tool_calls"]]
        return message | changed

    def _call(self, call: Message) -> Message:
        function = call["function"]
        changed = {
            "name": self._text(function["name"], CALLS),
            "arguments": self._values(function["arguments"]),
        }
        # A call may have its name and arguments at the top as well.
        flat = {name: each for name, each in changed.items() if name in call}
        return call | flat | {"function": function | changed}

    def _values(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._values(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._values(each) for each in value]
        if value is None:
            return None
        return self._text(value if isinstance(value, str) else json.dumps(value), ARGUMENTS)

    def _tool(self, function: Message) -> Message:
        name = self._text(function["name"], TOOLS)
        return {key: name if key == "name" else self._schema(each, key) for key, each in function.items()}

    def _schema(self, value: Any, key: str) -> Any:
        """Types stay unmarked, since templates choose by them what to write."""
        if isinstance(value, dict):
            return {
                self._text(str(name), TOOL_DETAILS) if key == "properties" else name: self._schema(each, name)
                for name, each in value.items()
            }
        if isinstance(value, list):
            return [self._schema(each, key) for each in value]
        named = isinstance(value, str) and key in ("description", "enum")
        return self._text(value, TOOL_DETAILS) if named else value

    def _text(self, text: str, kind: Omission) -> str:
        parts = self._switches.split(text)
        for at in range(0, len(parts), 2):
            if core := parts[at].strip():
                number = 2 * len(self.texts)
                self.texts.append((core, kind))
                parts[at] = marked(parts[at], f"{self.prefix}{number}~", f"{self.prefix}{number + 1}~")
        return "".join(parts)


def omissions(template: Template, conversation: Conversation, answers_only: bool) -> set[Omission]:
    """With `answers_only`, instructions that come after the last answer count as left out."""
    rendered = template.render(conversation)
    marker = _Marker(template.source, rendered)
    copy, texts = marker.conversation(conversation), marker.texts
    try:
        parts = re.split(rf"{marker.prefix}(\d+)~", template.render(copy))
    except ModelError:
        # The template checks the texts themselves, so only a search is left.
        missing = _not_found({number: text for number, (text, _) in enumerate(texts)}, rendered)
        return {texts[number][1] for number in missing}

    marks = [int(each) for each in parts[1::2]]
    written: dict[int, str] = {}
    for mark, following, between in zip(marks, marks[1:], parts[2::2], strict=False):
        if mark % 2 == 0 and following == mark + 1 and _holds(between, texts[mark // 2][0]):
            written.setdefault(mark // 2, between)
    kept = set(written)
    if "".join(parts[::2]) != rendered:
        # The marks changed what the template did, as by passing a limit on length, so the real text decides.
        begun = {mark // 2: written.get(mark // 2, texts[mark // 2][0]) for mark in marks}
        kept = begun.keys() - set(_not_found(begun, rendered))
    found = {kind for number, (_, kind) in enumerate(texts) if number not in kept}
    if answers_only:
        kinds = [texts[number][1] for number in written]
        last = max((at for at, kind in enumerate(kinds) if kind in (ANSWER, CALLS)), default=len(kinds))
        found |= {SYSTEM, TOOLS}.intersection(kinds[last:]).difference(kinds[:last])
    return found


def _holds(written: str, text: str) -> bool:
    """Templates may escape, indent or change the case."""
    if written == text or written == json.dumps(text)[1:-1]:
        return True
    letters = iter(written.casefold())
    return all(each in letters for each in text.casefold() if each.isalnum())


def _not_found(texts: dict[int, str], rendered: str) -> Iterator[int]:
    """The texts come mostly in order, so each search goes on from the one before."""
    rendered, at, searches = rendered.casefold(), 0, 0
    for number, text in texts.items():
        if (found := rendered.find(text.casefold(), at)) < 0:
            searches += 1
            if searches > _MOST_SEARCHES:
                return
            spellings = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
            found = max(rendered.find(each.casefold()) for each in spellings)
        if found < 0:
            yield number
        else:
            at = found
