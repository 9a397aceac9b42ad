"""Real workers in this process, each with a weight cache and a link port of its own, and a hub for them."""

import os
import socket
import threading
from contextlib import ExitStack
from unittest import mock

import pytest

from shardwright.api.caches import WeightRange, model_digest
from shardwright.api.plan import ModelRef, Pipeline, ReplicaPlan, Shard
from shardwright.protocol.control import Address, Assignment, FetchOrder
from shardwright.sources.peers.directory import PeerDirectory
from shardwright_worker.caching.store import WeightStore
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.serving.sessions import Sessions
from shardwright_worker.serving.shard_manager import ShardManager
from tests.support import models, tiny
from tests.support.clients import eventually
from tests.support.frames import credentials_in
from tests.support.hub import Hub, commit_of

UID = "uid"
MODEL = ModelRef(source="hf://owner/model", commit=commit_of("main"))
CONFIG = models.TINY | {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 512}
LAYERS = CONFIG["num_hidden_layers"]
MATRICES = 7  # in a layer
LAYER_BYTES = 2 * 256 * (256 + 128 + 128 + 256 + 3 * 512 + 2)
EMBEDDING_BYTES = 2 * 256 * tiny.VOCAB_SIZE
MODEL_BYTES = LAYERS * LAYER_BYTES + 2 * EMBEDDING_BYTES + 2 * 256


def weight_range(start=0, end=LAYERS, weights="Full", model=MODEL, **more):
    return WeightRange(model_digest=model_digest(model), layer_start=start, layer_end=end, weights=weights, **more)


def order(start=0, end=LAYERS, weights="Full", model=MODEL, standby=False, **more):
    return FetchOrder(model=model, range=weight_range(start, end, weights, model, **more), standby=standby)


class Node:
    """One worker. A second Node with the same cache stands for a restart, or for another pod on the node."""

    def __init__(self, name, cache, credentials, **settings):
        self.name, self.cache = name, cache
        variables = {f"SHARDWRIGHT_CACHE_{key.upper()}": str(value) for key, value in settings.items()}
        with mock.patch.dict(os.environ, {"SHARDWRIGHT_CACHE": str(cache)} | variables):
            self.store = WeightStore(name, Threads(), UID, PeerDirectory(UID, name, credentials))
        self.manager = ShardManager(name, Threads(), self.store)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(host="127.0.0.1", port=self.listener.getsockname()[1])
        self.report = self.manager.report
        self.epoch = 0
        sessions = Sessions(UID, self.manager, credentials)
        for work in (self.manager.run, self.store.run_survey, self.store.fetcher.run):
            threading.Thread(target=work, daemon=True).start()
        threading.Thread(target=sessions.run, args=(self.listener,), daemon=True).start()

    @property
    def read(self):
        """Its counts of bytes, by origin."""
        return dict(self.store.counts.bytes)

    @property
    def requantized(self):
        return self.store.tensors_requantized

    def assign(self, shard=None, orders=(), peers=(), model=MODEL, draft=None, mtp=None):
        """`shard` is a weight range, which gets a new epoch. `peers` have a name and an address."""
        plans = []
        if shard:
            self.epoch += 1
            fields = shard.model_dump(exclude={"model_digest"}) | {"memory_bytes": 1, "budget_bytes": 1}
            pipeline = Pipeline(shards=[Shard(name=self.name, worker=self.name, node=self.name, **fields)])
            terms = {"epoch": self.epoch, "model": model, "max_seq_len": 64, "cache_tokens": 64, "draft": draft}
            plans = [ReplicaPlan(**terms, mtp=mtp, pipelines=[pipeline])]
        addresses = {peer.name: peer.address for peer in (self, *peers)}
        fetch = {self.name: list(orders)}
        self.manager.assign(Assignment(name="test", model=model, plans=plans, addresses=addresses, fetch=fetch))

    def load(self, shard, model=MODEL, **more):
        """It also waits for the tokenizer and configs, which another thread caches, so that the disk is at rest."""
        self.assign(shard, model=model, **more)
        assigned = self.store._survey.demand.models[model]
        return self.until(lambda report: self.epoch in report.ready and assigned.has_tried_text_files)

    def fetch(self, *orders, **more):
        self.assign(orders=orders, **more)
        return self.until(lambda report: all(each.range in report.fetched for each in orders))

    def until(self, condition, seconds=30):
        """Waits for a report that meets the condition, and returns it."""
        try:
            return eventually(lambda: condition(report := self.report()) and report, seconds, every=0.005)
        except AssertionError:
            print(self.report())
            raise

    def stop(self):
        """Leaves its disk as a killed process would, and its threads with nothing to do."""
        survey = self.store._survey
        survey.refresh()
        with survey._lock:
            keep_list_file, survey._keep_list_file = survey._keep_list_file, None
        if keep_list_file:
            keep_list_file.close()
        self.assign(model=ModelRef(source="file:///none"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_tokenizer(models.write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, files=2))


@pytest.fixture
def model_hub(model_folder, monkeypatch):
    with Hub({"owner/model": model_folder, "owner/other": model_folder}) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield running


@pytest.fixture
def credentials(tmp_path):
    return credentials_in(tmp_path / "tls")


@pytest.fixture
def node(model_hub, credentials, tmp_path):
    """Makes a worker. Its cache is named after it, unless one is given."""
    with ExitStack() as stack:

        def start(name="a", cache=None, credentials=credentials, **settings):
            started = Node(name, cache or tmp_path / name, credentials, **settings)
            stack.callback(started.stop)
            return started

        yield start
