"""Finding room for speculative decoding.

A draft model may take from the context and move experts to RAM. The rest takes only what is left.
"""

from dataclasses import replace

from shardwright.api.plan import AwaitedMtp, ReplicaPlan
from shardwright.api.spec import Precision
from shardwright_operator.planner.cost.speculation import Speculation
from shardwright_operator.planner.fitting import Fit, Losses, best_fit, lay_out
from shardwright_operator.planner.request import PlanRequest

_WORTH_SPECULATING = 0.1  # the share of a token's time that a layout with room for it may add


def best_speculating_fit(request: PlanRequest) -> Fit | None:
    """Returns the best fit with as much speculation as it can afford. That never decides whether the model fits."""
    plain = best_fit(request)
    if plain is None:
        return None
    for speculation in request.wanted_speculation:
        if speculation.draft:
            fit = best_fit(request.speculating(speculation))
            if fit and (lowered := _what_loses_precision(fit, plain)):
                plain = replace(plain, request=replace(plain.request, draft_would_lower=lowered))
            elif fit and _can_afford_draft(request, fit, plain):
                return fit
        elif not (speculation.mtp and request.awaits_mtp) and (fit := _in_spare_memory(request, plain, speculation)):
            return fit
    return plain


def awaited_mtp(plan: ReplicaPlan, request: PlanRequest) -> AwaitedMtp | None:
    """Returns where a new plan's MTP layer has to be fetched to first, if the model could be held up by it."""
    if not plan.mtp:
        return None
    shard, cached = plan.drafting_shard, request.cached
    mtp_layer, last_layer = shard.layer_end, shard.layer_end - 1
    if mtp_layer in cached.layers(shard.node, shard.weights):
        return None
    if not request.is_recovering:
        is_stored = mtp_layer in cached.layers(shard.node, Precision.FULL)
        # The node has to fetch the last layer anyway, and can get both from the source or both from peers.
        with_last_layer = cached.holders(last_layer)
        comes_along = shard.node not in with_last_layer and (not with_last_layer or cached.holders(mtp_layer))
        if is_stored or comes_along:
            return None
    return AwaitedMtp(node=shard.node, resource=shard.resource, weights=shard.weights)


def _what_loses_precision(fit: Fit, plain: Fit) -> str | None:
    """Drafts must change only the speed, and a lower precision changes the answers."""
    then, now = fit.losses, plain.losses
    if then.int4_layers > now.int4_layers or then.int4_layers + then.int8_layers > now.int4_layers + now.int8_layers:
        return "the weights"
    return "the KV cache" if fit.terms.cache_precision.rank > plain.terms.cache_precision.rank else None


def _can_afford_draft(request: PlanRequest, fit: Fit, plain: Fit) -> bool:
    if fit.losses.cpu_layers and not plain.losses.cpu_layers:
        return False
    current, served = request.current, request.served_seq_len
    if not (current and served and request.is_spec_unchanged):
        return True
    # Once it has served, the draft must cost neither its context nor a wait for weights to be fetched or requantized.
    if request.is_down and fit.fetches_more_than(plain):
        return False
    keeps_context = fit.terms.max_seq_len >= min(served, plain.terms.max_seq_len)
    return keeps_context and fit.losses <= max(plain.losses, Losses.of_plan(current, fit.terms.cpus))


def _in_spare_memory(request: PlanRequest, plain: Fit, speculation: Speculation) -> Fit | None:
    fit = lay_out(plain.request.speculating(speculation), plain.task)
    if fit is None or any(new > old for new, old in zip(fit.losses, plain.losses, strict=True)):
        return None
    if request.is_down and fit.fetches_more_than(plain):  # requests wait for every byte
        return None
    return fit if fit.times.decode <= plain.times.decode * (1 + _WORTH_SPECULATING) else None
