"""Opens a page in headless Chromium, from a server on the loopback address."""

import contextlib
import json
import os
import queue
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "portability" / "scripts"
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
def serving(folder, outcomes):
    """The address of the folder. What a page posts goes into `outcomes`."""

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            outcomes.put(json.loads(body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def run_page(folder, page, job):
    """Serves the folder with one of the scripts' pages, which fetches job.json and posts its outcome."""
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; run `tools/test --all`, which provides it"
    shutil.copy(SCRIPTS / page, folder)
    (folder / "job.json").write_text(json.dumps(job))
    # Chromium does not start as root with its sandbox.
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # It brings its own Vulkan driver and loader.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_")}
    outcomes = queue.SimpleQueue()
    with serving(folder, outcomes) as address:
        browser = subprocess.Popen([chromium, *flags, address + page], env=environment)
        ended = threading.Thread(target=lambda: outcomes.put({"error": f"ended with {browser.wait()}"}))
        ended.start()
        try:
            outcome = outcomes.get(timeout=900)
        finally:
            browser.terminate()
            ended.join()
    assert "error" not in outcome, f"Chromium: {outcome['error']}"
    return outcome["value"]
