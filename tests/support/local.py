"""Running the real command."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from shardwright.runtime.tls import calling_members
from tests.support.clients import Client, eventually
from tests.support.manifests import save

COMMAND = str(Path(sys.executable).with_name("shardwright"))
# A shell starts a background job with SIGINT ignored, and the command would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def shardwright(*arguments, env=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


class Member:
    """A worker's or gateway's process, as its flags describe it."""

    def __init__(self, pid):
        process = psutil.Process(pid)
        self.flags = flags = process.cmdline()
        self.role = flags[flags.index("-m") + 1].removeprefix("shardwright_")
        self.uid, self.name, tls = (flags[flags.index(flag) + 1] for flag in ("--cluster", "--name", "--tls"))
        self.keys = Path(tls).parent  # with a folder for each role
        ports = {item.fd: item.laddr.port for item in process.net_connections()}
        sockets = flags[flags.index("--sockets") + 1 :]
        self.control_port, self.operator_port, self.port = (ports[int(fd)] for fd in sockets[:3])

    def call(self, tls, method="GET", path="/report", body=None):
        """The status and body of the answer on the operator's port."""
        connection = http.client.HTTPConnection("127.0.0.1", self.operator_port, timeout=30)
        with closing(connection), socket.create_connection((connection.host, connection.port), 30) as plain:
            connection.sock = tls.wrap_socket(plain, server_hostname=self.role) if tls else plain
            connection.request(method, path, body and json.dumps(body), {"content-type": "application/json"})
            answer = connection.getresponse()
            return answer.status, answer.read()

    def report(self):
        return json.loads(self.call(calling_members((self.keys / "operator").resolve()))[1])


class Served(Client):
    def __init__(self, process, log, folder, key=None):
        self.process, self._log, self.nodes_file = process, log, folder / "nodes.yaml"
        eventually(lambda: "Serving" in self.log() or process.poll() is not None, 120)
        assert process.poll() is None, self.log()
        super().__init__(re.search(r"(http://\S+)/v1", self.log())[1])
        if key:
            self.http.headers["Authorization"], self.openai.api_key = f"Bearer {key}", key
        eventually(lambda: all("pid" in shard for shard in self.shards()))

    def log(self):
        return self._log.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children()

    def running(self, role):
        found = []
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * (f"shardwright_{role}" in child.cmdline())
        return found

    def workers(self):
        return [Member(shard["pid"]) for pipeline in self.status()["plan"]["pipelines"] for shard in pipeline["shards"]]

    def gateways(self):
        return [Member(child.pid) for child in self.running("gateway")]

    def worker_reports(self):
        return (worker.report() for worker in self.workers())

    def set_nodes(self, *nodes):
        save(self.nodes_file, *nodes)


@contextmanager
def serve(manifest, nodes=None, env=None, key=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = ["run", save(folder / "model.yaml", manifest), "--port", "0"]
        arguments += ["--nodes", save(folder / "nodes.yaml", *nodes)] if nodes else []
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([COMMAND, *arguments], stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            yield Served(process, folder / "log", folder, key)
        except BaseException:
            print((folder / "log").read_text())
            raise
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
