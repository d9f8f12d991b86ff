"""The options by which commands choose a model."""

import argparse
import json
from typing import Any


def json_object(text: str) -> dict[str, Any]:
    """The type of a flag such as `--template-options`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(
            f"""{text!r} is not a JSON object; write one in quotes, as '{{"enable_thinking": false}}'"""
        )
    return value


def add_model(parser: argparse.ArgumentParser, required: bool = True) -> None:
    model = parser.add_argument(
        "model",
        metavar="MODEL",
        help="a GGUF file, a model folder or a Hugging Face id: owner/repo, owner/repo:Q4_K_M or "
        "owner/repo/file.gguf, with any @revision after repo",
    )
    model.required = required


def add_all(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Without `required`, the caller checks that there is a MODEL."""
    add_model(parser, required)
    parser.add_argument("--quantize", metavar="TYPE", help="quantise float weights on loading, as to q8_0")
    parser.add_argument(
        "--device",
        "--backend",
        metavar="SPEC",
        help="such as vulkan or webgpu:1 (default: SHADEGRAD_DEVICE, else the best)",
    )
