"""Writes a model as a GGUF file that llama.cpp runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from io import BufferedWriter
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter, LlamaFileType, WriterState

from shadegrad.core.dtypes import F32, FLOATS, WRITABLE, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.core.files import replacing
from shadegrad.models import gguf_model, tokenizer
from shadegrad.models.architectures import gguf_name, part_of
from shadegrad.models.description import Stored, Tensors
from shadegrad.models.gguf_file import GGML_TYPES, Field
from shadegrad.models.settings import RopeSettings
from shadegrad.models.source import Source, open_model
from shadegrad.models.weights import byte_sizes, choose_types, converted
from shadegrad.ops import checks

TYPES = (*WRITABLE, *FLOATS)
_FILE_TYPES = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}
_VALUE_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
_OF_THE_CONTAINER = ("split.", "general.alignment", "general.architecture")


class Written(NamedTuple):
    path: Path
    nbytes: int
    notes: tuple[str, ...]
    """Where the file, or llama.cpp's reading of it, departs from the model."""


def as_field(value: Any) -> Field:
    if isinstance(value, list):
        return value, GGUFValueType.ARRAY, _VALUE_TYPES[type(value[0])]
    return value, _VALUE_TYPES[type(value)], None


def _scaled(stored: Stored, factor: float) -> Stored:
    return Stored(F32, stored.shape, lambda: stored.read().astype(np.float32) * factor)


def _translate(source: Source) -> tuple[dict[str, Any], dict[str, Stored], list[str]]:
    """The keys and tensors of the file, and notes. What the usual keys lose is found by reading them back."""
    settings, name, notes = source.settings, source.settings.architecture.name, []
    keys = gguf_model.settings_keys(settings)
    tensors = {gguf_name(name, ours): stored for ours, stored in source.tensors.items()}
    if settings.experts:
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if settings.rope.divisors:
        divisors = np.array(settings.rope.divisors, np.float32)
        tensors[gguf_model.ROPE_DIVISORS] = Stored(F32, divisors.shape, lambda: divisors)
    kept = gguf_model.read_settings(keys, tensors, source.name)
    if kept.biases != settings.biases:
        raise ModelError(f"{source.name} cannot be written: its biases are not those of llama.cpp's {name}")
    if name == "qwen2" and settings.heads * settings.head_size != settings.width:
        raise ModelError(
            f"{source.name} cannot be written: llama.cpp's qwen2 needs heads that fill the width"
        )
    for ours, theirs in ((settings.rope, kept.rope), (settings.window_rope, kept.window_rope)):
        if replace(ours, round_ends=True) != theirs:
            raise ModelError(f"{source.name} cannot be written: llama.cpp's {name} lacks its rope scaling")
    if not settings.rope.round_ends:
        notes.append(
            "GGUF rounds the ends of YaRN's ramp, which this model does not, so logits differ a little"
        )
    if settings.rope.betas != RopeSettings.betas:
        notes.append(
            "llama.cpp needs --yarn-beta-fast {:g} --yarn-beta-slow {:g}".format(*settings.rope.betas)
        )
    if kept.attention_scale != settings.attention_scale:
        # Only Gemma sets its own, and there the last step that makes a query is a product with this weight.
        ratio = settings.attention_scale / kept.attention_scale
        tensors |= {
            key: _scaled(each, ratio) for key, each in tensors.items() if part_of(key) == "attn_q_norm"
        }
    if kept.windows != settings.windows:
        keys[gguf_model.OWN_WINDOWS] = list(settings.windows)
        notes.append(
            "shadegrad keeps this model's sliding windows, but llama.cpp does not, "
            f"so its results differ after {max(settings.windows)} tokens"
        )
    if kept.activation_limit != settings.activation_limit:
        keys[gguf_model.OWN_LIMIT] = settings.activation_limit
        notes.append(
            f"shadegrad keeps this model's swiglu_limit, but llama.cpp uses {kept.activation_limit:g}"
        )
    return keys, tensors, notes


def check_output(output: Path, inputs: tuple[Path, ...] = ()) -> None:
    if output.exists() and not output.is_file():
        raise ArgumentError(f"the output {output} is not a file; give a name such as model.gguf")
    if not output.parent.is_dir():
        raise ArgumentError(f"the output's folder {output.parent} does not exist")
    if output.exists() and any(each.exists() and output.samefile(each) for each in inputs):
        raise ArgumentError(f"the output {output} is part of the model that is read; give another name")


def write_file(
    output: Path,
    architecture: str,
    fields: Mapping[str, Field],
    tensors: Tensors,
    types: Mapping[str, DType],
    *,
    model: str,
    progress: bool = False,
) -> None:
    """The file appears whole or not at all. `model` is what messages call the tensors' owner."""
    writer = GGUFWriter(None, architecture)
    for key, (value, kind, item) in fields.items():
        # The writer refuses an empty array, which says no more than a missing key.
        if not key.startswith(_OF_THE_CONTAINER) and value != []:
            writer.add_key_value(key, value, kind, item)
    for name, size in byte_sizes(tensors, types).items():
        writer.add_tensor_info(name, tensors[name].shape, F32.numpy, size, GGML_TYPES[types[name]])
    pieces = converted(model, tensors, types, "Writing", progress)
    with writing(output), replacing(output) as file, closing(pieces):
        writer.fout, writer.state = [cast(BufferedWriter, file)], WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, data in pieces:
            # The writer would use NumPy's `tofile`, which can overlook a full disk.
            writer.write_padding(file, file.tell())
            file.write(data.data)
        writer.write_padding(file, file.tell())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path} could not be written: {error.strerror or error}") from None


def write_gguf(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    dtype: str = "q8_0",
    *,
    progress: bool = True,
) -> Written:
    """Writes a model with float weights, and its tokenizer, as one file with matrices of type `dtype`."""
    wanted = as_dtype(checks.one_of("the type", str(dtype).lower(), TYPES))
    path = Path(os.path.expanduser(output))
    check_output(path)
    source = open_model(model, progress=progress)
    check_output(path, source.files)
    for name, stored in source.tensors.items():
        if stored.dtype.quantized and not (stored.dtype == "mxfp4" and part_of(name).endswith("_exps")):
            raise ModelError(
                f"{source.name} is quantised already ({name} is {stored.dtype}), and rounding twice loses "
                "quality; start from its float weights"
            )
    keys, tensors, notes = _translate(source)
    fields = dict(source.fields)
    if source.folder:
        keys |= {"general.type": "model", "general.name": Path(os.path.abspath(source.name)).name}
        fields = {key: as_field(value) for key, value in keys.items()}
        fields |= tokenizer.gguf_fields(source.folder, source.settings.vocabulary)
    file_type = LlamaFileType[_FILE_TYPES.get(wanted, f"MOSTLY_{wanted.upper()}")]
    fields["general.file_type"] = as_field(int(file_type))
    fields["general.quantization_version"] = as_field(GGML_QUANT_VERSION)
    types, architecture = choose_types(tensors, wanted), source.settings.architecture.name
    write_file(path, architecture, fields, tensors, types, model=source.name, progress=progress)
    return Written(path, path.stat().st_size, tuple(notes))
