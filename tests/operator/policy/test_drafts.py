"""A draft model through the operator's decisions: what waits for it, and what never does."""

from shardwright.api.caches import model_digest
from shardwright.api.plan import ModelRef
from shardwright.api.status import InspectedDraft
from shardwright.protocol.packed_profiles import packed
from shardwright.quantity import MIB
from shardwright_operator.policy.drafts import to_inspect
from tests.operator.policy.world import Machine, World, serving_world
from tests.support.planning import MODEL, profile

ASKED = ModelRef(source="hf://owner/small")
NAMED = {"draft": {"source": ASKED.source}}
PINNED = ASKED.model_copy(update={"commit": "abc"})
USABLE = InspectedDraft(model=PINNED, target_digest=model_digest(MODEL), profile=packed(profile([10 * MIB] * 3)))


def failed(reason):
    return InspectedDraft(model=ASKED, target_digest=model_digest(MODEL), reason=reason, message="as it says")


def world_with(draft):
    world = World({name: Machine(12, host="2Gi") for name in "abc"}, shardCount=2, model=NAMED)
    world.draft = draft
    world.run(20)
    return world


def reason(world, kind):
    return world.status.holds(kind) and world.status.condition(kind).reason


def test_a_first_plan_waits_for_the_draft_which_is_then_pinned_and_outlives_its_source_and_a_node():
    world = world_with(None)
    assert (world.status.plan, reason(world, "Reconciling")) == (None, "ReadingModel")
    assert to_inspect(world.spec_and_inventory()[0], world.status) == ASKED
    world.draft = USABLE
    world.run(20)
    assert (world.status.epoch, world.status.plan.draft.model, reason(world, "Degraded")) == (1, PINNED, False)
    assert to_inspect(world.spec_and_inventory()[0], world.status) is None
    assert sum(any(entry[0] == model_digest(PINNED) for entry in m.cache) for m in world.machines.values()) >= 2

    world.draft = failed("ModelUnavailable")
    world.restart_operator()
    world.machines[world.status.plan.shards[-1].node].down_since = world.now
    world.run(30)
    assert (world.serving, world.status.plan.draft.model) == (2, PINNED)


def test_a_model_serves_while_its_draft_cannot_be_read_and_takes_it_up_later():
    world = world_with(failed("ModelUnavailable"))
    assert (world.serving, world.status.plan.draft, reason(world, "Stalled")) == (1, None, False)
    assert (reason(world, "Degraded"), world.status.condition("Degraded").message) == (
        "DraftUnavailable",
        "it serves without its draft model: as it says",
    )
    world.draft = USABLE
    world.run(30)
    assert (world.serving, world.status.plan.draft.model, reason(world, "Degraded")) == (2, PINNED, False)


def test_an_unsuitable_draft_is_refused_and_leaves_what_serves_alone():
    assert reason(world := world_with(failed("UnsuitableDraft")), "Stalled") == "UnsuitableDraft"
    assert world.status.plan is None

    world = serving_world()
    world.spec_fields["model"] = NAMED
    world.draft = failed("UnsuitableDraft")
    world.run(5)
    assert (world.serving, world.status.stuck_edit) == (1, "UnsuitableDraft")
    world.machines["a"].down_since = world.now
    world.run(30)
    assert (world.serving, world.nodes_in_use) == (2, ["b", "c"])


def test_a_new_draft_is_on_its_node_before_the_plan_changes():
    world = World({name: Machine(12, host="2Gi") for name in "ab"})
    world.run(20)
    world.spec_fields["model"] = NAMED
    world.draft, world.hub.seconds_per_layer = USABLE, 10
    world.run(15)
    assert (world.status.epoch, reason(world, "Reconciling")) == (1, "PreparingNodes")
    world.run(40)
    assert (world.serving, world.status.plan.draft.model) == (2, PINNED)
