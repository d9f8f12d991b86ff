"""Stream a model's answer to a prompt."""

import argparse
import importlib
import sys
import warnings
from pathlib import Path

from shadegrad.cli import model_options
from shadegrad.core.errors import ArgumentError
from shadegrad.runtime.settings import PRECISIONS


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_all(parser)
    parser.add_argument("-p", "--prompt", metavar="TEXT", required=True, help="what the user says")
    parser.add_argument(
        "-n", "--tokens", type=int, metavar="N", help="at most this many (default: until the model stops)"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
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
        "--temp", type=float, metavar="X", default=0.8, help="0 is greedy (default: %(default)s)"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="N", default=40, help="0 keeps all tokens (default: %(default)s)"
    )
    parser.add_argument(
        "--top-p", type=float, metavar="X", default=0.95, help="1 keeps all tokens (default: %(default)s)"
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


def run(arguments: argparse.Namespace) -> bool:
    with warnings.catch_warnings():
        # Python's default format for a warning quotes our source, which means nothing at a command line.
        warnings.showwarning = lambda message, *_, **__: print(f"shadegrad: {message}", file=sys.stderr)
        return _generate(arguments)


def _generate(arguments: argparse.Namespace) -> bool:
    for name in ("system", "tools", "template_options"):
        if arguments.raw and getattr(arguments, name) is not None:
            flag = name.replace("_", "-")
            raise ArgumentError(f"generate: --{flag} needs the chat template, which --raw skips")
    file = arguments.chat_template
    # Files are read first, so that a bad one fails before the model loads.
    chat, conversation = (importlib.import_module(f"shadegrad.models.{x}") for x in ("chat", "conversation"))
    template = file and chat.template_text(file)
    tools = arguments.tools and chat.read_tools(arguments.tools)
    options = conversation.checked_options(arguments.template_options, "--template-options")
    model = importlib.import_module("shadegrad.models").load(
        arguments.model,
        device=arguments.device,
        quantize=arguments.quantize,
        lora=arguments.lora,
        context=arguments.context,
        chunks=arguments.chunks,
        cache_type=arguments.cache_type,
    )
    prompt = arguments.prompt
    if arguments.system is not None:
        prompt = [{"role": "system", "content": arguments.system}, {"role": "user", "content": prompt}]
    answer = model.generate(
        prompt,
        arguments.tokens,
        temperature=arguments.temp,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
        stop=arguments.stop,
        raw=arguments.raw,
        chat_template=template,
        tools=tools,
        template_options=options,
        precision=arguments.precision,
    )
    for piece in answer:
        # The output is UTF-8, because the locale's encoding may lack the model's characters.
        sys.stdout.buffer.write(piece.encode())
        sys.stdout.buffer.flush()
    notes = ["the context is full"] * (answer.reason == "context")
    for name, count, seconds in (
        ("prompt", len(answer.prompt_tokens), answer.prompt_seconds),
        ("generation", answer.steps, answer.generation_seconds),
    ):
        if seconds:
            notes.append(f"{name}: {count} tokens, {count / seconds:.1f} tokens/s")
    print("\n" + "; ".join(notes), file=sys.stderr)
    return True
