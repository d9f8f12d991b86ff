"""LayerNorm, forward and backward. docs/custom-kernels.md builds it step by step.

python examples/layer_norm.py
shadegrad test-ops --load examples/layer_norm.py
shadegrad test-ops grad --load examples/layer_norm.py
shadegrad fuzz --load examples/layer_norm.py
"""

import numpy as np

import shadegrad as sg
from shadegrad.custom import Case, Input, Kernel, Op, Reduction, Tiling, read, register, update, write

STATISTICS = """
{% from "include/team.wgsl.j2" import team_sum %}
{{ team_sum("workgroup_sum", "f32", WORKGROUP) }}
// The row's mean, and 1 over its standard deviation.
fn statistics(lane: u32, row: u32) -> vec2<f32> {
    var sum: f32 = 0.0;
    for (var col: u32 = lane; col < p.cols; col += WORKGROUP) {
        sum += load_x(row, col);
    }
    let mean: f32 = workgroup_sum(lane, sum) / f32(p.cols);
    var squares: f32 = 0.0;
    for (var col: u32 = lane; col < p.cols; col += WORKGROUP) {
        let centred: f32 = load_x(row, col) - mean;
        squares += centred * centred;
    }
    return vec2<f32>(mean, inverseSqrt(workgroup_sum(lane, squares) / f32(p.cols) + p.eps));
}"""

FORWARD = """
fn compute(lane: u32, tile: Tile) {
    let stats: vec2<f32> = statistics(lane, tile.rows);
    for (var col: u32 = lane; col < p.cols; col += WORKGROUP) {
        let normal: f32 = (load_x(tile.rows, col) - stats.x) * stats.y;
        store_y(tile.rows, col, normal * load_weight(col) + load_bias(col));
    }
}"""

BY_ROW = Tiling(64, tile={"rows": 1}, shared={"exchange": ("f32", 64)})
ALONG_ROW = Reduction("cols", steps=lambda cols: 4 * (cols // 64 + 10))


def normalise(x, eps):
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + eps)
    return (x - x.mean(-1, keepdims=True)) * rstd, rstd


class LayerNorm(Op):
    name = "my_layer_norm"

    def plan(self, planner, x, weight, bias, eps=1e-5):
        if x.ndim < 1 or not weight.shape == bias.shape == x.shape[-1:]:
            raise sg.ArgumentError(f"x is {x.shape}, so weight and bias must be {x.shape[-1:]}")
        y = planner.new(x.shape, x.dtype)
        operands = {
            "x": read(x.reshape((-1, x.shape[-1])), "rows cols"),
            "weight": read(weight, "cols"),
            "bias": read(bias, "cols"),
            "y": write(y.reshape((-1, x.shape[-1])), "rows cols"),
        }
        planner.add(Kernel(STATISTICS + FORWARD, BY_ROW, operands, ALONG_ROW, params={"eps": float(eps)}))
        return y

    def reference(self, x, weight, bias, eps=1e-5):
        return normalise(x, eps)[0] * weight + bias

    def gradient(self, grad, x, weight, bias, eps=1e-5):
        dx, dweight, dbias = layer_norm_backward(grad, x, weight, eps=eps)
        return {"x": dx, "weight": dweight, "bias": dbias}

    def cases(self):
        yield Case(x=Input((5, 1000)), weight=Input((1000,)), bias=Input((1000,)))
        yield Case(x=Input((2, 3, 9), layout="transposed"), weight=Input((9,)), bias=Input((9,)), eps=0.1)


INPUT_GRADIENT = """
fn compute(lane: u32, tile: Tile) {
    let row: u32 = tile.rows;
    let stats: vec2<f32> = statistics(lane, row);
    var sums: vec2<f32> = vec2<f32>(0.0);
    for (var col: u32 = lane; col < p.cols; col += WORKGROUP) {
        let normal: f32 = (load_x(row, col) - stats.x) * stats.y;
        sums += load_grad(row, col) * load_weight(col) * vec2<f32>(1.0, normal);
    }
    let shift: f32 = workgroup_sum(lane, sums.x) / f32(p.cols);
    let slope: f32 = workgroup_sum(lane, sums.y) / f32(p.cols);
    for (var col: u32 = lane; col < p.cols; col += WORKGROUP) {
        let normal: f32 = (load_x(row, col) - stats.x) * stats.y;
        store_dx(row, col, (load_grad(row, col) * load_weight(col) - shift - normal * slope) * stats.y);
    }
    if (lane < 2u) {
        store_stats(row, lane, select(stats.x, stats.y, lane == 1u));
    }
}"""

WEIGHT_GRADIENTS = """
fn compute(lane: u32, tile: Tile) {
    let col: u32 = tile.cols + lane;
    if (col < p.cols) {
        var sums: vec2<f32> = vec2<f32>(0.0);
        for (var row: u32 = 0u; row < p.rows; row++) {
            let normal: f32 = (load_x(row, col) - load_stats(row, 0u)) * load_stats(row, 1u);
            sums += load_grad(row, col) * vec2<f32>(normal, 1.0);
        }
        if (p.resume != 0u) {
            sums += vec2<f32>(load_dweight(col), load_dbias(col));
        }
        store_dweight(col, sums.x);
        store_dbias(col, sums.y);
    }
}"""


class LayerNormBackward(Op):
    name = "my_layer_norm_backward"

    def plan(self, planner, grad, x, weight, eps=1e-5):
        flat = (-1, x.shape[-1])
        dx, dweight, dbias = planner.new(x.shape), planner.new(weight.shape), planner.new(weight.shape)
        both = {"grad": read(grad.reshape(flat), "rows cols"), "x": read(x.reshape(flat), "rows cols")}
        stats = planner.new((x.reshape(flat).shape[0], 2))
        by_row = both | {
            "weight": read(weight, "cols"),
            "dx": write(dx.reshape(flat), "rows cols"),
            "stats": write(stats, "rows pair"),
        }
        by_column = both | {
            "stats": read(stats, "rows pair"),
            "dweight": update(dweight, "cols"),
            "dbias": update(dbias, "cols"),
        }
        down_column = Reduction("rows", steps=lambda rows: rows + 1, longest=16384)
        planner.add(
            Kernel(STATISTICS + INPUT_GRADIENT, BY_ROW, by_row, ALONG_ROW, params={"eps": float(eps)}),
            Kernel(WEIGHT_GRADIENTS, Tiling(64, tile={"cols": 64}), by_column, down_column),
        )
        return dx, dweight, dbias

    def reference(self, grad, x, weight, eps=1e-5):
        normal, rstd = normalise(x, eps)
        scaled, rows = grad * weight, tuple(range(x.ndim - 1))
        shift, slope = scaled.mean(-1, keepdims=True), (scaled * normal).mean(-1, keepdims=True)
        return (scaled - shift - normal * slope) * rstd, (grad * normal).sum(rows), grad.sum(rows)

    def draw(self, draw):
        shape = (*draw.batch(), draw.length("rows", 40, huge=1 << 20), draw.length("cols", 300, least=3))
        return Case(
            grad=draw.tensor("grad", shape),
            x=draw.tensor("x", shape),
            weight=draw.tensor("weight", shape[-1:]),
        )


layer_norm = register(LayerNorm())
layer_norm_backward = register(LayerNormBackward())

if __name__ == "__main__":
    x = sg.tensor([[1.0, 3.0], [7.0, 2.0], [0.0, 4.0]])
    weight, bias = sg.ones(2).requires_grad_(), sg.zeros(2).requires_grad_()
    layer_norm(x, weight, bias).sum().backward()
    print(weight.grad.numpy().round(3), bias.grad.numpy())
