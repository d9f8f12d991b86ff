"""What Hugging Face's cache holds of a repository. Nothing here uses the network."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name

from shadegrad.models.sources.address import Address, stays_inside

_COMMIT = re.compile("[0-9a-f]{40}")


class Snapshot:
    """The files of one commit."""

    def __init__(self, repository: str, folder: Path) -> None:
        self._repository, self.folder = repository, folder
        try:
            tree = hub.get_cached_repo_tree(repository, revision=folder.name)
        except errors.CachedRepoTreeNotFoundError:
            tree = []
        self.listed = bool(tree)
        """Whether `sizes` also has the files that were not fetched. Fetching file by file leaves no list."""
        self.sizes = {each.path: each.size for each in tree if stays_inside(each.path)} or {
            path.relative_to(folder).as_posix(): path.stat().st_size
            for path in folder.rglob("*")
            if path.is_file()
        }
        self._blobs = {each.path: each.blob_id for each in tree}

    def lacking(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def never_asked(self, name: str) -> bool:
        """The cache keeps a mark for each name that the hub did not have."""
        return hub.try_to_load_from_cache(self._repository, name, revision=self.folder.name) is None

    def others_with(self, names: list[str]) -> Iterator["Snapshot"]:
        """The commits in which these files are the same. Fetching any file moves a branch to its newest."""
        for folder in sorted(self.folder.parent.glob("*")):
            other = Snapshot(self._repository, folder)
            if all(name in self._blobs and other._blobs.get(name) == self._blobs[name] for name in names):
                yield other


def find(address: Address) -> Snapshot | None:
    name = repo_folder_name(repo_id=address.repository, repo_type="model")
    root, revision = Path(hub.constants.HF_HUB_CACHE).expanduser() / name, address.revision or "main"
    try:
        commit = (root / "refs" / revision).read_text(encoding="utf-8").strip()
    except OSError:
        commit = revision
    folder = root / "snapshots" / commit
    return Snapshot(address.repository, folder) if _COMMIT.fullmatch(commit) and folder.is_dir() else None
