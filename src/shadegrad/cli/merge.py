"""Write a model with a LoRA adapter added to its weights, as one GGUF file that llama.cpp runs too."""

import argparse
import importlib

from rich.filesize import decimal

from shadegrad.cli import model_options
from shadegrad.core.dtypes import FLOATS, WRITABLE


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    parser.add_argument(
        "--lora", required=True, metavar="FILE", help="a GGUF adapter, a PEFT folder or a checkpoint"
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the GGUF file to write")
    parser.add_argument(
        "--type",
        help=f"of all matrices: {', '.join((*FLOATS, *WRITABLE))}; few bits can erase what was learned "
        "(default: f16 or f32 for those that the adapter changes, and the rest as they are)",
    )
    parser.add_argument(
        "--quantize",
        metavar="TYPE",
        help="round a float base to this type before the adapter is added, or none (default: as in training)",
    )
    parser.add_argument(
        "--chat-template",
        metavar="FILE",
        help="a Jinja file to store in place of the model's template (default: as in training)",
    )


def run(arguments: argparse.Namespace) -> bool:
    written = importlib.import_module("shadegrad.models").merge(
        arguments.model,
        arguments.lora,
        arguments.output,
        arguments.type,
        quantize=arguments.quantize,
        chat_template=arguments.chat_template,
    )
    print(f"wrote {written.path} ({decimal(written.nbytes)})")
    return True
