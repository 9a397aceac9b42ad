"""What the nodes' weight caches hold, in whole layers, and the workers that fill them ahead of a plan."""

from functools import lru_cache

from pydantic import Field

from shardwright.api.plan import ModelRef, PlannedDraft, ReplicaPlan, Shard
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.records import Record, digest


@lru_cache(maxsize=64)
def model_digest(model: ModelRef) -> str:
    """Names a model briefly, since its source may be a long signed URL."""
    return digest(model.to_json())


class WeightRange(Record):
    """The weights that a shard with these layers loads, with the embedding or the LM head if it is at an end."""

    model_digest: str = Field(description="A hash of the model's source and commit.")
    layer_start: int = Field(description="The first layer, counted from 0.")
    layer_end: int = Field(
        description="The end of the range, which is exclusive. A model's MTP layer counts as the one after its last."
    )
    weights: Precision = Field(description="Their precision. Full means as the source stores them.")
    slice: Slice | None = Field(None, description="The part of each layer, for a shard of a tensor-parallel group.")

    @classmethod
    def of(cls, plan: ReplicaPlan, shard: Shard) -> "WeightRange":
        return cls(
            model_digest=model_digest(plan.model),
            layer_start=shard.layer_start,
            layer_end=shard.layer_end,
            weights=shard.weights,
            slice=shard.slice,
        )

    @classmethod
    def of_draft(cls, draft: PlannedDraft) -> "WeightRange":
        return cls(model_digest=model_digest(draft.model), layer_start=0, layer_end=draft.layers, weights=draft.weights)

    @classmethod
    def of_mtp(cls, plan: ReplicaPlan, weights: Precision | None = None) -> "WeightRange":
        """The MTP layer, with the embedding that it reads. By default it has the last shard's precision."""
        last = plan.drafting_shard
        return cls(
            model_digest=model_digest(plan.model),
            layer_start=last.layer_end,
            layer_end=last.layer_end + 1,
            weights=weights or last.weights,
        )

    @property
    def layers(self) -> range:
        return range(self.layer_start, self.layer_end)


class NodeCache(Record):
    """One node's weight cache, as its workers last reported it."""

    node: str = Field(description="The node's name.")
    ranges: list[WeightRange] = Field([], description="The weights that it holds.")
    problem: str | None = Field(None, description="Why it cannot keep the weights that it should.")
    problem_until: int | None = Field(
        None, description="The Unix time at which the problem is forgotten, unless a worker still reports it."
    )


class PreparingWorker(Record):
    """A worker with no shard and no GPU. It shows that a pod can start on its node, and fetches weights to the disk."""

    worker: str = Field(description="The worker's name.")
    node: str = Field(description="The node's name.")
    resource: str = Field(description="The resource name of the device whose image it runs.")
    pods_digest: str = Field("", description="A hash of the image and settings that it starts with.")
    standby: bool | None = Field(None, description="True if no change waits for it.")


class StandbyRange(Record):
    """Weights that a node would need if another were lost."""

    node: str = Field(description="The node's name.")
    resource: str = Field(description="The resource name of the device that would load them.")
    range: WeightRange = Field(description="The weights.")


class Standby(Record):
    """What the nodes fetch so that the loss of one of them needs no download."""

    digest: str = Field(description="A hash of the plans and the nodes that this was worked out for.")
    losses: list[str] = Field([], description="The nodes whose loss has been planned for so far.")
    ranges: list[StandbyRange] = Field([], description="What the other nodes would need, less what spare ones have.")
    done: bool = Field(False, description="Whether the nodes have fetched all of it that their caches have room for.")


class EarlierLayout(Record):
    """Where a pipeline's layers were before it lost a node. A plan on the same devices goes back to that."""

    digest: str = Field(description="A hash of the model and of the spec that it was planned for.")
    slots: list[str] = Field(description="Its workers' names without their last parts, in the pipeline's order.")
    layer_ends: list[int] = Field(description="The end of each one's layers.")

    @classmethod
    def of(cls, plan: ReplicaPlan) -> "EarlierLayout":
        return cls(
            digest=layout_digest(plan.model, plan.spec_digest),
            slots=[shard.slot for shard in plan.shards],
            layer_ends=[shard.layer_end for shard in plan.shards],
        )


def layout_digest(model: ModelRef, spec_digest: str) -> str:
    return digest([model.to_json(), spec_digest])
