"""Writes a model as a GGUF file that llama.cpp runs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, LlamaFileType

from shadegrad.core.dtypes import FLOATS, WRITABLE, DType, as_dtype
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.core.files import as_path, is_among
from shadegrad.models.adapters.files import is_gguf_adapter
from shadegrad.models.description import settings
from shadegrad.models.families.family import UnwritableError
from shadegrad.models.families.names import part_of
from shadegrad.models.formats.conversion import choose_types
from shadegrad.models.formats.gguf_reader import Field
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.formats.tensors import Stored
from shadegrad.models.sources.gguf_model import read_hyperparameters
from shadegrad.models.sources.opening import Source, open_model
from shadegrad.models.sources.origin import source_keys
from shadegrad.models.tokenizer import Tokenizer
from shadegrad.models.vocabulary import own_keys, read_folder
from shadegrad.models.vocabulary import write_gguf as vocabulary_keys
from shadegrad.models.vocabulary.common import reading

TYPES = (*WRITABLE, *FLOATS)
FILE_TYPE = "general.file_type"
_FILE_TYPES = {each.name.partition("_")[2].lower().removesuffix("_moe"): int(each) for each in LlamaFileType}


@dataclass(frozen=True)
class Written:
    path: Path
    nbytes: int
    notes: tuple[str, ...]
    """What its user should know, such as where llama.cpp's reading of the file departs from the model."""


def _translate(source: Source) -> tuple[dict[str, Any], dict[str, Stored], list[str]]:
    """The file's keys and tensors, and notes. Reading the keys back shows what they cannot express."""
    hparams, weights = source.hparams.for_gguf(source.tensors)
    name = hparams.architecture
    keys = {"general.architecture": name} | {f"{name}.{key}": x for key, x in hparams.gguf_keys().items()}
    tensors = {hparams.gguf_name(ours): stored for ours, stored in weights.items()}
    if hparams.gguf_needs_head:
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    tensors |= hparams.gguf_tensors()
    try:
        departures = list(hparams.departures(read_hyperparameters(keys, tensors, source.name)))
        for each in departures:
            keys |= each.keys
        ours, kept = (
            settings(x.describe()) for x in (hparams, read_hyperparameters(keys, tensors, source.name))
        )
        if lost := [key for key in ours | kept if ours.get(key) != kept.get(key)]:
            raise UnwritableError(f"llama.cpp's {name} cannot express its {lost[0]}")
    except UnwritableError as error:
        raise ModelError(f"{source.name} cannot be written: {error}") from None
    return keys, tensors, [each.note for each in departures]


def check_output(output: Path) -> None:
    if output.exists() and not output.is_file():
        raise ArgumentError(f"the output {output} is not a file; give a name such as model.gguf")
    if output.exists() and is_gguf_adapter(output):
        raise ArgumentError(
            f"the output {output} is an adapter, which a model must not replace; give another name"
        )
    # A link is written through, so the folder that counts is its target's.
    if not (folder := Path(os.path.realpath(output)).parent).is_dir():
        raise ArgumentError(f"the output's folder {folder} does not exist")


def protect_inputs(output: Path, source: Source) -> None:
    """A folder's other files belong to the model too, though they are not read here."""
    beside = [each for each in source.folder.iterdir() if each.suffix != ".gguf"] if source.folder else []
    if is_among(output, (*source.files, *beside)):
        raise ArgumentError(f"the output {output} is part of the model that is read; give another name")


def written_type(dtype: str, floats: str) -> DType:
    """`floats` is the type that an error recommends as the input of llama-quantize."""
    if str(dtype).lower() not in TYPES:
        raise ArgumentError(
            f"{dtype} cannot be written here; use one of {', '.join(TYPES)}. For llama.cpp's other types, "
            f"write {floats}, and run llama-quantize on that"
        )
    return as_dtype(str(dtype))


def type_fields(dtype: DType) -> dict[str, Field]:
    """For a file whose matrices are mostly of this type. Some K types are named only as a mix, as Q4_K_S."""
    code = _FILE_TYPES.get(dtype, _FILE_TYPES.get(f"{dtype}_s", int(LlamaFileType.GUESSED)))
    return {FILE_TYPE: as_field(code), "general.quantization_version": as_field(GGML_QUANT_VERSION)}


def is_mxfp4_experts(name: str, stored: Stored) -> bool:
    """Models are published so, and no file type changes them."""
    return stored.dtype == "mxfp4" and part_of(name).endswith("_exps")


def contents(source: Source) -> tuple[dict[str, Field], dict[str, Stored], list[str]]:
    """The keys and tensors of the model as a GGUF file, with its tokenizer, and notes."""
    keys, tensors, notes = _translate(source)
    stale = [f"{source.hparams.architecture}.{key}" for key in source.hparams.gguf_recomputed]
    fields = {key: field for key, field in source.fields.items() if key not in stale}
    fields |= {key: as_field(keys[key]) for key in stale if key in keys}
    if source.folder:
        name = Path(source.address.repository if source.address else os.path.abspath(source.name)).name
        keys |= {"general.type": "model"} | source_keys(source)
        fields = {key: as_field(value) for key, value in keys.items()}
        with reading(source.folder):
            vocabulary, size = read_folder.read(source.folder), source.description.vocabulary
            fields["general.name"] = as_field(vocabulary_keys.model_name(vocabulary, name))
            fields |= vocabulary_keys.fields(vocabulary, size) | own_keys.fields(vocabulary, size)
            # A tokenizer that cannot be built should fail now, not when the file is read.
            Tokenizer(vocabulary)
        notes += vocabulary_keys.notes(vocabulary, fields)
    return fields, tensors, notes


def write_gguf(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    dtype: str = "q8_0",
    *,
    progress: bool = True,
) -> Written:
    """Writes a model with float weights, and its tokenizer, as one file with matrices of type `dtype`."""
    wanted, path = written_type(dtype, "bf16"), as_path("output", output)
    check_output(path)
    source = open_model(model, progress=progress)
    protect_inputs(path, source)
    for name, stored in source.tensors.items():
        if stored.dtype.quantized and not is_mxfp4_experts(name, stored):
            raise ModelError(
                f"{source.name} is quantised already ({name} is {stored.dtype}), and rounding twice loses "
                "quality; start from its float weights"
            )
    fields, tensors, notes = contents(source)
    fields |= type_fields(wanted)
    types, architecture = choose_types(tensors, wanted), source.hparams.architecture
    write_file(path, architecture, fields, tensors, types, model=source.name, progress=progress)
    return Written(path, path.stat().st_size, tuple(notes))
