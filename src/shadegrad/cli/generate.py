"""Stream a model's answer to a prompt."""

import argparse
import sys
from pathlib import Path

from shadegrad.cli import answering
from shadegrad.cli.prompt_text import read_prompt
from shadegrad.core.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", metavar="TEXT", help="what the user says, or - for standard input")
    source.add_argument("-f", "--file", metavar="FILE", help="a UTF-8 file that holds the prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    answering.add_flags(parser)


@answering.plain_warnings()
def run(arguments: argparse.Namespace) -> bool:
    for name in ("system", "tools", "template_options"):
        if arguments.raw and getattr(arguments, name) is not None:
            flag = name.replace("_", "-")
            raise ArgumentError(f"generate: --{flag} needs the chat template, which --raw skips")
    prompt = arguments.prompt
    if "-" in (prompt, arguments.file):
        prompt = read_prompt(None)
    elif prompt is None:
        prompt = read_prompt(Path(arguments.file))
    model, options = answering.load(arguments)
    answer = model.generate(prompt, system=arguments.system, raw=arguments.raw, **options)
    for piece in answer:
        answering.write(piece)
    print("\n" + answering.summary(answer), file=sys.stderr)
    return True
