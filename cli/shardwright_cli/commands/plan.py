"""`shardwright plan`: a dry run of the operator's planner, from a model's headers alone."""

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
from shardwright_operator.planner.replicas import arrange, join_plans
from shardwright_operator.planner.request import PlanRequest


def show_plan(path: str, nodes: str | None, target: Target, output_format: Output) -> None:
    manifest = read_local_manifest(path)
    if target.namespace and manifest.namespace not in (None, target.namespace):
        raise ShardwrightError(f"{path} is for namespace {manifest.namespace}, not {target.namespace}; leave out -n")
    objects = read_cluster_objects(nodes) if nodes else asyncio.run(_read_cluster(target))
    objects = replace(objects, namespace=target.namespace or objects.namespace)
    inventory = objects.inventory(manifest)
    status = Status()
    for cluster in objects.clusters:  # if it already runs, show what applying this manifest would do
        metadata = cluster["metadata"]
        if (metadata.get("namespace", "default"), metadata["name"]) == objects.key(manifest):
            status = Status.read(cluster.get("status", {}))
    model = status.pinned(ModelRef(source=manifest.spec.model.source, revision=manifest.spec.model.revision))
    with closing(open_source(model)) as source:
        profile = open_checkpoint(source).profile()
        model = model.model_copy(update={"commit": source.commit})
    pods_digest = status.plan.pods_digest if status.plan else ""
    findings = [gpu for gpu in status.gpus or [] if gpu.pods_digest == pods_digest]
    inventory = inventory.corrected(findings, manifest.spec.placement.headroom_percent)
    request = PlanRequest(manifest.spec, model, profile, inventory, status.measurements, pods_digest=pods_digest)
    try:
        plan, warnings = _plan_all(request, status)
    except NoFitError as error:
        excluded = left_out(request, [])
        if output_format is Output.TABLE:
            tables.print_excluded(terminal.console(), excluded)
        else:
            refusal = {"pipelines": [], "excluded": [item.to_json() for item in excluded], "error": str(error)}
            terminal.print_document(refusal, output_format)
        raise
    if output_format is Output.TABLE:
        tables.print_plan(terminal.console(), plan)
    else:
        terminal.print_document(plan.to_json(), output_format)
    for warning in warnings:
        terminal.print_text(terminal.console(stderr=True), f"Warning: {warning}", style="yellow")


def _plan_all(request: PlanRequest, status: Status) -> tuple[Plan, list[str]]:
    """Plan every replica or, at zero replicas, the one that scaling up would bring. Raises NoFitError if none fits."""
    wanted = max(request.spec.replicas, 1)
    running = status.plan.split() if status.plan else []
    current = {replica_plan.replica: replica_plan.bare() for replica_plan in running[:wanted]}
    arrangement = arrange(request, current, wanted)
    epoch = status.epoch
    replica_plans = []
    for replica, replica_plan in arrangement.plans.items():
        if replica not in current or replica_plan.epoch != current[replica].epoch:
            epoch += 1
            replica_plan = replica_plan.model_copy(update={"epoch": epoch})
        replica_plans.append(replica_plan)
    plan = join_plans(replica_plans, replica_plans[-1] if replica_plans else None)
    if not plan:
        raise arrangement.error or NoFitError("the model does not fit")
    warnings = list(dict.fromkeys(text for each in replica_plans for text in warnings_about(request, each)))
    if len(replica_plans) < wanted:
        warnings.append(
            f"there is room for {len(replica_plans)} of {wanted} replicas. For another, {arrangement.error}"
        )
    if not (request.spec.replicas or request.spec.idle_seconds):
        warnings.append("spec.replicas is 0, so nothing runs; this is the plan for one replica")
    return plan, warnings


async def _read_cluster(target: Target) -> ClusterObjects:
    from shardwright_cli.client.cluster import open_cluster
    from shardwright_operator.kube.cache.lists import Lists
    from shardwright_operator.kube.client.api import KubeApiError

    async with open_cluster(target, otherwise="plan for a file of nodes with --nodes") as cluster:
        lists = Lists(cluster.api)
        nodes = await lists.nodes.items()
        pods = await lists.all_pods.items()
        clusters = []
        try:
            clusters = await lists.clusters.items()
        except KubeApiError as error:
            if error.status != 404:  # Shardwright need not be installed yet
                raise
        return ClusterObjects(nodes, pods, clusters, cluster.namespace)
