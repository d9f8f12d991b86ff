"""What only `tools/bench` needs. The benchmark runs without a peer that cannot be fetched."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .components import LAVAPIPE, expose_published
from .managers import conda_install
from .process import FETCHED, SetupError, output_of, say
from .virtualenv import Virtualenv
from .vulkan import driver_override, order_drivers
from .vulkan_probe import probe

TORCH = "torch==2.13.0"
_SOFTWARE_MODELS = ("generation", "finetune", "counts")


def brought_along() -> bool:
    """Whether the user supplies ggml, and a Python that has shadegrad, as on a host without a network."""
    finds = "import importlib.util; print(importlib.util.find_spec('shadegrad') or '', end='')"
    return bool(os.environ.get("GGML_LIBDIR") and output_of(sys.executable, "-Pc", finds))


def use_what_is_there() -> None:
    """Exposes what earlier runs fetched, and fetches nothing."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    expose_published()
    order_drivers(probe().devices)
    fetched = FETCHED / "conda" / "llama.cpp" / "lib"
    if not os.environ.get("GGML_LIBDIR") and fetched.is_dir():
        os.environ["GGML_LIBDIR"] = str(fetched)


def provide_matplotlib(venv: Virtualenv) -> None:
    with _optional("the chart"):
        venv.install("matplotlib>=3.8")


def provide(venv: Virtualenv, args: Sequence[str] = ()) -> None:
    """`args` are the benchmark's. The model sections need gigabytes, so only a run with them gets those."""
    software = all(device.kind == "software" for device in probe().devices)
    if software and not driver_override():
        # ONNX Runtime refuses older lavapipes, and the targets are set for this one.
        with _optional("lavapipe 26.2"):
            LAVAPIPE.fetch_from_conda()
    if not os.environ.get("GGML_LIBDIR"):
        # The "cpu" build is the one without CUDA; it does include the Vulkan backend.
        with _optional("ggml"):
            os.environ["GGML_LIBDIR"] = str(conda_install("llama.cpp=*=cpu*") / "lib")
    with _optional("ONNX Runtime"):
        venv.install("onnx", "onnxruntime>=1.32", "onnxruntime-ep-webgpu>=0.4")
    provide_matplotlib(venv)
    # Beside a software driver, PyTorch on the CPU stands in for CUDA.
    has_torch_device = software or bool(shutil.which("nvidia-smi"))
    if has_torch_device and any(runs(section, args, software) for section in ("cuda", "bandwidth")):
        with _optional("PyTorch"):
            venv.install(TORCH)
    if any(runs(section, args, software) for section in (*_SOFTWARE_MODELS, "inference", "lora")):
        with _optional("the model sections"):
            venv.install_project("models")
    if runs("finetune", args, software) or (has_torch_device and runs("lora", args, software)):
        with _optional("PEFT"):
            venv.install(TORCH, "transformers>=5", "peft>=0.18")


def runs(section: str, args: Sequence[str], software: bool) -> bool:
    """Whether the arguments ask for this section, by name, by its group or by default."""
    group = "software" if section in _SOFTWARE_MODELS else "gpu"
    words = {word for arg in args for word in re.split(r"=|(?<=^-s)", arg)}
    if {"-s", "--sections"} & words:
        return bool({section, group} & words)
    return group == ("software" if software else "gpu")


@contextmanager
def _optional(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        say(f"{error} Going on without {name}.")
