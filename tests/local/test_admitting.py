"""Whom a gateway lets in: by its keys, and while it stops."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests.support.clients import eventually
from tests.support.keyed import (
    KEY,
    TEXT,
    serving,  # noqa: F401
)
from tests.support.local import shardwright
from tests.support.manifests import manifest, save


def test_keys_guard_all_but_health_metrics_and_the_page_and_change_without_a_restart(served):
    def status(key, path="/status", method="GET"):
        return served.http.request(method, path, headers={"Authorization": f"Bearer {key}"}).status_code

    described = served.http.get("/openapi.json").json()["paths"]
    routes = [(path, method) for path in described for method in described[path]]
    routes += [(path, "GET") for path in ("/", "/static/main.js", "/openapi.json", "/nothing", "/health/")]
    open_routes = {path for path, method in routes if status("wrong", path, method) != 401}
    assert open_routes == {"/", "/static/main.js", "/health", "/metrics"}
    assert status("wrong", "/static/%2e%2e/status") == 404
    try:
        served.keys.write_text("second\nthird")
        eventually(lambda: status("third") == 200)
        assert [status(KEY), status("second")] == [401, 200]
        served.keys.unlink()
        eventually(lambda: status("third") == 503)
    finally:
        served.keys.write_text(KEY)
    assert (status(KEY), served.running("gateway")) == (200, [served.gateway])


@pytest.mark.slow
def test_the_commands_work_with_keys(served, tmp_path):
    model = save(tmp_path / "m.yaml", manifest(served.folder, model={"maxSeqLen": 16}, apiKeySecretRef={"name": "a"}))
    for arguments, cause in [
        (["status", "--url", served.url], "wants a valid API key"),
        (["run", model, "--port", 0], "pass --api-keys FILE"),
        (["run", model, "--port", 0, "--api-keys", tmp_path / "none"], "No such file"),
    ]:
        done = shardwright(*arguments)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    for arguments in [
        ["status", "--url", served.url],
        ["chat", "--url", served.url, "--prompt", "Hi", "--max-tokens", 2],
        ["bench", f"{served.url}/v1", "--requests", 1, "--prompt", "Hi", "--max-tokens", 16],
        ["run", model, "--prompt", "Hi", "--api-keys", served.keys],
    ]:
        done = shardwright(*arguments, env={"SHARDWRIGHT_API_KEY": KEY})
        assert done.returncode == 0, done.stderr


def test_a_gateway_that_is_told_to_stop_fails_no_request(served):
    """Its socket outlives it, as a Service does, and its successor takes the connections that wait there."""

    def send(connection, body):
        connection.request("POST", TEXT, json.dumps({"prompt": "a", "max_tokens": 8} | body), {"Api-Key": KEY})
        return connection.getresponse()

    def ask(connection, **body):
        response = send(connection, body)  # http.client never tries again
        assert (response.status, b"finish_reason" in response.read()) == (200, True)
        return response.getheader("Connection")

    def keep_asking(stream):
        connection = HTTPConnection("127.0.0.1", served.port, timeout=60)
        while not done.wait(0.01):
            ask(connection, stream=stream)
        ask(connection)
        connection.close()

    def listens():
        return any(each.status == "LISTEN" and each.laddr.port == served.port for each in old.net_connections())

    served.http.close(), served.openai.close()
    old, done = served.gateway, threading.Event()
    idle, streaming = (HTTPConnection("127.0.0.1", served.port, timeout=60) for _ in range(2))
    assert ask(idle) is None
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, stream) for stream in (True, False) * 2]
        try:
            begun = send(streaming, {"stream": True, "max_tokens": 200, "ignore_eos": True})
            old.send_signal(signal.SIGTERM)
            assert begun.read().endswith(b"data: [DONE]\n\n")
            eventually(lambda: not listens())
            assert [ask(idle), ask(streaming)] == ["close", "close"]
            eventually(lambda: not old.is_running())
        finally:
            done.set()
        for client in clients:
            client.result()
