"""Opens a model, whichever way it is given."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shadegrad.core.errors import ArgumentTypeError, ModelError
from shadegrad.models import tokenizer
from shadegrad.models.decoder_description import Description
from shadegrad.models.formats.disk import first_bytes
from shadegrad.models.formats.gguf_reader import MAGIC, Field, read_gguf
from shadegrad.models.formats.tensors import Tensors
from shadegrad.models.sources.gguf_model import read_model
from shadegrad.models.sources.hub import fetch_model
from shadegrad.models.sources.hyperparameters import Hyperparameters
from shadegrad.models.sources.transformers_folder import read_folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_IN_FOLDER = (".safetensors", ".json")


@dataclass(frozen=True, eq=False)
class Source:
    """A checked model whose tensors are still in their files."""

    name: str
    hparams: Hyperparameters = field(repr=False)
    tensors: Tensors = field(repr=False)
    files: tuple[Path, ...] = field(repr=False)
    """Every file that the model and its tokenizer are read from, as absolute paths. Some may be links."""
    folder: Path | None = None
    """None for a GGUF file."""
    fields: Mapping[str, Field] = field(default_factory=dict, repr=False)
    """A GGUF file's keys."""

    @cached_property
    def description(self) -> Description:
        return self.hparams.describe()

    def load_tokenizer(self) -> tokenizer.Tokenizer:
        if self.folder:
            return tokenizer.from_folder(self.folder)
        return tokenizer.from_gguf({key: each[0] for key, each in self.fields.items()}, self.name)


def open_model(model: str | os.PathLike[str], *, progress: bool = True) -> Source:
    """A GGUF file or any shard of one, a safetensors folder, or a Hugging Face id."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ArgumentTypeError(f"the model is {model!r}; give a GGUF file, a folder or a Hugging Face id")
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        names_file = suffix in (".gguf", *_PICKLES, *_IN_FOLDER)
        if names_file or not isinstance(model, str) or not _HUB_ID.fullmatch(name):
            hint = "" if names_file else " (a Hugging Face id has the form owner/name)"
            raise ModelError(f"{name}: no such file or folder{hint}")
        path = fetch_model(name, progress)
    if path.is_dir():
        hparams, tensors, files = read_folder(path)
        return Source(name, hparams, tensors, tuple(map(Path.absolute, files)), path.absolute())
    if suffix in _IN_FOLDER:
        raise ModelError(f"{name} is only part of a model; give its folder, {path.absolute().parent}")
    if suffix in _PICKLES and not first_bytes(path).startswith(MAGIC):
        raise ModelError(f"{name} looks like a pickle, which could run code; give safetensors or GGUF")
    file = read_gguf(path)
    return Source(name, *read_model(file, name), tuple(map(Path.absolute, file.paths)), fields=file.fields)
