"""The KV cache across plans that no nodes file would bring about at will, and across gateways. There is no operator."""

import itertools
import math

import pytest

from shardwright.api.plan import ModelRef, Pipeline, ReplicaPlan, Shard
from shardwright.api.slices import Share, Slice
from shardwright.api.spec import Precision
from shardwright.protocol.control import API_KEYS_VARIABLE
from shardwright.protocol.frames import PAGE_TOKENS
from tests.support import long_models
from tests.support.clients import eventually
from tests.support.conversations import Conversation
from tests.support.incidents import ANSWER_TOKENS, Hooks
from tests.support.members import Members

pytestmark = pytest.mark.slow
LONG, SHORT = 32_000, 32 * PAGE_TOKENS
KEY, OTHER_KEY = "the-first-key", "the-second-key"
WORKERS = "abc"
INT8_ROUNDING = 0.2  # 0.077 was measured
GROUP_ROUNDING = 0.01  # ranks add in another order. 0.001 was measured


def shard(worker, start, end, **fields):
    usual = {"weights": "Full", "memory_bytes": 1, "budget_bytes": 1, "kv_store_bytes": 128 * 2**20}
    return Shard(name=worker, worker=worker, node=worker, layer_start=start, layer_end=end, **usual | fields)


def group(workers, start, end):
    shares = [Share(start=rank, end=rank + 1, of=len(workers)) for rank in range(len(workers))]
    slices = [Slice(heads=share, feed=share, vocabulary=share) for share in shares]
    return [shard(worker, start, end, rank=rank, slice=slices[rank]) for rank, worker in enumerate(workers)]


class Dictated:
    """Three workers and a gateway, which go from one plan to the next as an operator would take them."""

    def __init__(self, members):
        self.members, self.hooks = members, Hooks(members.folder / "hooks")
        self.client = members["gateway"].client
        self.client.http.headers["Authorization"] = f"Bearer {KEY}"
        (keys := members.folder / "keys").write_text(f"{KEY}\n{OTHER_KEY}\n")
        self._environment = self.hooks.environment | {API_KEYS_VARIABLE: str(keys)}
        self._epochs, self._models = itertools.count(1), itertools.count()
        self._model = self._slots = self._plan = self._assignment = None

    def serve(self, kind, *shards, **options):
        """Goes over to a new model."""
        folder = long_models.write(self.members.folder / f"model{next(self._models)}", kind, **options)
        self._slots = {} if kind == "full" else {"slots": 2, "checkpoints": 8}
        self.change(*shards, model=ModelRef(source=f"file://{folder}"))

    def change(self, *shards, model=None, overlap=True, **terms):
        self._model = model or self._model
        terms |= {"max_seq_len": long_models.CONTEXT, "cache_tokens": long_models.CONTEXT, **self._slots}
        plan = ReplicaPlan(epoch=next(self._epochs), model=self._model, pipelines=[Pipeline(shards=shards)], **terms)
        self._assign(*[self._plan] * bool(overlap and self._plan), plan)
        eventually(lambda: self.members["gateway"].report()["inUse"] == [plan.epoch], 120, every=0.05)
        self._assign(plan)
        self._plan = plan

    @property
    def model(self):
        return self._model

    def restart(self, name):
        """Kills the member if it runs. Its new process is not waited for."""
        self.members[name].kill()
        return self.members[name].start(self._assignment, **self._environment)

    def restart_gateway(self, name):
        self.restart(name).wait_for_epoch(self._plan.epoch)
        return self.members[name].client

    def _assign(self, *plans):
        self._assignment = self.members.assignment(*plans)
        for name in [*WORKERS, "gateway"]:
            if self.members[name].process:
                assert self.members[name].assign(self._assignment) == 200
            else:
                self.restart(name)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Members(tmp_path_factory.mktemp("members")) as members:
        yield Dictated(members)


@pytest.mark.parametrize("kind", long_models.KINDS)
def test_a_change_of_a_link_s_precision_at_32000_tokens_recomputes_nothing(cluster, kind):
    client = cluster.client
    cluster.serve(kind, shard("a", 0, 1), shard("b", 1, 2), layers=2)
    idle = Conversation(client, SHORT, 32, seed=1)
    conversation = Conversation(client, LONG, ANSWER_TOKENS)
    with cluster.hooks.incident(client, conversation, is_protected=False, tolerance=INT8_ROUNDING) as cost:
        cluster.change(shard("a", 0, 1, link="Int8"), shard("b", 1, 2))
    assert (cost.recomputed, cost.went_back) == (0, 0)
    with cluster.hooks.incident(client, conversation, is_protected=False, tolerance=INT8_ROUNDING) as cost:
        cluster.change(shard("a", 0, 1), shard("b", 1, 2))
    assert (cost.recomputed, cost.went_back) == (0, 0)
    assert idle.computed_again(client) <= PAGE_TOKENS
    assert conversation.computed_again(client) <= PAGE_TOKENS  # at Full again, only rounding is allowed


@pytest.mark.parametrize("kind", ["window", "recurrent"])  # each has a layer with full attention too
def test_pages_follow_their_layers_to_other_cuts_and_into_and_out_of_tensor_groups(cluster, kind):
    client, hooks = cluster.client, cluster.hooks
    cluster.serve(kind, shard("a", 0, 1), shard("b", 1, 4), heads=2)
    idle = Conversation(client, SHORT, 32, seed=1)
    conversation = Conversation(client, SHORT, ANSWER_TOKENS)
    for shards in (
        [shard("b", 0, 1), shard("c", 1, 3), shard("a", 3, 4)],
        [*group("ab", 0, 3), shard("c", 3, 4)],
        group("ca", 0, 4),
    ):
        with hooks.incident(client, conversation, is_protected=False, tolerance=GROUP_ROUNDING) as cost:
            cluster.change(*shards)
        assert max(cost.recomputed, cost.went_back) <= PAGE_TOKENS
    with hooks.incident(client, conversation, tolerance=GROUP_ROUNDING) as cost:
        cluster.restart("a")
    assert cost.kept_the_history
    with hooks.incident(client, conversation, tolerance=GROUP_ROUNDING) as cost:
        cluster.change(shard("a", 0, 2), shard("c", 2, 4), overlap=False)
    assert cost.kept_the_history
    assert idle.computed_again(client, GROUP_ROUNDING) <= PAGE_TOKENS

    # The comparison is worth something only if a wrong piece of one layer's window or state would have failed it.
    with hooks.incident(client, conversation, tolerance=math.inf) as cost:
        hooks.order("blank-slot")
        cluster.change(shard("a", 0, 2), shard("c", 2, 4))
    assert cost.answer.distance(conversation.reference) > 10 * GROUP_ROUNDING


def test_pages_are_converted_for_an_int8_cache_and_are_copied_and_converted_back(cluster):
    client, hooks = cluster.client, cluster.hooks
    shards = shard("a", 0, 1), shard("b", 1, 2)
    cluster.serve("window", *shards, layers=2)
    conversation = Conversation(client, SHORT, ANSWER_TOKENS)
    with hooks.incident(client, conversation, tolerance=INT8_ROUNDING) as cost:
        cluster.change(*shards, cache_precision=Precision.INT8)
    assert cost.recomputed <= PAGE_TOKENS
    assert cost.answer.distance(conversation.reference) > 0

    conversation = Conversation(client, SHORT, ANSWER_TOKENS, seed=1)
    with hooks.incident(client, conversation, tolerance=INT8_ROUNDING) as cost:
        cluster.restart("b")
    assert cost.kept_the_history
    with hooks.incident(client, conversation, tolerance=INT8_ROUNDING) as cost:
        cluster.change(*shards)
    assert cost.recomputed <= PAGE_TOKENS


def test_no_page_goes_to_another_revision_or_model(cluster):
    client, shards = cluster.client, (shard("a", 0, 1), shard("b", 1, 2))
    cluster.serve("full", *shards, layers=2)
    conversation = Conversation(client, SHORT, 32)
    cluster.change(*shards)
    assert conversation.computed_again(client) == 0
    cluster.change(*shards, model=cluster.model.model_copy(update={"revision": "other"}))
    assert conversation.computed_again(client) == SHORT
    cluster.serve("full", *shards, layers=2)  # even the same weights
    assert conversation.computed_again(client) == SHORT


def test_gateways_share_what_is_cached_within_one_api_key_and_salt_only(cluster):
    cluster.serve("recurrent", shard("a", 0, 1), shard("b", 1, 2), layers=2)
    first, second = (Conversation(cluster.client, SHORT, 32, seed) for seed in (1, 2))
    for name, conversation in (("gateway", first), ("gateway-2", second)):
        client = cluster.restart_gateway(name)
        own, other = ({"Authorization": f"Bearer {key}"} for key in (KEY, OTHER_KEY))
        for stranger in ({"headers": other}, {"headers": own, "cache_salt": "pepper"}):
            cluster.hooks.begin_log()
            assert conversation.computed_again(client, **stranger) == SHORT
            assert cluster.hooks.steps()[0][0] == 0
        cluster.hooks.begin_log()
        assert conversation.computed_again(client, headers=own) <= PAGE_TOKENS
        assert cluster.hooks.steps()[0][0] >= SHORT - PAGE_TOKENS
    cluster.members["gateway-2"].kill()
