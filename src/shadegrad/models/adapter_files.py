"""Reads and writes LoRA adapters, as the GGUF files that llama.cpp loads and as PEFT's folders."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path
from typing import cast

import numpy as np
from gguf import GGUFType, GGUFWriter, Keys, WriterState

from shadegrad.core.errors import ModelError
from shadegrad.core.files import replacing
from shadegrad.models import adapter_peft
from shadegrad.models.adapter_tensors import gather, projections
from shadegrad.models.files import first_bytes
from shadegrad.models.gguf_file import MAGIC, read_gguf
from shadegrad.models.lora import LoraWeights
from shadegrad.models.settings import Values
from shadegrad.models.source import Source


def read_adapter(path: Path, source: Source) -> LoraWeights:
    """A GGUF file, or a PEFT folder or either of its files, which must fit the model `source`."""
    path = Path(os.path.expanduser(path))
    try:
        if path.is_dir():
            return adapter_peft.read_peft(path, source)
        if not first_bytes(path).startswith(MAGIC):
            if path.name in (adapter_peft.CONFIG, adapter_peft.WEIGHTS, adapter_peft.PICKLE):
                return adapter_peft.read_peft(path.parent, source)
            raise ModelError(f"it is neither a GGUF file nor a PEFT folder with {adapter_peft.WEIGHTS}")
        return _read_gguf(path, source)
    except (ModelError, OSError) as error:
        raise ModelError(f"the adapter {path} cannot be used with {source.name}: {error}") from None


def _matrix_names(projection: str) -> tuple[str, str]:
    return f"{projection}.weight.lora_a", f"{projection}.weight.lora_b"


def _read_gguf(path: Path, source: Source) -> LoraWeights:
    file, architecture = read_gguf(path), source.settings.architecture.name
    keys = Values(file.values, path.name)
    if keys.get(Keys.General.TYPE, GGUFType.MODEL) == GGUFType.MODEL:
        raise ModelError("it is a model, not an adapter")
    keys.choice(Keys.General.TYPE, [GGUFType.ADAPTER])
    keys.choice(Keys.Adapter.TYPE, ["lora"])
    if keys.get(Keys.General.ARCHITECTURE) != architecture:
        keys.refuse(Keys.General.ARCHITECTURE, f"the base's is {architecture!r}")
    keys.refuse_set(["adapter.alora.invocation_tokens"])
    alpha = keys.number(Keys.Adapter.LORA_ALPHA, 0.0, least=0)
    names = {projection: _matrix_names(projection) for projection in projections(source)}
    # Without an alpha, or with 0, llama.cpp adds b @ a as it is.
    return gather(file.tensors, names, source, lambda _, rank: alpha or float(rank))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path} could not be written: {error.strerror or error}") from None


def write_gguf_adapter(weights: LoraWeights, source: Source, path: Path) -> None:
    """In f32. The file appears whole or not at all."""
    tensors = {
        name: np.ascontiguousarray(values, np.float32)
        for projection, pair in weights.matrices.items()
        for name, values in zip(_matrix_names(projection), pair, strict=True)
    }
    writer = GGUFWriter(None, source.settings.architecture.name)
    writer.add_type(GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, float(weights.alpha))
    for name, values in tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    with _writing(path), replacing(path) as file:
        writer.fout, writer.state = [cast(BufferedWriter, file)], WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in tensors.values():
            # The writer would use NumPy's `tofile`, which can overlook a full disk.
            writer.write_padding(file, file.tell())
            file.write(values.data)
        writer.write_padding(file, file.tell())


def write_peft_adapter(weights: LoraWeights, source: Source, folder: Path) -> None:
    """In f32, for the model as transformers loads it. Not for adapters of experts."""
    with _writing(folder):
        adapter_peft.write_peft(weights, source, folder)
