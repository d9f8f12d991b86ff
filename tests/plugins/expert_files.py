"""Tiny mixtures of experts, in each of the ways that files store them."""

import numpy as np

from shadegrad.core.dtypes import F32
from shadegrad.models import write_gguf
from shadegrad.models.formats.gguf_reader import read_gguf
from shadegrad.models.formats.gguf_writer import write_file
from shadegrad.models.formats.tensors import Stored

QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
DENSE_LAYER = {"mlp_only_layers": [0]}


def one_by_one(tensors):
    """From a folder's stacked experts to a Linear for each."""
    result = {name: values for name, values in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        module, _, stack = name.rpartition(".")
        linears = stack.split("_")[:-1]
        for index, expert in enumerate(tensors[name]):
            for linear, rows in zip(linears, np.split(expert, len(linears)), strict=True):
                result[f"{module}.{index}.{linear}_proj.weight"] = rows
    return result


def fused_gguf(model, folder):
    """A file with `ffn_gate_up_exps` in place of the experts' gate and up."""
    file = read_gguf(write_gguf(model, folder / "apart.gguf", "f32", progress=False).path)
    tensors = dict(file.tensors)
    for gate in [name for name in tensors if "ffn_gate_exps" in name]:
        both = np.concatenate([tensors.pop(name).read() for name in (gate, gate.replace("gate", "up"))], 1)
        tensors[gate.replace("gate", "gate_up")] = Stored(F32, both.shape, both.copy)
    architecture, types = file.values["general.architecture"], dict.fromkeys(tensors, F32)
    write_file(folder / "fused.gguf", architecture, file.fields, tensors, types, model="the model")
    return folder / "fused.gguf"
