"""An InferenceCluster's status: what users read, and all that the operator remembers."""

from typing import Literal

from pydantic import Field

from shardwright.api.caches import EarlierLayout, NodeCache, PreparingWorker, Standby
from shardwright.api.plan import FORMAT_VERSION, Exclusion, ModelRef, Plan, ReplicaPlan, slot_of
from shardwright.api.spec import Precision, Spec
from shardwright.api.turns import Turn
from shardwright.errors import ShardwrightError
from shardwright.records import Json, Record

ASLEEP, SCALED_TO_ZERO = "Asleep", "ScaledToZero"  # reasons of Ready


def card_place(node: str, slot: str) -> str:
    """Names one GPU of a node, in a way that no node can be named."""
    return f"{node}/{slot}"


class Condition(Record):
    """One aspect of how the InferenceCluster stands, in Kubernetes' usual form."""

    type: str = Field(description="Ready, Reconciling, Stalled, Degraded or CacheLimited.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether the condition holds.")
    reason: str = Field(description="The cause, as one CamelCase word.")
    message: str = Field("", description="The cause, as a sentence for people to read.")
    observed_generation: int = Field(0, description="The metadata.generation that the condition was computed for.")
    last_transition_time: str = Field(description="When the condition's status last changed.")


class Samples(Record):
    """The latest measurements of one figure, which show how noisy it is."""

    values: list[int] = Field(description="Up to eight measurements, the oldest first.")
    at: int = Field(description="The Unix time of the newest.")


class DeviceSpeed(Record):
    """The measured speed of one device."""

    node: str = Field(description="The node's name.")
    resource: str = Field(description="The device's resource name, such as nvidia.com/gpu, or memory for a CPU.")
    slot: str | None = Field(None, description="For a GPU, its worker's name without the last part.")
    bytes_per_second: int = Field(
        description="How many bytes of its layers the device gets through per second in decode."
    )
    samples: Samples | None = Field(None, description="The measurements that bytesPerSecond is the median of.")


class RoundTrip(Record):
    """The measured delay and bandwidth between two nodes."""

    nodes: list[str] = Field(description="The two nodes, in alphabetical order.")
    microseconds: int = Field(description="The round-trip time.")
    samples: Samples | None = Field(None, description="The measurements that microseconds is the median of.")
    bytes_per_second: int | None = Field(None, description="The link's bandwidth, in its slower direction.")
    bandwidth_samples: Samples | None = Field(
        None, description="The measurements that bytesPerSecond is the median of."
    )


class Measurements(Record):
    """What workers have measured, for the planner to use in place of its estimates."""

    speeds: list[DeviceSpeed] = Field([], description="The speed of each device that has held a shard.")
    round_trips: list[RoundTrip] = Field(
        [], description="The round-trip times and bandwidths between nodes that have been in the same plan."
    )


class LossyLink(Record):
    """A pair of nodes that lose enough packets for their link to be quantized."""

    nodes: list[str] = Field(description="The two nodes, in alphabetical order.")
    precision: Precision = Field(description="The precision that the link's delivery ratio calls for.")
    good_since: int | None = Field(
        None, description="The Unix time since which the ratio has allowed a higher precision."
    )


class QuarantinedNode(Record):
    """A node that failed or lost packets lately, and that plans avoid until it has been well for a while."""

    node: str = Field(description="The node's name.")
    worker: str = Field(description="The idle worker that stays on the node to show when it is healthy again.")
    resource: str = Field(description="The resource name of that worker's device.")
    pods_digest: str = Field("", description="A hash of the image and settings that the worker started with.")
    lossy: bool = Field(False, description="True if the node loses packets, and false if its worker failed.")
    card_only: bool | None = Field(None, description="True if plans avoid only that worker's GPU, of several.")
    reason: str = Field(description="Why the node was quarantined.")
    left_out: bool = Field(True, description="Whether plans still avoid the node.")
    strikes: int = Field(1, description="How many times it was quarantined recently. Each time doubles the wait.")
    good_since: int | None = Field(None, description="The Unix time since which the node has been healthy.")

    @property
    def place(self) -> str:
        """What plans avoid: the node, or one of its GPUs."""
        return card_place(self.node, slot_of(self.worker)) if self.card_only else self.node


class GpuFinding(Record):
    """What a worker found of the GPU that its node's labels promised."""

    worker: str = Field(description="The worker that the GPU was planned for.")
    node: str = Field(description="The node's name.")
    resource: str = Field(description="The GPU's resource name, such as nvidia.com/gpu.")
    pods_digest: str = Field("", description="A hash of the image and settings that the worker started with.")
    found: bool = Field(description="Whether the worker found the GPU. If it did not, it computes on the CPU.")
    why_not_found: str | None = Field(None, description="The worker's explanation of why it found no GPU.")
    memory_bytes: int | None = Field(
        None,
        description="The GPU's free memory plus what the worker already holds. If no GPU was found, this is the "
        "worker's share of the node's RAM.",
    )
    total_bytes: int | None = Field(None, description="All of the GPU's memory.")
    device_id: str | None = Field(None, description="The GPU's PCI address.")
    shared: bool | None = Field(None, description="True if another worker was given the same GPU at the same time.")
    shares_host_memory: bool | None = Field(None, description="Whether the GPU's memory is the node's own RAM.")
    rises: int = Field(
        0,
        description="How many times memoryBytes has been raised. Each time doubles the wait before it is raised again.",
    )
    larger_since: int | None = Field(
        None, description="The Unix time since which the worker has reported more than memoryBytes."
    )
    idle_since: int | None = Field(None, description="The Unix time since which the worker has not held the GPU.")

    @property
    def slot(self) -> str:
        return slot_of(self.worker)


class MeasuringWorker(Record):
    """A worker with no shard. It measures a GPU, or holds one so that another worker is given a different one."""

    worker: str = Field(description="The worker's name.")
    node: str = Field(description="The node's name.")
    resource: str = Field(description="The GPU's resource name, such as nvidia.com/gpu.")
    host_memory_bytes: int = Field(description="The RAM that its pod requests, which is enough for a shard.")
    since: int = Field(description="The Unix time since which it has run without a shard.")


class InspectedDraft(Record):
    """What a gateway found when it read a draft model's headers and compared it with the model."""

    model: ModelRef = Field(description="The draft model, with its commit once that is resolved.")
    target_digest: str = Field(description="A hash of the model that it was compared with.")
    profile: str | None = Field(
        None, description="The sizes of its layers, as compressed JSON in Base64. Only a usable draft has this."
    )
    reason: str | None = Field(None, description="Why it cannot be used, as one CamelCase word.")
    message: str | None = Field(None, description="Why it cannot be used, as a sentence for people to read.")


class ServedSpec(Record):
    """The last spec that served, with all that the operator needs to make new plans and pods for it."""

    generation: int = Field(description="The metadata.generation that had this spec.")
    spec: Json = Field(description="The spec.")
    model: ModelRef = Field(description="Its model, with the commit.")
    profile: str = Field(description="The sizes of the model's layers, as compressed JSON in Base64.")
    draft: InspectedDraft | None = Field(None, description="Its draft model.")
    max_seq_len: int | None = Field(None, description="The context length that it served.")
    longest_seq_len: int = Field(0, description="The longest context that it has served, which it grows back to.")
    spec_digest: str = Field("", description="A hash of the parts of the spec that its plans depend on.")
    pods_digest: str = Field("", description="A hash of the image and settings that its workers start with.")
    pods: Json | None = Field(None, description="What its workers' pods are built from.")


class FailedUpdate(Record):
    """An update that was rolled back, and is not tried again until it changes."""

    digest: str = Field(description="A hash of its spec, its model and its pods.")
    reason: str = Field(description="The cause, as one CamelCase word.")
    message: str = Field(description="The cause, as a sentence for people to read.")


class ProtectionStatus(Record):
    """How much of the running requests would outlive the loss of any one worker, over all gateways."""

    running_tokens: int = Field(description="The tokens that have been computed for the running requests.")
    protected_tokens: int = Field(description="How many of them could be restored from copies on other workers.")
    at: int = Field(description="The Unix time of this measurement.")


class ReportedRecovery(Record):
    """A gateway's recovery that has had its Event."""

    id: str = Field(description="The name that the gateway gave it.")
    ended_at: int = Field(description="The Unix time at which its requests went on.")


class Status(Record):
    """The status of an InferenceCluster, which is also the operator's only memory."""

    format_version: int = Field(FORMAT_VERSION, description="The version of this structure.")
    # -1, so that tools which wait for a new object do not take it for ready.
    observed_generation: int = Field(-1, description="The metadata.generation that this status describes.")
    conditions: list[Condition] = Field(
        [],
        description="The conditions Ready, Reconciling, Stalled and Degraded, and CacheLimited while it holds.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    endpoint: str | None = Field(None, description="The base URL for OpenAI clients.")
    model: ModelRef | None = Field(
        None, description="The model that the spec asks for, with its commit once that is resolved."
    )
    draft: InspectedDraft | None = Field(
        None, description="The draft model that the spec asks for, once a gateway has tried to read it."
    )
    replicas: int | None = Field(None, description="How many replicas the plan has.")
    ready_replicas: int | None = Field(None, description="How many replicas are serving.")
    selector: str | None = Field(
        None, description="A label selector for one pod of each replica, which autoscalers use."
    )
    asleep: bool | None = Field(None, description="Whether spec.idleSeconds has removed the workers.")
    idle_since: int | None = Field(
        None,
        description="The Unix time of its last request, while it would go to sleep to make room for another model.",
    )
    turn: Turn | None = Field(None, description="Its wait for devices that models with spec.idleSeconds hold.")
    last_epoch: int | None = Field(
        None, description="The highest epoch so far. It is set only if no current plan has that epoch."
    )
    shards: int | None = Field(None, description="How many shards the plan has.")
    precision: Precision | None = Field(None, description="The lowest precision of any weights in the plan.")
    plan: Plan | None = Field(None, description="The newest plan.")
    previous_plan: Plan | None = Field(
        None, description="The older pipelines that still serve while their successors load, or that are draining."
    )
    excluded: list[Exclusion] | None = Field(
        None,
        description="The nodes that cannot be used, with the reasons. It is set only while no plan fits. It lists up "
        "to 32 nodes and counts the rest.",
    )
    measurements: Measurements = Field(
        Measurements(), description="The speeds and delays that workers have measured, which the Fastest strategy uses."
    )
    lossy_links: list[LossyLink] = Field(
        [], description="The pairs of nodes whose delivery ratio is below one of the thresholds in spec.quantization."
    )
    suspects: list[QuarantinedNode] = Field(
        [], description="The quarantined nodes, which recently failed or lost packets."
    )
    gpus: list[GpuFinding] | None = Field(
        None, description="What workers found when they opened the GPUs that their nodes advertise."
    )
    measuring: list[MeasuringWorker] | None = Field(
        None, description="The workers that run without a shard until a node's GPUs have been told apart."
    )
    preparing: list[PreparingWorker] | None = Field(
        None, description="The workers that run without a shard to prepare their nodes for a later plan."
    )
    caches: list[NodeCache] | None = Field(None, description="What the nodes' weight caches hold of this model.")
    earlier_layouts: list[EarlierLayout] | None = Field(
        None, description="The last few layouts that lost a node, the newest first."
    )
    served: ServedSpec | None = Field(
        None, description="The last spec that served. Faults are healed from it until a newer one serves."
    )
    standby: Standby | None = Field(None, description="What the nodes fetch ahead, in case one of them is lost.")
    failed_update: FailedUpdate | None = Field(
        None, description="The update that was rolled back, if the spec still asks for it."
    )
    protection: ProtectionStatus | None = Field(
        None,
        description="How much of the running requests would outlive the loss of a worker. It is updated at most every "
        "15 s, and only for a change of over 10%.",
    )
    reported_recoveries: list[ReportedRecovery] | None = Field(
        None, description="The latest recoveries that have had their Recovered Event, so that none has it twice."
    )
    source: str | None = Field(
        None, description="The source of the model that serves, or served last. Before that, it is the spec's."
    )
    stuck_edit: str | None = Field(
        None,
        description="The reason why the newest spec or the chart's new settings are not in effect, if they are stuck.",
    )

    @classmethod
    def read(cls, stored: Json) -> "Status":
        """Parses a stored status. Migrations from earlier formats belong here."""
        try:
            if stored.get("formatVersion", FORMAT_VERSION) <= FORMAT_VERSION:
                return cls.model_validate(stored)
        except (AttributeError, TypeError, ValueError):
            raise ShardwrightError("an InferenceCluster's status is damaged; create it again from its spec") from None
        raise ShardwrightError("an InferenceCluster's status was written by a later version; upgrade Shardwright")

    def pinned(self, asked: ModelRef) -> ModelRef:
        """Adds the commit that `asked` was first resolved to, for as long as the spec names the same revision."""
        known = (self.served and self.served.model, self.model)
        return next((each for each in known if each and each.model_copy(update={"commit": None}) == asked), asked)

    def pinned_draft(self, spec: Spec) -> ModelRef | None:
        """Does the same for the spec's draft model."""
        if spec.draft is None:
            return None
        asked = ModelRef(source=spec.draft.source, revision=spec.draft.revision)
        known = (each.model for each in (self.served and self.served.draft, self.draft) if each and each.model.commit)
        return next((each for each in known if each.model_copy(update={"commit": None}) == asked), asked)

    @property
    def workers(self) -> list[str]:
        """The names of all workers that should be running."""
        planned = [shard.worker for plan in (self.plan, self.previous_plan) if plan for shard in plan.shards]
        unplanned = [idle.worker for idle in self.idle_workers] + [each.worker for each in self.preparing or []]
        return list(dict.fromkeys(planned + unplanned))

    @property
    def idle_workers(self) -> list[QuarantinedNode | MeasuringWorker]:
        """The workers that hold a device without a shard."""
        return [*(node for node in self.suspects if node.left_out), *(self.measuring or [])]

    @property
    def plans(self) -> list[ReplicaPlan]:
        """The plan of each pipeline that holds memory, oldest first."""
        parts = [part for plan in (self.previous_plan, self.plan) if plan for part in plan.split()]
        return sorted(parts, key=lambda part: part.epoch)

    @property
    def epoch(self) -> int:
        """The highest epoch so far."""
        return max([self.last_epoch or 0, *(plan.epoch for plan in (self.previous_plan, self.plan) if plan)])

    def gpu(self, worker: str) -> GpuFinding | None:
        return next((gpu for gpu in self.gpus or [] if gpu.worker == worker), None)

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: str) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"
