"""The emitted WGSL in headless Chromium, which refuses much that wgpu accepts."""

import base64
import contextlib
import json
import os
import queue
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from shadegrad.cli import main
from shadegrad.core.cases import Case, Input
from shadegrad.core.profiles import profile
from shadegrad.core.view import buffer_sizes
from shadegrad.runtime.registry import OPS
from shadegrad.shaders.assemble import assemble
from shadegrad.testing.arguments import Arguments, plan_case
from shadegrad.testing.compare import nmse

pytestmark = pytest.mark.heavy

PAGE = Path(__file__).with_name("scripts") / "browser.html"
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-gpu-watchdog",
    "--no-first-run",
    # The browser has no business with any host but the test's own.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def serving(job, outcomes):
    """The address of the page, which fetches the job and posts its outcome."""
    pages = {"/": ("text/html", PAGE.read_bytes()), "/job": ("application/json", json.dumps(job).encode())}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, body = pages.get(self.path, ("text/plain", b""))
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            outcomes.put(json.loads(body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def in_chromium(folder, action, features=(), **job):
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; run `tools/test --all`, which provides it"
    # Chromium does not start as root with its sandbox.
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # It brings its own Vulkan driver and loader.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_")}
    outcomes = queue.SimpleQueue()
    with serving({"action": action, "features": features, **job}, outcomes) as address:
        browser = subprocess.Popen([chromium, *flags, address], env=environment)
        ended = threading.Thread(target=lambda: outcomes.put({"error": f"ended with {browser.wait()}"}))
        ended.start()
        try:
            outcome = outcomes.get(timeout=900)
        finally:
            browser.terminate()
            ended.join()
    assert "error" not in outcome, f"Chromium: {outcome['error']}"
    return outcome["value"]


@pytest.mark.parametrize(
    ("schedule", "features"), [("portable", []), ("subgroup", ["subgroups"]), ("packed", [])]
)
def test_all_emitted_wgsl_compiles(tmp_path, schedule, features):
    shaders = {}
    for op in [name for name in OPS if schedule in OPS[name].schedules]:
        assert main(["emit", op, "--lang", "wgsl", "--schedule", schedule, "-o", str(tmp_path / op)]) == 0
        emitted = {path.name: path.read_text() for path in (tmp_path / op).glob("*.wgsl")}
        assert emitted
        shaders |= emitted
    # Every variant is validated. SwiftShader is slow to make pipelines, so each kernel's first becomes one.
    linked = [name for name in shaders if name.endswith(".0.wgsl")]
    assert linked
    complaints = in_chromium(tmp_path, "compile", features, shaders=shaders, linked=linked)
    assert complaints.keys() == shaders.keys()
    refused = [f"{name}:{message}" for name, messages in complaints.items() for message in messages]
    assert not refused, "\n".join(refused)


def test_a_divergent_barrier_is_refused(tmp_path):
    """Shows that the browser's complaints do come back."""
    code = """@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) lane: u32) {
        if (lane == 0u) { workgroupBarrier(); }
    }"""
    complaints = in_chromium(tmp_path, "compile", shaders={"bad": code}, linked=[])
    assert "uniform control flow" in complaints["bad"][0]


def test_attention_gives_the_reference_values(tmp_path):
    op, keys = OPS["attention"], Input((1, 2, 70, 32))
    case = Case(q=Input((1, 4, 45, 32)), k=keys, v=keys, causal=True)
    plan, arguments = plan_case(op, case, profile("webgpu-default"), "portable"), Arguments(op, case)
    buffers = [array.astype(np.float32).tobytes() for array in arguments.arrays.values()]
    # All ones is NaN, so an element that is never stored shows.
    buffers += [b"\xff" * sum(buffer_sizes(slot.view)) for slot in plan.slots]
    launches = [
        {
            "code": assemble(stage.shader, "wgsl", browser=True).text,
            "windows": [window._asdict() for window in launch.windows],
            "params": base64.b64encode(launch.params).decode(),
            "groups": launch.groups,
        }
        for stage in plan.stages
        for launch in stage.launches
    ]
    out = plan.outputs[0]
    padded = [base64.b64encode(data + bytes(-len(data) % 16)).decode() for data in buffers]
    result = in_chromium(tmp_path, "run", buffers=padded, launches=launches, result=out.slot)
    values = np.frombuffer(base64.b64decode(result), np.float32, out.size).reshape(out.shape)
    assert nmse(values, arguments.expected()[0]) <= op.tolerance("f32")
