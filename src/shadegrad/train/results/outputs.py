"""Where a run writes, checked before it starts."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.core.files import check_name, check_writable, is_among
from shadegrad.models.adapters import peft_config, peft_folder
from shadegrad.models.adapters.files import is_gguf_adapter
from shadegrad.train.results import history

_Kind = tuple[str, Callable[[Path], bool]]
"""What a file is, and how to tell one."""


def real(path: Path) -> Path:
    """Without links and `..`. Unlike `Path.resolve`, it accepts a loop of links."""
    return Path(os.path.realpath(path))


def _direct(path: Path) -> Path:
    """`new/../name` seems not to exist until the run has made `new`."""
    return real(path) if ".." in path.parts and not os.path.lexists(path) else path


class AdapterPaths(NamedTuple):
    """An adapter in both formats."""

    gguf: Path
    peft: Path

    @classmethod
    def beside(cls, gguf: Path) -> "AdapterPaths":
        return cls(gguf, gguf.with_name(f"{gguf.stem}-peft"))

    @property
    def kinds(self) -> dict[Path, _Kind]:
        """Whatever else is in the PEFT folder is the user's, and is left alone."""
        return {
            self.gguf: ("a GGUF adapter", is_gguf_adapter),
            self.peft / peft_config.CONFIG: ("a PEFT adapter's config", peft_folder.is_config),
            self.peft / peft_folder.WEIGHTS: ("a PEFT adapter's weights", peft_folder.is_weights),
        }

    @property
    def formats(self) -> dict[Path, list[Path]]:
        """The files of each."""
        gguf, *peft = self.kinds
        return {self.gguf: [gguf], self.peft: peft}


class Outputs(NamedTuple):
    last: AdapterPaths
    best: AdapterPaths
    log: Path
    plot: Path
    checkpoints: Path

    @classmethod
    def beside(cls, adapter: Path, checkpoints: Path | None = None) -> "Outputs":
        if adapter.suffix.lower() != ".gguf":
            raise ArgumentError(
                f"output_adapter is {adapter}; name a .gguf file, and a PEFT folder is put beside it"
            )
        try:
            for path in filter(None, (adapter, checkpoints)):
                check_name(path)
        except OSError as error:
            raise _unwritable(error) from None
        adapter = _direct(adapter.parent) / adapter.name
        ends = (f"best{adapter.suffix}", "loss.csv", "loss.png", "checkpoints")
        best, log, plot, default = (adapter.with_name(f"{adapter.stem}-{end}") for end in ends)
        folder = _direct(checkpoints) if checkpoints else default
        return cls(AdapterPaths.beside(adapter), AdapterPaths.beside(best), log, plot, folder)

    @property
    def adapter(self) -> Path:
        return self.last.gguf

    @property
    def files(self) -> list[Path]:
        """All but the checkpoints."""
        return [*self.last.kinds, self.log, self.plot, *self.best.kinds]

    def check(self, inputs: Collection[Path], keeps_best: bool = True) -> None:
        """Each can be written, and none is an input or a file of another kind."""

        def is_plot(path: Path) -> bool:
            return history.is_plot(path) or (history.is_png(path) and self.log.exists())

        kinds = self.last.kinds | (self.best.kinds if keeps_best else {})
        kinds |= {self.log: ("a run's loss log", history.is_log), self.plot: ("a run's loss plot", is_plot)}
        folders = [self.last.peft, *[self.best.peft] * keeps_best]
        try:
            for path in (*folders, self.checkpoints, *kinds):
                if is_among(path, inputs):
                    raise ArgumentError(f"{path} is an input of this run; write somewhere else")
            for path in dict.fromkeys((self.adapter, *folders, self.checkpoints, *kinds)):
                _check_writable(path, path in (*folders, self.checkpoints))
            self._check_distinct(kinds, folders)
            for path, (kind, is_of_kind) in kinds.items():
                # An empty file, as mktemp leaves, has nothing to lose.
                if path.exists() and not (path.is_file() and (not path.stat().st_size or is_of_kind(path))):
                    raise ArgumentError(
                        f"cannot write {path}: the file there is not {kind}; move it, or write elsewhere"
                    )
        except OSError as error:
            raise _unwritable(error) from None

    def _check_distinct(self, files: Collection[Path], folders: Collection[Path]) -> None:
        for path in files:
            for other in (*files, *folders):
                if other != path and real(other).is_relative_to(real(path)):
                    raise ArgumentError(f"cannot write both {path} and {other}: they are in the same place")
            if real(self.checkpoints).is_relative_to(real(path)):
                raise ArgumentError(f"cannot put checkpoints in {self.checkpoints}: the run writes {path}")


def _unwritable(error: OSError) -> ArgumentError:
    return ArgumentError(f"cannot write {error.filename}: {error.strerror}")


def _check_writable(path: Path, wants_folder: bool) -> None:
    for each in (path, *path.parents):
        # Writing goes through a link to a missing file, but makes no folder at the far end of one.
        makes_file = each == path and not wants_folder and not real(path).is_symlink()
        if each.is_symlink() and not each.exists() and not (makes_file and real(path).parent.is_dir()):
            link = "it" if each == path else each
            raise ArgumentError(f"cannot write {path}: {link} is a dangling link to {each.readlink()}")
    target = real(path)
    if target.exists() and target.is_dir() != wants_folder:
        raise ArgumentError(f"cannot write {path}: it is {'not ' * wants_folder}a folder")
    for each in (*target.parents, *path.absolute().parents):
        if each.name.startswith("models--") and (each / "snapshots").is_dir():
            raise ArgumentError(f"cannot write {path}: {each} belongs to Hugging Face's cache")
    nearest = next((each for each in (*[target] * wants_folder, *target.parents) if each.exists()), None)
    if nearest is None:
        raise ArgumentError(f"cannot write {path}: there is no drive {target.anchor}")
    try:
        check_writable(nearest)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror} ({nearest})") from None
