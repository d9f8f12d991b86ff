"""A first kernel. Its test cases are worked out from `plan`.

python examples/softsign.py
shadegrad test-ops --load examples/softsign.py
shadegrad fuzz --load examples/softsign.py
"""

import numpy as np

from shadegrad.custom import Kernel, Op, Tiling, read, register, write

SOFTSIGN = """
fn compute(lane: u32, tile: Tile) {
    let i: u32 = tile.cols + lane;
    if (i < p.cols) { store_y(i, load_x(i) / (p.knee + abs(load_x(i)))); }
}"""


class Softsign(Op):
    name = "softsign"

    def plan(self, planner, x, knee=1.0):
        y = planner.new(x.shape, x.dtype)
        operands = {"x": read(x, "... cols"), "y": write(y, "... cols")}
        planner.add(Kernel(SOFTSIGN, Tiling(64, tile={"cols": 64}), operands, params={"knee": float(knee)}))
        return y

    def reference(self, x, knee=1.0):
        return x / (knee + abs(x))


softsign = register(Softsign())

if __name__ == "__main__":
    print(softsign(np.array([1.0, -3.0])).numpy())
