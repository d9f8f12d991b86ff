"""What the matrix kernels assume of their tilings, for the subgroups of GPUs, which lavapipe cannot run."""

from dataclasses import replace

import pytest

from shadegrad.core.cases import Case, Input
from shadegrad.core.kernel import SHARED_TYPE_BYTES
from shadegrad.core.limits import MatrixUnit
from shadegrad.core.planner import Target
from shadegrad.core.profiles import PROFILES
from shadegrad.runtime.registry import OPS

GPUS = {
    "nvidia": PROFILES["nvidia"],
    "amd": PROFILES["amd-rdna"],
    "intel": replace(
        PROFILES["intel-arc"],
        features=PROFILES["nvidia"].features,
        matrix_unit=MatrixUnit(8, 16, 16, 16),
        matrix_transposes=False,
    ),
}
pytestmark = pytest.mark.parametrize("limits", GPUS.values(), ids=GPUS)


def matrix_kernels(name, case, limits):
    """Those of every option that the tuner has."""
    op, views = OPS[name], {key: each.view(limits) for key, each in case.inputs.items()}
    choices = op.make_plan(Target(limits, "fast", "matrix"), views, {}).choices
    tunings = [{}, *({key: option} for key, options in choices.items() for option in options)]
    kernels = [
        stage.kernel
        for tuning in tunings
        for stage in op.make_plan(Target(limits, "fast", "matrix", tuning), views, {}).stages
        if stage.kernel.matrices
    ]
    assert kernels
    return kernels


def assert_aligned_in_any_order(tiling):
    """Vulkan wants a matrix to start on 16 bytes, and a driver aligns an array only to its element."""
    assert all(SHARED_TYPE_BYTES[kind] * length % 16 == 0 for kind, length in tiling.shared.values())


@pytest.mark.parametrize("rows", [9, 20, 40, 512])
def test_a_matmuls_subgroups_cover_its_tile(limits, rows):
    linear = Case(x=Input((rows, 512)), weight=Input((512, 512), "q4_k"))
    out_prod = Case(a=Input((512, 512), "q4_k"), b=Input((512, rows)))
    for kernel in matrix_kernels("linear", linear, limits) + matrix_kernels("out_prod", out_prod, limits):
        tiling, constants = kernel.tiling, kernel.constants
        subgroups = tiling.workgroup // limits.matrix_unit.lanes
        sums = subgroups * constants["DOWN"] * constants["ACROSS"] * 16 * 16
        assert sums == tiling.tile["rows"] * tiling.tile["cols"]
        assert constants["ACROSS"] % constants["STRIP"] == 0
        assert subgroups * constants["STRIP"] * 64 <= tiling.shared["tiles"][1]
        assert_aligned_in_any_order(tiling)


@pytest.mark.parametrize(("dk", "dv"), [(7, 7), (80, 80), (192, 128), (256, 256)])
def test_each_score_of_attention_has_a_lane(limits, dk, dv):
    inputs = {name: Input((1, 2, 64, dv if name == "v" else dk)) for name in "qkv"}
    out = Input((1, 2, 64, dv))
    backward = Case(grad=out, **inputs, out=out, lse=Input((1, 2, 64)))
    lanes = limits.matrix_unit.lanes
    for name, case in [("attention", Case(**inputs)), ("attention_backward", backward)]:
        for kernel in matrix_kernels(name, case, limits):
            constants = kernel.constants
            assert constants["QUADS"] * 4 * lanes == constants["COLUMNS"] * constants["BLOCK"]
            assert constants["COLUMNS"] <= min(16, lanes)
            assert constants["COLUMNS"] * constants["SLICES"] >= 16
            assert constants["ACROSS"] <= min(32, lanes)
            assert constants["BANDS"] * 16 % constants["BLOCK"] == 0
            assert_aligned_in_any_order(kernel.tiling)
