"""What the commands that need the `models` extra share. The others must start without it."""

import argparse
import importlib
from typing import Any

from shadegrad.core.errors import Error


def module(name: str) -> Any:
    try:
        return importlib.import_module(f"shadegrad.{name}")
    except ModuleNotFoundError as error:
        raise Error(
            f"this command needs {error.name}, which the `models` extra has: "
            'in a checkout, run pip install ".[models]"'
        ) from None


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GGUF file, a Hugging Face id or a model folder")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--quantize", metavar="TYPE", help="quantise float weights on loading, as to q8_0")
    parser.add_argument(
        "--device",
        "--backend",
        metavar="SPEC",
        help="such as vulkan or webgpu:1 (default: SHADEGRAD_DEVICE, else the best)",
    )
