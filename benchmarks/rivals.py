"""Both systems, started on the same GGUF file and driven by `shardwright bench`."""

import asyncio
import functools
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from benchmarks.llama_cpp import LlamaCpp
from shardwright_cli.bench import Load, drive, summary
from tests.support.clients import eventually
from tests.support.local import serve
from tests.support.manifests import manifest

CONTEXT = 8192


@dataclass
class Server:
    url: str
    pids: list[int]  # of the processes that hold layers, in order

    def exchanges(self, **load):
        return asyncio.run(drive(Load(f"{self.url}/v1", **{"chat": False, "model": "any", **load})))

    def bench(self, **load):
        found = summary(self.exchanges(**load))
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
        with ExitStack() as stack:
            start = functools.partial(_started, stack)
            ports = [_free_port() for _ in range(shards if shards > 1 else 0)]
            pids = [start(port, self._llama.tools / "ggml-rpc-server", "-t", threads[0], "-p", port) for port in ports]
            flags = ["-m", file, "-c", CONTEXT, "-np", 8, "-t", threads[1], "--no-cache-prompt", "--cache-ram", 0]
            flags += ["--rpc", ",".join(f"127.0.0.1:{port}" for port in ports), "-ngl", 99] if ports else []
            pid = start(port := _free_port(), self._llama.tools / "llama-server", *flags, "--port", port)
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: httpx2.get(f"{url}/health", trust_env=False).status_code == 200)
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


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _started(stack, port, *command):
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
    stack.callback(process.kill)

    def listens():
        assert process.poll() is None, log.seek(0) or log.read()[-2000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    eventually(listens)
    return process.pid
