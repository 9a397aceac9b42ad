"""Nodes that plans avoid after a failure or packet loss, and when each is trusted again."""

from collections.abc import Mapping

from shardwright.api.plan import ModelRef, Shard, ShardState
from shardwright.api.spec import Precision
from shardwright.api.status import QuarantinedNode
from shardwright_operator.policy.health import Health
from shardwright_operator.policy.link_quality import LinkQuality, blame
from shardwright_operator.policy.observation import Contact, Event, Observation

FIRST_WAIT_SECONDS = 10
LONGEST_WAIT_SECONDS = 600
MEMORY_SECONDS = 600  # how long strikes count after a node is back


def review(
    seen: Observation, verdicts: Mapping[str, Health], links: LinkQuality, resting: bool = False
) -> tuple[list[QuarantinedNode], list[Event]]:
    """While `resting`, with no pipeline wanted, no worker stays behind to watch a node."""
    usable = set() if resting else {pool.node for pool in seen.inventory.pools}
    suspects, events = {}, []
    for before in seen.status.suspects:
        # A node that Kubernetes knows to be unusable needs no watching, and new pods deserve a new try.
        if before.left_out and (before.node not in usable or before.pods_digest != seen.pods_digest):
            suspects[before.node] = before.model_copy(update={"left_out": False, "good_since": int(seen.now)})
        elif before.left_out:
            suspects[before.node] = _watch(seen, before, verdicts[before.worker], links)
            if not suspects[before.node].left_out:
                events.append(Event("NodeRestored", f"{before.node} is well again, and plans may use it"))
        elif seen.now - (before.good_since or 0) < MEMORY_SECONDS:
            suspects[before.node] = before

    def accuse(shard: Shard, reason: str, lossy: bool) -> None:
        before = suspects.get(shard.node)
        if before and before.left_out and (lossy or (not before.lossy and before.good_since is None)):
            return
        suspects[shard.node] = QuarantinedNode(
            node=shard.node,
            worker=shard.worker,
            resource=shard.resource,
            pods_digest=seen.pods_digest,
            lossy=lossy,
            reason=reason,
            strikes=before.strikes + (not before.left_out) if before else 1,
        )
        events.append(Event("NodeLossy" if lossy else "ShardFailed", f"{shard.node}: {reason}", warning=True))

    for plan in seen.status.plan.split() if seen.status.plan else []:
        if plan.pods_digest != seen.pods_digest:
            continue
        shards = [shard for shard in plan.shards if shard.node in usable]
        for shard in shards:
            if verdicts[shard.worker].state is ShardState.FAILED:
                accuse(shard, verdicts[shard.worker].cause, lossy=False)
        blamed = blame(seen, links, plan, {node for node, suspect in suspects.items() if suspect.left_out})
        for shard in shards:
            if shard.node in blamed:
                accuse(shard, f"it delivers {blamed[shard.node]:.2f} of its packets", lossy=True)
    return [suspects[node] for node in sorted(suspects)], events


def _watch(seen: Observation, suspect: QuarantinedNode, verdict: Health, links: LinkQuality) -> QuarantinedNode:
    others = {other.node for other in seen.status.suspects if other.left_out}
    peers = {probe.node for probe in seen.members.values() if probe.node} - others
    clean = all(links.precision(suspect.node, peer) is Precision.FULL for peer in peers)
    proven = not suspect.lossy or not peers or links.around(suspect.node, others)
    if verdict.state is not ShardState.HEALTHY or not (clean and proven):
        return suspect.model_copy(update={"good_since": None})
    since = int(seen.now) if suspect.good_since is None else suspect.good_since
    wait = min(FIRST_WAIT_SECONDS * 2 ** (suspect.strikes - 1), LONGEST_WAIT_SECONDS)
    if seen.now - since < wait:
        return suspect.model_copy(update={"good_since": since})
    return suspect.model_copy(update={"left_out": False, "good_since": int(seen.now)})


def avoidances(
    seen: Observation, suspects: list[QuarantinedNode], verdicts: Mapping[str, Health], model: ModelRef
) -> list[dict[str, str]]:
    """The sets of nodes to plan without, most first. A suspect that works at all is better than no plan."""
    active = [suspect for suspect in suspects if suspect.left_out]
    # The fault may have been that of the model which it was given, so another deserves a try.
    plans = seen.status.plan.split() if seen.status.plan else []
    others = {shard.worker for plan in plans if plan.model != model for shard in plan.shards}
    untried = {worker for worker in others if seen.member(worker).contact is not Contact.UNREACHABLE}
    optional = [suspect for suspect in active if verdicts[suspect.worker].works or suspect.worker in untried]
    optional.sort(key=lambda suspect: (suspect.lossy, suspect.strikes))
    allowed = [[], *([suspect] for suspect in optional), *(optional[:count] for count in range(2, len(optional) + 1))]
    return [{suspect.node: suspect.reason for suspect in active if suspect not in group} for group in allowed]
