"""A conversation of 32,000 tokens and idle ones, through faults and planned changes at default settings."""

import math

import pytest

from shardwright.protocol.drafts import MAX_DRAFTS_IN_FLIGHT
from shardwright.protocol.frames import PAGE_TOKENS
from tests.support import long_models
from tests.support.clients import eventually
from tests.support.conversations import ROUNDING, Conversation
from tests.support.incidents import ANSWER_TOKENS, kill, kill_worker_of_layer, move, wait_for_copies
from tests.support.local import serve
from tests.support.manifests import manifest, node

HISTORY, IDLE_HISTORY = 32_000, 12 * PAGE_TOKENS
AFTER_A_FAULT = HISTORY * 2 // 100 - 1
IN_FLIGHT = 1 + MAX_DRAFTS_IN_FLIGHT  # tokens that a worker has computed and the gateway has not counted


def nodes(names, cordoned=""):
    return [node(name, "1Gi", unschedulable=name == cordoned) for name in names]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", long_models.KINDS)
def test_faults_cost_under_2_percent_and_planned_changes_at_most_a_page(kind, tmp_path, hooks):
    body = manifest(long_models.write(tmp_path / "model", kind), placement={"shardCount": 3})
    with serve(body, nodes("abc"), hooks.environment) as served:
        incidents = [
            ("the first worker is killed", lambda: kill(served, 0), AFTER_A_FAULT),
            ("the middle worker is killed", lambda: kill(served, 1), AFTER_A_FAULT),
            ("the last worker is killed", lambda: kill(served, 2), AFTER_A_FAULT),
            ("a node is lost for good", lambda: move(served, nodes("bc")), AFTER_A_FAULT),
            ("a node joins", lambda: move(served, nodes("bcd")), PAGE_TOKENS),
            ("a node is cordoned", lambda: move(served, nodes("bcd", cordoned="b")), PAGE_TOKENS),
        ]
        # Asking refreshes a conversation's pages. So each is asked only once, and the last lies idle through it all.
        idle_ones = [Conversation(served, IDLE_HISTORY, 32, seed) for seed in range(1, len(incidents) + 1)]
        conversation = Conversation(served, HISTORY, ANSWER_TOKENS)
        for (name, happen, limit), idle in zip(incidents, idle_ones, strict=True):
            with hooks.incident(served, conversation) as cost:
                wait_for_copies(served.workers())
                happen()
            print(f"{kind}, {name}: {cost.recomputed} tokens recomputed, {cost.restored} restored")
            assert cost.recomputed <= limit, name
            assert cost.went_back <= cost.recomputed + IN_FLIGHT, name
            assert idle.computed_again(served) <= PAGE_TOKENS, name
        assert eventually(lambda: served.log().count("Recovered") >= 4)

        # The comparison is worth something only if one wrong piece, of one layer, would have failed it.
        with hooks.incident(served, conversation, tolerance=math.inf) as cost:
            hooks.order("blank-page")
            kill_worker_of_layer(served, long_models.PAGED_LAYER)
        assert cost.answer.distance(conversation.reference) > 2 * ROUNDING
