"""Work whose cost a stranger chooses, done in a process of its own, where the kernel limits time and memory.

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

# Not the hub's token, nor anything else that the gateway was given.
_PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "TZ")
_STARVED_SECONDS = 60  # its limit is on processor time, which a busy machine does not use up
SPARE_SECONDS = 10
_LENGTH_BYTES = 4


class OverLimitError(Exception):
    """Its text says what the job took too much of."""


class Sandbox:
    """Processes that each run `module`, which calls `serve`. One is started whenever none is idle, and one is kept."""

    def __init__(self, module: str, memory_bytes: int, result_bytes: int) -> None:
        self._command = [sys.executable, "-P", "-m", module, str(memory_bytes)]
        self._result_bytes = result_bytes
        self._idle: list[_Process] = []
        self._lock, self._is_trim_due = threading.Lock(), False

    def run(self, job: object, seconds: float) -> Any:
        process = self._take()
        try:
            _send(process.link, [job, seconds])
            result = _receive(process.link, self._result_bytes)
        except (OSError, EOFError, ValueError) as error:
            # A closed link means that it is ending, and how it ends says why.
            with suppress(subprocess.TimeoutExpired):
                process.child.wait(0 if isinstance(error, TimeoutError | ValueError) else 5)
            is_slow = isinstance(error, TimeoutError) or process.child.returncode == -signal.SIGPROF
            process.end()
            raise OverLimitError("time" if is_slow else "memory") from None
        with self._lock:
            self._idle.append(process)
            if len(self._idle) > 1 and not self._is_trim_due:
                timer = threading.Timer(SPARE_SECONDS, self._trim)
                self._is_trim_due = timer.daemon = True
                timer.start()
        return result

    def _trim(self) -> None:
        with self._lock:
            spare, self._idle, self._is_trim_due = self._idle[1:], self._idle[:1], False
        for process in spare:
            process.end()

    def _take(self) -> "_Process":
        with self._lock, suppress(IndexError):
            while (process := self._idle.pop()).child.poll() is not None:
                process.end()
            return process
        return _Process(self._command)


class _Process:
    def __init__(self, command: list[str]) -> None:
        self.link, theirs = socket.socketpair()
        with theirs:
            environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
            self.child = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
            )
        self.end = weakref.finalize(self, _end, self.child, self.link)
        self.link.settimeout(_STARVED_SECONDS)
        try:
            _receive(self.link, 16)
        except (OSError, EOFError):
            self.end()
            raise ChildProcessError(f"{' '.join(command)} does not start") from None


def _end(child: subprocess.Popen[bytes], link: socket.socket) -> None:
    link.close()
    child.kill()
    child.wait()


def serve(work: Callable[[Any], object]) -> None:
    """The other side. It ends when the gateway does, or when a job takes too much."""
    link = socket.socket(fileno=0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even in the middle of compiled code
    limits = {resource.RLIMIT_AS: int(sys.argv[1]), resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # a lower limit is already set, or macOS has no such limit
            resource.setrlimit(kind, (most, most))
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


def _receive(link: socket.socket, most: int) -> Any:
    if (length := int.from_bytes(_exactly(link, _LENGTH_BYTES))) > most:
        raise ValueError("it is too long")
    return json.loads(_exactly(link, length).decode(errors="surrogatepass"))


def _exactly(link: socket.socket, length: int) -> bytearray:
    left = memoryview(data := bytearray(length))
    while left:
        if not (count := link.recv_into(left)):
            raise EOFError
        left = left[count:]
    return data
