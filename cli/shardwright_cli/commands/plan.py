"""`shardwright plan`: a dry run of the gateway's reading of a model, and of the operator's planner."""

import asyncio
from dataclasses import dataclass, replace

from shardwright.api.manifest import Manifest
from shardwright.api.plan import ModelRef, Plan
from shardwright.api.spec import Spec
from shardwright.api.status import GpuFinding, Status
from shardwright.errors import NoFitError, ShardwrightError
from shardwright_cli.architectures import image_architectures, read_architectures
from shardwright_cli.flags import OPERATOR_SELECTOR, Output, Target
from shardwright_cli.inputs import ClusterObjects, read_cluster_objects, read_manifest_or_source
from shardwright_cli.machines import Machine, read_machines
from shardwright_cli.render import tables, terminal
from shardwright_cli.render.estimates import print_estimates
from shardwright_gateway.draft_inspection import inspect_draft
from shardwright_gateway.model import Model, load_model
from shardwright_gateway.processing.preflight import refused_requests
from shardwright_operator.planner.cost.speculation import DraftModel
from shardwright_operator.planner.explain.estimate import Estimate, estimate
from shardwright_operator.planner.explain.warnings import warnings_about
from shardwright_operator.planner.inventory.findings import corrected, still_holds
from shardwright_operator.planner.inventory.pools import Inventory
from shardwright_operator.planner.planner import left_out
from shardwright_operator.planner.replicas import arrange, join_plans
from shardwright_operator.planner.request import PlanRequest, served_context

_WITHOUT_CLUSTER = "name your cards with --gpus, as in --gpus 24,12, or give a file of nodes with --nodes"


@dataclass(frozen=True)
class Hardware:
    """The flags that say what to plan for: machines, or else a file of nodes, or else a cluster."""

    gpus: str | None
    ram: str | None
    nodes: str | None
    arch: str | None
    target: Target


def show_plan(given: str, hardware: Hardware, output_format: Output) -> None:
    machines = [] if hardware.gpus is hardware.ram is None else read_machines(hardware.gpus, hardware.ram)
    manifest = read_manifest_or_source(given)
    namespace = hardware.target.namespace
    if namespace and manifest.namespace not in (None, namespace):
        raise ShardwrightError(f"{given} is for namespace {manifest.namespace}, not {namespace}; leave out -n")
    objects = _read_objects(hardware, machines, manifest)
    status = _status_of(manifest, objects)
    inventory = objects.inventory(manifest)
    asked = ModelRef(source=manifest.spec.model.source, revision=manifest.spec.model.revision)
    model = load_model(status.pinned(asked)).with_tool_format(manifest.spec.model.tool_format)
    findings = [finding for machine in machines for finding in machine.findings()]
    request = _request(manifest.spec, model, inventory, status, findings)
    if draft := status.pinned_draft(manifest.spec):
        request = replace(request, draft=DraftModel(*inspect_draft(draft, model)))
    console = terminal.console()
    if machines and output_format is Output.TABLE:
        tables.print_machines(console, machines, is_default_ram=hardware.ram is None)
    try:
        plan, warnings = _plan_all(request, status)
    except NoFitError as error:
        excluded = left_out(request, [])
        if output_format is Output.TABLE:
            tables.print_excluded(console, excluded)
        else:
            refusal = {"pipelines": [], "excluded": [item.to_json() for item in excluded], "error": str(error)}
            terminal.print_document(refusal, output_format)
        raise
    estimates = _estimates(request, plan, status)
    if output_format is Output.TABLE:
        tables.print_plan(console, plan)
        print_estimates(console, estimates)
    else:
        listed = [{"replica": replica, **each.to_json()} for replica, each in estimates.items()]
        terminal.print_document(plan.to_json() | {"estimates": listed}, output_format)
    for warning in filter(None, [*warnings, refused_requests(model)]):
        terminal.print_text(terminal.console(stderr=True), f"Warning: {warning}", style="yellow")


def _read_objects(hardware: Hardware, machines: list[Machine], manifest: Manifest) -> ClusterObjects:
    asked = None if hardware.arch is None else read_architectures(hardware.arch)
    if machines:
        objects = ClusterObjects([machine.node(manifest.spec) for machine in machines], [], [])
    elif hardware.nodes:
        objects = read_cluster_objects(hardware.nodes)
        objects = replace(objects, architectures=image_architectures(objects.nodes, objects.pods))
    else:
        objects = asyncio.run(_read_cluster(hardware.target))
    namespace = hardware.target.namespace or objects.namespace
    return replace(objects, namespace=namespace, architectures=asked or objects.architectures)


def _status_of(manifest: Manifest, objects: ClusterObjects) -> Status:
    """Return the model's status if it already runs, so that the plan shows what applying the manifest would do."""
    for cluster in objects.clusters:
        metadata = cluster["metadata"]
        if (metadata.get("namespace", "default"), metadata["name"]) == objects.key(manifest):
            return Status.read(cluster.get("status", {}))
    return Status()


def _request(spec: Spec, model: Model, inventory: Inventory, status: Status, findings: list[GpuFinding]) -> PlanRequest:
    """Make the request that the operator would, from what the model's status remembers and these further findings."""
    pods_digest = status.plan.pods_digest if status.plan else ""
    remembered = [finding for finding in status.gpus or [] if still_holds(finding, inventory, pods_digest)]
    inventory = corrected(inventory, [*remembered, *findings], spec.placement.headroom_percent)
    request = PlanRequest(spec, model.ref, model.profile, inventory, status.measurements, pods_digest=pods_digest)
    return replace(request, served_seq_len=served_context(status.plans, request), caches=tuple(status.caches or ()))


def _estimates(request: PlanRequest, plan: Plan, status: Status) -> dict[int, Estimate]:
    running = {each.replica: each for each in status.plan.split()} if status.plan else {}
    return {each.replica: estimate(replace(request, current=running.get(each.replica)), each) for each in plan.split()}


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
    from shardwright_operator.kube.client.api import PODS, KubeApiError

    async with open_cluster(target, otherwise=_WITHOUT_CLUSTER) as cluster:
        lists = Lists(cluster.api)
        nodes = await lists.nodes.items()
        pods = await lists.all_pods.items()
        operators = await cluster.api.list(PODS, label_selector=OPERATOR_SELECTOR)  # whole, unlike those
        clusters = []
        try:
            clusters = await lists.clusters.items()
        except KubeApiError as error:
            if error.status != 404:  # Shardwright need not be installed yet
                raise
        return ClusterObjects(nodes, pods, clusters, cluster.namespace, image_architectures(nodes, operators))
