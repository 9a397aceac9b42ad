"""`shardwright plan`."""

import asyncio
from contextlib import closing
from dataclasses import replace

from shardwright.api.plan import ModelRef, Plan
from shardwright.api.status import Status
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.sources import open_source
from shardwright_cli.flags import Output, Target
from shardwright_cli.inputs import ClusterObjects, read_cluster_objects, read_local_manifest
from shardwright_cli.render import tables, terminal
from shardwright_operator.planner.explain.warnings import warnings_about
from shardwright_operator.planner.planner import left_out
from shardwright_operator.planner.replicas import arrange, combined
from shardwright_operator.planner.request import PlanRequest


def show_plan(path: str, nodes: str | None, target: Target, form: Output) -> None:
    manifest = read_local_manifest(path)
    if target.namespace and manifest.namespace not in (None, target.namespace):
        raise ShardwrightError(f"{path} is for namespace {manifest.namespace}, not {target.namespace}; leave out -n")
    objects = read_cluster_objects(nodes) if nodes else asyncio.run(_read_cluster(target))
    objects = replace(objects, namespace=target.namespace or objects.namespace)
    inventory, status = objects.inventory(manifest), Status()
    for cluster in objects.clusters:  # if it already runs, show what applying this manifest would do
        if (cluster["metadata"].get("namespace", "default"), cluster["metadata"]["name"]) == objects.key(manifest):
            status = Status.read(cluster.get("status", {}))
    model = status.pinned(ModelRef(source=manifest.spec.model.source, revision=manifest.spec.model.revision))
    with closing(open_source(model)) as source:
        profile = open_checkpoint(source).profile()
        model = model.model_copy(update={"commit": source.commit})
    pods_digest = status.plan.pods_digest if status.plan else ""
    found = [gpu for gpu in status.gpus or [] if gpu.pods_digest == pods_digest]
    inventory = inventory.corrected(found, manifest.spec.placement.headroom_percent)
    request = PlanRequest(manifest.spec, model, profile, inventory, status.measurements, pods_digest=pods_digest)
    try:
        plan, warnings = _plan_all(request, status)
    except NoFitError as error:
        excluded = left_out(request, [])
        if form is Output.TABLE:
            tables.print_excluded(terminal.console(), excluded)
        else:
            refusal = {"pipelines": [], "excluded": [item.to_json() for item in excluded], "error": str(error)}
            terminal.print_document(refusal, form)
        raise
    if form is Output.TABLE:
        tables.print_plan(terminal.console(), plan)
    else:
        terminal.print_document(plan.to_json(), form)
    for warning in warnings:
        terminal.console(stderr=True).print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _plan_all(request: PlanRequest, status: Status) -> tuple[Plan, list[str]]:
    """With no replicas, the one that scaling up would bring. Raises NoFitError if none fits."""
    wanted, epoch, parts = max(request.spec.replicas, 1), status.epoch, []
    current = {part.replica: part.bare() for part in (status.plan.split() if status.plan else [])[:wanted]}
    found = arrange(request, current, wanted)
    for number, part in found.plans.items():
        if number not in current or part.epoch != current[number].epoch:
            part = part.model_copy(update={"epoch": (epoch := epoch + 1)})
        parts.append(part)
    if not (plan := combined(parts, parts[-1] if parts else None)):
        raise found.error or NoFitError("the model does not fit")
    warnings = list(dict.fromkeys(text for part in parts for text in warnings_about(request, part)))
    if len(parts) < wanted:
        warnings.append(f"there is room for {len(parts)} of {wanted} replicas. For another, {found.error}")
    if not (request.spec.replicas or request.spec.idle_seconds):
        warnings.append("spec.replicas is 0, so nothing runs; this is the plan for one replica")
    return plan, warnings


async def _read_cluster(target: Target) -> ClusterObjects:
    from shardwright_cli.client.cluster import open_cluster
    from shardwright_operator.kube.cache.lists import Lists
    from shardwright_operator.kube.client.api import KubeApiError

    async with open_cluster(target, otherwise="plan for a file of nodes with --nodes") as cluster:
        lists = Lists(cluster.api)
        nodes, pods, clusters = await lists.nodes.items(), await lists.all_pods.items(), []
        try:
            clusters = await lists.clusters.items()
        except KubeApiError as error:
            if error.status != 404:  # Shardwright need not be installed yet
                raise
        return ClusterObjects(nodes, pods, clusters, cluster.namespace)
