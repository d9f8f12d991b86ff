"""Reads the name of a model on Hugging Face, as the users of llama.cpp, Ollama and a browser write it."""

import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

_HOST = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_PARTS = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<rest>[@:/].+)?")
_PAGE = re.compile(r"/(blob|resolve|tree)/")
_REVISION = re.compile(r"refs/[^/]+/[^/]+|[^/]*")


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None = None
    tag: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        marked = zip("@:/", (self.revision, self.tag, self.file), strict=True)
        return self.repository + "".join(mark + part for mark, part in marked if part)

    def readings(self) -> list["Address"]:
        """In `@a/b/c.gguf` the branch is `a` or `a/b`, and only the repository knows which."""
        if not (self.revision and self.file and "/" in self.file):
            return [self]
        folder, _, file = self.file.partition("/")
        return [self, *replace(self, revision=f"{self.revision}/{folder}", file=file).readings()]


def stays_inside(name: str) -> bool:
    """Whether a revision or a file's name is safe to join to a folder of the cache, on any system."""
    return name.isprintable() and not re.search(r"[\\:]", name) and not {"", ".", ".."} & set(name.split("/"))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_host(name: str) -> bool:
    return bool(_HOST.match(name))


def parse(name: str) -> Address | None:
    """None for what can only be a path."""
    if host := _HOST.match(name):
        name = re.split("[?#]", name[host.end() :])[0].rstrip("/")
    if not (found := _PARTS.fullmatch(name)):
        return None
    rest, revision, tag, file = found["rest"] or "", None, None, None
    if host and (page := _PAGE.match(rest)):
        rest = "@" + rest[page.end() :]
    if rest.startswith("@"):
        path, colon, after = rest[1:].partition(":")
        first = _REVISION.match(path)
        revision = first[0] if first and is_gguf(path) and "/" in path else path
        rest = path[len(revision) :] + colon + after
    elif "@" in rest and not is_gguf(rest):
        rest, _, revision = rest.rpartition("@")
    if is_gguf(rest):
        file = unquote(rest[1:]) if host else rest[1:]
    elif rest.startswith(":"):
        tag = rest[1:]
    elif rest:
        return None
    revision = revision and unquote(revision)
    if not all(stays_inside(each) for each in (revision, tag, file) if each is not None):
        return None
    # Ollama shows this tag for a model that was named without one.
    return Address(found["repository"], revision, None if tag and tag.lower() == "latest" else tag, file)
