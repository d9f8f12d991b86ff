"""Chooses the data files of a pattern or a folder, such as a dataset's checkout from the hub."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from shadegrad.core.errors import DataError
from shadegrad.core.files import those_among
from shadegrad.models.adapters import peft_config
from shadegrad.train.readers.data_files import JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES
from shadegrad.train.results import history

_RECORDS = PARQUET_SUFFIXES + JSON_SUFFIXES + TABLE_SUFFIXES
"""Of two copies of the same data, the one whose format comes first here is read."""
_TEXT = (".txt", ".text", ".md", ".markdown", ".rst")
_HIDDEN = re.compile(r"\.|~\$|__MACOSX$|__pycache__$")
_ABOUT = re.compile(
    r"(readme([-_.][a-z]{2}([-_][a-z]{2})?|\.dataset)?|notice|citation|changelog|contributing|requirements"
    r"|(licen[cs]e|copying)([-_.](mit|apache|bsd|l?gpl|cc|data|code)([-_.\d].*)?)?)(\.(txt|md|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|(dataset-)?metadata|datapackage|croissant|state|config)\.json"
)
_SPLITS = {
    "test": {"test", "testing", "testset", "eval", "evaluation", "evalset", "holdout", "heldout"},
    "validation": {"validation", "valid", "validate", "val", "valset", "dev", "devset"},
    "train": {"train", "training", "trainset"},
}
"""A name with the words of several has the first, so that held-out data is not taken for training data."""
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
_PLAIN_FOLDERS = {"data", "default", *(each[1:] for each in _RECORDS)}
"""Their names do not tell one part of a dataset from another."""
_MOST_NAMED = 12


def matches(path: Path) -> list[Path]:
    """What a shell would make of a pattern such as `data/*.csv`. Windows's shells and Python pass it on."""
    if os.path.lexists(path) or not re.search(r"[*?[]", str(path)):
        return [path]
    if not (found := sorted(glob.glob(str(path), recursive=True))):
        raise DataError(f"{path} cannot be read: no file has that name or matches it as a pattern")
    # `**` matches folders as well as the files in them.
    return [Path(each) for each in found if "**" not in str(path) or not os.path.isdir(each)]


def say_held_out(paths: list[Path], say: Callable[[str], object]) -> None:
    """A pattern easily takes in a dataset's test split with its training split."""
    shared = set.intersection(*(set(each.parent.parts) for each in paths)) if paths else set()
    own = (Path(*(x for x in each.parent.parts if x not in shared), each.name) for each in paths)
    files = [_File(each) for each in own if each.name]
    held_out = [each for each in files if each.split in ("test", "validation")]
    if held_out and any(each.split == "train" for each in files):
        say(f"warning: training on {_named(held_out)} too; give the folder to read only the training split")


def files_in(
    folder: Path, held_out: bool = False, say: Callable[[str], object] = str, without: Collection[Path] = ()
) -> list[Path]:
    """In the order of their names. With `held_out`, the validation split or else the test split is chosen."""
    found = _found(folder)
    known = [each for each in found if each.suffix in _RECORDS + _TEXT]
    if not known:
        _refuse(folder, found, "no Parquet, JSON, CSV, TSV or text file")
    wanted = _of_split(known, held_out)
    if not wanted:
        _refuse(folder, known, "only test or validation data")
    distinct = _without_copies(wanted)
    if taken := [each for each in distinct if folder / each.path not in without]:
        say(f"{folder}: reading {_named(taken)}")
    for before, after, why in (
        (known, wanted, f"not in the {wanted[0].split if held_out else 'training'} split"),
        (wanted, distinct, "the same data in another format"),
        (found, known, "not a known kind of data file"),
    ):
        if left := sorted(set(before) - set(after)):
            say(f"{folder}: leaving out {_named(left)} ({why})")
    return [folder / each.path for each in taken]


def copies_in(folder: Path, files: Collection[Path]) -> list[Path]:
    """What the folder takes for the same data as some of the files, in another format."""
    tables = {folder / each.path: each for each in _found(folder) if each.suffix in _RECORDS}
    formats = {tables[path].part: tables[path].suffix for path in those_among(tables, files)}
    return [path for path, each in tables.items() if formats.get(each.part, each.suffix) != each.suffix]


class _File(NamedTuple):
    path: Path
    """From the folder."""

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def split(self) -> str | None:
        """The hub's convention: a word in the name of the file or of a folder above it."""
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(self.path.with_suffix(""))).lower()
        # A shard's hash could spell anything.
        words = re.findall(r"[^\W\d_]+", re.sub(r"held[-_ ]out", "heldout", _SHARD.sub("", name)))
        return next((split for split, names in _SPLITS.items() if not names.isdisjoint(words)), None)

    @property
    def part(self) -> tuple[str, ...]:
        """What the shards of one split, and its copies in other formats, have in common."""
        folders = (each for each in self.path.parent.parts if each.lower() not in _PLAIN_FOLDERS)
        return *folders, _SHARD.sub("", self.path.stem.lower())


def _found(folder: Path) -> list[_File]:
    try:
        return [_File(path) for path in _walk(folder, Path(), set())]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}") from None


def _walk(root: Path, below: Path, seen: set[str]) -> Iterator[Path]:
    """Links are followed, as the hub's cache consists of them, but no folder is entered twice."""
    if (real := os.path.realpath(root / below)) in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(root / below)):
        path = root / below / name
        if _HIDDEN.match(name):
            continue
        if path.is_dir():
            if not _holds_weights(path):
                yield from _walk(root, below / name, seen)
        # A dangling link is kept, so that reading it reports the missing file.
        elif not _ABOUT.fullmatch(name.lower()) and (not path.exists() or _may_be_data(path)):
            yield below / name


def _holds_weights(folder: Path) -> bool:
    """An adapter's or a model's folder has JSON and text files that are not data."""
    model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    return model or (folder / peft_config.CONFIG).exists()


def _may_be_data(path: Path) -> bool:
    """What a run writes is passed over in silence, so that it can write beside its data."""
    suffix = path.suffix.lower()
    if not path.is_file() or not path.stat().st_size or suffix in (".gguf", ".safetensors"):
        return False
    return not (suffix == ".csv" and history.is_log(path)) and not (
        suffix == ".png" and history.is_plot(path)
    )


def _of_split(files: list[_File], held_out: bool) -> list[_File]:
    splits = {each: each.split for each in files}
    if held_out:
        chosen = next((name for name in ("validation", "test") if name in splits.values()), None)
        return [each for each in files if chosen in (None, splits[each])]
    # Beside both kinds of split, a file such as all.csv is likely to hold the held-out records too.
    named = {split for each, split in splits.items() if split and each.suffix in _RECORDS}
    wanted = ("train",) if "train" in named and len(named) > 1 else ("train", None)
    return [each for each in files if splits[each] in wanted]


def _without_copies(files: list[_File]) -> list[_File]:
    tables = sorted((x for x in files if x.suffix in _RECORDS), key=lambda x: -_RECORDS.index(x.suffix))
    best = {each.part: each.suffix for each in tables}
    return [each for each in files if each.suffix in _TEXT or each.suffix == best[each.part]]


def _named(files: list[_File]) -> str:
    more = len(files) - _MOST_NAMED
    return ", ".join(each.path.as_posix() for each in files[:_MOST_NAMED]) + f" and {more:,} more" * (
        more > 0
    )


def _refuse(folder: Path, files: list[_File], what: str) -> NoReturn:
    others = f" ({_named(files)}); to use a file all the same, name it" if files else ""
    raise DataError(f"the folder {folder} holds {what}{others}")
