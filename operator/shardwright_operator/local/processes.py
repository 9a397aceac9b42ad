"""A member as a child process, restarted as a kubelet would."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from shardwright.protocol.control import Address, Problem
from shardwright.runtime import logs
from shardwright_operator.platform import Instance

HOST = "127.0.0.1"
_LONGEST_BACK_OFF = 10
_STEADY_SECONDS = 10


class Child:
    def __init__(
        self,
        module: str,
        flags: list[str],
        environment: Mapping[str, str],
        on_change: Callable[[], None],
        listener: socket.socket | None = None,
        verbose: bool = False,
    ) -> None:
        """`listener` is the gateway's public socket. It outlives the process, so clients queue through a restart."""
        self._command = [sys.executable, "-P", "-m", module, "--exit-with-parent", *flags]
        self._environment, self._on_change, self._listener, self._verbose = environment, on_change, listener, verbose
        self._restarts = 0
        self._trouble: Problem | None = None
        self._start()
        self._supervising = asyncio.create_task(self._supervise())

    def _start(self) -> None:
        # The sockets are opened here and handed down, so no other program can take a port in between.
        with ExitStack() as ours:
            control, operator = (ours.enter_context(socket.create_server((HOST, 0))) for _ in range(2))
            links, probes = map(ours.enter_context, _port_pair())
            descriptors = [sock.fileno() for sock in (control, operator, self._listener or links, probes)]
            self._ports = operator.getsockname()[1], probes.getsockname()[1]
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [*self._command, "--sockets", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if self._verbose else self._errors,
                env=self._environment,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which stops them in order
            )

    async def _supervise(self) -> None:
        delay = 0.0
        while True:
            began = time.monotonic()
            while self._process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            self._errors.seek(max(self._errors.seek(0, 2) - 500, 0))
            last_words = logs.last_words(self._errors.read().decode(errors="replace"))
            self._trouble = Problem(reason="Crashing", message=f"exit code {self._process.returncode} {last_words}")
            self._restarts += 1
            self._reap()
            self._on_change()
            delay = 0 if time.monotonic() - began > _STEADY_SECONDS else delay
            await asyncio.sleep(delay)
            delay = min(2 * delay or 0.25, _LONGEST_BACK_OFF)
            self._start()
            self._on_change()

    def instance(self, node: str | None) -> Instance:
        running = self._process.returncode is None
        address = Address(host=HOST if running else None, port=self._ports[1])
        pid = self._process.pid if running else None
        return Instance(node, address, self._ports[0], self._restarts, self._trouble, pid=pid)

    def restart(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        self._supervising.cancel()
        self._process.kill()
        self._reap()

    def _reap(self) -> None:
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        self._errors.close()


def _port_pair() -> tuple[socket.socket, socket.socket]:
    """A TCP and a UDP socket with one port number."""
    for attempts_left in range(100, -1, -1):
        links, probes = socket.create_server((HOST, 0)), socket.socket(type=socket.SOCK_DGRAM)
        try:
            probes.bind(links.getsockname())
            break
        except OSError:
            links.close()
            probes.close()
            if not attempts_left:
                raise
    return links, probes
