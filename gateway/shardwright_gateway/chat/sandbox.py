"""A sandbox for work whose cost a stranger chooses: a process of its own, where the kernel limits time and memory.

Jobs and results are JSON, so nothing that such a process writes is run by the gateway.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The process gets only these variables, and so not the hub's token or anything else that the gateway was given.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "TZ")
_WALL_CLOCK_SECONDS = 60  # a job's own limit is on processor time, which a busy machine does not use up
_EXIT_SECONDS = 5
SPARE_SECONDS = 10  # how long idle processes beyond the first are kept
_LENGTH_BYTES = 4


class OverLimitError(Exception):
    """A job that took too much. The error's text says of what: "time" or "memory"."""


class Sandbox:
    """A pool of processes that each run `module`, which calls `serve`. A new one starts whenever none is idle."""

    def __init__(self, module: str, memory_bytes: int, result_bytes: int) -> None:
        self._command = [sys.executable, "-P", "-m", module, str(memory_bytes)]
        self._result_bytes = result_bytes
        self._idle: list[_SandboxProcess] = []
        self._lock = threading.Lock()
        self._is_trim_due = False

    def run(self, job: object, seconds: float) -> Any:
        """Blocks until the job's result has come, or raises OverLimitError."""
        process = self._acquire()
        try:
            _send(process.link, [job, seconds])
            result = _receive(process.link, self._result_bytes)
        except (OSError, EOFError, ValueError) as error:
            # A closed link means that the process is ending, and how it ends says why.
            is_ending = not isinstance(error, TimeoutError | ValueError)
            with suppress(subprocess.TimeoutExpired):
                process.child.wait(_EXIT_SECONDS if is_ending else 0)
            is_slow = isinstance(error, TimeoutError) or process.child.returncode == -signal.SIGPROF
            process.end()
            raise OverLimitError("time" if is_slow else "memory") from None
        self._release(process)
        return result

    def _acquire(self) -> "_SandboxProcess":
        with self._lock:
            while self._idle:
                process = self._idle.pop()
                if process.child.poll() is None:
                    return process
                process.end()
        return _SandboxProcess(self._command)

    def _release(self, process: "_SandboxProcess") -> None:
        with self._lock:
            self._idle.append(process)
            if len(self._idle) > 1 and not self._is_trim_due:
                self._is_trim_due = True
                timer = threading.Timer(SPARE_SECONDS, self._trim)
                timer.daemon = True
                timer.start()

    def _trim(self) -> None:
        """Ends all idle processes but one."""
        with self._lock:
            spare = self._idle[1:]
            del self._idle[1:]
            self._is_trim_due = False
        for process in spare:
            process.end()


class _SandboxProcess:
    """One child process, and the socket that is its standard input."""

    def __init__(self, command: list[str]) -> None:
        self.link, child_end = socket.socketpair()
        with child_end:
            environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
            self.child = subprocess.Popen(
                command, stdin=child_end.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
            )
        self.end = weakref.finalize(self, _end, self.child, self.link)
        self.link.settimeout(_WALL_CLOCK_SECONDS)
        try:
            _receive(self.link, max_bytes=16)  # its word that it is ready
        except (OSError, EOFError):
            self.end()
            raise ChildProcessError(f"{' '.join(command)} does not start") from None


def _end(child: subprocess.Popen[bytes], link: socket.socket) -> None:
    link.close()
    child.kill()
    child.wait()


def serve(work: Callable[[Any], object]) -> None:
    """Runs jobs in the child process, which ends when the gateway does or when a job takes too much."""
    link = socket.socket(fileno=0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even in the middle of compiled code
    limits = {resource.RLIMIT_AS: int(sys.argv[1]), resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit is already set, or macOS has no such limit
            resource.setrlimit(kind, (limit, limit))
    _send(link, "ready")
    with suppress(EOFError):
        while True:
            _serve_one(link, work)


def _serve_one(link: socket.socket, work: Callable[[Any], object]) -> None:
    job, seconds = _receive(link, sys.maxsize)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    _send(link, work(job))
    signal.setitimer(signal.ITIMER_PROF, 0)


def _send(link: socket.socket, value: object) -> None:
    data = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
    link.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def _receive(link: socket.socket, max_bytes: int) -> Any:
    length = int.from_bytes(_read_exactly(link, _LENGTH_BYTES))
    if length > max_bytes:
        raise ValueError("it is too long")
    return json.loads(_read_exactly(link, length).decode(errors="surrogatepass"))


def _read_exactly(link: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    unfilled = memoryview(data)
    while unfilled:
        count = link.recv_into(unfilled)
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    return data
