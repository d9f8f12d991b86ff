"""Fetches the benchmark's model and quantises it, in a process that no contender pays for."""

from pathlib import Path

from shadegrad import models
from shadegrad.core.errors import ModelError
from shadegrad.models.sources.opening import open_model

from ...bootstrap.process import FETCHED
from ..cases import MODEL
from ..contender import MissingError
from ..device import PhysicalDevice


class ModelFiles:
    version = MODEL

    def __init__(self, _: PhysicalDevice) -> None:
        """Any device reads the same files."""

    def folder(self) -> Path:
        try:
            return open_model(MODEL, progress=False).folder
        except ModelError as error:
            raise MissingError(str(error)) from None

    def gguf(self, dtype: str) -> Path:
        path = FETCHED / "models" / f"{Path(MODEL).name}-{dtype}.gguf"
        if not path.exists():
            folder = self.folder()
            path.parent.mkdir(parents=True, exist_ok=True)
            models.write_gguf(folder, path, dtype, progress=False)
        return path
