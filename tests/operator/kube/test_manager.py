"""The operator's election, liveness and shared lists. The cluster tests have them on a real API server."""

import asyncio
import random
import time
from collections import Counter
from contextlib import asynccontextmanager
from copy import deepcopy

import pytest

from shardwright.api import labels
from shardwright.api.plan import Plan
from shardwright.api.status import Status
from shardwright.quantity import GIB
from shardwright_operator.kube.apply import Applier
from shardwright_operator.kube.cache import inventories, lists
from shardwright_operator.kube.cache.inventories import InventoryReader
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.client.api import CLUSTERS, NODES, PODS, KubeApiError
from shardwright_operator.kube.health import why_stuck
from shardwright_operator.kube.leader_election import ElectionTiming, LeaderElection
from shardwright_operator.kube.manager import Manager
from shardwright_operator.kube.specs.templates import ChartSettings
from shardwright_operator.planner.inventory.claims import read_claims
from shardwright_operator.planner.inventory.nodes import read_inventory
from shardwright_operator.planner.planner import make_plan
from tests.support.manifests import gpu_node, manifest, node, pod
from tests.support.planning import make_spec, profile, request

QUICK = ElectionTiming(lease_duration=0.45, renew_deadline=0.3, renew_period=0.02, retry_period=0.01)
PATIENT = ElectionTiming(lease_duration=600, renew_deadline=400, renew_period=0.02, retry_period=0.01)


class Server:
    """A fake API server that holds one Lease, and lists what it is given."""

    namespace = "default"

    def __init__(self, **objects):
        self.lease, self.objects, self.reads = None, objects, Counter()
        self.forbidden = set()

    async def list(self, kind, namespace=None, trim=None, **selectors):
        self.reads[kind] += 1
        await asyncio.sleep(0)
        if namespace in self.forbidden:
            raise KubeApiError("forbidden", 403)
        items = deepcopy(self.objects.get(kind.plural, []))
        return [trim(item) for item in items if namespace in (None, item["metadata"].get("namespace"))]

    def write(self, body, before):
        if (self.lease and self.lease["metadata"]["resourceVersion"]) != before:
            raise KubeApiError("conflict", 409)
        self.lease = body | {"metadata": {"resourceVersion": (before or 0) + 1}}


class Replica:
    """One replica of the operator, with a connection to the server that can be made to fail."""

    def __init__(self, server, name, timing):
        self.server, self.fault, self.works, self.returns = server, None, False, 0
        self.election = LeaderElection(self, "ops", "lease", name, timing)

    async def _travel(self):
        if self.fault == "refused":
            raise KubeApiError("cannot reach the API server")
        await asyncio.sleep(3600 if self.fault == "silent" else 0)

    async def get(self, *_):
        await self._travel()
        return deepcopy(self.server.lease)

    async def create(self, _, body):
        await self._travel()
        self.server.write(body, None)

    async def replace(self, _, body):
        await self._travel()
        self.server.write(body, body["metadata"]["resourceVersion"])


@asynccontextmanager
async def election(timing):
    """Yield the leader and the other replica. It fails if ever both work at once."""
    server = Server()
    pair = [Replica(server, name, timing) for name in "ab"]

    def start(replica):
        async def work():
            assert not any(each.works for each in pair)
            replica.works = True
            try:
                await asyncio.Event().wait()
            finally:
                replica.works = False

        def returned():
            replica.returns += 1

        replica.task = tasks.create_task(replica.election.run(work, returned))

    async with asyncio.TaskGroup() as tasks:
        for replica in pair:
            start(replica)
        await until(lambda: any(replica.works for replica in pair))
        yield sorted(pair, key=lambda replica: not replica.works)
        for replica in pair:
            replica.task.cancel()


async def until(check):
    async with asyncio.timeout(30):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def test_a_leader_that_is_told_to_stop_hands_over_without_waiting():
    async def scenario():
        async with election(PATIENT) as (leader, other):
            leader.task.cancel()
            await until(lambda: other.works)
            assert other.server.lease["spec"]["leaseTransitions"] == 1

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["refused", "silent"])
def test_a_leader_that_is_cut_off_stops_before_another_starts(fault):
    async def scenario():
        async with election(QUICK) as (leader, other):
            leader.fault = fault
            await until(lambda: other.works)
            assert not leader.election.is_leader()

    asyncio.run(scenario())


def test_a_leader_stops_when_it_finds_another_in_its_lease_but_not_when_the_lease_is_deleted():
    async def scenario():
        async with election(PATIENT) as (leader, other):
            server = leader.server
            await until(lambda: server.lease["metadata"]["resourceVersion"] > 2)
            holder, server.lease = server.lease["spec"]["holderIdentity"], None
            await until(lambda: server.lease)
            assert server.lease["spec"]["holderIdentity"] == holder
            server.write(server.lease | {"spec": {"holderIdentity": "c"}}, server.lease["metadata"]["resourceVersion"])
            await until(lambda: not leader.works)
            assert not other.works

    asyncio.run(scenario())


def test_one_leads_again_when_the_api_server_is_back():
    async def scenario():
        async with election(QUICK) as (leader, other):
            leader.fault = other.fault = "refused"
            await until(lambda: not leader.works)
            leader.fault = other.fault = None
            await until(lambda: (leader.works or other.works) and leader.returns and other.returns)

    asyncio.run(scenario())


def cluster(name, status=None, namespace="default"):
    metadata = {"name": name, "namespace": namespace, "uid": name, "generation": 1}
    return manifest("hf://a/b") | {"metadata": metadata, "status": status or {}}


def test_liveness_fails_for_a_stuck_reconcile_but_not_while_the_api_server_is_away():
    class Hanging(Server):
        async def get(self, *_):
            await asyncio.Event().wait()

    async def scenario():
        server = Hanging(inferenceclusters=[cluster("m") | {"spec": {"model": {"source": "pvc://claim"}}}])
        manager = Manager(server, ChartSettings("image"))
        candidate = LeaderElection(server, "ops", "lease", "a", QUICK)
        running = asyncio.create_task(manager.run())
        await until(lambda: "default/m" in manager.stuck(time.monotonic() - 0.1))
        assert why_stuck(candidate, manager) is None
        assert "the election, default/m" in why_stuck(candidate, manager, 0.1)
        candidate.attempted_at = candidate.failed_at = time.monotonic() + 60
        assert why_stuck(candidate, manager, 0.1) is None
        running.cancel()

    asyncio.run(scenario())


def test_an_inventory_that_is_read_node_by_node_is_the_one_read_whole(monkeypatch):
    monkeypatch.setattr(inventories, "_DEBOUNCE_SECONDS", 0)
    rng, spec = random.Random(0), make_spec(shardCount=2)

    def some_node(name):
        state = {"ready": rng.random() > 0.2, "unschedulable": rng.random() < 0.2}
        return gpu_node(name, 16384, 2, **state) if rng.random() < 0.5 else node(name, "16Gi", **state)

    def some_pod(_):
        made = pod(rng.choice("abcdef"), {"memory": f"{rng.randint(1, 3)}Gi", "nvidia.com/gpu": rng.choice("001")})
        made["spec"]["initContainers"] = [{"resources": {"limits": {"memory": "1Gi"}}, "restartPolicy": "Always"}]
        made["metadata"]["labels"] = rng.choice([{}, {labels.CLUSTER: rng.choice("xyz"), labels.WORKER: "w"}])
        return made

    def some_cluster(name):
        plan = make_plan(request(profile([GIB] * 4), [node(each) for each in rng.sample("abcdef", 2)], spec))
        return cluster(name, Status(plan=Plan.joined([plan])).to_json())

    async def scenario():
        makers = {
            "nodes": (some_node, "abcdef"),
            "pods": (some_pod, range(8)),
            "inferenceclusters": (some_cluster, "xy"),
        }
        server = Server(**{kind: list(map(make, names)) for kind, (make, names) in makers.items()})
        lists = Lists(server)
        readers = {("default", name): InventoryReader(lists) for name in "xyz"}
        for _ in range(40):
            kind, (make, names) = rng.choice([*makers.items()])
            index = rng.randrange(len(names))
            server.objects[kind][index] = make(names[index])
            lists.expire()
            nodes, pods, clusters = server.objects.values()
            for own, reader in readers.items():
                inventory = await reader.read(own, spec, await lists.clusters.items(), fresh=False)
                assert inventory == read_inventory(nodes, read_claims(pods, clusters, own), spec)

    asyncio.run(scenario())


def test_d6_the_inventory_leaves_out_nodes_that_the_image_cannot_run_on():
    server = Server(nodes=[node(name, labels={"kubernetes.io/arch": name}) for name in ("amd64", "arm64")])
    reader = InventoryReader(Lists(server), ("amd64",))
    inventory = asyncio.run(reader.read(("default", "m"), make_spec(), [], fresh=True))
    assert [pool.node for pool in inventory.pools] == ["amd64"]
    assert "is arm64, and the image runs only on amd64" in inventory.why_excluded("arm64")


def test_changes_to_other_nodes_may_wait_but_not_to_its_own_nor_for_a_new_plan(monkeypatch):
    monkeypatch.setattr(inventories, "_DEBOUNCE_SECONDS", 600)
    plan = make_plan(request(profile([GIB]), [node("a")]))
    server, clusters = Server(), [cluster("m", Status(plan=Plan.joined([plan])).to_json())]
    lists = Lists(server)
    reader = InventoryReader(lists)

    async def usable(cordoned, fresh=False, names="abc"):
        server.objects["nodes"] = [node(name, unschedulable=name in cordoned) for name in names]
        lists.expire()
        return "".join(pool.node for pool in (await reader.read(("default", "m"), make_spec(), clusters, fresh)).pools)

    async def scenario():
        assert await usable("") == "abc"
        assert await usable("b") == "abc"
        assert await usable("b", fresh=True) == "ac"
        assert await usable("ab") == "c"
        assert await usable("") == "abc"
        assert await usable("", names="bc") == "bc"

    asyncio.run(scenario())


def test_reconcilers_that_queue_to_plan_share_one_fresh_read_and_a_heartbeat_causes_none():
    async def scenario():
        server = Server(nodes=[node("a")])
        manager = Manager(server, ChartSettings("image"))
        readers = [InventoryReader(manager.lists) for _ in range(3)]
        manager.on_watch_event(node("a"), False)

        async def reads(fresh=False):
            server.reads.clear()
            for reader in readers:
                await reader.read(("default", "m"), make_spec(), [], fresh)
            return server.reads

        assert await reads() == {NODES: 1, PODS: 1}
        assert await reads(fresh=True) == {NODES: 1, PODS: 1}
        beat = node("a")
        beat["status"]["conditions"][0]["lastHeartbeatTime"] = "now"
        manager.on_watch_event(beat, False)
        assert not await reads()
        manager.on_watch_event(beat, False, relisted=True)  # others may have gone meanwhile
        assert await reads() == {NODES: 1}
        manager.on_watch_event(node("a", ready=False), False)
        assert await reads() == {NODES: 1}

    asyncio.run(scenario())


def test_it_notices_that_the_last_of_a_kind_went_during_a_gap_in_the_watches(monkeypatch):
    monkeypatch.setattr("shardwright_operator.kube.manager._REWATCH_SECONDS", 0)

    async def scenario():
        server = Server(deployments=[cluster("d")])
        manager = Manager(server, ChartSettings("image"))
        assert await manager.lists.owned["Deployment"].items()
        server.objects.clear()
        manager.on_watch_event(node("a"), False, relisted=True)
        await asyncio.sleep(0.01)
        assert not await manager.lists.owned["Deployment"].items()

    asyncio.run(scenario())


def test_a_confined_operator_reads_its_namespaces_and_outlasts_one_that_is_gone():
    server = Server(inferenceclusters=[cluster(name, namespace=name) for name in ("ours", "gone", "theirs")])
    server.forbidden = {"gone"}
    found = asyncio.run(Lists(server, ["gone", "ours"]).clusters.items())
    assert [item["metadata"]["name"] for item in found] == ["ours"]
    assert server.reads == {CLUSTERS: 2}


def test_a_refusal_that_passes_takes_no_model_away(monkeypatch):
    async def scenario():
        listing = Lists(server, ["ours"]).clusters
        before = await listing.items()
        server.forbidden = {"ours"}
        listing.expire()
        assert await listing.items() == before != []
        monkeypatch.setattr(lists, "_FORBIDDEN_GRACE_SECONDS", 0)
        assert await listing.items() == []

    server = Server(inferenceclusters=[cluster("a", namespace="ours")])
    monkeypatch.setattr(lists, "_FORBIDDEN_RETRY_SECONDS", 0)
    asyncio.run(scenario())


def test_neither_a_copied_service_nor_a_refused_policy_keeps_a_running_model_from_a_new_worker():
    def owned(kind, name):
        metadata = {"name": name, "namespace": "default", "uid": name, "generation": 1}
        return {"kind": kind, "metadata": metadata | {"ownerReferences": [{"uid": "model"}]}, "spec": {}}

    class Strict(Server):
        async def get(self, *_):
            return None

        async def apply(self, _, body):
            if body["kind"] == "NetworkPolicy":
                raise KubeApiError("over quota", 403)
            done.append(body["metadata"]["name"])
            return body

        async def delete(self, _, body):
            done.append(f"no {body['metadata']['name']}")

    server, done = Strict(services=[owned("Service", "copy")], deployments=[owned("Deployment", "lost")]), []
    wanted = [owned("NetworkPolicy", "policy"), owned("Deployment", "spare")]
    with pytest.raises(KubeApiError, match="over quota"):
        asyncio.run(Applier(server, Lists(server), "model").converge(wanted, set()))
    assert done == ["no lost", "spare"]
