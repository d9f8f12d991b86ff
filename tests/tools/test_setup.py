"""The set-up's decisions, in a copy of tools/ on a pretend machine whose programs only take notes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"

PROGRAMS = {
    "python": """
        case "$*" in
        *" pip install "*) echo "pip $*" >>"$CALLS"; echo noise
                           sleep "${PIP_SECONDS:-0}"; exit "${PIP_STATUS:-0}";;
        *"import pip"*) echo 1;;
        *limits.features*) echo "features: subgroups"
                           [ ! -e "$MACHINE/old" ] || { [ -e "$MACHINE/new" ] && [ -z "$STAYS_DEFAULT" ]; } &&
                           echo matrices packed_dots; true;;
        *" pytest "*) printf '%s\\n' "$@"
                      echo "pytest $SHADEGRAD_TEST_WITHOUT|$SHADEGRAD_TEST_ONLY|$VK_DRIVER_FILES" >>"$CALLS"
                      [ -z "$SHADEGRAD_TEST_ONLY" ] && exit "${FIRST:-0}" || exit "${SECOND:-0}";;
        *) exec "$REAL_PYTHON" "$@";;
        esac""",
    "shadegrad": 'pwd; printf "%s\\n" "$@"; env >"$MACHINE/env"; exit "${STATUS:-0}"',
    "glslangValidator": 'echo "Glslang Version: ${GLSLANG_VERSION:-10:11.8.0}"',
    "micromamba": """
        for spec; do [ "$previous" = -p ] && prefix=$spec; previous=$spec; done
        echo "conda $spec" >>"$CALLS"; echo noise
        mkdir -p "$prefix/bin" "$prefix/lib" "$prefix/share/vulkan/icd.d"
        [ -z "$CONDA_FAILS" ] || exit 1
        case $spec in
        glslang) printf '#!/bin/sh\\necho "Glslang Version: 11:16.0.0"' >"$prefix/bin/glslang"
                 chmod +x "$prefix/bin/glslang";;
        libvulkan-loader) : >"$prefix/lib/libvulkan.so.1"; : >"$MACHINE/loader";;
        mesa-lavapipe*) : >"$prefix/lib/libvulkan_lvp.so"; : >"$MACHINE/driver"; : >"$MACHINE/new"
                        echo '{"ICD": {}}' >"$prefix/share/vulkan/icd.d/lvp_icd.x86_64.json";;
        esac""",
    "apt-get": 'for last; do :; done; echo "apt $last" >>"$CALLS"; echo noise',
    "sudo": 'exec "$@"',
    "dnf": "exit 1",
}

PRETEND_PROBE = """
import os
import types

Device = types.SimpleNamespace

def probe():
    loader, driver = (os.path.exists(f"{os.environ['MACHINE']}/{name}") for name in ("loader", "driver"))
    device = Device(kind=os.environ.get("DEVICE_KIND", "discrete"))
    return types.SimpleNamespace(has_loader=loader, devices=[device] * (loader and driver))
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.checkout = folder / "a checkout"
        self.bin = folder / "bin"
        self.bin.mkdir()
        shutil.copytree(TOOLS, self.checkout / "tools", ignore=shutil.ignore_patterns("__pycache__"))
        (self.checkout / "pyproject.toml").write_text("")
        (self.checkout / "tools/bootstrap/vulkan_probe.py").write_text(PRETEND_PROBE)
        for name in ("chmod", "dirname", "env", "mkdir", "sleep"):
            (self.bin / name).symlink_to(shutil.which(name))
        (self.checkout / ".venv/bin").mkdir(parents=True)
        for name in ("python", "shadegrad"):
            self._write_program(self.checkout / ".venv/bin" / name)

    def _write_program(self, path):
        path.write_text(f"#!/bin/sh\n{PROGRAMS[path.name]}\n")
        path.chmod(0o755)

    def has(self, *things):
        for name in things:
            if name in PROGRAMS:
                self._write_program(self.bin / name)
            else:
                (self.folder / name).touch()

    def start(self, *args, tool="run", **env):
        env |= {
            "PATH": str(self.bin),
            "MACHINE": str(self.folder),
            "CALLS": str(self.folder / "calls"),
            "REAL_PYTHON": sys.executable,
        }
        command = [self.checkout / "tools" / tool, *args]
        return subprocess.Popen(
            command, cwd=self.folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    def run(self, *args, **options):
        process = self.start(*args, **options)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def calls(self, program):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line.removeprefix(f"{program} ") for line in lines if line.startswith(program)]

    def environment(self):
        """That of the last `shadegrad` command."""
        return dict(line.split("=", 1) for line in (self.folder / "env").read_text().splitlines())


@pytest.fixture
def bare(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def equipped(bare):
    bare.has("loader", "driver", "glslangValidator", "micromamba", "apt-get", "sudo")
    return bare


def test_passes_on_arguments_directory_and_status(equipped):
    result = equipped.run("emit", "two words", STATUS="3")
    assert result.stdout.splitlines() == [str(equipped.folder), "emit", "two words"]
    assert result.returncode == 3


def test_an_equipped_machine_is_left_alone_and_the_second_run_is_silent(equipped):
    equipped.run()
    assert equipped.run().stderr == ""
    assert (len(equipped.calls("pip")), equipped.calls("conda"), equipped.calls("apt")) == (1, [], [])
    assert not {"LD_LIBRARY_PATH", "XDG_DATA_DIRS"} & equipped.environment().keys()


def test_reinstalls_when_pyproject_changes(equipped):
    equipped.run()
    (equipped.checkout / "pyproject.toml").write_text("# changed")
    equipped.run()
    assert len(equipped.calls("pip")) == 2


def test_reinstalls_after_an_install_that_did_not_finish(equipped):
    equipped.run()
    assert equipped.run(tool="test", PIP_STATUS="1").returncode == 1
    assert equipped.run().returncode == 0
    assert len(equipped.calls("pip")) == 3


def test_the_install_for_tests_serves_run_too(equipped):
    for tool in ("test", "run", "test"):
        equipped.run(tool=tool)
    (install,) = equipped.calls("pip")
    assert install.endswith(f"{equipped.checkout}[dev,models]")


def test_two_starts_together_install_and_fetch_once(bare):
    bare.has("loader", "micromamba")
    processes = [bare.start(PIP_SECONDS="0.5") for _ in range(2)]
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    assert len(bare.calls("pip")) == 1
    assert bare.calls("conda") == ["mesa-lavapipe=26.2", "glslang"]


def test_quick_tests_leave_out_heavy_ones_and_keep_the_callers_paths(equipped):
    (equipped.folder / "test_x.py").touch()
    arguments = equipped.run("test_x.py::one", "-k", "bin", tool="test").stdout.splitlines()
    assert arguments[-7:] == ["-n", "2", "-m", "not heavy", f"{equipped.folder}/test_x.py::one", "-k", "bin"]


def test_debian_12s_driver_and_glslang_get_newer_ones_beside_them_for_the_tests_only(equipped):
    equipped.has("old")
    equipped.run()
    assert equipped.calls("conda") == []
    assert equipped.run(tool="test", DEVICE_KIND="software").returncode == 0
    assert equipped.calls("conda") == ["glslang", "mesa-lavapipe=26.2"]
    assert (equipped.calls("pytest"), equipped.calls("apt")) == (["||"], [])


@pytest.mark.parametrize(
    ("first", "second", "status"), [(0, 5, 0), (5, 0, 0), (1, 0, 1), (0, 1, 1), (5, 5, 5)]
)
def test_the_users_device_runs_what_it_can_and_lavapipe_the_rest(equipped, first, second, status):
    equipped.has("old")
    settings = {
        "STAYS_DEFAULT": "1",
        "VK_DRIVER_FILES": "mine.json",
        "FIRST": str(first),
        "SECOND": str(second),
    }
    assert equipped.run(tool="test", **settings).returncode == status
    fetched = equipped.checkout / ".tools/share/vulkan/icd.d/lvp_icd.json"
    assert equipped.calls("pytest") == ["matrices packed_dots||mine.json", f"|matrices packed_dots|{fetched}"]


def test_without_conda_the_tests_run_and_the_user_is_told_why_some_fail(bare):
    bare.has("loader", "driver", "glslangValidator", "old")
    assert "needs micromamba, mamba or conda on PATH. Those tests will fail" in bare.run(tool="test").stderr
    assert bare.calls("pytest") == ["||"]


def test_a_bare_machine_gets_everything_from_conda_and_nothing_is_hidden(bare):
    bare.has("micromamba", "apt-get", "sudo")
    assert bare.run().stdout == f"{bare.folder}\n\n"
    assert bare.calls("conda") == ["libvulkan-loader", "mesa-lavapipe=26.2", "glslang"]
    assert bare.calls("apt") == []

    env = bare.environment()
    assert "VK_DRIVER_FILES" not in env
    assert os.listdir(env["LD_LIBRARY_PATH"]) == ["libvulkan.so.1"]
    *system, fetched = env["XDG_DATA_DIRS"].split(":")
    assert "/usr/share" in system
    (manifest,) = Path(fetched).glob("vulkan/icd.d/*.json")
    assert (manifest.parent / json.loads(manifest.read_text())["ICD"]["library_path"]).exists()

    assert bare.run().stderr == ""
    assert bare.environment() == env


@pytest.mark.parametrize(("kind", "position"), [("software", 0), ("discrete", -1)])
def test_the_fetched_driver_loads_before_software_but_after_a_gpu(equipped, kind, position):
    (equipped.folder / "driver").unlink()
    equipped.run()
    equipped.run(DEVICE_KIND=kind, XDG_DATA_DIRS="/theirs")
    folders = equipped.environment()["XDG_DATA_DIRS"].split(":")
    assert folders.pop(position) == str(equipped.checkout / ".tools/share")
    assert folders == ["/theirs"]


def test_a_driver_without_a_loader_gets_only_the_loader(equipped):
    (equipped.folder / "loader").unlink()
    equipped.run()
    assert equipped.calls("conda") == ["libvulkan-loader"]


def test_the_users_choice_of_driver_stands(equipped):
    (equipped.folder / "driver").unlink()
    assert "VK_DRIVER_FILES names no working" in equipped.run(VK_DRIVER_FILES="/nonexistent").stderr
    assert equipped.calls("conda") == []
    assert equipped.environment()["VK_DRIVER_FILES"] == "/nonexistent"


def test_an_old_glslang_is_replaced_unless_the_user_chose_one(equipped):
    equipped.run(GLSLANG_VERSION="8.13.3559", SHADEGRAD_GLSLANG="mine")
    assert equipped.calls("conda") == []
    equipped.run(GLSLANG_VERSION="8.13.3559")
    assert equipped.calls("conda") == ["glslang"]


def test_debian_stands_in_when_conda_fails_and_conda_is_tried_again(equipped):
    (equipped.folder / "driver").unlink()
    assert equipped.run(CONDA_FAILS="1").stdout == f"{equipped.folder}\n\n"
    assert equipped.calls("apt") == ["update", "mesa-vulkan-drivers"]
    equipped.run()
    assert equipped.calls("conda") == ["mesa-lavapipe=26.2"] * 2


def test_other_systems_are_told_their_command_and_the_program_still_runs(bare):
    bare.has("dnf")
    result = bare.run()
    assert "sudo dnf install vulkan-loader" in result.stderr
    assert result.returncode == 0


def test_no_suitable_python(bare):
    shutil.rmtree(bare.checkout / ".venv")
    result = bare.run()
    assert (result.returncode, result.stdout) == (1, "")
    assert "Python 3.11 or later" in result.stderr


def test_the_real_probe_is_not_fooled_by_a_manifest_without_a_device(tmp_path):
    def devices(**env):
        command = [sys.executable, TOOLS / "bootstrap/vulkan_probe.py"]
        return json.loads(subprocess.check_output(command, env=os.environ | env))

    manifest = tmp_path / "absent.json"
    driver = {"library_path": "libvulkan_absent.so", "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    assert devices()
    assert devices(VK_DRIVER_FILES=str(manifest), VK_ICD_FILENAMES=str(manifest)) == []
