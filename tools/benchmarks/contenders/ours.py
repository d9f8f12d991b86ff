"""shadegrad, through its public interface."""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from typing import Any

import shadegrad as sg
from shadegrad.runtime.registry import OPS

from .. import row_ops
from .. import workloads as w
from ..contender import MissingError, Prepared
from ..data import Array, Blocks, Inputs
from ..device import PhysicalDevice

CALLS: dict[str, Callable[..., Any]] = {
    "copy": sg.Tensor.clone,
    "cross_entropy": partial(sg.cross_entropy, reduction="none"),
    "cross_entropy_backward": partial(sg.cross_entropy_backward, 1.0),
    "rms_norm_backward": lambda grad, x: sg.rms_norm_backward(grad, x)[0],
    "geglu_erf": partial(sg.geglu, approximate="none"),
    "geglu_quick": partial(sg.geglu, approximate="quick"),
    "write_cache": lambda cache, x, places: sg.write_cache(cache[None, None], x[None, None], places[:1]),
    **{name: partial(getattr(sg, name), axis=-1) for name in ("sum", "mean", "argmax")},
    "top_k": lambda x: sg.top_k(x, row_ops.TOP)[1],
    "astype_f16": lambda x: x.astype("f16"),
    "concatenate": lambda x, y: sg.concatenate([x, y], -1),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "scale": lambda x: x * 2.5,
    "square": lambda x: x**2,
    "clip": lambda x: sg.clip(x, -1, 1),
    "out_prod": lambda x, weight: sg.out_prod(weight, x),
}
"""Any other op is the function of that name, on the inputs in order."""


class Shadegrad:
    def __init__(self, device: PhysicalDevice, backend: str) -> None:
        specs = [
            found.spec for found in sg.devices() if found.backend == backend and device.name in found.name
        ]
        if not specs:
            raise MissingError(f"`shadegrad devices` lists no {device.name} for {backend}")
        self.device = sg.device(specs[0])
        self.version = f"shadegrad {sg.__version__} on {self.device.spec}, untuned"
        if backend == "webgpu":
            self.version += f", wgpu {metadata.version('wgpu')}"

    def spec_and_ops(self) -> tuple[str, list[str]]:
        return self.device.spec, list(OPS)

    def prepare(
        self, workload: w.Workload, inputs: Inputs, copies: int, cleanup: ExitStack
    ) -> list[Prepared]:
        cleanup.callback(self.device.empty_pool)
        cleanup.enter_context(sg.precision("fast"))
        if workload.inference:
            cleanup.enter_context(sg.no_grad())
        first = {name: self._upload(array) for name, array in inputs.items()}
        sets = [first, *({name: tensor.clone() for name, tensor in first.items()} for _ in range(copies - 1))]
        calls = [self._bind(workload, tensors) for tensors in sets]
        self.device.synchronize()
        if not copies:
            return [Prepared(calls[0], self.device.synchronize, _read)]
        # Every result is returned, so that no two share memory.
        plan = sg.capture(lambda: [call() for call in calls])
        return [Prepared(plan, self.device.synchronize, lambda results: _read(results[-1]))]

    def memory(self, work: Prepared) -> tuple[int, int]:
        """Bytes in use before one call, and at its peak."""
        work.wait()
        self.device.reset_peak_memory()
        before = self.device.memory().in_use
        work.launch()
        work.wait()
        return before, self.device.memory().peak

    def _upload(self, array: Array | Blocks) -> sg.Tensor:
        if isinstance(array, Blocks):
            return sg.from_blocks(array.data, array.dtype, device=self.device)
        return sg.tensor(array, device=self.device)

    def _bind(self, workload: w.Workload, tensors: dict[str, sg.Tensor]) -> Callable[[], Any]:
        match workload:
            case w.AttentionShape():
                return self._bind_attention(workload, tensors)
            case w.Chain():
                chain = partial(functools.reduce, operator.add, [tensors["step"]] * workload.length)
                return partial(sg.capture(chain, tensors["x"]), tensors["x"])
            case row_ops.Rows(op="rope" | "rope_backward"):
                frequencies = self._upload(sg.rope_frequencies(row_ops.HEAD, row_ops.ROPE_BASE))
                return partial(
                    getattr(sg, workload.op), tensors["heads"][None], tensors["positions"], frequencies
                )
            case row_ops.Rows(op="adamw"):
                return _bind_adamw(tensors["x"].requires_grad_(), tensors["grad"])
        return partial(CALLS.get(workload.op) or getattr(sg, workload.op), *tensors.values())

    def _bind_attention(self, shape: w.AttentionShape, tensors: dict[str, Any]) -> Callable[[], Any]:
        qkv = tensors["q"], tensors["k"], tensors["v"]
        options = {"sinks": tensors.get("sinks")}
        if shape.mask_tensor:
            options["mask"] = self._upload(shape.mask().copy())
        else:
            options |= {"causal": shape.causal, "window": shape.window}
        if isinstance(shape, w.Attention):
            return partial(sg.attention, *qkv, **options)
        out, lse = sg.attention(*qkv, return_lse=True, **options)
        return lambda: sg.attention_backward(tensors["grad"], *qkv, out, lse, **options)[:3]


def _bind_adamw(weight: sg.Tensor, grad: sg.Tensor) -> Callable[[], sg.Tensor]:
    weight.grad = grad
    optimiser = sg.optim.AdamW([weight], row_ops.LR, row_ops.BETAS, row_ops.EPS, row_ops.DECAY)

    def step() -> sg.Tensor:
        optimiser.step()
        return weight.detach()

    return step


def _read(result: Any) -> list[Array]:
    return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]
