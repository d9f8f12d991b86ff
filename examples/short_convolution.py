"""A causal convolution of each channel along time, which shows how a read declares its reach.

python examples/short_convolution.py
shadegrad test-ops --load examples/short_convolution.py
shadegrad fuzz --load examples/short_convolution.py
"""

import numpy as np

from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, register, update, write

CONVOLVE = """
fn compute(lane: u32, tile: Tile) {
    let t: u32 = tile.time + lane;
    if (t < p.time) {
        var sum: f32 = 0.0;
        for (var lag: u32 = 0u; lag < p.lags; lag++) {
            sum += load_w(lag, tile.channels) * load_x(t {{ "+" if AHEAD else "-" }} lag, tile.channels);
        }
        store_y(t, tile.channels, sum);
    }
}"""

CORRELATE = """
fn compute(lane: u32, tile: Tile) {
    let channel: u32 = tile.channels + lane;
    if (channel < p.channels) {
        var sum: f32 = 0.0;
        for (var t: u32 = 0u; t < p.time; t++) {
            sum += load_dy(t, channel) * load_x(t - tile.lags, channel);
        }
        store_dw(tile.lags, channel, sum + select(0.0, load_dw(tile.lags, channel), p.resume != 0u));
    }
}"""


def delayed(x, lag):
    return np.pad(x, ((lag, 0), (0, 0)))[: len(x)]


class Convolve(Op):
    """y[t] = sum(w[lag] * x[t - lag]), or with `ahead`, of x[t + lag]."""

    name = "short_convolution"

    def plan(self, planner, x, w, ahead=False):
        y, far = planner.new(x.shape), max(w.shape[0] - 1, 0)
        operands = {
            "x": read(x, "time channels", reach={"time": (0, far) if ahead else (far, 0)}),
            "w": read(w, "lags channels"),
            "y": write(y, "time channels"),
        }
        tiling = Tiling(64, tile={"time": 64, "channels": 1})
        planner.add(Kernel(CONVOLVE, tiling, operands, constants={"AHEAD": ahead}))
        return y

    def reference(self, x, w, ahead=False):
        order = slice(None, None, -1 if ahead else 1)
        return sum(w[lag] * delayed(x[order], lag) for lag in range(len(w)))[order]

    def gradient(self, grad, x, w, ahead=False):
        # Looking ahead in x is looking back in the gradient.
        late, early = (x, grad) if ahead else (grad, x)
        return {"x": convolve(grad, w, ahead=not ahead), "w": correlate(late, early, lags=w.shape[0])}

    def cases(self):
        yield Case(x=Input((130, 5)), w=Input((4, 5)))
        yield Case(x=Input((9, 2), layout="reversed"), w=Input((3, 2)), ahead=True)


class Correlate(Op):
    """dw[lag] = the sum over t of dy[t] * x[t - lag]."""

    name = "short_correlation"

    def plan(self, planner, dy, x, lags=4):
        dw = planner.new((lags, x.shape[-1]))
        operands = {
            "dy": read(dy, "time channels"),
            "x": read(x, "time channels", reach={"time": (max(lags - 1, 0), 0)}),
            "dw": update(dw, "lags channels"),
        }
        over_time = Reduction("time", steps=lambda time: time + 1, longest=16384)
        planner.add(Kernel(CORRELATE, Tiling(64, tile={"lags": 1, "channels": 64}), operands, over_time))
        return dw

    def reference(self, dy, x, lags=4):
        return np.stack([(dy * delayed(x, lag)).sum(0) for lag in range(lags)])


convolve, correlate = register(Convolve()), register(Correlate())

if __name__ == "__main__":
    print(convolve(np.arange(5.0)[:, None], np.ones((3, 1))).numpy().ravel())
