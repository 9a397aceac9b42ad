"""The Kubernetes platform: how one InferenceCluster's reconciler reads and changes the cluster."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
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
from shardwright_operator.planner.inventory.pools import Inventory
from shardwright_operator.platform import Instance, RefusedError, Snapshot
from shardwright_operator.policy.conditions import MAX_MESSAGE, mark_stalled
from shardwright_operator.policy.decide import Decision
from shardwright_operator.policy.observation import Event

log = logging.getLogger(__name__)
_CLAIM_MAX_AGE_SECONDS = 20  # PersistentVolumeClaims are not watched


@dataclass(frozen=True)
class _CheckedClaim:
    name: str
    checked_at: float
    is_for_one_node: bool


@dataclass(frozen=True)
class _DesiredWorker:
    node: str
    resource: str
    shard: Shard | None  # None for one that stands by on a quarantined node, or measures a GPU


class KubePlatform:
    """The Platform on which members are pods, and the status is that of the InferenceCluster object.

    `record` and `apply` work from what the last `observe` saw.
    """

    _cluster: Json
    _status: Status
    _owner: Owner
    _pods: dict[str, Json]  # by member

    def __init__(
        self, api: KubeApi, lists: Lists, settings: ChartSettings, lock: asyncio.Lock, uid: str, keys: KeyStore
    ) -> None:
        self._api = api
        self._lists = lists
        self._settings = settings
        self._planning_lock = lock
        self._uid = uid
        self._applier = Applier(api, lists, uid)
        self._inventory_reader = InventoryReader(lists, settings.architectures)
        self._identities = Identities(api, keys)
        self._refusal: ShardwrightError | None = None  # of the last apply
        self._claim: _CheckedClaim | None = None
        self._has_pending_pod = False  # one that is scheduled but has no address may be waiting for its Secret

    def planning_lock(self) -> AbstractAsyncContextManager[object]:
        return self._planning_lock

    async def observe(self, fresh: bool) -> Snapshot:
        if fresh:
            self._lists.clusters.expire()
        clusters = await self._lists.clusters.items()
        cluster = next((item for item in clusters if item["metadata"]["uid"] == self._uid), None)
        if cluster is None or "deletionTimestamp" in cluster["metadata"]:
            raise ShardwrightError("the InferenceCluster is being deleted")
        self._cluster = cluster
        self._status = Status.read(cluster.get("status", {}))
        metadata = cluster["metadata"]
        namespace, name = metadata["namespace"], metadata["name"]
        try:
            await self._reconcile_identities()
            spec = _read_spec(cluster)
            self._settings.policy.check(spec)
            inventory = await self._inventory_reader.read((namespace, name), spec, clusters, fresh)
            one_node = await self._is_for_one_node(spec.model.claim)
            if one_node:
                volumes.check_one_node(spec, inventory, self._status.plan)
        except (SpecError, KeysError, volumes.VolumeError) as error:
            status, events = mark_stalled(self._status, self._status, error, metadata["generation"], time.time())
            await self._write_status(status, events)
            raise

        self._owner = Owner(name, namespace, self._uid, spec, self._settings, one_node)
        self._pods = pod_status.by_member(self._owner, await self._lists.our_pods.items())
        instances = await self._instances()
        self._has_pending_pod = any(instance.node and not instance.address.host for instance in instances.values())
        if one_node and spec.model.claim:
            inventory = volumes.confined(inventory, spec.model.claim, self._volume_node(instances[GATEWAY]))
        return Snapshot(
            name=name,
            uid=self._uid,
            spec=spec,
            generation=metadata["generation"],
            status=self._status,
            inventory=inventory,
            instances=instances,
            endpoint=f"http://{name}.{namespace}.svc:{API_PORT}/v1",
            pods_digest=self._owner.pods_digest,
            tls=self._identities.context,
        )

    async def _instances(self) -> dict[str, Instance]:
        existing = await self._applier.existing()
        other_gateways = [member for member in self._pods if member.startswith(OTHER_GATEWAY)]
        instances = {}
        for member in [GATEWAY, *self._status.workers, *other_gateways]:
            deployment = existing.get(self._deployment_key(member))
            instances[member] = pod_status.instance(self._owner, member, self._pods.get(member), deployment)
        return instances

    def _volume_node(self, gateway: Instance) -> str:
        """Name the node of a ReadWriteOnce volume. The scheduler knows where it can be had, so it is the gateway's."""
        planned = [shard.node for plan in self._status.plans[::-1] for shard in plan.shards]
        return next(filter(None, [gateway.node, *planned]), "no node yet")

    async def _reconcile_identities(self) -> None:
        was_refused = self._identities.refusal is not None
        await self._identities.reconcile(self._cluster["metadata"], self._has_pending_pod)
        refusal = self._identities.refusal
        if refusal and not was_refused:
            message = f"cannot write its members' Secrets, so their certificates are not renewed: {refusal}"
            await self._write_status(self._status, [Event("SecretsRefused", message, warning=True)])

    async def _is_for_one_node(self, claim_name: str | None) -> bool:
        if claim_name is None:
            return False
        known = self._claim
        if known and known.name == claim_name and time.monotonic() - known.checked_at <= _CLAIM_MAX_AGE_SECONDS:
            return known.is_for_one_node
        claim = await self._api.get(CLAIMS, self._cluster["metadata"]["namespace"], claim_name)
        self._claim = _CheckedClaim(claim_name, time.monotonic(), volumes.is_for_one_node(claim_name, claim))
        return self._claim.is_for_one_node

    def _deployment_key(self, member: str) -> ObjectKey:
        return "Deployment", objects.deployment_name(self._owner, member)

    async def record(self, decision: Decision) -> None:
        status, events = decision.status, decision.events
        if self._refusal:
            status, events = mark_stalled(status, self._status, self._refusal, status.observed_generation, time.time())
        await self._write_status(status, events)

    async def _write_status(self, status: Status, events: list[Event]) -> None:
        if status != self._status:
            try:
                await self._api.replace_status(CLUSTERS, self._cluster | {"status": status.to_json()})
            finally:
                self._lists.clusters.expire()
        for event in events:
            log.log(logging.WARNING if event.warning else logging.INFO, "%s: %s", event.reason, event.message)
            with suppress(KubeApiError):
                await self._api.create(EVENTS, _event_object(self._cluster["metadata"], event))

    async def apply(self, snapshot: Snapshot, decision: Decision, assignment: Assignment) -> None:
        status = decision.status
        desired = objects.all_but_workers(self._owner, assignment)
        desired += await self._worker_deployments(snapshot, status)
        try:
            await self._applier.converge(desired, {self._deployment_key(worker) for worker in status.workers})
            # A refused Secret must not stop a model whose pods already have their certificates.
            secret_refusal = self._identities.refusal
            if secret_refusal and self._has_pending_pod:
                raise KubeApiError(str(secret_refusal), secret_refusal.status)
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

    async def _worker_deployments(self, snapshot: Snapshot, status: Status) -> list[Json]:
        existing = await self._applier.existing()
        workers = _desired_workers(status, snapshot.pods_digest)
        requests = memory_requests(status, snapshot.inventory)
        full_nodes = {
            worker.node
            for name, worker in workers.items()
            if name in self._pods and pod_status.stays_unschedulable(self._pods[name])
        }
        deployments = []
        for name, worker in workers.items():
            idle_memory = RUNTIME_BYTES if worker.resource == CPU else GPU_WORKER_HOST_BYTES
            memory = requests.get(name, idle_memory)
            # A new request restarts the pod, so the first one stays, unless it is too large and a worker on that node
            # cannot be scheduled. Resizing in place is no way out: it crashes a 1.34 kubelet without cgroupsPerQOS.
            if requested := _requested_memory(existing.get(self._deployment_key(name))):
                memory = min(memory, requested) if worker.node in full_nodes else requested
            template = worker_template(self._owner, name, worker.node, worker.resource, memory)
            deployments.append(objects.worker_deployment(self._owner, name, worker.shard, template))
        return deployments


def _desired_workers(status: Status, pods_digest: str) -> dict[str, _DesiredWorker]:
    workers = {idle.worker: _DesiredWorker(idle.node, idle.resource, None) for idle in status.idle_workers}
    for plan in status.plans:
        # Workers made from other settings cannot be built again. They stay as they are until their plan ends.
        if plan.pods_digest == pods_digest:
            workers |= {shard.worker: _DesiredWorker(shard.node, shard.resource, shard) for shard in plan.shards}
    return workers


def _read_spec(cluster: Json) -> Spec:
    spec = parse_spec(cluster["spec"])
    if spec.model.source.startswith("file://"):
        raise SpecError("spec.model.source: file:// is for shardwright run; in a cluster use pvc://, hf:// or https://")
    return spec


def _requested_memory(deployment: Json | None) -> int:
    if not deployment:
        return 0
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    return amounts(container.get("resources", {}).get("requests"))[CPU]


def memory_requests(status: Status, inventory: Inventory) -> dict[str, int]:
    """Return the host RAM that each worker's pod should request for its shard.

    A node's label may promise more memory than the scheduler sees, and then the request is scaled down to fit.
    """
    requests = {each.worker: each.host_memory_bytes for each in status.measuring or []}
    for plan in status.plans:
        for shard in plan.shards:
            pool = inventory.pool(shard.node, CPU)
            memory = shard.memory_bytes
            if shard.resource != CPU:
                memory = shard.host_request_bytes or shard.host_memory_bytes or GPU_WORKER_HOST_BYTES
            elif pool and pool.schedulable is not None and pool.schedulable < pool.budget:
                memory = max(memory * pool.schedulable // pool.budget, 1)
            requests[shard.worker] = max(requests.get(shard.worker, 0), memory)
    return requests


def _event_object(metadata: Json, event: Event) -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": f"{metadata['name']}.{time.time_ns():x}", "namespace": metadata["namespace"]},
        "involvedObject": objects.cluster_reference(metadata["name"], metadata["uid"])
        | {"namespace": metadata["namespace"]},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:MAX_MESSAGE],
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
