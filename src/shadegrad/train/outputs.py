"""Where a run writes, checked before it starts."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shadegrad.core.errors import ArgumentError
from shadegrad.models.adapters.files import write_gguf_adapter, write_peft_adapter
from shadegrad.models.adapters.lora import LoraWeights
from shadegrad.models.adapters.peft_folder import fits_peft
from shadegrad.models.sources.opening import Source
from shadegrad.train.history import History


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

    def write(
        self, weights: LoraWeights, source: Source, history: History, say: Callable[[str], None]
    ) -> None:
        self.adapter.parent.mkdir(parents=True, exist_ok=True)
        write_gguf_adapter(weights, source, self.adapter)
        if plain := fits_peft(weights):
            write_peft_adapter(weights, source, self.peft)
        history.write_csv(self.log)
        history.write_plot(self.plot)
        say(f"wrote {', '.join(map(str, [self.adapter, *[self.peft] * plain, self.log, self.plot]))}")
        if not plain:
            stale = f"; {self.peft} is from an earlier run" * self.peft.exists()
            say(f"PEFT has no form for adapters of experts{stale}")
