"""The files that a run reads."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from shadegrad.core.errors import ArgumentTypeError, ModelError
from shadegrad.core.files import as_path
from shadegrad.models.adapters import peft_folder
from shadegrad.models.adapters.training_record import read_record
from shadegrad.models.chat import is_template_text
from shadegrad.train.readers.data_folders import copies_in, files_in, matches

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]


class Inputs(NamedTuple):
    """The arguments of `finetune`, with `~` expanded in those that are paths.

    The chat template is by default the one that `lora` was trained with.
    """

    model: PathLike
    data: Any
    chat_template: PathLike | None
    lora: Path | None
    resume_from: Path | None
    val_file: Any = None

    @classmethod
    def given(
        cls,
        model: PathLike,
        data: Data,
        chat_template: PathLike | None,
        lora: PathLike | None,
        resume_from: PathLike | None,
        val_file: Data | None = None,
    ) -> "Inputs":
        if isinstance(chat_template, str | os.PathLike) and not is_template_text(chat_template):
            chat_template = as_path("chat_template", chat_template)
        adapter = None if lora is None else as_path("lora", lora)
        if adapter and chat_template is None:
            # What is wrong with an adapter is said when its matrices are read.
            with suppress(ModelError, OSError):
                chat_template = read_record(adapter).chat_template
        place = None if resume_from is None else as_path("resume_from", resume_from)
        held_out = None if val_file is None else _expanded(val_file, "val_file")
        return cls(model, _expanded(data, "data"), chat_template, adapter, place, held_out)

    @property
    def paths(self) -> list[Path]:
        """As far as they are known before the model is opened."""
        paths = [*files_of(self.data), *files_of(self.val_file, held_out=True)]
        paths += [each for each in (self.chat_template, self.lora) if isinstance(each, Path)]
        if isinstance(self.model, str | os.PathLike) and self.model:
            paths.append(as_path("the model", self.model))
        if self.lora:
            paths += peft_folder.files_of(self.lora)
        # A folder of checkpoints is the usual place for the next ones.
        if self.resume_from and self.resume_from.is_file():
            paths.append(self.resume_from)
        return paths


def files_of(data: Any, held_out: bool = False) -> list[Path]:
    """Those that are read for `Inputs.data` or, with `held_out`, for `Inputs.val_file`."""
    paths = _paths_of(data)
    return [file for each in paths for file in (files_in(each, held_out) if os.path.isdir(each) else [each])]


def held_out_files_of(data: Any, val_file: Any) -> list[Path]:
    """The files of `val_file`, and their copies in other formats in the folders of `data`."""
    held_out = files_of(val_file, held_out=True)
    copies = [copy for each in _paths_of(data) if os.path.isdir(each) for copy in copies_in(each, held_out)]
    return held_out + copies


def _paths_of(data: Any) -> list[Path]:
    given = (each for each in (data if isinstance(data, list) else [data]) if isinstance(each, Path))
    return list(chain.from_iterable(map(matches, given)))


def _expanded(data: Data, name: str) -> Any:
    """Records pass through one by one, as there may be more than the limit."""
    if isinstance(data, str | os.PathLike):
        return as_path(name, data)
    # Going through a data frame gives the names of its columns, which would pass for paths.
    if hasattr(data, "iterrows"):
        raise ArgumentTypeError(f'{name} is a data frame; give its rows, as from .to_dict("records")')
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        return data
    rest = iter(data)
    first = list(islice(rest, 1))
    if first and isinstance(first[0], str | os.PathLike):
        return [as_path(f"{name}[{index}]", each) for index, each in enumerate(chain(first, rest))]
    return data if isinstance(data, Sequence) else chain(first, rest)
