"""Fetches a model from Hugging Face into its usual cache."""

import glob
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE, shard_names
from shadegrad.models.sources import gguf_choice, hub_cache
from shadegrad.models.sources.address import Address, is_gguf, stays_inside
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.sources.transformers_folder import CONFIG, check_listing, is_sharded
from shadegrad.models.vocabulary import read_folder


def _place(address: Address) -> str:
    return str(Address(address.repository, address.revision))


def _needed(folder: Path, listing: Collection[str]) -> list[str]:
    """The files that the model is read from. Its shards are known once the index is in `folder`."""
    names = [name for name in (CONFIG, *read_folder.FILES) if name in listing]
    if is_sharded(listing):
        return [*names, INDEX, *(shard_names(folder / INDEX) if (folder / INDEX).exists() else [])]
    return [*names, SINGLE]


def _lacking(snapshot: hub_cache.Snapshot) -> tuple[list[str], list[str]]:
    """The files that the cache is known to lack, and those that only the hub can tell about."""
    unknown = [] if snapshot.listed else [name for name in read_folder.FILES if snapshot.never_asked(name)]
    missing = snapshot.lacking(_needed(snapshot.folder, snapshot.sizes))
    spare = [read_folder.PROCESSOR] * read_folder.has_template(snapshot.folder)
    return [name for name in missing if name not in spare], [name for name in unknown if name not in spare]


def _cached(address: Address) -> Path | None:
    """The model, if the cache has all of it and the hub could say no more."""
    if not (snapshot := hub_cache.find(address)):
        return None
    if not (address.tag or address.file):
        return (
            snapshot.folder if (snapshot.folder / CONFIG).exists() and not any(_lacking(snapshot)) else None
        )
    # Without a listing, a tag may fit a file that is not here better than one that is.
    if snapshot.listed or address.file in snapshot.sizes:
        with suppress(ModelError):
            names = gguf_choice.choose(_place(address), snapshot.sizes, address.tag, address.file)
            return None if snapshot.lacking(names) else snapshot.folder / names[0]
    return None


def _download(address: Address, progress: bool) -> Path:
    repository, place = address.repository, _place(address)

    def fetch(names: list[str], revision: str | None, shown: bool) -> Path:
        if absent := [name for name in names if name not in sizes]:
            raise ModelError(f"{place} lacks the shard {absent[0]}")
        patterns = [glob.escape(name) for name in names]
        with nullcontext() if shown else disable_progress_bars():
            return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    api, timeout = hub.HfApi(), hub.constants.HF_HUB_ETAG_TIMEOUT
    info = api.model_info(repository, revision=address.revision or "main", timeout=timeout)
    tree = api.list_repo_tree(repository, revision=info.sha, recursive=True)
    sizes = {x.path: x.size for x in tree if isinstance(x, hub.RepoFile) and stays_inside(x.path)}
    if address.tag or address.file:
        names = gguf_choice.choose(place, sizes, address.tag, address.file)
        return fetch(names, address.revision, progress) / names[0]
    gguf_choice.require_choice(place, sizes)
    try:
        check_listing(place, sizes)
        # What cannot be run is refused before its weights are fetched.
        folder = fetch([CONFIG, INDEX] if is_sharded(sizes) else [CONFIG], address.revision, False)
        read_config(folder / CONFIG)
    except ModelError as error:
        if not any(map(is_gguf, sizes)):
            raise
        raise ModelError(
            f"{error}. {place} also holds GGUF files:{gguf_choice.offer(place, sizes)}"
        ) from None
    return fetch(_needed(folder, sizes), folder.name, progress)


def _is_absent(error: Exception) -> bool:
    """Of the repository or the revision. A mirror's 404 lacks the headers from which the library tells."""
    unlisted = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    return isinstance(error, errors.RepositoryNotFoundError) or (unlisted and "/api/" in str(error))


def _refusal(address: Address, error: Exception) -> str:
    repository, revision = address.repository, address.revision
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: accept its terms on Hugging Face, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision}; give a branch, a tag or a commit of it"
    absent = f"{address}: no such file here" if address.file else f"{address} is not a file or folder here"
    if _is_absent(error):
        nor = "nor" if address == Address(repository) else f"nor is {repository}"
        having = f" with the revision {revision}" if revision else ""
        return f"{absent}, {nor} a model on Hugging Face{having} (a private one needs `hf auth login`)"
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    return f"{absent}, and fetching it from Hugging Face failed: {cause}"


def _without_hub(address: Address, snapshot: hub_cache.Snapshot) -> Path:
    """What the cache can give when the hub cannot be asked."""
    place, folder = _place(address), snapshot.folder
    if address.tag or address.file:
        names = gguf_choice.choose(place, snapshot.sizes, address.tag, address.file)
        for each in (snapshot, *snapshot.others_with(names)):
            if not each.lacking(names):
                return each.folder / names[0]
        raise ModelError(f"The cache lacks {', '.join(snapshot.lacking(names))}")
    gguf_choice.require_choice(place, snapshot.sizes)
    missing, unknown = _lacking(snapshot)
    if missing := sorted({*snapshot.lacking([CONFIG]), *missing} - {read_folder.PROCESSOR}):
        raise ModelError(f"The cache lacks {', '.join(missing)}")
    if doubtful := read_folder.essential(folder, unknown):
        raise ModelError(f"The cache may lack {', '.join(doubtful)}; to use it as it is, give {folder}")
    return folder


def fetch_model(address: Address, progress: bool) -> Path:
    """A folder or a GGUF file. Once all of a model is in the cache, the network is left alone."""
    readings, failures = address.readings(), []
    try:
        if path := next(filter(None, map(_cached, readings)), None):
            return path
    except errors.HFValidationError:
        raise ModelError(f"{address} is not a file or folder here, nor a valid Hugging Face id") from None
    for each in readings:
        try:
            return _download(each, progress)
        except ModelError:
            raise
        except Exception as error:
            # Failures of the network come as the classes of whichever HTTP library the hub uses.
            failures.append(_refusal(each, error))
            if not _is_absent(error):
                del failures[:-1]
                break
    for each in readings:
        if snapshot := hub_cache.find(each):
            try:
                return _without_hub(each, snapshot)
            except ModelError as error:
                known = "" if str(error).startswith("The cache") else "As far as the cache knows, "
                raise ModelError(f"{failures[0]}. {known}{error}") from None
    raise ModelError(failures[0])
