"""PyTorch on CUDA: what the same GPU does with its maker's own libraries."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch.nn import functional

from .. import workloads as w
from ..contender import MissingError, Prepared, UnsupportedError
from ..data import Array, Inputs
from ..device import PhysicalDevice
from ..row_ops import Rows


def same_device(device: PhysicalDevice) -> tuple[torch.device, str]:
    """PyTorch's name for the processor that Vulkan runs on, and words for the report."""
    if device.kind == "software":
        return torch.device("cpu"), "the CPU, which stands in for CUDA"
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if device.name not in names:
        raise MissingError(f"PyTorch {torch.__version__} has no CUDA device named {device.name}")
    torch.cuda.set_device(names.index(device.name))
    return torch.device("cuda", names.index(device.name)), f"CUDA {torch.version.cuda}"


class PyTorch:
    def __init__(self, device: PhysicalDevice) -> None:
        self._device, where = same_device(device)
        self.version = f"PyTorch {torch.__version__} on {where}"

    def prepare(
        self, workload: w.Workload, inputs: Inputs, copies: int, cleanup: ExitStack
    ) -> list[Prepared]:
        cleanup.callback(torch.cuda.empty_cache)
        call = function_for(workload)
        first = [torch.from_numpy(array).to(self._device) for array in inputs.values()]
        sets = [first, *([tensor.clone() for tensor in first] for _ in range(copies - 1))]
        if self._device.type == "cpu":
            return [Prepared(lambda: [call(*tensors) for tensors in sets], lambda: None, _read)]
        # The libraries set themselves up in their first call, which a graph cannot hold.
        call(*first)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [call(*tensors) for tensors in sets]

        def launch() -> tuple[list, list]:
            graph.replay()
            # A graph does not keep its tensors alive; this closure does.
            return sets, results

        return [Prepared(launch, torch.cuda.synchronize, lambda _: _read(results))]


def _read(results: list[torch.Tensor]) -> list[Array]:
    return [results[-1].cpu().numpy()]


def function_for(workload: w.Workload) -> Callable[..., torch.Tensor]:
    match workload:
        # is_causal aligns to the first key, which is the same only for a square.
        case w.Attention(activation="f16", window=None, sinks=False) if (
            not workload.causal or workload.queries == workload.keys
        ):
            return partial(
                functional.scaled_dot_product_attention, is_causal=workload.causal, enable_gqa=True
            )
        case w.Matmul(dtype="f16", activation="f16"):
            return torch.matmul
        case w.Linear(dtype="f16", activation="f16"):
            return functional.linear
        case Rows(op="copy"):
            return torch.clone
    raise UnsupportedError("no call is written for it")
