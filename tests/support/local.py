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
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from shardwright.protocol.control import API_KEYS_VARIABLE
from shardwright.runtime.tls import operator_client_context
from tests.support.clients import COUNTING, Client, eventually
from tests.support.manifests import save

COMMAND = str(Path(sys.executable).with_name("shardwright"))
_MODEL_VARIABLE = "TEST_MODEL"  # tells apart the processes of one command's models
_SERVING = re.compile(r"^Serving .* at (http://\S+)/v1", re.M)  # the word alone is also in the Event NotServing
# A shell starts a background job with SIGINT ignored, and the command would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def shardwright(*arguments, env=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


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
        return json.loads(self.call(operator_client_context((self.keys / "operator").resolve()))[1])


class Served(Client):
    """A running `shardwright run`, and a client of its gateway."""

    def __init__(self, process, log, folder, key=None, start_seconds=120):
        self.process, self._log, self.nodes_file = process, log, folder / "nodes.yaml"
        eventually(lambda: _SERVING.search(self.log()) or process.poll() is not None, start_seconds, every=0.02)
        assert process.poll() is None, self.log()
        self._key = key
        self._connect()
        eventually(lambda: all("pid" in shard for shard in self.shards()))

    def _connect(self):
        super().__init__(_SERVING.search(self.log())[1])
        if self._key:
            self.http.headers["Authorization"] = f"Bearer {self._key}"
            self.openai.api_key = self._key

    def drop_connections(self):
        """Closes the connections that this client keeps open. It makes new ones when it is next used."""
        self.close()
        self._connect()

    def log(self):
        return self._log.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children()

    def running(self, role):
        found = []
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                if f"shardwright_{role}" in child.cmdline():
                    found.append(child)
        return found

    @property
    def gateway(self):
        """The process of the only gateway."""
        (process,) = self.running("gateway")
        return process

    def worker_pid(self, index):
        """Waits for a live process on that shard. Just after a fault, the status names none, or the dead one."""

        def live_pid():
            shards = self.shards()
            pid = shards[index].get("pid") if index < len(shards) else None
            return pid and is_running(pid) and pid

        return eventually(live_pid)

    def keep_killing(self, worker, until):
        """Kills each new process of the worker with that name before it can load, until `until()` is true."""

        def is_done():
            for child in self.running("worker"):
                with suppress(psutil.NoSuchProcess):
                    if worker in child.cmdline():
                        child.kill()
            return until()

        eventually(is_done, every=0.02)

    def workers(self):
        return [Member(shard["pid"]) for pipeline in self.status()["plan"]["pipelines"] for shard in pipeline["shards"]]

    def gateways(self):
        return [Member(child.pid) for child in self.running("gateway")]

    def worker_reports(self):
        return (worker.report() for worker in self.workers())

    def layout(self):
        """The layers and precision of each node, in the plan that serves or else the newest."""
        return {shard["node"]: (shard["layerStart"], shard["layerEnd"], shard["weights"]) for shard in self.shards()}

    def condition(self, kind):
        return next(each for each in self.status()["conditions"] if each["type"] == kind)

    def wait_for_standby(self, seconds=60):
        """Returns once every worker has fetched what it would need after a loss.

        The operator plans for one more loss each second, and a worker starts after two idle ones. So the orders are
        complete when they stay the same for longer than both.
        """
        last, since = None, 0

        def is_done():
            nonlocal last, since
            reports = list(self.worker_reports())
            fetched = [report["fetched"] for report in reports]
            if fetched != last or any(report["fetchBytes"] < report["fetchTotalBytes"] for report in reports):
                last, since = fetched, time.monotonic()
            return all(fetched) and time.monotonic() - since > 4.5

        eventually(is_done, seconds, every=0.25)

    def set_nodes(self, *nodes):
        save(self.nodes_file, *nodes)

    def assert_stops_cleanly(self, signal_number):
        """Sends the command that signal, which must leave no process running and no traceback.

        A start costs seconds, so each signal is tried at the end of a test that has its own server anyway.
        """
        children = psutil.Process(self.process.pid).children(recursive=True)
        assert len(children) == len(self.shards()) + 2  # the gateway, and its own for the chat template
        self.process.send_signal(signal_number)
        self.process.wait(10)
        eventually(lambda: not any(is_running(child.pid) for child in children), 10)
        assert "Traceback" not in self.log()


class Routed(Client):
    """A running `shardwright run` with a router, and a client of that. A model is named as in a request."""

    def __init__(self, process, log, folder, key=None, start_seconds=120):
        self.process, self._log, self.nodes_file = process, log, folder / "nodes.yaml"
        started = eventually(
            lambda: _SERVING.search(self.log()) or process.poll() is not None,
            start_seconds,
            every=0.02,
        )
        assert process.poll() is None, self.log()
        super().__init__(started[1])
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"
            self.openai.api_key = key

    def log(self):
        return self._log.read_text()

    def running(self, role, model=None):
        """The processes of the router, or of the workers or gateways: all of them, or one model's."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if f"shardwright_{role}" in child.cmdline():
                    name = child.environ().get(_MODEL_VARIABLE, "")
                    found += [child] if model in (None, name, name.partition("/")[2]) else []
        return found

    def gateways(self, model):
        return [Member(child.pid) for child in self.running("gateway", model)]

    def kill_gateway(self, model, index=0):
        """Kills one of a model's gateways, in the order of `gateways`. The command starts another on the same port."""
        self.running("gateway", model)[index].kill()

    def count(self, tokens, model):
        answer = self.openai.completions.create(model=model, prompt=COUNTING, max_tokens=tokens, temperature=0)
        return answer.choices[0].text


@contextmanager
def serve(manifest, nodes=None, env=None, key=None, start_seconds=120):
    with _running(Served, [manifest], [], nodes, env, key, start_seconds) as served:
        yield served


@contextmanager
def serve_routed(*manifests, nodes=None, env=None, key=None, start_seconds=120):
    """Serves one or more manifests behind the router. For a model's own API keys, see `with_keys`."""
    marked = [_with_variable(each, _MODEL_VARIABLE, _full_name(each)) for each in manifests]
    flags = ["--router"] if len(manifests) == 1 else []
    with _running(Routed, marked, flags, nodes, env, key, start_seconds) as routed:
        yield routed


def with_keys(manifest, path):
    """The manifest, with the API keys in that file for this model alone."""
    return _with_variable(manifest, API_KEYS_VARIABLE, str(path))


def _with_variable(manifest, name, value):
    pods = manifest["spec"].get("pods", {})
    pods = pods | {"env": [*pods.get("env", []), {"name": name, "value": value}]}
    return manifest | {"spec": manifest["spec"] | {"pods": pods}}


def _full_name(manifest):
    return f"{manifest['metadata'].get('namespace', 'default')}/{manifest['metadata']['name']}"


@contextmanager
def _running(client_type, manifests, flags, nodes, env, key, start_seconds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [save(folder / f"model{index or ''}.yaml", each) for index, each in enumerate(manifests)]
        arguments = ["run", *paths, "--port", "0", *flags]
        arguments += ["--nodes", save(folder / "nodes.yaml", *nodes)] if nodes else []
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([COMMAND, *arguments], stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            yield client_type(process, folder / "log", folder, key, start_seconds)
        except BaseException:
            print((folder / "log").read_text())
            raise
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


class SharedServer:
    """A server that a module's tests share. After a test that spoils it, the next test to ask gets a new one."""

    def __init__(self, *arguments, **options):
        self._arguments, self._options = arguments, options
        self._stack = ExitStack()
        self._served = None

    def get(self):
        if self._served is None:
            self._served = self._stack.enter_context(serve(*self._arguments, **self._options))
        return self._served

    def close(self):
        self._served = None
        self._stack.close()
