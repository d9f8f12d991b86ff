"""RMS normalisation and the rounding of its result to 8 bits, in one kernel: fused/norm_pack.wgsl.j2."""

from shadegrad.core.integers import ceil_div
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View, merge_axes
from shadegrad.ops.frames.matmul_streams import new_packed
from shadegrad.ops.frames.rows import LONGEST_RUN
from shadegrad.ops.norm import norm_parameters

NORM_PACK = "fused/norm_pack.wgsl.j2"


def norm_and_pack(planner: Planner, x: View, weight: View | None, eps: float, run: int) -> tuple[View, View]:
    """The normalised rows, and the same in 8 bits with a scale for each run. A workgroup takes a row."""
    limits, blocks, quads = planner.limits, x.shape[-1] // run, run // 4
    params, y = norm_parameters(x, weight, eps), planner.new(x.shape, x.dtype)
    values, words = new_packed(planner, x.shape, run)
    split = [x.unflatten(-1, blocks, run), y.unflatten(-1, blocks, run), words]
    source, result, words = (view.pad(3) for view in merge_axes(split, keep=2))
    operands = {
        "x": read(source, "... rows blocks items", vector=True),
        "y": write(result, "... rows blocks items", vector=True),
        "packed": write(words, "... rows blocks words"),
    }
    if weight:
        operands["weight"] = read(weight.unflatten(-1, blocks, run), "blocks items", vector=True)
    workgroup = 32 if limits.software else 256 if limits.invocations >= 256 else 128
    shuffled = min(limits.subgroup_size, 32) if planner.use_subgroups() else 1
    shared = {"exchange": ("vec4<f32>", workgroup // shuffled)} if workgroup > shuffled else {}
    kernel = Kernel(
        NORM_PACK,
        Tiling(workgroup, {"rows": 1}, shared),
        operands,
        Reduction(
            "blocks",
            lambda n: ceil_div(n * quads, workgroup) + ceil_div(n, workgroup) + 16,
            longest=LONGEST_RUN * workgroup // quads,
        ),
        constants={"quads": quads, "shuffled": shuffled},
        params=params,
        flops=12 * x.size,
        subgroups=shuffled > 1,
    )
    planner.add(kernel)
    return y, values
