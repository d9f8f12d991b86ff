"""Runs each page's code blocks in order, as a reader would, in a folder with the files that they name."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_run import RECORDS

from shadegrad.models import write_gguf

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NARROWED = {
    r"tools/test\b.*": "--collect-only tests/core",
    r"tools/run test-ops|shadegrad test-ops$": "-o add",
    r"shadegrad fuzz --seed.*": "-o geglu --cases 2",
    r"shadegrad fuzz --load.*": "--cases 4",
    r"shadegrad fuzz .*--plans-only": "--cases 2",
    r"shadegrad tune( --limits \S+)?": "-b vulkan --load examples/l2_normalize.py",
    r"\S+ generate .*": "-n 4",
    r".* finetune .*tickets.*": "-c 64 --lora-rank 4 --lora-modules attn_q,attn_v --max-steps 2",
    r".* finetune .*": "-c 64 --lora-rank 4 --lora-modules attn_q,attn_v",
    r"tools/bench --save.*": "--offline -s peers -p softmax --only vulkan webgpu ggml",
    r"tools/bench -s.*": "--offline -p softmax --only vulkan",
}
"""Commands that take minutes, and what is added to them here to take seconds."""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [line for language, code in blocks(page) if language == "sh" for line in code.splitlines()]
    return [re.sub(r"\s+# .*", "", line) for line in lines]


def run(command, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    environment.pop("SHADEGRAD_DEVICE", None)
    if "tune" in str(command):
        environment["SHADEGRAD_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]!r}\n{done.stderr.decode()[-4000:]}"
    return done.stdout


@pytest.fixture
def folder(tmp_path, plain_model):
    write_gguf(plain_model, tmp_path / "model.gguf", "q8_0", progress=False)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS[:4])))
    (tmp_path / "docs").mkdir()
    for name in ("examples", "tests", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.heavy
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_says(page, folder, plain_model):
    for command in commands(page):
        if page.name == "tutorial.md":
            # Training the real model would take minutes.
            command = command.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(plain_model))
        added = next((more for start, more in NARROWED.items() if re.fullmatch(start, command)), "")
        run(["sh", "-c", f"{command} {added}"], folder)
    if program := "\n".join(code for language, code in blocks(page) if language == "python"):
        (folder / "page.py").write_text(program)
        printed = iter(run([sys.executable, "page.py"], folder).decode().splitlines())
        assert [line for line in re.findall(r"# prints (.*)", program) if line not in printed] == []


def test_no_block_escapes():
    assert {language for page in PAGES for language, _ in blocks(page)} <= {"python", "sh", "text"}
    assert all(page.read_text().count("```") == 2 * len(blocks(page)) for page in PAGES)
    everything = [command for page in PAGES for command in commands(page)]
    assert [each for each in NARROWED if not any(re.fullmatch(each, line) for line in everything)] == []


@pytest.mark.heavy
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_as_a_script(example, tmp_path):
    assert run([sys.executable, example], tmp_path).strip()
