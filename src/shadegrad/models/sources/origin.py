"""Which model of transformers' a source is. A wrong name is worse than none."""

import os

from gguf import Keys

from shadegrad.models.sources.address import Address, has_host, parse
from shadegrad.models.sources.opening import Source

MERGED = "shadegrad.merged"
"""A digest of each adapter that a GGUF file holds. It keeps its base's keys, but is another model."""
_REPOSITORY = "general.source.huggingface.repository"
_OTHER_PAGES = ("blog", "collections", "datasets", "docs", "papers", "spaces")


def source_keys(source: Source) -> dict[str, str]:
    """GGUF's keys for a folder from the hub. A local path would mean nothing where the file is shipped."""
    if not (source.folder and source.address):
        return {}
    url, revision = f"https://huggingface.co/{source.address.repository}", source.address.revision
    page = f"{url}/tree/{revision}" if revision else url
    return {Keys.General.SOURCE_URL: page, Keys.General.SOURCE_REPO_URL: url}


def _converted_from(source: Source) -> Address | None:
    """`general.base_model` is no help: it names either this model or the parent of a fine-tune."""
    values = {key: field[0] for key, field in source.fields.items() if isinstance(field[0], str)}
    urls = [values.get(key, "") for key in (Keys.General.SOURCE_URL, Keys.General.SOURCE_REPO_URL)]
    named = [each for each in map(parse, [*filter(has_host, urls), values.get(_REPOSITORY, "")]) if each]
    named = [each for each in named if each.repository.partition("/")[0] not in _OTHER_PAGES]
    if MERGED in source.fields or len({each.repository for each in named}) != 1:
        return None
    holds_gguf = "gguf" in named[0].repository.lower() or any(each.file or each.tag for each in named)
    return None if holds_gguf else named[0]


def peft_base(source: Source) -> dict[str, str | None]:
    """The keys of adapter_config.json by which PEFT finds the base."""
    hub = source.address if source.folder else _converted_from(source)
    folder = os.path.realpath(source.folder) if source.folder else None
    keys = {"base_model_name_or_path": hub.repository if hub else folder}
    if hub and hub.revision:
        keys["revision"] = hub.revision
    return keys
