"""Sizes attention's kernels for cooperative matrices. attention/matrix/frame.wgsl.j2 explains the scheme."""

from collections.abc import Iterator

from shadegrad.core.dtypes import BF16, F16, I32
from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Constant, Operand, read
from shadegrad.core.limits import Limits, MatrixUnit
from shadegrad.core.view import View
from shadegrad.ops.attention.problem import Problem
from shadegrad.ops.attention.scheme import Role, Scheme

_BAND = 16
_EMULATED = MatrixUnit(8, 8, 8, 8)
"""Lavapipe's, which it keeps under a GPU's profile."""
_SIDES = {"forward": ("k", "v"), "backward_queries": ("kv", "k"), "backward_keys": ("kv", "kv")}
"""The head sizes over which rows are kept, and those over which there are sums."""
_MOST_REGISTERS = 192
"""Of a lane, in a subgroup of 32, for kept rows and sums. Beyond it GPUs spill."""
_TILES = ((4, 32), (4, 16), (8, 32), (8, 16), (4, 64), (2, 32), (2, 16))
"""Subgroups, and streamed rows a step. Fewer subgroups stage more often, and fewer rows wait more often."""


class Matrices(Scheme):
    folder = "attention/matrix"
    longest = 32768

    def __init__(
        self, limits: Limits, problem: Problem, role: Role, grad: View | None, bands: int, block: int
    ) -> None:
        super().__init__(limits, problem, role)
        assert limits.matrix_unit
        self.matrices, self.lanes = limits.matrix_unit, limits.matrix_unit.lanes
        self.workgroup, self.columns, self.block = bands * self.lanes, bands * _BAND, block
        self.across = max(8, self.workgroup // block)
        self.rolled = limits.matrix_unit == _EMULATED
        self.vectors = "vector_loads" in limits.features
        self.inputs = {"q": problem.q, "k": problem.k, "v": problem.v, "grad": grad or problem.v}
        self.sizes = {"k": problem.q.shape[4], "v": problem.v.shape[3]}
        self.dims = {side: ceil_div(size, 16) * 16 for side, size in self.sizes.items()}
        # Two elements of padding put the lines of a matrix on different banks.
        self.pitches = {side: dims // 4 + 2 for side, dims in self.dims.items()}
        self.pitch = self.columns // 4 + 2
        group = problem.q.shape[2]
        heads = 1 if role == "backward_keys" else min(max(1, group & -group), bands)
        self.tile = {"heads": heads, self.kept: self.columns // heads}

    def fits(self, limits: Limits) -> bool:
        kept, summed = (sum(self.dims[side] for side in sides) for sides in _SIDES[self.role])
        return (
            0 not in self.sizes.values()
            and kept // 4 + summed // 2 <= _MOST_REGISTERS
            and self.block <= self.workgroup <= 256
            and super().fits(limits)
        )

    def shared(self) -> dict[str, tuple[str, int]]:
        kept, summed = _SIDES[self.role]
        streaming = self.block * sum(self.pitches[side] for side in "kv" + summed)
        arrays = {
            # The kept rows pass through it first.
            "tiles": ("vec2<u32>", max(streaming, *(self.columns * self.pitches[side] for side in kept))),
            "products": ("vec4<f32>", len(kept) * self.block * self.pitch),
            "weights": ("vec2<u32>", len(summed) * self.block * self.pitch),
            "fades": ("vec4<f32>", len(summed) * self.columns // 4),
        }
        if self.role == "backward_keys":
            arrays["notes"] = ("vec4<f32>", 2 * self.block)
        if any(view.dtype != F16 for view in self.inputs.values()):
            arrays["scales"] = ("f32", max(4 * self.block, self.columns))
        return arrays

    def _constants(self) -> dict[str, Constant]:
        constants: dict[str, Constant] = {
            "COLUMNS": self.columns,
            "PITCH": self.pitch,
            "LINES": 4 * self.block // self.lanes,
            "ACROSS": self.across,
            "rolled": self.rolled,
        }
        for side, size in self.sizes.items():
            constants[f"{side.upper()}_DIMS"] = self.dims[side]
            constants[f"{side.upper()}_PITCH"] = self.pitches[side]
            constants[f"ragged_{side}"] = size % (8 * self.across) != 0
        for name, view in self.inputs.items():
            constants[f"{name}_type"] = str(view.dtype) if view.dtype in (F16, BF16) else "other"
        return constants

    def _steps(self, blocks: int) -> int:
        keeping = 2 * (self.columns // self.block + 1)
        rounds = sum(ceil_div(dims, self.block) + 1 for dims in self.dims.values())
        # The loops over both sides' matrices, where they are not unrolled.
        across = self.rolled * (sum(self.dims.values()) // 16 + 4)
        per_block = 3 + across * (1 + 2 * self.block // 16)
        per_round = 2 + across + 6 * ceil_div(self.block, self.lanes)
        return (blocks + 2) * per_block + keeping + 5 + rounds * per_round

    def _operands(self, operands: dict[str, Operand]) -> dict[str, Operand]:
        """Rows of 16-bit values as whole words: a load then takes eight, and needs no arithmetic."""
        return {
            name: read(_as_words(each.view), f"{each.axes}_words", vector=True)
            if name in self.inputs
            and self.vectors
            and each.view.dtype in (F16, BF16)
            and each.view.aligned(8)
            else each
            for name, each in operands.items()
        }


def _as_words(view: View) -> View:
    shape, strides = (*view.shape[:-1], view.shape[-1] // 2), (*(s // 2 for s in view.strides[:-1]), 1)
    return View(I32, shape, strides, view.offset // 2, view.cut // 2, view.slot)


def matrix_schemes(
    limits: Limits, problem: Problem, role: Role, grad: View | None
) -> Iterator[tuple[str, Scheme]]:
    """The tilings that fit, the likeliest first. A CPU gets only the one that compiles soonest."""
    for bands, block in ((4, 16),) if limits.software else _TILES:
        scheme = Matrices(limits, problem, role, grad, bands, block)
        if scheme.fits(limits):
            yield f"matrix {scheme.columns}x{block}", scheme
