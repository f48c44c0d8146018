"""Start the server, and have a client ask it each question: session.py CLIENT FOLDER QUESTIONS MODEL FLAG...

It runs only in a network namespace of its own, which has nothing but loopback. What all of them print goes to FOLDER.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from clients import CLIENTS, PORT

_OWN_NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def run_isolated(name, folder, questions, *server_arguments):
    """Every process in the namespace ends with it."""
    kept = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    command = [*_OWN_NAMESPACES, sys.executable, __file__, name, folder, json.dumps(questions), *server_arguments]
    subprocess.run(command, env=kept, stdin=subprocess.DEVNULL, timeout=600, check=True)
    return [(folder / f"output{number}.log").read_text() for number in range(len(questions))]


def _main(name, folder, questions, *server_arguments):
    if os.getpid() != 1 or [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("the clients run only in a namespace of their own, with loopback alone")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    client, folder = CLIENTS[name], Path(folder)
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir(exist_ok=True)
    for path, text in client.files.items():
        (home / path).parent.mkdir()
        (home / path).write_text(text)

    calls = json.dumps(client.calls).replace("PATH", str(project / "note.txt"))
    script = {"CALLS": calls, "REQUESTS": str(folder / "requests.jsonl")}
    command = [sys.executable, Path(__file__).with_name("scripted_server.py"), *server_arguments, "--port", str(PORT)]
    with (log := folder / "server.log").open("w") as errors:
        server = subprocess.Popen(command, env=os.environ | script, stderr=errors)
    while "listening on" not in log.read_text():
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)

    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "SHELL": "/bin/bash", **client.variables}
    for number, question in enumerate(json.loads(questions)):
        with (folder / f"output{number}.log").open("w") as output, (folder / "client.log").open("a") as errors:
            command = [*client.command, question]
            subprocess.run(command, env=variables, cwd=project, stdout=output, stderr=errors)


if __name__ == "__main__":
    _main(*sys.argv[1:])
