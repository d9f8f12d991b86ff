"""A kernel from outside the package: scales each row to unit length.

python examples/l2_normalize.py
shadegrad test-ops --load examples/l2_normalize.py
shadegrad fuzz --load examples/l2_normalize.py
shadegrad tune --load examples/l2_normalize.py
"""

from pathlib import Path

import numpy as np

import shadegrad as sg
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, register, write


class L2Normalize(Op):
    name = "l2_normalize"

    def plan(self, planner, x, eps=1e-12):
        if x.ndim < 2:
            raise sg.ArgumentError(f"x has shape {x.shape}; it must be [..., rows, columns]")
        # The first option holds until `shadegrad tune` finds a faster one.
        rows = "long" if x.shape[-1] > 1024 else "short"
        lanes = planner.choose(f"l2_normalize {rows}", {"64 lanes": 64, "32 lanes": 32, "128 lanes": 128})
        y = planner.new(x.shape, x.dtype)
        planner.add(
            Kernel(
                Path(__file__).with_name("l2_normalize.wgsl.j2"),
                Tiling(lanes, tile={"rows": 1}, shared={"exchange": ("f32", lanes)}),
                {"x": read(x, "... rows cols"), "y": write(y, "... rows cols")},
                Reduction("cols", steps=lambda cols: 2 * cols // lanes + 12),
                params={"eps": float(eps)},
                flops=3 * x.size,
            )
        )
        return y

    def reference(self, x, eps=1e-12):
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + eps)

    def cases(self):
        yield Case(x=Input((5, 1000)))
        yield Case(x=Input((2, 3, 65), "f16", layout="transposed"), eps=0.1)

    def tuning_cases(self):
        yield Case(x=Input((1024, 512)))
        yield Case(x=Input((64, 8192)))

    def draw(self, draw):
        shape = (*draw.batch(), draw.length("rows", 40, huge=1 << 24), draw.length("cols", 300))
        return Case(x=draw.tensor("x", shape))


L2_NORMALIZE = register(L2Normalize())

if __name__ == "__main__":
    print(L2_NORMALIZE.run({"x": np.array([[3.0, 4.0]])}).numpy())
