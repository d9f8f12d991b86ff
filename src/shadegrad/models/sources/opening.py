"""Opens a model, whichever way it is given."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shadegrad.core.errors import ArgumentTypeError, ModelError
from shadegrad.models import tokenizer
from shadegrad.models.description import Description
from shadegrad.models.families.family import Family
from shadegrad.models.formats.disk import first_bytes
from shadegrad.models.formats.gguf_reader import MAGIC, Field, read_gguf
from shadegrad.models.formats.tensors import Tensors
from shadegrad.models.sources import gguf_choice
from shadegrad.models.sources.address import Address, has_host, is_gguf, parse, stays_inside
from shadegrad.models.sources.gguf_model import read_model
from shadegrad.models.sources.hub import fetch_model
from shadegrad.models.sources.transformers_folder import read_folder

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_IN_FOLDER = (".safetensors", ".json")


@dataclass(frozen=True, eq=False)
class Source:
    """A checked model whose tensors are still in their files."""

    name: str
    hparams: Family = field(repr=False)
    tensors: Tensors = field(repr=False)
    files: tuple[Path, ...] = field(repr=False)
    """Every file that the model and its tokenizer are read from, as absolute paths. Some may be links."""
    folder: Path | None = None
    """None for a GGUF file."""
    fields: Mapping[str, Field] = field(default_factory=dict, repr=False)
    """A GGUF file's keys."""
    address: Address | None = None
    """None unless it came from Hugging Face."""

    @cached_property
    def description(self) -> Description:
        return self.hparams.describe()

    def load_tokenizer(self) -> tokenizer.Tokenizer:
        if self.folder:
            return tokenizer.from_folder(self.folder)
        return tokenizer.from_gguf({key: each[0] for key, each in self.fields.items()}, self.name)


def _listing(folder: Path) -> dict[str, int]:
    """Sizes by name. Large models have a subfolder for each type."""
    paths = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    return {x.relative_to(folder).as_posix(): x.stat().st_size for x in paths if os.path.isfile(x)}


def _address(name: str, may_be_id: bool) -> Address:
    """Of a model that is not on this machine. What looks like a mistyped path is not sent to the hub."""
    found = parse(name) if may_be_id else None
    names_file = name.lower().endswith((".gguf", *_PICKLES, *_IN_FOLDER))
    if found and (has_host(name) or not names_file):
        return found
    if found and found.file and not os.path.isdir(found.repository):
        return found
    forms = "owner/name, owner/name:Q4_K_M or owner/name/file.gguf, with any @revision after the name"
    hint = "" if names_file and not has_host(name) else f" (a Hugging Face id has the form {forms})"
    if found and found.file:
        hint = f" (for the one on Hugging Face, give hf.co/{name})"
    raise ModelError(f"{name}: no such file or folder{hint}")


def _locate(model: str | os.PathLike[str], progress: bool) -> tuple[Path, Address | None]:
    """What is on this machine comes first."""
    name = os.fspath(model)
    if os.path.exists(path := Path(os.path.expanduser(name))):
        if path.is_dir():
            gguf_choice.require_choice(str(path), _listing(path))
        return path, None
    place, _, tag = os.path.expanduser(name).rpartition(":")
    if tag and stays_inside(tag) and "/" not in tag and os.path.isdir(place):
        sizes = _listing(Path(place))
        return Path(place, gguf_choice.choose(place, sizes, tag, tag if is_gguf(tag) else None)[0]), None
    address = _address(name, isinstance(model, str))
    return fetch_model(address, progress), address


def open_model(model: str | os.PathLike[str], *, progress: bool = True) -> Source:
    """A GGUF file or any shard of one, a safetensors folder, or the address of either on Hugging Face."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ArgumentTypeError(f"the model is {model!r}; give a GGUF file, a folder or a Hugging Face id")
    name, (path, address) = os.fspath(model), _locate(model, progress)
    suffix = path.suffix.lower()
    if path.is_dir():
        hparams, tensors, files = read_folder(path)
        return Source(
            name, hparams, tensors, tuple(map(Path.absolute, files)), path.absolute(), address=address
        )
    if suffix in _IN_FOLDER:
        raise ModelError(f"{name} is only part of a model; give its folder, {path.absolute().parent}")
    if suffix in _PICKLES and not first_bytes(path).startswith(MAGIC):
        raise ModelError(f"{name} looks like a pickle, which could run code; give safetensors or GGUF")
    file = read_gguf(path)
    files = tuple(map(Path.absolute, file.paths))
    return Source(name, *read_model(file, name), files, fields=file.fields, address=address)
