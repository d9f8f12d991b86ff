"""Puts back what a chat template writes at inference but leaves out of a finished conversation."""

import re

from shadegrad.core.errors import ModelError
from shadegrad.models.chat import Template
from shadegrad.models.conversation import REASONING_FIELDS, Conversation, Message

THOUGHT = "\0thought"
"""A field of the last message: reasoning to write before its content, between think tags."""
PROMPT_END = "\0prompt end"
"""A field of a user's message: the text up to there is the prompt that the model would be given."""
_QUESTION_END = "~Asked7f3a~"
_ANSWER_START = "~Said7f3a~"
_THINK_TAGS_AT_END = re.compile(r"(<think>\s*)?(</think>\s*)?$")


def marked(text: str, before: str, after: str) -> str:
    """The marks go inside the text's outer whitespace, which templates trim."""
    start = len(text) - len(text.lstrip())
    core = text.strip()
    return "".join((text[:start], before, core, after, text[start + len(core) :]))


def without_restoring(message: Message) -> Message:
    return {name: each for name, each in message.items() if name not in (THOUGHT, PROMPT_END)}


def with_last_prompt(conversation: Conversation) -> Conversation:
    """Mistral's templates write the system message only into a question that is still unanswered."""
    messages = list(conversation.messages)
    asked = [at for at, each in enumerate(messages[:-1]) if each["role"] == "user"]
    if asked:
        messages[asked[-1]] = messages[asked[-1]] | {PROMPT_END: True}
    return conversation.with_messages(messages)


def with_last_reasoning(conversation: Conversation) -> Conversation:
    """DeepSeek-R1's templates cut the reasoning from every answer, though the model writes it."""
    *earlier, last = conversation.messages
    given = {each for name in REASONING_FIELDS if isinstance(each := last.get(name), str) and each}
    thought, closing, said = last["content"].rpartition("</think>")
    if last["role"] != "assistant" or len(given) + bool(closing) != 1:
        return conversation
    if given:
        thought, said = f"\n{given.pop().strip()}\n", f"\n\n{said.lstrip()}"
    elif thought.lstrip().startswith("<think>"):
        thought = thought.partition("<think>")[2]
    rest = {name: each for name, each in last.items() if name not in REASONING_FIELDS}
    return conversation.with_messages([*earlier, rest | {"content": said, THOUGHT: thought}])


class RestoringTemplate(Template):
    """Renders as the template does, except for conversations from the two functions above."""

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        *earlier, last = conversation.messages
        if THOUGHT not in last:
            return self._prompted(conversation, add_generation_prompt)
        prompt = super().render(
            Conversation([{"role": "user", "content": "Hi"}], None, conversation.options), True
        )
        opening, closed = self._think_tags(prompt).groups()
        if closed or "</think>" not in self.source:
            raise ModelError(f"{self.name}: the model is not prompted to reason")
        said = last["content"]
        answer = without_restoring(last) | {"content": _ANSWER_START + said.lstrip()}
        text = self._prompted(conversation.with_messages([*earlier, answer]), False)
        before, after = self._cut(text, _ANSWER_START)
        thought = opening + last[THOUGHT].lstrip() if opening else f"<think>{last[THOUGHT]}"
        gap = said[: len(said) - len(said.lstrip())]
        return "".join((before[: self._think_tags(before).start()], thought, "</think>", gap, after))

    def _prompted(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        at = next((at for at, each in enumerate(conversation.messages) if PROMPT_END in each), None)
        if at is None:
            return super().render(conversation, add_generation_prompt)
        messages = list(conversation.messages)
        messages[at] = without_restoring(messages[at]) | {
            "content": marked(messages[at]["content"], "", _QUESTION_END)
        }
        prompt = super().render(conversation.with_messages(messages[: at + 1]), True)
        whole = super().render(conversation.with_messages(messages), add_generation_prompt)
        return self._cut(prompt, _QUESTION_END)[0] + self._cut(whole, _QUESTION_END)[1]

    def _cut(self, text: str, mark: str) -> list[str]:
        if len(parts := text.split(mark)) != 2:
            raise ModelError(f"{self.name}: the chat template does not write each message once")
        return parts

    @staticmethod
    def _think_tags(text: str) -> re.Match[str]:
        found = _THINK_TAGS_AT_END.search(text, max(0, len(text) - 64))
        assert found
        return found
