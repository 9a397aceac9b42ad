"""Faults and changes that happen while an answer streams, and what each costs in tokens."""

import os
import re
import signal
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import httpx2

from shardwright.protocol.frames import PAGE_TOKENS
from tests.support.clients import eventually
from tests.support.conversations import ROUNDING, Answer
from tests.support.manifests import ROOT

TOKENS_BEFORE = 100  # over a page, so that going back to the prompt's end would show
TOKENS_AFTER = PAGE_TOKENS
ANSWER_TOKENS = 600  # enough for a crawl of over a minute between the two


@dataclass
class Cost:
    """What an incident cost. It is filled in when the answer has gone on."""

    answer: Answer
    restored: int = 0
    recomputed: int = 0
    went_back: int = 0  # from one of the first worker's steps to its next, which is counted without the gateway
    began_again_at: int = 0  # the lowest position that the first worker computed

    @property
    def kept_the_history(self):
        """This is true if at most the answer and the prompt's last page were computed again."""
        return min(self.restored, self.began_again_at) >= _last_checkpoint(self.answer)


class Hooks:
    """The test's side of kv_hooks/sitecustomize.py."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)
        path = os.pathsep.join(filter(None, [str(ROOT / "tests/support/kv_hooks"), os.environ.get("PYTHONPATH")]))
        self.environment = {"PYTHONPATH": path, "KV_HOOKS": str(folder), "SHARDWRIGHT_THREADS": "1"}
        self.begin_log()

    @contextmanager
    def incident(self, client, conversation, is_protected=True, tolerance=ROUNDING, to_the_end=False):
        """Runs the body while an answer is in flight, and checks that the answer goes on as it did undisturbed."""
        before = _counters(client)
        self.begin_log()
        self._write("crawl", len(conversation.history) + TOKENS_BEFORE)
        try:
            cost = Cost(answer := conversation.ask(client))
            answer.wait_for(TOKENS_BEFORE)
            if is_protected:
                eventually(lambda: client.status()["protection"]["protectedTokens"] >= _last_checkpoint(answer))
            yield cost
            assert len(answer.logprobs) + TOKENS_AFTER <= answer.tokens, "the answer did not outlast the incident"
        finally:
            (self._folder / "crawl").unlink()
        conversation.check(answer if to_the_end else answer.hang_up_after(TOKENS_AFTER), tolerance)
        eventually(lambda: not client.status()["requests"]["running"], every=0.02)
        cost.restored, cost.recomputed = (now - then for now, then in zip(_counters(client), before, strict=True))
        assert cost.restored + cost.recomputed >= len(conversation.history), "the answer was not interrupted"
        positions = [position for position, _ in self.steps()]
        cost.began_again_at = min(positions)
        cost.went_back = max(0, *(earlier - later for earlier, later in pairwise(positions)))

    def begin_log(self):
        """From now on, `steps` tells only of the requests that begin after this call."""
        self._write("log", name := uuid.uuid4().hex)
        self._log = self._folder / f"steps-{name}"

    def steps(self):
        """Returns the position and the length of each entry that the first worker has computed."""
        return [tuple(map(int, line.split())) for line in self._log.read_text().splitlines()]

    @contextmanager
    def crawling(self, position):
        """Slows decoding down from this position on, so that an answer outlasts the body."""
        self._write("crawl", position)
        try:
            yield
        finally:
            (self._folder / "crawl").unlink()

    def order(self, name):
        """Has the first worker that comes to it carry out an order, such as `blank-page`."""
        self._write(name, "once")

    @contextmanager
    def paused(self, place, cause):
        """Calls `cause`, and runs the body while a worker stands still in `transfer` or `read`. Yields its pid."""
        paused = self._folder / "paused"
        self.order(f"pause-in-{place}")
        cause()
        eventually(paused.exists, every=0.02)
        try:
            yield int(paused.read_text())
        finally:
            paused.unlink()

    def damage_a_page_everywhere(self, served):
        workers = served.running("worker")
        for worker in workers:
            worker.send_signal(signal.SIGUSR1)
        eventually(lambda: all((self._folder / f"damaged-{worker.pid}").exists() for worker in workers))

    def _write(self, name, value):
        (draft := self._folder / "draft").write_text(str(value))
        draft.replace(self._folder / name)


def _last_checkpoint(answer):
    """Windows and recurrent layers are saved a page before a prompt's end, and then only every few pages."""
    return (len(answer.prompt) // PAGE_TOKENS - 1) * PAGE_TOKENS


def _counters(client):
    return [int(client.metric(f"tokens_{name}_total")) for name in ("restored", "recomputed")]


def worker_metric(workers, name):
    """Returns the sum over these workers, each of which has a `control_port`."""
    urls = (f"http://127.0.0.1:{worker.control_port}/metrics" for worker in workers)
    texts = (httpx2.get(url, timeout=60, trust_env=False).text for url in urls)
    return sum(float(re.search(rf"^shardwright_{name} (.+)", text, re.M)[1]) for text in texts)


def wait_for_copies(workers):
    """`protection` tells only of running requests, and this of idle conversations too."""
    eventually(lambda: not worker_metric(workers, "kv_store_backlog_bytes"))


def kill(served, index):
    os.kill(served.worker_pid(index), signal.SIGKILL)


def kill_worker_of_layer(served, layer):
    kill(served, next(index for index, shard in enumerate(served.shards()) if shard["layerEnd"] > layer))


def move(served, nodes):
    """Sets the nodes, and waits until a plan serves on exactly those that are not cordoned."""
    served.set_nodes(*nodes)
    wanted = {each["metadata"]["name"] for each in nodes if not each["spec"].get("unschedulable")}

    def has_moved():
        status = served.status()
        shards = status["plan"]["pipelines"][0]["shards"] if status["ready"] else []
        return {shard["node"] for shard in shards} == wanted and status["serving"] == [status["plan"]["epoch"]]

    eventually(has_moved, 120)
