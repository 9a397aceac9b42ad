"""A plan: which layers go where. It has one shape in status, in `shardwright plan` and at the gateway."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import groupby
from typing import Any, Self, TypeVar

from pydantic import Field

from shardwright.api.capacity import CPU_STEP_TOKENS, ShardCapacity, draft_capacity
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision, shown_source
from shardwright.records import Record

# The version of what is stored. Adding an optional field keeps it; anything else needs a migration.
FORMAT_VERSION = 1
CPU = "memory"  # the resource of a shard that has no GPU
T = TypeVar("T", bound="PlanTerms")


def slot_of(worker: str) -> str:
    """Returns a worker's name without its fingerprint, which identifies its place on the node."""
    return worker.rpartition("-")[0]


class ModelRef(Record):
    """A model's source and revision, with the commit once that is known."""

    source: str = Field(description="The value of spec.model.source.")
    revision: str = Field("main", description="The value of spec.model.revision.")
    commit: str | None = Field(None, description="The commit that the revision was resolved to.")


class PlannedDraft(Record):
    """A draft model, which the pipeline's last shard holds whole."""

    model: ModelRef = Field(description="The draft model's source and commit.")
    layers: int = Field(description="How many layers it has.")
    weights: Precision = Field(description="The precision of its weights, which cannot change an answer.")
    max_seq_len: int = Field(description="The most tokens of a request that it sees. Its KV cache holds twice that.")
    memory_bytes: int = Field(description="The part of the last shard's memoryBytes that it takes.")


class ShardState(StrEnum):
    """The health of a shard's worker."""

    HEALTHY = "Healthy"
    DEGRADED = "Degraded"
    RECOVERING = "Recovering"
    FAILED = "Failed"


class LoadProgress(Record):
    """How far a worker has come with loading its weights."""

    loaded_bytes: int = Field(
        description="How many bytes of the checkpoint the worker has read, from the source or the weight cache."
    )
    total_bytes: int = Field(description="How many bytes it has to read for this plan.")
    at: int = Field(description="The Unix time of this measurement.")

    @property
    def percent(self) -> int:
        return 100 * self.loaded_bytes // self.total_bytes


class Shard(Record):
    """A range of layers on one device."""

    name: str = Field(description="The shard's name in spec.shards, or a name made from its node's.")
    worker: str = Field(description="The name of the shard's worker, which stays the same when its layers change.")
    node: str = Field(description="The node that the shard runs on.")
    resource: str = Field(
        CPU, description="The resource name of the shard's device, such as nvidia.com/gpu, or memory for a CPU."
    )
    layer_start: int = Field(description="The shard's first layer, counted from 0.")
    layer_end: int = Field(description="The end of the shard's layer range, which is exclusive.")
    rank: int | None = Field(
        None, description="The shard's rank in its tensor-parallel group, whose shards have the same layers."
    )
    slice: Slice | None = Field(
        None, description="The shard's part of each layer, if it is in a tensor-parallel group."
    )
    weights: Precision = Field(description="The precision of the shard's weights.")
    link: Precision = Field(
        Precision.FULL, description="The precision of the activations that the shard sends onwards."
    )
    sums: Precision | None = Field(
        None,
        description="The precision of the shard's all-reduce traffic within its group, if that is higher than link.",
    )
    memory_bytes: int = Field(description="The most device memory that the shard's worker uses.")
    host_memory_bytes: int | None = Field(
        None, description="The most host RAM that the worker may use. Only GPU shards have this."
    )
    experts_in_ram: int | None = Field(
        None,
        description="How many of the shard's layers, counted from its first, keep their experts in host RAM. "
        "hostMemoryBytes includes them.",
    )
    checkpoint_bytes: int | None = Field(
        None, description="The part of hostMemoryBytes that is set aside for the plan's checkpoints."
    )
    kv_store_bytes: int | None = Field(
        None,
        description="The host RAM for the worker's KV store, which holds its own pages and copies of its neighbours'. "
        "It is part of hostMemoryBytes on a GPU and of memoryBytes on a CPU, and it can change within an epoch.",
    )
    host_request_bytes: int | None = Field(
        None,
        description="The RAM that the worker's pod requests, if that is more than hostMemoryBytes. It has room for "
        "what the worker would take over from a lost shard, and for a GPU that shares the node's memory.",
    )
    budget_bytes: int = Field(description="The memory that the device offered when the plan was made, before headroom.")
    shared_bytes: int | None = Field(
        None, description="In a previous plan, the memory that this shard has in common with the newest plan."
    )
    state: ShardState | None = Field(None, description="The health of the shard's running worker.")
    delivery_ratio: float | None = Field(
        None, description="The fraction of packets that arrive on the link that the shard sends on."
    )
    device: str | None = Field(None, description="The device that the shard's running worker computes on.")
    progress: LoadProgress | None = Field(
        None, description="How far the worker has got with loading. It is updated every 3 s during a load."
    )
    pid: int | None = Field(None, description="The worker's process id. Only shardwright run sets it.")

    @property
    def layers(self) -> range:
        return range(self.layer_start, self.layer_end)

    @property
    def layers_with_experts_in_ram(self) -> range:
        return self.layers[: self.experts_in_ram or 0]

    @property
    def group_link(self) -> Precision:
        return self.sums or self.link

    @property
    def slot(self) -> str:
        return slot_of(self.worker)

    @property
    def span(self) -> str:
        return f"{self.layer_start}-{self.layer_end}"

    def with_kv_store(self, size: int | None) -> Self:
        """Returns the shard with a KV store of this size, or with none, and with its memory counted to match."""
        more = (size or 0) - (self.kv_store_bytes or 0)
        if self.host_memory_bytes is None:
            return self.model_copy(update={"kv_store_bytes": size, "memory_bytes": self.memory_bytes + more})
        return self.model_copy(update={"kv_store_bytes": size, "host_memory_bytes": self.host_memory_bytes + more})


class ConcessionKind(StrEnum):
    """What can give way when memory is short."""

    SPECULATION = "Speculation"
    CONTEXT = "Context"
    CACHE = "Cache"
    WEIGHTS = "Weights"
    EXPERTS = "Experts"
    CPU = "Cpu"


class Concession(Record):
    """Something that gave way because memory is short."""

    kind: ConcessionKind = Field(description="What gave way.")
    message: str = Field(description="How far it gave way.")
    remedy: str = Field(description="What would bring it back.")

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}"


class AwaitedMtp(Record):
    """Where the MTP layer's weights are being fetched to, so that a later plan can run it without a wait."""

    node: str = Field(description="The node that would hold the last shard.")
    resource: str = Field(description="The resource name of the device that would load them.")
    weights: Precision = Field(description="Their precision.")


class PlanTerms(Record):
    """The model, the limits and the settings that a pipeline was planned for."""

    epoch: int = Field(description="The plan's number. Epochs count up from 1.")
    reason: str = Field("", description="Why this plan was made.")
    model: ModelRef = Field(description="The model that the plan serves.")
    max_seq_len: int = Field(description="The context length: the most tokens in a prompt and its answer together.")
    cache_tokens: int = Field(description="The size of each shard's KV cache, in tokens.")
    cache_precision: Precision = Field(
        Precision.FULL,
        exclude_if=lambda precision: precision is Precision.FULL,
        description="The precision of the KV cache.",
    )
    served_seq_len: int | None = Field(
        None, description="The context length that earlier plans served, which this plan keeps if it can."
    )
    concessions: list[Concession] | None = Field(None, description="What gave way because memory is short.")
    slots: int | None = Field(
        None,
        description="How many requests can run at once. It is set only for a model with sliding-window or recurrent "
        "layers.",
    )
    checkpoints: int | None = Field(
        None,
        description="How many checkpoints of sliding-window and recurrent layers each shard keeps in host RAM, for "
        "prefix caching.",
    )
    step_tokens: int = Field(
        CPU_STEP_TOKENS,
        exclude_if=lambda tokens: tokens == CPU_STEP_TOKENS,
        description="The most tokens that the shards process in one batch.",
    )
    draft: PlannedDraft | None = Field(None, description="The draft model for speculative decoding, if it has one.")
    mtp: bool | None = Field(
        None, description="True if the last shard holds the model's own multi-token prediction layer, to draft with."
    )
    awaited_mtp: AwaitedMtp | None = Field(
        None, description="Where the MTP layer is fetched to while this plan serves, if a plan with it is to follow."
    )
    draft_tokens: int | None = Field(
        None,
        description="For how many draft tokens of each request the recurrent layers have rollback memory. A model "
        "with such layers does not speculate without it.",
    )
    spec_digest: str = Field("", description="A hash of the parts of the spec that the plan depends on.")
    pods_digest: str = Field("", description="A hash of the image and settings that the plan's workers start with.")

    @property
    def capacity(self) -> ShardCapacity:
        return ShardCapacity(
            self.cache_tokens,
            self.max_seq_len,
            self.slots or 1,
            self.step_tokens,
            self.cache_precision,
            self.checkpoints or 0,
            self.draft_tokens or 0,
            bool(self.mtp),
        )

    @property
    def draft_capacity(self) -> ShardCapacity | None:
        """What the draft model is loaded with."""
        return draft_capacity(self.draft.max_seq_len, self.step_tokens) if self.draft else None


class Pipeline(Record):
    """The shards that together hold the whole model once."""

    replica: int = Field(
        0,
        exclude_if=lambda number: not number,
        description="The replica's number, which stays the same in later plans.",
    )
    shards: list[Shard] = Field(description="The shards, in the order that a token passes through them.")
    terms: PlanTerms | None = Field(
        None,
        description="This pipeline's own epoch, model and limits, if it was planned before the plan's newest pipeline.",
    )
    draining_since: int | None = Field(
        None,
        description="The Unix time since which the pipeline has taken no new requests and only finished its answers.",
    )


class Exclusion(Record):
    """A node that a plan does not use, with the reason."""

    node: str = Field(description="The node's name.")
    reason: str = Field(description="Why the node has no shard.")


class _PlanDocument(PlanTerms):
    """The JSON that a whole plan and one replica's plan have in common."""

    format_version: int = Field(FORMAT_VERSION, description="The version of this structure.")
    pipelines: list[Pipeline] = Field(description="One pipeline for each replica. Each holds the whole model.")
    excluded: list[Exclusion] = Field(
        [],
        description="The nodes that the plan does not use, with the reasons. Status lists up to 32 and counts the "
        "rest.",
    )

    @property
    def shards(self) -> list[Shard]:
        return [shard for pipeline in self.pipelines for shard in pipeline.shards]

    @property
    def precision(self) -> Precision:
        """The lowest precision of any shard's weights."""
        return max((shard.weights for shard in self.shards), key=lambda precision: precision.rank)

    def shard(self, worker: str) -> Shard | None:
        return next((shard for shard in self.shards if shard.worker == worker), None)

    def summary(self) -> str:
        """Says in one line which layers are where, for an Event."""
        places = []
        for shard in self.shards:
            share = f" ({shard.slice})" if shard.slice else ""
            experts = f" with the experts of {shard.experts_in_ram} in RAM" if shard.experts_in_ram else ""
            places.append(f"layers {shard.span}{share} on {shard.node} at {shard.weights}{experts}")
        return ", ".join(places)


class ReplicaPlan(_PlanDocument):
    """The plan of one replica: a single pipeline, with the epoch and the terms that it was planned on.

    The planner makes these, a rollout replaces them one at a time, and workers and gateways are assigned them.
    """

    pipelines: list[Pipeline] = Field(min_length=1, max_length=1)

    @property
    def replica(self) -> int:
        return self.pipelines[0].replica

    @property
    def draining_since(self) -> int | None:
        return self.pipelines[0].draining_since

    @property
    def groups(self) -> list[list[Shard]]:
        """The shards that share each range of layers, by rank. The first of each is on the chain of links."""
        return [list(group) for _, group in groupby(self.shards, lambda shard: shard.layers)]

    @property
    def drafting_shard(self) -> Shard:
        """The shard that samples, and so holds the draft model or the MTP layer if there is one."""
        return self.groups[-1][0]

    def receivers(self, shard: Shard) -> list[Shard]:
        """The shards that `shard` sends activations to: the rest of its group and, from rank 0, the next group."""
        groups = self.groups
        index = next(index for index, group in enumerate(groups) if group[0].layers == shard.layers)
        peers = [peer for peer in groups[index] if peer.worker != shard.worker]
        if shard.rank or index + 1 == len(groups):
            return peers
        return [groups[index + 1][0], *peers]

    def with_pipeline(self, **changes: int | list[Shard] | None) -> Self:
        return self.model_copy(update={"pipelines": [self.pipelines[0].model_copy(update=changes)]})

    def with_shards(self, shards: list[Shard]) -> Self:
        return self.with_pipeline(shards=shards)

    def without_kv_stores(self) -> Self:
        """The plan with only the memory that it cannot do without."""
        return self.with_shards([shard.with_kv_store(None) for shard in self.shards])

    def bare(self) -> Self:
        """The plan as it was made, without what has been observed of its workers since."""
        unknown = dict.fromkeys(["state", "delivery_ratio", "device", "progress", "pid"])
        return self.with_shards([shard.model_copy(update=unknown) for shard in self.shards])


class Plan(_PlanDocument):
    """The plans of all replicas as one document, which status and `shardwright plan` show.

    Its own terms are those of the newest replica. Each older one carries its terms in its pipeline, so one replica can
    change while the others serve.
    """

    @classmethod
    def joined(cls, replica_plans: Iterable[ReplicaPlan]) -> Self | None:
        ordered = sorted(replica_plans, key=lambda plan: (plan.replica, plan.epoch))
        if not ordered:
            return None
        newest = max(ordered, key=lambda plan: plan.epoch)
        pipelines = []
        for plan in ordered:
            terms = None if plan is newest else PlanTerms(**_terms_of(plan))
            pipelines.append(plan.pipelines[0].model_copy(update={"terms": terms}))
        return cls(**vars(newest) | {"pipelines": pipelines})

    def split(self) -> list[ReplicaPlan]:
        """The inverse of `joined`. The nodes that are left out go with the newest replica."""
        plans = []
        for pipeline in self.pipelines:
            fields = vars(self) | {"pipelines": [pipeline]}
            if pipeline.terms:
                fields |= _terms_of(pipeline.terms)
                fields |= {"pipelines": [pipeline.model_copy(update={"terms": None})], "excluded": []}
            plans.append(ReplicaPlan(**fields))
        return plans

    def shown(self) -> Self:
        """The plan as clients may see it, without the query of a signed URL."""
        pipelines = [each.model_copy(update={"terms": each.terms and _shown(each.terms)}) for each in self.pipelines]
        return _shown(self).model_copy(update={"pipelines": pipelines})


def _terms_of(terms: PlanTerms) -> dict[str, Any]:
    return {name: getattr(terms, name) for name in PlanTerms.model_fields}


def _shown(terms: T) -> T:
    draft = terms.draft and terms.draft.model_copy(update={"model": _shown_model(terms.draft.model)})
    return terms.model_copy(update={"model": _shown_model(terms.model), "draft": draft})


def _shown_model(model: ModelRef) -> ModelRef:
    return model.model_copy(update={"source": shown_source(model.source)})
