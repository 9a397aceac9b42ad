"""The planner's entry point: it keeps the current plan while that is good enough, or makes a new epoch and says why."""

from dataclasses import replace
from itertools import chain

from shardwright.api.plan import Exclusion, Pipeline, ReplicaPlan, Shard
from shardwright.api.spec import Mode, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import format_bytes
from shardwright_operator.planner import changes
from shardwright_operator.planner.explain.concessions import concessions_of
from shardwright_operator.planner.explain.shortfall import explain_shortfall
from shardwright_operator.planner.fitting import Fit, steps_for
from shardwright_operator.planner.overlap import bytes_to_fetch, overlap
from shardwright_operator.planner.refining import as_before_loss, on_best_devices, with_largest_step, with_spare_cache
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.shards import shards_of
from shardwright_operator.planner.spare_ram.checkpoints import with_checkpoints
from shardwright_operator.planner.spare_ram.kv_stores import with_kv_stores, with_resized_kv_stores
from shardwright_operator.planner.speculating import awaited_mtp, best_speculating_fit
from shardwright_operator.planner.tensor_parallel.grouping import groups_of


def make_plan(request: PlanRequest) -> ReplicaPlan:
    """Returns one replica's plan, which has the current plan's epoch if that should stay.

    Raises SpecError or NoFitError.
    """
    request.check_against_model()
    current_epoch = request.current and request.current.epoch
    plan = _best_plan(request)
    awaited = None if plan.epoch == current_epoch else awaited_mtp(plan, request)
    if awaited:
        plan = _best_plan(replace(request, awaits_mtp=True))
    # A new plan asks for the layer only once it serves, and is still worth replacing.
    return plan.model_copy(update={"awaited_mtp": awaited if plan.epoch == current_epoch else None})


def _best_plan(request: PlanRequest) -> ReplicaPlan:
    current = request.current
    if reason := changes.why_invalid(request):
        fit = best_speculating_fit(replace(request, is_forced=request.is_down or request.is_spec_unchanged))
        if fit is None:
            raise NoFitError(explain_shortfall(request))
        return _new_plan(with_largest_step(on_best_devices(fit)), reason)

    assert current is not None
    if not request.settled:
        return _sooner_plan(current, request) or current
    fit = best_speculating_fit(replace(request, served_seq_len=current.max_seq_len))
    outcome = fit and _better_plan(current, with_largest_step(on_best_devices(fit)))
    if isinstance(outcome, ReplicaPlan):
        return changes.with_returned_nodes(current, outcome, request)
    held_back = outcome or {}
    excluded = [
        item.model_copy(update={"reason": held_back[item.node]}) if item.node in held_back else item
        for item in left_out(request, current.shards)
    ]
    return with_resized_kv_stores(current, request).model_copy(update={"excluded": excluded})


def left_out(request: PlanRequest, shards: list[Shard]) -> list[Exclusion]:
    """Returns every node without a shard, and why. With no shards, it returns only the nodes that cannot take one."""
    spec = request.spec
    humblest = request.on(steps_for(request)[-1])
    if any(shard.node for shard in spec.shards):
        unneeded = "not named in spec.shards"
    elif request.shard_count:
        unneeded = f"not needed: the {request.shard_count} shards asked for are better placed elsewhere"
    elif spec.placement.strategy is Strategy.FASTEST:
        unneeded = "not needed: the model fits without it, and would not be notably faster with it"
    else:
        unneeded = "not needed: the model fits without it"
    smallest = "one layer" if request.mode is Mode.PIPELINE else "the thinnest slice"
    reasons = {item.node: item.reason for item in request.offered.excluded}
    # A node's largest pool comes last, and so gives its reason.
    for pool in sorted((pool for pool in request.offered.pools if not pool.spare), key=lambda pool: pool.budget):
        reasons[pool.node] = unneeded if shards else ""
        if humblest.is_too_small(pool):
            reasons[pool.node] = (
                f"too small: it offers {format_bytes(pool.budget)}, and {smallest} takes "
                f"{format_bytes(humblest.smallest_shard_bytes(pool.is_gpu))} before headroom"
            )
        if reasons[pool.node] and pool.advice:
            reasons[pool.node] += f"; {pool.advice}"
    used = {shard.node for shard in shards}
    return [Exclusion(node=node, reason=why) for node, why in sorted(reasons.items()) if why and node not in used]


def _sooner_plan(current: ReplicaPlan, request: PlanRequest) -> ReplicaPlan | None:
    """Returns a plan to take in the place of one that is still fetching, as when a lost node is back."""
    if not (request.is_down and request.cached.nodes and bytes_to_fetch(None, current, request).total()):
        return None
    fit = best_speculating_fit(replace(request, is_forced=True))
    if fit is None:
        return None
    plan = _new_plan(with_largest_step(as_before_loss(fit)), "the nodes have more of its weights, so it serves sooner")
    return (
        changes.with_returned_nodes(current, plan, request) if changes.serves_sooner(current, plan, request) else None
    )


def _better_plan(current: ReplicaPlan, fit: Fit) -> ReplicaPlan | dict[str, str]:
    """Returns a plan that is worth putting in the place of one that still works, or else why nodes go unused."""
    if changes.gives_up_more(current, fit):
        return {}
    if reason := changes.why_better(current, fit):
        return _unless_requests_fail(current, _new_plan(fit, reason), fit)
    if (reason := changes.why_cramped(current, fit)) and not changes.replaces_pods(
        current, plan := _new_plan(fit, reason)
    ):
        return _unless_requests_fail(current, plan, fit)
    roomier = changes.why_roomier(current, fit) or changes.why_speculating(current, fit)
    if not (reason := roomier or changes.why_faster(current, fit)):
        return {}
    plan = _new_plan(fit, reason)
    if roomier or changes.repays_itself(current, plan, fit):
        return _unless_requests_fail(current, plan, fit)
    why = "not needed: it would be faster, but that would not repay the download"
    return {shard.node: why for shard in plan.shards}


def _unless_requests_fail(current: ReplicaPlan, plan: ReplicaPlan, fit: Fit) -> ReplicaPlan | dict[str, str]:
    if changes.fails_no_request(current, plan, fit.request):
        return plan
    why = (
        f"{plan.reason}, but the weight cache cannot take the weights ahead, so the move would stop the model for "
        "long; mend the cache, or change a field that shapes the plan, such as spec.placement.headroomPercent"
    )
    return {shard.node: why for shard in plan.shards}


def _new_plan(fit: Fit, reason: str) -> ReplicaPlan:
    """Gives spare memory to the KV cache and checkpoints, but not if that keeps the current plan from serving on."""
    request = fit.request
    current = request.current
    fits = list(with_spare_cache(fit))
    with_both = (each for with_cache in fits for each in with_checkpoints(with_cache))
    plans = (_plan_of(each, reason) for each in chain(with_both, fits if request.slots else []))
    plan = next(plans)
    if current and not overlap(current, plan, request):
        plan = next((each for each in plans if overlap(current, each, request)), plan)
    explanations = {"excluded": left_out(request, plan.shards), "concessions": concessions_of(plan, fit) or None}
    return with_kv_stores(plan, request).model_copy(update=explanations)


def _plan_of(fit: Fit, reason: str) -> ReplicaPlan:
    request, terms = fit.request, fit.terms
    assert request.step_tokens is not None
    return ReplicaPlan(
        epoch=request.current.epoch + 1 if request.current else 1,
        reason=reason,
        model=request.model,
        max_seq_len=terms.max_seq_len,
        cache_tokens=terms.cache_tokens,
        cache_precision=terms.cache_precision,
        served_seq_len=request.served_seq_len,
        slots=request.slots,
        checkpoints=terms.checkpoints or None,
        step_tokens=request.step_tokens,
        draft=request.speculation.draft_on(groups_of(fit.layout.shards)[-1][0].device.pool.is_gpu),
        mtp=request.speculation.mtp or None,
        draft_tokens=request.speculation.draft_tokens or None,
        spec_digest=request.spec_digest,
        pods_digest=request.pods_digest,
        pipelines=[Pipeline(shards=shards_of(fit))],
    )
