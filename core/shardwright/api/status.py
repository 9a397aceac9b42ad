"""An InferenceCluster's status: what users read, and all that the operator remembers."""

from typing import Literal

from pydantic import Field

from shardwright.api.plan import FORMAT_VERSION, Exclusion, ModelRef, Plan, ReplicaPlan
from shardwright.api.spec import Precision
from shardwright.errors import ShardwrightError
from shardwright.records import Json, Record

ASLEEP, SCALED_TO_ZERO = "Asleep", "ScaledToZero"  # reasons of Ready


class Condition(Record):
    """One aspect of how the InferenceCluster stands, in Kubernetes' usual form."""

    type: str = Field(description="Ready, Reconciling, Stalled or Degraded.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field("", description="Why, for a person.")
    observed_generation: int = Field(0, description="The generation that it was judged on.")
    last_transition_time: str = Field(description="When it last began or ceased to hold.")


class DeviceSpeed(Record):
    """The measured speed of one device."""

    node: str = Field(description="The node's name.")
    resource: str = Field(description="The kind of device on it.")
    bytes_per_second: int = Field(description="How fast it goes through its layers for one token.")


class RoundTrip(Record):
    """The measured delay between two nodes."""

    nodes: list[str] = Field(description="The two ends, in alphabetical order.")
    microseconds: int = Field(description="The time there and back.")


class Measurements(Record):
    """What workers have measured, for the planner to use in place of its estimates."""

    speeds: list[DeviceSpeed] = Field([], description="The speed of each device that has held a shard.")
    round_trips: list[RoundTrip] = Field([], description="The delay between nodes that have shared a plan.")


class LossyLink(Record):
    """A pair of nodes that lose enough packets for their link to be quantized."""

    nodes: list[str] = Field(description="The two ends, in alphabetical order.")
    precision: Precision = Field(description="What its delivery ratio calls for.")
    good_since: int | None = Field(None, description="Since when (Unix time) its ratio has called for better.")


class QuarantinedNode(Record):
    """A node that failed or lost packets lately, and that plans avoid until it has been well for a while."""

    node: str = Field(description="The node's name.")
    worker: str = Field(description="The worker that stays there, to show when the node is well again.")
    resource: str = Field(description="What that worker's device is requested as.")
    pods_digest: str = Field("", description="A fingerprint of the image and settings that it started with.")
    lossy: bool = Field(False, description="Whether it loses packets. Otherwise its worker failed.")
    reason: str = Field(description="What was seen.")
    left_out: bool = Field(True, description="Whether plans still avoid it.")
    strikes: int = Field(1, description="How often this has happened lately. Each time doubles the wait.")
    good_since: int | None = Field(None, description="Since when (Unix time) it has been well.")


class GpuFinding(Record):
    """What a worker found of the GPU that its node's labels promised."""

    worker: str = Field(description="The worker that was promised it.")
    node: str = Field(description="The node's name.")
    resource: str = Field(description="What it is requested as.")
    pods_digest: str = Field("", description="A fingerprint of the image and settings that the worker started with.")
    found: bool = Field(description="Whether the worker found it. Otherwise the worker has the CPU.")
    why_not_found: str | None = Field(None, description="The cause, as the worker tells it.")
    memory_bytes: int | None = Field(
        None, description="What is free on it, with what the worker holds; if not found, its share of the node's."
    )
    rises: int = Field(0, description="How often that has grown. Each time doubles the wait before the next.")
    larger_since: int | None = Field(None, description="Since when (Unix time) the worker has reported more.")
    idle_since: int | None = Field(None, description="Since when (Unix time) no plan has had that worker.")


class Status(Record):
    """The status of an InferenceCluster, which is also the operator's only memory."""

    format_version: int = Field(FORMAT_VERSION, description="The version of this structure.")
    # -1, so that tools which wait for a new object do not take it for ready.
    observed_generation: int = Field(-1, description="The generation that this status describes.")
    conditions: list[Condition] = Field(
        [],
        description="Ready, Reconciling, Stalled and Degraded.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    endpoint: str | None = Field(None, description="The base URL for OpenAI clients.")
    model: ModelRef | None = Field(None, description="The model that the spec asks for, once resolved.")
    replicas: int | None = Field(None, description="How many pipelines the plan has.")
    ready_replicas: int | None = Field(None, description="How many of them serve.")
    selector: str | None = Field(None, description="Selects one pod of each pipeline, for autoscalers.")
    asleep: bool | None = Field(None, description="Whether spec.idleSeconds has removed the workers.")
    last_epoch: int | None = Field(None, description="The highest epoch so far, if no plan has it any more.")
    shards: int | None = Field(None, description="How many shards the plan has.")
    precision: Precision | None = Field(None, description="The worst precision in the plan.")
    plan: Plan | None = Field(None, description="The newest plan.")
    previous_plan: Plan | None = Field(
        None, description="The pipelines that serve until their successors are loaded, or that drain."
    )
    excluded: list[Exclusion] | None = Field(
        None, description="While nothing fits: the nodes that cannot be used, likewise."
    )
    measurements: Measurements = Field(Measurements(), description="What workers measured, for Fastest.")
    lossy_links: list[LossyLink] = Field([], description="Pairs of nodes with a delivery ratio below a threshold.")
    suspects: list[QuarantinedNode] = Field([], description="Nodes that failed or lost packets lately.")
    gpus: list[GpuFinding] | None = Field(None, description="What workers found of the GPUs that they were promised.")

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
        if self.model and self.model.model_copy(update={"commit": None}) == asked:
            return self.model
        return asked

    @property
    def workers(self) -> list[str]:
        """The names of all workers that should be running."""
        planned = [shard.worker for plan in (self.plan, self.previous_plan) if plan for shard in plan.shards]
        watching = [node.worker for node in self.suspects if node.left_out]
        return list(dict.fromkeys(planned + watching))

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
