"""The worker for shadegrad's side of the table. Its items are the cases, under fast precision."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

import shadegrad as sg
from shadegrad.core.cases import Case
from shadegrad.core.dtypes import as_dtype
from shadegrad.core.errors import DeviceError, LimitError
from shadegrad.core.launch import Shader, Stage
from shadegrad.core.planner import Target
from shadegrad.runtime.device import Device
from shadegrad.runtime.op import Op
from shadegrad.testing.arguments import plan_for

from ..cases import CASES, CONTEXT, KEY_HEADS, PROMPT, QUERY_HEADS, TOKENS, VOCABULARY, WIDTH
from ..children import Json
from . import figures
from .serving import Items, serve
from .stages import chosen_ops, compiled, launched, open_mock, stages_of

Call = Callable[[], object]


def _weights(name: str, count: int = WIDTH) -> sg.Tensor:
    dtype = as_dtype(name)
    if not dtype.quantized:
        return sg.zeros((count, WIDTH), dtype)
    return sg.from_blocks(np.zeros((count, dtype.nbytes(WIDTH)), np.uint8), dtype)


def _rows(width: int = WIDTH) -> sg.Tensor:
    return sg.zeros((TOKENS, width))


def _heads(head: int, queries: int, keys: int) -> list[sg.Tensor]:
    cache = [sg.zeros((1, KEY_HEADS, keys, head), "f16") for _ in range(2)]
    return [sg.zeros((1, QUERY_HEADS, queries, head)), *cache]


def _backward(head: int) -> Call:
    q, k, v = _heads(head, PROMPT, PROMPT)
    grad, out, lse = sg.zeros(q.shape), sg.zeros(q.shape), sg.zeros(q.shape[:-1])
    return partial(sg.attention_backward, grad, q, k, v, out, lse, causal=True)


def _fused_loss() -> Call:
    x, weights, targets = _rows().requires_grad_(), _weights("q6_k", VOCABULARY), sg.zeros(TOKENS, "i32")
    return lambda: sg.linear_cross_entropy(x, weights, targets).backward()


CALLS: dict[str, Callable[..., Call]] = {
    "linear": lambda dtype, tokens: partial(sg.linear, sg.zeros((tokens, WIDTH)), _weights(dtype)),
    "out_prod": lambda dtype: partial(sg.out_prod, _weights(dtype), _rows().mT),
    "prefill": lambda head: partial(sg.attention, *_heads(head, PROMPT, PROMPT), causal=True),
    "decode": lambda head: partial(sg.attention, *_heads(head, 1, CONTEXT)),
    "backward": _backward,
    "softmax": lambda: partial(sg.softmax, _rows()),
    "rms_norm": lambda: partial(sg.rms_norm, _rows(), sg.zeros(WIDTH)),
    "cross_entropy_backward": lambda: partial(
        sg.cross_entropy_backward, 1.0, _rows(VOCABULARY), sg.zeros(TOKENS, "i32")
    ),
    "geglu_backward": lambda: partial(sg.geglu_backward, _rows(), _rows(), _rows()),
    "linear_cross_entropy": _fused_loss,
}
"""Each makes the inputs, whose kernels do not count, and gives the call."""


def start(request: Json) -> tuple[Json, Items]:
    device, opening = open_mock()
    cases: dict[str, Callable[[], list[Stage]]]
    if request["ops"] or request["load"]:
        cases = {
            f"{op.name}({case})": partial(_planned, device, op, case)
            for op in chosen_ops(request)
            for case in list(op.perf_cases()) or op.cases()
        }
    else:
        cases = {name: partial(_called, device, name) for name in CASES}
    return opening, {
        name: partial(_measure, device, name, stages, request["keep"])
        for name, stages in cases.items()
        if re.search(request["pattern"], name)
    }


def _planned(device: Device, op: Op, case: Case) -> list[Stage]:
    return launched(plan_for(op, case, Target(device.limits, "fast")).stages)


def _called(device: Device, name: str) -> list[Stage]:
    function, arguments = CASES[name]
    device.synchronize()
    device.empty_pool()
    call = CALLS[function](*arguments)
    with sg.precision("fast"):
        return stages_of(device, call)


def _measure(device: Device, case: str, find: Callable[[], list[Stage]], folder: str | None) -> Json:
    try:
        stages = find()
    except LimitError:
        return {}
    work: dict[Shader, float] = {}
    groups: Counter[Shader] = Counter()
    for stage in stages:
        work[stage.shader] = work.get(stage.shader, 0) + stage.work
        groups[stage.shader] += sum(launch.groups for launch in stage.launches)
    kernels: dict[Shader, Json] = {}
    for shader, stage in {stage.shader: stage for stage in stages}.items():
        kernel = compiled(device, stage)
        if not (statistics := kernel.statistics):
            raise DeviceError("the driver reports no statistics")
        code = kernel.machine_code or ""
        figures.keep(folder, case, f"shadegrad-{len(kernels)}-{kernel.template}", code)
        kernels[shader] = figures.describe(kernel.template, statistics, code, groups[shader])
    if not kernels:
        return {}
    main = max(kernels, key=lambda shader: (figures.on_matrix_units(kernels[shader]), work[shader]))
    return figures.summarise(list(kernels.values()), kernels[main])


if __name__ == "__main__":
    serve(start)
