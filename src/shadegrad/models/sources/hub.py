"""Fetches a model from Hugging Face into its usual cache."""

from contextlib import nullcontext
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from shadegrad.core.errors import ModelError
from shadegrad.models.formats.safetensors_reader import INDEX, SINGLE, shard_names
from shadegrad.models.sources.transformers_config import read_config
from shadegrad.models.sources.transformers_folder import CONFIG, check_listing

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")


def _cached(repository: str) -> Path | None:
    """The folder, if the cache has the weights and knows about the tokenizer."""
    config = hub.try_to_load_from_cache(repository, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = shard_names(folder / INDEX) if (folder / INDEX).exists() else [SINGLE]
    settled = all(hub.try_to_load_from_cache(repository, name) is not None for name in _TOKENIZER)
    return folder if settled and all((folder / name).exists() for name in weights) else None


def _download(repository: str) -> Path:
    def fetch(name: str, revision: str | None) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None

    if config := fetch(CONFIG, None):
        # What cannot be run is refused before its weights are fetched, and those come last.
        read_config(config)
        commit = config.parent.name
        for name in (*_TOKENIZER, *_OPTIONAL):
            fetch(name, commit)
        index = fetch(INDEX, commit)
        for name in shard_names(index) if index else [SINGLE]:
            if not fetch(name, commit) and index:
                raise ModelError(f"{repository} lacks the shard {name}")
        if index or (config.parent / SINGLE).exists():
            return config.parent
    check_listing(repository, hub.list_repo_files(repository))
    raise ModelError(f"{repository} lists files that Hugging Face does not serve")


def fetch_model(repository: str, progress: bool) -> Path:
    """Once a model is in the cache, the network is left alone."""
    absent = f"{repository} is not a file or folder here"
    try:
        if folder := _cached(repository):
            return folder
        with nullcontext() if progress else disable_progress_bars():
            return _download(repository)
    except errors.HFValidationError:
        raise ModelError(f"{absent}, nor a valid Hugging Face id") from None
    except errors.GatedRepoError:
        raise ModelError(
            f"{repository} is gated: accept its terms on Hugging Face, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{absent}, nor a model on Hugging Face (a private one needs `hf auth login`)"
        ) from None
    except ModelError:
        raise
    except Exception as error:
        # Failures of the network come as the classes of whichever HTTP library the hub uses.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"{absent}, and fetching it from Hugging Face failed: {cause}") from None
