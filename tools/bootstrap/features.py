"""Finds the tests that need a feature, such as matrix units, a device that has it."""

import os
import subprocess

from .components import GLSLANG, LAVAPIPE
from .process import SetupError, output_of, say
from .virtualenv import Virtualenv
from .vulkan import glslang_version, order_drivers
from .vulkan_probe import probe

FULL_GLSLANG = 16
"""The first release that knows every feature."""
_FEATURES = frozenset({"subgroups", "matrices", "packed_dots"})
_PROBE = """
import shadegrad
limits = shadegrad.device("vulkan").limits
print("features:", *limits.features - (set() if limits.matrix_attention else {"matrices"}))
"""
_FAILED, _NO_TESTS = 1, 5
"""Exit statuses of pytest."""


def provide(venv: Virtualenv) -> frozenset[str]:
    """Fetches glslang and lavapipe as needed, and gives the features that the default device still lacks."""
    if not (lacking := _lacking(venv)):
        return lacking
    say(f"some tests need {' and '.join(sorted(lacking))}, which the Vulkan device or glslang lacks")
    try:
        if glslang_version() < FULL_GLSLANG:
            GLSLANG.fetch_from_conda()
            lacking = _lacking(venv)
        if lacking:
            LAVAPIPE.fetch_from_conda()
            order_drivers(probe().devices)
            lacking = _lacking(venv)
    except SetupError as error:
        say(f"{error} Those tests will fail.")
        return frozenset()
    return lacking


def _lacking(venv: Virtualenv) -> frozenset[str]:
    """Nothing if there is no device at all, which the tests then report."""
    _, found, features = output_of(venv.python, "-Ic", _PROBE).partition("features:")
    return _FEATURES.difference(features.split()) if found else frozenset()


def run_in_two_parts(pytest: list[str], lacking: frozenset[str]) -> int:
    """The user's GPU, or choice of driver, runs all that it can, and the fetched lavapipe runs the rest.

    Each needs a process of its own, as drivers in one process share the libraries of the first to load.
    """
    names = " ".join(sorted(lacking))
    first = subprocess.call(pytest, env=os.environ | {"SHADEGRAD_TEST_WITHOUT": names})
    if first not in (0, _FAILED, _NO_TESTS):
        return first
    say(f"running the tests that need {' or '.join(sorted(lacking))} on the fetched lavapipe")
    choices = ("SHADEGRAD_DEVICE", "SHADEGRAD_DISABLE", "SHADEGRAD_GLSLANG")
    env = {name: value for name, value in os.environ.items() if name not in choices}
    env |= dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(LAVAPIPE.published))
    second = subprocess.call(pytest, env=env | {"SHADEGRAD_TEST_ONLY": names})
    return second if first == _NO_TESTS or (first == 0 and second != _NO_TESTS) else first
