"""What only `tools/test --all` needs. The tests learn where it is from SHADEGRAD_TEST_* variables."""

import os
import sysconfig
import tomllib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import mesa
from .components import GLSLANG, LAVAPIPE, SPIRV_VAL, fetch_validation_layer
from .managers import apt_install, conda_install
from .process import FETCHED, ROOT, SetupError, output_of, say
from .virtualenv import Virtualenv
from .vulkan import order_drivers
from .vulkan_probe import probe

KOMPUTE = "kp==0.9.0"
KOMPUTE_NUMPY = "numpy<2"
_NEWEST = ("--upgrade", "--upgrade-strategy=eager")


def provide(venv: Virtualenv) -> None:
    # Building Kompute takes as long as all the rest.
    with ThreadPoolExecutor() as pool:
        kompute = pool.submit(_kompute_environment)
        _fetch(venv)
        os.environ["SHADEGRAD_TEST_KOMPUTE_PYTHON"] = str(kompute.result().python)


def _fetch(venv: Virtualenv) -> None:
    venv.install("torch==2.13.0", "onnx", "onnxruntime", "transformers>=5", "peft")
    # Debian's lavapipe and glslang are too old for cooperative matrices, which the tests must reach.
    LAVAPIPE.fetch_from_conda()
    GLSLANG.fetch_from_conda()
    SPIRV_VAL.fetch()
    fetch_validation_layer()
    apt_install("mesa-vulkan-drivers", "chromium")
    order_drivers(probe().devices)
    os.environ.update(
        SHADEGRAD_TEST_LLAMA_BIN=str(conda_install("llama.cpp=*=cpu*") / "bin"),
        SHADEGRAD_TEST_LAVAPIPE=str(LAVAPIPE.published),
        SHADEGRAD_TEST_OLD_LAVAPIPE=_driver_manifest("/usr/share/vulkan/icd.d", "lvp_icd*.json"),
        SHADEGRAD_TEST_MESA=str(mesa.provide()),
        SHADEGRAD_TEST_SWIFTSHADER=_driver_manifest("/usr/lib/chromium", "vk_swiftshader_icd.json"),
        SHADEGRAD_TEST_LOWEST_PYTHON=str(_environment("lowest", lowest_versions()).python),
        SHADEGRAD_TEST_NEWEST_PYTHON=str(_environment("newest", _NEWEST).python),
    )


def lowest_versions() -> list[str]:
    """Each dependency of the package and its `models` extra, pinned to its floor."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in (*project["dependencies"], *project["optional-dependencies"]["models"]):
        if ">=" not in (floor := requirement.partition(",")[0]):
            raise SetupError(f"pyproject.toml: {requirement} must start with its lowest version, as >=X.")
        pins.append(floor.replace(">=", "=="))
    return pins


def _environment(name: str, versions: Iterable[str]) -> Virtualenv:
    """Apart from .venv, where transformers decides the versions of the libraries that it shares with us."""
    venv = Virtualenv(FETCHED / name)
    venv.install_project("models", constraints=["pytest", *versions])
    return venv


def _driver_manifest(folder: str, pattern: str) -> str:
    # With a 32-bit driver installed as well, lvp_icd.x86_64.json sorts after lvp_icd.i686.json.
    manifest = max(Path(folder).glob(pattern), default=None)
    if manifest is None:
        raise SetupError(f"the heavy tests need {folder}/{pattern}, as Debian's packages install it.")
    return str(manifest)


def _kompute_environment() -> Virtualenv:
    """kp pins NumPy 1, so it lives apart; that also tests this package on NumPy 1.26."""
    venv = Virtualenv(FETCHED / "kompute")
    if not venv.has(KOMPUTE):
        _build_kompute(venv)
    venv.install_project(constraints=[KOMPUTE_NUMPY])
    return venv


def _build_kompute(venv: Virtualenv) -> None:
    """Build against installed libraries; left to itself, kp clones its dependencies from GitHub."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    apt_install(
        "cmake", "g++", "make", "libfmt-dev", "libvulkan-dev", *([] if has_headers else ["python3-dev"])
    )
    venv.install(KOMPUTE_NUMPY, "pybind11==2.13.6", "setuptools", "wheel")
    # kp's setup.py passes on no CMake variable, but CMake takes this file's name from the environment.
    toolchain = venv.path / "python.cmake"
    toolchain.write_text(f'set(PYTHON_EXECUTABLE "{venv.python}" CACHE FILEPATH "")\n')
    settings = {
        "KOMPUTE_OPT_USE_BUILT_IN_FMT": "OFF",
        "KOMPUTE_OPT_USE_BUILT_IN_PYBIND11": "OFF",
        "KOMPUTE_OPT_USE_BUILT_IN_VULKAN_HEADER": "OFF",
        "KOMPUTE_OPT_INSTALL": "OFF",
        "KOMPUTE_OPT_DISABLE_VULKAN_VERSION_CHECK": "ON",
        "CMAKE_PREFIX_PATH": output_of(
            venv.python, "-Ic", "import pybind11; print(pybind11.get_cmake_dir())"
        ).strip(),
        "CMAKE_TOOLCHAIN_FILE": str(toolchain),
    }
    say("building Kompute from source, which takes a few minutes")
    venv.install(KOMPUTE, options=["--no-build-isolation"], env=os.environ | settings)
