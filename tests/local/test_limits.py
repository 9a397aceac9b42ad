"""Each limit from both sides, the far one under a cap on memory and time."""

import json
import resource
import socket
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse
from pathlib import Path

import psutil
import pytest

from shardwright.api.plan import ModelRef
from shardwright.protocol.sampling_params import MAX_TOP_LOGPROBS, LogitsParams
from shardwright.quantity import MIB
from shardwright.runtime.http_servers import MAX_OPEN_BYTES, MAX_OPEN_CONNECTIONS
from shardwright_gateway.api.admission import ROOM_BYTES
from shardwright_gateway.api.server import MAX_CONNECTIONS, MAX_HEAD_BYTES, MAX_HEADERS
from shardwright_gateway.api.tokenize import MAX_TOKENS
from shardwright_gateway.body_limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_OBJECTS, MAX_VALUES
from shardwright_gateway.dialects.requests import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)
from shardwright_gateway.engine.replica import MAX_WAITING
from shardwright_gateway.model import load_model
from shardwright_gateway.processing.input import MAX_SCORES
from shardwright_gateway.structured_output.grammar import MAX_REACH, MAX_SCHEMA_BYTES, OutputConstraint
from shardwright_gateway.structured_output.guide import Guide
from tests.support.clients import eventually
from tests.support.keyed import (
    CHAT,
    CONTEXT,
    HELLO,
    KEY,
    TEXT,
    beside,
    calls,
    post,
    schema,
    serving,  # noqa: F401
    undisturbed,
)


@contextmanager
def capped(process, memory=128 * MIB, seconds=3):
    """The kernel refuses it more memory. Its time is the processor's, which other tests do not add to."""

    def spent():
        return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))

    # Children inherit the limit, and have less than it.
    before, limits = spent(), process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + memory, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, limits)
    assert spent() - before < seconds


def head(path=TEXT, length=0, more=b""):
    return b"POST %b HTTP/1.1\r\nHost: a\r\nApi-Key: %b\r\nContent-Length: %d\r\n%b\r\n" % (
        path.encode(),
        KEY.encode(),
        length,
        more,
    )


def connect(served, data):
    connection = socket.create_connection(("127.0.0.1", served.port), 60)
    connection.sendall(data)
    return connection


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def is_read(connection):
    """Nothing waits in the kernel at either end."""
    ends = {f"{port:04X}" for _, port in (connection.getsockname(), connection.getpeername())}
    rows = (line.split()[1:5] for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return {queues for near, far, _, queues in rows if {near[-4:], far[-4:]} == ends} == {"00000000:00000000"}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]


def references(reach):
    """Each is mentioned at a depth of 2, and the last at 3 if need be."""
    properties = {str(number): {"$ref": f"#/$defs/{number}"} for number in range(reach // 2)}
    properties["0"] = {"items": properties["0"]} if reach % 2 else properties["0"]
    return schema({"properties": properties, "$defs": {name: {"type": "null"} for name in properties}})


def scored(positions):
    """Of prompts that are echoed, with one token after each."""
    lengths = [positions // MAX_CHOICES + (number < positions % MAX_CHOICES) for number in range(MAX_CHOICES)]
    return {"prompt": ["a" * (length - 1) for length in lengths], "echo": True, "logprobs": MAX_TOP_LOGPROBS}


# The route, the limit, a request of a given size, and what the refusal says.
LIMITS = {
    "body": (TEXT, MAX_BODY_BYTES, lambda n: beside(b'"%b"' % (b"a" * (n - len(beside(b'""'))))), "8.0 MiB"),
    "nesting": (TEXT, MAX_DEPTH, lambda n: beside(b"[" * (n - 1) + b"]" * (n - 1)), "nested deeper"),
    "values": (TEXT, MAX_VALUES, lambda n: beside(b"[%b0]" % (b"0," * (n - 8))), "JSON values"),
    "objects": (TEXT, MAX_OBJECTS, lambda n: beside(b"[%b0]" % (b"{}," * (n - 1))), "JSON objects"),
    "objects in calls": (CHAT, MAX_OBJECTS, lambda n: calls("{}", '{"a":[%s0]}' % ("{}," * (n - 2))), "JSON objects"),
    "messages": (CHAT, MAX_MESSAGES, lambda n: {"messages": HELLO + [{"role": "user"}] * (n - 1)}, "at most 32768"),
    "tools": (CHAT, MAX_TOOLS, lambda n: {"tools": tools(n)}, "at most 512"),
    "n": (TEXT, MAX_CHOICES, lambda n: {"n": n}, "less than or equal to 128"),
    "prompts": (TEXT, MAX_CHOICES, lambda n: {"prompt": ["a"] * n}, "limit of 128"),
    "context": (TEXT, CONTEXT - 1, lambda n: {"prompt": "a" * n}, "no room for an answer"),
    "stop strings": (TEXT, MAX_STOPS, lambda n: {"stop": ["stop"] * n}, "at most 32"),
    "stop string": (TEXT, MAX_STOP_LENGTH, lambda n: {"stop": "a" * n}, "at most 256"),
    "stop ids": (TEXT, MAX_BIASES, lambda n: {"stop_token_ids": [1] * n}, "at most 1024"),
    "biases": (TEXT, MAX_BIASES, lambda n: {"logit_bias": {f"{i % 256:0{3 + i // 256}}": 1 for i in range(n)}}, "1024"),
    "alternatives": (TEXT, MAX_TOP_LOGPROBS, lambda n: {"logprobs": n}, "less than or equal to 20"),
    "schema": (TEXT, MAX_SCHEMA_BYTES, lambda n: schema({"title": "a" * (n - len('[{"title": ""}]'))}), "256.0 KiB"),
    "references": (TEXT, MAX_REACH, references, "use fewer definitions"),
    "logprobs": (TEXT, MAX_SCORES // (MAX_TOP_LOGPROBS + 1), scored, "over 524288 logprobs"),
    "tokenize": ("/tokenize", MAX_TOKENS, lambda n: {"prompt": "a" * n}, "limit of 131072 tokens"),
    "detokenize": ("/detokenize", MAX_TOKENS, lambda n: {"tokens": [1] * n}, "limit of 131072 tokens"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_may_reach_a_limit_and_is_refused_cheaply_past_it(served, name):
    path, limit, build, cause = LIMITS[name]
    allowed = post(served, path, build(limit))
    assert allowed.status_code == 200, allowed.text
    with capped(served.gateway):
        refused = post(served, path, build(limit + 1))
    assert (refused.status_code, cause in refused.text) == (413 if name == "body" else 400, True), refused.text


def test_what_is_far_past_a_limit_is_refused_as_cheaply(served):
    for path, body, cause in [
        (TEXT, b"[" * MAX_BODY_BYTES, "nested deeper"),
        (TEXT, beside(b"[%b0]" % (b"{}," * (MAX_BODY_BYTES // 4))), "JSON objects"),
        (TEXT, {"logit_bias": {f"a{number}": "b" for number in range(200_000)}}, "at most 1024"),
        (TEXT, {"stop": [0] * 500_000}, "stop"),
        (CHAT, calls(*["[%s0]" % ("[]," * 100_000)] * 20), "JSON values"),
        (TEXT, schema({"properties": {str(number): {} for number in range(19_000)}}), "too much time"),
        (TEXT, schema({"type": "string", "pattern": "^(((a{100}){100}){100}){100}$"}), "too much"),
    ]:
        with capped(served.gateway):
            refused = post(served, path, body)
        assert (refused.status_code, cause in refused.text) == (400, True), refused.text
    with capped(served.gateway):  # with no length to go by
        assert served.http.post(TEXT, content=(b" " * MIB for _ in range(200))).status_code == 413
    assert post(served, TEXT, schema({"properties": {str(number): {} for number in range(500)}})).status_code == 200


def test_a_schema_is_followed_up_to_the_limit_of_its_lexer(served):
    """Without a worker, whose context is far too short."""
    model = load_model(ModelRef(source=f"file://{served.folder}"))
    guide = Guide(
        LogitsParams(0, 0, ()), 0, model.grammars.matcher(OutputConstraint({"type": "string", "maxLength": 10**6}))
    )
    quote, letter = map(model.tokenizer.token_to_id, '"a')
    assert not any(map(guide.accept, [quote, *[letter] * 11_000]))
    with capped(psutil.Process(), 32 * MIB):
        refusal = next(filter(None, map(guide.accept, [letter] * 200)))
    assert (refusal.status, "simplify it" in str(refusal.to_json())) == (400, True)


def test_an_offer_of_http_2_is_passed_over(served):
    offer, body = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n", beside(b"0")
    with connect(served, b"") as connection:
        for _ in range(2):
            connection.sendall(head(TEXT, len(body), offer) + body)
            assert reply(connection)[0] == 200


def test_an_early_refusal_reaches_a_client_that_closes_its_connections(served):
    request = head(TEXT, MAX_BODY_BYTES + 1, b"Connection: close\r\n") + b" " * (MAX_BODY_BYTES + 1)
    for data, status in [(request, 413), (request.replace(KEY.encode(), b"wrong"), 401)]:
        with connect(served, data) as connection:
            assert reply(connection)[0] == status


def test_a_worker_s_open_port_holds_little_for_anyone(served):
    def call(size, end=b"\r\n\r\n"):
        connection = held.enter_context(socket.create_connection(("127.0.0.1", port), 60))
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(size - len(end), b"a") + end)
        return connection

    port = served.workers()[0].control_port
    with ExitStack() as held, capped(psutil.Process(served.shards()[0]["pid"]), 16 * MIB):
        assert reply(call(MAX_OPEN_BYTES))[0] == 200
        with pytest.raises(ConnectionError):
            reply(call(MAX_OPEN_BYTES + 1))
        oldest, *_, newest = (call(100, b"") for _ in range(MAX_OPEN_CONNECTIONS + 1))
        with pytest.raises(ConnectionError):
            reply(oldest)
        newest.sendall(b"\r\n\r\n")
        assert reply(newest)[0] == 200


def test_the_limits_of_headers(served):
    body = beside(b"0")

    def padded(size):
        return head(TEXT, len(body), b"X: %b\r\n" % (b"a" * (size - len(head(TEXT, len(body), b"X: \r\n"))))) + body

    def many(count):
        return head(TEXT, len(body), b"X: a\r\n" * (count - 3)) + body

    chunked = head(more=b"Transfer-Encoding: chunked\r\n").replace(b"Content-Length: 0\r\n", b"")
    for data, status, cause in [
        (padded(MAX_HEAD_BYTES), 200, "choices"),
        (padded(MAX_HEAD_BYTES + 1), 400, "32.0 KiB"),
        (padded(20 * MIB), 400, "32.0 KiB"),
        (many(MAX_HEADERS), 200, "choices"),
        (many(MAX_HEADERS + 1), 400, "128 headers"),
        (chunked + b"1\r\n{\r\n0\r\nTrailer: " + b"a" * MIB, 400, "32.0 KiB"),
        (b"\x16\x03\x01 hello", 400, "not valid HTTP"),
    ]:
        with capped(served.gateway, 16 * MIB), connect(served, data) as connection:
            found, text = reply(connection)
        assert (found, cause in text) == (status, True), text


def test_requests_that_are_sent_ahead_do_not_pile_up(served):
    with capped(served.gateway, 16 * MIB), connect(served, b"GET /health HTTP/1.1\r\n\r\n" * 1000) as connection:
        received = connection.makefile("rb").read()
    assert (received.count(b"HTTP/1.1 200"), b"connection: close" in received) == (1, True)


def test_half_sent_requests_take_bounded_memory_and_shut_nobody_out(served):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    large = beside(b'"%b"' % (b"a" * 2 * MIB))
    with undisturbed(served), ExitStack() as held, capped(served.gateway, seconds=30):
        half = head(length=MAX_BODY_BYTES) + b" " * (MAX_BODY_BYTES - 1)
        uploads = [held.enter_context(connect(served, half)) for _ in range(ROOM_BYTES // MAX_BODY_BYTES)]
        # These fill the room first. Uploads that race for the last place can all be refused, and leave it free.
        eventually(lambda: all(map(is_read, uploads)), every=0.01)
        uploads += [held.enter_context(connect(served, half)) for _ in range(2 * len(uploads))]
        eventually(lambda: post(served, TEXT, large).status_code == 200)
        assert reply(uploads[0])[0] == 429
    with ExitStack() as held, capped(served.gateway, seconds=30):
        oldest, *_, newest = (held.enter_context(connect(served, head()[:-2])) for _ in range(MAX_CONNECTIONS + 1))
        with connect(served, head("/tokenize", 15) + b'{"prompt": "a"}') as newcomer:
            assert reply(newcomer)[0] == 200
        assert oldest.recv(1) == b""
        newest.sendall(b"\r\n")
        assert "Invalid JSON" in reply(newest)[1]
    eventually(lambda: served.gateway.num_fds() < 100)


def test_the_queue_has_a_limit(served):
    def queue(n):
        body = json.dumps({"prompt": "a", "n": n, "max_tokens": 200, "ignore_eos": True}).encode()
        return held.enter_context(connect(served, head(length=len(body)) + body))

    def waits(count):
        eventually(lambda: sum(served.status()["requests"].values()) == count, every=0.01)

    worker = psutil.Process(served.shards()[0]["pid"])
    with ExitStack() as held:
        worker.suspend()  # for less than it takes to be missed
        held.callback(worker.resume)
        queue(MAX_CHOICES), queue(MAX_WAITING - MAX_CHOICES)
        waits(MAX_WAITING)
        queue(running := served.status()["requests"]["running"])
        waits(MAX_WAITING + running)
        with capped(served.gateway):
            refused = post(served, TEXT, {})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    waits(0)
