"""The words for a plan's context, its KV cache and what gave way, which `plan`, `run` and `status` share."""

from shardwright.api.plan import Plan, ReplicaPlan

GAVE_WAY = "Because memory is short"


def context_of(plan: Plan) -> str:
    shortest, *longer = sorted({replica_plan.max_seq_len for replica_plan in plan.split()})
    return f"contexts of {shortest} to {longer[-1]} tokens" if longer else f"a context of {shortest} tokens"


def cache_of(plan: ReplicaPlan) -> str:
    return f"a KV cache of {plan.cache_tokens} tokens at {plan.cache_precision}"
