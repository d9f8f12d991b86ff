"""Writes a model with an adapter added to its weights, as one GGUF file."""

import hashlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import mode

import numpy as np
from gguf import Keys

from shadegrad.core.dtypes import F16, F32, DType
from shadegrad.core.errors import ArgumentError, ModelError
from shadegrad.core.files import as_path, is_among
from shadegrad.core.streams import lossy_stderr
from shadegrad.models import export
from shadegrad.models.adapters import peft_folder
from shadegrad.models.adapters.files import read_adapter
from shadegrad.models.adapters.low_rank import Update
from shadegrad.models.adapters.merged_matrix import Fidelity, MergedMatrix
from shadegrad.models.adapters.training_record import read_record
from shadegrad.models.chat import is_template_text, template_text
from shadegrad.models.families.names import split_name
from shadegrad.models.formats.conversion import choose_types
from shadegrad.models.formats.gguf_reader import Field, read_gguf
from shadegrad.models.formats.gguf_writer import as_field, write_file
from shadegrad.models.formats.tensors import Stored, Tensors
from shadegrad.models.layers.parameters import WEIGHT_SCALE
from shadegrad.models.sources.opening import Source, open_model
from shadegrad.models.sources.origin import MERGED
from shadegrad.models.turn_end import turn_end
from shadegrad.models.vocabulary.common import STOP_TEXTS
from shadegrad.models.vocabulary.read_gguf import TEMPLATE
from shadegrad.models.weights import quantized_type

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_TURN_END, _MESSAGE_END = Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID
_LEAST_KEPT, _MOST_ERROR = 0.9, 1.0
"""Past either, a type that the user chose gets a note."""


class _Merge:
    """The file as it takes shape. Tensors have the file's names, and nothing is read until it is written."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.fields, self.tensors, self.notes = export.contents(source)
        self.tensors = {name.replace(WEIGHT_SCALE, ".scale"): each for name, each in self.tensors.items()}
        self.types = choose_types(self.tensors, None)
        if not source.folder:
            self._keep_file(read_gguf(source.files[0]).tensors)
        self._base_type, self._own_template = self._usual_type(), True
        self.updates: dict[str, Update] = {}

    def _keep_file(self, stored: Tensors) -> None:
        """Keeps the tensors that only llama.cpp reads, such as a drafting block.

        Ollama's files also have others, which llama.cpp refuses. They are rewritten as `quantize` does.
        """
        others = map(split_name, stored.keys() - self.tensors.keys())
        if all(index is not None and ending for index, _, ending in others):
            self.fields, self.tensors = dict(self.source.fields), dict(stored)
            self.types = {name: each.dtype for name, each in stored.items()}

    def _usual_type(self) -> DType:
        matrices = (name for name, each in self.tensors.items() if len(each.shape) > 1)
        return mode(self.types[name] for name in matrices if name.endswith(".weight"))

    def round_base(self, dtype: DType | None, trained: str | None) -> None:
        """As loading with `quantize` does. `trained` is what the adapter says of its own run."""
        before = dict(self.types)
        if dtype:
            chosen = choose_types(self.source.tensors, dtype)
            chosen.setdefault(_HEAD, chosen[_EMBEDDING])
            rounded = {self.source.hparams.gguf_name(name): each for name, each in chosen.items()}
            self.types = {name: rounded.get(name, each) for name, each in before.items()}
        if dtype == trained and self.types != before:
            self.notes.append(f"the base is rounded to {trained} first, as it was in training")
        elif trained and trained != self._usual_type():
            self.notes.append(f"the adapter was trained on weights rounded to {trained}, and these are not")

    def add_adapter(self, path: Path) -> None:
        weights, gguf_name = read_adapter(path, self.source), self.source.hparams.gguf_name
        for name, (a, b) in weights.matrices.items():
            self.updates[gguf_name(f"{name}.weight")] = Update(a, b, weights.alpha)
        earlier = self.fields[MERGED][0] if MERGED in self.fields else []
        if (digest := hashlib.sha256(weights.flat().data).hexdigest()[:16]) in earlier:
            self.notes.append(f"warning: {self.source.name} already holds {path}, which is now added again")
        self.fields[MERGED] = as_field([*earlier, digest])
        if _HEAD not in self.tensors and not self.updates.keys().isdisjoint((_EMBEDDING, _HEAD)):
            # An adapter changes the two uses of a tied matrix apart.
            self.tensors[_HEAD], self.types[_HEAD] = self.tensors[_EMBEDDING], self.types[_EMBEDDING]

    def set_template(self, text: str) -> None:
        """It also replaces the template for tools, as it does in training."""
        self.fields = {key: each for key, each in self.fields.items() if not key.startswith(TEMPLATE)}
        self.fields[TEMPLATE], self._own_template = as_field(text), False

    def mark_turn_end(self) -> None:
        """llama.cpp stops only at the usual texts and at the tokens that these keys name."""
        template = self.fields[TEMPLATE][0] if TEMPLATE in self.fields else ""
        # The usual template needs no tokenizer, which would be the largest thing in memory.
        if not template or (self._own_template and any(x in template for x in (*STOP_TEXTS, "eos_token"))):
            return
        with suppress(ModelError):
            if (end := turn_end(self.source.load_tokenizer(), template)) is not None:
                self.fields[_MESSAGE_END if _TURN_END in self.fields else _TURN_END] = as_field(end)

    def _matrix(self, name: str) -> MergedMatrix:
        what = f"{self.source.name}{' with the adapter' * (name in self.updates)}: {name}"
        scales = self.source.tensors.get(name.removesuffix(".weight") + WEIGHT_SCALE)
        return MergedMatrix(what, self.tensors[name], self.types[name], scales, self.updates.get(name))

    def _default_types(self) -> dict[str, DType]:
        """What the adapter changes is f16 where that keeps the change, and the rest stays."""
        floats = choose_types({name: _as_floats(self.tensors[name]) for name in self.updates}, F16)
        return self.types | {
            name: F16 if each == F16 and self.types[name] != F32 and self._matrix(name).fits_f16() else F32
            for name, each in floats.items()
        }

    def _types_for(self, wanted: DType) -> dict[str, DType]:
        def stays(name: str, stored: Stored) -> bool:
            requantized = stored.dtype.quantized and not export.is_mxfp4_experts(name, stored)
            return not (requantized or name in self.updates)

        given = {name: each if stays(name, each) else _as_floats(each) for name, each in self.tensors.items()}
        return choose_types(given, wanted)

    def _type_fields(self, wanted: DType | None) -> Mapping[str, Field]:
        usual = wanted or self._usual_type()
        # The name of a mix, such as Q4_K_M, says more than its usual type.
        unchanged = not wanted and usual == self._base_type and export.FILE_TYPE in self.fields
        return {} if unchanged else export.type_fields(usual)

    def write(self, path: Path, wanted: DType | None, progress: bool) -> None:
        types = self._types_for(wanted) if wanted else self._default_types()
        changed = (name for name in self.tensors if name in self.updates or types[name] != self.types[name])
        matrices, fidelity = {name: self._matrix(name) for name in changed}, Fidelity() if wanted else None
        for stem in (name.removesuffix(".weight") for name, each in matrices.items() if each.scales):
            del self.tensors[f"{stem}.scale"]
            self.tensors.pop(f"{stem}.input_scale", None)
        self.types = types
        write_file(
            path,
            self.source.hparams.architecture,
            {**self.fields, **self._type_fields(wanted)},
            self.tensors,
            types,
            model=self.source.name,
            progress=progress,
            computed={name: each.pieces(types[name], fidelity) for name, each in matrices.items()},
        )
        if fidelity and (loss := _loss(fidelity)):
            self.notes.append(f"{wanted} {loss}; the default type keeps what was learned")


def _loss(fidelity: Fidelity) -> str | None:
    """Rounding either erases the change or drowns it in noise."""
    if fidelity.kept < _LEAST_KEPT:
        return f"keeps only {max(fidelity.kept, 0):.0%} of the adapter's change to the weights"
    if fidelity.error > _MOST_ERROR:
        return f"adds a rounding error {fidelity.error:.1f} times as large as the adapter's change"
    return None


def _as_floats(stored: Stored) -> Stored:
    """For `choose_types`, which leaves a quantised tensor as it is."""
    return stored._replace(dtype=F32)


def _is_merge(path: Path) -> bool:
    with suppress(ModelError):
        file = read_gguf(path)
        return MERGED in file.fields and len(file.paths) == 1
    return False


def _check_replaceable(path: Path, inputs: list[Path]) -> list[str]:
    """Only an earlier merge gives way, as it can be made again. Gives the note that says so."""
    if not path.exists() or not path.stat().st_size:
        return []
    if is_among(path, inputs):
        raise ArgumentError(f"the output {path} is an input of this merge; give another name")
    if not _is_merge(path):
        raise ArgumentError(
            f"the output {path} exists and is no earlier merge; delete it or give another name"
        )
    return [f"replaced the earlier merge at {path}"]


def _checked_template(given: str | os.PathLike[str], source: Source) -> str:
    """A template that does not work should fail now, not in a server."""
    text, chat = template_text(given), [{"role": "user", "content": "Hello"}]
    source.load_tokenizer().render_chat(chat, add_generation_prompt=True, chat_template=text)
    return text


def merge(
    model: str | os.PathLike[str],
    lora: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str | None = None,
    *,
    quantize: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> export.Written:
    """Writes `model` with the adapter `lora` added to its weights, as one GGUF file.

    Without `type`, the matrices that change get a float type that keeps the change, and the rest are copied.
    `quantize` and `chat_template` are by default those that the adapter was trained with, and
    `quantize="none"` takes the base as it is. The result's notes also go to standard error.
    """
    wanted = None if type is None else export.written_type(type, "f16")
    rounding = None if str(quantize).lower() == "none" else quantized_type(quantize)
    adapter, path = as_path("lora", lora), as_path("output", output)
    export.check_output(path)
    inputs = [adapter, *peft_folder.files_of(adapter)]
    if chat_template is not None and not is_template_text(chat_template):
        inputs.append(as_path("chat_template", chat_template))
    source = open_model(model, progress=progress)
    export.protect_inputs(path, source)
    replaced = _check_replaceable(path, inputs)

    merged = _Merge(source)
    merged.add_adapter(adapter)
    record = read_record(adapter)
    merged.round_base(quantized_type(record.quantize) if quantize is None else rounding, record.quantize)
    if chat_template is not None:
        merged.set_template(_checked_template(chat_template, source))
    elif record.chat_template:
        merged.set_template(record.chat_template)
        merged.notes.append("the chat template is the one that the adapter was trained with")
    merged.mark_turn_end()
    # Values that overflow are refused by name.
    with np.errstate(over="ignore", invalid="ignore"):
        merged.write(path, wanted, progress)
    notes = (*merged.notes, *replaced)
    with lossy_stderr():
        for note in notes:
            print(f"shadegrad: {note}", file=sys.stderr)
    return export.Written(path, path.stat().st_size, notes)
