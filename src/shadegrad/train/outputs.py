"""Where a run writes, checked before it starts."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.models.adapter_files import write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapter_peft import fits_peft
from shadegrad.models.lora import LoraWeights
from shadegrad.models.source import Source


class Outputs(NamedTuple):
    adapter: Path
    peft: Path
    log: Path
    plot: Path
    checkpoints: Path

    @classmethod
    def beside(cls, adapter: Path, checkpoints: Path | None) -> "Outputs":
        if adapter.suffix.lower() != ".gguf":
            raise ArgumentError(
                f"output_adapter is {adapter}; name a .gguf file, and a PEFT folder is put beside it"
            )
        peft, default = (adapter.with_name(f"{adapter.stem}-{kind}") for kind in ("peft", "checkpoints"))
        log, plot = (adapter.with_name(f"{adapter.stem}-loss.{kind}") for kind in ("csv", "png"))
        return cls(adapter, peft, log, plot, checkpoints or default)

    def check(self, *inputs: Path) -> None:
        for path in self:
            wants_folder = path in (self.peft, self.checkpoints)
            if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
                raise ArgumentError(f"{path} is an input of this run; write somewhere else")
            if path.exists() and path.is_dir() != wants_folder:
                raise ArgumentError(f"cannot write {path}: it is {'not ' * wants_folder}a folder")
            nearest = next(
                each
                for each in (path, *path.absolute().parents)
                if each.exists() and (wants_folder or each != path)
            )
            try:
                with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
                    probe.write(b"\0")
            except OSError as error:
                raise ArgumentError(f"cannot write {path}: {error.strerror} ({nearest})") from None

    def write_adapter(self, weights: LoraWeights, source: Source) -> bool:
        """Whether PEFT could have it too, which adapts experts differently."""
        self.adapter.parent.mkdir(parents=True, exist_ok=True)
        write_gguf_adapter(weights, source, self.adapter)
        plain = fits_peft(weights)
        if plain:
            write_peft_adapter(weights, source, self.peft)
        return plain
