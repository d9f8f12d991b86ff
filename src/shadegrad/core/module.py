"""A whole shader that a user wrote, with the interface that was read from it. It is plain data."""

from typing import Literal, NamedTuple

from shadegrad.core.integers import round_up

Grid = tuple[int, int, int]

BLOCK_ALIGNMENT = 256
"""The largest `minUniformBufferOffsetAlignment` that Vulkan and WebGPU allow."""
MAX_PARAMS_BYTES = 1024
"""The uniform blocks and push constants of one dispatch, together."""


class Type(NamedTuple):
    """A type with its layout in memory. Vectors and matrices count as arrays."""

    name: str
    """Such as "f32", "u16" or "bool" for a scalar, and otherwise only for messages."""
    size: int
    """In bytes. An array whose length is its buffer's counts as one element."""
    item: "Type | None" = None
    length: int = 0
    """0 where the buffer decides."""
    stride: int = 0
    members: "tuple[Member, ...]" = ()

    @property
    def scalars(self) -> frozenset[str]:
        parts = [self.item] if self.item else [member.type for member in self.members]
        return frozenset().union(*(part.scalars for part in parts)) if parts else frozenset({self.name})

    @property
    def tail(self) -> "tuple[int, Type] | None":
        """The array at its end whose length is the buffer's, after its offset."""
        if self.members and (inner := self.members[-1].type.tail):
            return self.members[-1].offset + inner[0], inner[1]
        return (0, self) if self.item and not self.length else None


class Member(NamedTuple):
    name: str
    offset: int
    type: Type


class Buffer(NamedTuple):
    """A storage binding."""

    name: str
    access: Literal["read", "write", "update"]
    """What the code does, whatever it declares: "write" only stores, and "update" loads too."""
    types: tuple[Type, ...]
    """One for each declaration that aliases the binding."""
    measured: bool
    """The code asks for its length, so a larger binding changes what it does."""
    swapped: bool = False
    """The code compares and exchanges its words, which is how floats are added atomically."""

    @property
    def stride(self) -> int:
        """The bytes of the largest element that it is declared with."""
        return max(each.tail[1].stride if each.tail else each.size for each in self.types)


class Block(NamedTuple):
    """A uniform block, or the push constants."""

    name: str
    type: Type
    push: bool
    used: bool


class ParamLayout(NamedTuple):
    """Where a pipeline finds its blocks in the parameter bytes of a dispatch."""

    uniforms: tuple[int, ...] = (0,)
    """The offset of each. Their bindings follow those of the storage buffers."""
    push: range = range(0)


class Module(NamedTuple):
    name: str
    code: bytes | str
    """SPIR-V or WGSL, specialised. Its entry point is `main`, and its bindings count from 0 in set 0."""
    workgroup: Grid
    shared_bytes: int
    buffers: tuple[Buffer, ...]
    blocks: tuple[Block, ...]
    """The push constants come last."""
    features: frozenset[str]
    """Those of `Limits.features` that it needs."""
    reads_grid: bool
    """It reads the number of workgroups, so another grid changes what each of them does."""

    @property
    def backend(self) -> str:
        return "webgpu" if isinstance(self.code, str) else "vulkan"

    @property
    def offsets(self) -> list[int]:
        """Of each block in the parameter bytes, and then of their end."""
        offsets, end = [], 0
        for block in self.blocks:
            offsets.append(round_up(end, 16 if block.push else BLOCK_ALIGNMENT))
            end = offsets[-1] + block.type.size
        return [*offsets, round_up(max(end, 1), 16)]

    @property
    def layout(self) -> ParamLayout:
        placed = list(zip(self.blocks, self.offsets, strict=False))
        pushed = [range(at, at + round_up(block.type.size, 4)) for block, at in placed if block.push]
        return ParamLayout(tuple(at for block, at in placed if not block.push) or (0,), *pushed)
