"""PyTorch on CUDA: what the same GPU does with its maker's own libraries."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from . import workloads as w
from .contender import MissingError, Prepared, UnsupportedError
from .device import PhysicalDevice


class PyTorch:
    def __init__(self, device: PhysicalDevice) -> None:
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        if device.name not in names:
            raise MissingError(f"PyTorch {torch.__version__} has no CUDA device named {device.name}")
        torch.cuda.set_device(names.index(device.name))
        # The others may round to reach the matrix units too.
        torch.set_float32_matmul_precision("high")
        self.version = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}, TF32 allowed"

    def prepare(self, workload: w.Workload, inputs: w.Inputs) -> Iterator[Prepared]:
        launch, note = bind(workload, {name: torch.tensor(array).cuda() for name, array in inputs.items()})
        yield Prepared(launch, torch.cuda.synchronize, lambda out: [out.cpu().numpy()], note)


def bind(workload: w.Workload, tensors: dict[str, torch.Tensor]) -> tuple[Callable[[], torch.Tensor], str]:
    match workload:
        case w.Attention():
            return _attention(workload, tensors), "all in float16"
        case w.Softmax():
            return partial(torch.softmax, tensors["x"], -1), ""
        case w.CrossEntropyBackward(rows=rows):
            return lambda: tensors["logits"].softmax(-1).sub_(tensors["labels"]).div_(rows), "three ops"
        case w.Geglu():
            return lambda: functional.gelu(tensors["gate"], approximate="tanh").mul_(tensors["up"]), "two ops"
        case w.Matmul():
            return partial(torch.matmul, tensors["x"], tensors["weight"]), ""
        case w.OutProd(dtype="f32"):
            return partial(torch.matmul, tensors["x"].mT, tensors["weight"]), ""
        case w.Product():
            raise UnsupportedError("it has no ggml block types")
    raise UnsupportedError("no call is written for it")


def _attention(shape: w.Attention, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    q, k, v = (tensors[name].half() for name in "qkv")
    attend = functional.scaled_dot_product_attention
    # is_causal aligns to the first key, which is the same only for a square.
    if not shape.window and not shape.sinks and (not shape.causal or shape.queries == shape.keys):
        return partial(attend, q, k, v, is_causal=shape.causal, enable_gqa=True)
    bias = torch.tensor(np.where(shape.visible(), 0, -np.inf)).to(q).expand(1, shape.heads, -1, -1)
    if shape.sinks:
        # A sink is one more key, all zeros, whose bias is the sink's logit.
        k, v = (functional.pad(array, (0, 0, 0, 1)) for array in (k, v))
        bias = torch.cat(
            [bias, tensors["sinks"].to(q).view(1, -1, 1, 1).expand(-1, -1, shape.queries, 1)], -1
        )
    # The fused kernel that takes a bias does not take grouped heads.
    k, v = (array.repeat_interleave(shape.heads // shape.kv_heads, 1) for array in (k, v))
    return partial(attend, q, k, v, bias)
