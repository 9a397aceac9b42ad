"""`shardwright bench` against a server that misbehaves. tests/local/test_api.py runs it against a real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardwright_cli.commands.bench import Exchange, summarize
from tests.support.local import shardwright

WORD, END = {"choices": [{"delta": {"content": "a"}}]}, {"choices": [{"delta": {}, "finish_reason": "length"}]}


@pytest.fixture
def endpoint():
    """Its URL, the replies that it will give, and the requests that it got."""
    replies, asked = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((time.monotonic(), self.headers["Authorization"], body))
            status, headers, events = replies.pop(0)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", replies, asked
        server.shutdown()


def test_it_waits_as_long_as_it_is_told_to(endpoint):
    url, replies, asked = endpoint
    past = "Wed, 21 Oct 2015 07:28:00 GMT"
    replies += [(429, {"Retry-After": "2"}, []), (503, {"Retry-After": past}, []), (200, {}, [WORD, WORD, END])]
    flags = "--model", "m", "--requests", 1, "--api-key", "k", "--extra", '{"ignore_eos": null}', "-o", "json"
    found = json.loads(shardwright("bench", url, *flags).stdout)
    assert (found["retries"], found["failed"], found["completionTokens"]) == (2, 0, 2)
    assert asked[1][0] - asked[0][0] >= 2
    assert (asked[0][1], "ignore_eos" in asked[0][2]) == ("Bearer k", False)


def test_cut_refused_empty_and_malformed_answers_are_failures(endpoint):
    url, replies, _ = endpoint
    replies += [(200, {}, [WORD]), (200, {}, [WORD, {"error": "[red]lost"}]), (400, {}, []), (200, {}, [END])]
    replies += [(200, {}, [WORD, END | {"usage": [1]}]), (200, {}, [WORD | {"error": None}, END])]
    done = shardwright("bench", url, "--model", "m", "--requests", 6)
    assert (done.returncode, "5 of 6 requests failed" in done.stderr, "6 requests" in done.stdout) == (1, True, True)


@pytest.mark.parametrize(("flags", "cure"), [([], "ends in /v1"), (["--extra", "[1]"], "must be a JSON object")])
def test_bad_input_names_the_cure(endpoint, flags, cure):
    done = shardwright("bench", endpoint[0], *flags)
    assert (done.returncode, cure in done.stderr) == (1, True), done.stderr


def test_the_figures():
    found = summarize(
        [Exchange(0, [1, 2, 3]), Exchange(1, [4, 5], usage={"completion_tokens": 7}), Exchange(0, error="x")]
    )
    assert (found["tokensPerSecond"], found["streamTokensPerSecond"], found["failed"]) == (2, 3.5, 1)
    assert (found["firstTokenMs"]["median"], found["gapMs"]["p99"]) == (2000, 1000)
