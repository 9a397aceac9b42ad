"""Both systems, started on the same GGUF file and driven by `shardwright bench`."""

import asyncio
import functools
import http.client
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.llama_cpp import LlamaCpp
from shardwright_cli.commands.bench import Load, run_load, summarize
from tests.support.local import serve
from tests.support.manifests import manifest

CONTEXT = 8192


@dataclass
class Server:
    url: str
    pids: list[int]  # of the processes that hold layers, in order

    def exchanges(self, seconds=None, **load):
        """Raises TimeoutError if they take more than `seconds` in all."""
        load = Load(f"{self.url}/v1", **{"chat": False, "model": "any", **load})
        return asyncio.run(asyncio.wait_for(run_load(load), seconds))

    def bench(self, **load):
        found = summarize(self.exchanges(**load))
        assert not found["failed"], found["errors"]
        return found


class Build:
    """A CMake build folder of llama.cpp."""

    def __init__(self, folder):
        settings = dict(re.findall(r"^(\w+):\w+=(.*)", Path(folder, "CMakeCache.txt").read_text(), re.M))
        if (settings["CMAKE_BUILD_TYPE"], settings["GGML_RPC"]) != ("Release", "ON"):
            raise SystemExit(f"{folder} must be built with -DCMAKE_BUILD_TYPE=Release -DGGML_RPC=ON")
        self._llama = LlamaCpp(Path(folder, "bin"), settings["CMAKE_HOME_DIRECTORY"])
        self._files = Path(folder, "shardwright-models").resolve()

    def gguf(self, checkpoint, name, kind):
        """Made by llama.cpp's own tools, once."""
        self._files.mkdir(exist_ok=True)
        if not (file := self._files / f"{name}-{kind}.gguf").exists():
            draft = file.with_suffix(".draft")
            if kind == "F16":
                self._llama.convert(checkpoint, draft)
            else:
                self._llama.quantize(self.gguf(checkpoint, name, "F16"), draft, kind)
            draft.replace(file)
        return file

    @contextmanager
    def serve(self, file, shards, threads):
        """With one shard there is no RPC. `threads` is for each RPC server, and for llama-server."""
        flags = ["-m", file, "-c", CONTEXT, "-np", 8, "-t", threads[1], "--no-cache-prompt", "--cache-ram", 0]
        rpc_flags = [["-t", threads[0]]] * shards if shards > 1 else []
        with (
            tempfile.TemporaryDirectory() as folder,
            llama_server(self._llama.tools, flags, rpc_flags, Path(folder, "log")) as server,
        ):
            yield server


@contextmanager
def llama_server(tools, flags, rpc_flags, log, seconds=60):
    """llama-server, over an RPC server for each list in `rpc_flags`. All of them write to the file `log`."""
    with ExitStack() as stack:
        addresses, pids = [], []
        for own in rpc_flags:
            command = [tools / "ggml-rpc-server", *own, "-p", (port := free_port())]
            pids.append(stack.enter_context(started(command, log, functools.partial(listens, port), seconds)))
            addresses.append(f"127.0.0.1:{port}")
        remote = ["--rpc", ",".join(addresses), "-ngl", 999] if addresses else []
        # --rpc comes first, because a --device among the flags can name only the servers that are known by then.
        command = [tools / "llama-server", *remote, *flags, "--port", (port := free_port())]
        url = f"http://127.0.0.1:{port}"
        pid = stack.enter_context(started(command, log, functools.partial(is_healthy, url), seconds))
        yield Server(url, pids or [pid])


@contextmanager
def ours(file, shards, **spec):
    """Each shard on a node that it must stay on, with encryption as by default."""
    nodes = [{"node": f"node-{number}"} for number in range(shards)]
    spec = {"shards": nodes, "prefixReuse": False, "speculation": False, **spec}
    with serve(manifest(file, model={"maxSeqLen": CONTEXT}, **spec)) as served:
        server = Server(served.url, [shard["pid"] for shard in served.shards()])
        server.served = served
        yield server


@contextmanager
def started(command, log, is_ready, seconds):
    """Run a server for the length of the block, which begins once `is_ready()`, and yield its process id."""
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                what = f"was not ready in {seconds} s" if process.poll() is None else f"ended with {process.returncode}"
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-3:])
                raise RuntimeError(f"{Path(command[0]).name} {what}; its log ends:\n{last_lines}")
            time.sleep(0.1)
        yield process.pid
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_healthy(url):
    # Not httpx2, whose every new client loads the system's certificates: polling would slow the start that it times.
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=2)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
