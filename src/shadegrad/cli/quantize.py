"""Write a model as a GGUF file, quantised or in a float type, that llama.cpp runs too."""

import argparse
import importlib
import sys

from rich.filesize import decimal

from shadegrad.cli import model_options
from shadegrad.core.dtypes import FLOATS, WRITABLE


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    types = ", ".join((*WRITABLE, *FLOATS))
    parser.add_argument("--type", default="q8_0", help=f"of the matrices: {types} (default: q8_0)")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the GGUF file to write")


def run(arguments: argparse.Namespace) -> bool:
    models = importlib.import_module("shadegrad.models")
    written = models.write_gguf(arguments.model, arguments.output, arguments.type)
    for note in written.notes:
        print(f"shadegrad: {note}", file=sys.stderr)
    print(f"wrote {written.path} ({decimal(written.nbytes)})")
    return True
