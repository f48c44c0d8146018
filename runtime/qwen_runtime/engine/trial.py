"""Compile grammars in a process of their own first, where running out of time, memory or stack harms nobody.

The child runs this file as a script, so it imports nothing of the package.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

MAX_SECONDS = 3  # of the processor
MAX_BYTES = 2**29
TOO_COSTLY = "too costly"
_STACK_BYTES = 2**21  # less than the parent's threads have
_WAIT = 5 * MAX_SECONDS
_FROM_OUTSIDE = (1, 2, 9, 15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM; the limits send others
_READY = b"<ready>"
_SYSTEM_HOLDS_LIMITS = sys.platform == "linux"  # macOS ignores the one on memory, and Windows has neither
_turns = threading.Semaphore(2)


def faults_of(grammars: list[str]) -> list[str]:
    """For each, the compiler's complaint or TOO_COSTLY; empty if it compiles.

    Raises TimeoutError if the child stalls or is killed, which may be the machine's fault and not a grammar's.
    """
    output = b""
    if grammars and Path(sys.executable or "").name.lower().startswith("python"):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "MALLOC_ARENA_MAX": "1"}
        command, given = [sys.executable, "-P", __file__], json.dumps(grammars).encode()
        try:
            with _turns:
                output, status = _run(command, given, environment)
        except subprocess.TimeoutExpired as error:
            raise TimeoutError from error
        except OSError:
            pass
        else:
            if -status in _FROM_OUTSIDE:
                raise TimeoutError
    if _READY not in output:  # a bundled application has no interpreter to start
        return [_fault(grammar) for grammar in grammars]
    faults = [json.loads(line) for line in output.partition(_READY)[2].strip().splitlines()]
    return faults + [TOO_COSTLY] * (len(grammars) - len(faults))


def _run(command: list[str], given: bytes, environment: dict[str, str]) -> tuple[bytes, int]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as child:
        try:
            if not _SYSTEM_HOLDS_LIMITS:
                threading.Thread(target=_hold_to_limits, args=[child], daemon=True).start()
            return child.communicate(given, _WAIT)[0], child.returncode
        finally:
            child.kill()


def _hold_to_limits(child: "subprocess.Popen[bytes]") -> None:
    import psutil  # here, since the child has no use for it

    with suppress(psutil.Error):  # it has ended
        started = psutil.Process(child.pid)
        while child.returncode is None:
            for process in (started, *started.children()):  # in a virtual environment on Windows, a launcher starts it
                if process.memory_info().rss > MAX_BYTES or sum(process.cpu_times()[:2]) > MAX_SECONDS:
                    return process.send_signal(getattr(signal, "SIGXCPU", signal.SIGTERM))
            time.sleep(0.01)


def _fault(grammar: str) -> str:
    """Some of the work waits for the first mask, so that is made too, over single bytes."""
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()[:2000]


def _report(grammars: list[str]) -> None:
    print(_READY.decode(), flush=True)
    for grammar in grammars:
        print(json.dumps(_fault(grammar)), flush=True)


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        for kind, limit in [
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, MAX_SECONDS),
            (resource.RLIMIT_DATA, MAX_BYTES),
        ]:
            with suppress(ValueError):
                resource.setrlimit(kind, (limit, limit + 1))  # at a hard limit on time, the signal is SIGKILL
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=[json.load(sys.stdin)]).start()
