"""Writes an export's files, so that the folder holds one whole export at any moment.

Shaders and data are named by a hash of their bytes. They therefore replace none of a user's files and none
that the earlier manifest lists, and no browser's cache can mix two exports. The manifest goes in last.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from itertools import groupby
from pathlib import Path, PurePath

import numpy as np

from shadegrad.core.dtypes import Array
from shadegrad.core.errors import ArgumentError, ShaderError
from shadegrad.core.executable import Executable
from shadegrad.core.files import as_path, replacing
from shadegrad.core.launch import Shader
from shadegrad.runtime.export.interfaces import Code, Json
from shadegrad.runtime.export.manifest import FORMAT, Buffers, Frozen, Port, describe
from shadegrad.shaders.assemble import assemble

MANIFEST, PLAYER = "manifest.json", "shadegrad.js"
SUFFIXES = {"wgsl": "wgsl", "glsl": "comp", "spirv": "spv"}

Reader = Callable[[int, int], Array]
"""Gives an allocation's bytes from a start to an end."""

_PIECE_BYTES = 4 << 20
_FILE_BYTES = 64 << 20
"""Static hosts limit the size of a file, some to 100 MB."""
_SIGNATURE = b"shadegrad's player for exported plans"
_DIGITS = 16
_HASHED = re.compile(rf"\w+\.[0-9a-f]{{{_DIGITS}}}\.(bin|{'|'.join(SUFFIXES.values())})", re.ASCII)


def browser_wgsl(shader: Shader) -> bytes:
    if not shader.module:
        return assemble(shader, "wgsl", browser=True).text.encode()
    if isinstance(shader.module.code, bytes):
        raise ShaderError(
            f"export: {shader.module.name} is GLSL or SPIR-V, and browsers run only WGSL; capture the plan "
            "on webgpu, with that shader in WGSL"
        )
    return shader.module.code.encode()


def write_folder(
    folder: str | os.PathLike[str],
    executable: Executable,
    inputs: Sequence[Port | Frozen],
    outputs: Sequence[Port | Frozen],
    *,
    contents: Mapping[int, Reader] | None = None,
    language: str = "wgsl",
    code: Callable[[Shader], bytes] = browser_wgsl,
    subgroup_size: int = 0,
    about: Json | None = None,
) -> list[Path]:
    """Gives the files, the manifest first. WGSL comes with the player.

    `contents` has the first values of external allocations, by index. `about` joins the manifest as it is.
    """
    codes = {}
    for shader in dict.fromkeys(command.shader for command in executable.commands):
        content, kernel = code(shader), PurePath(shader.template).name.partition(".")[0]
        stem = re.sub(r"\W", "_", kernel, flags=re.ASCII) or "shader"
        codes[shader] = Code(_name(stem, hashlib.sha256(content).hexdigest(), SUFFIXES[language]), content)
    manifest = describe(executable, inputs, outputs, codes, language, subgroup_size)
    if about:
        manifest["about"] = about
    path = as_path("export: folder", folder)
    player = resources.files(__package__).joinpath(PLAYER).read_bytes() if language == "wgsl" else None
    try:
        return _write(path, manifest, dict(codes.values()), _pieces(executable, contents or {}), player)
    except OSError as error:
        raise ArgumentError(f"export: cannot write to {path}: {error.strerror or error}") from None


def _write(
    folder: Path,
    manifest: Json,
    shaders: Mapping[str, bytes],
    pieces: Iterator[tuple[Json, Array]],
    player: bytes | None,
) -> list[Path]:
    earlier = _earlier_files(folder, player)
    folder.mkdir(parents=True, exist_ok=True)
    added: list[Path] = []
    path, text = folder / MANIFEST, None
    try:
        manifest["data"] = [_write_data(folder, group, added) for group in _files(pieces)]
        for name, content in [*shaders.items(), *([(PLAYER, player)] if player else [])]:
            added += [] if (folder / name).exists() else [folder / name]
            with replacing(folder / name) as file:
                file.write(content)
        with replacing(path) as file:
            file.write(text := _text(manifest).encode())
    except BaseException:
        # Ctrl-C may also fall just after the new manifest has taken its place.
        if not (path.exists() and path.read_bytes() == text):
            for each in added:
                each.unlink(missing_ok=True)
        raise
    listed = _listed(manifest)
    for name in earlier.difference(listed):
        (folder / name).unlink(missing_ok=True)
    return [folder / name for name in [MANIFEST, *([PLAYER] if player else []), *listed]]


def _name(stem: str, digest: str, suffix: str) -> str:
    return f"{stem}.{digest[:_DIGITS]}.{suffix}"


def _listed(manifest: Json) -> list[str]:
    return list(dict.fromkeys(each["file"] for each in (*manifest["shaders"], *manifest["data"])))


def _earlier_files(folder: Path, player: bytes | None) -> set[str]:
    """Those of the export that is there. Refuses a folder in which a user's file has one of our two names."""

    def taken(name: str) -> ArgumentError:
        return ArgumentError(
            f"export: {folder / name} is not from an export, and would be overwritten; move it, or choose "
            "another folder"
        )

    if player and (folder / PLAYER).exists() and _SIGNATURE not in (folder / PLAYER).read_bytes()[:100]:
        raise taken(PLAYER)
    if not (folder / MANIFEST).exists():
        return set()
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            return {name for name in _listed(manifest) if _HASHED.fullmatch(name)}
    except (ValueError, KeyError, TypeError):
        pass
    raise taken(MANIFEST)


def _pieces(executable: Executable, contents: Mapping[int, Reader]) -> Iterator[tuple[Json, Array]]:
    """The first values, a few MiB at a time. Buffers start as zeros, so an empty KV cache takes no room."""
    first = Buffers(executable).first
    for index, allocation in enumerate(executable.allocations):
        if not (allocation.data or index in contents):
            continue
        base, constant = 0, np.frombuffer(allocation.data, np.uint8)
        for buffer, size in enumerate(allocation.sizes, first[index]):
            for offset in range(0, size, _PIECE_BYTES):
                start, end = base + offset, base + min(offset + _PIECE_BYTES, size)
                data = constant[start:end] if allocation.data else contents[index](start, end)
                if data.any():
                    # WebGPU writes whole words.
                    data = np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
                    yield {"buffer": buffer, "offset": offset, "size": len(data)}, data
            base += size


def _files(pieces: Iterator[tuple[Json, Array]]) -> Iterator[Iterator[tuple[Json, Array]]]:
    number = filled = 0

    def file_of(piece: tuple[Json, Array]) -> int:
        nonlocal number, filled
        filled += len(piece[1])
        if filled > _FILE_BYTES:
            number, filled = number + 1, len(piece[1])
        return number

    return (group for _, group in groupby(pieces, file_of))


def _write_data(folder: Path, pieces: Iterator[tuple[Json, Array]], added: list[Path]) -> Json:
    digest, ranges = hashlib.sha256(), []
    added.append(draft := folder / f".{secrets.token_hex(8)}.partial")
    with replacing(draft) as file:
        for where, data in pieces:
            digest.update(data.data)
            file.write(data.data)
            ranges.append(where)
    path = folder / _name("data", digest.hexdigest(), "bin")
    added += [] if path.exists() else [path]
    draft.replace(path)
    return {"file": path.name, "size": sum(each["size"] for each in ranges), "ranges": ranges}


def _text(manifest: Json) -> str:
    """With a line for each item of a list, which keeps thousands of launches readable and small."""
    lines = []
    for key, value in manifest.items():
        if isinstance(value, list) and value:
            items = ",\n".join(f"    {json.dumps(item, allow_nan=False)}" for item in value)
            lines.append(f'  "{key}": [\n{items}\n  ]')
        else:
            lines.append(f'  "{key}": {json.dumps(value, allow_nan=False)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"
