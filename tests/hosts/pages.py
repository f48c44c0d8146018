"""Serve the example page on loopback, and drive it in Chromium."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/js"


def use_page(*steps, folder=EXAMPLE):
    """What the page shows after each step; browser.js lists the kinds."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install chromium, or name it in CHROMIUM"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script, url = Path(__file__).with_name("browser.js"), f"http://127.0.0.1:{server.server_port}/"
        command = ["node", script, chromium, url, json.dumps(steps, default=str)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
