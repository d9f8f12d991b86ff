"""llama.cpp's own benchmark, on its Vulkan backend."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..deadline import Deadline
from ..device import LOADER_LOG, PhysicalDevice, opened_in
from ..race import Measurement
from ..worker import NoAnswerError, ended, silent_for


class Outcome(NamedTuple):
    version: str
    prompt: Measurement
    generation: Measurement


def run(
    device: PhysicalDevice, deadline: Deadline, model: Path, prompt: int, generated: int, turns: int
) -> Outcome:
    """It warms up by itself. The faster of its two kinds of attention counts."""
    libraries = os.environ.get("GGML_LIBDIR")
    program = libraries and shutil.which("llama-bench", path=f"{libraries}{os.pathsep}{libraries}/../bin")
    if not program:
        raise NoAnswerError("missing", "there is no llama-bench in GGML_LIBDIR, or in a bin beside it")
    sizes = ["-p", prompt, "-n", generated, "-r", turns]
    command = [program, "-m", model, *sizes, "-fa", "0,1", "-ngl", 999, "-dev", "Vulkan0", "-o", "json", "-v"]
    try:
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | device.only_its_driver | device.for_ggml | LOADER_LOG,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=deadline.patience(share=0.4),
        )
    except subprocess.TimeoutExpired as error:
        deadline.check()
        raise silent_for(error.timeout) from None
    if done.returncode:
        raise ended(f"it ended with status {done.returncode}", done.stderr)
    return read(done.stdout, done.stderr, device.name)


def read(output: str, log: str, device_name: str) -> Outcome:
    """Refuses a run that was not wholly on the device, since llama.cpp falls back to the CPU quietly."""
    tests, layers = json.loads(output), re.findall(r"offloaded (\d+)/(\d+) layers to GPU", log)
    on_vulkan = all("Vulkan" in test["backends"] for test in tests) and opened_in(log) == {device_name}
    if not (on_vulkan and layers and all(there == count for there, count in layers)):
        raise NoAnswerError("missing", f"it did not put every layer on {device_name} through Vulkan")

    def fastest(key: str) -> Measurement:
        ways = [
            Measurement("ok", turns=[ns / 1e9 for ns in each["samples_ns"]]) for each in tests if each[key]
        ]
        return min(ways, key=lambda way: way.seconds)

    version = f"build {tests[0]['build_number']} ({tests[0]['build_commit']}), all layers on Vulkan"
    return Outcome(version, fastest("n_prompt"), fastest("n_gen"))
