"""A user's shader as text: its encoding, its comments and its includes."""

import re
from collections.abc import Sequence
from pathlib import Path

from shadegrad.core.errors import ShaderError
from shadegrad.core.text import decoded
from shadegrad.shaders.source import Source, join

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]\s*')
_ONCE = re.compile(r"^\s*#\s*pragma\s+once\b", re.MULTILINE)
_MOST_LINES = 1_000_000


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ShaderError(f"cannot read the shader {path}: {error.strerror}") from None


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 can only be in comments, where they do no harm."""
    return decoded(data, "replace")


def blank(text: str) -> str:
    """Spaces in its place, so that all else keeps its line and column."""
    return re.sub(r"[^\n]", " ", text)


def without_comments(text: str, nested: bool) -> str:
    """Block comments are `nested` in WGSL, and not in GLSL."""
    parts, at = list[str](), 0
    while start := re.compile(r"//[^\n]*|/\*").search(text, at):
        end, depth = start.end(), int(start[0] == "/*")
        while depth and (mark := re.compile(r"/\*|\*/" if nested else r"\*/").search(text, end)):
            end, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        if depth:
            break
        parts += text[at : start.start()], blank(text[start.start() : end])
        at = end
    return "".join([*parts, text[at:]])


def expand(text: str, name: str, beside: Path | None, folders: Sequence[Path], wgsl: bool) -> Source:
    """With each include in its place, so that the text alone says what is compiled.

    One that cannot be had becomes an `#error`, which counts only where no `#if` leaves it out.
    """
    lines: list[tuple[str, str]] = []
    guards: dict[Path, str] = {}

    def add(text: str, name: str, beside: Path | None, within: tuple[Path, ...]) -> None:
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        pairs = zip(text.split("\n"), without_comments(text, wgsl).split("\n"), strict=True)
        for number, (line, code) in enumerate(pairs, 1):
            origin = f"{name}:{number}"
            if not (wanted := _INCLUDE.fullmatch(code)):
                # A comment that starts or ends on an include's line would be left half open.
                lines.append((line if wgsl and "#" not in text else code, origin))
                continue
            places = [folder / wanted[1] for folder in (beside, *folders) if folder]
            path = next((place.resolve() for place in places if place.is_file()), None)
            # A guarded file may include itself once, by way of another.
            if path is None or within.count(path) > 1:
                problem = "includes itself" if path else "was not found; name its folder in include_dirs"
                lines.append((f'#error "{wanted[1]} {problem}"', origin))
            elif len(lines) > _MOST_LINES:
                raise ShaderError(f"{origin}: with its includes the shader has over {_MOST_LINES:,} lines")
            else:
                included = decode(read_bytes(path))
                once = bool(_ONCE.search(included))
                guard = guards.setdefault(path, f"SHADEGRAD_ONCE_{len(guards)}")
                lines.extend([(f"#ifndef {guard}", origin), (f"#define {guard}", origin)] * once)
                add(included, wanted[1], path.parent, (*within, path))
                lines.extend([("#endif", origin)] * once)

    add(text, name, beside, ())
    return join(lines)
