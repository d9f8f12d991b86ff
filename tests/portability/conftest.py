"""Runs shadegrad in processes of its own, since a process keeps the driver that it loaded first."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
# What the caller chose for daily work must not change what is being tested.
_CHOICES = ("SHADEGRAD_DEVICE", "SHADEGRAD_DISABLE", "VK_ICD_FILENAMES", "LP_NATIVE_VECTOR_WIDTH")


def _provided(name):
    variable = f"SHADEGRAD_TEST_{name}"
    if not os.path.exists(os.environ.get(variable, "")):
        pytest.fail(f"{variable} names no file; run `tools/test --all`, which provides it", pytrace=False)
    return os.environ[variable]


@dataclass(frozen=True)
class Python:
    """An interpreter, with the environment and the folder to start it in."""

    executable: str
    environment: dict[str, str]
    folder: Path

    def with_variables(self, **variables):
        return replace(self, environment=self.environment | variables)

    def on_driver(self, name):
        return self.with_variables(VK_DRIVER_FILES=_provided(name))

    def run(self, *arguments, status=0):
        done = subprocess.run(
            [self.executable, *map(str, arguments)],
            env=self.environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert status in (None, done.returncode), (
            f"status {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        )
        return done

    def shadegrad(self, *arguments, status=0):
        return self.run("-m", "shadegrad", *arguments, status=status)

    def script(self, name, *arguments):
        """The JSON that one of the scripts prints."""
        return json.loads(self.run(SCRIPTS / name, *arguments).stdout)

    def check_ops(self, *arguments):
        """The results of `test-ops`, none of which failed."""
        done = self.shadegrad("test-ops", "--output", "json", *arguments, status=None)
        assert done.stdout, f"status {done.returncode}: {done.stderr}"
        results = json.loads(done.stdout)
        failures = [f"{r['op']}({r['params']}): {r['reason']}" for r in results if r["status"] == "fail"]
        assert not failures, "\n".join(failures)
        assert done.returncode == 0, done.stderr
        return results


@pytest.fixture
def python(tmp_path):
    return Python(sys.executable, {k: v for k, v in os.environ.items() if k not in _CHOICES}, tmp_path)


@pytest.fixture(params=["LOWEST", "NEWEST"])
def python_with_other_versions(python, request):
    return replace(python, executable=_provided(f"{request.param}_PYTHON"))


@pytest.fixture
def kompute_python(python):
    return replace(python, executable=_provided("KOMPUTE_PYTHON")).on_driver("LAVAPIPE")


@pytest.fixture
def mesa():
    """The folder of GPU drivers and their mock devices."""
    return _provided("MESA")
