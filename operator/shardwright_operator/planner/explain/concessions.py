"""What gave way in a plan, and what would bring it back. Each setting that it names has been tried."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardwright.api.plan import Concession, ConcessionKind, ReplicaPlan
from shardwright.api.spec import MAX_SHARDS, CachePrecision, ExpertPlacement, Precision, Spec
from shardwright.quantity import counted, format_bytes
from shardwright_operator.planner.fitting import Fit, can_hold, steps_for
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom, before_headroom
from shardwright_operator.planner.terms import AMPLE_CONTEXT, CpuUse, Terms


def concessions_of(plan: ReplicaPlan, fit: Fit) -> list[Concession]:
    """Returns them in the order in which they gave way."""
    return [
        Concession(kind=kind, message=message, remedy=", or ".join(filter(None, remedies)))
        for kind, message, remedies in _concessions(plan, fit)
    ]


def _concessions(plan: ReplicaPlan, fit: Fit) -> Iterator[tuple[ConcessionKind, str, list[str | None]]]:
    request = fit.request
    spec, best = request.spec, request.best_terms
    # Once it has served, more memory will not shorten its context.
    steps = steps_for(replace(request, served_seq_len=None), kept_context=plan.max_seq_len)
    on_gpus = [terms for terms in steps if terms.cpus is not CpuUse.FEWEST and not terms.beside_gpus]
    shorter = None
    if plan.max_seq_len > AMPLE_CONTEXT and plan.max_seq_len == request.served_seq_len and not spec.model.max_seq_len:
        shorter = f"shorten the context of {plan.max_seq_len} tokens that it has served, with spec.model.maxSeqLen"

    wanted = next(iter(request.wanted_speculation), None)
    if wanted and wanted.rank > request.speculation.rank:
        what = "the draft model is" if wanted.draft else "the MTP layer is" if wanted.mtp else "rollback memory is"
        is_off = wanted.draft_tokens and not plan.draft_tokens
        message = f"{what} left out"
        if request.draft_would_lower:
            message += f", since it would lower the precision of {request.draft_would_lower}"
        if is_off:
            message += ", so there is no speculative decoding"
        memory = _more_memory(replace(fit, request=request.speculating(wanted)), _as_planned(fit, plan), "for it")
        if wanted.mtp and request.awaits_mtp:
            remedy = "it is fetched while the model serves, if the source can be reached and the weight cache has room"
            yield ConcessionKind.SPECULATION, f"{what} left out until its node has the weights", [remedy]
        else:
            yield ConcessionKind.SPECULATION, message, [memory, shorter]

    if plan.max_seq_len < best.max_seq_len:
        whole = spec.model.model_copy(update={"max_seq_len": best.max_seq_len})
        setting = _if_it_fits(fit, f"spec.model.maxSeqLen to {best.max_seq_len}", model=whole)
        message = f"the context is {plan.max_seq_len} tokens, of the model's {best.max_seq_len}"
        if plan.max_seq_len < AMPLE_CONTEXT < best.max_seq_len:  # all of it would be a long way off
            terms = [terms for terms in steps if terms.max_seq_len >= AMPLE_CONTEXT][-1]
            memory = _more_memory(fit, terms, f"for {terms.max_seq_len}")
        else:
            memory = _more_memory(fit, steps[0], "for all of it with nothing else given up")
        yield ConcessionKind.CONTEXT, message, [memory, setting]

    if plan.cache_precision is not best.cache_precision:
        terms = [terms for terms in steps if terms.cache_precision is best.cache_precision][-1]
        full = spec.quantization.model_copy(update={"cache": CachePrecision.FULL})
        setting = _if_it_fits(fit, "spec.quantization.cache to Full", quantization=full)
        yield ConcessionKind.CACHE, "the KV cache is Int8", [_more_memory(fit, terms, "for Full"), shorter, setting]

    preferred = spec.quantization.preferred
    if lowered := [shard for shard in plan.shards if shard.weights is not preferred]:
        better = list(Precision)[plan.precision.rank - 1] if request.profile.is_float else preferred
        terms = [terms for terms in steps if terms.lowest_weights.rank <= better.rank][-1]
        floor = spec.quantization.model_copy(update={"minimum": better})
        setting = _if_it_fits(fit, f"spec.quantization.minimum to {better}", quantization=floor)
        layers = Counter(precision for precision, _ in {(each.weights, n) for each in lowered for n in each.layers})
        counts = " and ".join(f"{layers[each]} to {each}" for each in Precision if layers[each])
        message = f"of {len(request.profile.layers)} layers, it requantizes {counts}"
        yield ConcessionKind.WEIGHTS, message, [*_room_for(fit, terms, f"for {better}"), shorter, setting]

    if in_ram := sum(shard.experts_in_ram or 0 for shard in plan.shards):
        terms = [terms for terms in steps if not terms.experts_in_ram][-1]
        never = spec.placement.model_copy(update={"experts_in_ram": ExpertPlacement.NEVER})
        setting = _if_it_fits(fit, "spec.placement.expertsInRam to Never", placement=never)
        message = f"the experts of {counted(in_ram, 'layer')} are in host RAM"
        if _missing_bytes(fit, terms) < 0 and setting:
            yield ConcessionKind.EXPERTS, f"{message}, which is faster than more nodes", [setting]
        else:
            yield ConcessionKind.EXPERTS, message, [*_room_for(fit, terms, "for all of them"), shorter, setting]

    on_cpus = {
        layer
        for each in request.planned_shards(plan)
        if not each.device.pool.is_gpu
        for layer in range(each.start, each.end)
    }
    gpus = sum(device.pool.is_gpu for device in fit.task.devices)
    is_asked_for = gpus < (request.shard_count or request.group_size) or any(shard.node for shard in spec.shards)
    if on_cpus and gpus and not is_asked_for:
        message = f"{counted(len(on_cpus), 'layer')} of {len(request.profile.layers)} are on CPUs, which are far slower"
        terms = replace(on_gpus[-1], cpus=CpuUse.NONE)
        yield ConcessionKind.CPU, message, [*_room_for(fit, terms, "for all layers"), shorter]


def _as_planned(fit: Fit, plan: ReplicaPlan) -> Terms:
    """Returns the fit's terms without the spare memory that it has given away."""
    return replace(fit.terms, cache_tokens=fit.request.spec.cache_tokens or plan.max_seq_len, checkpoints=0)


def _room_for(fit: Fit, terms: Terms, purpose: str) -> Iterator[str]:
    """Yields the ways to fit these terms: more memory, and fewer requests if each has a state or a window."""
    yield _more_memory(fit, terms, purpose)
    request = fit.request
    concurrency = request.slots or 1
    while concurrency := concurrency // 2:
        trial = replace(
            request, spec=request.spec.model_copy(update={"max_concurrency": concurrency}), step_tokens=None
        )
        if can_hold(trial.on(terms), replace(fit.task, devices=_devices_for(fit, terms))):
            yield f"lower spec.maxConcurrency to {concurrency}"
            return


def _devices_for(fit: Fit, terms: Terms) -> list[PlannedDevice]:
    return [device for device in fit.task.devices if device.pool.is_gpu or terms.cpus is CpuUse.ANY]


def _more_memory(fit: Fit, terms: Terms, purpose: str) -> str:
    """Says how large one more device would have to be, with room for the gaps that whole layers leave."""
    limits = fit.request.on(terms).limits
    is_on_gpus = terms.cpus is not CpuUse.ANY
    sizes = limits.gpu_footprint if is_on_gpus else limits.footprint
    layer_bytes = int(sizes.memory[limits.lowest_precision][0, -1] - sizes.overhead) // sizes.layer_count
    gaps = (len(fit.layout.shards) + 1) * layer_bytes
    missing = before_headroom(max(_missing_bytes(fit, terms) + gaps, layer_bytes), limits.headroom_percent)
    kind = "GPU memory" if is_on_gpus else "memory"
    experts = sizes.experts[limits.lowest_precision][0, -1]
    ram = sum(map(limits.ram_for_experts, _devices_for(fit, terms)))
    if terms.experts_in_ram and ram and ram + missing < experts:
        kind += " or of RAM beside the GPUs"
    if fit.request.shard_count:
        return (
            f"give its {counted(fit.request.shard_count, 'shard')} about {format_bytes(missing)} more {kind} {purpose}"
        )
    missing += before_headroom(sizes.overhead, limits.headroom_percent)
    return f"add about {format_bytes(missing)} of {kind} {purpose}"


def _missing_bytes(fit: Fit, terms: Terms) -> int:
    """Returns by how much the model on these terms exceeds the sum of its devices' memory."""
    limits = fit.request.on(terms).limits
    devices = _devices_for(fit, terms)[: fit.task.shard_count or MAX_SHARDS]
    sizes = limits.footprint_on(devices[0].pool) if devices else limits.gpu_footprint
    needed = int(sizes.memory[limits.lowest_precision][0, -1]) - sizes.overhead
    if terms.experts_in_ram:
        ram = max(sum(map(limits.ram_for_experts, devices)) - limits.table_bytes(limits.lowest_precision), 0)
        needed -= min(ram, int(sizes.experts[limits.lowest_precision][0, -1]))
    for device in devices:
        available = after_headroom(device.budget, limits.headroom_percent)
        needed -= max(available - limits.footprint_on(device.pool).overhead, 0)
    return needed


def _if_it_fits(fit: Fit, setting: str, **changes: object) -> str | None:
    """Returns the advice to make a setting, if the model would fit with it on the kind of device that it has now."""
    spec: Spec = fit.request.spec.model_copy(update=changes)
    request = replace(fit.request, spec=spec, current=None, trial_terms=None, step_tokens=None)
    steps = [terms for terms in steps_for(request) if terms.cpus is not CpuUse.FEWEST or fit.losses.cpu_layers]
    trial = request.on(steps[-1])
    return f"set {setting} so that something else gives way" if can_hold(trial, fit.task) else None
