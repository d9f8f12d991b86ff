"""Sizes attention's kernels for cooperative matrices. attention/matrix/frame.wgsl.j2 explains the scheme."""

from collections.abc import Iterator
from typing import NamedTuple

from shadegrad.core.dtypes import BF16, F16
from shadegrad.core.integers import ceil_div, ceil_pow2, round_up
from shadegrad.core.kernel import Constant, Operand
from shadegrad.core.limits import Limits, MatrixUnit
from shadegrad.core.view import View
from shadegrad.ops.attention.problem import Problem
from shadegrad.ops.attention.scheme import USUAL_HEAD_SIZE, Role, Scheme
from shadegrad.ops.frames.matmul_schedules import loads_eight

_BAND = 16
_EMULATED = MatrixUnit(8, 8, 8, 8)
"""Lavapipe's, which it keeps under a GPU's profile."""
_SIDES = {"forward": ("k", "v"), "backward_queries": ("kv", "k"), "backward_keys": ("kv", "kv")}
"""The head sizes over which rows are kept, and those over which there are sums."""
_TILES = ((4, 32), (4, 16), (2, 32), (2, 16), (8, 32), (8, 16), (1, 16))
"""Bands, and streamed rows a step. Fewer bands stage more often, and fewer rows wait more often."""
_SHARED_PER_SUBGROUP = 8 << 10
"""With more, shared memory leaves a core too few subgroups to hide their waits."""


class _Registers(NamedTuple):
    """Of one lane."""

    factor: int
    """For a 16 x 16 matrix of f16. RDNA 3 holds a copy of it in every 16 lanes."""
    forward: int
    backward: int
    """The most that kept rows and sums may take, beyond which GPUs spill or run few subgroups."""
    large: int
    """The same for a large head. Shared memory leaves a core few subgroups then, so each may have more."""


_REGISTERS = {64: _Registers(8, 48, 80, 120), 32: _Registers(4, 48, 96, 120), 16: _Registers(8, 48, 48, 48)}
"""By the lanes of a subgroup: AMD's, NVIDIA's and Intel's. Only lavapipe has 8, and it spills cheaply."""


def _slices(lanes: int, role: Role, sizes: dict[str, int]) -> int | None:
    """How many subgroups must share a band for their parts of it to fit the registers, if any do."""
    registers = _REGISTERS.get(lanes, _Registers(128 // lanes, 192, 192, 240))

    def needed(slices: int) -> int:
        kept, summed = (sum(ceil_div(sizes[side], 16 * slices) for side in sides) for sides in _SIDES[role])
        return kept * registers.factor + summed * 256 // lanes

    # A band with one subgroup needs half the barriers, which is worth more registers. Each of
    # its columns needs a lane, though.
    if needed(1) <= registers.backward and lanes >= _BAND:
        return 1
    most = registers.forward if role == "forward" else registers.backward
    if max(sizes.values()) > USUAL_HEAD_SIZE:
        most = registers.large
    # Intel's lanes have room for four scores each, and that takes four subgroups to a band.
    fewest = 4 if lanes == 16 and max(sizes.values()) > 32 else 2
    return next((slices for slices in (2, 4, 8, 16) if slices >= fewest and needed(slices) <= most), None)


class Matrices(Scheme):
    folder = "attention/matrix"
    longest = 32768

    def __init__(
        self,
        limits: Limits,
        problem: Problem,
        role: Role,
        grad: View | None,
        slices: int,
        bands: int,
        block: int,
    ) -> None:
        super().__init__(limits, problem, role)
        assert limits.matrix_unit
        self.matrices, self.lanes = limits.matrix_unit, limits.matrix_unit.lanes
        self.inputs = {"q": problem.q, "k": problem.k, "v": problem.v, "grad": grad or problem.v}
        self.words = {name for name, view in self.inputs.items() if loads_eight(limits, view)}
        self.sizes = {"k": problem.q.shape[4], "v": problem.v.shape[3]}
        self.bands, self.block, self.slices = bands, block, slices
        self.workgroup, self.rows = bands * self.slices * self.lanes, bands * _BAND
        self.dims = {side: round_up(size, 16 * self.slices) for side, size in self.sizes.items()}
        pieces = ceil_pow2(max(self.dims.values()) // 8)
        self.across = min(self.lanes, max(8, min(pieces, self.workgroup // block)))
        self.columns = max(_BAND // self.slices, 4 * self.lanes // block)
        self.quads = self.columns * block // 4 // self.lanes
        large = self.head_size > USUAL_HEAD_SIZE
        # Rows fetched ahead would not fit beside a large head's two kinds of sums, or as f32 past 512.
        crowded = role == "backward_keys" or (self.head_size > 512 and not self.words >= {"k", "v"})
        self.tight = limits.is_tight or (large and crowded)
        self.rolled = limits.matrix_unit == _EMULATED
        # Padding puts the lines of a matrix on different banks.
        self.pitches = {side: dims // 8 + 1 for side, dims in self.dims.items()}
        self.pitch, self.weight_pitch = block // 4 + 1, block // 4 + 2
        group = problem.q.shape[2]
        heads = 1 if role == "backward_keys" else min(max(1, group & -group), bands)
        self.tile = {"heads": heads, self.kept: self.rows // heads}
        self.sections = len(_SIDES[role][0])
        self.overlaid = large and role == "forward"
        if self.shared_bytes > limits.shared_bytes:
            self.sections = 1
        if large and self.shared_bytes > limits.shared_bytes:
            # Bank conflicts in the products cost less than doing without matrix units.
            self.pitch -= 1

    def fits(self, limits: Limits) -> bool:
        # An NVIDIA core has 65,536 registers, which leaves the lanes of a larger workgroup 128 each.
        largest = 256 if self.lanes == 32 and self.role != "forward" else 512
        # Intel's lanes have room for a large head only if they have nothing to convert or to drop.
        plain = self.problem.k.dtype == self.problem.v.dtype == F16 and not self.problem.dropout_key
        return (
            (self.lanes != 16 or self.head_size <= USUAL_HEAD_SIZE or plain)
            and 0 not in self.sizes.values()
            and self.block <= min(self.rows, self.workgroup)
            and self.workgroup <= largest
            and super().fits(limits)
        )

    @property
    def is_lean(self) -> bool:
        """Whether a core can run many of its subgroups at once."""
        quads = 1 if self.tight else 4 if self.role == "forward" else 2
        return self.quads <= quads and self.shared_bytes * self.lanes <= _SHARED_PER_SUBGROUP * self.workgroup

    def shared(self) -> dict[str, tuple[str, int]]:
        kept, summed = _SIDES[self.role]
        staged = max(self.pitches.values()) if self.overlaid else sum(self.pitches.values())
        stepping = self.block * staged + self.sections * self.slices * self.rows * self.pitch
        arrays = {
            # The kept rows pass through it first.
            "tiles": ("vec4<u32>", max(stepping, *(self.rows * self.pitches[side] for side in kept))),
            "weights": ("vec2<u32>", len(summed) * self.rows * self.weight_pitch),
            "fades": ("f32", len(summed) * self.rows),
            "endings": ("vec4<f32>", self.rows),
        }
        if self.role == "backward_keys":
            arrays["notes"] = ("f32", (5 if self.problem.dropout_key else 3) * self.block)
        if self.tight and self.problem.bounds:
            arrays["reaches"] = ("vec2<i32>", self.rows + 1)
        if any(view.dtype != F16 for view in self.inputs.values()):
            arrays["scales"] = ("f32", max(2 * self.block, self.rows))
        return arrays

    def _constants(self) -> dict[str, Constant]:
        constants: dict[str, Constant] = {
            "BANDS": self.bands,
            "SLICES": self.slices,
            "QUADS": self.quads,
            "PITCH": self.pitch,
            "WEIGHT_PITCH": self.weight_pitch,
            "COLUMNS": self.columns,
            "ACROSS": self.across,
            "rolled": self.rolled,
            "tight": self.tight,
            "overlaid": self.overlaid,
            "SECTIONS": self.sections,
        }
        for side, size in self.sizes.items():
            constants[f"{side.upper()}_DIMS"] = self.dims[side]
            constants[f"{side.upper()}_PITCH"] = self.pitches[side]
            constants[f"ragged_{side}"] = size != round_up(self.dims[side], 8 * self.across)
        for name, view in self.inputs.items():
            constants[f"{name}_type"] = str(view.dtype) if view.dtype in (F16, BF16) else "other"
        return constants

    def _steps(self, blocks: int) -> int:
        keeping = 2 * (self.rows // self.block + 1)
        parts = sum(self.dims.values()) // 16 // self.slices
        # The loops over both sides' matrices, where they are not unrolled.
        across = self.rolled * (parts + 4)
        per_block = 3 + 2 * self.quads * self.slices + across * (1 + 2 * self.block // 16)
        return (blocks + 1) * per_block + keeping + 2 * across + 6 + parts * (64 // self.lanes + 1)

    def _operands(self, operands: dict[str, Operand]) -> dict[str, Operand]:
        """Rows of 16-bit values are loaded as whole words, eight at a time."""
        return {name: each._replace(runs=8 * (name in self.words)) for name, each in operands.items()}


def matrix_schemes(
    limits: Limits, problem: Problem, role: Role, grad: View | None
) -> Iterator[tuple[str, Scheme]]:
    """The tilings that fit, the likeliest first. A CPU gets only the one that compiles soonest."""
    assert limits.matrix_unit
    slices = _slices(limits.matrix_unit.lanes, role, {"k": problem.q.shape[4], "v": problem.v.shape[3]})
    if slices is None:
        return
    tiles = ((4, 16), (2, 16), (1, 16)) if limits.software else _TILES
    schemes = (Matrices(limits, problem, role, grad, slices, *tile) for tile in tiles)
    fitting = [each for each in schemes if each.fits(limits)]
    for scheme in fitting[:1] if limits.software else sorted(fitting, key=lambda each: not each.is_lean):
        yield f"matrix {scheme.rows}x{scheme.block}", scheme
