"""Two shaders, each under a host with a wrong grid and under a corrected one.

shadegrad fuzz --load examples/grid_bugs/ops.py -o scale_bug,row_sums_bug    # fails
shadegrad fuzz --load examples/grid_bugs/ops.py -o scale,row_sums            # passes
"""

from pathlib import Path

from shadegrad.custom import Case, Input, Op, Shader, register

SCALE = Shader(Path(__file__).with_name("scale.comp"))
ROW_SUMS = Shader(Path(__file__).with_name("row_sums.wgsl"))


class Scale(Op):
    name = "scale"

    def groups(self, n):
        return (n + 63) // 64

    def plan(self, planner, x):
        y = planner.new(x.shape, x.dtype)
        planner.add(SCALE.dispatch(x, y, groups=self.groups(x.size), n=x.size, s=2.0))
        return y

    def reference(self, x):
        return 2 * x

    def draw(self, draw):
        return Case(x=Input((draw.length("n", 1000),)))


class ScaleBug(Scale):
    name = "scale_bug"

    def groups(self, n):
        return n + 63 // 64


class RowSums(Op):
    name = "row_sums"

    def groups(self, rows):
        return rows

    def plan(self, planner, x):
        rows, cols = x.shape
        sums = planner.new((rows,))
        planner.add(ROW_SUMS.dispatch(x, sums, groups=self.groups(rows), cols=cols))
        return sums

    def reference(self, x):
        return x.sum(-1)

    def draw(self, draw):
        return Case(x=Input((draw.length("rows", 600), draw.length("cols", 200, least=1))))


class RowSumsBug(RowSums):
    name = "row_sums_bug"

    def groups(self, rows):
        return (rows + 511) // 512


for op in (Scale(), ScaleBug(), RowSums(), RowSumsBug()):
    register(op)
