"""Where a run writes, checked before it starts."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.models.adapters import peft_config, peft_folder
from shadegrad.models.adapters.files import is_gguf_adapter
from shadegrad.train import history


def real(path: Path) -> Path:
    """Without links and `..`. Unlike `Path.resolve`, it accepts a loop of links."""
    return Path(os.path.realpath(path))


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether it is the same file or folder as one of them, by any name."""
    return path.exists() and any(os.path.exists(each) and path.samefile(each) for each in others)


def _direct(path: Path) -> Path:
    """`new/../name` seems not to exist until the run has made `new`."""
    return real(path) if ".." in path.parts and not os.path.lexists(path) else path


class Outputs(NamedTuple):
    adapter: Path
    peft: Path
    log: Path
    plot: Path
    checkpoints: Path

    @classmethod
    def beside(cls, adapter: Path, checkpoints: Path | None = None) -> "Outputs":
        if adapter.suffix.lower() != ".gguf":
            raise ArgumentError(
                f"output_adapter is {adapter}; name a .gguf file, and a PEFT folder is put beside it"
            )
        adapter = _direct(adapter.parent) / adapter.name
        peft, default = (adapter.with_name(f"{adapter.stem}-{kind}") for kind in ("peft", "checkpoints"))
        log, plot = (adapter.with_name(f"{adapter.stem}-loss.{kind}") for kind in ("csv", "png"))
        return cls(adapter, peft, log, plot, _direct(checkpoints) if checkpoints else default)

    @property
    def files(self) -> list[Path]:
        """All but the checkpoints. Whatever else is in the PEFT folder is the user's, and is left alone."""
        return [
            self.adapter,
            self.peft / peft_config.CONFIG,
            self.peft / peft_folder.WEIGHTS,
            self.log,
            self.plot,
        ]

    def check(self, inputs: Collection[Path]) -> None:
        """Each can be written, and none is an input or a file of another kind."""
        folders = [self.peft, self.checkpoints]
        try:
            for path in (*folders, *self.files):
                if is_among(path, inputs):
                    raise ArgumentError(f"{path} is an input of this run; write somewhere else")
            for path in (self.adapter, *folders, *self.files[1:]):
                _check_writable(path, path in folders)
            self._check_distinct()
            self._check_kinds()
        except OSError as error:
            raise ArgumentError(f"cannot write {error.filename}: {error.strerror}") from None

    def _check_distinct(self) -> None:
        for path in self.files:
            for other in (*self.files, self.peft):
                if other != path and real(other).is_relative_to(real(path)):
                    raise ArgumentError(f"cannot write both {path} and {other}: they are in the same place")
            if real(self.checkpoints).is_relative_to(real(path)):
                raise ArgumentError(f"cannot put checkpoints in {self.checkpoints}: the run writes {path}")

    def _check_kinds(self) -> None:
        def is_plot(path: Path) -> bool:
            return history.is_plot(path) or (history.is_png(path) and self.log.exists())

        kinds: list[tuple[str, Callable[[Path], bool]]] = [
            ("a GGUF adapter", is_gguf_adapter),
            ("a PEFT adapter's config", peft_folder.is_config),
            ("a PEFT adapter's weights", peft_folder.is_weights),
            ("a run's loss log", history.is_log),
            ("a run's loss plot", is_plot),
        ]
        for path, (kind, is_of_kind) in zip(self.files, kinds, strict=True):
            # An empty file, as mktemp leaves, has nothing to lose.
            if path.exists() and not (path.is_file() and (not path.stat().st_size or is_of_kind(path))):
                raise ArgumentError(
                    f"cannot write {path}: the file there is not {kind}; move it, or write elsewhere"
                )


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
    nearest = next(each for each in (*[target] * wants_folder, *target.parents) if each.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror} ({nearest})") from None
