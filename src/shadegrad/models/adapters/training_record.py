"""What a run changed about its base, kept in the adapter's metadata so that a merge can do the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.models.adapters import peft_folder
from shadegrad.models.chat import is_template_text, template_text
from shadegrad.models.formats import checkpoint_file
from shadegrad.models.formats.disk import first_bytes
from shadegrad.models.formats.gguf_reader import MAGIC, read_gguf
from shadegrad.models.formats.safetensors_reader import read_metadata

_PREFIX = "shadegrad.training."


class TrainingRecord(NamedTuple):
    quantize: str | None = None
    chat_template: str | None = None
    """Its text."""


def training_metadata(quantize: str | None, chat_template: str | os.PathLike[str] | None) -> dict[str, str]:
    """For either kind of adapter. It is empty for a run on the base as it is."""
    record = TrainingRecord(quantize, None if chat_template is None else template_text(chat_template))
    return {_PREFIX + name: str(value) for name, value in record._asdict().items() if value}


def read_record(adapter: Path) -> TrainingRecord:
    """Of an adapter in any form. A checkpoint has no template."""
    folder = peft_folder.files_of(adapter)
    file = folder[0] / peft_folder.WEIGHTS if folder else adapter
    found: Mapping[str, Any]
    found = read_gguf(file).values if first_bytes(file).startswith(MAGIC) else read_metadata(file)
    if found.get("format") == checkpoint_file.FORMAT:
        return TrainingRecord(checkpoint_file.read_state(file).get("run", {}).get("quantize"))
    quantize, template = (found.get(_PREFIX + name) for name in TrainingRecord._fields)
    # Any other text would be taken for the path of a template.
    return TrainingRecord(quantize, template if is_template_text(template) else None)
