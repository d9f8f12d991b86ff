"""One small op, registered once for each mistake that the fuzzer must catch."""

from pathlib import Path

from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, register, update, write

FAULTS = """none wrong_output wrong_tensor load_guard store_guard double_write value long_loop
    neighbours_state barrier barrier_before_reuse barrier_after_broadcast"""


class Transpose(Op):
    def __init__(self, fault):
        self.name, self.fault = f"fault_{fault}", fault

    def plan(self, planner, x, gains):
        fault = self.fault
        y = stored = planner.new(x.shape[::-1])
        if fault == "wrong_output":
            x, stored = x.index(slice(gains.size)), y.index((..., slice(gains.size)))
        store = update if fault == "neighbours_state" else write
        planner.add(
            Kernel(
                Path(__file__).with_suffix(".wgsl.j2"),
                Tiling(64, {"rows": 8, "cols": 8}, {"square": ("f32", 64)}),
                {"x": read(x, "rows cols"), "gains": read(gains, "cols"), "y": store(stored, "cols rows")},
                Reduction("cols", lambda cols: 5) if fault == "long_loop" else None,
                constants={"fault": fault},
                params={"gain_count": gains.size},
            )
        )
        return y

    def reference(self, x, gains):
        return (x * gains).T

    def _case(self, rows, cols):
        return Case(x=Input((rows, cols)), gains=Input((cols,)))

    def cases(self):
        yield self._case(20, 9)

    def draw(self, draw):
        return self._case(draw.length("rows", 100), draw.length("cols", 100))


for each in FAULTS.split():
    register(Transpose(each))
