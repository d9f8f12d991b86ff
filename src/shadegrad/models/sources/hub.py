"""Fetches a model from Hugging Face into its usual cache."""

import glob
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE, shard_names
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.sources.transformers_folder import CONFIG, check_listing, is_sharded
from shadegrad.models.vocabulary import read_folder


def _needed(folder: Path, listing: Collection[str]) -> list[str]:
    """The files that the model is read from. Its shards are known once the index is in `folder`."""
    names = [name for name in (CONFIG, *read_folder.FILES) if name in listing]
    if is_sharded(listing):
        return [*names, INDEX, *(shard_names(folder / INDEX) if (folder / INDEX).exists() else [])]
    return [*names, SINGLE]


def _lacking(repository: str, folder: Path) -> tuple[list[str], list[str]]:
    """The files that the cache is known to lack, and those that only the hub can tell about."""
    try:
        listing = {each.path for each in hub.get_cached_repo_tree(repository, revision=folder.name)}
        unknown = []
    except errors.CachedRepoTreeNotFoundError:
        # Programs that fetch file by file leave no listing, but a mark for each name that was absent.
        listing = {name for name in (SINGLE, INDEX) if (folder / name).exists()}
        unknown = [name for name in read_folder.FILES if hub.try_to_load_from_cache(repository, name) is None]
    return [name for name in _needed(folder, listing) if not (folder / name).exists()], unknown


def _download(repository: str, progress: bool) -> Path:
    def fetch(names: list[str], revision: str | None, shown: bool) -> Path:
        patterns = [glob.escape(name) for name in names]
        with nullcontext() if shown else disable_progress_bars():
            return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    info = hub.HfApi().model_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    listing = {each.rfilename for each in info.siblings or ()}
    check_listing(repository, listing)
    # What cannot be run is refused before its weights are fetched.
    folder = fetch([CONFIG, INDEX] if is_sharded(listing) else [CONFIG], None, False)
    read_config(folder / CONFIG)
    needed = _needed(folder, listing)
    if absent := [name for name in needed if name not in listing]:
        raise ModelError(f"{repository} lacks the shard {absent[0]}")
    return fetch(needed, folder.name, progress)


def _refusal(repository: str, error: Exception) -> str:
    absent = f"{repository} is not a file or folder here"
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: accept its terms on Hugging Face, then run `hf auth login`"
    # A mirror's 404 has none of the headers from which the library tells the cause.
    unlisted = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    if isinstance(error, errors.RepositoryNotFoundError) or (unlisted and "/api/" in str(error)):
        return f"{absent}, nor a model on Hugging Face (a private one needs `hf auth login`)"
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return f"{absent}, and fetching it from Hugging Face failed: {cause}"


def fetch_model(repository: str, progress: bool) -> Path:
    """Once all of a model is in the cache, the network is left alone."""
    try:
        config = hub.try_to_load_from_cache(repository, CONFIG)
    except errors.HFValidationError:
        raise ModelError(f"{repository} is not a file or folder here, nor a valid Hugging Face id") from None
    folder = Path(config).parent if isinstance(config, str) else None
    if folder and not any(_lacking(repository, folder)):
        return folder
    try:
        return _download(repository, progress)
    except ModelError:
        raise
    except Exception as error:
        # Failures of the network come as the classes of whichever HTTP library the hub uses.
        message = _refusal(repository, error)
    if folder is None:
        raise ModelError(message)
    missing, unknown = _lacking(repository, folder)
    if missing:
        raise ModelError(f"{message}. The cache lacks {', '.join(missing)}")
    if doubtful := read_folder.essential(folder, unknown):
        raise ModelError(
            f"{message}. The cache may lack {', '.join(doubtful)}; to use it as it is, give {folder}"
        )
    return folder
