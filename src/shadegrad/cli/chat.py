"""Talk with a model, at a terminal or a line at a time from a pipe."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shadegrad.cli import answering
from shadegrad.cli.prompt_text import piped_lines
from shadegrad.core.errors import ArgumentError, ModelError

_QUOTES = '"""'
_HELP = f"""\
/clear   start a new conversation
/exit    end
Ctrl-C stops an answer. For several lines, end each but the last with \\, or put them between {_QUOTES}."""


def configure(parser: argparse.ArgumentParser) -> None:
    answering.add_flags(parser)


@answering.plain_warnings()
def run(arguments: argparse.Namespace) -> bool:
    model, options = answering.load(arguments)
    dialogue = importlib.import_module("shadegrad.models.dialogue").Dialogue(model, arguments.system, options)
    at_terminal, all_answered = bool(sys.stdin and sys.stdin.isatty()), True
    for line in _typed() if at_terminal else piped_lines():
        match line.strip():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                break
            case "/clear":
                dialogue.clear()
            case "/help" | "/?":
                print(_HELP, file=sys.stderr)
            case _:
                try:
                    _answer(dialogue, line, at_terminal)
                except (ArgumentError, ModelError) as error:
                    print(f"shadegrad: {error}", file=sys.stderr)
                    all_answered = False
                    if not at_terminal:
                        # Each later answer keeps its place in the output.
                        answering.write("\n")
    return all_answered or at_terminal


def _answer(dialogue: Any, question: str, at_terminal: bool) -> None:
    answer, shown = None, []
    try:
        answer, dropped = dialogue.ask(question)
        if dropped:
            turns = "turn was" if dropped == 1 else f"{dropped} turns were"
            print(
                f"shadegrad: the context is full, so the oldest {turns} dropped; -c enlarges it",
                file=sys.stderr,
            )
        for piece in answer:
            shown.append(piece)
            answering.write(piece)
    except KeyboardInterrupt:
        if not at_terminal:
            raise
    answering.write("\n")
    # A question that was stopped before its answer began is taken back.
    if answer and (shown or answer.reason):
        dialogue.note(question, answer, "".join(shown))
        print(answering.summary(answer), file=sys.stderr)


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        # Importing it gives `input` editing and a history. Windows lacks it, and its console has its own.
        importlib.import_module("readline")
    print("Type a message, /help or /exit.", file=sys.stderr)
    while True:
        try:
            message = _message()
        except KeyboardInterrupt:
            print("\n/exit ends.", file=sys.stderr)
        except UnicodeDecodeError as error:
            print(f"shadegrad: that was not {error.encoding}; set the terminal to it", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield message


def _message() -> str:
    text = _line("> ")
    if text.startswith(_QUOTES):
        text = text.removeprefix(_QUOTES)
        while not text.endswith(_QUOTES):
            text += "\n" + _line(". ")
        return text.removesuffix(_QUOTES).strip("\n")
    while text.endswith("\\"):
        text = text.removesuffix("\\") + "\n" + _line(". ")
    return text


def _line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # `input` would write the prompt among the answers.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
