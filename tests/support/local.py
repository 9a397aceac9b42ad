"""Running the real command."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.clients import Client, eventually
from tests.support.manifests import save

COMMAND = str(Path(sys.executable).with_name("shardwright"))
# A shell starts a background job with SIGINT ignored, and the command would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def shardwright(*arguments, env=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


class Served(Client):
    def __init__(self, process, log, folder):
        self.process, self._log, self.nodes_file = process, log, folder / "nodes.yaml"
        eventually(lambda: "Serving" in self.log() or process.poll() is not None, 120)
        assert process.poll() is None, self.log()
        super().__init__(re.search(r"(http://\S+)/v1", self.log())[1])
        eventually(lambda: all("pid" in shard for shard in self.shards()))

    def log(self):
        return self._log.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def worker_reports(self):
        """From each worker's control port: the one that it listens on with TCP alone."""
        for shard in self.shards():
            sockets = psutil.Process(shard["pid"]).net_connections()
            (port,) = {s.laddr.port for s in sockets if s.status == "LISTEN"} - {
                s.laddr.port for s in sockets if s.type == socket.SOCK_DGRAM
            }
            yield self.http.get(f"http://127.0.0.1:{port}/report").json()

    def set_nodes(self, *nodes):
        save(self.nodes_file, *nodes)


@contextmanager
def serve(manifest, nodes=None, env=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = ["run", save(folder / "model.yaml", manifest), "--port", "0"]
        arguments += ["--nodes", save(folder / "nodes.yaml", *nodes)] if nodes else []
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([COMMAND, *arguments], stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            yield Served(process, folder / "log", folder)
        except BaseException:
            print((folder / "log").read_text())
            raise
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
