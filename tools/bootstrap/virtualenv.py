"""A virtual environment that remembers which installs ran to their end."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .process import ROOT, call, locked, output_of, say


@dataclass(frozen=True)
class Virtualenv:
    path: Path

    @property
    def python(self) -> Path:
        return self.path / "bin" / "python"

    def install_project(self, *extras: str, constraints: Iterable[str] = ()) -> None:
        """Install the checkout, editable, unless this pyproject.toml is installed with these extras."""
        # The path counts too: an editable install points at it.
        digest = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
        wanted = {digest, *extras}
        if wanted <= self._record("project"):
            return
        with locked(self.path.name):
            done = self._record("project")
            if wanted <= done:
                return
            self._create()
            say(f"installing shadegrad into {self.path}")
            self._write_record("project", set())
            target = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
            self._pip("--editable", target, *constraints)
            self._write_record("project", wanted | done if digest in done else wanted)

    def install(
        self, *requirements: str, options: Iterable[str] = (), env: Mapping[str, str] | None = None
    ) -> None:
        if self.has(*requirements):
            return
        with locked(self.path.name):
            if self.has(*requirements):
                return
            self._create()
            say(f"installing {', '.join(requirements)} into {self.path}")
            self._pip(*options, *requirements, env=env)
            self._write_record("requirements", self._record("requirements") | set(requirements))

    def has(self, *requirements: str) -> bool:
        return set(requirements) <= self._record("requirements")

    def _create(self) -> None:
        """Keep an environment that works; replace one that is half made or has lost its interpreter."""
        if not output_of(self.python, "-Ic", "import pip, sys; assert sys.version_info >= (3, 11); print(1)"):
            say(f"making a virtual environment in {self.path}")
            # This process may have been started through the very environment that is being cleared.
            call(os.path.realpath(sys.executable), "-m", "venv", "--clear", self.path)

    def _pip(self, *args: str, env: Mapping[str, str] | None = None) -> None:
        call(self.python, "-Pm", "pip", "install", "--quiet", "--disable-pip-version-check", *args, env=env)

    def _record(self, name: str) -> set[str]:
        path = self.path / f"installed-{name}.txt"
        return set(path.read_text().splitlines()) if path.exists() and self.python.exists() else set()

    def _write_record(self, name: str, items: set[str]) -> None:
        (self.path / f"installed-{name}.txt").write_text("\n".join(sorted(items)))
