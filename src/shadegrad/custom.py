"""What it takes to add an op outside the package. docs/custom-kernels.md is the guide."""

from shadegrad.core.cases import Case, Draw, Input, integers, normal, uniform
from shadegrad.core.kernel import Kernel, Reduction, Tiling, read, scatter, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.shader import Shader
from shadegrad.runtime.op import Op, register

__all__ = [
    "Case",
    "Draw",
    "Input",
    "Kernel",
    "Op",
    "Planner",
    "Reduction",
    "Shader",
    "Tiling",
    "View",
    "integers",
    "normal",
    "read",
    "register",
    "scatter",
    "uniform",
    "update",
    "write",
]
