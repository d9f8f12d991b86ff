"""Runs Jinja so that every rendered line knows its template and line number."""

import math
import struct
import traceback
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from shadegrad.core.dtypes import F32_MAX
from shadegrad.core.errors import ShaderError
from shadegrad.core.kernel import INLINE

TEMPLATES = Path(__file__).parent / "templates"
_MARK = "\0"


def _short(template: str) -> str:
    path = TEMPLATES / template
    return path.relative_to(TEMPLATES).as_posix() if path.is_relative_to(TEMPLATES) else path.name


class _Origins(Extension):
    """Ends each line of template text with a mark and its origin, which survive loops and macros."""

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        name, unended = _short(stream.name or ""), 0
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = [f"{line}{_MARK}{name}:{token.lineno + i}\n" for i, line in enumerate(lines)]
                yield Token(token.lineno, "data", "".join(marked) + rest)
                unended = token.lineno + len(lines) if rest.strip() else 0 if lines else unended
            else:
                yield token
        if unended:
            # A tag at the end of the last line takes its line break away.
            yield Token(unended, "data", f"{_MARK}{name}:{unended}\n")


def literal(value: Any) -> Any:
    """How a Python value is spelled in a shader."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, float):
        return value
    if abs(value) <= F32_MAX:
        return repr(value)
    # WGSL refuses infinities and NaN as constants, so they are made at run time.
    bits = struct.unpack("<I", struct.pack("<f", value * math.inf))[0]
    return f"from_bits({bits:#x}u)"


def _refuse(problem: str) -> NoReturn:
    """Lets a macro reject its arguments."""
    raise ValueError(problem)


def _load(name: str) -> tuple[str, str, None]:
    path = TEMPLATES / name
    try:
        # Only a line that ends gets its origin.
        return path.read_text(encoding="utf-8-sig").removesuffix("\n") + "\n", str(path), None
    except (OSError, UnicodeDecodeError) as error:
        hint = "" if Path(name).is_absolute() else "; give your own file as a Path, or the template's text"
        raise ShaderError(f"cannot read the template {path} as UTF-8 text: {error}{hint}") from None


_environment = jinja2.Environment(
    loader=jinja2.FunctionLoader(_load),
    extensions=[_Origins],
    undefined=jinja2.StrictUndefined,
    finalize=literal,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.globals["refuse"] = _refuse


@lru_cache(maxsize=256)
def _inline(text: str) -> jinja2.Template:
    code = _environment.compile(text, INLINE, INLINE)
    return _environment.template_class.from_code(_environment, code, _environment.make_globals(None))


def _error(template: str, line: int, problem: str, inline: str) -> ShaderError:
    """An inline template has no file to look the line up in, so it is shown."""
    shown = inline.split("\n")[line - 1 : line] if template == INLINE else []
    return ShaderError("\n    ".join([f"{_short(template)}:{line}: {problem}", *map(str.strip, shown)]))


def render_lines(template: str, variables: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each line of a rendered template, with its origin. An inline one is that of `variables["shader"]`."""
    inline = variables["shader"].inline if template == INLINE else ""
    try:
        text = (_inline(inline) if inline else _environment.get_template(template)).render(variables)
    except ShaderError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise _error(error.filename or template, error.lineno, str(error.message), inline) from None
    except Exception as error:
        # Jinja puts the template's lines into the traceback.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.endswith(".py")]
        if not frames:
            raise ShaderError(f"{template}: {error}") from error
        raise _error(frames[-1].filename, frames[-1].lineno or 1, str(error), inline) from error
    return list(_split(text, _short(template)))


def _split(text: str, origin: str) -> Iterator[tuple[str, str]]:
    for marked in text.split("\n"):
        line, _, found = marked.partition(_MARK)
        origin = found or origin
        yield line.rstrip(), origin
