"""What `generate` and `chat` share: their flags, and how they write an answer."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shadegrad.cli import model_options
from shadegrad.runtime.settings import PRECISIONS

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "seed")


def add_flags(parser: argparse.ArgumentParser) -> None:
    model_options.add_all(parser)
    parser.add_argument(
        "-n",
        "--max-tokens",
        "--tokens",
        type=int,
        metavar="N",
        help="the longest answer (default: until the model stops)",
    )
    parser.add_argument(
        "--lora", metavar="FILE", help="an adapter: a GGUF file or a PEFT folder, or a checkpoint"
    )
    parser.add_argument("--chat-template", metavar="FILE", type=Path, help="a Jinja file to use instead")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--tools", metavar="FILE", type=Path, help="a JSON list of tools to offer the model")
    parser.add_argument(
        "--template-options", metavar="JSON", help='for the chat template, such as {"enable_thinking": false}'
    )
    parser.add_argument(
        "--temperature",
        "--temp",
        type=float,
        metavar="X",
        default=0.8,
        help="0 is greedy (default: %(default)s)",
    )
    parser.add_argument(
        "--top-k", type=int, metavar="N", default=40, help="0 keeps all tokens (default: %(default)s)"
    )
    parser.add_argument(
        "--top-p", type=float, metavar="X", default=0.95, help="1 keeps all tokens (default: %(default)s)"
    )
    parser.add_argument(
        "--min-p",
        type=float,
        metavar="P",
        default=0.0,
        help="drop tokens less than P times as likely as the best (default: 0)",
    )
    parser.add_argument(
        "--repeat-penalty",
        type=float,
        metavar="R",
        default=1.0,
        help="above 1, recent tokens become less likely (default: 1)",
    )
    parser.add_argument(
        "--repeat-last-n",
        type=int,
        metavar="N",
        default=64,
        help="the tokens that count as recent, or -1 for all (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="the same seed gives the same text (default: a new one each time)",
    )
    parser.add_argument("--stop", metavar="TEXT", action="append", default=[], help="end before this text")
    parser.add_argument(
        "-c", "--context", type=int, metavar="N", help="tokens in the cache (default: up to 4096)"
    )
    parser.add_argument(
        "--chunks",
        type=int,
        metavar="N",
        nargs="+",
        default=(16, 64, 256, 512),
        help="tokens of the prompt read at once (default: 16 64 256 512)",
    )
    parser.add_argument(
        "--cache-type", metavar="TYPE", default="f16", help="f16, q8_0 or f32 (default: %(default)s)"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="fast may round activations (default: fast, but exact when greedy on unquantised weights)",
    )


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Python's default format for a warning quotes our source, which means nothing at a command line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"shadegrad: {message}", file=sys.stderr)
        yield


def load(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The model, and the keywords for its `generate`."""
    # Files are read first, so that a bad one fails before the model loads.
    chat, conversation = (importlib.import_module(f"shadegrad.models.{x}") for x in ("chat", "conversation"))
    options = {name: getattr(arguments, name) for name in (*_SAMPLING, "max_tokens", "stop", "precision")} | {
        "chat_template": arguments.chat_template and chat.template_text(arguments.chat_template),
        "tools": arguments.tools and chat.read_tools(arguments.tools),
        "template_options": conversation.checked_options(arguments.template_options, "--template-options"),
    }
    model = importlib.import_module("shadegrad.models").load(
        arguments.model,
        device=arguments.device,
        quantize=arguments.quantize,
        lora=arguments.lora,
        context=arguments.context,
        chunks=arguments.chunks,
        cache_type=arguments.cache_type,
    )
    return model, options


def write(text: str) -> None:
    """In UTF-8, because the locale's encoding may lack the model's characters."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def summary(answer: Any) -> str:
    notes = ["the context is full"] * (answer.reason == "context")
    for name, count, seconds in (
        ("prompt", answer.prompt_tokens_read, answer.prompt_seconds),
        ("generation", answer.steps, answer.generation_seconds),
    ):
        if seconds:
            notes.append(f"{name}: {count} tokens, {count / seconds:.1f} tokens/s")
    return "; ".join(notes)
