"""shadegrad, through its public interface."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

import shadegrad as sg

from ..bootstrap.process import ROOT
from . import workloads as w
from .contender import MissingError, Prepared
from .device import PhysicalDevice


class Shadegrad:
    def __init__(self, device: PhysicalDevice, backend: str) -> None:
        specs = [
            found.spec for found in sg.devices() if found.backend == backend and device.name in found.name
        ]
        if not specs:
            raise MissingError(f"`shadegrad devices` lists no {device.name} for {backend}")
        self.device = sg.device(specs[0])
        # From the file, since the checkout may be on PYTHONPATH without being installed.
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        self.version = f"shadegrad {project['version']} on {self.device.spec}"
        if backend == "webgpu":
            self.version += f", wgpu {metadata.version('wgpu')}"

    def prepare(self, workload: w.Workload, inputs: w.Inputs) -> Iterator[Prepared]:
        with sg.precision("fast"):
            launch = self._bind(workload, inputs)
            self.device.synchronize()
            yield Prepared(launch, self.device.synchronize, _read)

    def memory(self, work: Prepared) -> tuple[int, int]:
        """Bytes in use before one call, and at its peak."""
        work.wait()
        self.device.reset_peak_memory()
        before = self.device.memory().in_use
        work.launch()
        work.wait()
        return before, self.device.memory().peak

    def _bind(self, workload: w.Workload, inputs: w.Inputs) -> Callable[[], Any]:
        tensors = {
            name: sg.from_blocks(array, workload.dtype, device=self.device)
            if isinstance(workload, w.Product) and name == "weight" and workload.dtype != "f32"
            else sg.tensor(array, device=self.device)
            for name, array in inputs.items()
        }
        match workload:
            case w.AttentionShape():
                return self._bind_attention(workload, tensors)
            case w.Softmax():
                return partial(sg.softmax, tensors["x"])
            case w.CrossEntropyBackward():
                return partial(sg.cross_entropy_backward, 1.0, tensors["logits"], tensors["labels"])
            case w.Geglu():
                return partial(sg.geglu, tensors["gate"], tensors["up"])
            case w.GegluBackward():
                return partial(sg.geglu_backward, tensors["grad"], tensors["gate"], tensors["up"])
            case w.Matmul():
                return partial(sg.matmul, tensors["x"], tensors["weight"])
            case w.OutProd():
                return partial(sg.out_prod, tensors["weight"], tensors["x"])
            case w.Linear():
                return partial(sg.linear, tensors["x"], tensors["weight"])
        raise TypeError(f"no op for {workload.name}")

    def _bind_attention(self, shape: w.AttentionShape, tensors: dict[str, Any]) -> Callable[[], Any]:
        qkv = tensors["q"], tensors["k"], tensors["v"]
        options = {"sinks": tensors.get("sinks")}
        if shape.mask_tensor:
            options["mask"] = sg.tensor(shape.visible(), device=self.device)
        else:
            options |= {"causal": shape.causal, "window": shape.window}
        if isinstance(shape, w.Attention):
            return partial(sg.attention, *qkv, **options)
        out, lse = sg.attention(*qkv, return_lse=True, **options)
        return lambda: sg.attention_backward(tensors["grad"], *qkv, out, lse, **options)[:3]


def _read(result: Any) -> list[w.Array]:
    return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]
