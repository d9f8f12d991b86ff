"""The package managers: conda-forge into the checkout, and Debian's into the system."""

import functools
import os
import shutil
from pathlib import Path

from .process import FETCHED, SetupError, call, locked, output_of, say


def conda_install(spec: str) -> Path:
    """The folder that holds this conda-forge package, fetched unless it is already there.

    Each package has a folder of its own, so a fetch that fails or is interrupted spoils no other.
    """
    prefix = FETCHED / "conda" / spec.partition("=")[0]
    finished = prefix / "installed.txt"
    with locked(prefix.name):
        if finished.exists() and finished.read_text() == spec:
            return prefix
        manager = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if manager is None:
            raise SetupError(f"fetching conda-forge's {spec} needs micromamba, mamba or conda on PATH.")
        say(f"fetching conda-forge's {spec} into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)
        call(manager, "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", spec)
        finished.write_text(spec)
    return prefix


def apt_install(*packages: str) -> None:
    """Install those of Debian's packages that are not installed."""
    with locked("apt"):
        missing = [
            package
            for package in packages
            if "ok installed" not in output_of("dpkg-query", "--show", "--showformat=${Status}", package)
        ]
        if not missing:
            return
        names = " ".join(missing)
        if not shutil.which("apt-get"):
            raise SetupError(f"installing Debian's {names} needs apt-get.")
        if os.geteuid() != 0 and not shutil.which("sudo"):
            raise SetupError(f"installing Debian's {names} needs root or sudo.")
        say(f"installing Debian's {names}")
        _update_package_lists()
        _apt_get("install", "-y", "--no-install-recommends", *missing)


@functools.cache
def _update_package_lists() -> None:
    try:
        _apt_get("update")
    except SetupError as error:
        # One dead third-party source fails the update, yet the install may well work.
        say(str(error))


def _apt_get(*args: str) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    options = ["-qq", "-o", "DPkg::Lock::Timeout=300"]
    call(*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", *options, *args)
