"""The workers that run without a shard, so that the GPUs of one node can be told apart.

Kubernetes gives a pod any free card of its node. So the only way to see all cards is a worker on each at once, and the
only way to get a certain one is to hold the others meanwhile.
"""

from collections import defaultdict

from shardwright.api.plan import CPU, slot_of
from shardwright.api.status import GpuFinding, MeasuringWorker, Status
from shardwright_operator.planner.inventory.devices import take_new_name, worker_name
from shardwright_operator.planner.inventory.pools import DevicePool
from shardwright_operator.policy.observation import Observation

# For how long one worker that never reports may keep the others, and a first plan, waiting.
_HOLD_SECONDS = 600
_FIRST_PLAN_WAIT_SECONDS = 300
_MOST_WORKERS = 16  # at once
_MOST_FINDINGS = 64  # beyond these, a large cluster's other cards are measured only when a plan uses them


def measuring_workers(observation: Observation, status: Status, host_bytes: int) -> list[MeasuringWorker]:
    """Returns the workers that should run beside those of the new `status`."""
    workers: list[MeasuringWorker] = []
    busy = defaultdict(list)
    shards = [shard for plan in status.plans for shard in plan.shards]
    places = {shard.worker: (shard.node, shard.resource) for shard in shards}
    places |= {each.worker: (each.node, each.resource) for each in status.idle_workers}
    for name, place in places.items():
        busy[place].append(name)
    taken = {slot_of(name) for name in status.workers} | {finding.slot for finding in status.gpus or []}
    since = {each.worker: each.since for each in observation.status.measuring or []}
    for pool in observation.inventory.pools:
        planned = busy.get((pool.node, pool.resource), [])
        if pool.resource == CPU or pool.units < 2 or not (planned or pool.is_ambiguous):
            continue
        has_room = len(workers) < _MOST_WORKERS and len(status.gpus or []) < _MOST_FINDINGS
        unseen = _for_unseen_cards(observation, status, pool, planned, taken) if has_room else []
        is_waiting = any(shard.worker in planned and not _has_reported(status, shard.worker) for shard in shards)
        holding = _for_seen_cards(observation, status, pool, planned) if unseen or is_waiting else []
        holding = [name for name in holding if observation.now - since.get(name, observation.now) < _HOLD_SECONDS]
        for name in [*holding, *unseen][: max(pool.units - len(planned), 0)]:
            began = since.get(name, int(observation.now))
            workers.append(
                MeasuringWorker(
                    worker=name, node=pool.node, resource=pool.resource, host_memory_bytes=host_bytes, since=began
                )
            )
    return workers


def is_too_early_to_plan(observation: Observation, findings: list[GpuFinding]) -> bool:
    """A first plan waits for the cards' true sizes. By the labels it could take the wrong card, or be refused."""
    if observation.status.plans:
        return False
    status = observation.status.model_copy(update={"gpus": findings, "measuring": None})
    return any(
        observation.now - each.since < _FIRST_PLAN_WAIT_SECONDS
        and observation.member(each.worker).crashes < observation.spec.fault_tolerance.failure_threshold
        and not _has_reported(status, each.worker)
        for each in measuring_workers(observation, status, host_bytes=0)
    )


def _for_unseen_cards(
    observation: Observation, status: Status, pool: DevicePool, planned: list[str], taken: set[str]
) -> list[str]:
    """Names a worker for each unit of an ambiguous pool that has neither a finding nor a worker."""
    findings = [each for each in status.gpus or [] if (each.node, each.resource) == (pool.node, pool.resource)]
    if not pool.is_ambiguous or any(each.shared or not each.found for each in findings):
        return []
    seen = {each.slot for each in findings} | set(map(slot_of, planned))
    slots = (take_new_name(pool.node, taken) for _ in range(min(pool.units, _MOST_WORKERS) - len(seen)))
    return [worker_name(slot, pool.node, pool.resource, observation.pods_digest) for slot in slots]


def _for_seen_cards(observation: Observation, status: Status, pool: DevicePool, planned: list[str]) -> list[str]:
    """Returns the workers that still have a card of this pool, though no plan wants it."""
    return [
        finding.worker
        for finding in status.gpus or []
        if (finding.node, finding.resource, finding.pods_digest) == (pool.node, pool.resource, observation.pods_digest)
        and finding.idle_since is None
        and finding.slot not in map(slot_of, planned)
    ]


def _has_reported(status: Status, worker: str) -> bool:
    finding = status.gpu(worker)
    return finding is not None and finding.idle_since is None
