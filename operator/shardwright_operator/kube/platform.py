"""The platform of the operator: one InferenceCluster's view of Kubernetes."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime

from shardwright.api.manifest import parse_spec
from shardwright.api.plan import CPU, Shard
from shardwright.api.spec import Spec
from shardwright.api.status import Status
from shardwright.errors import ShardwrightError, SpecError
from shardwright.protocol.control import API_PORT, GATEWAY, OTHER_GATEWAY, Assignment
from shardwright.records import Json
from shardwright_operator.kube import pod_status
from shardwright_operator.kube.apply import Applier, ObjectKey
from shardwright_operator.kube.cache.inventories import InventoryReader
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.certificate_store import Identities, KeysError, KeyStore
from shardwright_operator.kube.client.api import CLAIMS, CLUSTERS, EVENTS, FIELD_MANAGER, PODS, KubeApi, KubeApiError
from shardwright_operator.kube.specs import objects, volumes
from shardwright_operator.kube.specs.templates import ChartSettings, Owner, worker_template
from shardwright_operator.planner.cost.memory import RUNTIME_BYTES
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES, amounts
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.platform import RefusedError, Snapshot
from shardwright_operator.policy.conditions import MAX_MESSAGE, stalled
from shardwright_operator.policy.decide import Decision
from shardwright_operator.policy.observation import Event

log = logging.getLogger(__name__)
_CLAIM_SECONDS = 20  # claims are not watched


class KubePlatform:
    def __init__(
        self, api: KubeApi, lists: Lists, settings: ChartSettings, lock: asyncio.Lock, uid: str, keys: KeyStore
    ) -> None:
        self._api, self._lists, self._settings, self._lock, self._uid = api, lists, settings, lock, uid
        self._applier = Applier(api, lists, uid)
        self._refusal: ShardwrightError | None = None
        self._fleet = InventoryReader(lists)
        self._claim: tuple[str, float, bool] | None = None
        self._identities = Identities(api, keys)
        self._pod_waits = False

    def planning_lock(self) -> AbstractAsyncContextManager[object]:
        return self._lock

    async def observe(self, fresh: bool) -> Snapshot:
        lists = self._lists
        if fresh:
            lists.clusters.expire()
        clusters = await lists.clusters.items()
        body = next((item for item in clusters if item["metadata"]["uid"] == self._uid), None)
        if body is None or "deletionTimestamp" in body["metadata"]:
            raise ShardwrightError("the InferenceCluster is being deleted")
        self._body, metadata = body, body["metadata"]
        self._status = Status.read(body.get("status", {}))
        try:
            await self._keep_identities()
            spec = _read_spec(body)
            self._settings.policy.check(spec)
            inventory = await self._fleet.read((metadata["namespace"], metadata["name"]), spec, clusters, fresh)
            if one_node := await self._is_for_one_node(spec.model.claim):
                volumes.check_one_node(spec, inventory, self._status.plan)
        except (SpecError, KeysError, volumes.VolumeError) as error:
            await self._write(*stalled(self._status, self._status, error, metadata["generation"], time.time()))
            raise
        self._owner = owner = Owner(metadata["name"], metadata["namespace"], self._uid, spec, self._settings, one_node)
        self._pods = pod_status.by_member(owner, await lists.our_pods.items())
        existing = await self._applier.existing()
        instances = {
            name: pod_status.instance(owner, name, self._pods.get(name), existing.get(self._key(name)))
            for name in [
                GATEWAY,
                *self._status.workers,
                *(name for name in self._pods if name.startswith(OTHER_GATEWAY)),
            ]
        }
        self._pod_waits = any(instance.node and not instance.address.host for instance in instances.values())
        endpoint = f"http://{owner.name}.{owner.namespace}.svc:{API_PORT}/v1"
        if one_node and spec.model.claim:
            # The scheduler knows where the volume can be had, so the gateway's node is the one.
            nodes = [instances[GATEWAY].node, *(s.node for plan in self._status.plans[::-1] for s in plan.shards)]
            inventory = volumes.confined(inventory, spec.model.claim, next(filter(None, nodes), "no node yet"))
        return Snapshot(
            owner.name,
            owner.uid,
            spec,
            metadata["generation"],
            self._status,
            inventory,
            instances,
            endpoint,
            owner.pods_digest,
            self._identities.context,
        )

    async def _keep_identities(self) -> None:
        before = self._identities.refusal
        await self._identities.keep_up(self._body["metadata"], self._pod_waits)
        if (refusal := self._identities.refusal) and not before:
            message = f"cannot write its members' Secrets, so their certificates are not renewed: {refusal}"
            await self._write(self._status, [Event("SecretsRefused", message, warning=True)])

    async def _is_for_one_node(self, name: str | None) -> bool:
        if name is None:
            return False
        if not self._claim or self._claim[0] != name or time.monotonic() - self._claim[1] > _CLAIM_SECONDS:
            claim = await self._api.get(CLAIMS, self._body["metadata"]["namespace"], name)
            self._claim = (name, time.monotonic(), volumes.is_for_one_node(name, claim))
        return self._claim[2]

    def _key(self, member: str) -> ObjectKey:
        return "Deployment", objects.deployment_name(self._owner, member)

    async def record(self, decision: Decision) -> None:
        status, events = decision.status, decision.events
        if self._refusal:
            status, events = stalled(status, self._status, self._refusal, status.observed_generation, time.time())
        await self._write(status, events)

    async def _write(self, status: Status, events: list[Event]) -> None:
        metadata = self._body["metadata"]
        if status != self._status:
            try:
                await self._api.replace_status(CLUSTERS, self._body | {"status": status.to_json()})
            finally:
                self._lists.clusters.expire()
        for event in events:
            log.log(logging.WARNING if event.warning else logging.INFO, "%s: %s", event.reason, event.message)
            with suppress(KubeApiError):
                await self._api.create(EVENTS, _event(metadata, event))

    async def apply(self, scene: Snapshot, decision: Decision, assignment: Assignment) -> None:
        owner, status = self._owner, decision.status
        wanted = [objects.service(owner), objects.worker_names(owner), objects.saved_assignment(owner, assignment)]
        wanted += [objects.disruption_budget(owner), objects.gateway_budget(owner), objects.gateway_deployment(owner)]
        if peers := owner.settings.network_peers:
            wanted.insert(0, objects.network_policy(owner, peers))
        existing = await self._applier.existing()
        seats: dict[str, tuple[str, str, Shard | None]] = {
            s.worker: (s.node, s.resource, None) for s in status.suspects if s.left_out
        }
        # Workers made from other settings cannot be built again; they stay as they are until their plan ends.
        current = [plan for plan in status.plans if plan.pods_digest == scene.pods_digest]
        shards = {s.worker: (s.node, s.resource, s) for plan in current for s in plan.shards}
        requests = _memory_requests(status, scene.inventory)
        seats |= shards
        crowded = {
            seats[name][0] for name in seats.keys() & self._pods.keys() if pod_status.waits_for_room(self._pods[name])
        }
        for worker, (node, resource, shard) in seats.items():
            memory = requests.get(worker, RUNTIME_BYTES if resource == CPU else GPU_WORKER_HOST_BYTES)
            deployment = existing.get(self._key(worker))
            # A new request restarts the pod, so the first one stays unless it is too large and a worker lacks room.
            # Resizing in place is no way out: it crashes a 1.34 kubelet that runs without cgroupsPerQOS.
            if deployment and (asked := _memory_of(deployment["spec"]["template"])):
                memory = min(memory, asked) if node in crowded else asked
            template = worker_template(owner, worker, node, resource, memory)
            wanted.append(objects.worker_deployment(owner, worker, shard, template))
        try:
            await self._applier.converge(wanted, {self._key(worker) for worker in status.workers})
            # It must not stop a model whose pods have their files.
            if self._pod_waits and (refused := self._identities.refusal):
                raise KubeApiError(str(refused), refused.status)
            self._refusal = None
        except KubeApiError as error:
            if not error.is_refusal:
                raise
            self._refusal = error
        for worker in self._pods.keys() & set(decision.restart):
            await self._api.delete(PODS, self._pods[worker])
            self._lists.our_pods.expire()
        if self._refusal:
            raise RefusedError(str(self._refusal))


def _read_spec(body: Json) -> Spec:
    spec = parse_spec(body["spec"])
    if spec.model.source.startswith("file://"):
        raise SpecError("spec.model.source: file:// is for shardwright run; in a cluster use pvc://, hf:// or https://")
    return spec


def _memory_of(pod: Json) -> int:
    return amounts(pod["spec"]["containers"][0].get("resources", {}).get("requests"))[CPU]


def _memory_requests(status: Status, inventory: Inventory) -> dict[str, int]:
    """For each worker, its shard's host RAM. A label may promise more than the scheduler sees, so that is a cap."""
    requests: dict[str, int] = {}
    for plan in status.plans:
        for shard in plan.shards:
            pool, memory = inventory.pool(shard.node, CPU), shard.memory_bytes
            if shard.resource != CPU:
                memory = shard.host_memory_bytes or GPU_WORKER_HOST_BYTES
            elif pool and pool.schedulable is not None and pool.schedulable < pool.budget:
                memory = max(memory * pool.schedulable // pool.budget, 1)
            requests[shard.worker] = max(requests.get(shard.worker, 0), memory)
    return requests


def _event(metadata: Json, event: Event) -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": f"{metadata['name']}.{time.time_ns():x}", "namespace": metadata["namespace"]},
        "involvedObject": objects.reference(metadata["name"], metadata["uid"]) | {"namespace": metadata["namespace"]},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:MAX_MESSAGE],
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
