import io
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import yaml

from shardwright_cli.client.view import ModelView
from shardwright_cli.flags import Target
from shardwright_cli.render import terminal
from shardwright_cli.render.picture import draw_model
from tests.support import models
from tests.support.api_server import ApiServer
from tests.support.clients import eventually
from tests.support.local import COMMAND, serve
from tests.support.manifests import ROOT, manifest, node, save

HOSTILE = "[red]:smile:[/] \x1b[2J\x1b]0;title\x07\x9b1m"
AS_TEXT = r"[red]:smile:[/] \x1b[2J\x1b]0;title\x07\x9b1m"
NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
GATEWAY_POD = {"metadata": {"name": "gateway"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}


def model(name="big", namespace="team", conditions=None):
    """On epoch 1, while it loads epoch 2 without node b. With conditions, it has nothing else."""
    status = json.loads((ROOT / "tests/stored/status-1.json").read_text())
    if conditions is not None:
        status = {"observedGeneration": 1, "conditions": conditions}
    metadata = {"name": name, "namespace": namespace, "uid": "1", "generation": 1}
    return manifest("hf://owner/model") | {"metadata": metadata, "status": status}


def stalled(reason, message):
    common = {"reason": reason, "message": message, "lastTransitionTime": "2026-01-01T11:00:00Z"}
    return [{"type": "Ready", "status": "False", **common}, {"type": "Stalled", "status": "True", **common}]


def event(number, reason, message, time="2026-01-01T11:55:00Z"):
    return {"metadata": {"name": f"big.{number}"}, "reason": reason, "message": message, "lastTimestamp": time}


def shards_of(body):
    return body["status"]["plan"]["pipelines"][0]["shards"]


def drawn(body, events=(), width=200, encoding="utf-8"):
    output = terminal.console()
    output.file, output.width = io.TextIOWrapper(io.BytesIO(), encoding), width
    output.print(draw_model(output, ModelView.from_cluster(body, list(events)), Target(context="far"), NOW))
    return output.file.buffer.getvalue().decode()


@pytest.fixture
def api(tmp_path, monkeypatch):
    """With the contexts here (namespace team), plain (none) and dead, whose server does not listen."""
    with ApiServer() as server, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        server.dead_url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        contexts = {"here": {"cluster": "up", "namespace": "team"}, "plain": {"cluster": "up"}}
        contexts["dead"] = {"cluster": "down"}
        config = {
            "current-context": "here",
            "clusters": [
                {"name": n, "cluster": {"server": u}} for n, u in [("up", server.url), ("down", server.dead_url)]
            ],
            "users": [{"name": "me", "user": {"token": "for-the-cluster"}}],
            "contexts": [{"name": name, "context": body | {"user": "me"}} for name, body in contexts.items()],
        }
        server.kubeconfig = save(tmp_path / "kubeconfig", config)
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        server.models, server.pods = [model()], [GATEWAY_POD]
        yield server


@contextmanager
def in_terminal(*arguments):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "50"}
    process, unread = subprocess.Popen([COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=env), b""

    def expect(text):
        """Returns what came before it."""
        nonlocal unread
        while text.encode() not in unread:
            assert select.select([ours], [], [], 60)[0], f"no {text!r} in {unread!r}"
            unread += os.read(ours, 4096)
        before, _, unread = unread.partition(text.encode())
        return before.decode()

    try:
        yield SimpleNamespace(process=process, expect=expect, type=lambda text: os.write(ours, text.encode()))
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_picture_has_both_plans_their_links_downloads_and_causes():
    body = model()
    shards_of(body)[1]["progress"] = {"loadedBytes": 1 << 30, "totalBytes": 4 << 30, "at": 0}
    events = [event(3, "Planned", "epoch 2, because of b"), event(2, "NodeLossy", "b: it loses packets")]
    picture = drawn(body, [*events, event(9, "Serving", "epoch 1", "2026-01-01T09:00:00Z")])
    assert picture.startswith("big in team: Ready\n")
    serving, following = picture.split("Epoch 2 (next): b is left out")
    assert re.search(
        r"● a +GPU +0-4 +Full +███░{7} 4.3 GiB of 16.0 GiB +Degraded\n│ +link at Full, delivers 94.3%", serving
    )
    assert re.search(r"● d +nvidia.com/gpu +4-8 .*\n│ loading █{5}░{15} 25%, 1.0 GiB of 4.0 GiB", following)
    assert "Left out\n  b: it delivers 0.94 of its packets" in following
    assert re.findall(r"(\w+) ago +(\w+)", following) == [("3h", "Serving"), ("5m", "NodeLossy"), ("5m", "Planned")]


def test_the_picture_fits_a_narrow_terminal_without_unicode():
    body = model()
    shards_of(body)[0]["node"] = name = "ip-10-120-33-207.eu-central-1.compute.internal"
    picture = drawn(body, width=80, encoding="ascii")
    assert re.search(rf"\* {name}\n\| GPU +0-4 +Full +###\.{{7}} 4.3 GiB of 16.0 GiB +Recovering\n", picture)


@pytest.mark.parametrize(
    ("conditions", "why", "cure"),
    [
        (stalled("DoesNotFit", "needs 9 GiB"), "needs 9 GiB", "kubectl -n team --context far edit ic big"),
        (stalled("ImagePullBackOff", "no image"), "no image", "describe pods -l shardwright.dev/cluster=big"),
        (stalled("Crashing", "exit code 1"), "exit code 1", "logs -l shardwright.dev/cluster=big"),
        (stalled("LoadingShards", "a: loading")[:1], "a: loading", "Wait"),
        ([], "the operator has not seen it yet", "check that the operator runs"),
    ],
)
def test_a_model_that_is_not_ready_is_explained(conditions, why, cure):
    picture = drawn(model(conditions=conditions))
    assert picture.startswith("big in team: Not ready\n")
    assert picture.count(why) == 1
    assert cure in picture.partition(f"Why: {why}\nWhat to do: ")[2]


def test_a_status_that_is_behind_its_spec_says_so():
    body = model()
    body["metadata"]["generation"] = 2
    assert "the operator has not seen the latest spec" in drawn(body)


def test_what_a_cluster_says_is_only_text(api, command):
    body = model()
    body["spec"]["model"]["source"] = body["status"]["plan"]["reason"] = shards_of(body)[0]["device"] = HOSTILE
    body["status"]["plan"]["excluded"][0]["reason"] = body["status"]["conditions"][1]["message"] = HOSTILE
    api.models = [body, model("broken", conditions=stalled("Crashing", HOSTILE))]
    api.events = [event(1, HOSTILE, HOSTILE)]
    assert command("status", "big").out.count(AS_TEXT) == 7
    assert AS_TEXT in command("status").out
    assert AS_TEXT in command("chat", "broken", "-p", "Hi").err


def test_status_picks_a_model_as_kubectl_would(api, command):
    api.models += [model("one", "default"), model("two", "default", stalled("DoesNotFit", ""))]
    api.models[1]["status"]["formatVersion"] = 99
    assert command("status").out.startswith("big in team")
    assert command("--context", "plain", "status", "ic/two").out.startswith("two in default")
    assert command("-n", "default", "status", "-n", "team").out.startswith("big in team")
    rows = [row.split(maxsplit=5) for row in command("status", "-A").out.splitlines()]
    assert [row[:2] for row in rows] == [["NAMESPACE", "NAME"], ["team", "big"], ["default", "one"], ["default", "two"]]
    assert "Not ready (DoesNotFit)" in command("status", "--context=plain").out
    assert "upgrade Shardwright" in command("status", "one", "-ndefault").out
    assert "Namespace empty has no model" in command("status", "-n", "empty").out
    assert command("-n", "team", "bench").err.endswith("bench does not take --namespace.\n")


def test_json_and_yaml_agree_and_hide_a_signature(api, command):
    api.models[0]["spec"]["model"]["source"] = api.models[0]["status"]["plan"]["model"]["source"] = "https://h/m?secret"
    text = command("-o", "json", "status", "big").out
    assert "secret" not in text
    assert (json.loads(text)["ready"], json.loads(text)["plan"]["epoch"]) == (True, 2)
    assert yaml.safe_load(command("status", "-o", "yaml").out) == {"items": [json.loads(text)]}


def test_the_first_kubeconfig_names_the_context(api, command, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    later = save(tmp_path / "later", {"current-context": "dead"})
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/none:{tmp_path}/empty:{api.kubeconfig}:{later}")
    assert command("status").out.startswith("big in team")


@pytest.mark.parametrize("verb", [["status"], ["status", "--watch"], ["chat", "-p", "Hi"]])
@pytest.mark.parametrize(
    ("arguments", "server", "said"),
    [
        (["--kubeconfig", "none"], {}, "there is no kubeconfig at none; set KUBECONFIG or pass --kubeconfig"),
        (["--kubeconfig", ROOT / "Makefile"], {}, "Makefile is not a kubeconfig"),
        (["--context", "there"], {}, "has no context there; pass --context with one of here, plain, dead"),
        (["--context", "dead"], {}, "cannot reach the API server at http://127.0.0.1:"),
        (["big"], {"has_crd": False}, "Shardwright's CRD is not in the cluster"),
        (["small"], {}, "namespace team has no model small; it has big"),
        (["../big"], {}, "cannot name a model"),
        ([], {"refusals": {"inferenceclusters": 403}}, "inferenceclusters is forbidden; ask the cluster's admin"),
        (["big"], {"refusals": {"big": 401}}, "log in again"),
        (["--url", "ftp://127.0.0.1"], {}, "--url must be like"),
        (["--url", "{dead_url}"], {}, "check that it is running"),
        (["--url", "{url}/elsewhere"], {}, "as a gateway does, but with 404"),
    ],
)
def test_an_error_is_one_line_with_its_cure(api, command, verb, arguments, server, said):
    vars(api).update(server)
    done = command(*verb, *(str(argument).format(**vars(api)) for argument in arguments))
    assert (done.code, done.out, len(done.err.splitlines())) == (1, "", 1)
    assert said in done.err


def test_status_does_without_events_and_chat_names_the_right_that_it_lacks(api, command):
    api.refusals = {"events": 403, "portforward": 403}
    assert command("status").out.startswith("big in team: Ready")
    assert "403 Forbidden to /api/v1/namespaces/team/pods/gateway/portforward" in command("chat", "-p", "Hi").err


def test_chat_says_why_it_cannot_begin(api, command):
    assert "nothing to ask" in command("chat").err
    api.models.append(model("small", conditions=stalled("DoesNotFit", "needs 9 GiB")))
    assert "name one of big, small" in command("chat", "-p", "Hi").err
    assert "needs 9 GiB; see shardwright status small -n team" in command("chat", "small", "-p", "Hi").err
    api.pods = []
    assert "big has no gateway that is running" in command("chat", "big", "-p", "Hi").err


def test_chat_goes_through_a_port_forward_with_its_key_and_keeps_reasoning_apart(api, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-the-model")
    api.say({"reasoning_content": "Hm, "}, {"reasoning_content": HOSTILE}, {"content": "It is "}, {"content": HOSTILE})
    question = "Why? " * 20_000 + "Say."
    done = command("chat", "--system", "Be brief.", "--max-tokens", 9, stdin=question)
    assert (done.code, done.out, done.err) == (0, f"It is {AS_TEXT}\n", f"Thinking: Hm, {AS_TEXT}\n\n")
    ((headers, body),) = api.asked
    assert headers.getall("Authorization") == ["Bearer for-the-model"]
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    assert (body["model"], body["max_tokens"], "temperature" in body) == ("big", 9, False)
    whole = json.loads(command("chat", "-p", "Why?", "-o", "json").out)
    assert whole == {"content": f"It is {HOSTILE}", "reasoning_content": f"Hm, {HOSTILE}", "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("last", "said"),
    [([], "stopped before the end"), ([{"error": {"message": "no plan fits"}}], "no plan fits"), ([7], "as a gateway")],
)
def test_an_answer_that_breaks_off_is_an_error(api, command, last, said):
    api.say({"content": "Half"}, finish=None)
    api.stream += last
    done = command("chat", "--url", api.url, "-p", "Hi")
    assert (done.code, done.out, said in done.err) == (1, "Half\n", True)


def test_a_conversation_has_a_history_and_outlasts_an_error(api):
    with in_terminal("chat", "--url", api.url) as user:
        for question, reply in [("a", "A"), ("lost", None), ("b", "B"), ("/clear", None), ("c", "C")]:
            user.expect("> ")
            api.say(*[{"content": reply}] * bool(reply), finish=reply and "stop")
            user.type(f"{question}\n")
        user.expect("> ")
        user.type("\x04")
        assert user.process.wait(60) == 0
    asked = [[message["content"] for message in body["messages"]] for _, body in api.asked]
    assert asked == [["a"], ["a", "A", "lost"], ["a", "A", "b"], ["c"]]


def test_a_watch_in_a_terminal_outlasts_an_error(api):
    with in_terminal("status", "--watch") as user:
        user.expect("Epoch 2")
        api.refusals = {"inferenceclusters": 500}
        user.expect("out of date")
        api.refusals, api.models = {}, [model(conditions=stalled("DoesNotFit", "needs 9 GiB"))]
        user.expect("needs 9 GiB")
        user.process.send_signal(signal.SIGINT)
        assert "Traceback" not in user.expect("\x1b[?25h")  # the cursor is back
        assert user.process.wait(60) == 130


def test_as_a_plugin_it_names_itself_so_and_completes(api, tmp_path):
    def call(name, *arguments):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).symlink_to(COMMAND)
        return subprocess.run([tmp_path / name, *arguments], capture_output=True, text=True, check=True).stdout

    text = call("kubectl-shardwright", "status", "--help")
    assert text.startswith("Usage: kubectl shardwright status")
    assert "\n  kubectl shardwright status -A\n" in text
    assert call("kubectl_complete-shardwright", "ch").startswith("chat\tTalk to a model.")
    api.models.append(model("other", "default"))
    assert call("kubectl_complete-shardwright", "--context", "plain", "chat", "") == "other\n:4\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("status b", "big"),
        ("status -n ", "team"),
        ("--context p", "plain"),
        ("chat --context dead ", ""),
        ("st", "status"),
    ],
)
def test_a_shell_is_offered_names_from_the_cluster(api, command, monkeypatch, typed, offered):
    assert "_SHARDWRIGHT_COMPLETE=complete_bash" in command("completion", "bash").out
    monkeypatch.setenv("_SHARDWRIGHT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"shardwright {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split(" "))))
    assert vars(command()) == {"code": 0, "out": f"{offered}\n", "err": ""}


def test_the_version(command):
    assert re.fullmatch(r"shardwright \d+\.\d+\S*\nggml 1\.\d+\.\d+\n", command("--version").out)


@pytest.mark.slow
def test_a_model_that_run_serves_is_drawn_talked_to_and_watched(command):
    nodes = [node("a", "1Gi"), node("b", "1Gi"), node("c", unschedulable=True)]
    with serve(manifest(models.download(), model={"maxSeqLen": 2048}, placement={"shardCount": 2}), nodes) as served:
        picture = command("status", "--url", f"{served.url}/v1").out
        assert picture.startswith("test: Ready\n")
        assert re.search(r"● \w +CPU +0-(\d+) +Full +█.*\n│ +link at Full.*\n● \w +CPU +\1-30 ", picture)
        assert "c: cordoned" in picture

        with in_terminal("chat", "--url", served.url, "--temperature=0") as user:
            user.expect("> ")
            user.type("Write a long story about a lighthouse.\n")
            user.expect("lighthouse.\r\n")
            user.expect(" ")
            assert served.status()["requests"]["running"] == 1
            user.process.send_signal(signal.SIGINT)
            user.expect("\n> ")
            eventually(lambda: not served.status()["requests"]["running"])
            user.type("/clear\nWhat is the capital of France?\n")
            user.expect("Paris")

        with subprocess.Popen([COMMAND, "status", "--url", served.url, "--watch"], stdout=subprocess.PIPE) as watch:
            try:
                assert watch.stdout.readline() == b"test: Ready\n"
                change = rb"Epoch %d.*b is left out: cordoned" % (served.epoch() + 1)
                served.set_nodes(nodes[0], node("b", unschedulable=True))
                assert any(re.match(change, text) for text in watch.stdout)
            finally:
                watch.kill()
