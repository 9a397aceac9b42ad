"""The pages of a model that has API keys and sleeps when it is idle: its own, and the router's."""

import json
import re
import socket
import subprocess
import threading

import pytest
from playwright.sync_api import expect

from shardwright_router.directory import ListedModel
from shardwright_router.local import RouterProcess
from tests.support import tiny
from tests.support.local import serve
from tests.support.manifests import manifest
from tests.watching.pages import HTML, PATIENT, ask, copied, look, shorten_answers, watched

RECORD_BADGES = """() => {
    window.seen = new Set();
    const note = () => document.querySelectorAll("#state, .shard .badge").forEach(it => seen.add(it.textContent));
    new MutationObserver(note).observe(document.body, {childList: true, subtree: true});
}"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys").write_text("first\nschlüssel", encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def guarded(keys, tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("model"))
    spec = manifest(folder, model={"maxSeqLen": 64}, placement={"shardCount": 3}, idleSeconds=3, **PATIENT)
    with serve(spec, env={"SHARDWRIGHT_API_KEYS": str(keys)}, key="first") as served:
        yield served


@pytest.fixture(scope="module")
def awake(guarded):
    """Keeps the model from sleeping again, since each waking costs seconds."""

    def keep_asking():
        while not is_over.wait(1):
            guarded.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})

    is_over = threading.Event()
    (asking := threading.Thread(target=keep_asking)).start()
    yield
    is_over.set()
    asking.join()


@pytest.fixture
def router(guarded, awake):
    """The URL of a router that has that model, another whose keys nobody here holds, and an open one."""
    gateway = {"uid": guarded.gateways()[0].uid, "gateways": (guarded.url.removeprefix("http://"),)}
    models = [
        ListedModel(namespace="team", name="test", has_keys=True, state="ready", source="hf://o/m", **gateway),
        ListedModel(namespace="others", name="secret", uid="2", has_keys=True, state="ready"),
        ListedModel(namespace="public", name="big", uid="3", has_keys=False, state="stalled", message=HTML),
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = RouterProcess(listener)
        try:
            process.publish(models)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.stop()


def enter(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.get_by_label("API key", exact=True).press("Enter")


def test_w7_waking_is_called_that_and_three_shards_on_one_node_can_be_told_apart(tab, guarded, request):
    with watched(tab, guarded.url) as page:
        page.goto(guarded.url)
        enter(page, "first")
        expect(page.locator("#state")).to_have_text("Asleep")
        page.evaluate(RECORD_BADGES)
        shorten_answers(page)
        answer = ask(page, "Hi")
        request.getfixturevalue("awake")
        expect(page.locator(".shard h4")).to_have_text([re.compile("^local")] * 3)
        titles = page.locator(".shard h4").all_text_contents()
        look(page, "w7-waking")
        expect(answer.locator(".note")).to_contain_text("token")
        assert sorted(titles) == ["local", "local-2", "local-3"]
        expect(page.locator(".change p")).to_contain_text(["it woke from sleep", "the first plan"])
        expect(page.locator(".fault")).to_have_count(0)
        assert "Recovering" not in page.evaluate("() => [...seen]")


def test_the_routers_page_lists_a_keys_models_and_leads_to_its_own_copy_of_their_pages(tab, router):
    with watched(tab, router) as page:
        policy = page.goto(router).headers["content-security-policy"]
        expect(page.locator(".model h2")).to_have_text(["public/big"])
        expect(page.locator(".model .notice")).to_contain_text(HTML)
        enter(page, "wrong")
        expect(page.get_by_text("No model accepts that key.")).to_be_visible()
        enter(page, "first")
        expect(page.locator(".model h2")).to_have_text(["public/big", "team/test"])
        expect(page.locator(".model .badge")).to_have_text(["Not ready", "Serving"])
        page.get_by_label("Connect to team/test").click()
        expect(page.locator("#how dd code")).to_have_text([f"{router}/v1", "team/test"])
        look(page, "router")
        expect(page.locator("#how")).to_contain_text("/v1/chat/completions")
        page.route("**/models/team/test/status", lambda route: route.fulfill(json={"pooling": {"mode": "mean"}}))
        expect(page.locator("#how")).to_contain_text("/v1/embeddings")
        expect(page.locator("#how")).not_to_contain_text("/v1/chat/completions")
        page.unroute("**/models/team/test/status")

        assert page.goto(page.get_by_role("link", name="team/test").evaluate("a => a.href")).ok
        enter(page, "first")
        expect(page.locator("h1")).to_have_text("team/test")
        answer = ask(page, "Hi")
        expect(answer.locator(".note")).to_contain_text("token")
        expect(answer.locator(".plain")).to_have_count(0)  # so the parser was reached
        look(page, "router-model")
        command = copied(page, page.get_by_label("Copy the command"), page.locator("#question"))
        assert "first" not in command
        run = subprocess.run(["sh", "-c", f"API_KEY=first; {command} --noproxy 127.0.0.1"], capture_output=True)
        assert json.loads(run.stdout)["object"] == "chat.completion"
        assert page.reload().headers["content-security-policy"] == policy
        page.get_by_role("link", name="All models").click()
        expect(page.locator("h1")).to_have_text("Models")


def test_w6_the_page_asks_for_a_key_and_a_revoked_keys_chat_is_gone(tab, guarded, keys, awake):
    with watched(tab, guarded.url) as page:
        sent = shorten_answers(page)
        page.goto(guarded.url)
        enter(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
        expect(page.locator("main")).to_be_hidden()
        enter(page, "schlüssel")
        expect(ask(page, "My salary").locator(".note")).to_contain_text("token")
        page.locator("#question").fill("My draft")
        assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
        assert "schlüssel" not in page.content()

        keys.write_text("first")
        expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
        assert "My salary" not in page.content()
        look(page, "w6-locked")
        enter(page, "first")
        expect(page.locator("#question")).to_be_visible()
        expect(page.locator("#question")).to_have_value("")
        look(page, "w6")
        expect(ask(page, "Hello").locator(".note")).to_contain_text("token")
        assert sent[-1] == [{"role": "user", "content": "Hello"}]

        keys.unlink()
        expect(page.get_by_role("alert")).to_contain_text("can read no API key")
        expect(page.locator("main")).to_be_hidden()
