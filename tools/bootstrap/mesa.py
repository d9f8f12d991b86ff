"""A Debian suite's GPU drivers, mock kernels and validation layer, unpacked into a folder, not installed."""

import platform
import shutil
import tempfile
from pathlib import Path

from .managers import apt_install
from .process import FETCHED, SetupError, call, locked, output_of, say

FIXED_SUITE = "trixie"
SUITES = (FIXED_SUITE, "sid")
PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "vulkan-validationlayers", "libdrm-dev", "libvulkan-dev")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def provide(suite: str = FIXED_SUITE, folder: Path | None = None) -> Path:
    """The folder whose `root` holds the packages' files. One that has them already is left as it is."""
    folder = (folder or FETCHED / "mesa" / suite).resolve()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SetupError("Mesa's mock devices are set up for Linux on x86-64 only.")
    if not shutil.which("cc"):
        apt_install("gcc", "libc6-dev")
    with locked(f"mesa-{suite}"):
        if not (folder / "root").is_dir():
            if folder.exists() and not all(path.name.startswith(".draft") for path in folder.iterdir()):
                raise SetupError(f"{folder} holds other files and no drivers; name a new or empty folder.")
            _fetch(suite, folder)
    return folder


def _fetch(suite: str, folder: Path) -> None:
    """`root` appears whole, by a rename."""
    source = f"deb [signed-by={_KEYRING}] {_mirror()} {suite} main\n"
    say(f"fetching Debian {suite}'s Mesa into {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as name:
        draft = Path(name)
        # Under root, apt downloads as a user of its own.
        draft.chmod(0o755)
        for part in ("lists/partial", "archives/partial", "parts", "root"):
            (draft / part).mkdir(parents=True)
        (draft / "sources.list").write_text(source)
        # With nothing marked as installed, apt fetches every dependency, down to the suite's C library.
        (draft / "status").touch()
        settings = {
            "Dir::Etc::SourceList": draft / "sources.list",
            "Dir::Etc::SourceParts": draft / "parts",
            "Dir::Cache": draft,
            "Dir::State::Lists": draft / "lists",
            "Dir::State::status": draft / "status",
            "Acquire::Languages": "none",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        call(*apt, "update")
        call(*apt, "install", "--download-only", "--yes", "--no-install-recommends", *PACKAGES)
        for package in sorted(draft.glob("archives/*.deb")):
            call("dpkg-deb", "--extract", package, draft / "root")
        (draft / "root").rename(folder / "root")


def _mirror() -> str:
    """Where this machine gets its own release. That is known before any `apt-get update`."""
    system = platform.freedesktop_os_release()
    sources = output_of("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)")
    for line in sources.splitlines():
        address, _, release = line.partition(" ")
        if system["ID"] == "debian" and release == system.get("VERSION_CODENAME"):
            return address
    raise SetupError("fetching Mesa's mock devices needs Debian, with a mirror in apt's sources.")
