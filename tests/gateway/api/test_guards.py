"""What the gateway keeps strangers from: its keys, its patience, a template's limits and a volume's edge."""

import asyncio
import json
import os
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead

import psutil
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.testclient import TestClient
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from shardwright import sources
from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.quantity import MIB
from shardwright_gateway import body_limits
from shardwright_gateway.api import server
from shardwright_gateway.api.auth import MAX_FILE_BYTES, KeyGuard, read_keys
from shardwright_gateway.api.connection import ApiConnection
from shardwright_gateway.api.request_filter import RequestFilter
from shardwright_gateway.chat import render_process, sandbox
from shardwright_gateway.chat import template as templates
from shardwright_gateway.chat.template import MAX_PROMPT_BYTES, MAX_TEMPLATE_BYTES, ChatTemplate
from shardwright_gateway.errors import ApiError
from shardwright_gateway.model import load_model
from shardwright_gateway.processing.prompts import MAX_CHARACTERS, encode
from tests.support import tiny
from tests.support.clients import eventually


def mount(folder, version, **files):
    """As the kubelet does, up to the moment when it has moved ..data."""
    (folder / version).mkdir()
    for name, text in files.items():
        (folder / version / name).write_text(text)
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").replace(folder / "..data")


def test_keys_follow_a_mounted_secret_and_fail_closed(tmp_path):
    def status(headers):
        now[0] += 1
        return http.get("/status", headers=headers).status_code

    now = [0]
    mount(tmp_path, "..1", alice="one\ntwo\n", bob="three")
    (tmp_path / "alice").symlink_to("..data/alice")
    http = TestClient(KeyGuard(PlainTextResponse("in"), str(tmp_path), lambda: now[0]))
    for headers in ({"Authorization": "bearer  one"}, {"api-key": "two"}, {"X-Api-Key": "three"}):
        assert status(headers) == 200
    for value in ("", "Bearer", "Bearer on", "Bearer one two", "Bearer ONE", "Basic one", "one"):
        assert status({"Authorization": value}) == 401
    assert http.get("/status").headers["WWW-Authenticate"] == "Bearer"
    mount(tmp_path, "..2", carol="four")
    assert [status({"api-key": key}) for key in ("one", "four")] == [401, 200]
    mount(tmp_path, "..3", carol=" \n")
    assert [status({"api-key": key}) for key in ("four", "")] == [503, 503]
    assert TestClient(KeyGuard(PlainTextResponse("in"), "")).get("/status").status_code == 503


def test_keys_are_read_from_files_as_people_save_them(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffone\r\n\r\n# Bob's\r\n two \r\n".encode())
    (tmp_path / "b").write_text("three\r\n", encoding="utf-16")
    (tmp_path / "b2").write_text("\ufeff# Big-endian\r\n", encoding="utf-16-be")
    (tmp_path / "c").write_text("four".ljust(MAX_FILE_BYTES))
    for name in ("a~", ".a.swp"):
        (tmp_path / name).write_text("revoked")
    assert read_keys(str(tmp_path)) == (["one", "two", "three", "four"], "")
    (tmp_path / "c").write_text("four".ljust(MAX_FILE_BYTES + 1))
    assert read_keys(str(tmp_path))[0] == ["one", "two", "three"]
    (tmp_path / "d").write_bytes(b"\xe9")
    os.mkfifo(tmp_path / "e")
    for name, cause in zip("cde", ("limit of 1.0 MiB", "not UTF-8", "not a plain file"), strict=True):
        keys, problem = read_keys(str(tmp_path / name))
        assert (keys, cause in problem) == ([], True)


_TRICKY = st.text('"\\[]{},:é', max_size=6)
_JSON = st.recursive(
    _TRICKY | st.integers(), lambda inner: st.lists(inner, min_size=1) | st.dictionaries(_TRICKY, inner, min_size=1)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(_JSON)
def test_brackets_in_strings_weigh_nothing(value):
    def weight(part):
        if isinstance(part, dict):
            return 256 + weight([*part, *part.values()])
        return 64 + (sum(map(weight, part)) if isinstance(part, list) else 0)

    text = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_limits, "_SLICE", 5)
        assert body_limits.parsed_size(text) == len(text) + weight(value)


def test_a_text_of_few_tokens_has_a_limit_too():
    class Model:
        tokenizer = Tokenizer(WordLevel({"?": 0}, "?"))

    assert encode(Model, "a" * MAX_CHARACTERS, 100, False) == [0]
    with pytest.raises(ApiError, match="limit of 1048576 characters"):
        encode(Model, "a" * (MAX_CHARACTERS + 1), 100, False)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too much time"),
        ("{{ (9 + messages | length) ** (9 ** 9) }}", "too much time"),  # in one call of compiled code
        ("{{ 'a' * (10 ** 10 + messages | length) }}", "too much memory"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_cannot_run_code_or_take_all_time_or_memory(monkeypatch, source, cause):
    template = ChatTemplate(source, {})
    monkeypatch.setattr(templates, "SECONDS", 0.2)
    with pytest.raises(ApiError, match=cause):
        template.render([])


def test_compiling_a_template_is_bounded_and_so_are_its_size_and_its_text(monkeypatch):
    repeating = ChatTemplate("{{ 'a' * size }}", {})
    assert len(repeating.render([], None, {"size": MAX_PROMPT_BYTES})) == MAX_PROMPT_BYTES
    with pytest.raises(ApiError, match="too much memory"):
        repeating.render([], None, {"size": MAX_PROMPT_BYTES + 1})
    assert len(ChatTemplate("a" * MAX_TEMPLATE_BYTES, {}).render([])) == MAX_TEMPLATE_BYTES
    with pytest.raises(ModelError, match=r"limit of 256\.0 KiB"):
        ChatTemplate("a" * (MAX_TEMPLATE_BYTES + 1), {})
    with pytest.raises(ModelError, match="recursion"):
        ChatTemplate("{{ " + "(" * 9999 + " }}", {})
    monkeypatch.setattr(templates, "SECONDS", 0.2)
    with pytest.raises(ModelError, match="too much time to compile"):
        ChatTemplate("{{ 9 | round(-999999999) }}", {})  # Jinja folds constants
    assert repeating.render([], None, {"size": 2}) == "aa"


def test_a_slow_template_holds_up_no_other_and_its_process_has_no_token_and_does_not_stay(monkeypatch):
    def started():
        return set(psutil.Process().children()) - before

    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(sandbox, "SPARE_SECONDS", 0.1)
    before, renderers = set(psutil.Process().children()), sandbox.Sandbox(render_process.__name__, 256 * MIB, 100)
    renderers.run(["", None], 9)
    (first,) = started()
    assert "HF_TOKEN" not in first.environ()
    first.suspend()
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(renderers.run, ["{{ a }}", {"a": 1}], 9) for _ in range(2)]
        eventually(lambda: any(job.done() for job in jobs), every=0.01)
        assert len(started()) == 2
        first.resume()
    assert [job.result() for job in jobs] == [{"text": "1"}] * 2
    eventually(lambda: len(started()) == 1)


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """With a hub's cache in it, and another model beside it."""
    root = tmp_path / "models"
    for module in (sources, sources.local):
        monkeypatch.setattr(module, "VOLUME_PATH", str(root))
    (snapshot := root / "cache/snapshots/main").mkdir(parents=True)
    for file in tiny.write(root / "cache/blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (root / "latest").symlink_to(snapshot)
    tiny.write(tmp_path / "models-of-others")
    return root


def load(path):
    return load_model(ModelRef.model_construct(source=f"pvc://claim/{path}"))


def test_links_work_inside_a_volume_and_lead_nowhere_else(volume):
    outside = volume.with_name("models-of-others")
    assert load("latest").profile == load("cache/snapshots/main").profile
    (volume / "away").symlink_to(outside)
    (volume / "up").symlink_to("..")
    (volume / "m.gguf").symlink_to(outside / "config.json")
    (volume / "gone").symlink_to(outside / "nothing")
    for path in ("away", "up/models-of-others", "../models-of-others", "m.gguf", "gone"):
        with pytest.raises(ModelError, match="leads out of the volume"):
            load(path)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"):
        (link := tiny.write(volume / f"with-{name}") / name).unlink(missing_ok=True)
        link.symlink_to(outside / name)
        with pytest.raises(ModelError, match=f"{name} of .* leads out of the volume"):
            load(f"with-{name}")
    (volume / "latest/linked").symlink_to(outside / "model.safetensors")
    os.mkfifo(volume / "latest/pipe")
    for name in (
        str(outside / "model.safetensors"),
        "../../../../models-of-others/model.safetensors",
        "linked",
        "pipe",
    ):
        (volume / "latest/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(ModelError, match=r"not a file beside it|leads out of the volume|not a plain file"):
            load("latest")


def test_a_link_that_appears_after_the_check_is_not_followed(volume, monkeypatch):
    source, resolve = sources.open_source(ModelRef(source="pvc://claim/cache/blobs")), os.path.realpath

    def resolve_and_swap(path):
        found = resolve(path)
        (volume / "cache/blobs").rename(volume / "aside")
        (volume / "cache/blobs").symlink_to(volume.with_name("models-of-others"))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", resolve_and_swap)
        with pytest.raises(ModelError, match=r"cannot read config\.json"):
            source.read("config.json", MIB)


@contextmanager
def listening(monkeypatch, **limits):
    """Run the real server, with these limits, before an app that echoes a body and misbehaves as its path says."""

    async def endless():
        while True:
            yield b"a" * MIB

    async def paused():
        yield b"half "
        await asyncio.to_thread(running.resume.wait, 30)
        yield b"done"

    async def broken():
        yield b"half "
        raise RuntimeError

    async def app(scope, receive, send):
        path = scope["path"]
        if path == "/fail":
            raise RuntimeError
        active.append(scope)
        running.requests += 1
        message = {"more_body": True}
        body = b""
        while message.get("more_body") or (path == "/wait" and "body" in message):
            message = await receive()
            body += message.get("body", b"")
        streams = {"/endless": endless, "/paused": paused, "/broken": broken}
        response = StreamingResponse(streams[path]()) if path in streams else PlainTextResponse(body or "done")
        with suppress(asyncio.CancelledError):
            await response(scope, receive, send)
        active.remove(scope)

    async def serve():
        serving = asyncio.create_task(running.serve(listener))
        await asyncio.wait([serving, asyncio.wrap_future(stopped)], return_when=asyncio.FIRST_COMPLETED)

    def connect(data):
        connection = socket.create_connection(address, 30)
        opened.append(connection)
        connection.sendall(data)
        return connection

    for name, value in limits.items():
        monkeypatch.setattr(server, name, value)
    active = []
    opened = []
    stopped = Future()
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    running = server.ApiServer(app)
    running.listener = listener
    running.requests = 0
    running.resume = threading.Event()
    running.thread = threading.Thread(target=uvloop.run, args=[serve()], daemon=True)
    running.thread.start()
    try:
        yield running, connect, active
    finally:
        running.resume.set()
        stopped.set_result(None)
        running.thread.join(30)
        for each in (listener, *opened):
            each.close()


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def get(path):
    return b"GET %b HTTP/1.1\r\nHost: a\r\n\r\n" % path


def test_a_slow_reader_and_half_sent_requests_hold_up_nobody_and_are_dropped(monkeypatch):
    with listening(monkeypatch, PATIENCE_SECONDS=0.5, IDLE_SECONDS=0.5) as (_, connect, active):
        waiting, _, silent = connect(get(b"/wait")), connect(get(b"/endless")), connect(b"")
        halves = [connect(get(b"/")[:-2]), connect(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\na")]
        eventually(lambda: len(active) >= 2, every=0.01)
        assert connect(get(b"/")).recv(12) == b"HTTP/1.1 200"
        assert [each.recv(12) for each in (*halves, silent)] == [b"HTTP/1.1 408", b"HTTP/1.1 408", b""]
        eventually(lambda: [scope["path"] for scope in active] == ["/wait"])  # an answer may take as long as it needs
        waiting.close()


def test_answers_that_are_not_read_take_bounded_memory(monkeypatch):
    with listening(monkeypatch, MAX_UNSENT_BYTES=1) as (_, connect, active):
        for _ in range(3):
            assert connect(get(b"/endless")).recv(12) == b"HTTP/1.1 200"
        eventually(lambda: len(active) == 1, 30)


def test_a_connection_is_refused_only_when_all_others_are_being_answered(monkeypatch):
    with listening(monkeypatch, MAX_CONNECTIONS=3) as (_, connect, active):
        for _ in range(3):
            connect(get(b"/wait"))
        eventually(lambda: len(active) == 3, every=0.01)
        assert connect(get(b"/")).recv(12) == b"HTTP/1.1 429"
        assert len(active) == 3


@pytest.mark.parametrize(("path", "limit"), [(b"/", "DRAINING_IDLE_SECONDS"), (b"/wait", "DRAIN_SECONDS")])
def test_draining_ends_though_a_client_stays(monkeypatch, path, limit):
    with listening(monkeypatch, ENDPOINT_LAG_SECONDS=0, **{limit: 0.3}) as (running, connect, _):
        connection = connect(get(path))
        eventually(lambda: running.requests, every=0.01)
        running.drain()
        running.thread.join(30)
        assert not running.thread.is_alive()
        assert (b"done" in connection.makefile("rb").read()) == (path == b"/")


def test_connections_that_were_not_told_to_close_serve_once_more_after_listening_has_stopped(monkeypatch):
    with listening(monkeypatch, ENDPOINT_LAG_SECONDS=0) as (running, connect, _):
        idle = connect(get(b"/"))
        assert response_on(idle).read() == b"done"
        streaming = connect(get(b"/paused"))
        stream = response_on(streaming)
        running.drain()
        eventually(lambda: running.listener.fileno() == -1, every=0.01)
        running.resume.set()
        assert (stream.getheader("Connection"), stream.read()) == (None, b"half done")
        for connection in (idle, streaming):
            connection.sendall(get(b"/"))
            response = response_on(connection)
            assert (response.getheader("Connection"), response.read(), connection.recv(1)) == ("close", b"done", b"")
        running.thread.join(30)
        assert not running.thread.is_alive()


def test_a_request_whose_head_ends_just_as_listening_stops_is_answered(monkeypatch):
    def end_the_head(self):
        on_inner_close(self)
        if unsent:
            connection.sendall(unsent.pop())

    unsent = [b"\r\n"]
    on_inner_close = ApiConnection._on_inner_close
    monkeypatch.setattr(ApiConnection, "_on_inner_close", end_the_head)
    with listening(monkeypatch, ENDPOINT_LAG_SECONDS=0) as (running, connect, _):
        connection = connect(get(b"/"))
        assert response_on(connection).read() == b"done"
        connection.sendall(get(b"/")[:-2])
        running.drain()
        assert response_on(connection).read() == b"done"


def test_an_app_that_fails_closes_its_connection(monkeypatch):
    with listening(monkeypatch) as (_, connect, _):
        assert connect(get(b"/fail")).makefile("rb").read().startswith(b"HTTP/1.1 500")
        with pytest.raises(IncompleteRead):
            response_on(connect(get(b"/broken"))).read()


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.0\r\n\r\n", b"GET / HTTP/1.1\r\nConnection: close\r\n\r\nmore"])
def test_a_client_that_keeps_no_connection_gets_its_answer_and_then_the_end(monkeypatch, sent):
    with listening(monkeypatch) as (_, connect, _):
        assert connect(sent).makefile("rb").read().endswith(b"connection: close\r\n\r\ndone")


def test_a_client_that_expects_100_continue_gets_it(monkeypatch):
    with listening(monkeypatch) as (_, connect, _):
        connection = connect(b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"ab")
        assert response_on(connection).read() == b"ab"


@pytest.mark.parametrize("line", [b"CONNECT / HTTP/1.1", b"GET http://a HTTP/1.1", b"GET /\xe9 HTTP/1.1"])
def test_a_target_that_is_no_path_is_refused_in_openai_s_shape(monkeypatch, line):
    with listening(monkeypatch) as (_, connect, _):
        response = response_on(connect(line + b"\r\n\r\n"))
        assert (response.status, json.load(response)["error"]["message"]) == (400, "this is not valid HTTP/1.1")


@pytest.mark.parametrize("size", [1, 7, 999])
def test_a_request_is_passed_on_without_its_upgrade_and_trailers_however_it_arrives(size):
    sent = (
        b"POST /a?b HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"1;note\r\nx\r\n1\r\ny\r\n0\r\nApi-Key: late\r\n\r\n" + get(b"/pipelined")
    )
    requests = RequestFilter(server.MAX_HEAD_BYTES, server.MAX_HEADERS)
    assert b"".join(requests.feed(sent[at : at + size]) for at in range(0, len(sent), size)) == (
        b"POST /a?b HTTP/1.1\r\nconnection:Upgrade\r\ntransfer-encoding:chunked\r\n\r\n1\r\nx\r\n1\r\ny\r\n0\r\n\r\n"
    )
    assert (requests.exchange.request_complete, requests.exchange.keep_alive) == (True, False)
