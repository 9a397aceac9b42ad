"""What the gateway keeps strangers from: its keys, its patience, a template's limits and a volume's edge."""

import asyncio
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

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
        assert body_limits.weigh(text) == len(text) + weight(value)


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
    """The real server, with little patience, before an app that waits for a body, answers without end, or waits."""

    async def endless():
        while True:
            yield b"a" * MIB

    async def app(scope, receive, send):
        active.append(scope)
        while (message := await receive()).get("more_body") or (scope["path"] == "/wait" and "body" in message):
            pass
        response = StreamingResponse(endless()) if scope["path"] == "/endless" else PlainTextResponse("done")
        with suppress(asyncio.CancelledError):
            await response(scope, receive, send)
        active.remove(scope)

    def connect(data):
        opened.append(connection := socket.create_connection(listener.getsockname(), 30))
        connection.sendall(data)
        return connection

    for name, value in limits.items():
        monkeypatch.setattr(server, name, value)
    active, opened, listener, running = [], [], socket.create_server(("127.0.0.1", 0)), server.ApiServer(app)
    running.thread = threading.Thread(target=uvloop.run, args=[running.serve([listener.dup()])], daemon=True)
    running.thread.start()
    try:
        yield running, connect, active
    finally:
        running.should_exit = True
        running.thread.join(30)
        for each in (listener, *opened):
            each.close()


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
    with listening(monkeypatch, ENDPOINT_LAG_SECONDS=0, **{limit: 0.3}) as (running, connect, active):
        connection = connect(get(path))
        eventually(lambda: active or running.server_state.total_requests, every=0.01)
        running.drain()
        running.thread.join(30)
        assert not running.thread.is_alive()
        assert (b"done" in connection.makefile("rb").read()) == (path == b"/")
