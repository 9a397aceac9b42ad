"""A plan: which layers go where. It has one shape in status, in `shardwright plan` and at the gateway."""

from enum import StrEnum

from pydantic import Field

from shardwright.records import Record
from shardwright.spec import Precision, shown_source

# The version of what is stored. Adding an optional field keeps it; anything else needs a migration.
FORMAT_VERSION = 1
CPU = "memory"  # the resource of a shard that has no GPU


class ModelRef(Record):
    source: str = Field(description="spec.model.source.")
    revision: str = Field("main", description="spec.model.revision.")
    commit: str | None = Field(None, description="The commit that the revision was resolved to.")


class ShardState(StrEnum):
    HEALTHY = "Healthy"
    DEGRADED = "Degraded"
    RECOVERING = "Recovering"
    FAILED = "Failed"


class Progress(Record):
    loaded_bytes: int = Field(description="How much of the checkpoint it has read, from the source or the cache.")
    total_bytes: int = Field(description="How much it has to read for this plan.")
    at: int = Field(description="When (Unix time) this was seen.")

    @property
    def percent(self) -> int:
        return 100 * self.loaded_bytes // self.total_bytes


class Shard(Record):
    name: str = Field(description="Its name in spec.shards, or one made from its node's.")
    worker: str = Field(description="Names its worker, which stays the same while its range changes.")
    node: str = Field(description="The node that it runs on.")
    resource: str = Field(CPU, description="What its device is requested as, such as nvidia.com/gpu; memory for a CPU.")
    layer_start: int = Field(description="Its first layer.")
    layer_end: int = Field(description="The layer after its last.")
    weights: Precision = Field(description="The precision of its weights.")
    link: Precision = Field(Precision.FULL, description="The precision of the activations that it sends on.")
    memory_bytes: int = Field(description="The most memory that its worker takes.")
    budget_bytes: int = Field(description="What its device offered when the plan was made, before headroom.")
    shared_bytes: int | None = Field(None, description="In a previous plan: what it shares with the newest.")
    state: ShardState | None = Field(None, description="How its running worker is.")
    delivery_ratio: float | None = Field(None, description="The share of packets that the link it sends on delivers.")
    device: str | None = Field(None, description="The device that its running worker computes on.")
    progress: Progress | None = Field(None, description="While its worker loads: how far it is, renewed every 3 s.")
    pid: int | None = Field(None, description="Its worker's process, under shardwright run.")

    @property
    def layers(self) -> range:
        return range(self.layer_start, self.layer_end)

    @property
    def slot(self) -> str:
        """Its place on its node: the worker's name without the fingerprint."""
        return self.worker.rpartition("-")[0]

    @property
    def span(self) -> str:
        return f"{self.layer_start}-{self.layer_end}"


class Pipeline(Record):
    shards: list[Shard] = Field(description="In the order that a token passes through them.")


class Exclusion(Record):
    node: str = Field(description="The node's name.")
    reason: str = Field(description="Why it has no shard.")


class Plan(Record):
    format_version: int = Field(FORMAT_VERSION, description="The version of this structure.")
    epoch: int = Field(description="Counts the plans, from 1.")
    reason: str = Field("", description="Why this plan was made.")
    model: ModelRef = Field(description="The model that it splits.")
    max_seq_len: int = Field(description="Longest prompt plus answer, in tokens.")
    cache_tokens: int = Field(description="Tokens that each shard's attention cache holds.")
    slots: int | None = Field(None, description="With windows or recurrent layers: how many requests can run at once.")
    spec_digest: str = Field("", description="A fingerprint of the parts of the spec that shaped it.")
    pods_digest: str = Field("", description="A fingerprint of the image and settings that its workers start with.")
    pipelines: list[Pipeline] = Field(description="Each holds the whole model once.")
    excluded: list[Exclusion] = Field([], description="The nodes that were left out.")

    @property
    def shards(self) -> list[Shard]:
        return [shard for pipeline in self.pipelines for shard in pipeline.shards]

    @property
    def precision(self) -> Precision:
        """The worst in use."""
        return max((shard.weights for shard in self.shards), key=lambda precision: precision.rank)

    def shard(self, worker: str) -> Shard | None:
        return next((shard for shard in self.shards if shard.worker == worker), None)

    def with_shards(self, shards: list[Shard]) -> "Plan":
        return self.model_copy(update={"pipelines": [Pipeline(shards=shards)]})

    def bare(self) -> "Plan":
        """As it was planned, without what was observed since."""
        unknown = dict.fromkeys(["state", "delivery_ratio", "device", "progress", "pid"])
        return self.with_shards([shard.model_copy(update=unknown) for shard in self.shards])

    def shown(self) -> "Plan":
        """For clients, who must not get a signed URL."""
        source = shown_source(self.model.source)
        return self.model_copy(update={"model": self.model.model_copy(update={"source": source})})

    def summary(self) -> str:
        return ", ".join(f"layers {shard.span} on {shard.node} at {shard.weights}" for shard in self.shards)
