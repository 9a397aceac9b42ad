"""The KV store as a second tier, and with its copies turned off, through the real command."""

import pytest

from shardwright.protocol.drafts import MAX_DRAFTS_IN_FLIGHT
from shardwright.protocol.frames import PAGE_TOKENS
from tests.support import long_models
from tests.support.conversations import Conversation
from tests.support.incidents import ANSWER_TOKENS, kill
from tests.support.local import serve
from tests.support.manifests import manifest, node

HISTORY, CONTEXT = 20 * PAGE_TOKENS, 2048
NODES = [node(name, "1Gi") for name in "ab"]


def two_shards(folder, **spec):
    """The device's KV cache has room for one conversation."""
    model = long_models.write(folder / "model", "full", layers=2)
    return manifest(model, model={"maxSeqLen": CONTEXT}, cacheTokens=CONTEXT, placement={"shardCount": 2}, **spec)


def test_conversations_come_back_from_host_ram_and_a_killed_worker_s_from_its_neighbour(tmp_path, hooks):
    with serve(two_shards(tmp_path), NODES, hooks.environment) as served:
        conversations = [Conversation(served, HISTORY, 32, seed) for seed in (1, 2, 3)]
        hooks.begin_log()
        assert [each.computed_again(served) for each in conversations] == [0, 0, 0]
        assert min(position for position, _ in hooks.steps()) == HISTORY

        with hooks.incident(served, Conversation(served, HISTORY, ANSWER_TOKENS)) as cost:
            kill(served, 0)
        assert cost.kept_the_history


@pytest.mark.slow
def test_without_copies_nothing_is_protected_and_a_killed_worker_s_tokens_are_computed_again(tmp_path, hooks):
    with serve(two_shards(tmp_path, kvCache={"copies": False}), NODES, hooks.environment) as served:
        earlier = Conversation(served, HISTORY, 32, seed=1)
        conversation = Conversation(served, HISTORY, ANSWER_TOKENS)
        assert earlier.computed_again(served) == 0  # the second tier needs no copies
        with hooks.incident(served, conversation, is_protected=False) as cost:
            assert served.status()["protection"]["protectedTokens"] == 0
            kill(served, 0)
        assert (cost.restored, cost.went_back >= HISTORY) == (0, True)
        assert abs(cost.recomputed - cost.went_back) <= 1 + MAX_DRAFTS_IN_FLIGHT
