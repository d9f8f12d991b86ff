"""Shader text that remembers which template line each of its lines came from."""

import re
from typing import NamedTuple

from shadegrad.core.errors import ShaderError

# How glslang and naga point at a line.
_COMPILER_LINE = re.compile(r"(?:ERROR: \w+|wgsl):(\d+):")


class Source(NamedTuple):
    text: str
    origins: tuple[str, ...]
    """`template:line` for each line of the text."""

    def lines(self) -> list[tuple[str, str]]:
        """Each line with its origin."""
        return list(zip(self.text.split("\n")[:-1], self.origins, strict=True))

    def error(self, line: int, problem: str) -> ShaderError:
        """An error about a line of the text, counted from 1."""
        text, origin = self.lines()[min(line, len(self.origins)) - 1]
        return ShaderError(f"{origin}: {problem}\n    {text.strip()}")

    def compiler_error(self, template: str, message: str) -> ShaderError:
        """A compiler's complaint, pointed at the template."""
        found = _COMPILER_LINE.search(message)
        if not found:
            return ShaderError(f"{template} does not compile:\n{message.strip()}")
        return ShaderError(f"{self.error(int(found[1]), 'does not compile')}\n{message.strip()}")


def join(lines: list[tuple[str, str]]) -> Source:
    """From pairs of a line and its origin."""
    return Source("".join(f"{text}\n" for text, _ in lines), tuple(origin for _, origin in lines))
