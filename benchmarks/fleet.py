"""What the operator takes of memory, processor and API server in a large cluster, whose pods are stand-ins.

It needs etcd, kube-apiserver, kubectl and helm on PATH. A kubelab's tools have them.
"""

import asyncio
import json
import re
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks import stand_ins
from benchmarks.common import finish, report
from benchmarks.control_plane import ControlPlane
from shardwright.api.status import Status
from shardwright_operator.kube.client.api import CLUSTERS, NODES, PODS, connect
from tests.support.manifests import manifest

NODE_COUNT, MODELS, PODS_ON_EACH = 500, 50, 10
WINDOW_SECONDS = 40
BEATS_A_SECOND = NODE_COUNT // 10  # a kubelet's most frequent report of its status
READS = ("get", "list", "watch")


async def create_all(api, kind, bodies):
    made = []
    for start in range(0, len(bodies), 20):
        made += await asyncio.gather(*(api.create(kind, body) for body in bodies[start : start + 20]))
    return made


async def await_settled(api, check=lambda status: True):
    began = time.monotonic()
    while True:
        statuses = [Status.read(item.get("status", {})) for item in await api.list(CLUSTERS)]
        if all(status.holds("Ready") and not status.holds("Reconciling") and check(status) for status in statuses):
            return statuses, time.monotonic() - began
        assert time.monotonic() - began < 300, Counter(item.reason for each in statuses for item in each.conditions)
        await asyncio.sleep(1 + (time.monotonic() - began) / 20)


async def beat(api, nodes):
    began, sent = time.monotonic(), 0
    for index in cycle(range(len(nodes))):
        nodes[index] = await api.replace_status(NODES, stand_ins.beating(nodes[index]))
        sent += 1
        if time.monotonic() - began > WINDOW_SECONDS:
            return sent
        await asyncio.sleep(began + sent / BEATS_A_SECOND - time.monotonic())
    return sent


async def window(plane, operator, title, during):
    """Gives how often the operator read the nodes."""
    before, spent, began = plane.requests(), sum(operator.cpu_times()[:2]), time.monotonic()
    beats = await during or 0
    share = (sum(operator.cpu_times()[:2]) - spent) / (time.monotonic() - began)
    requests = plane.requests() - before
    writes = sum(count for (verb, kind), count in requests.items() if verb not in READS and kind != "leases")
    shown = ", ".join(f"{count} {verb} {kind}" for (verb, kind), count in sorted(requests.items()))
    report(f"{title}: {WINDOW_SECONDS} s, {beats} heartbeats", f"{share:.2f} cores; {shown}")
    report(f"{title}: writes, without the Lease", writes, not writes)
    return requests["list", "nodes"] / (NODE_COUNT / NODES.page) + requests["get", "nodes"]


async def measure(plane, api):
    nodes = [stand_ins.node(number) for number in range(NODE_COUNT)]
    nodes = await create_all(api, NODES, nodes)
    names = [node["metadata"]["name"] for node in nodes]
    pods = await create_all(api, PODS, [stand_ins.bystander(*pair) for pair in enumerate(names * PODS_ON_EACH)])
    sizes = [len(json.dumps(items[0], separators=(",", ":"))) / 1000 for items in (nodes, pods)]
    report("Nodes, and others' pods", f"{len(nodes)} of {sizes[0]:.0f} kB, {len(pods)} of {sizes[1]:.0f} kB")
    models = [manifest("hf://owner/model", f"model-{number}") for number in range(MODELS)]
    for model in models:
        model["metadata"]["namespace"] = "default"
    await create_all(api, CLUSTERS, models)

    operator = psutil.Process(plane.start_operator().pid)
    statuses, seconds = await await_settled(api)
    used = [shard.node for status in statuses for shard in status.plan.shards]
    figure = f"{seconds:.0f} s, {len(used)} shards on {len(set(used))} GPUs"
    report(f"{MODELS} InferenceClusters at once, until all are Ready", figure, len(used) == len(set(used)))
    await asyncio.sleep(35)  # until each has heard, late, which nodes the others took

    still = await window(plane, operator, "Nothing changes", asyncio.sleep(WINDOW_SECONDS))
    beaten = await window(plane, operator, "Nodes beat", beat(api, nodes))
    # They are also read every five minutes, which may fall in either window.
    report("Lists of the nodes: without heartbeats, and with", f"{still:g}, {beaten:g}", still + beaten <= 1)

    await asyncio.to_thread(plane.kubectl, "cordon", used[0])
    _, seconds = await await_settled(api, lambda status: all(shard.node != used[0] for shard in status.plan.shards))
    report("From cordoning a node until its shard serves elsewhere", f"{seconds:.0f} s")
    log = next(plane.folder.glob("operator-*.log")).read_text()
    report("Times that it lost its Lease", lost := log.count("has lost the Lease"), not lost)
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{operator.pid}/status").read_text())[1]) * 1024  # noqa: ASYNC240
    figure = f"{peak / 1e6:.0f} MB at most, {operator.memory_info().rss / 1e6:.0f} MB at the end"
    report("The operator's resident memory", figure, peak < 300e6)


async def main(plane):
    async with connect(False, plane.kubeconfig) as api, asyncio.TaskGroup() as tasks:
        pods = tasks.create_task(stand_ins.run_pods(api, plane.folder, stand_ins.node(0)["metadata"]["name"]))
        await measure(plane, api)
        pods.cancel()


if __name__ == "__main__":
    with ControlPlane() as control_plane:
        control_plane.install()
        try:
            asyncio.run(main(control_plane))
        finally:
            log = next(control_plane.folder.glob("operator-*.log"), None)
            troubles = [line for line in log.read_text().splitlines() if " INFO " not in line] if log else []
            print(f"{len(troubles)} lines of warnings from the operator", *troubles[:10], sep="\n")
    finish()
