"""Compiles GLSL to SPIR-V with glslang, in another process."""

import os
import pickle
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from shadegrad.core import systems
from shadegrad.core.errors import CompilerError, ShaderError
from shadegrad.core.worker import Worker, WorkerError
from shadegrad.shaders import cache as disk

OLDEST = 11
_OLDEST_FOR = {"matrices": 14, "packed_dots": 16}
_FLAGS = ("--target-env", "vulkan1.1", "--stdin", "-S", "comp")
_SOURCES = systems.pick(
    linux="`apt install glslang-tools` from Debian 13 and Ubuntu 24.04 on, or "
    "`conda install -c conda-forge glslang`",
    macos="`brew install glslang molten-vk vulkan-loader`, or the Vulkan SDK",
    windows="`winget install KhronosGroup.VulkanSDK` and a new terminal, or "
    "`conda install -c conda-forge glslang`",
    android="`pkg install glslang` in Termux",
)
_ADVICE = (
    f"install glslang {OLDEST} or later ({_SOURCES}), or name it in SHADEGRAD_GLSLANG. "
    "The webgpu backend needs no compiler, but takes longer to launch kernels and uses no matrix units"
)
_worker = Worker(Path(__file__).with_name("glslang_worker.py"))
_unusable_libraries: set[str] = set()
"""The programs whose libraries have failed in the worker."""


def find() -> tuple[str, str]:
    """The path and version of a usable glslang."""
    chosen = os.environ.get("SHADEGRAD_GLSLANG")
    names = [chosen] if chosen else ["glslang", "glslangValidator"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        raise CompilerError(f"{names[0]} was not found: {_ADVICE}")
    return path, _version(path)


def lacking_features() -> list[str]:
    """What a device may have, but this compiler cannot express."""
    major = int(find()[1].partition(".")[0])
    return [feature for feature, oldest in _OLDEST_FOR.items() if major < oldest]


def needed_for(feature: str) -> str | None:
    """What is wrong with the compiler and how to fix it, if it cannot express this feature."""
    try:
        path, version = find()
        if feature not in lacking_features():
            return None
        found = f"{path} is version {version}"
    except CompilerError:
        found = "none was found"
    return f"that needs glslang {_OLDEST_FOR[feature]} or later; {found}. Install it with {_SOURCES}"


@cache
def _version(path: str) -> str:
    # Some releases put the SPIR-V generator's number and a colon first.
    found = re.search(r"Glslang Version: (?:\d+:)?((\d+)[\w.]*)", _run([path, "--version"]).stdout)
    if not found or int(found[2]) < OLDEST:
        raise CompilerError(f"{path} is {f'version {found[1]}' if found else 'not glslang'}: {_ADVICE}")
    return found[1]


def _run(command: list[str], text: str = "") -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CompilerError(f"cannot run {command[0]} ({error}): {_ADVICE}") from None


def compile_glsl(text: str) -> bytes:
    """SPIR-V from the disk cache or the compiler. A `ShaderError` holds glslang's own message."""
    path, version = find()
    key = "\n".join([version, *_FLAGS, text])
    if (spirv := disk.load(key)) is None:
        spirv = with_library(path, text) or with_program(path, text)
        disk.store(key, spirv)
    return spirv


@cache
def _libraries(path: str) -> list[str]:
    """The shared libraries that this program was installed with. Some builds have none."""
    folder, version = Path(path).resolve().parent.parent / "lib", _version(path)
    names = ("libglslang", "libglslang-default-resource-limits")
    found = [folder / form.format(name, version) for name in names for form in ("{}.so.{}", "{}.{}.dylib")]
    return [str(each) for each in found if each.is_file()]


def with_library(path: str, text: str) -> bytes | None:
    """The program's result, in a tenth of the time. None leaves the work, or the message, to the program."""
    libraries = _libraries(path)
    # A C string would end at a zero byte.
    if len(libraries) != 2 or path in _unusable_libraries or "\0" in text:
        return None
    try:
        spirv: bytes | None = _worker.ask(pickle.dumps((*libraries, text.encode(errors="replace"))))
    except (WorkerError, OSError):
        _unusable_libraries.add(path)
        return None
    return spirv


def with_program(path: str, text: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shader.spv")
        result = _run([path, *_FLAGS, "-o", str(output)], text)
        log = (result.stdout + result.stderr).removeprefix("stdin\n").strip()
        if result.returncode and "ERROR" in log:
            # What follows the first error only repeats that there was one.
            raise ShaderError(log[log.index("ERROR") :].splitlines()[0])
        if result.returncode or not output.exists():
            raise CompilerError(f"{path} ended with status {result.returncode}: {log}")
        return output.read_bytes()
