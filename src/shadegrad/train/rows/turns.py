"""Finds where messages lie in a conversation's text and among its tokens, without `{% generation %}` tags."""

import bisect
import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, NoReturn

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ModelError
from shadegrad.models.chat import PROBE, Template
from shadegrad.models.conversation import Conversation, Message
from shadegrad.models.long_text import shared_start
from shadegrad.models.tokenizer import Tokenizer, codec_of
from shadegrad.train.rows.restoring import marked, without_restoring

Span = tuple[int, int]
_QUESTION, _ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}


class End(NamedTuple):
    """Where a token that ends a turn lies in the text and the ids, and whether generation stops there."""

    start: int
    stop: int
    at: int
    stops: bool


class Encoded:
    """A conversation with its special tokens hidden, its text, and the text's ids."""

    def __init__(self, tokenizer: Tokenizer, conversation: Conversation, text: str, ids: Array) -> None:
        self.conversation, self.text, self._ids, self._tokenizer = conversation, text, ids, tokenizer
        self._codec = codec = codec_of(tokenizer)
        self.ends: list[End] = []
        for at in np.flatnonzero(np.isin(ids, list(codec.vocabulary.ends))).tolist():
            spelled = self._spelling(int(ids[at]))
            if (start := text.find(spelled, self.ends[-1].stop if self.ends else 0)) >= 0:
                self.ends.append(End(start, start + len(spelled), at, ids[at] in tokenizer.stop_tokens))
        self._anchors = [each for each in self.ends if ids[each.at] in codec.added]
        """No token reaches across an added one, so the text can be encoded again from there."""

    def tokens(self, span: Span) -> slice:
        """A token that holds the header's last space and the answer's first word is the answer's."""
        return slice(self._tokens_before(span[0]), self._tokens_before(span[1]))

    def _spelling(self, token: int) -> str:
        added = self._codec.added.get(token)
        return str(added.content) if added else self._tokenizer.decode([token])

    def _tokens_before(self, position: int) -> int:
        """Those that lie wholly before that character."""
        start, first = 0, 0
        if count := bisect.bisect_right(self._anchors, position, key=lambda each: each.stop):
            start, stop, first, _ = self._anchors[count - 1]
            if stop == position:
                return first + 1
        alone, piece = self._codec.ids(self.text[start:position]), self._codec.token_bytes
        shared = shared_start(alone, self._ids[first:])
        # What follows may change the last tokens, so those are counted by their bytes.
        at, left = first + shared, sum(len(piece(each)) for each in alone[shared:])
        while at < len(self._ids) and (left := left - len(piece(self._ids[at]))) >= 0:
            at += 1
        return at


def _shared(*texts: str) -> int:
    """The length of their common start."""
    differing = (at for at, letters in enumerate(zip(*texts, strict=False)) if len(set(letters)) > 1)
    return next(differing, min(map(len, texts)))


class Turns:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._headers: dict[str, tuple[str, str]] = {}
        """By the template's options."""

    def answers(self, encoded: Encoded) -> list[Span]:
        """Where each answer lies in the text: from where the model starts to write through its end token."""
        conversation = encoded.conversation
        if (key := json.dumps(conversation.options)) not in self._headers:
            self._headers[key] = self._probe_headers(conversation)
        header, prompt = self._headers[key]
        try:
            return self._checked(encoded, self._after_headers(encoded, header, prompt))
        except ModelError:
            with suppress(ModelError):
                return self._checked(encoded, self._after_prompts(encoded, header))
            raise

    def contents(self, encoded: Encoded, numbers: Collection[int]) -> list[Span]:
        """Where the contents of those messages lie."""
        places = self._places(encoded, numbers, PROBE)
        if len(places) % 2:
            self._refuse("the template cuts a message that is not to be learned")
        return list(zip(places[::2], places[1::2], strict=True))

    def _probe_headers(self, conversation: Conversation) -> tuple[str, str]:
        """What precedes every answer, and the generation prompt, which may go on to open a think block."""
        asked = [{"role": "user", "content": PROBE}]
        closed, prompted, answered = (
            self._after_probe(conversation, messages, prompt)
            for messages, prompt in ((asked, False), (asked, True), ([*asked, _ANSWER, _QUESTION], False))
        )
        # With no generation prompt, as in Mistral's, the answer follows what closes the question.
        skip = _shared(closed, prompted) if prompted != closed else 0
        prompt = prompted[skip:].lstrip()
        return prompt[: _shared(prompt, answered[skip:].lstrip())], prompt

    def _after_probe(self, conversation: Conversation, messages: list[Message], prompt: bool) -> str:
        text = self._template.render(Conversation(messages, None, conversation.options), prompt)
        return text.partition(PROBE)[2]

    def _after_headers(self, encoded: Encoded, header: str, prompt: str) -> list[Span]:
        """For the usual template, which starts every answer alike."""
        if not header:
            self._refuse("the template puts no header before an answer")
        text, waiting = encoded.text, deque(self._find(header, encoded))
        spans: list[Span] = []
        start, continuing = None, False
        for end in encoded.ends:
            while waiting and waiting[0] + len(header) <= end.start:
                at = waiting.popleft()
                if not continuing:
                    start = at + len(prompt if text.startswith(prompt, at) else header)
            # After gpt-oss's analysis, the model goes on to write the next header itself.
            continuing = start is not None and not end.stops and text.startswith(header, end.stop)
            if start is not None and not continuing:
                spans.append((start, end.stop))
                start = None
        count = sum(each["role"] == "assistant" for each in encoded.conversation.messages)
        if len(spans) != count:
            self._refuse(
                f"{count} messages are the assistant's, but {len(spans)} turns start with {header!r} "
                "and end with a stop token"
            )
        return spans

    def _find(self, header: str, encoded: Encoded) -> list[int]:
        """Where the template itself wrote the header: a message that spells it has it blotted out."""
        word, given = header.strip(), encoded.conversation
        blotted = given.rewritten(lambda each: each.replace(word, "_" * len(word)))
        for changed, message in zip(blotted.messages, given.messages, strict=True):
            changed["role"] = message["role"]
        same = encoded.text if blotted == given else self._template.render(blotted)
        if len(same) != len(encoded.text):
            self._refuse(f"the template treats {word!r} in a message specially")
        return [found.start() for found in re.finditer(re.escape(header), same)]

    def _after_prompts(self, encoded: Encoded, header: str) -> list[Span]:
        """Each answer starts where the prompt for it would end, as after a tool's result with no header."""
        messages, text = encoded.conversation.messages, encoded.text
        numbers = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        before = [at - 1 for at in numbers if at and messages[at - 1]["role"] != "assistant"]
        places = deque(self._places(encoded, set(before), ""))
        if len(places) != len(before) or numbers[:1] == [0]:
            self._refuse("an answer follows no message")
        ends = deque(each for each in encoded.ends if each.stops or not text.startswith(header, each.stop))
        opening = re.compile(rf"(\s*{re.escape(header)})?" if header else "")
        spans: list[Span] = []
        for previous, number in zip([0, *numbers], numbers, strict=False):
            if messages[number - 1]["role"] == "assistant":
                found = opening.match(text, spans[-1][1])
                assert found
                start = found.end()
            else:
                start = self._prompt_end(encoded, messages[previous:number], places.popleft())
            while ends and ends[0].start < start:
                ends.popleft()
            if not ends or (places and ends[0].stop > places[0]):
                self._refuse("an answer has no stop token")
            spans.append((start, ends.popleft().stop))
        return spans

    def _prompt_end(self, encoded: Encoded, since: Sequence[Message], place: int) -> int:
        """From where the last content ends. Only the messages `since` the last answer are rendered."""
        *earlier, last = map(without_restoring, since)
        last["content"] = PROBE + marked(last["content"], "", PROBE).rpartition(PROBE)[2]
        # A result may be written with the name or the id of its call.
        window = [last] if last["role"] != "tool" else [*earlier, last]
        window = [_QUESTION] * (window[0]["role"] == "assistant") + window
        prompt = self._after_probe(encoded.conversation, window, True)
        if encoded.text.startswith(prompt, place):
            return place + len(prompt)
        answered = self._after_probe(encoded.conversation, [*window, _ANSWER, _QUESTION], False)
        return place + _shared(prompt, answered, encoded.text[place : place + len(prompt)])

    def _places(self, encoded: Encoded, numbers: Collection[int], before: str) -> list[int]:
        """Where the contents of those messages end and, given `before`, where they start."""
        messages = [
            each | {"content": marked(each["content"], before, PROBE)} if at in numbers else each
            for at, each in enumerate(encoded.conversation.messages)
        ]
        parts = self._template.render(encoded.conversation.with_messages(messages)).split(PROBE)
        if "".join(parts) != encoded.text:
            self._refuse("the template writes a message according to its text")
        return list(accumulate(map(len, parts[:-1])))

    def _checked(self, encoded: Encoded, spans: list[Span]) -> list[Span]:
        answers = [each for each in encoded.conversation.messages if each["role"] == "assistant"]
        for answer, (start, stop) in zip(answers, spans, strict=True):
            # Templates trim, and drop reasoning or the text beside a tool call, but they keep the last word.
            words = re.findall(r"\w+", answer["content"][-1000:].rpartition("</think>")[2])
            if words and "tool_calls" not in answer and encoded.text.find(words[-1], start, stop) < 0:
                self._refuse(f"the answer that ends in {words[-1][-40:]!r} is not within its turn")
        return spans

    def _refuse(self, why: str) -> NoReturn:
        raise ModelError(f"{self._template.name}: cannot tell which tokens are the assistant's: {why}")
