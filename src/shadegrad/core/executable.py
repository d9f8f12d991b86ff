"""A lowered graph. It is plain data, so making one needs no device and no memory."""

from typing import Literal, NamedTuple

from shadegrad.core.launch import Label, Shader, Window
from shadegrad.core.module import Grid

Role = Literal["external", "kept", "constant", "arena", "error flag"]
"""An external is a tensor that the function closes over. The inputs and results are kept."""


class Allocation(NamedTuple):
    role: Role
    sizes: tuple[int, ...]
    """Of its buffers."""
    host: bool = False
    """It lies in host memory."""
    data: bytes = b""
    """A constant's values."""
    message: str = ""
    """What an error flag raises."""


class Command(NamedTuple):
    """One dispatch. The slot of each window is the index of an allocation."""

    shader: Shader
    windows: tuple[Window, ...]
    params: bytes
    groups: int
    barrier: bool
    """It waits for all dispatches before it."""
    work: float
    label: Label
    yz: tuple[int, int] = (1, 1)

    @property
    def grid(self) -> Grid:
        return self.groups, *self.yz


class Executable(NamedTuple):
    allocations: tuple[Allocation, ...]
    commands: tuple[Command, ...]

    @property
    def dispatches(self) -> int:
        return len(self.commands)

    @property
    def barriers(self) -> int:
        return sum(command.barrier for command in self.commands)

    @property
    def moved(self) -> float:
        """Bytes, if each dispatch reads or writes each of its operands once."""
        return sum(command.label.moved for command in self.commands)

    @property
    def memory(self) -> int:
        """Device bytes of its inputs, results, constants and arenas."""
        return self._bytes(host=False)

    @property
    def host_memory(self) -> int:
        return self._bytes(host=True)

    def _bytes(self, host: bool) -> int:
        own = [each for each in self.allocations if each.role in ("kept", "constant", "arena")]
        return sum(sum(each.sizes) for each in own if each.host == host)
