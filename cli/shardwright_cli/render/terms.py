"""The words for a plan's context, KV cache, drafts and concessions, which `plan`, `run` and `status` share."""

from shardwright.api.plan import Plan, ReplicaPlan, Shard
from shardwright.api.spec import shown_source
from shardwright.quantity import format_bytes

GAVE_WAY = "Because memory is short"


def context_of(plan: Plan) -> str:
    shortest, *longer = sorted({replica_plan.max_seq_len for replica_plan in plan.split()})
    return f"contexts of {shortest} to {longer[-1]} tokens" if longer else f"a context of {shortest} tokens"


def cache_of(plan: ReplicaPlan) -> str:
    return f"a KV cache of {plan.cache_tokens} tokens at {plan.cache_precision}"


def experts_of(shard: Shard) -> str:
    """Name the experts that the shard keeps in host RAM."""
    layers = shard.layers_with_experts_in_ram
    return f"the experts of layers {layers.start}-{layers.stop}"


def speculation_of(plan: ReplicaPlan) -> str | None:
    node = plan.drafting_shard.node
    if draft := plan.draft:
        return f"{node} drafts with {shown_source(draft.model.source)}, which takes {format_bytes(draft.memory_bytes)}."
    return f"{node} drafts with the model's own MTP layer." if plan.mtp else None


def kv_stores_of(plan: ReplicaPlan) -> str | None:
    sizes = [f"{format_bytes(each.kv_store_bytes)} on {each.node}" for each in plan.shards if each.kv_store_bytes]
    return f"Of that memory, KV stores in host RAM take {', '.join(sizes)}." if sizes else None
