"""Chooses among the GGUF files of a repository or a folder by their names, or lists them for the user."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from rich.filesize import decimal

from shadegrad.core.errors import ModelError
from shadegrad.core.systems import command_line
from shadegrad.models.sources.address import is_gguf

Sizes = Mapping[str, int]
"""Bytes by the file's path, with forward slashes."""

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_QUANTIZED = re.compile(r"(?:[it]?q\d+|mxfp4|nvfp4)(?:_[a-z0-9]{1,3})*(?![a-z0-9])")
_FLOAT = re.compile(r"(?:bf|fp?)(?:16|32)")
_PART = re.compile(rf"{_QUANTIZED.pattern}|[^-._/ ]+")
_COMPANION = re.compile(r"mmproj|(^|/)mtp-|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")
_EXAMPLES = ("Q4_K_M", "Q8_0")


def shards(name: str) -> list[str]:
    """All the files of the model that this file belongs to."""
    if not (found := _SHARD.search(name)) or not int(count := found[1]):
        return [name]
    return [_SHARD.sub(f"-{index + 1:05}-of-{count}", name) for index in range(int(count))]


def _first_shard(name: str) -> str:
    return _SHARD.sub(r"-00001-of-\1", name)


def _parts(name: str) -> list[str]:
    """A type such as q4_k_m is one part."""
    return _PART.findall(_SHARD.sub("", name).lower().removesuffix(".gguf"))


def _own_tag(name: str) -> list[str]:
    """The file's type, with Unsloth's UD before it. In `model-f16.Q4_0.gguf`, f16 is only its source's."""
    parts = _parts(name)
    for kind in (_QUANTIZED, _FLOAT):
        for at in reversed(range(len(parts))):
            if kind.fullmatch(parts[at]):
                return ["ud", parts[at]] if parts[:at][-1:] == ["ud"] else [parts[at]]
    return []


def _is_companion(name: str) -> bool:
    """Image encoders, importance matrices and draft heads lie beside the models, under the same tags.

    But `model-Q4_K_M-imatrix.gguf` is a model that was quantised with such a matrix.
    """
    quantized = any(map(_QUANTIZED.fullmatch, _parts(name)))
    return bool(_COMPANION.search(name.lower())) or ("imatrix" in name.lower() and not quantized)


def _models(files: Iterable[str]) -> list[str]:
    """Each by its first shard. One that is there both whole and split counts once."""
    names = {_first_shard(name) for name in files if is_gguf(name) and not _is_companion(name)}
    return sorted(name for name in names if not _SHARD.search(name) or _SHARD.sub("", name) not in names)


def _tagged(models: list[str], tag: str) -> list[str]:
    wanted = _parts(tag)
    if _own_tag(tag) == wanted:
        exact = [name for name in models if wanted and _own_tag(name) == wanted]
        return exact or [name for name in models if wanted and _own_tag(name)[1:] == wanted]
    spelled = f"/{'/'.join(wanted)}/"
    return [name for name in models if spelled in f"/{'/'.join(_parts(name))}/"]


def offer(place: str, sizes: Sizes, models: list[str] | None = None) -> str:
    """Lines that list the models, smallest first, and end with an example to type."""
    totals = Counter[str]()
    for name in filter(is_gguf, sizes):
        totals[_first_shard(name)] += sizes[name]
    tagged = _models(sizes)
    tags = {name: "-".join(_own_tag(name)).upper() for name in tagged}
    uses = Counter(tags.values())
    rows = []
    for name in sorted(models or tagged or totals, key=lambda each: (totals[each], each)):
        tag, split = tags.get(name), _SHARD.search(name)
        size = decimal(totals[name]) + (f" in {int(split[1])} files" if split else "")
        rows.append((tag if tag and uses[tag] == 1 else "", name, size))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines = [f"  {tag:{widths[0]}}  {name:{widths[1]}}  {size}" for tag, name, size in rows]
    tag, name, _ = next((row for each in _EXAMPLES for row in rows if row[0] == each), rows[0])
    example = f"{place}:{tag}" if tag else f"{place}/{name}"
    return "\n".join(["", *lines, f"Choose one, as in {command_line([example])}"])


def require_choice(place: str, sizes: Sizes) -> None:
    """Raises if the models here are GGUF files. Their repositories often have a stub of a config.json."""
    weights = any(name.endswith(".safetensors") and "/" not in name for name in sizes)
    if any(map(is_gguf, sizes)) and not (weights and {"config.json", "adapter_config.json"} & sizes.keys()):
        raise ModelError(f"{place} holds GGUF files:{offer(place, sizes)}")


def _named(files: Collection[str], file: str) -> list[str]:
    """By its path, or failing that in any case and any folder, and without the number of a shard."""
    if file in files:
        return [_first_shard(file)]
    ending = "/" + file.lower()
    spellings = ((name, each) for name in files for each in (name, _SHARD.sub("", name)))
    return sorted({_first_shard(name) for name, each in spellings if f"/{each.lower()}".endswith(ending)})


def choose(place: str, sizes: Sizes, tag: str | None, file: str | None = None) -> list[str]:
    """Every shard of the one model that the tag or the file's name means. Some may not be in `sizes`."""
    asked = file or f"the tag {tag}"
    if not any(map(is_gguf, sizes)):
        cure = f"; give {place} alone for its safetensors" if "config.json" in sizes else ""
        raise ModelError(f"{place} has no GGUF files, so none for {asked}{cure}")
    found = _named(sizes, file) if file else _tagged(_models(sizes), tag or "")
    if not found:
        raise ModelError(
            f"{place} has no {'file' if file else 'model with'} {asked}; it has:{offer(place, sizes)}"
        )
    if len(found) > 1:
        raise ModelError(f"{place} has {len(found)} models that fit {asked}:{offer(place, sizes, found)}")
    return shards(found[0])
