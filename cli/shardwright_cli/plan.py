"""`shardwright plan`."""

import asyncio
import json
from contextlib import closing

from shardwright.errors import NoFitError, ShardwrightError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.sources import open_source
from shardwright.plan import ModelRef
from shardwright.planning.planner import left_out, make_plan
from shardwright.planning.request import Request
from shardwright.status import Status
from shardwright_cli import tables
from shardwright_cli.inputs import Inventory, read_inventory, read_local_manifest


def show_plan(path: str, nodes: str | None, as_json: bool) -> None:
    manifest = read_local_manifest(path)
    inventory = read_inventory(nodes) if nodes else asyncio.run(_read_cluster())
    fleet, status = inventory.fleet(manifest), Status()
    for cluster in inventory.clusters:  # if it already runs, show what applying this manifest would do
        if (cluster["metadata"].get("namespace", "default"), cluster["metadata"]["name"]) == inventory.key(manifest):
            status = Status.read(cluster.get("status", {}))
    model = status.pinned(ModelRef(source=manifest.spec.model.source, revision=manifest.spec.model.revision))
    with closing(open_source(model)) as source:
        profile = open_checkpoint(source).profile()
        model = model.model_copy(update={"commit": source.commit})
    current = status.plan.bare() if status.plan else None
    pods_digest = current.pods_digest if current else ""
    found = [gpu for gpu in status.gpus or [] if gpu.pods_digest == pods_digest]
    fleet = fleet.corrected(found, manifest.spec.placement.headroom_percent)
    request = Request(manifest.spec, model, profile, fleet, status.measurements, current, pods_digest=pods_digest)
    try:
        plan = make_plan(request)
    except NoFitError as error:
        excluded = left_out(request, [])
        if as_json:
            print(
                json.dumps(
                    {"pipelines": [], "excluded": [e.to_json() for e in excluded], "error": str(error)}, indent=2
                )
            )
        else:
            tables.print_excluded(tables.console(), excluded)
        raise
    if as_json:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        tables.print_plan(tables.console(), plan)


async def _read_cluster() -> Inventory:
    from shardwright_operator.kube.api import ApiError, connect
    from shardwright_operator.kube.lists import Lists

    try:
        async with connect(in_cluster=False) as api:
            lists = Lists(api)
            nodes, pods, clusters = await lists.nodes.items(), await lists.all_pods.items(), []
            try:
                clusters = await lists.clusters.items()
            except ApiError as error:
                if error.status != 404:  # Shardwright need not be installed yet
                    raise
            return Inventory(nodes, pods, clusters, api.namespace)
    except ApiError as error:
        raise ShardwrightError(f"{error}; check your kubeconfig, or plan for a file of nodes with --nodes") from None
