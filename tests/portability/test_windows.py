"""What Windows does differently, acted out on any system."""

import ast
import errno
import io
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path, PureWindowsPath

import pytest

import shadegrad as sg
from shadegrad.cli import devices, main
from shadegrad.core import files, systems
from shadegrad.runtime import tuning

ROOT = Path(__file__).parents[2]
PACKAGE = Path(sg.__file__).parent


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(systems, "CURRENT", "windows")
    monkeypatch.setattr(files.time, "sleep", lambda _: None)


@pytest.fixture
def hold_open(windows, monkeypatch):
    """Has a file refuse to be replaced some number of times, as while another program has it open."""
    refusals, replace = Counter(), Path.replace

    def refusing(draft, path):
        if refusals[path] > 0:
            refusals[path] -= 1
            raise PermissionError(errno.EACCES, "Access is denied", str(draft))
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", refusing)
    return refusals.__setitem__


def test_a_file_that_is_open_for_a_moment_is_replaced_and_one_that_stays_open_is_named(hold_open, tmp_path):
    hold_open(path := tmp_path / "loss.csv", 2)
    with files.replacing(path) as file:
        file.write(b"first")
    hold_open(path, 1000)
    with pytest.raises(PermissionError, match=r"open in a program.*loss\.csv"), files.replacing(path) as file:
        file.write(b"second")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"first", [path])


@pytest.mark.parametrize("name", ["m:Q4.gguf", "why?.gguf", "NUL", "con.gguf", "Com1.a.b", "a./b", "a /b"])
def test_a_name_that_windows_reserves_is_refused(windows, tmp_path, name):
    with pytest.raises(OSError, match="Windows does not allow"), files.replacing(tmp_path / name):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", [r"C:\Zoë Łu\..\null.gguf", r"\\server\c$\.config\a.aux", r"\\?\D:\com10", r"D:.\console"]
)
def test_other_names_are_taken(windows, name):
    assert files.check_name(PureWindowsPath(name)) is None


def test_files_differ_on_a_drive_that_does_not_number_them(tmp_path, monkeypatch):
    one, other, stat = tmp_path / "one", tmp_path / "other", Path.stat
    one.touch()
    other.touch()
    monkeypatch.setattr(Path, "stat", lambda x, **how: os.stat_result((stat(x, **how)[0], *[0] * 9)))
    assert files.those_among([one, other], [tmp_path / ".." / tmp_path.name / "one"]) == [one]


def test_a_path_on_another_drive_has_no_relative_name():
    assert files.relative_name(Path("/run/a.gguf"), Path("/run/saved")) == "../a.gguf"
    far = files.relative_name(PureWindowsPath(r"C:\run\a.gguf"), PureWindowsPath(r"D:\saved"))
    assert PureWindowsPath(far) == PureWindowsPath(r"C:\run\a.gguf")


def test_a_command_is_quoted_for_cmd_and_powershell(windows):
    words = ["fuzz", "--load", r"C:\my ops\a.py", "--load", r"b\c.py", "-b", "vulkan:0", "a=1,b=2", "x@y", ""]
    assert (
        systems.command_line(words)
        == r'fuzz --load "C:\my ops\a.py" --load b\c.py -b vulkan:0 "a=1,b=2" "x@y" ""'
    )


@pytest.mark.parametrize(("terminal", "shown"), [(False, "Łu é".encode()), (True, b"\\u0141u \xe9")])
def test_output_survives_a_code_page(monkeypatch, terminal, shown):
    written = type("Bytes", (io.BytesIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "cp1252"))
    monkeypatch.setattr(devices, "run", lambda _: print("Łu é", end="", flush=True) is None)
    assert (main(["devices"]), written.getvalue()) == (0, shown)


def test_a_closed_pipe_ends_a_command_quietly(windows, capsys, monkeypatch, tmp_path):
    class Pipe(io.FileIO):
        closed_far_end = True

        def write(self, data):
            if self.closed_far_end:
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().write(data)

    with io.TextIOWrapper(io.BufferedWriter(pipe := Pipe(tmp_path / "pipe", "w"))) as stream:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(devices, "run", lambda _: print("unread") is None)
            status = main(["devices"])
        pipe.closed_far_end = False
    assert (status, capsys.readouterr().err, (tmp_path / "pipe").read_bytes()) == (1, "", b"")


def test_a_checkout_with_crlf_has_the_same_kernels(monkeypatch, tmp_path):
    fingerprint = tuning.fingerprint()
    shutil.copytree(PACKAGE, copy := tmp_path / "shadegrad", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (*copy.rglob("*.j2"), *copy.rglob("*.py")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setattr(tuning, "_PACKAGE", copy)
    assert tuning.fingerprint.__wrapped__() == fingerprint


def test_every_file_of_the_project_can_be_checked_out(windows):
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True).stdout
    paths = [PureWindowsPath(each) for each in listed.split("\0") if each]
    if not paths:
        pytest.skip("this is not a clone")
    for path in paths:
        files.check_name(path)
    # These paths are equal if they differ only in case.
    assert len(set(paths)) == len(paths)


def opens_text_in_the_locale(call):
    keywords = {each.arg for each in call.keywords}
    strings = [each.value for each in call.args if isinstance(getattr(each, "value", None), str)]
    if "encoding" in keywords or any(each.startswith("utf-") or "b" in each for each in strings):
        return False
    match call.func:
        case ast.Name("open") | ast.Attribute(attr="write_text" | "TextIOWrapper"):
            return True
        case ast.Attribute(attr="open" | "read_text"):
            # Methods of other classes than Path have these names too, but take other arguments.
            return len(strings) == len(call.args)
    return isinstance(call.func, ast.Attribute) and call.func.attr in ("run", "Popen") and "text" in keywords


def test_no_text_is_opened_in_the_encoding_of_the_locale():
    texts = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    found = [
        f"{path}:{node.lineno}"
        for path, text in texts.items()
        if re.search(r"\b(open|read_text|write_text|TextIOWrapper)\(|subprocess", text)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and opens_text_in_the_locale(node)
    ]
    assert found == []
